"""Change point detection: where the mean of a series of runs shifts by more than its run-to-run noise."""

import math
from itertools import pairwise

import numpy as np

from cbench.harness.arrays import Floats, Ints

_MIN_SEGMENT = 2  # runs, so that one outlier is no change; the newest segment may have one
_MAX_CHANGES = 10
_MIN_NOISE = 0.002  # a simulation repeats exactly, and would make any difference significant


def change_points(values: Floats, significance: float) -> list[int]:
    """The first index of each new level. `values` are on a scale where 0.01 is about 1%, such as logarithms.

    Each number of changes gets its least-squares segmentation. More changes are accepted by an F-test, with a
    Bonferroni correction for the places that they could have taken.
    """
    count, fits = len(values), _best_segmentations(values)
    accepted = 0
    for changes in range(1, len(fits)):
        added, degrees = changes - accepted, count - changes - 1
        if added > 2 or degrees < 1:  # two at once finds a regression that was later reverted
            break
        variance = max(fits[changes][0] / degrees, _MIN_NOISE**2)
        f_ratio = max(fits[accepted][0] - fits[changes][0], 0) / added / variance
        if _f_tail(added, degrees, f_ratio) * math.comb(count - 1, added) < significance:
            accepted = changes
    return fits[accepted][1]


def _best_segmentations(values: Floats) -> list[tuple[float, list[int]]]:
    """For 0, 1, 2… changes: the least residual sum of squares and its change points, by dynamic programming."""
    count, centered = len(values), values - values.mean()
    sums, squares = (np.concatenate([[0], np.cumsum(terms)]) for terms in (centered, centered**2))
    lengths = np.arange(count + 1) - np.arange(count + 1)[:, None]  # from the row to the column
    costs = squares - squares[:, None] - (sums - sums[:, None]) ** 2 / np.maximum(lengths, 1)
    costs[lengths < _MIN_SEGMENT] = np.inf
    costs[count - 1, count] = 0
    best, previous_starts = costs[0], list[Ints]()
    fits: list[tuple[float, list[int]]] = []
    while len(fits) <= _MAX_CHANGES and np.isfinite(best[count]):
        starts = [count]
        for choices in reversed(previous_starts):
            starts.insert(0, int(choices[starts[0]]))
        fits.append((float(best[count]), starts[:-1]))
        totals = best[:, None] + costs
        best = totals.min(axis=0)
        previous_starts.append(totals.argmin(axis=0))
    return fits


def shifts_among(values: Floats, candidates: list[int], significance: float) -> list[int]:
    """Those of the given change points at which this series shifts too, by a t-test with the pooled variance."""
    segments, degrees = np.split(values, candidates), len(values) - len(candidates) - 1
    variance = max(sum(len(segment) * segment.var() for segment in segments) / max(degrees, 1), _MIN_NOISE**2)
    return [
        start
        for start, (a, b) in zip(candidates, pairwise(segments), strict=True)
        if _f_tail(1, degrees, (b.mean() - a.mean()) ** 2 / variance / (1 / len(a) + 1 / len(b))) < significance
    ]


def levels(values: Floats, starts: list[int]) -> list[float]:
    """The median of each segment."""
    return [float(np.median(values[start:end])) for start, end in pairwise([0, *starts, len(values)])]


def _f_tail(added: int, degrees: int, ratio: float) -> float:
    from scipy.special import fdtrc  # every report imports this module, and SciPy is slow to import

    return float(fdtrc(added, degrees, ratio))
