"""The charts of a run's latencies and output."""

from collections.abc import Iterator

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints
from cbench.harness.formatting import milliseconds
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.charts import BLUE, MAX_LINES, TIME, Axis, Chart, Line, Region, Series, rounded
from cbench.harness.report.labels import limit_label
from cbench.harness.report.tracks import Span, rate_track
from cbench.harness.results.run import Events
from cbench.harness.results.summary import Summary

_MAX_CLASSES = 6
_QUANTILES = np.concatenate([np.linspace(0, 0.9, 46), np.linspace(0.905, 1, 39)])
_EVENTS_AT_ONCE = 1 << 15
_TOKEN_WINDOW_S, _MIN_WINDOWS = 0.25, 40  # a shorter window would show single steps


def on_each_request(latency: str) -> str:
    """A request's longest gap stands for its ITL."""
    return "max_itl" if latency == "itl" else latency


def limits_on(summary: Summary, latency: str, *, by_request: bool = False) -> list[tuple[float, str]]:
    """The tightest limits on a latency in any class, each with its label."""
    limits = set()
    for group in summary.classes.values():
        if limit_ms := group.slo.limits_ms.get(latency):
            limits.add((limit_ms, "limit"))
        for name, limit in group.slo.percentiles.items():
            if limit.latency == latency:
                limits.add((limit.limit_ms, f"p{limit.percentile:g} limit"))
            elif by_request and on_each_request(limit.latency) == latency:
                limits.add((limit.limit_ms, f"{limit_label(name)} limit"))
    return [(limit_ms, f"{label} {milliseconds(limit_ms)}") for limit_ms, label in sorted(limits)[:MAX_LINES]]


def distributions(metrics: RequestMetrics, summary: Summary) -> Iterator[Chart]:
    """Those of the latencies with a limit have its line."""
    classes = list(summary.classes)[:_MAX_CLASSES]
    rows = {name: metrics.where("class", name) for name in classes}
    percentiles = rounded(_QUANTILES * 100)
    for name, latency in LATENCIES.items():
        lines = [Line("x", *limit) for limit in limits_on(summary, name)]
        if not latency.headline and not lines:
            continue
        series = []
        for style, class_name in enumerate(classes):
            latencies = metrics.series(name, rows[class_name])
            if len(latencies.values):
                values = [latencies.quantile(fraction) * 1e3 for fraction in _QUANTILES.tolist()]
                series.append(Series(class_name if len(classes) > 1 else "", rounded(values), percentiles, style))
        if series:
            axes = Axis(latency.label, "ms", "log"), Axis("percentile", "percent")
            yield Chart(latency.label, *axes, series, lines, small=True, height=220)


def by_arrival(summary: Summary, latency: str, note: str) -> Chart:
    label, limits = LATENCIES[latency].label, limits_on(summary, latency, by_request=True)
    lines = [Line("y", *limit) for limit in limits]
    return Chart(f"{label} by arrival", TIME, Axis(label, "ms", "log"), lines=lines, note=note, of_requests="latency")


def timeline(note: str) -> Chart:
    return Chart("Timeline of requests", TIME, Axis("request id"), note=note, height=560, of_requests="timeline")


def output_charts(metrics: RequestMetrics, summary: Summary, span: Span) -> Iterator[Chart]:
    run, steady = metrics.run, summary.steady_state
    if not (len(run.events.times) and metrics.timings.generates):
        return
    windows = min(max(int(span.end_s / _TOKEN_WINDOW_S), _MIN_WINDOWS), span.max_rows // 4)
    tokens, note = _tokens_by_window(run.events, span.end_s, windows), ""
    if len(thinned := np.flatnonzero(metrics["thinned_max_itl_s"] > 0)):
        tokens += _spread_out(run.events, thinned, span.end_s, windows)
        note = "This long run kept only the first and last token of most requests, so the others are spread evenly."
    track = rate_track(tokens.round(), span, BLUE)
    regions = [Region(steady.start_s, steady.end_s, "steady window")] if steady and not run.info.has_curve else []
    yield Chart("Output tokens", TIME, Axis("tokens/s"), tracks=[track], regions=regions, note=note)


def _tokens_by_window(events: Events, end_s: float, windows: int) -> Floats:
    """In parts that stay in the processor's cache."""
    totals = np.zeros(windows + 1)
    for start in range(0, len(events.times), _EVENTS_AT_ONCE):
        part = slice(start, start + _EVENTS_AT_ONCE)
        bins = (events.times[part] * (windows / end_s) + 1).astype(int).clip(0, windows)
        totals += np.bincount(bins, events.tokens[part], len(totals))
    return totals[1:]  # the first holds those before the start


def _spread_out(events: Events, rows: Ints, end_s: float, windows: int) -> Floats:
    """What each window gains when these requests' last events are spread over the time since their first."""
    firsts, lasts = events.starts[rows], events.starts[rows + 1] - 1
    starts, ends = ((events.times[places] * (windows / end_s)).clip(0, windows) for places in (firsts, lasts))
    rates = events.tokens[lasts] / np.maximum(ends - starts, 1e-9)

    def from_then_on(times: Floats) -> Floats:
        places = times.astype(int).clip(0, windows - 1)
        return np.bincount(places, rates, windows).cumsum() - np.bincount(places, rates * (times - places), windows)

    at_the_end = np.bincount(ends.astype(int).clip(0, windows - 1), events.tokens[lasts], windows)
    return from_then_on(starts) - from_then_on(ends) - at_the_end
