"""The steady window of a run, between its ramp-up and its drain, and whether the queue kept growing."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cbench.harness.analysis.fleet import mean_gpus
from cbench.harness.analysis.quantiles import t_quantile
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.statistics import Series
from cbench.harness.arrays import Floats, Mask
from cbench.harness.results.summary import SteadyState

_MAX_RAMP_UP_FRACTION = 0.5
_SPAN_TOLERANCE = 0.02  # a schedule's span differs from its duration by a gap or so
_GROWTH_BATCHES, _MIN_BATCH_SIZE, _MIN_GROWTH_SAMPLES = 10, 2, 24
MIN_CYCLES = 3  # the fewest that show whether a backlog carries over from one cycle to the next
MIN_QUEUE_GROWTH = 0.015  # seconds of delay gained each second, which is also the fraction by which load is too high


class Window(Struct, frozen=True):
    start_s: float
    end_s: float
    ramp_up_s: float  # how long the load takes to build up; the window starts earlier in a run that is too short

    def arrivals(self, metrics: RequestMetrics) -> Mask:
        return (metrics["scheduled_s"] >= self.start_s) & (metrics["scheduled_s"] <= self.end_s)


class Growth(Struct, frozen=True):
    """The drift of a class's latency, in seconds each second."""

    traffic_class: str
    slope: float
    standard_error: float
    degrees: int

    def bound(self, probability: float) -> float:
        return self.slope + t_quantile(self.degrees, probability) * self.standard_error


def steady_window(metrics: RequestMetrics) -> Window | None:
    if not metrics.outcomes.ok.any() or not metrics.busy_s:
        return None
    window = _closed_loop_window(metrics) if metrics.run.info.offered_s is None else _open_loop_window(metrics)
    return window if window.end_s > window.start_s else None


def _open_loop_window(metrics: RequestMetrics) -> Window:
    """The load has built up once the first sessions have had time to end. It falls off after the last arrival."""
    info, table = metrics.run.info, metrics.table
    assert info.offered_s is not None
    end_s = info.offered_s if info.status == "complete" else min(info.offered_s, info.ended_s or info.offered_s)
    if info.has_curve:
        return Window(0.0, end_s, 0.0)
    ramp_up_s = 0.0
    for name, traffic in info.classes.items():
        rows = metrics.where("class", name)
        if len(e2e := metrics.latencies("e2e", rows)):
            early = Series(e2e[: max(len(e2e) // 10, 10)])  # later ones may include a backlog
            turns = int(table["turn"][rows].max()) + 1
            response_s = early.quantile(0.95) + (turns - 1) * early.quantile(0.5)
            # After a steady start, only the tokens of the warm-up's requests are missing from the beginning.
            ramp_up_s = max(
                ramp_up_s, early.quantile(0.95) if info.starts_steady else traffic.session_think_s + response_s
            )
    start_s = min(ramp_up_s, _MAX_RAMP_UP_FRACTION * end_s)
    if (period_s := info.period_s) and period_s <= end_s:  # whole cycles
        cycles = max(np.floor((end_s - start_s) / period_s + 1e-9), 1)
        start_s = max(end_s - float(cycles) * period_s, 0.0)
    return Window(start_s, end_s, ramp_up_s)


def _closed_loop_window(metrics: RequestMetrics) -> Window:
    """From the end of the first wave of requests, until a request ends and no other takes its place."""
    timings = metrics.timings
    first, last = timings.first_token_s[metrics.outcomes.ok], timings.last_token_s[metrics.outcomes.ok]
    end_s = float(last[last >= np.nanmax(first)].min())
    start_s = Series(last[first <= np.nanmin(last)]).quantile(0.5)
    origin_s = float(timings.scheduled_s.min())
    if start_s - origin_s > 1.2 * _MAX_RAMP_UP_FRACTION * (end_s - origin_s):  # there was only about one wave
        return Window(origin_s, end_s, start_s)
    return Window(start_s, end_s, start_s)


def steady_state(metrics: RequestMetrics, window: Window) -> SteadyState:
    """A request counts by the fraction of its tokens that came within the window."""
    timings, span_s = metrics.timings, window.end_s - window.start_s
    inside = (timings.event_times > window.start_s) & (timings.event_times <= window.end_s)
    weights = timings.event_tokens if timings.generates else np.ones_like(timings.event_tokens)
    fractions = timings.sum_by_request(weights * inside) / np.maximum(timings.sum_by_request(weights), 1)
    fractions[~metrics.outcomes.ok] = 0
    tokens_per_s = float((fractions * timings.output_tokens).sum() / span_s) if timings.generates else None
    prompt_tokens = float((fractions * metrics["prompt_tokens"])[fractions > 0].sum())
    gpus: float | None = metrics.run.info.config.target.gpus
    gpus = mean_gpus(metrics) if gpus and metrics.run.info.fleet.lives else gpus
    return SteadyState(
        start_s=window.start_s,
        end_s=window.end_s,
        requests_per_s=float(fractions.sum() / span_s),
        output_tokens_per_s=tokens_per_s,
        output_tokens_per_s_per_gpu=tokens_per_s / gpus if gpus and tokens_per_s is not None else None,
        output_tokens_per_s_per_user=tokens_per_s_per_user(metrics, fractions > 0.5),
        goodput_per_s=float((fractions * metrics.verdicts.good).sum() / span_s) if metrics.has_slo else None,
        prompt_tokens_per_s=None if timings.generates or np.isnan(prompt_tokens) else prompt_tokens / span_s,
    )


def tokens_per_s_per_user(metrics: RequestMetrics, rows: Mask) -> float | None:
    tpot = metrics.latencies("tpot", rows)
    return float(1 / tpot.mean()) if len(tpot) and tpot.mean() > 0 else None


def growth_window(metrics: RequestMetrics, window: Window) -> Window:
    """Where the steady window has too few cycles to show growth, it reaches back into the ramp-up."""
    period_s = metrics.run.info.period_s
    if not period_s or window.end_s < MIN_CYCLES * period_s * (1 - _SPAN_TOLERANCE):
        return window
    return replace(window, start_s=min(window.start_s, window.end_s - MIN_CYCLES * period_s))


def latency_growth(metrics: RequestMetrics, window: Window) -> list[Growth]:
    """For each class, from the increments between batch means, which are independent when the server is saturated.

    E2E is used beside TTFT since a server that admits every request slows down and never queues. A class that the
    policy starves is served once the arrivals end, so its latency does not rise; its queue length does.
    """
    info = metrics.run.info
    if info.offered_s is None or metrics.outcomes.ok.sum() < _MIN_GROWTH_SAMPLES:
        return []
    window = growth_window(metrics, window)
    span_s, batches = window.end_s - window.start_s, _GROWTH_BATCHES
    batch_s = span_s / batches
    if info.period_s:  # a queue that builds up within a burst and drains after it is not growing
        batch_s = info.period_s * np.ceil(batch_s / info.period_s - 1e-9)
        batches = int(span_s / batch_s + 1e-9)
    batch_ids = np.floor((metrics["scheduled_s"] - window.start_s) / batch_s).astype(int)
    found = []
    for name in info.classes:
        rows = metrics.where("class", name) & metrics.outcomes.ok & (batch_ids >= 0) & (batch_ids < batches)
        counts = np.bincount(batch_ids[rows], minlength=batches)
        filled = counts >= _MIN_BATCH_SIZE
        if filled.sum() < 3:
            continue
        times, *latencies = (
            np.bincount(batch_ids[rows], metrics[column][rows], batches)[filled] / counts[filled]
            for column in ("scheduled_s", *["ttft_s"] * metrics.timings.generates, "e2e_s")
        )
        if len(info.classes) > 1:  # by Little's law, the queue length over the arrival rate is a waiting time
            edges_s = window.start_s + batch_s * np.arange(batches + 1)
            latencies.append(_request_seconds_queued(metrics, name, edges_s)[filled] / counts.mean())
        for means in latencies:
            increments, elapsed_s = np.diff(means), times[-1] - times[0]
            error = increments.std(ddof=1) * np.sqrt(len(increments)) / elapsed_s
            found.append(Growth(name, float(increments.sum() / elapsed_s), float(error), len(increments) - 1))
    return found


def _request_seconds_queued(metrics: RequestMetrics, traffic_class: str, edges_s: Floats) -> Floats:
    """The time that a class's requests spent waiting for a first token, between each edge and the next."""
    rows, timings = metrics.where("class", traffic_class), metrics.timings
    arrived_s = timings.scheduled_s[rows]
    served_s = np.nan_to_num(np.fmin(timings.first_token_s, timings.ended_s)[rows], nan=np.inf)
    return np.diff([(np.minimum(served_s, edge_s) - arrived_s).clip(0).sum() for edge_s in edges_s])


def queue_growth(growths: list[Growth]) -> Growth | None:
    """The fastest growth that is significantly above zero."""
    growing = [growth for growth in growths if growth.slope > MIN_QUEUE_GROWTH and growth.bound(0.025) > 0]
    return max(growing, key=lambda growth: growth.slope, default=None)
