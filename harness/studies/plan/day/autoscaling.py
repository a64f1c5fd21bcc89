"""The search for an autoscaler's settings. It runs the autoscaler for whole days, on counts and not on requests."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache

import numpy as np

from cbench.engine.core.config import Autoscale
from cbench.engine.sim.fleet.autoscaler import HorizontalAutoscaler
from cbench.harness.arrays import Floats
from cbench.harness.search.bisection import Bracket
from cbench.harness.studies.plan.day.capacities import Unfinished
from cbench.harness.studies.plan.day.timetable import needed
from cbench.harness.workload.curve import Curve

_DAYS = 4  # of other luck, on all of which the settings must keep up
_FLOORS = 4  # values of `min` that are tried
_PRECISION, _STRIDE, _LOWEST_TARGET = 0.04, 1.3, 1 / 32  # of the count at capacity


@dataclass(frozen=True)
class AutoscaledDay:
    settings: Autoscale
    first_replicas: int
    mean_replicas: float  # with those that are starting
    serving: Floats  # in each period, the fewest of any day
    asked: Floats  # in each period, the mean


class AutoscalerSearch:
    def __init__(self, shares: Curve, unfinished: Unfinished, given: Autoscale) -> None:
        self._unfinished, self._given = unfinished, given
        edges_s = np.append(np.arange(0, shares.span_s, given.period), shares.span_s)
        self.times_s, self.loads = edges_s[:-1], np.diff(shares.expected(edges_s)) / np.diff(edges_s)
        self._luck = [np.array(self._noise(np.random.default_rng(day))) for day in range(_DAYS)]
        self._counts = cache(self._draw_counts)

    def _noise(self, random: np.random.Generator) -> list[float]:
        """Standard normal, and as correlated from one period to the next as the counts are."""
        correlation = self._unfinished.correlation
        fresh, noise = math.sqrt(1 - correlation**2), [random.standard_normal()]
        for draw in random.standard_normal(len(self.loads) - 1).tolist():
            noise.append(correlation * noise[-1] + fresh * draw)
        return noise

    def cheapest(self, capacities: Floats) -> AutoscaledDay | None:
        """Of those whose serving replicas are never too few. A `min` or a `target` that the user gave stays."""
        most, given = len(capacities) - 1, self._given
        floors = np.geomspace(needed(capacities, self.loads).min(), max(most - 1, 1), _FLOORS).round().astype(int)
        floors = np.array([min(given.min, most)]) if "min" in given.model_fields_set else np.unique(floors)
        best: AutoscaledDay | None = None
        for floor in floors.tolist():
            if not best or floor < best.mean_replicas:
                found = self._highest_target(capacities, given.model_copy(update={"min": floor, "max": most}))
                best = found if found and not (best and best.mean_replicas <= found.mean_replicas) else best
        return best

    def _highest_target(self, capacities: Floats, settings: Autoscale) -> AutoscaledDay | None:
        """It bisects on one day, and then lowers the target until the others keep up too."""
        if settings.target:
            return self._follow(capacities, settings, _DAYS)
        full = self._unfinished.loads[-1] * self._unfinished.per_load[-1]
        bracket = Bracket(full / _STRIDE, _STRIDE, _PRECISION, _LOWEST_TARGET * full, _STRIDE * full)

        def follow(target: float, days: int) -> AutoscaledDay | None:
            rounded = max(float(f"{target:.3g}"), 1e-3)
            return self._follow(capacities, settings.model_copy(update={"target": rounded}), days)

        while target := bracket.next():
            bracket.add(target, is_below=follow(target, 1) is not None)
        target = bracket.low or 0.0
        while target >= bracket.lowest and not (found := follow(target, _DAYS)):
            target /= 1 + _PRECISION
        return found if target >= bracket.lowest else None

    def _follow(self, capacities: Floats, settings: Autoscale, num_days: int) -> AutoscaledDay | None:
        assert settings.target and settings.max
        first = max(int(needed(capacities, self.loads[:1])[0]), settings.min)
        while first < settings.max and self._counts(0, first)[0] > first * settings.target:
            first += 1
        days = []
        for day in range(num_days):
            days.append(self._one_day(capacities.tolist(), settings, first, day))
            if not days[-1]:
                return None
        serving, asked = np.array(days).transpose(2, 0, 1)
        return AutoscaledDay(settings, first, float(asked.mean()), serving.min(axis=0), asked.mean(axis=0))

    def _draw_counts(self, day: int, replicas: int) -> list[float]:
        """The unfinished requests in each period, if so many replicas serve. A count's root is about normal."""
        unfinished, spread = self._unfinished, math.sqrt(self._unfinished.dispersion) / 2
        means = self.loads * np.interp(self.loads / replicas, unfinished.loads, unfinished.per_load)
        roots = np.sqrt((means - spread**2).clip(0)) + spread * self._luck[day]
        return list((roots.clip(0) ** 2 * (means > 0)).round().tolist())

    def _one_day(self, capacities: list[float], settings: Autoscale, serving: int, day: int) -> list[tuple[int, int]]:
        """The replicas that serve and that are asked for in each period; nothing if the load is ever too much."""
        autoscaler, starting, sizes = HorizontalAutoscaler(settings, serving, 0.0), deque[float](), []
        for period, (now, load) in enumerate(zip(self.times_s.tolist(), self.loads.tolist(), strict=True)):
            asked = serving + len(starting)
            wanted = (
                autoscaler.wanted(now, self._counts(day, serving)[period - 1], serving, len(starting))
                if period
                else asked
            )
            if wanted != asked:
                starting.extend([now + settings.startup] * (wanted - asked))
                while starting and serving + len(starting) > wanted:
                    starting.pop()
                serving = min(serving, wanted)
            while starting and starting[0] <= now:
                starting.popleft()
                serving += 1
            if load > capacities[serving] + 1e-9:
                return []
            sizes.append((serving, wanted))
        return sizes
