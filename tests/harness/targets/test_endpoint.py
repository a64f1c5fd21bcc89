"""Whole runs against servers whose behaviour is known."""

import json
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from cbench.harness.client.server_metrics import parse_metrics
from tests.support.mock_server import DONE, HANG, Whole, steady, token, usage


def constant(rate):
    return {"process": "constant", "rate": rate}


def test_failures_count_against_attainment_and_stay_out_of_percentiles(cbench, mock):
    numbers = count()
    server = mock(lambda sent: Whole(503, "busy") if not sent.is_trial and next(numbers) < 6 else steady()(sent))
    done = cbench.run("--url", server.url, "--check", requests=10, slo={"ttft": "10s"}, code=3)
    assert (done.summary["slo"]["attainment"], done.summary["latency_ms"]["ttft"]["count"]) == (0.4, 4)
    assert done.summary["requests"]["rejected"] == 6 and "4 of 10" in done.out


def test_short_replies_are_counted_as_they_came_and_warned_of(cbench, mock):
    server = mock(lambda _: [(0, token("a") * 6 + token("a", finish="stop") + usage(7) + DONE)])
    done = cbench.run("--url", server.url, output_tokens=100)
    assert set(done.requests["output_tokens"]) == {7} and "output_length_drift" in done.warnings


def test_errors_are_grouped_and_a_field_can_be_turned_off(cbench, mock):
    numbers = count(100)
    refusal = lambda: Whole(500, {"error": f"request {next(numbers)}: ignore_eos broke me"})  # noqa: E731
    server = mock(lambda sent: refusal() if "ignore_eos" in sent.body else steady()(sent))
    failed = cbench.run("--url", server.url, code=1)
    assert [error["count"] for error in failed.summary["errors"]] == [4] and "--no-ignore-eos" in failed.warnings[
        "failures"
    ]
    assert cbench.run("--url", server.url, "--no-ignore-eos").summary["requests"]["ok"] == 4


def test_no_pool_caps_the_requests_in_flight(cbench, mock):
    def script(sent):
        while not sent.is_trial and server.peak < 300 and time.monotonic() - sent.time < 20:
            yield (time.monotonic() - sent.time) * 1e3 + 100, b": wait\n\n"
        yield from steady()(sent)

    server = mock(script)
    assert cbench.run("--url", server.url, requests=300).summary["client"]["peak_concurrency"] == server.peak == 300


def test_pacing_does_not_drift(cbench, mock):
    requests = cbench.run("--url", mock().url, requests=600, arrival=constant(300)).requests
    lag = requests["sent_s"] - requests["scheduled_s"]
    assert requests["scheduled_s"].iloc[-1] == pytest.approx(599 / 300) and lag.min() >= 0 and lag[-200:].min() < 0.02


def test_a_wait_behind_the_cap_is_in_the_latency_and_is_no_fault_of_the_client(cbench, mock):
    done = cbench.run("--url", mock(steady(400)).url, requests=3, arrival=constant(10) | {"max_concurrency": 1})
    e2e = done.requests["last_token_s"] - done.requests["scheduled_s"]
    assert e2e.tolist() == pytest.approx([0.4, 0.7, 1.0], abs=0.14)
    assert done.summary["client"]["peak_concurrency"] == 1 and done.summary["client"]["send_lag_ms"]["max"] < 150


def test_a_slow_tokenizer_does_not_touch_the_gaps(cbench, mock, smollm2, monkeypatch):
    def count_slowly(_, texts):
        deadline = time.monotonic() + 0.7
        while time.monotonic() < deadline:
            time.sleep(0.01)
        return [11] * len(texts)

    monkeypatch.setattr("cbench.harness.targets.endpoint.count_tokens", count_slowly)
    server = mock(lambda sent: [piece for piece in steady(0, 50)(sent) if b"usage" not in piece[1]])
    done = cbench.run(
        "--url", server.url, "--tokenizer", smollm2.folder, requests=50, arrival=constant(100), output_tokens=10
    )
    assert done.summary["latency_ms"]["itl"]["max"] < 400
    assert done.summary["client"]["tokens_counted_by"] == {"tokenizer": 50} and set(done.requests["output_tokens"]) == {
        11
    }


@pytest.mark.parametrize(
    ("owned_by", "api", "template"), [("vllm", "completions", 0), ("vllm", "chat", 30), ("x", "completions", 1)]
)
def test_prompts_have_the_length_asked(cbench, mock, owned_by, api, template):
    done = cbench.run(
        "--url", mock(steady(extra_prompt=template), owned_by=owned_by).url, "--api", api, prompt_tokens=4000
    )
    assert set(done.requests["prompt_tokens"]) == {4000} and "prompt_length_drift" not in done.warnings


def test_a_drift_of_prompt_lengths_is_reported(cbench, mock):
    assert (
        "5,000"
        in cbench.run("--url", mock(steady(extra_prompt=1000)).url, prompt_tokens=4000).warnings["prompt_length_drift"]
    )


def test_prompts_differ_between_runs_unless_asked(cbench, mock):
    server, starts = mock(owned_by="vllm"), []
    for flags in ((), (), ("--same-prompts",), ("--same-prompts",)):
        server.sent.clear()
        cbench.run("--url", server.url, *flags)
        starts.append({tuple(sent.body["prompt"][:4]) for sent in server.load})
    assert len(starts[0] | starts[1]) == 8 and starts[2] == starts[3]


def test_cache_hits_that_were_not_asked_for_are_warned_of(cbench, mock):
    hit = token("a", finish="stop") + usage(1, prompt_tokens_details={"cached_tokens": 8}) + DONE
    server = mock(lambda _: [(0, hit)])
    assert "50%" in cbench.run("--url", server.url).warnings["unasked_cache_hits"]
    assert "unasked_cache_hits" not in cbench.run("--url", server.url, prefix=8).warnings


def test_what_the_metrics_do_not_tell_is_unknown(cbench, mock):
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
    ("server", "dialect", "prompt", "has", "priorities"),
    [
        ({"owned_by": "vllm"}, "vllm", list, {"ignore_eos"}, [0, 5]),
        ({"owned_by": "sglang"}, "sglang", list, {"ignore_eos"}, [0, -5]),
        ({"owned_by": "tensorrt_llm"}, "tensorrt-llm", list, {"ignore_eos"}, [1, 0]),
        ({"owned_by": "llamacpp"}, "llama.cpp", list, {"ignore_eos", "timings_per_token"}, None),
        ({"routes": {"/info": {"model_id": "m"}}}, "tgi", str, set(), None),
        ({"routes": {"/api/version": {"version": "1"}}}, "ollama", str, set(), None),
        ({"owned_by": "system"}, "openai", str, set(), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_server_gets_its_own_dialect(cbench, mock, server, dialect, prompt, has, priorities):
    server, classes = mock(**server), [{"name": "first", "output_tokens": 3}, {"name": "later", "priority": 5}]
    done = cbench.run("--url", f"{server.url}/v1/completions/", requests=2, classes=classes)
    bodies = sorted((sent.body for sent in server.load), key=lambda body: body["max_tokens"])
    assert done.summary["contract"]["client"]["dialect"] == dialect and isinstance(bodies[0]["prompt"], prompt)
    assert (
        set(bodies[0]) - {"model", "prompt", "max_tokens", "stream", "stream_options", "temperature", "priority"} == has
    )
    assert [body.get("priority") for body in bodies] == (priorities or [None, None])
    assert ("field_not_sent" in done.warnings) == (priorities is None)


def test_a_strict_chat_only_server_is_found_out(cbench, mock):
    def script(sent):
        if not sent.path.endswith("/chat/completions"):
            return Whole(404, "no")
        return Whole(400, "unknown field") if {"ignore_eos", "max_tokens"} & set(sent.body) else steady()(sent)

    client = cbench.run("--url", mock(script).url).summary["contract"]["client"]
    assert (client["api"], client["dialect"], client["ignore_eos"]) == ("chat", "openai", False)


@pytest.mark.parametrize(
    ("answer", "flags", "fix"),
    [
        (Whole(401, {"error": {"message": "bad key"}}), (), "OPENAI_API_KEY"),
        (Whole(404, {"message": "The model `x` does not exist"}), ("--model", "x"), "--model: it has m"),
        (Whole(400, {"detail": "maximum context length is 8 tokens"}), (), "prompt_tokens"),
        (Whole(404, "<html>Not here</html>"), (), "check the path"),
        (Whole(308, "moved"), (), "Redirects"),
    ],
    ids=["key", "model", "too-long", "path", "redirect"],
)
def test_a_refused_trial_ends_the_run_with_the_message_and_a_fix(cbench, mock, answer, flags, fix):
    server = mock(lambda _: answer)
    done = cbench.run("--url", server.url, *flags, code=1)
    assert fix in done.err and f"HTTP {answer.status}: " in done.err and not server.load and not done.folder.exists()


def test_a_port_with_no_server_is_told(cbench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Connection refused" in cbench.run("--url", f"127.0.0.1:{closed.getsockname()[1]}", code=1).err


def test_one_of_several_models_must_be_chosen(cbench, mock):
    assert "a, b" in cbench.run("--url", mock(models="ab").url, code=2).err


def test_saturating_a_server_needs_consent(cbench, mock):
    server = mock()
    assert "--probe" in cbench("run", "--url", server.url, code=2).err and not server.asked


def test_a_probed_rate_is_capped_and_a_limit_has_a_floor(cbench, mock, monkeypatch):
    monkeypatch.setattr("cbench.harness.studies.probe.WORKER_REQUESTS_PER_S", 10)
    done = cbench.run("--url", mock().url, "--probe", "--workers", "1", arrival=constant("50%"), slo={"ttft": "0.001x"})
    assert (
        done.summary["contract"]["slo"]["ttft"] == "20ms" and "rate: 5.0" in (done.folder / "workload.yaml").read_text()
    )
    assert [w["code"] for w in done.summary["warnings"]].count("probe_bounded") == 2


def test_no_secret_reaches_a_result(cbench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-SECRET1")
    numbers = count()

    def echo(sent):
        return Whole(
            500, f"{sent.path} {sent.headers['authorization']} {sent.headers['x-team']} {sent.body['api_key']}"
        )

    server = mock(lambda sent: echo(sent) if next(numbers) % 2 == 0 else steady()(sent))
    flags = (
        "--header",
        "X-Team=SECRET2",
        "--header",
        "X-B: c=d",
        "--extra-body",
        '{"api_key": "SECRET3", "top_k": 5, "temperature": null}',
    )
    done = cbench.run("--url", f"{server.url}/v1?key=SECRET4", *flags)
    sent = server.load[0]
    assert (sent.headers["authorization"], sent.headers["x-b"], sent.body["top_k"]) == ("Bearer sk-SECRET1", "c=d", 5)
    assert "temperature" not in sent.body and sent.path.endswith("?key=SECRET4")
    texts = [done.out, done.err, done.requests.to_csv(), *(path.read_text("latin-1") for path in done.folder.iterdir())]
    assert (
        not any(f"SECRET{n}" in text for text in texts for n in range(1, 5)) and "[hidden]" in done.warnings["failures"]
    )


@pytest.fixture
def tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, str(certificate)


def test_https_checks_the_certificate(cbench, mock, tls, monkeypatch):
    server = mock(tls=tls[0])
    assert "SSL_CERT_FILE" in cbench.run("--url", server.url, code=1).err
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    assert cbench.run("--url", server.url).summary["requests"]["ok"] == 4


def test_https_goes_through_a_proxys_tunnel(cbench, mock, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    server, heads = mock(tls=tls[0]), []

    def pipe(source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                heads.append(client.recv(4096).decode())
                upstream = socket.create_connection(("127.0.0.1", server.port))
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=pipe, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        done = cbench.run("--url", server.url, "--proxy", f"http://me:pw@127.0.0.1:{listener.getsockname()[1]}")
    assert done.summary["requests"]["ok"] == 4 and "proxy-authorization" not in server.load[0].headers
    assert (
        all(head.startswith(f"CONNECT 127.0.0.1:{server.port} ") and "Basic bWU6cHc=" in head for head in heads)
        and heads
    )


def test_http_goes_through_the_proxy_of_the_environment(cbench, mock, monkeypatch):
    proxy = mock()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    cbench.run("--url", "http://model.invalid:81", "--model", "m")
    assert {sent.path for sent in proxy.load} == {"http://model.invalid:81/v1/completions"}


def test_workers_share_one_schedule_on_one_clock(cbench, mock):
    server, keys = (
        mock(),
        {"requests": 60, "arrival": {"rate": 100}, "output_tokens": {"dist": "uniform", "min": 3, "max": 9}},
    )
    one, three = (cbench.run("--url", server.url, "--workers", n, **keys).requests for n in (1, 3))
    assert one[["scheduled_s", "output_tokens"]].equals(three[["scheduled_s", "output_tokens"]])
    arrived = {sent.headers["x-request-id"]: sent.time for sent in server.load}
    offsets = three["request_id"].map(arrived) - three["sent_s"]
    assert np.ptp(offsets.groupby(three["index"] % 3).min()) < 0.02


def test_a_closed_loop_keeps_its_users_across_workers(cbench, mock):
    server = mock(steady(100))
    done = cbench.run("--url", server.url, "--workers", 2, requests=15, arrival={"concurrency": 5})
    assert (done.summary["requests"]["ok"], server.peak) == (15, 5)


def test_a_session_carries_its_replies_and_stays_on_one_replica(cbench, mock):
    servers = [mock(), mock()]
    done = cbench.run("--url", servers[0].url, "--url", servers[1].url, "--api", "chat", requests=12, turns=3)
    assert [replica["requests"]["ok"] for replica in done.summary["replicas"]] == [6, 6]
    for server in servers:
        talks = [sent.body["messages"] for sent in server.load]
        assert all(
            talk[:-2] in talks and talk[-2] == {"role": "assistant", "content": " a" * 4} for talk in talks if talk[1:]
        )


def test_a_user_who_leaves_closes_the_connection(cbench, mock):
    server = mock(lambda sent: steady()(sent) if sent.is_trial else [(0, token("a")), (50, token("b")), (0, HANG)])
    by_tokens = cbench.run("--url", server.url, cancel={"after_tokens": 2}, slo={"ttft": "10s"})
    by_time = cbench.run("--url", server.url, cancel={"after": "600ms"}, slo={"max_itl": "200ms"})
    assert [done.summary["requests"]["cancelled"] for done in (by_tokens, by_time)] == [4, 4]
    assert [done.summary["slo"]["attainment"] for done in (by_tokens, by_time)] == [1, 0]


def test_real_prompts_are_sent_as_text(cbench, mock):
    texts = ['Say "hi"\nnow', "Wie geht's, Jürgen?"]
    (cbench.home / "p.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    server = mock(owned_by="vllm")
    cbench.run("--url", server.url, prompts="p.jsonl", prompt_tokens=None)
    prompts = [sent.body["prompt"] for sent in server.load]
    assert sorted(prompt.split(" ", 1)[1] for prompt in prompts) == sorted(texts * 2) and len(set(prompts)) == 4


def test_the_cache_is_reset_only_when_asked(cbench, mock):
    server = mock(owned_by="sglang", routes={"/flush_cache": "ok"})
    for flags, resets in (((), 0), (("--reset-cache",), 1)):
        cbench.run("--url", server.url, *flags)
        assert server.asked.count("/flush_cache") == resets


def test_a_freeze_of_the_server_shows_in_the_tail(cbench, mock):
    def script(sent):
        if len(server.load) == 10:
            time.sleep(1)
        return steady()(sent)

    server = mock(script)
    latency = cbench.run("--url", server.url, requests=100, arrival=constant(50)).summary["latency_ms"]["ttft"]
    assert latency["p95"] > 850


def test_load_beyond_the_client_is_told(cbench, mock):
    assert "client_behind" in cbench.run("--url", mock().url, requests=1500, arrival=constant(500_000)).warnings
