"""A run's charts. Each holds a bounded number of points, however long the run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.charts import RED, Axis, Chart, Region, Series, limit_lines, rounded
from cbench.harness.results.summary import Summary

_BINS, _RATE_BINS, _MAX_CLASSES = 400, 80, 6
_MAX_SORTED = 200_000  # a random sample of so many draws the same curve
_QUANTILES = np.concatenate([np.linspace(0, 0.9, 46), np.linspace(0.905, 1, 39)])
_TIME = Axis("time", "time")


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
            seconds = metrics.latencies(name, rows[class_name])
            if len(seconds) > _MAX_SORTED:
                sample = np.random.default_rng(0).integers(len(seconds), size=_MAX_SORTED)
                seconds = np.append(seconds[sample], [seconds.min(), seconds.max()])
            if len(seconds):
                seconds.sort()  # faster than selecting this many quantiles
                values = np.interp(_QUANTILES * (len(seconds) - 1), np.arange(len(seconds)), seconds) * 1e3
                series.append(Series(class_name if len(classes) > 1 else "", rounded(values), percentiles, style))
        if series:
            axes = Axis(latency.label, "ms", "log"), Axis("percentile", "percent")
            yield Chart(latency.label, *axes, series, limit_lines("x", limits))


def run_end_s(metrics: RequestMetrics) -> float:
    return float(np.nanmax([metrics.table["ended_s"].max(), metrics.table["scheduled_s"].max(), 1e-3]))


def over_time(metrics: RequestMetrics, summary: Summary) -> Iterator[Chart]:
    run, end_s, steady = metrics.run, run_end_s(metrics), summary.steady_state
    if len(run.events.times):
        edges = np.linspace(0, end_s, _RATE_BINS + 1)
        rates = np.histogram(run.events.times, _RATE_BINS, (0, end_s), weights=run.events.tokens)[0] / edges[1]
        regions = [Region(steady.start_s, steady.end_s, "steady window")] if steady else []
        series = Series("", rounded(_middles(edges)), rounded(rates))
        yield Chart("Output tokens", _TIME, Axis("tokens/s"), [series], regions=regions)
    edges, engine = np.linspace(0, end_s, _BINS + 1), run.info.config.target.engine
    if run.steps is not None and len(run.steps) and engine:
        counts, kv_usage = _from_step_log(run.steps, edges, engine.kv_tokens * engine.replicas)
    else:
        in_flight = _mean_level(metrics.table["sent_s"], metrics.table["ended_s"], 1, edges)
        counts, kv_usage = _from_scraped_metrics(run.samples, max(float(edges[1]), 1.0))
        counts.insert(0, Series("in flight", rounded(_middles(edges)), rounded(in_flight)))
    yield Chart("Batch and queue", _TIME, Axis("requests"), counts)
    if kv_usage:
        yield Chart("KV cache usage", _TIME, Axis("in use", "percent"), kv_usage)


def _from_step_log(steps: pd.DataFrame, edges: Floats, kv_tokens: int) -> tuple[list[Series], list[Series]]:
    start, end, times = steps["start_s"], steps["start_s"] + steps["duration_s"], rounded(_middles(edges))
    counts = [
        Series(label, times, rounded(_mean_level(start, end, steps[column], edges)), style)
        for style, (label, column) in enumerate(
            {"running": "sequences", "waiting": "waiting", "swapped": "swapped"}.items()
        )
        if steps[column].any()
    ]
    used = steps["kv_used_tokens"] * 100 / kv_tokens
    kv_usage = [Series("KV cache", times, rounded(_mean_level(start, end, used, edges)))]
    if "replica" in steps:  # the curve is that of all replicas together
        used = np.interp(start, _middles(edges), _mean_level(start, end, used, edges))
    events = steps.assign(used=used)[steps["preemptions"] > 0]
    if len(events):
        if len(events) > _BINS:
            events = events.groupby(events["start_s"] // edges[1]).agg(
                {"start_s": "min", "used": "mean", "preemptions": "sum"}
            )
        notes = [f"{count:,} here" for count in events["preemptions"]]
        points = events["start_s"].round(4).tolist(), rounded(events["used"])
        kv_usage.append(Series("preemptions", *points, RED, "markers", "x", notes=notes))
    return counts, kv_usage


def _from_scraped_metrics(samples: pd.DataFrame | None, bin_s: float) -> tuple[list[Series], list[Series]]:
    if samples is None:
        return [], []
    by_time = samples.groupby([samples["time_s"] // bin_s * bin_s, "replica"]).mean().groupby(level=0)
    counts, kv_usage = [], []
    for style, name in enumerate(("running", "waiting"), 1):
        if name in samples:
            total = by_time[name].sum()
            counts.append(Series(f"{name}, by the server", rounded(total.index), rounded(total), style))
    if "kv_usage" in samples:
        usage = by_time["kv_usage"].mean()
        kv_usage.append(Series("KV cache", rounded(usage.index), rounded(usage * 100)))
    return counts, kv_usage


def _middles(edges: Floats) -> Floats:
    return np.asarray((edges[1:] + edges[:-1]) / 2)


def _mean_level(start: pd.Series, end: pd.Series, height: "pd.Series | int", edges: Floats) -> Floats:
    """The time-weighted mean, in each bin, of the summed heights of the intervals."""
    spans = np.array(np.broadcast_arrays(start, end, height), float)
    starts, ends, heights = spans[:, ~np.isnan(spans).any(axis=0)]
    if not len(starts):
        return np.zeros(len(edges) - 1)
    times, changes = np.concatenate([starts, ends]), np.concatenate([heights, -heights])
    order = np.argsort(times, kind="stable")
    area = np.concatenate([[0], np.cumsum(np.cumsum(changes[order])[:-1] * np.diff(times[order]))])
    return np.asarray(np.diff(np.interp(edges, times[order], area)) / np.diff(edges)).round(3)
