"""A sweep's charts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from cbench.harness.formatting import as_flags, capitalize, number
from cbench.harness.report.charts import Axis, Chart, HeatMap, Value
from cbench.harness.report.configuration import format_value
from cbench.harness.report.content import sentences
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.report.studies.throughput_chart import (
    CONCURRENCY,
    NamedSweep,
    throughput_charts,
)
from cbench.harness.results.config import Setting
from cbench.harness.results.studies import SweepPoint, SweepResult

_LOAD_AXES = {"rate": "offered requests/s", CONCURRENCY: "concurrency"}
_WORDS = {"tp": "TP", "dp": "DP", "ep": "EP", "kv": "KV", "len": "length"}
_OTHER_BASES: dict[str | None, tuple[str, Callable[[Any], float | None]]] = {
    "gpu_hours": ("GPU-hours", attrgetter("gpu_hours")),
    "capacity": ("Capacity/s", lambda point: point.capacity_per_s or None),
}
_MAX_CURVES = 8  # more cannot be told apart, and their legend outgrows the chart


def sweep_charts(sweep: SweepResult) -> tuple[list[Chart], list[Chart], list[Chart]]:
    """The one that shows the headline's reason, those of the SLO's limits, and the others."""
    if not (leader := sweep.leader):
        return [], [], []
    curves, x = _curves(sweep.done)
    standard = list(throughput_charts([NamedSweep("", sweep, sweep.price_per_gpu_hour)]))
    squares, metrics = list(heat_map(sweep, sweep.done)), list(shared.curve_charts(sweep, curves, x))
    limited = list(filter(shared.has_limit, metrics))
    if len(curves) > _MAX_CURVES:
        lead = squares[0]
    elif standard:
        lead = standard[0]
    elif sweep.best is None:
        lead = shared.by_relevance(metrics, leader.limiting)[0][0]
    elif sweep.basis in _OTHER_BASES:
        title, value = _OTHER_BASES[sweep.basis]
        lead = Chart(title, x, Axis(title), shared.curve_series(curves, value))
    else:
        lead = metrics[0]
    lead.wide = True
    others = [chart for chart in (*standard, *squares, *metrics) if chart is not lead and chart not in limited]
    return [lead], [chart for chart in limited if chart is not lead], others


def axis_name(name: str) -> str:
    return name if "." in name else " ".join(_WORDS.get(word, word) for word in name.split("_"))


def _levels(points: list[SweepPoint]) -> dict[str, list[str]]:
    """The values of each swept option."""
    return {
        name: list(dict.fromkeys(format_value(point.settings[name]) for point in points))
        for name in (points[0].settings if points else ())
    }


def _curves(points: list[SweepPoint]) -> tuple[list[shared.Curve], Axis]:
    """Against the load if that varies, or else against the option with the most values."""
    levels = _levels(points)
    along = max(levels, key=lambda name: (name in _LOAD_AXES and len(levels[name]) > 1, len(levels[name])))
    is_numeric = along in _LOAD_AXES and all(isinstance(point.settings[along], int | float) for point in points)

    def position(value: Setting) -> Value:
        return float(value) if is_numeric and isinstance(value, int | float) else format_value(value)

    groups: dict[str, list[SweepPoint]] = defaultdict(list)
    for point in sorted(points, key=lambda point: position(point.settings[along]) or 0) if is_numeric else points:
        others = {name: value for name, value in point.settings.items() if name != along and len(levels[name]) > 1}
        groups[as_flags(others)].append(point)
    curves = [shared.Curve(name, [position(p.settings[along]) for p in group], group) for name, group in groups.items()]
    if is_numeric:
        axis = Axis(_LOAD_AXES[along], scale="log")
    else:
        axis = Axis(axis_name(along), "category", categories=levels[along])
    return curves, axis


def heat_map(sweep: SweepResult, points: list[SweepPoint]) -> Iterator[Chart]:
    """Of the two options with the most values. A square shows its best point: one that passes, if any does."""
    levels = {name: values for name, values in _levels(points).items() if len(values) > 1}
    if len(levels) < 2:
        return
    x, y = sorted(levels, key=lambda name: -len(levels[name]))[:2]
    has_slo = shared.has_slo(sweep)

    basis = sweep.basis if points[0] in sweep.points else None  # a simulated grid has only its scores
    score = "Goodput/s" if has_slo else capitalize(shared.token_label(sweep))
    title, value = _OTHER_BASES.get(basis, (score, attrgetter("score")))
    sign = -1 if basis == "gpu_hours" else 1
    ranked = sorted(points, key=lambda point: (point.is_eligible, point == sweep.best, sign * (value(point) or 0)))
    squares = {(format_value(point.settings[x]), format_value(point.settings[y])): point for point in ranked}
    grid = [[squares.get((column, row)) for column in levels[x]] for row in levels[y]]
    cells = HeatMap(
        values=[[value(point) if point else None for point in row] for row in grid],
        labels=[[f"{'' if p.is_eligible else '✗ '}{number(value(p))}" if p else "" for p in row] for row in grid],
        notes=[[as_flags(point.settings) if point else "" for point in row] for row in grid],
    )
    note = sentences(
        "✗ misses the SLO." if has_slo else None,
        "Each square is the best over the other options; hover for its settings." if len(levels) > 2 else None,
    )
    axes = (Axis(axis_name(name), "category", categories=levels[name]) for name in (x, y))
    yield Chart(title, next(axes), next(axes), heat_map=cells, note=note, wide=True)
