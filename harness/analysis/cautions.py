"""The harness's judgement of its own measurement."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cbench.harness.analysis.judged import RequestMetrics
from cbench.harness.formatting import milliseconds, number, percent, pluralize
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import CLIENT_FAULT

_MIN_LAG_MS, _LAG_SHARE_OF_TTFT = 5.0, 0.05
_RATE_DRIFT, _LENGTH_DRIFT, _UNASKED_HITS = 0.1, 0.02, 0.05
_SAMPLES_FOR = {"p95": 20, "p99": 100}  # with fewer, not one request lies beyond the percentile

Summary = dict[str, Any]


def cautions(judged: RequestMetrics, summary: Summary) -> list[RunWarning]:
    checks = (_ending, _client, _failures, _load, _lengths, _cache, _samples)
    return [*(notice for check in checks for notice in check(judged, summary)), *judged.run.info.notices]


def _ending(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    info = judged.run.info
    if info.status != "complete":
        planned = f" of the {info.planned_requests:,} planned" if info.planned_requests else ""
        covers = f"These results cover {pluralize(len(judged.table), 'request')}{planned}."
        yield RunWarning("partial", f"Partial run: {(info.failure or 'it was interrupted').rstrip('.')}. {covers}")
    if growth := summary["slo"]["queue_growth"]:
        yield RunWarning(
            "queue_growing",
            f"Waits grew by {milliseconds(growth * 1e3)} each second, so a longer run at this load would do worse.",
        )


def _client(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    client = summary["client"]
    lag = max(client["send_lag_ms"]["p99"] or 0, (client["loop_lag_ms"] or {}).get("p99", 0))
    from_send = summary["latency_ms"]["ttft_from_send"]["p50"] or 0
    if lag > max(_MIN_LAG_MS, _LAG_SHARE_OF_TTFT * min(from_send, 1000)):
        yield RunWarning(
            "client_behind",
            f"The client fell behind by {milliseconds(lag)} at p99, and that is in these latencies. "
            "Lower the load, or give the client more cores and --workers.",
        )
    if (faults := judged.where("code", CLIENT_FAULT)).any():
        yield RunWarning(
            "client_fault",
            f"{pluralize(int(faults.sum()), 'request')} never left: {judged['error'][faults][0]}. They do not count "
            "against the server, which got less load than declared. Raise `ulimit -n`, or add --workers.",
        )


def _failures(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    if errors := [error for error in summary["errors"] if error["outcome"] != "unfinished"]:
        failed, most = sum(summary["requests"][name] for name in ("error", "timeout", "rejected")), errors[0]
        hint = " Try --no-ignore-eos." if "ignore_eos" in most["message"] else ""
        yield RunWarning(
            "failures",
            f"{failed:,} of {pluralize(len(judged.table), 'request')} failed or were refused; the percentiles leave "
            f"them out. {most['count']:,} like this: {most['message'].rstrip('.')}.{hint}",
        )


def _load(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    rates = [own.declared_rate_per_s or 0 for own in judged.run.info.classes.values()]
    firsts = judged.table[judged.table["turn"] == 0]
    if not all(rates) or len(firsts) < 10 or not judged.goodput_span_s or judged.run.info.offered_s is None:
        return
    span = min(judged.run.info.offered_s, judged.goodput_span_s)
    declared, drawn = sum(rates), len(firsts) / span
    sent = firsts["sent_s"].count() / max(span, firsts["sent_s"].max())
    if abs(sent / declared - 1) > _RATE_DRIFT:
        is_chance = abs(sent / drawn - 1) < _RATE_DRIFT / 2
        why = (
            "the schedule's random gaps fell that way; more requests narrow it" if is_chance else "sends were held back"
        )
        yield RunWarning(
            "rate_drift", f"The load was {number(sent)} requests/s and not the declared {number(declared)}: {why}."
        )


def _lengths(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    ok = judged.table[judged["ok"]]
    hints = {
        "prompt": "--tokenizer makes text prompts exact",
        "output": "the server does not honour ignore_eos, or it is off",
    }
    for kind, hint in hints.items():
        asked, got = ok[[f"asked_{kind}_tokens", f"{kind}_tokens"]].dropna().to_numpy(float).T
        if np.abs(got - asked).sum() > _LENGTH_DRIFT * asked.sum():
            means = f"{number(got.mean())} tokens on average, and {number(asked.mean())} were asked for"
            yield RunWarning(f"{kind}_length_drift", f"{kind.capitalize()}s had {means}: {hint}.")
    if (ok["counted_by"] == "events").any() and judged.run.info.contract.get("target") == "endpoint":
        yield RunWarning(
            "tokens_estimated", "The server gave no token counts, so each event counts as one token; give --tokenizer."
        )


def _cache(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    hit_rate = summary["engine"]["prefix_hit_rate"] or 0
    if hit_rate > _UNASKED_HITS and not judged.run.info.contract.get("shared_prefixes"):
        yield RunWarning(
            "unasked_cache_hits",
            f"{percent(hit_rate)} of prompt tokens came from the server's prefix cache, though the workload shares no "
            "prefix. That flatters TTFT.",
        )


def _samples(judged: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    counts = {name: own["requests"]["ok"] for name, own in summary["classes"].items()}
    name = min(counts, key=lambda name: counts[name] or np.inf)
    if thin := [label for label, needed in _SAMPLES_FOR.items() if 0 < counts[name] < needed]:
        whose = f" of the class {name}" if len(counts) > 1 else ""
        yield RunWarning(
            "few_samples",
            f"Too few samples for {' and '.join(thin)}{whose}: {counts[name]}, where p99 needs {_SAMPLES_FOR['p99']}.",
        )
