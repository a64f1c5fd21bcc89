"""Finds how the rate of a log changes over time, and tells that from bursts.

Gaps with a coefficient of variation `cv` make counts `cv²` times as variable as Poisson's. So the log is cut into the
steps that make its counts most likely, by optimal partitioning, and each cut costs `cv²` times a fixed penalty.
"""

import math
from itertools import pairwise

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.workload.curve import Curve

_CELL_SECONDS = (5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600)  # what changes faster than the first is a burst
_MAX_CELLS = 2000
_BLOCK_GAPS = 32  # so few that the rate barely changes among them
_MIN_BLOCKS = 4
_FALSE_CURVES = 0.01  # a bound on the share of steady logs that get a cut by chance
_MIN_SWING = 0.05  # of the mean; a steady rate describes a log that stays closer than this
_MEDIAN_CHI_SQUARE = 0.455
_SIGNIFICANT = 2.0  # standard deviations, for a test at a place that was not searched for
_HOUR_S, _HOUR_WITHIN = 3600, 0.03
_NEAR_PEAK = 0.8
_SPARSE_HOUR = 100  # Poisson arrivals; fewer vary by over 10%


def find_curve(times_s: Floats) -> Curve | None:
    """None if a steady rate explains the arrivals, which are sorted."""
    times_s = times_s - times_s[0]
    if len(times_s) <= _BLOCK_GAPS * _MIN_BLOCKS or times_s[-1] < 2 * _CELL_SECONDS[0]:
        return None
    edges_s = _cell_edges(times_s)
    before = np.searchsorted(times_s, edges_s)
    dispersion = max(_gap_dispersion(np.diff(times_s)), _count_dispersion(np.diff(before)), 1)
    cuts = _best_cuts(edges_s, before, dispersion * math.log(len(edges_s) / _FALSE_CURVES))
    if len(cuts) == 2:
        return None
    cuts = [0, *(cut for first, last in pairwise(cuts) for cut in _halved(edges_s, before, first, last, dispersion))]
    curve = _matched_by_hour(Curve(edges_s[cuts], np.diff(before[cuts]) / np.diff(edges_s[cuts])), times_s, dispersion)
    return curve if max(curve.peak - curve.mean, curve.mean - curve.trough) > _MIN_SWING * curve.mean else None


def leftover_cv(times_s: Floats, curve: Curve) -> float:
    """Of the gaps, on a clock that runs as fast as the curve's rate."""
    gaps = np.diff(curve.expected(times_s - times_s[0]))
    return float(gaps.std() / gaps.mean())


def _cell_edges(times_s: Floats) -> Floats:
    """Round times. The last cell takes the remainder, and ends one gap after the last arrival."""
    span_s = math.floor(times_s[-1] + np.median(np.diff(times_s[-_BLOCK_GAPS:]))) + 1
    longest_s = _HOUR_S * math.ceil(span_s / _MAX_CELLS / _HOUR_S)
    cell_s = next((cell_s for cell_s in _CELL_SECONDS if span_s / cell_s <= _MAX_CELLS), longest_s)
    return np.append(np.arange(round(span_s / cell_s), dtype=float) * cell_s, span_s)


def _gap_dispersion(gaps_s: Floats) -> float:
    """The gaps' `cv²`, from each one's share of its block, so that a changing rate does not add to it.

    The shares of `m` gamma gaps follow a Dirichlet law, whose squares sum to `(1 + cv²) / (m + cv²)` on average. That
    sum is taken a standard error high, since too low a value would find curves in bursts.
    """
    blocks = gaps_s[: len(gaps_s) // _BLOCK_GAPS * _BLOCK_GAPS].reshape(-1, _BLOCK_GAPS)
    spans_s = blocks.sum(axis=1)
    squares = np.divide((blocks**2).sum(axis=1), spans_s**2, out=np.ones(len(blocks)), where=spans_s > 0)
    mean = squares.mean() + squares.std(ddof=1) / math.sqrt(len(squares))
    return float((_BLOCK_GAPS * mean - 1) / (1 - mean)) if mean < 1 else math.inf


def _count_dispersion(counts: Ints) -> float:
    """The same from neighbouring cells, which also shows bursts that span many gaps. A median ignores real steps."""
    earlier, later = counts[:-2], counts[1:-1]
    is_busy = earlier + later > 0
    if is_busy.sum() < _BLOCK_GAPS:
        return 0.0
    return float(np.median((later - earlier)[is_busy] ** 2 / (earlier + later)[is_busy])) / _MEDIAN_CHI_SQUARE


def _best_cuts(edges_s: Floats, before: Ints, penalty: float) -> list[int]:
    """The edges, with the first and the last, that give the highest likelihood less a penalty for each step."""
    best, previous = np.zeros(len(edges_s)), np.zeros(len(edges_s), int)
    for end in range(1, len(edges_s)):
        counts = before[end] - before[:end]
        scores = best[:end] + counts * np.log(counts.clip(1) / (edges_s[end] - edges_s[:end])) - penalty
        previous[end], best[end] = scores.argmax(), scores.max()
    cuts = [len(edges_s) - 1]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return cuts[::-1]


def _halved(edges_s: Floats, before: Ints, first: int, last: int, dispersion: float) -> list[int]:
    """The ends of a step's parts. A step on a slope is halved until its halves agree."""
    middle, count = (first + last) // 2, before[last] - before[first]
    share = (edges_s[middle] - edges_s[first]) / (edges_s[last] - edges_s[first])
    excess = abs(before[middle] - before[first] - share * count)
    if excess <= _SIGNIFICANT * math.sqrt(dispersion * count * share * (1 - share)):
        return [last]
    return _halved(edges_s, before, first, middle, dispersion) + _halved(edges_s, before, middle, last, dispersion)


def _matched_by_hour(curve: Curve, times_s: Floats, dispersion: float) -> Curve:
    """Scales each hour whose count the steps miss.

    In a sparse hour, and near the peak, where noise would size a fleet, the miss must be more than chance.
    """
    hours_s = np.append(np.arange(0, curve.span_s, _HOUR_S), curve.span_s)
    counts, fitted = np.diff(np.searchsorted(times_s, hours_s)), np.diff(curve.expected(hours_s))
    is_followed = (counts < _NEAR_PEAK * curve.peak * np.diff(hours_s)) & (counts >= _SPARSE_HOUR * dispersion)
    chance = np.where(is_followed, 0, _SIGNIFICANT * np.sqrt(dispersion * fitted))
    is_missed = abs(fitted - counts) > np.maximum(_HOUR_WITHIN * counts, chance)
    factors = np.divide(counts, fitted, out=np.ones(len(counts)), where=is_missed)
    starts_s = np.union1d(curve.edges_s, hours_s)[:-1]
    steps = np.searchsorted(curve.edges_s, starts_s, "right") - 1
    exact = np.take(curve.rates, steps) * factors[(starts_s // _HOUR_S).astype(int)]
    rates = np.array([float(f"{rate:.4g}") for rate in exact])
    is_new = np.append(True, np.diff(rates) != 0)
    return Curve(np.append(starts_s[is_new], curve.span_s), rates[is_new])
