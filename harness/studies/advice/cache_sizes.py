"""Corrects a simulated run's curve of hit rates by replays, at the sizes where the misses would change its timing.

Each replay has a curve of its own, which holds near its size. Between two sizes, their curves are blended.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import OptionError
from cbench.harness.analysis.cache_curve import cache_curve
from cbench.harness.analysis.engine_stats import prefix_hit_rate
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats
from cbench.harness.errors import CbenchError
from cbench.harness.results.config import Setting
from cbench.harness.results.folder import CacheCurve
from cbench.harness.results.summary import Summary
from cbench.harness.running.measure import RunSpec
from cbench.harness.running.progress import Progress
from cbench.harness.search.evaluator import Trial, run_trial
from cbench.harness.studies.advice.replay import MachineFactory
from cbench.harness.targets.simulated import Simulated

_BUDGET_REQUESTS, _SMALL_BUDGET_REQUESTS, _MIN_REPLAYS, _MAX_REPLAYS = 20_000, 8000, 4, 10
_TOLERANCE = 0.02  # of the hit rate: two curves that differ by no more need no replay between them
_UNSURE = 0.06  # where they differ by more, their blend may be out by half of that
_NARROWEST = 1.08  # the ratio of two sizes that are not worth telling apart


class _Anchor(NamedTuple):
    tokens: int
    hit_rate: float
    curve: CacheCurve

    def at(self, sizes: Floats) -> Floats:
        """Its curve, moved to pass through the hit rate that was simulated."""
        own, *rates = np.interp([self.tokens, *sizes], self.curve.tokens, self.curve.hit_rates)
        return np.array(rates) + self.hit_rate - own


def affordable_replays(summary: Summary, options: EngineOptions) -> int:
    """A run gets fewer if its cache is not in question: it loses few hits, and no option gave its size."""
    if not (curve := summary.cache_curve) or not curve.unsure:
        return 0
    loses_hits = curve.hit_rates[-1] - (summary.engine.prefix_hit_rate or 0) > _TOLERANCE
    is_in_question = loses_hits or options.kv_tokens or options.offload_tokens or options.offload_gb
    replays = (_BUDGET_REQUESTS if is_in_question else _SMALL_BUDGET_REQUESTS) // summary.requests.scheduled
    return min(replays, _MAX_REPLAYS) if replays >= _MIN_REPLAYS else 0


def replayed_curve(
    metrics: RequestMetrics, spec: RunSpec, machines: MachineFactory, max_kv_tokens: int, replays: int
) -> CacheCurve:
    """The device's cache grows up to `max_kv_tokens` unless the run has host memory, and host memory adds the rest."""
    target, first = metrics.run.info.config.target, _anchor(metrics)
    engine = (target.prefill or target).engine
    assert engine and first
    device = engine.kv_tokens if engine.offload_tokens or target.prefill else max_kv_tokens
    longest = int(np.nanmax(metrics["prompt_tokens"] + metrics["output_tokens"]))
    smallest = device if target.prefill else min(math.ceil(1.25 * longest), engine.kv_tokens)

    def replay(tokens: int) -> _Anchor | None:
        changes: dict[str, Setting] = {"offload_gb": None, "offload_tokens": engine.dp * max(tokens - device, 0)}
        changes |= {} if target.prefill else {"kv_tokens": min(tokens, device)}
        try:
            simulated = Simulated(machines(changes))
            trial = Trial(simulated, spec.workload, schedule=spec.schedule, logs_steps=True, keeps_records=True)
            return _anchor(run_trial(trial, Progress())[0])
        except (OptionError, CbenchError):  # such as a cache that is too small for the server
            return None

    anchors = [first]
    for _ in range(replays):
        if not (tokens := _next_size(anchors, smallest)) or not (anchor := replay(tokens)):
            break
        anchors = sorted([*anchors, anchor], key=lambda each: each.tokens)
    return _blended(anchors, engine.kv_tokens) if len(anchors) > 1 else first.curve


def _anchor(metrics: RequestMetrics) -> _Anchor | None:
    target, hit_rate = metrics.run.info.config.target, prefix_hit_rate(metrics.table, None)
    engine, curve = (target.prefill or target).engine, cache_curve(metrics, hit_rate)
    return _Anchor(engine.cache_tokens, hit_rate, curve) if engine and curve and hit_rate is not None else None


def _disagreement(low: _Anchor, high: _Anchor) -> float:
    sizes = np.geomspace(low.tokens, high.tokens, 9)
    return float(np.abs(high.at(sizes) - low.at(sizes)).max())


def _next_size(anchors: list[_Anchor], smallest: int) -> int | None:
    """The two ends come first, and then the middle of the stretch whose curves enclose the largest area."""
    first, last = anchors[0], anchors[-1]
    for anchor, end in ((last, last.curve.tokens[-1]), (first, smallest)):
        is_far = max(end / anchor.tokens, anchor.tokens / end) > _NARROWEST
        differs = abs(anchor.at(np.array([end]))[0] - anchor.hit_rate) > _TOLERANCE
        if is_far and differs and any(low <= end <= high for low, high in anchor.curve.unsure):
            return end
    areas = {
        round(math.sqrt(low.tokens * high.tokens)): gap * math.log(high.tokens / low.tokens)
        for low, high in pairwise(anchors)
        if (gap := _disagreement(low, high)) > _TOLERANCE and high.tokens > _NARROWEST * low.tokens
    }
    return max(areas, key=areas.__getitem__, default=None)


def _blended(anchors: list[_Anchor], kv_tokens: int) -> CacheCurve:
    replayed = [anchor.tokens for anchor in anchors]
    reusable = max(anchors[-1].curve.reusable, *(round(anchor.hit_rate, 5) for anchor in anchors))
    sizes = np.unique([*anchors[-1].curve.tokens, *replayed, kv_tokens])
    weights = (np.interp(np.log(sizes), np.log(replayed), row) for row in np.eye(len(anchors)))
    rates = sum(weight * anchor.at(sizes) for weight, anchor in zip(weights, anchors, strict=True))
    unsure: list[tuple[int, int]] = []
    for low, high in pairwise(anchors):
        if _disagreement(low, high) > _UNSURE:
            unsure.append((unsure.pop()[0] if unsure and unsure[-1][1] == low.tokens else low.tokens, high.tokens))
    return CacheCurve(sizes.tolist(), np.clip(rates, 0, reusable).round(5).tolist(), reusable, unsure, replayed)
