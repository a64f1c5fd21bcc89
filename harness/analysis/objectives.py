"""Whether a class met its SLO.

An attainment target and a limit on a percentile have one form: at most a given fraction of the samples may exceed their
limit. Verdicts, the SLO scale and the capacity search all work on that form.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.slo import TOLERANCE_S, latency_so_far
from cbench.harness.analysis.statistics import quantile
from cbench.harness.arrays import Floats, Mask
from cbench.harness.metrics import LATENCIES
from cbench.harness.results.folder import PercentileLimit
from cbench.harness.results.summary import LimitValue

QUEUE_GROWTH, FAILURES = "queue_growth", "failures"  # what can limit a load, beside the latencies


@dataclass(frozen=True)
class Objective:
    traffic_class: str
    limiting: str  # the limit's name; for an attainment target, the limit that is most often exceeded
    percentile_limit: PercentileLimit | None  # None for an attainment target
    error_budget: float  # the fraction of samples that may exceed the limit
    ratios: Floats  # each sample's latency / limit, in order of arrival; infinite for a failure
    exceeded: Mask

    @cached_property
    def slo_scale(self) -> float:
        """The factor on the limit at which this objective is just met."""
        if self.percentile_limit:
            return quantile(self.ratios, 1 - self.error_budget)
        rank = max(int(np.ceil((1 - self.error_budget) * len(self.ratios) - 1e-9)) - 1, 0)
        return float(np.partition(self.ratios, rank)[rank])

    @property
    def budgets_spent(self) -> float:
        """The samples that exceed the limit, over those that may."""
        return float(self.exceeded.mean()) / max(self.error_budget, 1e-9)

    @property
    def met(self) -> bool:
        if self.percentile_limit:
            return self.slo_scale <= 1 + TOLERANCE_S / self.percentile_limit.limit_s
        return bool(self.exceeded.mean() <= self.error_budget + 1e-12)


def objectives(metrics: RequestMetrics, rows: Mask) -> list[Objective]:
    """Every objective that has a sample among `rows`."""
    return [objective for objective in _objectives(metrics, rows) if len(objective.ratios)]


def worst(candidates: list[Objective]) -> Objective | None:
    """A missed objective before a met one, then by the fraction of its error budget that it has spent."""
    return max(candidates, key=lambda o: (not o.met, o.budgets_spent, o.slo_scale), default=None)


def limit_values(metrics: RequestMetrics, rows: Mask) -> list[LimitValue]:
    """Each limit beside its latency. A limit on each request is read at the percentile of the attainment target."""
    values = []
    for name, info in metrics.run.info.classes.items():
        target = round(100 * (info.attainment or 0), 6)
        on_requests = [PercentileLimit(latency, target, limit_s) for latency, limit_s in info.limits_s.items()]
        for limit in (*on_requests, *info.percentile_limits):
            if len(seconds := _samples_with_failures(metrics, rows & metrics.where("class", name), limit)):
                value_ms = 1e3 * quantile(seconds, limit.percentile / 100)
                values.append(
                    LimitValue(name, limit.name, 1e3 * limit.limit_s, value_ms if value_ms < np.inf else None)
                )
    return values


def _objectives(metrics: RequestMetrics, rows: Mask) -> Iterator[Objective]:
    verdicts = metrics.verdicts
    for name, info in metrics.run.info.classes.items():
        if not info.has_slo:
            continue
        in_class = rows & metrics.where("class", name)
        if info.limits_s and info.attainment is not None:
            counted = in_class & verdicts.counted
            limiting = _most_exceeded(metrics, counted, info.limits_s)
            ratios, missed = verdicts.slo_scale[counted], verdicts.missed[counted]
            yield Objective(name, limiting, None, 1 - info.attainment, ratios, missed)
        for limit in info.percentile_limits:
            seconds = _samples_with_failures(metrics, in_class, limit)
            exceeded = seconds > limit.limit_s + TOLERANCE_S
            yield Objective(name, limit.name, limit, 1 - limit.percentile / 100, seconds / limit.limit_s, exceeded)


def _most_exceeded(metrics: RequestMetrics, rows: Mask, limits_s: dict[str, float]) -> str:
    counts = {name: int(metrics.verdicts.exceeded[name][rows].sum()) for name in limits_s}
    counts[FAILURES] = int(metrics.outcomes.failed[rows].sum())
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    return max(limits_s, key=lambda name: metrics.latencies(name, rows).max(initial=0) / limits_s[name])


def _samples_with_failures(metrics: RequestMetrics, rows: Mask, limit: PercentileLimit) -> Floats:
    """A failed request is infinitely slow. One that was cut short counts as it does towards attainment."""
    outcomes, timings = metrics.outcomes, metrics.timings
    failed = rows & outcomes.failed
    if LATENCIES[limit.latency].needs_streaming:
        failed |= rows & timings.buffered
    if LATENCIES[limit.latency].per_event:
        if outcomes.ok[rows].all() and not failed.any():
            return metrics.series(limit.latency, rows).values
        values = LATENCIES[limit.latency].formula(timings)
        values = np.where(np.repeat(rows & ~failed, timings.num_events), values, np.nan)
        lost_gaps = np.maximum(metrics["asked_output_tokens"][failed].astype(int) - 1, 1)
        values = np.insert(values, np.repeat(timings.event_starts[:-1][failed], lost_gaps), np.inf)
    else:
        values = np.where(failed, np.inf, latency_so_far(limit.latency, timings, outcomes))
        is_undecided = outcomes.unfinished & ~(values > limit.limit_s + TOLERANCE_S)
        values = values[rows & ~is_undecided & ~outcomes.client_fault]
    return values[~np.isnan(values)]
