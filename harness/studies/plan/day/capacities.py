"""What each number of the plan's replicas can serve, and how many requests they then hold."""

import math
from dataclasses import dataclass

import numpy as np

from cbench.harness.analysis.fleet import count_at
from cbench.harness.analysis.steady_state import steady_window
from cbench.harness.arrays import Floats, fill_unknown
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Evaluation, Search, together
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.targets.base import Log

_PRECISION, _STRIDE = 0.06, 1.12
_LOWEST = 1 / 16  # of a proportional share of the peak
_SHORT = 0.5  # times a whole run: it finds about where a capacity lies
_LONG, _MAX_BUDGET = 3.0, 0.5  # a capacity holds in a run of that many times the length, on half of the error budget
_HELD_AT = (0.3, 0.6, 0.85)  # of a capacity: the loads at which unfinished requests are counted
_SAMPLES = 512


@dataclass(frozen=True)
class Unfinished:
    """The requests that a fleet holds under a steady load, which is what an autoscaler sees of it."""

    loads: list[float]  # on each replica, as shares of the peak
    per_load: list[float]  # the mean count at each, over the load
    dispersion: float  # the count's variance over its mean
    correlation: float  # between the counts of two of the autoscaler's periods in a row


@dataclass(frozen=True)
class CapacitySearch:
    simulator: FleetSimulator
    fleet: Fleet  # for the peak
    log: Log

    def run(self, trough: float) -> Search[Floats]:
        """By the number of replicas in the larger pool, the share of the peak that they serve; 0 for too few.

        The smallest and the largest are measured. As in square-root staffing, the room that a replica needs for chance
        falls with the root of the fleet's size, which gives those between them.
        """
        peak, most = self.fleet.size, max(self.fleet.size)
        capacities, least = np.append(np.zeros(most), 1.0), min(max(math.floor(most * trough), 1), most - 1)
        # Of two pools, the smaller is stretched most at some size between them.
        stretched = max(range(least, most), key=lambda size: size / min(filter(None, peak.part(size))) if size else 0)
        sizes = sorted({least, stretched, most - 1} - {0})
        found = yield from together([self._capacity(size) for size in sizes])
        while len(sizes) > 1 and found[1] and not found[0] and (larger := 2 * sizes[0]) < sizes[1]:
            sizes[0], found[0] = larger, (yield from self._capacity(larger))
        if measured := [size for size, capacity in zip(sizes, found, strict=True) if capacity]:
            each, between = np.divide([*filter(None, found)], measured), np.arange(measured[0], measured[-1] + 1)
            capacities[between] = between * np.interp(-(between**-0.5), -np.power(measured, -0.5), each)
        return np.minimum.accumulate(capacities[::-1])[::-1]

    def _capacity(self, replicas: int) -> Search[float]:
        share, fleet, levels = replicas / max(self.fleet.size), self._sized(replicas), self.simulator.levels
        bracket = Bracket(share, _STRIDE, _PRECISION, lowest=_LOWEST * share, highest=1.0)
        while load := bracket.next():
            found = (yield from self.simulator.test(fleet, Conditions(_SHORT, load))).result
            bracket.add(load, is_below=_has_room(found))
        load, fall = bracket.low or 0.0, 1 + _PRECISION
        while load >= bracket.lowest:
            if _has_room((yield from self.simulator.test(fleet, Conditions(_LONG, load, replication=1))).result):
                served = levels.describe(load * levels.declared_level)
                self.log(f"Capacity of {fleet.label}: {served}")
                return load
            load, fall = load / fall, fall * (1 + _PRECISION)
        return 0.0

    def unfinished(self, capacities: Floats, period_s: float) -> Search[Unfinished]:
        """On a fleet of about the middle size."""
        useful = np.flatnonzero(capacities)
        replicas = int(useful[(len(useful) - 1) // 2])
        loads = [share * capacities[replicas] for share in _HELD_AT]
        counted = yield from together([self._count(replicas, load, period_s) for load in loads])
        means, dispersions, correlations = np.array(counted).T
        per_replica = [load / replicas for load in loads]
        return Unfinished(per_replica, (means / loads).tolist(), dispersions.mean(), max(correlations.mean(), 0))

    def _count(self, replicas: int, load: float, period_s: float) -> Search[tuple[float, float, float]]:
        conditions = Conditions(_SHORT, load, keeps_records=True)
        metrics = (yield from self.simulator.test(self._sized(replicas), conditions)).result.metrics
        assert metrics
        window = steady_window(metrics)
        assert window
        ended_s = metrics["ended_s"]
        spans = fill_unknown(metrics["sent_s"], ended_s), ended_s
        times_s = np.linspace(window.start_s, window.end_s, _SAMPLES)
        counts, stays_s = count_at(spans, times_s), spans[1] - spans[0]
        mean = float(np.diff(np.clip(spans, window.start_s, window.end_s), axis=0).sum() / np.ptp(times_s)) or 1e-9
        still_there = (stays_s - period_s).clip(0).sum() / max(stays_s.sum(), 1e-9)
        return mean, float(counts.var() / mean), float(still_there)

    def _sized(self, replicas: int) -> Fleet:
        return self.fleet.resized(self.fleet.size.part(replicas))


def _has_room(found: Evaluation) -> bool:
    return found.passed and found.budgets_spent <= _MAX_BUDGET
