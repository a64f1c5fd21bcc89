"""How many replicas a pool should have: by Kubernetes' horizontal autoscaler, or by a timetable."""

import math
from bisect import bisect_right
from collections import deque
from typing import Protocol

from cbench.engine.core.config import Autoscale, EngineOptions, timetable_counts

_MOST_ADDED, _MOST_GROWTH = 4, 2  # in one period; Kubernetes allows whichever is more


class Scaler(Protocol):
    startup_s: float

    def next_look(self, now: float) -> float: ...

    def wanted(self, now: float, unfinished: float, serving: int, starting: int) -> int:
        """`unfinished` counts the requests on the replicas that are serving."""


class HorizontalAutoscaler:
    """An autoscaling/v2 HorizontalPodAutoscaler on a metric of each pod, with the default limits on its pace."""

    def __init__(self, settings: Autoscale, replicas: int, now: float) -> None:
        assert settings.target and settings.max
        self._settings, self._target, self._max = settings, settings.target, settings.max
        self.startup_s = settings.startup
        self._recent = deque([(now, replicas)])  # recommendations, each higher than all later ones

    def next_look(self, now: float) -> float:
        period_s = self._settings.period
        return round((math.floor(now / period_s + 1e-6) + 1) * period_s, 9)

    def wanted(self, now: float, unfinished: float, serving: int, starting: int) -> int:
        settings, recent, current = self._settings, self._recent, serving + starting
        recommended = self._recommended(unfinished, serving, starting)
        while recent and recent[0][0] <= now - settings.down_delay:
            recent.popleft()
        while recent and recent[-1][1] <= recommended:
            recent.pop()
        recent.append((now, recommended))
        stabilized = max(recommended, min(current, recent[0][1]))
        return max(min(stabilized, max(current + _MOST_ADDED, _MOST_GROWTH * current), self._max), settings.min)

    def _recommended(self, unfinished: float, serving: int, starting: int) -> int:
        """A pod with no metric yet counts as idle for scaling up, and as on target for scaling down."""
        current, needed = serving + starting, unfinished / self._target
        is_rising = needed > serving
        needed += 0 if is_rising else starting
        if abs(needed / current - 1) <= self._settings.tolerance + 1e-9 or (needed > current) != is_rising:
            return current
        return math.ceil(needed - 1e-9)


class Timetable:
    def __init__(self, entries: dict[str, float]) -> None:
        self.startup_s = entries["startup"]
        counts = timetable_counts(entries)
        self._times, self._counts = list(counts), list(counts.values())

    def next_look(self, now: float) -> float:
        return [*self._times, math.inf][bisect_right(self._times, now)]

    def wanted(self, now: float, unfinished: float, serving: int, starting: int) -> int:
        return self._counts[max(bisect_right(self._times, now) - 1, 0)]


def make_scaler(options: EngineOptions, now: float) -> Scaler | None:
    if options.timetable:
        return Timetable(options.timetable)
    return HorizontalAutoscaler(options.autoscale, options.replicas, now) if options.autoscale else None
