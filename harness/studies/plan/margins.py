"""What a plan can take: more load, a slower server than was simulated, and the loss of a replica.

Each is found on the hardest of the seeds that confirmed the plan.
"""

import math
from dataclasses import dataclass, replace

from cbench.harness.formatting import percent
from cbench.harness.results.studies import Headroom, ReplicaLost, SlowEnd
from cbench.harness.results.summary import PredictionError
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Evaluation, Search
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.studies.plan.space import MAX_REPLICAS
from cbench.harness.targets.base import Log

_PRECISION = 0.03
_BLIND_STRIDE, _MAX_STRIDE = 1.15, 1.5
_MAX_LOAD, _MAX_GROWTH = 32.0, 8


@dataclass(frozen=True)
class Margins:
    simulator: FleetSimulator
    fleet: Fleet
    seed: Conditions
    as_planned: Evaluation  # on that seed
    idle_scale: float  # the SLO scale with one request at a time
    log: Log

    def headroom(self) -> Search[Headroom]:
        levels, failure = self.simulator.levels, None
        planned, scale = levels.declared_level, self.as_planned.slo_scale
        users = range(1, round(_MAX_LOAD * planned) + 1) if levels.search == "concurrency" else None
        bracket = Bracket(planned, self._stride(scale), _PRECISION, highest=_MAX_LOAD * planned, choices=users)
        bracket.add(planned, is_below=True, slo_scale=scale)
        passes = 0
        while level := bracket.next():
            found = yield from self._test(self.fleet, f"at {levels.describe(level)}", load=level / planned)
            bracket.add(level, is_below=found.passed, slo_scale=found.slo_scale)
            failure, passes = failure if found.passed else found.verdict, passes + found.passed
            if passes == 1:  # after more, the line is no guide, and the bracket's own strides take over
                bracket.stride = self._stride(found.slo_scale)
        load = bracket.low or planned
        return Headroom(
            fraction=round(load / planned - 1, 4),
            load=float(f"{load:.4g}"),
            limiting=failure.limiting if failure else None,
            limiting_class=failure.traffic_class if failure else None,
        )

    def _stride(self, slo_scale: float) -> float:
        """From a load with this scale to where the line through it and the idle fleet meets the SLO."""
        fall = 1 / self.idle_scale - 1 / slo_scale if min(self.idle_scale, slo_scale) > 0 else 0.0
        return min(max(1 + (1 / slo_scale - 1) / fall, 1 + _PRECISION), _MAX_STRIDE) if fall > 0 else _BLIND_STRIDE

    def slow_end(self, error: PredictionError | None) -> Search[SlowEnd | None]:
        """The fewest replicas with these settings, on a server that is as slow as the error band allows."""
        if error is None:
            return None
        fleet, reason = self.fleet, None
        factors = {"tpot_factor": max(error.tpot[1], 1.0), "ttft_factor": max(error.ttft[1], 1.0)}
        counts = range(fleet.replicas, min(_MAX_GROWTH * fleet.replicas, MAX_REPLICAS) + 1)
        bracket = Bracket(math.floor(fleet.replicas * factors["tpot_factor"] + 1), 1.1, choices=counts)
        while count := bracket.next():
            slower = f"on a server {percent(round(factors['tpot_factor'] - 1, 2))} slower"
            found = yield from self._test(fleet.resized(int(count)), slower, **factors)
            bracket.add(count, is_below=not found.passed, slo_scale=found.slo_scale)
            reason = reason if found.passed else found.reason
        enough = int(bracket.high) if bracket.high else None
        return SlowEnd(
            **factors,
            replicas=enough,
            cost_per_hour=fleet.kind.cost(enough) if enough and fleet.kind.price else None,
            reason=None if enough else f"even {counts[-1]:,} replicas miss it, with {reason}",
        )

    def replica_lost(self) -> Search[ReplicaLost]:
        fleet, met, reason = self.fleet, False, "nothing is left to serve"
        if fleet.replicas > 1:
            found = yield from self._test(fleet.resized(fleet.replicas - 1), "after the loss of one")
            met, reason = found.passed, found.reason
        count = fleet.replicas + (not met)
        cost = fleet.kind.cost(count) if fleet.kind.price else None
        return ReplicaLost(met=met, reason=reason or None, replicas=count, cost_per_hour=cost)

    def _test(
        self, fleet: Fleet, case: str, load: float = 1.0, tpot_factor: float = 1.0, ttft_factor: float = 1.0
    ) -> Search[Evaluation]:
        conditions = replace(self.seed, load=load, tpot_factor=tpot_factor, ttft_factor=ttft_factor)
        found = yield from self.simulator.test(fleet, conditions)
        self.log(f"{fleet.label} {case}: {found.outcome}")
        return found
