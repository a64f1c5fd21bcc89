"""Which point of a sweep is best, and why."""

import math
from collections.abc import Sequence

from cbench.harness.formatting import as_flags, number, percent
from cbench.harness.results.studies import RankedBy, SweepPoint

CAPACITY_TIE = 0.03  # capacities closer than this are not told apart


def score(point: SweepPoint) -> float:
    """Goodput, or throughput where no SLO was declared."""
    return (point.tokens_per_s if point.met is None else point.goodput_per_s) or 0.0


def is_eligible(point: SweepPoint) -> bool:
    """It meets its SLO in every class, and starves no request."""
    return point.status == "complete" and point.met is not False and not (point.met and point.starved)


def ranked(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    """Points that differ in score are ordered by it, and others by their margin to the SLO."""
    complete = [point for point in points if point.status == "complete"]
    return sorted(complete, key=lambda point: (not is_eligible(point), -round(score(point), 9), point.worst_ratio))


def contenders(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    """The eligible point with the highest score, and those within noise of it."""
    eligible = [point for point in ranked(_startable(points)) if is_eligible(point)]
    return [p for p in eligible if score(eligible[0]) - score(p) <= math.hypot(eligible[0].noise, p.noise) + 1e-9]


def _startable(points: Sequence[SweepPoint]) -> Sequence[SweepPoint]:
    """Settings with which the real server would not start can be the best only if all are such."""
    return [point for point in points if "would_not_start" not in point.warnings] or points


def choose_best(points: Sequence[SweepPoint], by: RankedBy) -> tuple[SweepPoint | None, str]:
    """Gives the reason too, and marks the points that tie with the best."""
    points = _startable(points)
    leaders = contenders(points)
    with_capacity = [point for point in (points if by == "capacity" else leaders) if _capacity(point)]
    scaled = [point for point in points if point.gpu_hours and point.met and is_eligible(point)]
    if len({round(point.offered_per_s or 0, 3) for point in scaled}) == 1:
        best, ties = min(scaled, key=lambda point: point.gpu_hours or 0), list[SweepPoint]()
        reason = "It takes the fewest GPU-hours of the points that meet the SLO." + _describe_failures(points)
    elif with_capacity:
        best, ties, reason = _by_capacity(with_capacity, by)
    elif leaders and by != "capacity":
        best, ties, reason = _by_score(leaders, by)
        reason += _describe_failures(points)
    else:
        best, ties, reason = None, [], ""
    for point in points:
        point.tie = any(point is other for other in ties)
    return best, reason


def _capacity(point: SweepPoint) -> float:
    return (point.capacity and point.capacity.rate_per_s) or 0.0


def _by_score(leaders: list[SweepPoint], by: RankedBy) -> tuple[SweepPoint, list[SweepPoint], str]:
    best, *ties = leaders
    reason = f"It has the highest {by}" + (" of the points that meet the SLO." if by == "goodput" else ".")
    if ties:
        reason += f" Within noise of it: {_list(ties)}."
        if math.isclose(score(best), score(ties[0])) and by == "goodput":
            reason += " Of equal points, the one furthest within its limits comes first."
    return best, ties, reason


def _describe_failures(points: Sequence[SweepPoint]) -> str:
    failed = [point for point in points if point.met is False]
    limits = dict.fromkeys(point.limiting for point in failed if point.limiting)
    return f" Of {len(points)} points, {len(failed)} miss it, on {' or '.join(limits)}." if limits else ""


def _by_capacity(points: list[SweepPoint], by: RankedBy) -> tuple[SweepPoint, list[SweepPoint], str]:
    highest = max(map(_capacity, points))
    level = [point for point in points if _may_reach(point, highest)]
    best = min(level, key=lambda point: (-_capacity(point), point.worst_ratio))
    ties, behind = [p for p in level if p is not best], [p for p in points if not _may_reach(p, highest)]
    assert best.capacity
    how = "simulated capacity" if best.capacity.simulated else "measured capacity"
    at_least = "" if best.capacity.failed_at_per_s else "at least "
    reason = f"It has the highest {how}, {at_least}{number(highest)}/s"
    if by != "capacity":
        reason = f"{len(points)} points serve all the offered load, so goodput cannot rank them. {reason}"
    if behind:
        runner_up = max(behind, key=_capacity)
        reason += f", against {number(_capacity(runner_up))}/s for {as_flags(runner_up.settings)}"
    reason += "."
    if ties and not behind:
        reason += " The search cannot tell the others from it, so the choice among them does not matter here."
    elif ties:
        reason += f" Tied, since the search cannot tell them from it to {percent(CAPACITY_TIE)}: {_list(ties)}."
    return best, ties, reason


def _may_reach(point: SweepPoint, rate: float) -> bool:
    assert point.capacity
    failed_at = point.capacity.failed_at_per_s or math.inf
    return _capacity(point) * (1 + CAPACITY_TIE) >= rate or failed_at > rate


def _list(points: list[SweepPoint]) -> str:
    more = f"; and {len(points) - 4} more" if len(points) > 4 else ""
    return "; ".join(as_flags(point.settings) for point in points[:4]) + more
