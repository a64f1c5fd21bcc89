"""Decides how many requests each class sends, and when its sessions arrive."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.errors import BadInput
from cbench.harness.workload.curve import Curve
from cbench.harness.workload.schedule.arrivals import conditioned_arrivals, curve_arrivals, independent_arrivals
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.schedule.source import RequestSource
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.units import MAX_REQUESTS, MAX_SECONDS, check_size
from cbench.harness.workload.spec.workload import Workload

_SPARE_ARRIVALS = 5000


@dataclass(frozen=True)
class Sessions:
    """Sessions of one open-loop class, in order of arrival."""

    source: RequestSource
    arrivals: Floats
    turns: Ints
    first: int = 0  # how many of a trace's sessions went to the warm-up
    end_s: float = math.inf  # where the class runs out of arrivals, as a trace does


def measured_sessions(workload: Workload, sources: list[RequestSource]) -> tuple[list[Sessions], float]:
    """The sessions of the open-loop classes, and the span over which they are offered."""
    _check_expected_size(workload, sources)
    bounds = _draw_bounds(workload, sources)
    candidates = [_candidates(workload, source, bound) for source, bound in zip(sources, bounds, strict=True)]
    counts, offered_s = _cut(workload, candidates)
    kept = [_keep(workload, sessions, count) for sessions, count in zip(candidates, counts, strict=True)]
    if workload.has_curve:
        offered_s = max(offered_s, *(float(part.arrivals.max(initial=0)) for part in kept))
    elif all(_is_conditioned(workload, source.arrival) for source in sources):
        offered_s = _exact_span(candidates, kept)
    if offered_s > MAX_SECONDS:
        raise BadInput("the arrivals would span more than 366 days; raise the rate, or check a trace's time_unit")
    return kept, offered_s


def warmup_arrivals(workload: Workload, source: RequestSource, seed: Seed) -> Floats:
    """Times below 0."""
    warmup_s, arrival = workload.warmup or 0.0, source.traffic.arrival
    if not arrival:
        times = _trace_times(source, warmup_s)[0] if source.arrival is None else np.empty(0)
        return times[times < 0]
    steady = arrival.at_start()
    expected = steady.mean_rate * warmup_s
    if _is_conditioned(workload, arrival):
        times = conditioned_arrivals(steady, seed, max(round(expected), 1)) - warmup_s
    else:
        times = independent_arrivals(steady, seed, int(2 * expected) + 100, 0) - warmup_s
    return times[times < 0]


def _is_conditioned(workload: Workload, arrival: Arrival | None) -> bool:
    return bool(workload.exact_rate and arrival and arrival.process not in ("constant", "offline"))


def _rate(source: RequestSource) -> float:
    return source.arrival.mean_rate if source.arrival else 0.0


def _check_expected_size(workload: Workload, sources: list[RequestSource]) -> None:
    """Refuses a workload that is too large before anything is drawn for it."""
    duration, expected = workload.duration or math.inf, 0.0
    for source in sources:
        if source.arrival is None:
            in_time = float(np.searchsorted(_trace_times(source, workload.warmup or 0)[0], duration))
        else:
            in_time = source.arrival.expected(duration) if _rate(source) else math.inf
        expected += min(in_time, source.max_sessions)
        check_size(min(expected, workload.requests or math.inf))
    check_size(sum(source.arrival.first_rate for source in sources if source.arrival) * (workload.warmup or 0))


def _draw_bounds(workload: Workload, sources: list[RequestSource]) -> list[float]:
    """More arrivals than each class can need to fill its part of the workload's request count."""
    total = workload.requests or workload.min_requests or 0
    bounds = [math.inf] * len(sources)
    if total * len(sources) <= MAX_REQUESTS or workload.has_curve:  # a curve's share changes over time
        return bounds
    with_rates = {index: _rate(source) for index, source in enumerate(sources) if _rate(source)}
    offline = {index: 1.0 for index, source in enumerate(sources) if source.arrival and not _rate(source)}
    for weights in (with_rates, offline):  # water-filling: what a capped class cannot send goes to the others
        left, weight_left = float(total), sum(weights.values())
        for index in sorted(weights, key=lambda index: sources[index].max_sessions / weights[index]):
            share = min(sources[index].max_sessions, left * weights[index] / max(weight_left, weights[index]))
            left, weight_left = left - share, weight_left - weights[index]
            varies = _rate(sources[index]) and not workload.exact_rate
            bounds[index] = int(2 * share) + _SPARE_ARRIVALS if varies else int(1.1 * share) + len(sources)
    return bounds


def _candidates(workload: Workload, source: RequestSource, bound: float) -> Sessions:
    """More sessions than the run will use."""
    first, end_s = 0, math.inf
    if source.arrival is None:
        times, end_s = _trace_times(source, workload.warmup or 0)
        first = int(np.searchsorted(times, 0))
        in_time = int(np.searchsorted(times, workload.duration or math.inf)) - first
        needed = min(max(in_time, workload.min_requests or 0), workload.requests or math.inf)
        arrivals = times[first : first + int(needed) + 1].copy()
    elif curve := source.arrival.curve:
        arrivals, end_s = _curve_times(workload, source, curve), curve.span_s
    else:
        arrivals = _process_times(workload, source, source.arrival, bound)
        if len(arrivals) > source.available_sessions:
            arrivals, end_s = arrivals[:-1], arrivals[-1]
    turns = source.turns(source.seed, first + len(arrivals))[first:]
    if source.traffic.requests:
        turns = np.minimum(turns, source.traffic.requests - (turns.cumsum() - turns))
        kept = int((turns > 0).sum())
        if kept < len(turns):
            arrivals, turns, end_s = arrivals[:kept], turns[:kept], arrivals[kept]
    return Sessions(source, arrivals, turns, first, end_s)


def _trace_times(source: RequestSource, warmup_s: float) -> tuple[Floats, float]:
    """When each session arrives, from the end of the warm-up, and when the trace ends."""
    trace, rows = source.traffic.trace, source.rows
    assert trace and rows
    times = rows.session_times()
    if isinstance(trace.rate, float):
        if not times[-1]:
            raise BadInput(f"{trace.path}: all its rows have one time, so no speed gives it a rate; add an arrival")
        times = times * ((len(times) - 1) / times[-1] / trace.rate)
    times = times / (trace.speed or 1)
    if times[-1] < warmup_s:
        raise BadInput(f"{trace.path} ends within the warm-up; shorten warmup")
    return times - warmup_s, times[-1] * len(times) / max(len(times) - 1, 1) - warmup_s


def _process_times(workload: Workload, source: RequestSource, arrival: Arrival, bound: float) -> Floats:
    """At least one arrival more than the run can use, since that one ends the span."""
    rate, duration = arrival.mean_rate, workload.duration or math.inf
    limit = min(source.max_sessions, workload.requests or math.inf)
    ramp_s = workload.duration or limit / (rate or 1)
    if workload.requests:
        limit = min(limit, bound)
    if not rate:
        return np.zeros(int(limit) + 1)
    expected = min(max(rate * duration, min(workload.min_requests or 0, bound)), limit)
    if _is_conditioned(workload, arrival):
        # Only the count is decided from these. With each in the middle of its gap, a cut rounds to the nearest count.
        return (np.arange(int(min(expected + 1, limit)) + 1) + 0.5) / rate
    count = int(min(1.1 * expected + 100, limit)) + 1
    while True:
        times = independent_arrivals(arrival, source.seed / "arrivals", count, ramp_s).round(9)
        if count > limit or times[-1] >= duration:
            return times
        count = int(min(2 * count, limit + 1))


def _curve_times(workload: Workload, source: RequestSource, curve: Curve) -> Floats:
    """All of the curve's arrivals, or at least one more than the run can use."""
    assert source.arrival
    in_time = float(curve.expected(workload.duration or math.inf))
    limit = min(source.max_sessions, workload.requests or math.inf, MAX_REQUESTS) + 1
    if not _is_conditioned(workload, source.arrival):
        limit = min(limit, max(2 * in_time + _SPARE_ARRIVALS, workload.min_requests or 0) + 1)
        return curve_arrivals(curve, source.arrival.gap_cv, source.seed / "arrivals", int(limit)).round(9)
    count = min(max(round(curve.total), 1), max(in_time, workload.min_requests or 0) + 2, limit)
    return curve.times(np.arange(0.5, int(count), dtype=float))  # as for any other process, these decide only the count


def _cut(workload: Workload, candidates: list[Sessions]) -> tuple[list[int], float]:
    """How many requests each class keeps, and the span over which they are offered."""
    times = np.concatenate([sessions.arrivals for sessions in candidates])
    turns = np.concatenate([sessions.turns for sessions in candidates])
    sizes = [len(sessions.arrivals) for sessions in candidates]
    classes = np.repeat(np.arange(len(candidates), dtype=np.int16), sizes)
    if len(candidates) > 1:  # round-robin among the classes for arrivals at one instant
        order = np.lexsort((np.concatenate([np.arange(size, dtype=np.int32) for size in sizes]), times))
        times, turns, classes = times[order], turns[order], classes[order]
    requests_before = turns.cumsum() - turns
    in_time = int(np.searchsorted(times, workload.duration or math.inf))
    kept = max(in_time, int(np.searchsorted(requests_before, workload.min_requests or 0)))
    if any(_is_conditioned(workload, sessions.source.arrival) for sessions in candidates):
        kept = max(kept, 1)
    if workload.requests:
        kept = min(kept, int(np.searchsorted(requests_before, workload.requests)))
        turns = np.minimum(turns, workload.requests - requests_before)
    counts = np.bincount(classes[:kept], turns[:kept], len(candidates))
    check_size(counts.sum())
    if not kept:
        raise BadInput("no request arrives within the duration; lengthen it")
    next_s = times[kept] if kept < len(times) else max(min(sessions.end_s, MAX_SECONDS) for sessions in candidates)
    offered_s = min(next_s, workload.duration or math.inf) if kept <= in_time else next_s
    return counts.astype(int).tolist(), float(offered_s)


def _keep(workload: Workload, candidates: Sessions, requests: int) -> Sessions:
    turns = np.diff(np.concatenate([[0], candidates.turns.cumsum().clip(max=requests)]))
    turns, source = turns[turns > 0], candidates.source
    if source.arrival and _is_conditioned(workload, source.arrival):
        arrivals = conditioned_arrivals(source.arrival, source.seed / "arrivals", len(turns)).round(9)
    else:
        arrivals = candidates.arrivals[: len(turns)]
    return replace(candidates, arrivals=arrivals, turns=turns)


def _exact_span(candidates: list[Sessions], kept: list[Sessions]) -> float:
    """The span over which the classes that last until the end offer exactly the sum of their rates."""
    lasting = [part for part, whole in zip(kept, candidates, strict=True) if len(part.turns) < len(whole.turns)]
    if any(len(part.turns) for part in lasting):
        span_s = sum(len(part.turns) for part in lasting) / sum(_rate(part.source) for part in lasting)
    else:
        span_s = max(len(part.turns) / _rate(part.source) for part in kept)
    return round(max(span_s, *(float(part.arrivals[-1]) for part in kept if len(part.arrivals))), 9)
