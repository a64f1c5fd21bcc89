"""Simulations of the few minutes around a rise, which must meet the SLO by themselves."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from cbench.engine.core.config import Autoscale
from cbench.harness.formatting import elapsed
from cbench.harness.search.evaluator import Search, evaluate
from cbench.harness.search.space import Settings, with_implied_priorities
from cbench.harness.studies.plan.day.load import Day
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.studies.plan.replica_type import Size
from cbench.harness.targets.base import Log
from cbench.harness.targets.scaling_options import autoscale_text, timetable_text
from cbench.harness.targets.simulated import Simulated

_BEFORE_S, AFTER_S = 45.0, 90.0  # the rise, and the time at which the new replicas are ready
_MAX_REQUESTS = 5000  # beyond that, a part of the fleet gets its share of the load, which is no easier

Resize = Callable[[int], int]


def timetable_settings(sizes: Mapping[float, Size], startup_s: float) -> Settings:
    """A timetable for each pool, with only its own changes."""
    settings: Settings = {}
    for name, counts in zip(("timetable", "prefill_timetable"), zip(*sizes.values(), strict=True), strict=True):
        changes = {time_s: n for time_s, n, before in zip(sizes, counts, (0, *counts), strict=False) if n != before}
        settings |= {name: timetable_text(changes, startup_s)} if changes else {}
    return settings


@dataclass(frozen=True)
class RiseCheck:
    day: Day
    simulator: FleetSimulator
    fleet: Fleet  # for the peak
    log: Log

    def timetable(self, counts: Mapping[float, int], startup_s: float, rise_s: float) -> Search[bool]:
        """New replicas join when they would be ready, and as cold."""
        start_s, serving, before = max(rise_s - _BEFORE_S, 0), {}, math.inf
        for time_s, count in counts.items():
            serving[max(time_s + startup_s * (count > before) - start_s, 0)], before = count, count

        def settings(resize: Resize) -> Settings:
            sizes = {time_s: Size(*map(resize, self.fleet.size.part(count))) for time_s, count in serving.items()}
            return timetable_settings(sizes, 0)

        fewest = min(filter(None, self.fleet.size.part(serving[0])))
        return (yield from self._holds("Timetable", rise_s, AFTER_S, fewest, settings))

    def autoscaler(self, found: Autoscale, serving: int, rise_s: float) -> Search[bool]:
        def settings(resize: Resize) -> Settings:
            limits = {"min": resize(found.min), "max": resize(self.fleet.size.replicas)}
            return {"autoscale": autoscale_text(found.model_copy(update=limits))}

        return (yield from self._holds("Autoscaler", rise_s, found.startup + AFTER_S, serving, settings))

    def _holds(
        self, case: str, rise_s: float, length_s: float, replicas: int, settings: Callable[[Resize], Settings]
    ) -> Search[bool]:
        shares, levels, fleet = self.day.shares, self.simulator.levels, self.fleet
        start_s, end_s = max(rise_s - _BEFORE_S, 0), min(rise_s + length_s, shares.span_s)
        requests = shares.window(start_s, end_s).total * levels.declared_level * levels.turns
        kept = math.ceil(replicas * min(_MAX_REQUESTS / max(requests, 1), 1))
        scaling = settings(lambda count: -(-count * kept // replicas))
        machine = fleet.kind.machine(fleet.effective_settings | scaling, fleet.size._replace(replicas=kept))
        workload = self.day.window(start_s, end_s, kept / replicas)
        workload = workload.model_copy(update={"start": "steady"}) if levels.starts_steady else workload
        workload = with_implied_priorities(workload) if machine.options.policy == "priority" else workload
        trial = self.simulator.trial(fleet, Conditions())
        trial = replace(trial, target=Simulated(machine), workload=workload, steady_only=False, logs_steps=False)
        found = yield from evaluate(trial)
        outcome = "PASS" if found.meets_slo else f"FAIL, {found.reason}"
        self.log(f"{case}: the rise at {elapsed(self.day.on_curve(rise_s))}: {outcome}")
        return found.meets_slo
