"""Values over time, as finely as a page has room for. templates/tracks.js reduces them to the range that is shown."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cbench.harness.arrays import Floats, Ints
from cbench.harness.report.packing import PackedArray, pack_counts

_TICK_S, _MAX_TICKS = 1e-4, 4e9


class Track(Struct):
    """A row's value holds until the next row. Times and values are whole numbers, which pack well."""

    name: str
    style: int
    kind: Literal["peak", "mean", "events"]  # what stands for several rows
    arrays: dict[str, PackedArray]  # ticks (since the row before) and values; perhaps lows and weights
    tick_s: float
    unit: float  # of the values
    is_binned: bool  # a row covers whole ticks, and what happened within one is not kept


class Level(NamedTuple):
    """A count that holds from each time to the next. The first time is 0."""

    times: Floats
    values: Ints

    def at(self, times: Floats) -> Ints:
        return self.values[self.times.searchsorted(times, "right") - 1]


class Span(NamedTuple):
    """What the tracks of a page share."""

    end_s: float
    max_rows: int  # of each

    @property
    def tick_s(self) -> float:
        return max(_TICK_S, self.end_s / _MAX_TICKS)


def level(times: Floats, values: NDArray[Any]) -> Level:
    """From a value at each of these sorted times. It is 0 before the first."""
    times, values = np.append(0.0, np.maximum(times, 0)), np.append(0, values).astype(np.int64, copy=False)
    is_last = np.append(times[1:] > times[:-1], True)
    times, values = times[is_last], values[is_last]
    changes = _changes(values)
    return Level(times[changes], values[changes])


def overlap(starts: Floats, ends: Floats) -> Level:
    """How many of these intervals are under way."""
    return _accumulated(np.concatenate([starts, ends]), np.repeat([1, -1], len(starts)))


def total(levels: Sequence[Level]) -> Level:
    if len(levels) == 1:
        return levels[0]
    rises = np.concatenate([np.diff(part.values, prepend=0) for part in levels])
    return _accumulated(np.concatenate([part.times for part in levels]), rises)


def mean(levels: Sequence[Level], count: Level) -> Level:
    summed = total(levels)
    times = np.sort(np.concatenate([summed.times, count.times]), kind="stable")
    return level(times, np.rint(summed.at(times) / count.at(times).clip(1)))


def peak_track(name: str, levels: Sequence[Level], span: Span, style: int, unit: float = 1) -> Track:
    """Of the highest of these levels: every change if they fit, or else the lowest and the peak in each bin."""
    if sum(len(part.times) for part in levels) <= span.max_rows:
        times = np.unique(np.concatenate([part.times for part in levels]))
        values = np.zeros(len(times), np.int64)
        for part in levels:
            np.maximum(values, part.at(times), out=values)
        rows = _changes(values)
        arrays = _packed(np.rint(times[rows] / span.tick_s), values=values[rows])
        return Track(name, style, "peak", arrays, span.tick_s, unit, is_binned=False)
    edges = np.linspace(0, span.end_s, span.max_rows // 2 + 1)
    lows, highs = np.zeros((2, len(edges) - 1), np.int64)
    for times, values in levels:
        firsts, lasts = times.searchsorted(edges[:-1], "right") - 1, times.searchsorted(edges[1:]) - 1
        for bounds, extreme in ((lows, np.minimum), (highs, np.maximum)):
            np.maximum(bounds, extreme(extreme.reduceat(values, firsts), values[lasts]), out=bounds)
    rows = np.union1d(_changes(lows), _changes(highs))
    arrays = _packed(rows, values=highs[rows], lows=lows[rows])
    return Track(name, style, "peak", arrays, float(edges[1]), unit, is_binned=True)


def rate_track(counts: NDArray[Any], span: Span, style: int) -> Track:
    """From the counts in equal windows."""
    window_s = span.end_s / len(counts)
    return Track("", style, "mean", _packed(np.arange(len(counts)), values=counts), window_s, 1 / window_s, True)


def share_track(parts: Ints, wholes: Ints, span: Span, style: int) -> Track:
    """In percent, from two counts in equal windows."""
    arrays = _packed(np.arange(len(parts)), values=np.rint(10_000 * parts / wholes.clip(1)), weights=wholes)
    return Track("", style, "mean", arrays, span.end_s / len(parts), 0.01, is_binned=True)


def event_track(name: str, times: Floats, counts: Ints, heights: Ints, span: Span, style: int, unit: float) -> Track:
    is_binned = len(times) > span.max_rows // 2
    tick_s = span.end_s / (span.max_rows // 2) if is_binned else span.tick_s
    ticks = (np.floor if is_binned else np.rint)(np.maximum(times, 0) / tick_s)
    firsts = _changes(ticks)
    values, weights = np.maximum.reduceat(heights, firsts), np.add.reduceat(counts, firsts)
    return Track(name, style, "events", _packed(ticks[firsts], values=values, weights=weights), tick_s, unit, is_binned)


def _accumulated(times: Floats, rises: Ints) -> Level:
    order = np.argsort(times, kind="stable")
    return level(times[order], rises[order].cumsum())


def _changes(values: NDArray[Any]) -> Ints:
    return np.flatnonzero(np.append(True, values[1:] != values[:-1]))


def _packed(ticks: NDArray[Any], **arrays: NDArray[Any]) -> dict[str, PackedArray]:
    return {name: pack_counts(values) for name, values in (arrays | {"ticks": np.diff(ticks, prepend=0)}).items()}
