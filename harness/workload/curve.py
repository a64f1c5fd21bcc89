"""A rate of arrivals that changes over time, in steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cbench.harness.arrays import Floats


@dataclass(frozen=True)
class Curve:
    """`rates[i]` arrivals a second, from `edges_s[i]` until `edges_s[i + 1]`. The first edge is 0."""

    edges_s: tuple[float, ...]
    rates: tuple[float, ...]

    def __init__(self, edges_s: Sequence[float] | Floats, rates: Sequence[float] | Floats) -> None:
        object.__setattr__(self, "edges_s", tuple(np.asarray(edges_s, float).tolist()))
        object.__setattr__(self, "rates", tuple(np.asarray(rates, float).tolist()))

    @classmethod
    def from_samples(cls, times_s: Sequence[float] | Floats, rates: Sequence[float] | Floats) -> "Curve":
        """Each rate holds until the next time, and the last for as long as the one before it."""
        edges_s = np.append(times_s, 2 * times_s[-1] - times_s[-2])
        return cls((edges_s - edges_s[0]).round(9), rates)

    @property
    def span_s(self) -> float:
        return self.edges_s[-1]

    @property
    def total(self) -> float:
        """The number of arrivals that is expected."""
        return float(self._cumulative[-1])

    @property
    def mean(self) -> float:
        return self.total / self.span_s

    @property
    def peak(self) -> float:
        return max(self.rates)

    @property
    def peak_at_s(self) -> float:
        return self.edges_s[self.rates.index(self.peak)]

    @property
    def trough(self) -> float:
        return min(self.rates)

    @cached_property
    def _cumulative(self) -> Floats:
        return np.append(0, (np.diff(self.edges_s) * self.rates).cumsum())

    def window(self, start_s: float, end_s: float) -> "Curve":
        """The part between two times, which then begins at 0. What lies outside the curve is left out."""
        start_s, end_s = max(start_s, 0), min(end_s, self.span_s)
        if start_s >= end_s:
            raise ValueError("the window holds no part of the curve")
        first, last = np.searchsorted(self.edges_s, start_s, "right"), np.searchsorted(self.edges_s, end_s)
        edges_s = np.array([start_s, *self.edges_s[first:last], end_s])
        return Curve(edges_s - start_s, self.rates[first - 1 : last])

    def scaled(self, factor: float) -> "Curve":
        return Curve(self.edges_s, np.multiply(self.rates, factor))

    def faster(self, speed: float) -> "Curve":
        """The same rates in less time."""
        return Curve(np.divide(self.edges_s, speed), self.rates)

    def expected(self, times_s: Floats | float) -> Floats:
        """The number of arrivals that is expected before each time."""
        return np.asarray(np.interp(times_s, self.edges_s, self._cumulative))

    def times(self, counts: Floats) -> Floats:
        """The inverse of `expected`. No time falls where the rate is 0."""
        busy = np.flatnonzero(self.rates)
        steps = busy[np.searchsorted(self._cumulative[busy], counts, "right") - 1]
        times_s = counts.clip(max=self.total) - self._cumulative[steps]
        times_s /= np.take(self.rates, steps)
        times_s += np.take(self.edges_s, steps)
        return times_s
