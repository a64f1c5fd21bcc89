"""The definitions of docs/metrics.md, on records made by hand."""

import numpy as np
import pytest
from msgspec import to_builtins

from cbench.harness.analysis.live import LiveMetrics
from cbench.harness.analysis.request_metrics import request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.results.folder import ClassInfo, RunInfo
from cbench.harness.results.records import Record, RecordBatch
from cbench.harness.results.run import run_from_batches


def record(index, scheduled, times, outcome="ok", ended=None, sent=None, tokens=None):
    tokens = tokens or [1] * len(times)
    made = Record(
        "c", index, 0, scheduled, scheduled, 10, sum(tokens), outcome, prompt_tokens=10, output_tokens=sum(tokens)
    )
    made.begun_s = made.sent_s = scheduled if sent is None else sent
    made.ended_s = times[-1] if ended is None else ended
    made.event_times, made.event_tokens = np.array(times, float).tobytes(), np.array(tokens, np.int32).tobytes()
    return made


def summary_of(records, offered_s=None, **limits):
    classes = {"c": ClassInfo(limits, 0.9 if limits else None)}
    info = RunInfo(name="t", started="", status="complete", classes=classes, offered_s=offered_s)
    return to_builtins(summarize(request_metrics(run_from_batches(info, [RecordBatch(99, records)]))))


def test_latencies_count_from_the_scheduled_arrival():
    latency = summary_of([record(0, 1.0, [1.5, 1.6, 2.1], sent=1.2, tokens=[2, 1, 3])])["latency_ms"]
    assert {name: latency[name]["max"] for name in ("ttft", "ttft_from_send", "itl", "tpot", "e2e")} == {
        "ttft": 500,
        "ttft_from_send": 300,
        "itl": 500,
        "tpot": 150,
        "e2e": 1100,
    }
    assert latency["itl"]["count"] == 2 and latency["queue"] == {
        "count": 0,
        **dict.fromkeys(("mean", "p50", "p95", "p99", "max")),
    }


def test_percentiles_are_numpys_over_the_requests_that_succeeded():
    ttfts = np.random.default_rng(0).exponential(1, 77)
    records = [record(n, 0, [ttft]) for n, ttft in enumerate(ttfts)] + [record(77, 0, [50], "error")]
    found = summary_of(records)["latency_ms"]["ttft"]
    assert [found[p] for p in ("p50", "p95", "p99")] == pytest.approx(np.percentile(ttfts, [50, 95, 99]) * 1e3)


@pytest.mark.parametrize(
    ("other", "attainment"),
    [
        (record(1, 0, [1.0]), 1),  # on the limit, and one event has no TPOT
        (record(1, 0, [1.1]), 0.5),
        (record(1, 0, [0.1, 0.7]), 0.5),
        (record(1, 0, [], "rejected", 0.1), 0.5),
        (record(1, 0, [0.1], "timeout", 0.2), 0.5),
        (record(1, 0, [], "cancelled", 0.9), 1),
        (record(1, 0, [], "cancelled", 1.1), 0.5),
        (record(1, 0, [], "unfinished", 0.9), 1),
        (record(1, 0, [], "unfinished", 1.1), 0.5),
    ],
)
def test_attainment(other, attainment):
    assert summary_of([record(0, 0, [0.1, 0.2]), other], ttft=1.0, tpot=0.5)["slo"]["attainment"] == attainment


def test_goodput_is_over_the_offered_span_in_an_open_loop_only():
    records = [record(0, 0, [1, 2]), record(1, 1, [2, 8]), record(2, 3, [7, 8])]
    opened, closed = summary_of(records, 4.0, ttft=1.0), summary_of(records, ttft=1.0)
    assert (opened["slo"]["goodput_per_s"], closed["slo"]["goodput_per_s"]) == (2 / 4, 2 / 8)
    assert opened["throughput"] == {
        "requests_per_s": 3 / 8,
        "output_tokens_per_s": 6 / 8,
        "prompt_tokens_per_s": 30 / 8,
        "output_tokens_per_s_per_user": pytest.approx(3 / 8),
    }


def test_without_an_slo_nothing_is_judged(cbench):
    done = cbench.simulate()
    assert (done.summary["slo"]["attainment"], done.summary["slo"]["goodput_per_s"]) == (None, None)
    assert done.requests["good"].isna().all() and "No SLO was declared" in done.out


def test_requests_that_only_touch_do_not_overlap():
    assert summary_of([record(n, 0.2 * n, [0.2 * (n + 1)]) for n in range(3)])["client"]["peak_concurrency"] == 1


def test_live_totals_agree_with_the_summary():
    random, limits = np.random.default_rng(1), {"ttft": 1.0, "tpot": 0.8, "max_itl": 1.5, "e2e": 3.0}
    records = [record(n, 0, random.exponential(0.6, random.integers(1, 6)).cumsum()) for n in range(300)]
    live = LiveMetrics({"c": ClassInfo(limits)}, 300, None)
    live.add(RecordBatch(9, records))
    summary = summary_of(records, **limits)
    assert 1 - live.misses.total() / 300 == pytest.approx(summary["slo"]["attainment"])
    assert live.latency_ms(50) == pytest.approx(summary["latency_ms"]["ttft"]["p50"], rel=0.02)


def test_thin_percentiles_and_a_drifting_rate_are_warned_of(cbench):
    assert "p95 and p99" in cbench.simulate().warnings["few_samples"]
    capped = {"process": "constant", "rate": 100, "max_concurrency": 1}
    assert "held back" in cbench.simulate(requests=100, arrival=capped).warnings["rate_drift"]
    assert not cbench.simulate(requests=100, arrival={"process": "constant", "rate": 10}).warnings
