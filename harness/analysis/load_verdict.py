"""Whether a target sustains a load: its SLO is met, its queue is stable, and both are beyond sampling noise."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cbench.harness.analysis.intervals import MIN_EFFECTIVE_SAMPLES
from cbench.harness.analysis.objectives import FAILURES, QUEUE_GROWTH, Objective, objectives, worst
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.statistics import Series, binomial_interval
from cbench.harness.analysis.steady_state import Growth, Window, growth_window, latency_growth, steady_window
from cbench.harness.analysis.utilization import TRANSFER, has_standing_queue, utilization
from cbench.harness.formatting import beside_limit, milliseconds, percent
from cbench.harness.metrics import LATENCIES

_CONFIDENCE = 0.97  # a search looks several times, so each look is stricter than 95%
_MAX_GROWTH = 0.01  # seconds of latency gained each second, which is also the fraction by which load is too high
_MAX_GROWTH_BOUND = 0.03
_MAX_STANDING_GROWTH = 1e-4  # a queue that never empties has no slack, so only rounding is allowed for
_MAX_UTILIZATION = 1 + 1e-6  # likewise
_CLEAR_UTILIZATION = 1.1  # beyond the sampling noise in a run's mean lengths
_RAMP_UP_GROWTH = 0.25  # faster growth is overload, even before the load has built up
_MIN_ERROR_BUDGET = 1e-3  # no run could show that a budget of 0 is met
_CLEAR_RATIO, _GROSS_SLO_SCALE = 0.8, 10.0


@dataclass(frozen=True)
class LoadVerdict:
    passed: bool
    significant: bool
    reason: str | None = None  # why it failed
    limiting: str | None = None
    traffic_class: str | None = None
    slo_scale: float = math.inf
    # Of the worst objective: the log odds of exceeding its limit less those of its error budget, and their error.
    log_odds: float = 0.0
    log_odds_error: float = math.inf
    effective_samples: float = 0.0
    is_growing: bool = False
    growth_bound: float = 0.0  # the queue grows no faster than this
    growth_error: float = math.inf
    ramp_up_s: float = 0.0
    covers_ramp_up: bool = True
    # Known for a simulated open loop with a step log. The keys are prefill, decode and transfer, or only "".
    pool_utilization: dict[str, float] = field(default_factory=dict)
    percentiles_ms: dict[tuple[str, str], float] = field(default_factory=dict)  # by class and limit
    attainments: dict[str, float] = field(default_factory=dict)  # by class, where it has a target

    @property
    def utilization(self) -> float | None:
        return max(self.pool_utilization.values(), default=None)

    @property
    def bottleneck(self) -> str:
        return max(self.pool_utilization, key=self.pool_utilization.__getitem__, default="")


def judge_load(runs: Sequence[RequestMetrics], *, steady_only: bool) -> LoadVerdict:
    """`runs` are independent replications, which are pooled."""
    windows = [steady_window(run) for run in runs]
    window, found = windows[-1], _pooled_objectives(runs, windows if steady_only else [None] * len(runs))
    objective = worst(found)
    if not window or not objective:
        failed = bool(runs[-1].outcomes.failed.any())
        return LoadVerdict(False, failed, "no request succeeded", FAILURES)
    covers_ramp_up = not steady_only or window.ramp_up_s <= growth_window(runs[-1], window).start_s * 1.01
    growths = latency_growth(runs[-1], window)
    growing = [
        g for g in growths if g.slope > (_MAX_GROWTH if covers_ramp_up else _RAMP_UP_GROWTH) and g.bound(0.1) > 0
    ]
    if not growing and covers_ramp_up and has_standing_queue(runs[-1], window):
        growing = [g for g in growths if g.slope > _MAX_STANDING_GROWTH]
    by_pool = _mean_utilization(runs, windows) if growths else {}  # a few requests are a burst, and no lasting load
    used = max(by_pool.values(), default=0)
    is_overloaded = used > _MAX_UTILIZATION
    samples = Series(objective.ratios).effective_samples(objective.exceeded)
    budget = min(max(objective.error_budget, _MIN_ERROR_BUDGET), 1 - _MIN_ERROR_BUDGET)
    fraction = (objective.exceeded.mean() * samples + budget) / (samples + 1)  # keeps the log odds finite
    verdict = LoadVerdict(
        passed=objective.met and not growing and not is_overloaded,
        significant=False,
        limiting=objective.limiting,
        traffic_class=objective.traffic_class,
        slo_scale=max(objective.slo_scale for objective in found),
        log_odds=math.log(fraction / (1 - fraction) * (1 - budget) / budget),
        log_odds_error=1 / math.sqrt(samples * budget * (1 - budget)),
        effective_samples=samples,
        is_growing=bool(growing) or is_overloaded,
        growth_bound=max((max(growth.bound(0.975), 0) for growth in growths), default=0.0),
        growth_error=max((growth.standard_error for growth in growths), default=math.inf),
        ramp_up_s=window.ramp_up_s,
        covers_ramp_up=covers_ramp_up,
        pool_utilization=by_pool,
        percentiles_ms={
            (o.traffic_class, limit.name): 1e3 * o.slo_scale * limit.limit_s
            for o in found
            if (limit := o.percentile_limit)
        },
        attainments={o.traffic_class: 1 - float(o.exceeded.mean()) for o in found if not o.percentile_limit},
    )
    if verdict.passed:
        is_stable = covers_ramp_up and verdict.growth_bound <= _MAX_GROWTH_BOUND
        return replace(verdict, significant=is_stable and all(map(_is_clearly_met, found)))
    significant = any(map(_is_clearly_missed, found)) or any(g.bound((1 - _CONFIDENCE) / 2) > 0 for g in growing)
    verdict = replace(verdict, significant=significant or used > _CLEAR_UTILIZATION)
    if objective.met:
        return _failed_by_growth(verdict, max(growing or growths, key=lambda g: g.slope))
    furthest = max((missed for missed in found if not missed.met), key=lambda missed: missed.slo_scale)
    reason = _describe_miss(furthest, runs[-1])
    return replace(verdict, reason=reason, limiting=furthest.limiting, traffic_class=furthest.traffic_class)


def _mean_utilization(runs: Sequence[RequestMetrics], windows: Sequence[Window | None]) -> dict[str, float]:
    """A run that was stopped has not done the work that it was offered."""
    whole = [(run, w) for run, w in zip(runs, windows, strict=True) if w and run.run.info.status == "complete"]
    known = [(used, len(run.table)) for run, w in whole if run.run.info.offered_s and (used := utilization(run, w))]
    total, names = sum(size for _, size in known), known[0][0] if known else ()
    return {name: sum(used[name] * size for used, size in known) / total for name in names}


def _failed_by_growth(verdict: LoadVerdict, growth: Growth) -> LoadVerdict:
    reason, used = f"latency grew by {milliseconds(growth.slope * 1e3)} each second", verdict.utilization or 0
    if used > _MAX_UTILIZATION:
        whose = {"": "", TRANSFER: "the KV links' "}.get(verdict.bottleneck, f"the {verdict.bottleneck} pool's ")
        reason = f"the work is {percent(used - 1)} above {whose}capacity, so the queue grows"
    slo_scale = max(verdict.slo_scale, 1 + growth.slope, used)
    return replace(
        verdict, reason=reason, limiting=QUEUE_GROWTH, traffic_class=growth.traffic_class, slo_scale=slo_scale
    )


def _pooled_objectives(runs: Sequence[RequestMetrics], windows: Sequence[Window | None]) -> list[Objective]:
    groups = defaultdict(list)
    for run, window in zip(runs, windows, strict=True):
        for objective in objectives(run, window.arrivals(run) if window else run.all_rows):
            groups[objective.traffic_class, objective.percentile_limit].append(objective)
    return [
        replace(
            group[-1],
            ratios=np.concatenate([objective.ratios for objective in group]),
            exceeded=np.concatenate([objective.exceeded for objective in group]),
        )
        for group in groups.values()
    ]


def _is_clearly_met(objective: Objective) -> bool:
    series, budget = Series(objective.ratios), max(objective.error_budget, _MIN_ERROR_BUDGET)
    fraction, samples = float(objective.exceeded.mean()), series.effective_samples(objective.exceeded)
    if binomial_interval(fraction, samples, _CONFIDENCE)[1] <= budget:
        return True
    # Latencies far below their limit say more than the count of misses does.
    has_enough = binomial_interval(fraction, len(objective.ratios), _CONFIDENCE)[1] <= budget
    has_converged = samples >= MIN_EFFECTIVE_SAMPLES or series.quantile(1) < 0.5
    return has_enough and has_converged and series.quantile_interval(1 - budget, _CONFIDENCE)[1] <= _CLEAR_RATIO


def _is_clearly_missed(objective: Objective) -> bool:
    if objective.met:
        return False
    fraction = float(objective.exceeded.mean())
    samples = Series(objective.ratios).effective_samples(objective.exceeded)
    is_gross = fraction > 0.5 and objective.slo_scale > _GROSS_SLO_SCALE
    return is_gross or binomial_interval(fraction, samples, _CONFIDENCE)[0] > objective.error_budget


def _describe_miss(objective: Objective, run: RequestMetrics) -> str:
    whose = f"{objective.traffic_class} " if len(run.run.info.classes) > 1 else ""
    if limit := objective.percentile_limit:
        value_ms = objective.slo_scale * limit.limit_s * 1e3
        value = beside_limit(value_ms, limit.limit_s * 1e3) if math.isfinite(value_ms) else "reached by failures"
        label = f"{LATENCIES[limit.latency].label} p{limit.percentile:g}"
        return f"{whose}{label} {value} (limit {milliseconds(limit.limit_s * 1e3)})"
    attainment, target = 1 - float(objective.exceeded.mean()), 1 - objective.error_budget
    return f"{whose}attainment {percent(attainment)} (target {percent(target)})"
