"""The load with which a buyer checks a plan on one replica."""

from dataclasses import replace

import numpy as np

from cbench.harness.search.evaluator import Trial
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.workload import Workload

_VERIFY_S, _MIN_VERIFY_REQUESTS, _MAX_VERIFY_REQUESTS = 300, 100, 2000


def one_replica(simulator: FleetSimulator, fleet: Fleet) -> Trial:
    """One replica of each pool, with the larger pool's share of the load, for as long as one would wait."""
    levels, replicas = simulator.levels, max(fleet.size)
    rate = levels.declared_level * levels.turns / replicas if levels.search == "rate" else 0.0
    size = round(min(max(rate * _VERIFY_S, _MIN_VERIFY_REQUESTS), _MAX_VERIFY_REQUESTS))
    trial = simulator.trial(fleet.resized(fleet.kind.smallest), Conditions(load=1 / replicas, keeps_records=True), size)
    if not levels.is_trace:
        return trial
    size, workload = min(size, levels.declared_size), trial.workload
    if len(workload.all_classes()) == 1 and levels.turns == 1 and levels.search == "rate":
        workload = _from_its_busiest_part(workload, size)
    return replace(trial, workload=workload.model_copy(update={"requests": size}))


def _from_its_busiest_part(workload: Workload, size: int) -> Workload:
    """A trace that begins with the `size` rows which bring the most tokens a second, since those size the fleet."""
    [trace] = (traffic.trace for traffic in workload.all_classes())
    assert trace
    as_recorded = trace.model_copy(update={"speed": None, "rate": None})
    recorded = build_schedule(workload.with_classes(lambda _: {"trace": as_recorded}))
    times_s, totals = recorded.arrivals(), np.cumsum(np.add(*recorded.lengths()))
    if len(times_s) <= size or not times_s[-1]:
        return workload
    first = int(np.argmax((totals[size:] - totals[:-size]) / np.maximum(times_s[size:] - times_s[:-size], 1e-9)))
    speed = float(times_s[-1] / build_schedule(workload).arrivals()[-1])
    window = {"start": round((trace.start or 0) + float(times_s[first]), 3), "speed": float(f"{speed:.6g}")}
    return workload.with_classes(lambda _: {"trace": as_recorded.model_copy(update=window)})
