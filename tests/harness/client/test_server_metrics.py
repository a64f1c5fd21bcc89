"""Scraped metrics are shown only when it is known whose they are."""

import socket
import threading
import time
from contextlib import suppress
from itertools import count

import pytest

from cbench.harness.client.http.address import parse_address
from cbench.harness.client.http.fetch import BodyTooLarge, fetch
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.server.detect import detect_server
from cbench.harness.client.server.server_metrics import parse_metrics
from cbench.harness.errors import CbenchError


def page(preemptions, requests=0, started=1):
    return (
        f"vllm:num_preemptions_total {preemptions}\nvllm:request_success_total {requests}\n"
        f"process_start_time_seconds {started}\nvllm:num_requests_waiting 3\n"
    )


def test_what_the_metrics_lack_is_unknown(cbench, mock):
    summary = cbench.run("--url", mock(routes={"/metrics": "sglang_num_queue_reqs 3\n"}).url).summary
    assert (summary["engine"]["peak_waiting"], summary["engine"]["preemptions"], summary["engine"]["starved"]) == (
        3,
        None,
        None,
    )
    assert summary["latency_ms"]["queue"]["mean"] is None


def test_counters_are_counted_from_the_start_of_the_run(cbench, mock):
    def metrics():
        n = server.ended
        lines = {"num_preemptions_total": 100 + 2 * n, "request_queue_time_seconds_sum": 50 + 0.25 * n}
        lines |= {
            "request_queue_time_seconds_count": 9 + n,
            "prefix_cache_hits_total": n,
            "prefix_cache_queries_total": 100 * n,
        }
        return "".join(f'vllm:{name}{{model="a }} b"}} {value}\n' for name, value in lines.items())

    server = mock(routes={"/metrics": metrics}, owned_by="vllm")
    summary = cbench.run("--url", server.url).summary
    assert (summary["engine"]["preemptions"], summary["engine"]["prefix_hit_rate"]) == (8, 0.01)
    assert (summary["latency_ms"]["queue"]["mean"], summary["latency_ms"]["queue"]["p50"]) == (250, None)


def test_an_old_and_a_new_name_of_a_metric_count_once():
    text = 'vllm:gpu_cache_usage_perc{e="0"} 0.5\nvllm:kv_cache_usage_perc{e="0"} 0.5\n'
    text += 'vllm:kv_cache_usage_perc{e="1"} 0.1 17\n'
    assert parse_metrics(text + "tgi_queue_size NaN\n# HELP x\n") == {"kv_usage": 0.3}


@pytest.mark.parametrize(
    ("lines", "metrics"),
    [
        (
            [
                'sglang:num_queue_reqs{priority="",tp_rank="0",dp_rank="0"} 5',
                'sglang:num_queue_reqs{priority="",tp_rank="1",dp_rank="0"} 5',
                'sglang:num_queue_reqs{priority="",tp_rank="2",dp_rank="1"} 1',
                'sglang:num_queue_reqs{priority="3",tp_rank="0",dp_rank="0"} 5',
                "sglang:cache_hit_rate 0.9",
                "sglang:prompt_tokens_total 100",
                "sglang:cached_tokens_total 25",
            ],
            {"waiting": 6, "prefix_queries": 100, "prefix_hits": 25},
        ),
        (
            [
                'dynamo_frontend_queued_requests{model="m"} 2',
                'dynamo_frontend_queued_requests{model="other"} 50',
                'dynamo_frontend_inflight_requests{model="m"} 7',
            ],
            {"waiting": 2, "running": 5},
        ),
        (
            [
                'nv_trt_llm_request_metrics{request_type="max"} 512',
                'nv_trt_llm_request_metrics{request_type="scheduled"} 4',
                'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5',
                'nv_inference_pending_request_count{model="m"} 3',
            ],
            {"running": 4, "waiting": 3, "kv_usage": 0.5},
        ),
        (["num_requests_running 2", "gpu_cache_usage_perc 0.25"], {"running": 2, "kv_usage": 0.25}),
        (
            ["trtllm_kv_cache_reused_blocks_total 1", "trtllm_kv_cache_missed_blocks_total 3"],
            {"prefix_hits": 1, "prefix_queries": 4},
        ),
        (
            ['vllm:num_requests_running{a="', "vllm:num_requests_running x", "vllm:num_requests_waiting 1"],
            {"waiting": 1},
        ),
        (
            [
                "vllm:prefix_cache_queries_total 100",
                "vllm:prefix_cache_hits_total 30",
                "vllm:external_prefix_cache_hits_total 50",
            ],
            {"prefix_queries": 100, "prefix_hits": 80, "offload_hits": 50},
        ),
        (
            [
                "sglang:prompt_tokens_total 100",
                'sglang:cached_tokens_total{cache_source="device"} 30',
                'sglang:cached_tokens_total{cache_source="host"} 50',
            ],
            {"prefix_queries": 100, "prefix_hits": 80, "offload_hits": 50},
        ),
    ],
    ids=["sglang", "dynamo", "triton", "nim", "tensorrt-llm", "malformed", "vllm-offload", "sglang-offload"],
)
def test_each_servers_metrics_are_read_and_nothing_counts_twice(lines, metrics):
    assert parse_metrics("\n".join(lines), "m") == metrics


@pytest.mark.parametrize(
    "routes",
    [
        lambda n: {"/metrics": lambda: page(16 * (next(n) % 2))},
        lambda n: {"/metrics": lambda: page(0, started=next(n) % 3 + 1)},
        lambda n: {"/metrics": page(0), "/workers": {"workers": [{}, {}]}},
    ],
    ids=["counters-alternate", "start-times-alternate", "lists-workers"],
)
def test_a_router_is_recognized_and_not_scraped(mock, routes):
    server = detect_server([parse_address(mock(owned_by="vllm", routes=routes(count())).url)], ClientOptions())
    assert server.is_router and not server.metrics_urls


def test_metrics_of_one_replica_among_several_are_left_out(cbench, mock):
    server = mock(owned_by="vllm", routes={"/metrics": lambda: page(server.ended, server.ended // 2)})
    done = cbench.run("--url", server.url, requests=10)
    assert (done.summary["engine"]["preemptions"], done.summary["engine"]["peak_waiting"]) == (None, None)
    assert "5 of the run's 10" in done.warnings["engine_metrics_unattributed"]


def test_named_replicas_are_scraped_and_summed(cbench, mock):
    router = mock(owned_by="vllm", routes={"/metrics": page(999), "/list_workers": {"urls": ["a", "b"]}})
    replicas = [mock(routes={"/metrics": lambda n=n: page(n * router.ended, router.ended // 2, n)}) for n in (1, 2)]
    flags = ("--metrics-url", replicas[0].url, "--metrics-url", f"{replicas[1].url}/metrics")
    done = cbench.run("--url", router.url, *flags)
    assert done.summary["engine"]["preemptions"] == 12 and "/metrics" not in router.asked
    assert not any(code.startswith("engine_metrics") for code in done.warnings)


@pytest.mark.parametrize(("routes", "message"), [({}, "HTTP 404"), ({"/metrics": "up 1"}, "no metrics of a known")])
def test_a_metrics_url_that_gives_nothing_is_an_error(mock, routes, message):
    with pytest.raises(CbenchError, match=message):
        detect_server([parse_address(mock().url)], ClientOptions(metrics_urls=[mock(routes=routes).url]))


def test_a_key_goes_only_to_a_metrics_url_on_the_servers_host():
    options = ClientOptions(api_key="sk-key", metrics_urls=["router:9000", "replica:9000"])
    found = options.metrics_addresses(options.addresses(["router:8000"]), "/metrics")
    assert [bool(address.headers) for address, _ in found] == [True, False]


def test_an_endless_page_is_cut_off():
    def serve():
        with suppress(OSError), listener.accept()[0] as client:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            deadline = time.monotonic() + 30
            while time.monotonic() < deadline:
                client.sendall(b"a 1\n" * 100_000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(BodyTooLarge):
            fetch(parse_address(f"127.0.0.1:{listener.getsockname()[1]}"), "/metrics", timeout_s=30)


@pytest.mark.parametrize(
    "each_request",
    [
        {"vllm:spec_decode_num_drafts_total": 4, "vllm:spec_decode_num_accepted_tokens_total": 6},
        {"sglang:spec_verify_calls_total": 4, "sglang:generation_tokens_total": 11, "sglang:num_requests_total": 1},
    ],
)
def test_the_accepted_length_is_that_of_the_run_alone(cbench, mock, each_request):
    server = mock(
        routes={"/metrics": lambda: "".join(f"{k} {900 + n * server.ended}\n" for k, n in each_request.items())}
    )
    done = cbench.run("--url", server.url)
    assert done.summary["engine"]["accepted_length"] == 2.5 and "Accepted length" in done.out


@pytest.mark.parametrize(("gauge", "length"), [(2.25, 2.25), (0, None)])
def test_an_older_sglang_gives_the_accepted_length_as_a_gauge(cbench, mock, gauge, length):
    page = f"sglang:spec_accept_length {gauge}\nsglang:num_running_reqs 2\nsglang:generation_tokens_total 50\n"
    assert cbench.run("--url", mock(routes={"/metrics": page}).url).summary["engine"]["accepted_length"] == length
