"""Which metrics moved over a series of runs, by enough to matter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from cbench.harness.analysis.change_points import change_points, levels, shifts_among
from cbench.harness.arrays import Floats
from cbench.harness.metrics import METRICS
from cbench.harness.results.studies import HistoryChange

Metrics = Mapping[str, float]

_SIGNIFICANCE, _MIN_EFFECT = 0.01, 0.05
_NEGLIGIBLE_MS = 1.0  # in a wait that a request has only once. A step's phase alone moves it by as much
_PER_TOKEN = ("tpot", "itl")


def significant_changes(runs: Sequence[Metrics]) -> list[HistoryChange]:
    """By run, and the largest first. Once one metric has placed a change, the others are tested there too."""
    series = {name: np.array([run[name] for run in runs]) for name in METRICS if all(name in run for run in runs)}
    scaled = {name: _scaled(name, values) for name, values in series.items()}

    def shifts(name: str, starts: list[int]) -> Iterator[HistoryChange]:
        for start, (before, after) in zip(starts, pairwise(levels(series[name], starts)), strict=True):
            yield from _if_it_matters(start, name, before, after)

    found = {name: list(shifts(name, change_points(scaled[name], _SIGNIFICANCE / len(series)))) for name in series}
    starts = sorted({change.run for changes in found.values() for change in changes})
    changes = [
        change
        for name in series
        for change in found[name] or shifts(name, shifts_among(scaled[name], starts, _SIGNIFICANCE))
    ]
    return _in_order(changes, _first_wait(runs[-1]))


def differences(before: Metrics, after: Metrics, run: int) -> list[HistoryChange]:
    """Between two runs, and so untested. The largest come first."""
    shared = [name for name in after if name in before]
    changes = [change for name in shared for change in _if_it_matters(run, name, before[name], after[name])]
    return _in_order(changes, _first_wait(after))


def size(change: HistoryChange) -> float:
    """As a ratio, so that halving a rate equals doubling a latency. Queue time is only a part of another change."""
    ratio = (change.after + 1e-9) / (change.before + 1e-9)
    return 0.0 if change.metric.startswith("queue") else abs(math.log(ratio))


def _if_it_matters(run: int, name: str, before: float, after: float) -> Iterator[HistoryChange]:
    metric = METRICS[name]
    negligible = _NEGLIGIBLE_MS * (metric.unit == "ms" and not name.startswith(_PER_TOKEN))
    if abs(after - before) > max(_MIN_EFFECT * before, negligible):
        is_better = (after > before) == metric.higher_is_better
        yield HistoryChange(run, name, before, after, "better" if is_better else "worse")


def _in_order(changes: list[HistoryChange], latency: str) -> list[HistoryChange]:
    """Queue time counts only where the latency that contains it moved the same way."""
    moves = {(change.run, change.metric, change.verdict) for change in changes}
    kept = [c for c in changes if (c.run, c.metric.replace("queue", latency), c.verdict) in moves]
    return sorted(kept, key=lambda change: (change.run, -size(change)))


def _first_wait(metrics: Metrics) -> str:
    """Embeddings have no TTFT."""
    return "ttft" if any(name.startswith("ttft") for name in metrics) else "e2e"


def _scaled(name: str, values: Floats) -> Floats:
    """To a scale on which noise does not depend on the level."""
    if METRICS[name].unit == "fraction":
        return np.arcsin(np.sqrt(values))
    # The offset keeps a queue time of microseconds, or a goodput of zero, from dominating.
    return np.log(values + (_NEGLIGIBLE_MS if METRICS[name].unit == "ms" else 0.01 * values.max() + 1e-9))
