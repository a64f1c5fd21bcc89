"""What a reader should know before trusting a run's metrics."""

from collections.abc import Iterator

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.response_warnings import response_warnings
from cbench.harness.arrays import known
from cbench.harness.formatting import milliseconds, number, percent, pluralize
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.summary import Summary

_MIN_LAG_MS, _LAG_FRACTION_OF_TTFT = 5.0, 0.05
SESSIONS_OUTGROW = "To keep sessions within it, use --set turns.compact_at=TOKENS, or trace.max_prompt for a trace."
_RATE_DRIFT = 0.1
_EVICTED_SHARE = 0.02  # of the prompt tokens; less is the rounding to blocks
_MIN_SAMPLES = {"p95": 20, "p99": 100}  # with fewer, not one request lies beyond the percentile


def run_warnings(metrics: RequestMetrics, summary: Summary) -> list[RunWarning]:
    checks = (_ending, _client, _failures, _load, response_warnings, _samples, _swap, _thinned)
    return [*(warning for check in checks for warning in check(metrics, summary)), *metrics.run.info.warnings]


def _ending(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    info = metrics.run.info
    if info.status != "complete":
        planned = f" of the {info.planned_requests:,} planned" if info.planned_requests else ""
        covers = f"These results cover {pluralize(len(metrics.table), 'request')}{planned}."
        yield RunWarning("partial", f"Partial run: {(info.failure or 'it was interrupted').rstrip('.')}. {covers}")
    if growth := summary.slo.queue_growth:
        whose = f" of the class {summary.slo.growing_class}" if len(info.classes) > 1 else ""
        grew = f"Latency{whose} grew by {milliseconds(growth * 1e3)} each second"
        yield RunWarning("queue_growing", f"{grew}, so a longer run at this load would do worse.")


def _client(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    client = summary.client
    lag = max(client.send_lag_ms.p99 or 0, (client.loop_lag_ms or {}).get("p99", 0))
    ttft = summary.latency_ms["ttft_from_send" if metrics.timings.generates else "e2e"].p50 or 0
    if lag > max(_MIN_LAG_MS, _LAG_FRACTION_OF_TTFT * min(ttft, 1000)):
        yield RunWarning(
            "client_behind",
            f"The client fell behind by {milliseconds(lag)} at p99, and that is in these latencies. "
            "Lower the load, or give the client more cores and --workers.",
        )
    if (faults := metrics.outcomes.client_fault).any():
        yield RunWarning(
            "client_fault",
            f"{pluralize(int(faults.sum()), 'request')} could not be sent: {metrics['error'][faults][0]}. They do not "
            "count against the server, which got less load than declared. Raise `ulimit -n`, or add --workers.",
        )


def _failures(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    if errors := [error for error in summary.errors if error.outcome != "unfinished"]:
        hint = " Try --no-ignore-eos." if "ignore_eos" in errors[0].message else ""
        if "context" in errors[0].message and (metrics["turn"][~metrics.outcomes.ok] > 0).any():
            hint = f" {SESSIONS_OUTGROW}"
        yield RunWarning(
            "failures",
            f"{summary.requests.failed:,} of {pluralize(len(metrics.table), 'request')} failed or were rejected, and "
            f"the percentiles leave them out. {errors[0].count:,} like this: {errors[0].message.rstrip('.')}.{hint}",
        )


def _load(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    info = metrics.run.info
    rates = [traffic.declared_rate_per_s or 0 for traffic in info.classes.values()]
    sent_s = metrics.table["sent_s"][metrics["turn"] == 0]
    if not all(rates) or len(sent_s) < 10 or not metrics.goodput_span_s or info.offered_s is None:
        return
    span_s = min(info.offered_s, metrics.goodput_span_s)
    declared, scheduled = sum(rates), len(sent_s) / span_s
    sent = len(known(sent_s)) / known(sent_s).max(initial=span_s)
    if abs(sent / declared - 1) > _RATE_DRIFT:
        was_on_time = abs(sent / scheduled - 1) < _RATE_DRIFT / 2
        why = "the schedule is too short for its arrival process" if was_on_time else "sends were held back"
        yield RunWarning(
            "rate_drift", f"The load was {number(sent)} requests/s and not the declared {number(declared)}: {why}."
        )


def _thinned(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    kept, thinned = [], ~np.isnan(metrics["thinned_max_itl_s"])
    if thinned.any():
        kept.append(f"ITL's percentiles come from {percent(1 - thinned.mean())} of the requests")
    if sample_s := metrics.run.info.fleet.step_sample_s:
        kept.append(f"causes and the engine's figures come from one step in every {milliseconds(sample_s * 1e3)}")
    if kept:
        yield RunWarning(
            "thinned", f"To fit in memory, {', and '.join(kept)}. The other latencies cover every request."
        )


def _swap(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    """Swap space is host memory too, and is easily taken for offload."""
    engine, curve, stats = summary.config.target.engine, summary.cache_curve, summary.engine
    if not (engine and curve) or engine.offload_tokens:
        return
    is_asked = engine.on_full in ("swap", "auto") or (summary.config.target.engine_options or {}).get("swap_tokens")
    if is_asked and curve.hit_rates[-1] - (stats.prefix_hit_rate or 0) > _EVICTED_SHARE:
        did = "" if stats.swaps else ", and it swapped none"
        yield RunWarning(
            "swap_is_not_offload",
            f"--on-full {engine.on_full} moves only preempted requests to host memory{did}. "
            "To keep evicted prefixes there, use --offload-gb or --offload-tokens.",
        )


def _samples(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    counts = {name: group.requests.ok for name, group in summary.classes.items()}
    name = min(counts, key=lambda name: counts[name] or np.inf)
    if percentiles := [label for label, needed in _MIN_SAMPLES.items() if 0 < counts[name] < needed]:
        whose = f" of the class {name}" if len(counts) > 1 else ""
        yield RunWarning(
            "few_samples",
            f"Too few samples for {' and '.join(percentiles)}{whose}: {counts[name]}, "
            f"where p99 needs {_MIN_SAMPLES['p99']}.",
        )
