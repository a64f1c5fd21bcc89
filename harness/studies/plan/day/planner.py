"""The day's three fleets: fixed at the peak, on a timetable, and autoscaled."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import asdict

from cbench.engine.core.config import Autoscale
from cbench.harness.arrays import Floats
from cbench.harness.formatting import elapsed, number, option_words, seconds
from cbench.harness.options.kubernetes import autoscaler_manifest
from cbench.harness.results.studies import DayFleet, DayPlan, PlannedAutoscaler, ScheduleEntry, SizeCapacity
from cbench.harness.search.bisection import rounded
from cbench.harness.search.evaluator import Search, together
from cbench.harness.search.space import Settings
from cbench.harness.studies.plan.day.autoscaling import AutoscaledDay, AutoscalerSearch
from cbench.harness.studies.plan.day.capacities import CapacitySearch
from cbench.harness.studies.plan.day.load import Day, rates_at
from cbench.harness.studies.plan.day.rises import AFTER_S, RiseCheck, timetable_settings
from cbench.harness.studies.plan.day.timetable import timetable_for
from cbench.harness.studies.plan.fleets import Fleet, FleetSimulator
from cbench.harness.studies.plan.replica_type import Size
from cbench.harness.targets.base import Log
from cbench.harness.targets.scaling_options import autoscale_text

_RISES = 2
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

    @cached_property
    def _check(self) -> RiseCheck:
        return RiseCheck(self.day, self.simulator, self.fleet, self.log)

    def run(self) -> Search[tuple[list[ScheduleEntry], DayPlan]]:
        shares, size, peak = self.day.shares, self.fleet.size, self.simulator.levels.declared_level
        search = CapacitySearch(self.simulator, self.fleet, self.log)
        capacities = yield from search.run(shares.trough)
        edges_s = np.linspace(0, shares.span_s, _CHART_POINTS + 1)
        plan = DayPlan(
            span_s=shares.span_s,
            start_s=self.day.on_curve(0),
            peak_at_s=self.day.on_curve(shares.peak_at_s),
            mean_load=shares.mean * peak,
            startup_s=self.given.startup,
            capacities=[SizeCapacity(*size.part(n), rounded(c * peak)) for n, c in enumerate(capacities) if c],
            loads=[rounded(load) for load in np.diff(shares.expected(edges_s)) / edges_s[1] * peak],
            fixed=self._priced([size], [1.0], {}),
        )
        if not capacities[:-1].any() or shares.trough > capacities[-2]:
            plan.no_timetable = "No smaller fleet serves any part of this load, so there is nothing to scale."
            return [ScheduleEntry(0.0, *size)], plan
        searches: list[Search[Any]] = [self._timetable(capacities, plan), self._autoscaler(search, capacities, plan)]
        schedule, _ = yield from together(searches)
        return schedule, plan

    def _priced(self, sizes: list[Size], lengths: list[float] | Floats, settings: Settings) -> DayFleet:
        """Each size is kept for its share of the time."""
        kind, hours = self.fleet.kind, self.day.shares.span_s / 3600
        gpus, cost = (float(np.average([*map(of, sizes)], weights=lengths)) for of in (kind.gpus, kind.cost))
        return DayFleet(
            gpu_hours=gpus * hours, cost=cost * hours if kind.price else None, options=option_words(settings)
        )

    def _timetable(self, capacities: Floats, plan: DayPlan) -> Search[list[ScheduleEntry]]:
        shares, startup_s = self.day.shares, self.given.startup
        for cut in _CUTS:
            counts = timetable_for(shares, _cut(capacities, cut), startup_s)
            growth, asked_s = max(((counts[b] / counts[a], b) for a, b in pairwise(counts)), default=(1, 0))
            if growth <= 1 or (yield from self._check.timetable(counts, startup_s, asked_s + startup_s)):
                sizes = {time_s: self.fleet.size.part(count) for time_s, count in counts.items()}
                lengths_s = np.diff(list(sizes), append=shares.span_s)
                on_curve = {time_s and self.day.on_curve(time_s): size for time_s, size in sizes.items()}
                plan.timetable = self._priced([*sizes.values()], lengths_s, timetable_settings(on_curve, startup_s))
                return [ScheduleEntry(time_s, *size) for time_s, size in sizes.items()]
        plan.no_timetable = "No timetable met the SLO at the steepest rise, where new replicas join with empty caches."
        return [ScheduleEntry(0.0, *self.fleet.size)]

    def _autoscaler(self, search: CapacitySearch, capacities: Floats, plan: DayPlan) -> Search[None]:
        if self.fleet.kind.prefill:
            plan.no_autoscaler = "Autoscalers for two pools are not searched; --prefill-replicas 0 plans for one."
            return
        unfinished = yield from search.unfinished(capacities, self.given.period)
        autoscalers, most = AutoscalerSearch(self.day.shares, unfinished, self.given), self.fleet.size.replicas
        for cut in _CUTS:
            found = autoscalers.cheapest(_cut(capacities, cut))
            if not found or found.mean_replicas > (1 - _MIN_SAVING) * most:
                break
            rises = self._nearest_misses(autoscalers, found, capacities)
            if all((yield from together([self._check.autoscaler(found.settings, *rise) for rise in rises]))):
                plan.autoscaler = self._described(found)
                return
        plan.no_autoscaler = self._why_none(autoscalers)

    def _nearest_misses(
        self, search: AutoscalerSearch, found: AutoscaledDay, capacities: Floats
    ) -> list[tuple[int, float]]:
        """The replicas that serve, and the time, at the rises where the load comes nearest to their capacity."""
        serving, rises = found.serving.astype(int), list[tuple[int, float]]()
        near = np.where(serving < self.fleet.size.replicas, search.loads / capacities[serving], 0)
        near *= search.loads > np.append(np.inf, search.loads[:-1]) * (1 + 1e-6)
        while len(rises) < _RISES and near.any():
            rises.append((int(serving[near.argmax()]), time_s := float(search.times_s[near.argmax()])))
            near[np.abs(search.times_s - time_s) <= self.given.startup + AFTER_S] = 0
        return rises

    def _described(self, found: AutoscaledDay) -> PlannedAutoscaler:
        settings, most = found.settings, self.fleet.size.replicas
        assert settings.target
        options: Settings = {"replicas": found.first_replicas, "autoscale": autoscale_text(settings)}
        priced = self._priced([Size(0), Size(most)], [most - found.mean_replicas, found.mean_replicas], options)
        parts = np.array_split(found.asked, min(_CHART_POINTS, len(found.asked)))
        return PlannedAutoscaler(
            **asdict(priced),
            min=settings.min,
            max=most,
            target=settings.target,
            manifest=autoscaler_manifest(self.fleet.kind.server, settings),
            replicas=[round(float(part.mean()), 2) for part in parts],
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
        when = elapsed(self.day.on_curve(search.times_s[steepest] + given.startup + given.period))
        return (
            f"No autoscaler can keep up with the rise {loads} at {when} into the curve, when a replica takes "
            f"{seconds(given.startup)} to start, unless it keeps the peak's fleet; use the timetable."
        )


def _cut(capacities: Floats, cut: float) -> Floats:
    """The peak's fleet has been confirmed."""
    return np.append(capacities[:-1] * cut, 1.0)
