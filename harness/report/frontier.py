"""What a concurrency sweep serves at one speed per user, which is how two of them are compared."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from cbench.harness.report.studies.throughput_chart import CONCURRENCY, per_gpu, per_user, total
from cbench.harness.results.studies import ComparedSweep, SweepResult


class Frontier(NamedTuple):
    """Output tokens/s per user and output tokens/s, at each point that meets the SLO and between such neighbours."""

    points: list[tuple[float, float]]
    segments: list[tuple[tuple[float, float], tuple[float, float]]]

    def rate_at(self, speed: float) -> float | None:
        """The most that it serves with users at least this fast."""
        rates = [rate for own, rate in self.points if own >= speed * (1 - 1e-9)]
        for (slow, slow_rate), (fast, fast_rate) in map(sorted, self.segments):
            if slow < speed < fast:
                rates.append(slow_rate + (fast_rate - slow_rate) * (speed - slow) / (fast - slow))
        return max(rates, default=None)


def knows_gpus(sides: Sequence[ComparedSweep]) -> bool:
    return all(any(map(per_gpu, side.result.points)) for side in sides)


def frontiers(sides: Sequence[ComparedSweep]) -> list[Frontier]:
    """Their rates are per GPU if all of them know their GPUs."""
    return [_frontier(side.result, is_per_gpu=knows_gpus(sides)) for side in sides]


def _frontier(sweep: SweepResult, *, is_per_gpu: bool) -> Frontier:
    curves: dict[str, list[tuple[float, float] | None]] = defaultdict(list)
    for point in sorted(sweep.points, key=lambda point: float(str(point.settings[CONCURRENCY]))):
        speed, rate = per_user(point), (per_gpu if is_per_gpu else total)(point)
        others = repr({name: value for name, value in point.settings.items() if name != CONCURRENCY})
        curves[others].append((speed, rate) if speed and rate and point.met is not False else None)
    points = [point for curve in curves.values() for point in curve if point]
    return Frontier(points, [(a, b) for curve in curves.values() for a, b in pairwise(curve) if a and b])


def common_speed(found: Sequence[Frontier]) -> float | None:
    """The lowest speed that lies within every sweep's range, where each serves the most."""
    ranges = [(max(f.points, key=lambda point: point[1])[0], max(f.points)[0]) for f in found if f.points]
    return min(max(low for low, _ in ranges), min(high for _, high in ranges)) if ranges else None
