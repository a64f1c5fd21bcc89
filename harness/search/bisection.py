"""The one bisection, over loads or numbers of replicas."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from cbench.harness.workload.spec.units import MAX_RATE

_MAX_STRIDE_UP, _MAX_STRIDE_DOWN = 2.0, 3.0  # too much load is slow to run, and too little is not
_MIN_CUT = 0.2  # of the bracket, so that a poor interpolation still narrows it


@dataclass
class Bracket:
    """Finds the level at which a test turns: it strides out until it has both sides, and then narrows them.

    Ask `next` for a level and `add` its result, until `next` gives None.
    """

    start: float
    stride: float  # the first factor between levels; it grows with each use
    precision: float = 0.0  # it ends when `high` is within this fraction of `low`
    lowest: float = 0.0
    highest: float = MAX_RATE
    choices: Sequence[int] | None = None  # where only these levels can be tested, in order
    low: float | None = None  # the highest level that is known to be below the turn
    high: float | None = None
    _margins: dict[float, float] = field(default_factory=dict)

    def add(self, level: float, *, is_below: bool, slo_scale: float = math.inf) -> None:
        """With SLO scales it interpolates. In a queue, the inverse of a latency is nearly linear in the load."""
        self.low, self.high = (level, self.high) if is_below else (self.low, level)
        if 0 < slo_scale < math.inf:
            self._margins[level] = 1 / slo_scale - 1

    def next(self) -> float | None:
        low, high = self.low, self.high
        if low and high:
            if high <= low * (1 + self.precision) * (1 + 1e-3):  # levels are rounded
                return None
            level = self._between(low, high)
        elif low:
            level, self.stride = low * self.stride, min(self.stride**3, _MAX_STRIDE_UP)
        elif high:
            level, self.stride = high / self.stride, min(self.stride**3, _MAX_STRIDE_DOWN)
        else:
            level = self.start
        level = min(max(level, self.lowest), self.highest)
        if self.choices is not None:
            return self._nearest_choice(level, self.choices)
        level = rounded(level)
        return level if (low or 0) < level < (high or math.inf) else None

    def _between(self, low: float, high: float) -> float:
        at_low, at_high = self._margins.get(low, 0.0), self._margins.get(high, 0.0)
        if at_low * at_high >= 0:
            return math.sqrt(low * high)
        level = low * (high / low) ** min(max(at_low / (at_low - at_high), _MIN_CUT), 1 - _MIN_CUT)
        # No level is nearer to an end than the precision, so that the expected result closes the bracket.
        first, last = sorted((low * (1 + self.precision), high / (1 + self.precision)))
        return min(max(level, first), last)

    def _nearest_choice(self, level: float, choices: Sequence[int]) -> int | None:
        left = choices[bisect_right(choices, self.low or 0) : bisect_left(choices, self.high or math.inf)]
        place = bisect_left(left, level)
        return min(left[max(place - 1, 0) : place + 1], key=lambda choice: abs(choice - level), default=None)


def rounded(level: float) -> float:
    return float(f"{level:.4g}")
