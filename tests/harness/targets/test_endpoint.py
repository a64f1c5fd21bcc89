"""Whole runs against servers whose behaviour is known."""

import json
import time
from itertools import count

import numpy as np
import psutil
import pytest

from tests.support.mock_server import HANG, Whole, steady, token


def constant(rate):
    return {"process": "constant", "rate": rate}


def test_failures_count_against_attainment_and_stay_out_of_percentiles(cbench, mock):
    numbers = count()
    server = mock(lambda sent: Whole(503, "busy") if not sent.is_trial and next(numbers) < 6 else steady()(sent))
    done = cbench.run("--url", server.url, "--check", requests=10, slo={"ttft": "10s"}, code=3)
    assert (done.summary["slo"]["attainment"], done.summary["latency_ms"]["ttft"]["count"]) == (0.4, 4)
    assert done.summary["requests"]["rejected"] == 6 and "4 of 10" in done.out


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


def test_prompts_differ_between_runs_unless_asked(cbench, mock):
    server, starts = mock(owned_by="vllm"), []
    for flags in ((), (), ("--same-prompts",), ("--same-prompts",)):
        server.sent.clear()
        cbench.run("--url", server.url, *flags)
        starts.append({tuple(sent.body["prompt"][:4]) for sent in server.load})
    assert len(starts[0] | starts[1]) == 8 and starts[2] == starts[3]


def test_saturating_a_server_needs_consent(cbench, mock):
    server = mock()
    assert "--probe" in cbench("run", "--url", server.url, code=2).err and not server.asked


def test_a_probed_rate_is_capped_and_a_limit_has_a_floor(cbench, mock, monkeypatch):
    monkeypatch.setattr("cbench.harness.running.probe.WORKER_REQUESTS_PER_S", 10)
    done = cbench.run("--url", mock().url, "--probe", "--workers", "1", arrival=constant("50%"), slo={"ttft": "0.001x"})
    assert (
        done.summary["contract"]["slo"]["ttft"] == "20ms" and "rate: 5.0" in (done.folder / "workload.yaml").read_text()
    )
    assert [w["code"] for w in done.summary["warnings"]].count("probe_bounded") == 2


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


def test_a_session_carries_its_responses_and_stays_on_one_replica(cbench, mock):
    servers = [mock(), mock()]
    done = cbench.run("--url", servers[0].url, "--url", servers[1].url, "--api", "chat", requests=12, turns=3)
    assert [replica["requests"]["ok"] for replica in done.summary["replicas"]] == [6, 6]
    for server in servers:
        conversations = [sent.body["messages"] for sent in server.load]
        assert all(
            messages[:-2] in conversations and messages[-2] == {"role": "assistant", "content": " a" * 4}
            for messages in conversations
            if messages[1:]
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


def test_load_beyond_the_client_is_warned_of(cbench, mock):
    assert "client_behind" in cbench.run("--url", mock().url, requests=1500, arrival=constant(500_000)).warnings


def test_a_frozen_worker_ends_the_run_with_the_records_so_far(cbench, mock, monkeypatch):
    monkeypatch.setattr("cbench.harness.client.load.worker_pool._MAX_SILENCE_S", 2.0)
    frozen = []

    def script(sent):
        if len(server.load) == 30:
            frozen.extend(p for p in psutil.Process().children() if "cbench.harness.client.load.worker" in p.cmdline())
            frozen[0].suspend()
        return steady()(sent)

    server = mock(script)
    done = cbench.run("--url", server.url, requests=1000, arrival=constant(50), code=1)
    assert "froze" in done.warnings["partial"] and 10 < done.summary["requests"]["ok"] <= 30
    assert not frozen[0].is_running()


@pytest.mark.parametrize("answer", [{"success": False}, Whole(400, "requests are running")], ids=["vllm", "sglang"])
def test_a_cache_reset_that_fails_is_an_error(cbench, mock, answer):
    server = mock(owned_by="vllm", routes={"/reset_prefix_cache": answer})
    assert "did not reset" in cbench.run("--url", server.url, "--reset-cache", code=1).err and not server.load


def test_a_whole_conversation_is_sent_to_the_chat_api(cbench, mock):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"text {n}"} for n, role in enumerate(roles)]
    (cbench.home / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    server = mock(owned_by="vllm")
    cbench.run("--url", server.url, prompts="chats.jsonl", prompt_tokens=None)
    sent = server.load[0].body["messages"]
    assert sent[1:] == messages[1:] and sent[0]["role"] == "system" and sent[0]["content"].endswith(" text 0")
