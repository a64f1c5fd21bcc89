"""The day's three fleets, and the simulations of its steepest rises that check them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cbench.engine.core.config import Autoscale
from cbench.harness.arrays import Floats
from cbench.harness.formatting import clock, number, seconds
from cbench.harness.options.kubernetes import autoscaler_manifest
from cbench.harness.results.studies import DayFleet, DayPlan, PlannedAutoscaler, ScheduleEntry
from cbench.harness.search.evaluator import Search, evaluate, together
from cbench.harness.search.space import Settings, with_implied_priorities
from cbench.harness.studies.plan.day.autoscaling import AutoscaledDay, AutoscalerSearch
from cbench.harness.studies.plan.day.capacities import CapacitySearch
from cbench.harness.studies.plan.day.load import Day, rates_at
from cbench.harness.studies.plan.day.timetable import mean_of, timetable_for
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.targets.base import Log
from cbench.harness.targets.scaling_options import autoscale_text, timetable_text
from cbench.harness.targets.simulated import Simulated

_BEFORE_S, _AFTER_S = 45.0, 90.0  # a rise is simulated from before it until after the new replicas are ready
_RISES = 2
_MAX_RISE_REQUESTS = 5000  # beyond that, a part of the fleet gets its share of the load, which is no easier
_CUTS = (1.0, 0.9, 0.75)  # of the capacities, after a rise has missed the SLO
_MIN_SAVING = 0.02
_CHART_POINTS = 288


@dataclass(frozen=True)
class DayPlanner:
    day: Day
    simulator: FleetSimulator
    fleet: Fleet  # for the peak
    given: Autoscale  # the start-up time, and any of the autoscaler's settings that the user fixed
    log: Log

    def run(self) -> Search[tuple[list[ScheduleEntry], DayPlan]]:
        shares, most, levels = self.day.shares, self.fleet.size.replicas, self.simulator.levels
        search = CapacitySearch(self.simulator, self.fleet, self.log)
        capacities = yield from search.run(shares.trough)
        plan = DayPlan(
            span_s=shares.span_s,
            peak_at_s=shares.peak_at_s,
            mean_load=shares.mean * levels.declared_level,
            startup_s=self.given.startup,
            capacities={n: float(f"{c * levels.declared_level:.4g}") for n, c in enumerate(capacities.tolist()) if c},
            fixed=self._priced(most, []),
        )
        edges_s = np.linspace(0, shares.span_s, _CHART_POINTS + 1)
        loads = np.diff(shares.expected(edges_s)) / edges_s[1] * levels.declared_level
        plan.loads = [float(f"{load:.4g}") for load in loads]
        if not capacities[:-1].any() or shares.trough > capacities[-2]:
            plan.no_autoscaler = "No smaller fleet serves any part of this load, so there is nothing to scale."
            return [ScheduleEntry(0.0, most)], plan
        searches: list[Search[Any]] = [self._timetable(capacities, plan), self._autoscaler(search, capacities, plan)]
        schedule, _ = yield from together(searches)
        return schedule, plan

    def _priced(self, replicas: float, options: list[str]) -> DayFleet:
        """From the mean number of replicas. A prefill pool keeps its size."""
        kind, size, hours = self.fleet.kind, self.fleet.size, self.day.shares.span_s / 3600
        saved_gpus = (size.replicas - replicas) * kind.layout.replica_gpus
        cost = (kind.cost(size) - saved_gpus * kind.price) * hours if kind.price else None
        return DayFleet(gpu_hours=(kind.gpus(size) - saved_gpus) * hours, cost=cost, options=options)

    def _timetable(self, capacities: Floats, plan: DayPlan) -> Search[list[ScheduleEntry]]:
        shares, startup_s = self.day.shares, self.given.startup
        for cut in _CUTS:
            schedule = timetable_for(shares, _cut(capacities, cut), startup_s)
            counts = np.array([entry.replicas for entry in schedule])
            steepest = int(np.argmax(counts[1:] / counts[:-1])) + 1 if (np.diff(counts) > 0).any() else 0
            if not steepest or (yield from self._timetable_holds(schedule, schedule[steepest].start_s + startup_s)):
                text = timetable_text({entry.start_s: entry.replicas for entry in schedule}, startup_s)
                plan.timetable = self._priced(mean_of(schedule, shares.span_s), ["--timetable", text])
                return schedule
        return [ScheduleEntry(0.0, self.fleet.size.replicas)]

    def _timetable_holds(self, schedule: list[ScheduleEntry], rise_s: float) -> Search[bool]:
        """Replicas that were asked for before the window are ready a little early in it, but as cold."""
        start_s, startup_s = max(rise_s - _BEFORE_S, 0), self.given.startup
        times_s = [entry.start_s + startup_s * (entry.replicas > before.replicas) for before, entry in _pairs(schedule)]
        counts = {max(time_s - start_s, 0): entry.replicas for time_s, entry in zip(times_s, schedule, strict=True)}

        def settings(resize: Callable[[float], int]) -> Settings:
            return {"timetable": timetable_text({time_s: resize(count) for time_s, count in counts.items()}, 0)}

        return (yield from self._holds("Timetable", rise_s, rise_s + _AFTER_S, counts[0], settings))

    def _autoscaler(self, search: CapacitySearch, capacities: Floats, plan: DayPlan) -> Search[None]:
        unfinished = yield from search.unfinished(capacities, self.given.period)
        autoscalers, most = AutoscalerSearch(self.day.shares, unfinished, self.given), self.fleet.size.replicas
        for cut in _CUTS:
            found = autoscalers.cheapest(_cut(capacities, cut))
            if not found or found.mean_replicas > (1 - _MIN_SAVING) * most:
                break
            rises = self._nearest_misses(autoscalers, found, capacities)
            if all((yield from together([self._autoscaler_holds(found, *rise) for rise in rises]))):
                plan.autoscaler = self._described(found)
                return
        plan.no_autoscaler = self._why_none(autoscalers)

    def _nearest_misses(
        self, search: AutoscalerSearch, found: AutoscaledDay, capacities: Floats
    ) -> list[tuple[float, int]]:
        """The rises at which the load comes nearest to the capacity, and the replicas that serve as they begin."""
        serving, rises = found.serving.astype(int), list[tuple[float, int]]()
        near = np.where(serving < self.fleet.size.replicas, search.loads / capacities[serving], 0)
        near *= search.loads > np.append(np.inf, search.loads[:-1]) * (1 + 1e-9)
        while len(rises) < _RISES and near.any():
            rises.append((time_s := float(search.times_s[near.argmax()]), int(serving[near.argmax()])))
            near[np.abs(search.times_s - time_s) <= self.given.startup + _AFTER_S] = 0
        return rises

    def _autoscaler_holds(self, found: AutoscaledDay, rise_s: float, serving: int) -> Search[bool]:
        def settings(resize: Callable[[float], int]) -> Settings:
            limits = {"min": min(resize(found.settings.min), resize(serving)), "max": resize(self.fleet.size.replicas)}
            return {"autoscale": autoscale_text(found.settings.model_copy(update=limits))}

        return (yield from self._holds("Autoscaler", rise_s, rise_s + self.given.startup + _AFTER_S, serving, settings))

    def _holds(
        self,
        case: str,
        rise_s: float,
        end_s: float,
        replicas: int,
        settings: Callable[[Callable[[float], int]], Settings],
    ) -> Search[bool]:
        """Whether these few minutes meet the SLO by themselves."""
        shares, levels, fleet = self.day.shares, self.simulator.levels, self.fleet
        start_s, end_s = max(rise_s - _BEFORE_S, 0), min(end_s, shares.span_s)
        requests = shares.window(start_s, end_s).total * levels.declared_level * levels.turns
        factor = math.ceil(replicas * min(_MAX_RISE_REQUESTS / max(requests, 1), 1)) / replicas

        def resize(count: float) -> int:
            return math.ceil(count * factor - 1e-9)

        size = fleet.size._replace(replicas=resize(replicas), prefill_replicas=resize(fleet.size.prefill_replicas))
        machine = fleet.kind.machine(fleet.effective_settings | settings(resize), size)
        workload = self.day.window(start_s, end_s, factor)
        workload = workload.model_copy(update={"start": "steady"}) if levels.starts_steady else workload
        workload = with_implied_priorities(workload) if machine.options.policy == "priority" else workload
        trial = self.simulator.trial(fleet, Conditions())
        trial = replace(trial, target=Simulated(machine), workload=workload, steady_only=False, logs_steps=False)
        holds = (yield from evaluate(trial)).meets_slo
        self.log(f"{case}: the rise at {clock(rise_s)}: {'PASS' if holds else 'FAIL'}")
        return holds

    def _described(self, found: AutoscaledDay) -> PlannedAutoscaler:
        settings = found.settings
        assert settings.max and settings.target
        options = ["--replicas", str(found.first_replicas), "--autoscale", autoscale_text(settings)]
        priced, parts = self._priced(found.mean_replicas, options), min(_CHART_POINTS, len(found.asked))
        return PlannedAutoscaler(
            gpu_hours=priced.gpu_hours,
            cost=priced.cost,
            options=options,
            min=settings.min,
            max=settings.max,
            target=settings.target,
            manifest=autoscaler_manifest(
                self.fleet.kind.server, settings, is_decode_pool=bool(self.fleet.kind.prefill)
            ),
            replicas=[round(float(part.mean()), 2) for part in np.array_split(found.asked, parts)],
        )

    def _why_none(self, search: AutoscalerSearch) -> str:
        given, levels = self.given, self.simulator.levels
        if fixed := [name for name in ("min", "target") if name in given.model_fields_set]:
            return f"With your {' and '.join(fixed)}, no autoscaler both keeps up and saves GPUs; give only startup."
        later = rates_at(self.day.shares, search.times_s + given.startup + given.period)
        now, steepest = search.loads, int(np.argmax(later - search.loads))
        if later[steepest] <= now[steepest]:
            return "No autoscaler saves GPUs here: the count of unfinished requests is too noisy to follow the load."
        loads = f"from {number(now[steepest] * levels.declared_level)} to "
        loads += levels.describe(later[steepest] * levels.declared_level)
        when = clock(search.times_s[steepest] + given.startup + given.period)
        return (
            f"No autoscaler can keep up with the rise {loads} at {when}, when a replica takes "
            f"{seconds(given.startup)} to start, unless it keeps the peak's fleet; use the timetable."
        )


def _cut(capacities: Floats, cut: float) -> Floats:
    """The peak's fleet has been confirmed."""
    return np.append(capacities[:-1] * cut, 1.0)


def _pairs(schedule: list[ScheduleEntry]) -> list[tuple[ScheduleEntry, ScheduleEntry]]:
    return list(zip([schedule[0], *schedule[:-1]], schedule, strict=True))
