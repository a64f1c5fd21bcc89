"""Confidence intervals for the long-run value of a run's metrics, and the warning for a run that cannot bound them."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from msgspec import Struct

from cbench.harness.analysis.quantiles import normal_quantile
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.statistics import Series, binomial_interval, half_width
from cbench.harness.analysis.steady_state import Window
from cbench.harness.arrays import Floats, Mask
from cbench.harness.formatting import number, pluralize, seconds
from cbench.harness.metrics import COMPARED_LATENCIES, LATENCIES, METRICS, PERCENTILES, percentile_name
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.summary import Interval

NUM_BATCHES = 10
_MIN_BATCHES = 5
MIN_EFFECTIVE_SAMPLES = 12.0
# A latency that varies little is bounded by fewer samples, since a queue that could run away would show as spread.
_NARROW_SPREAD, _MIN_NARROW_SAMPLES = 2.0, 1.5
_HIGH_OCCUPANCY = 0.72  # of max_seqs: the batch is bound to fill in a longer run


class Estimate(Struct, frozen=True):
    """In the metric's unit. An end that the run cannot bound is infinite."""

    value: float
    low: float
    high: float
    length_factor: float = 1.0  # how many times longer the run must be to bound it


def batch_means_variance(value: float, batch_values: Floats) -> tuple[float, int]:
    """The variance of `value` and its degrees of freedom, from its value in each batch. Infinite with too few."""
    count = int(np.isfinite(batch_values).sum())
    if count < _MIN_BATCHES:
        return math.inf, 1
    return float(np.nansum((batch_values - value) ** 2)) / (count * (count - 1)), count - 1


class RunEstimates:
    """For the requests in `rows`."""

    def __init__(
        self,
        metrics: RequestMetrics,
        rows: Mask,
        *,
        is_overloaded: bool,
        confidence: float = 0.95,
        latencies: Iterable[str] = (),
    ) -> None:
        self._latencies = list(latencies or filter(metrics.has_own, COMPARED_LATENCIES))
        self.metrics, self._rows, self.is_overloaded, self._confidence = metrics, rows, is_overloaded, confidence

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        found: dict[str, Estimate] = {}
        for name in self._latencies:
            if len((series := self.metrics.series(name, self._rows)).values):
                for label, percentile in PERCENTILES.items():
                    found[percentile_name(name, label)] = self._percentile(name, series, percentile / 100)
        for name, (value, batch_values) in self.rate_batches.items():
            half = half_width(*batch_means_variance(value, batch_values), self._confidence)
            found[name] = Estimate(value, max(value - half, 0.0) if math.isfinite(half) else -half, value + half)
        if attainment := self._attainment():
            found["attainment"] = attainment
        return found

    def intervals(self) -> dict[str, Interval]:
        return {
            name: Interval(*(end if math.isfinite(end) else None for end in (estimate.low, estimate.high)))
            for name, estimate in self.estimates.items()
        }

    def _percentile(self, name: str, series: Series, fraction: float) -> Estimate:
        value, (low, high) = series.quantile(fraction), series.quantile_interval(fraction, self._confidence)
        is_narrow = series.quantile(0.95) <= _NARROW_SPREAD * series.quantile(0.05)
        length_factor = max(
            (_MIN_NARROW_SAMPLES if is_narrow else MIN_EFFECTIVE_SAMPLES) / series.effective_samples(),
            round(1 / (1 - fraction)) / len(series.values),  # at least one sample lies beyond it
        )
        if LATENCIES[name].includes_queue:
            high = max(high, series.quantile(0.5) + self._unseen_queue_s(fraction))
            length_factor = max(length_factor, self._occupancy_length_factor)
        if length_factor > 1 or (self.is_overloaded and LATENCIES[name].includes_queue):
            high = math.inf
        value_ms, low_ms, high_ms = (round(1e3 * max(end, 0.0), 6) for end in (value, low, high))
        return Estimate(value_ms, low_ms, high_ms, length_factor)

    def _unseen_queue_s(self, fraction: float) -> float:
        """A lucky run never fills the batch. The normal tail of its occupancy says how long the queue could get."""
        max_seqs, occupancy = self._max_seqs, self._occupancy
        if not max_seqs or not occupancy or occupancy.quantile(0.8) >= max_seqs:
            return 0.0
        z, margin = normal_quantile(fraction), normal_quantile((1 + self._confidence) / 2)
        error = math.sqrt((1 + z**2 / 2) / occupancy.effective_samples())
        waiting = occupancy.values.mean() + (z + margin * error) * occupancy.values.std() - max_seqs
        return float(max(waiting, 0) * (self.metrics.goodput_span_s or 0) / len(occupancy.values))

    @cached_property
    def _occupancy_length_factor(self) -> float:
        """Near saturation the queue forms when the batch fills, so the run must show many swings of its occupancy."""
        max_seqs, occupancy = self._max_seqs, self._occupancy
        if not max_seqs or not occupancy or occupancy.values.mean() < _HIGH_OCCUPANCY * max_seqs:
            return 0.0
        return MIN_EFFECTIVE_SAMPLES / occupancy.effective_samples()

    @property
    def _max_seqs(self) -> int | None:
        """Over all replicas and their ranks."""
        engine = self.metrics.run.info.config.target.engine
        return engine.max_seqs * engine.schedulers if engine else None

    @cached_property
    def _occupancy(self) -> Series | None:
        """The requests in flight that each arrival found, in an open loop."""
        if self.metrics.run.info.offered_s is None or not len(self.metrics.table):
            return None
        timings = self.metrics.timings
        ended = np.searchsorted(np.sort(timings.ended_s), timings.scheduled_s, side="right")
        return Series((np.arange(len(ended)) - ended).astype(float))

    def _attainment(self) -> Estimate | None:
        verdicts, counted = self.metrics.verdicts, self._rows & self.metrics.verdicts.counted
        if not counted.any():
            return None
        series, value = Series(verdicts.slo_scale[counted]), float(verdicts.attained[counted].mean())
        low, high = binomial_interval(value, series.effective_samples(verdicts.missed[counted]), self._confidence)
        return Estimate(value, -math.inf if self.is_overloaded else low, high)

    @cached_property
    def rate_batches(self) -> dict[str, tuple[float, Floats]]:
        """Each rate, and its value in each of ten equal spans of time."""
        metrics = self.metrics
        if not metrics.busy_s:
            return {}
        ok, good = self._rows & metrics.outcomes.ok, self._rows & metrics.verdicts.good
        amounts = {"requests_per_s": ok.astype(float)}
        if metrics.timings.generates:
            amounts["output_tokens_per_s"] = ok * metrics.timings.output_tokens
        elif not np.isnan(metrics["prompt_tokens"][ok]).any():
            amounts["prompt_tokens_per_s"] = np.where(ok, metrics["prompt_tokens"], 0)
        rates = {name: self._throughput_batches(amount, metrics.busy_s) for name, amount in amounts.items()}
        if (self._rows & metrics.verdicts.has_slo).any() and (span_s := metrics.goodput_span_s):
            if metrics.run.info.offered_s is None:
                rates["goodput_per_s"] = self._throughput_batches(good.astype(float), span_s)
            else:
                counts = np.histogram(metrics["scheduled_s"][good], NUM_BATCHES, (0, span_s))[0]
                rates["goodput_per_s"] = counts * NUM_BATCHES / span_s
        has_batches = self._rows.sum() >= NUM_BATCHES
        return {name: (float(v.mean()), v if has_batches else np.full_like(v, np.nan)) for name, v in rates.items()}

    def _throughput_batches(self, amounts: Floats, span_s: float) -> Floats:
        """A request's amount is spread evenly from its first token to its last."""
        timings, rows = self.metrics.timings, amounts > 0
        first, last = timings.first_token_s[rows], timings.last_token_s[rows]
        edges = timings.scheduled_s.min() + np.linspace(0, span_s, NUM_BATCHES + 1)[1:-1]
        done = [(amounts[rows] * ((edge - first) / np.maximum(last - first, 1e-9)).clip(0, 1)).sum() for edge in edges]
        return np.diff([0, *done, amounts.sum()]) * NUM_BATCHES / span_s


def convergence_warnings(groups: list[RunEstimates], window: Window | None) -> list[RunWarning]:
    """`groups` are the whole run and then its classes. An offline batch has no long run to converge to."""
    metrics = groups[0].metrics
    info = metrics.run.info
    if not window or info.has_curve or all(traffic.process == "offline" for traffic in info.classes.values()):
        return []
    if groups[0].is_overloaded:
        message = "Not converged: the queue was still growing, so no longer run at this load would bound its latencies."
        return [RunWarning("not_converged", message)]
    factors: dict[str, float] = {}
    for group in groups:
        for name, estimate in group.estimates.items():
            if estimate.length_factor > 1 and not name.startswith("queue"):  # queue time is part of TTFT
                factors[name] = max(factors.get(name, 0), estimate.length_factor)
    problems, factor = [], max(factors.values(), default=1.0)
    if factors:
        problems.append(f"it is too short, or too near saturation, to bound {_name_metrics(list(factors))}")
    time_scale_s = max(2 * window.ramp_up_s, 2 * (info.period_s or 0))
    if info.offered_s and time_scale_s > 1.01 * window.end_s:
        what = "its responses take" if info.starts_steady else "its load builds up"
        what = "its bursts come round" if info.period_s and info.period_s > window.ramp_up_s else what
        problems.append(f"{what} over {seconds(time_scale_s / 2)}")
        factor = max(factor, time_scale_s / window.end_s)
    if not problems:
        return []
    factor = math.ceil(1.5 * factor)  # the estimate is low in a short run
    needed = f"{pluralize(factor * len(metrics.table), 'request')}, or {seconds(factor * window.end_s)}"
    message = f"Not converged: {'; '.join(problems)}. It needs at least {number(factor)}× the length: {needed}."
    return [RunWarning("not_converged", message)]


def _name_metrics(names: list[str]) -> str:
    """Percentiles of one latency are named together: TTFT p95 and p99, TPOT p99."""
    by_latency: dict[str, list[str]] = {}
    for name in names:
        latency, _, percentile = METRICS[name].label.rpartition(" ")
        by_latency.setdefault(latency, []).append(percentile)
    return ", ".join(
        latency if len(percentiles) == len(PERCENTILES) else f"{latency} {' and '.join(percentiles)}"
        for latency, percentiles in by_latency.items()
    )
