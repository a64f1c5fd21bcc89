"""What a plan can take: more load, a slower server than was simulated, and the loss of a replica."""

import math

from cbench.harness.results.studies import Headroom, ReplicaLost, SlowEnd
from cbench.harness.results.summary import PredictionError
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetResult, FleetSimulator, Search, together
from cbench.harness.studies.plan.space import MAX_REPLICAS

_SEEDS = 3  # of those that confirmed the plan; all must pass
_PRECISION = 0.03
_MAX_LOAD, _MAX_GROWTH = 32.0, 8


def _worst(simulator: FleetSimulator, fleet: Fleet, **conditions: float) -> Search[FleetResult]:
    replications = range(1, _SEEDS + 1) if simulator.levels.can_replicate else [0]
    results = yield from together(
        [simulator.test(fleet, Conditions(replication=n, **conditions)) for n in replications]
    )
    return max(results, key=lambda result: result.rank)


def headroom(simulator: FleetSimulator, fleet: Fleet) -> Search[Headroom]:
    """Strides up from the planned load until it fails, then halves the bracket."""
    levels, low, stride = simulator.levels, 1.0, 1.15
    step = 1 / levels.declared_level if levels.search == "concurrency" else 0.0  # one user
    high, failure = math.inf, None
    while high > max(low * (1 + _PRECISION), low + 1.5 * step) and low < _MAX_LOAD:
        load = math.sqrt(low * high) if failure else min(max(low * stride, low + step), _MAX_LOAD)
        load = round(load / step) * step if step else load
        result = yield from _worst(simulator, fleet, load=load)
        if result.passed:
            low, stride = load, min(stride**2, 3.0)
        else:
            high, failure = load, result.verdict
    return Headroom(
        fraction=round(low - 1, 4),
        load=float(f"{low * levels.declared_level:.4g}"),
        limiting=failure.limiting if failure else None,
        limiting_class=failure.traffic_class if failure else None,
    )


def slow_end(simulator: FleetSimulator, fleet: Fleet, error: PredictionError | None) -> Search[SlowEnd | None]:
    """The fewest replicas with these settings, on a server that is as slow as the error band allows."""
    if error is None:
        return None
    factors = {"tpot_factor": max(error.tpot[1], 1.0), "ttft_factor": max(error.ttft[1], 1.0)}
    low, high, count = fleet.replicas - 1, None, fleet.replicas
    max_count, reason = min(_MAX_GROWTH * fleet.replicas, MAX_REPLICAS), None
    while (high or max_count + 1) - low > 1:
        result = yield from _worst(simulator, fleet.resized(count), **factors)
        if result.passed:
            high = count
        else:
            low, reason = count, result.reason
        count = (low + high) // 2 if high else min(max(2 * low - fleet.replicas, math.ceil(1.2 * low)), max_count)
    return SlowEnd(
        **factors,
        replicas=high,
        cost_per_hour=fleet.kind.cost(high) if high and fleet.kind.price else None,
        reason=None if high else f"even {max_count:,} replicas miss it, with {reason}",
    )


def replica_lost(simulator: FleetSimulator, fleet: Fleet) -> Search[ReplicaLost]:
    met, reason = False, "nothing is left to serve"
    if fleet.replicas > 1:
        result = yield from _worst(simulator, fleet.resized(fleet.replicas - 1))
        met, reason = result.passed, result.reason
    count = fleet.replicas + (not met)
    cost = fleet.kind.cost(count) if fleet.kind.price else None
    return ReplicaLost(met=met, reason=reason or None, replicas=count, cost_per_hour=cost)
