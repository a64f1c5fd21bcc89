"""A run's charts. Each holds a bounded number of points, however long the run."""

from collections.abc import Callable, Iterator

import numpy as np

from cbench.harness.analysis.fleet import replica_spans
from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.charts import RED, TIME, Axis, Chart, Region, Series, limit_lines, rounded
from cbench.harness.report.run.fleet import fleet_charts
from cbench.harness.results.columns import Columns
from cbench.harness.results.run import Events
from cbench.harness.results.summary import Summary

_BINS, _RATE_BINS, _MAX_CLASSES = 400, 80, 6
_QUANTILES = np.concatenate([np.linspace(0, 0.9, 46), np.linspace(0.905, 1, 39)])
_EVENTS_AT_ONCE = 1 << 15


def distributions(metrics: RequestMetrics, summary: Summary) -> Iterator[Chart]:
    classes = dict(list(summary.classes.items())[:_MAX_CLASSES])
    rows = {name: metrics.where("class", name) for name in classes}
    percentiles = rounded(_QUANTILES * 100)
    for name, latency in LATENCIES.items():
        limits = [group.slo.limits_ms.get(name) for group in classes.values()]
        limits += [
            p.limit_ms for group in classes.values() for p in group.slo.percentiles.values() if p.latency == name
        ]
        if not latency.headline and not any(limits):
            continue
        series = []
        for style, class_name in enumerate(classes):
            latencies = metrics.series(name, rows[class_name])
            if len(latencies.values):
                values = [latencies.quantile(fraction) * 1e3 for fraction in _QUANTILES.tolist()]
                series.append(Series(class_name if len(classes) > 1 else "", rounded(values), percentiles, style))
        if series:
            axes = Axis(latency.label, "ms", "log"), Axis("percentile", "percent")
            yield Chart(latency.label, *axes, series, limit_lines("x", limits))


def run_end_s(metrics: RequestMetrics) -> float:
    return float(np.fmax(metrics["ended_s"], metrics["scheduled_s"]).max(initial=1e-3))


def over_time(metrics: RequestMetrics, summary: Summary) -> Iterator[Chart]:
    run, end_s, steady = metrics.run, run_end_s(metrics), summary.steady_state
    yield from fleet_charts(metrics)
    if len(run.events.times) and metrics.timings.generates:
        edges = np.linspace(0, end_s, _RATE_BINS + 1)
        rates = _tokens_by_bin(run.events, edges) / edges[1]
        regions = [Region(steady.start_s, steady.end_s, "steady window")] if steady and not run.info.has_curve else []
        series = Series("", rounded(_middles(edges)), rounded(rates))
        yield Chart("Output tokens", TIME, Axis("tokens/s"), [series], regions=regions)
    edges = np.linspace(0, end_s, _BINS + 1)
    levels = {
        f", {pool.name} pool" if pool.name else "": _from_step_log(metrics, pool, edges) for pool in pool_logs(metrics)
    }
    if not levels:
        sent = metrics.table.take(~np.isnan(metrics["sent_s"] + metrics["ended_s"]))
        in_flight = _mean_level(sent["sent_s"], sent["ended_s"], edges)(np.ones(len(sent)))
        counts, kv_usage = _from_scraped_metrics(run.samples, max(float(edges[1]), 1.0))
        counts.insert(0, Series("in flight", rounded(_middles(edges)), rounded(in_flight)))
        levels[""] = counts, kv_usage
    for whose, (counts, kv_usage) in levels.items():
        yield Chart(f"Batch and queue{whose}", TIME, Axis("requests"), counts)
        if kv_usage:
            yield Chart(f"KV cache usage{whose}", TIME, Axis("in use", "percent"), kv_usage)


def _tokens_by_bin(events: Events, edges: Floats) -> Floats:
    """In parts that stay in the processor's cache."""
    totals, num_bins = np.zeros(len(edges)), len(edges) - 1
    for start in range(0, len(events.times), _EVENTS_AT_ONCE):
        part = slice(start, start + _EVENTS_AT_ONCE)
        bins = (events.times[part] * (num_bins / edges[-1]) + 1).astype(int).clip(0, num_bins)
        totals += np.bincount(bins, events.tokens[part], len(edges))
    return totals[1:]  # the first holds those before the start


def _from_step_log(metrics: RequestMetrics, pool: PoolLog, edges: Floats) -> tuple[list[Series], list[Series]]:
    steps, kv_tokens = pool.steps, pool.engine.kv_tokens * pool.engine.schedulers
    start, times = steps["start_s"], rounded(_middles(edges))
    mean_level = _mean_level(*pool.spans(steps), edges)
    counts = [
        Series(label, times, rounded(mean_level(steps[column])), style)
        for style, (label, column) in enumerate(
            {"running": "sequences", "waiting": "waiting", "swapped": "swapped"}.items()
        )
        if steps[column].any()
    ]
    used = steps["kv_used_tokens"] * 100 / kv_tokens
    mean_used = mean_level(used)
    if pool.engine.is_scaled:
        ready, gone = replica_spans(metrics, pool.name, "ready_s", "gone_s")
        mean_used *= pool.engine.replica_range[1] / _mean_level(ready, gone, edges)(np.ones(len(ready))).clip(1)
    kv_usage = [Series("KV cache", times, rounded(mean_used))]
    if len(rows := np.flatnonzero(steps["preemptions"])):
        # With replicas, the curve is that of all of them together.
        used = np.interp(start[rows], _middles(edges), mean_used) if "replica" in steps else used[rows]
        groups = start[rows] // edges[1] if len(rows) > _BINS else rows
        firsts = np.flatnonzero(np.diff(groups, prepend=-np.inf))
        notes = [f"{count:,} here" for count in np.add.reduceat(steps["preemptions"][rows], firsts)]
        heights = np.add.reduceat(used, firsts) / np.diff(firsts, append=len(rows))
        points = start[rows[firsts]].round(4).tolist(), rounded(heights)
        kv_usage.append(Series("preemptions", *points, RED, "markers", "x", notes=notes))
    return counts, kv_usage


def _from_scraped_metrics(samples: Columns | None, bin_s: float) -> tuple[list[Series], list[Series]]:
    if samples is None:
        return [], []
    times, bins = np.unique(samples["time_s"] // bin_s * bin_s, return_inverse=True)
    cells = bins, samples["replica"].astype(int)

    def by_replica(name: str) -> tuple[Floats, Floats]:
        """In each bin, the sum of the replicas' means, and how many replicas have one."""
        sums, sizes = np.zeros((2, len(times), cells[1].max() + 1))
        np.add.at(sums, cells, np.nan_to_num(samples[name]))
        np.add.at(sizes, cells, ~np.isnan(samples[name]))
        return (sums / np.maximum(sizes, 1)).sum(axis=1), (sizes > 0).sum(axis=1)

    counts = [
        Series(f"{name}, by the server", rounded(times), rounded(by_replica(name)[0]), style)
        for style, name in enumerate(("running", "waiting"), 1)
        if name in samples
    ]
    if "kv_usage" not in samples:
        return counts, []
    total, replicas = by_replica("kv_usage")
    return counts, [Series("KV cache", rounded(times), rounded(100 * total / np.where(replicas, replicas, np.nan)))]


def _middles(edges: Floats) -> Floats:
    return np.asarray((edges[1:] + edges[:-1]) / 2)


def _mean_level(starts: Floats, ends: Floats, edges: Floats) -> Callable[[Floats], Floats]:
    """From the intervals' heights, it gives the time-weighted mean of their sum in each bin."""

    def place(times: Floats) -> tuple[Ints, Floats]:
        """Each time's bin, and the fraction of that bin which comes after it."""
        positions = (times / edges[1]).clip(0, len(edges) - 1)
        bins = positions.astype(int)
        return bins, bins + 1 - positions

    def rise(heights: Floats, bins: Ints, fractions: Floats) -> Floats:
        whole = np.bincount(bins, heights, len(edges))
        return whole.cumsum() - whole + np.bincount(bins, heights * fractions, len(edges))

    up, down = place(starts), place(ends)
    return lambda heights: (rise(heights, *up) - rise(heights, *down))[:-1].round(3) + 0.0  # never -0.0
