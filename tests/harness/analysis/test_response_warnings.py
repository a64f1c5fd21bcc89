"""A metric that the stream cannot support is null or has a warning, and each warning names the true cause."""

from functools import partial

import numpy as np
import pytest

from cbench.harness.analysis.request_metrics import request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.client.protocol.response import is_buffered
from cbench.harness.results.config import ClientConfig, RunConfig, TargetConfig
from cbench.harness.results.folder import ClassInfo, PercentileLimit, RunInfo
from cbench.harness.results.records import Record, RecordBatch, ServerStats
from cbench.harness.results.run import run_from_batches
from tests.support.mock_server import DONE, DROP, steady, token, usage


def record(times=None, tokens=None, prompt=(100, 100), output=(20, 20), **fields):
    """`prompt` and `output` are the tokens asked for and counted. By default there is a token each 25 ms."""
    times = 0.1 + 0.025 * np.arange(output[1]) if times is None else np.array(times, float)
    defaults = {"turn": 0, "finish_reason": "length", "counted_by": "server", "sent_s": 0.0, "ended_s": times[-1]}
    made = Record(
        traffic_class="c",
        index=0,
        scheduled_s=0.0,
        due_s=0.0,
        first_answer_s=times[0],
        outcome="ok",
        asked_prompt_tokens=prompt[0],
        prompt_tokens=prompt[1],
        asked_output_tokens=output[0],
        output_tokens=output[1],
        event_times=times.tobytes(),
        event_tokens=np.array(tokens or [1] * len(times), np.int32).tobytes(),
        **defaults | fields,
    )
    made.buffered = is_buffered(made)
    return made


def summary_of(records, traffic=None, **client):
    defaults = {"api": "chat", "dialect": "vllm", "prompts": "text", "ignore_eos": True}
    config = RunConfig(target=TargetConfig(client=ClientConfig(**defaults | client)))
    info = RunInfo(
        name="", started="", config=config, contract={}, classes={"c": traffic or ClassInfo()}, status="complete"
    )
    return summarize(request_metrics(run_from_batches(info, [RecordBatch(1.0, records)])))


def warnings_of(records, **client):
    return {warning.code: warning.message for warning in summary_of(records, **client).warnings}


@pytest.mark.parametrize(
    ("times", "tokens", "is_expected"),
    [
        ([0.5] * 20, None, True),
        (0.5 + 0.0001 * np.arange(20), None, True),
        ([0.25] * 10 + [0.5] * 10, None, True),
        ([0.5], [20], True),
        ([0.25, 0.5], [1, 19], True),
        ([0.25, 0.5], [10, 10], False),
        ([0.1] + [0.5] * 19, None, False),
        (5 + 0.001 * np.arange(20), None, False),
        ([0.001] * 20, None, False),
    ],
    ids=[
        *("at-once", "replayed", "two-flushes", "one-event", "two-uncounted-events", "two-counted-events"),
        *("held-after-the-first", "fast-after-a-queue", "instant-server"),
    ],
)
def test_a_response_is_buffered_if_its_tpot_would_be_too_low(times, tokens, is_expected):
    assert record(times, tokens).buffered == is_expected


@pytest.mark.parametrize(
    ("traffic", "is_met"),
    [
        (ClassInfo({"tpot": 0.01}, 0.9), False),
        (ClassInfo({"max_itl": 0.01}, 0.9), False),
        (ClassInfo(percentile_limits=[PercentileLimit("tpot", 95, 0.01)]), False),
        (ClassInfo(percentile_limits=[PercentileLimit("itl", 50, 0.01)]), False),
        (ClassInfo({"e2e": 1.0}, 0.9), True),
    ],
)
def test_a_buffered_response_meets_no_limit_on_the_time_between_tokens(traffic, is_met):
    summary = summary_of([record([0.5] * 20)], traffic)
    assert summary.slo.met == is_met and summary.latency_ms["itl"].p50 is None


def test_a_gateway_that_holds_the_stream_is_named(cbench, mock):
    def in_one_write(sent):
        times_ms, pieces = zip(*steady(500)(sent), strict=True)
        return [(max(times_ms), b"".join(pieces))]

    done = cbench.run("--url", mock(in_one_write).url, "--check", output_tokens=20, slo={"tpot": "10ms"}, code=3)
    assert done.summary["latency_ms"]["tpot"]["p50"] is None and "buffering" in done.warnings["buffered_responses"]


def test_bursts_and_events_of_several_tokens_are_named():
    assert "bursty_stream" in warnings_of([record([0.1] + [0.3] * 10 + [0.5] * 9)])
    assert "4 tokens" in warnings_of([record([0.1, 0.2, 0.3, 0.4, 0.5], [4] * 5)])["multi_token_events"]
    assert set(warnings_of([record()])) <= {"few_samples", "not_converged"}


def test_a_request_that_was_dropped_and_resent_is_counted(cbench, mock):
    seen = set()

    def drop_the_first_attempt(sent):
        is_new = sent.headers["x-request-id"] not in seen
        seen.add(sent.headers["x-request-id"])
        return DROP if is_new and sent.is_on_reused_connection else steady()(sent)

    server = mock(drop_the_first_attempt)
    done = cbench.run("--url", server.url, requests=10, arrival={"concurrency": 1, "think": "20ms"})
    dropped = len(server.load) - 10
    assert dropped and done.requests["resent"].sum() + done.summary["requests"]["error"] >= dropped
    assert f"dropped {done.requests['resent'].sum()} of 10" in done.warnings["requests_resent"]


@pytest.mark.parametrize(
    ("prompts", "client", "cause"),
    [
        (
            [(1000, 256), (100, 100)],
            {"dialect": "ollama"},
            "truncated long prompts to 256 tokens or fewer; raise num_ctx",
        ),
        (
            [(100, 501), (1000, 1000)],
            {"template_tokens": 500},
            "adds 500 tokens to each prompt, from its chat template",
        ),
        ([(100, 100, 0), (220, 231, 1), (340, 362, 2)], {}, "the chat template adds 11 tokens for each earlier turn"),
        ([(100, 130), (1000, 1300)], {}, "--tokenizer makes text prompts exact"),
        ([(100, 130), (1000, 1300)], {"has_tokenizer": True}, "splits text differently"),
        ([(16, 17)], {"prompts": "token ids"}, "the server adds 1 token"),
    ],
)
def test_a_drift_of_prompt_lengths_has_its_true_cause(prompts, client, cause):
    records = [record(prompt=prompt[:2], turn=sum(prompt[2:])) for prompt in prompts]
    assert cause in warnings_of(records, **client)["prompt_length_drift"]


short = partial(record, output=(100, 20))


@pytest.mark.parametrize(
    ("records", "client", "cause"),
    [
        ([short(finish_reason="stop")], {}, "does not honour ignore_eos"),
        ([short(finish_reason="stop")], {"ignore_eos": False}, "ignore_eos was not sent"),
        ([short(finish_reason="stop")], {"ignore_eos": False, "dialect": "triton"}, "triton dialect has no ignore_eos"),
        ([short(finish_reason="stop")], {"extra_body": {"stop": "…"}}, "stop sequence"),
        ([short(finish_reason="tool_calls")], {}, "tool call"),
        ([short(hidden_reasoning_tokens=80)], {}, "reasoning"),
        ([short(counted_by="events")], {}, "an event can hold several tokens"),
        ([short(), short(prompt=(90, 90), output=(100, 30))], {}, "context length of 120 tokens"),
        ([short(), short(prompt=(50, 50))], {}, "a lower limit of its own"),
        ([record(output=(10, 20))], {}, "does not honour max_tokens"),
    ],
)
def test_a_drift_of_output_lengths_has_its_true_cause(records, client, cause):
    assert cause in warnings_of(records, **client)["output_length_drift"]


def test_a_long_chat_template_is_allowed_for_in_lengths_and_cache_hits(cbench, mock):
    def script(sent):
        counts = usage(sent.wanted, sent.prompt_tokens + 500, prompt_tokens_details={"cached_tokens": 496})
        return [(0, token("a") * (sent.wanted - 1) + token("a", finish="length") + counts + DONE)]

    done = cbench.run("--url", mock(script).url, "--api", "chat", prompt_tokens=1000)
    assert set(done.requests["prompt_tokens"]) == {1000} and done.summary["engine"]["prefix_hit_rate"] == 0.496
    assert not {"prompt_length_drift", "unasked_cache_hits"} & set(done.warnings)


def test_cache_hits_beyond_the_template_are_warned_of_unless_the_workload_shares_a_prefix(cbench, mock):
    assert (
        "50%"
        in warnings_of([record(server_stats=ServerStats(cached_tokens=50))], template_tokens=30)["unasked_cache_hits"]
    )
    hit = token("a", finish="stop") + usage(1, prompt_tokens_details={"cached_tokens": 8}) + DONE
    assert "unasked_cache_hits" not in cbench.run("--url", mock(lambda _: [(0, hit)]).url, prefix=8).warnings
