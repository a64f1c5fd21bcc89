"""A study's view of one setting: the metrics of its runs, as means over the repeats."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import astuple

from cbench.harness.analysis.statistics import half_width
from cbench.harness.metrics import HEADLINE_LATENCIES, PERCENTILE_LIMITS, PERCENTILES
from cbench.harness.results.config import token_rate
from cbench.harness.results.studies import PointClass, PointMetrics
from cbench.harness.results.summary import ClassSlo, GroupSummary, LimitValue, SteadyState, Summary


def point_metrics(summaries: Sequence[Summary]) -> PointMetrics:
    def mean(metric: Callable[[Summary], float | None]) -> float | None:
        return _mean([metric(summary) for summary in summaries])

    first = summaries[0]
    classes = {name: _mean_slo([summary.classes[name].slo for summary in summaries]) for name in first.classes}
    if len(classes) > 1:
        for name, group in classes.items():
            group.latency_ms = _mean_latencies([summary.classes[name] for summary in summaries])
    latency_ms = _mean_latencies(summaries)
    for limit in mean_limits(summaries):  # also at the percentiles that only the SLO names
        percentile, _, latency = limit.name.partition("_")
        (classes[limit.traffic_class].latency_ms or latency_ms)[latency].setdefault(percentile, limit.value_ms)
    verdicts = [group.met for group in classes.values() if group.met is not None]
    is_scaled = any(engine.is_scaled for engine in first.config.target.engines.values())
    return PointMetrics(
        goodput_per_s=mean(lambda summary: summary.slo.goodput_per_s),
        attainment=mean(lambda summary: summary.slo.attainment),
        met=all(verdicts) if verdicts else None,
        classes=classes,
        worst_class=first.slo.worst_class,
        limiting=first.slo.limiting,
        slo_scale=mean(lambda summary: summary.slo.slo_scale),
        starved=mean(lambda summary: summary.engine.starved),
        preemptions=mean(lambda summary: summary.engine.preemptions),
        slot_utilization=mean(lambda summary: summary.engine.slot_utilization),
        prefix_hit_rate=mean(lambda summary: summary.engine.prefix_hit_rate),
        imbalance=mean(lambda summary: summary.imbalance),
        requests_per_s=mean(lambda summary: summary.throughput.requests_per_s),
        output_tokens_per_s=mean(lambda summary: summary.throughput.output_tokens_per_s),
        prompt_tokens_per_s=None if first.config.target.generates else mean(_tokens_per_s),
        offered_per_s=mean(lambda summary: summary.client.achieved_rate_per_s),
        steady_state=_mean_steady_state(summaries),
        latency_ms=latency_ms,
        worst_ratio=mean(_worst_ratio) or 0.0,
        noise=_noise(summaries),
        gpu_hours=mean(lambda summary: summary.fleet.gpu_hours if summary.fleet else None) if is_scaled else None,
        top_cause=first.causes[0].label if first.causes else None,
        warnings=sorted({warning.code for summary in summaries for warning in summary.warnings}),
    )


def _tokens_per_s(summary: Summary) -> float | None:
    return getattr(summary.throughput, token_rate(summary.config))


def limits_ms(summary: Summary) -> dict[str, dict[str, float]]:
    return {
        name: group.slo.limits_ms | {key: result.limit_ms for key, result in group.slo.percentiles.items()}
        for name, group in summary.classes.items()
    }


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _mean_latencies(repeats: Sequence[GroupSummary]) -> dict[str, dict[str, float | None]]:
    return {
        name: {p: _mean([group.latency_ms[name].at(p) for group in repeats]) for p in (*PERCENTILES, "max")}
        for name in dict.fromkeys((*HEADLINE_LATENCIES, *PERCENTILE_LIMITS))
    }


def _mean_slo(repeats: list[ClassSlo]) -> PointClass:
    """Over repeats, the SLO is met when the means meet it."""
    attainment, target = _mean([slo.attainment for slo in repeats]), repeats[0].target
    if attainment is None:
        return PointClass(None, None)
    met = target is None or attainment >= target - 1e-12
    for key, first in repeats[0].percentiles.items():
        results = [slo.percentiles[key] for slo in repeats]
        mean_ms = np.mean([math.inf if result.value_ms is None else result.value_ms for result in results])
        met = met and bool(all(result.met for result in results) or mean_ms <= first.limit_ms)
    return PointClass(attainment, met)


def _mean_steady_state(summaries: Sequence[Summary]) -> SteadyState | None:
    rows = [astuple(summary.steady_state) for summary in summaries if summary.steady_state]
    return SteadyState(*map(_mean, zip(*rows, strict=True))) if rows else None  # type: ignore[arg-type]


def _worst_ratio(summary: Summary) -> float:
    ratios = [
        (group.latency_ms[name].p95 or 0) / limit
        for group in summary.classes.values()
        for name, limit in group.slo.limits_ms.items()
    ]
    return max(ratios, default=summary.slo.slo_scale or 0.0)


def _noise(summaries: Sequence[Summary]) -> float:
    """Half the 95% interval of goodput, or of throughput, from its spread over the repeats."""
    scores = [(_tokens_per_s(s) if s.slo.attainment is None else s.slo.goodput_per_s) or 0 for s in summaries]
    return half_width(float(np.var(scores, ddof=1)) / len(scores), len(scores) - 1) if len(scores) > 1 else 0.0


def mean_limits(summaries: Sequence[Summary]) -> list[LimitValue]:
    """A latency that failures reach in any repeat has no mean."""
    repeats: dict[tuple[str, str, float], list[float | None]] = {}
    for limit in (limit for summary in summaries for limit in summary.limits):
        repeats.setdefault((limit.traffic_class, limit.name, limit.limit_ms), []).append(limit.value_ms)
    return [LimitValue(*key, None if None in values else _mean(values)) for key, values in repeats.items()]
