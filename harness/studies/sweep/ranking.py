"""Which point of a sweep is best, and which others tie with it."""

import math
from collections.abc import Sequence

from cbench.harness.results.studies import TIE, DecidedBy, RankedBy, SweepPoint
from cbench.harness.studies.sweep.noise import difference_noise


def ranked(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    """Points that differ in score are ordered by it, and others by their margin to the SLO."""
    complete = [point for point in points if point.status == "complete"]
    return sorted(complete, key=lambda point: (not point.is_eligible, -round(point.score, 9), point.worst_ratio))


def contenders(points: Sequence[SweepPoint]) -> list[SweepPoint]:
    """The eligible point with the highest score, and those within noise of it."""
    eligible = _sustained([point for point in ranked(_startable(points)) if point.is_eligible])
    top = eligible[0].score if eligible else 0
    return [p for p in eligible if top - p.score <= max(TIE * top, difference_noise(eligible[0], p))]


def _startable(points: Sequence[SweepPoint]) -> Sequence[SweepPoint]:
    """Settings with which the real server would not start can be the best only if all are such."""
    return [point for point in points if "would_not_start" not in point.warnings] or points


def _sustained(points: list[SweepPoint]) -> list[SweepPoint]:
    """Likewise a point that would miss the SLO in a longer run."""
    return [point for point in points if not point.is_short_lived] or points


def choose_best(points: Sequence[SweepPoint], by: RankedBy) -> tuple[SweepPoint | None, DecidedBy | None]:
    """Marks the points that tie with the best."""
    level, decided_by = _leaders(_startable(points), by)
    for point in points:
        point.tie = any(point is other for other in level[1:])
    return (level[0], decided_by) if level else (None, None)


def _leaders(points: Sequence[SweepPoint], by: RankedBy) -> tuple[list[SweepPoint], DecidedBy]:
    scaled = [point for point in points if point.gpu_hours and point.met and point.is_eligible]
    if len({round(point.offered_per_s or 0, 3) for point in scaled}) == 1:
        return [min(scaled, key=lambda point: point.gpu_hours or 0)], "gpu_hours"
    leaders = [] if by == "capacity" else contenders(points)
    if with_capacity := [point for point in (points if by == "capacity" else leaders) if point.capacity_per_s]:
        highest = max(point.capacity_per_s for point in with_capacity)
        level = [point for point in with_capacity if _may_reach(point, highest)]
        return sorted(level, key=lambda point: (-point.capacity_per_s, point.worst_ratio)), "capacity"
    return leaders, by


def _may_reach(point: SweepPoint, rate: float) -> bool:
    assert point.capacity
    failed_at = point.capacity.failed_at_per_s or math.inf
    return point.capacity_per_s * (1 + TIE) >= rate or failed_at > rate
