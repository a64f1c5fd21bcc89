"""A sweep's report."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cbench.harness.formatting import as_flags, dollars, number, per_second, percent, value_range
from cbench.harness.report.caveats import study_caveats
from cbench.harness.report.charts import Axis, Chart, HeatMap, Value
from cbench.harness.report.configuration import format_value
from cbench.harness.report.content import Action, Cell, Headline, Overview, Row, Table, sentences
from cbench.harness.report.labels import limit_label
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.report.studies import throughput_chart
from cbench.harness.report.studies.throughput_chart import (
    CONCURRENCY,
    NamedSweep,
    is_concurrency_sweep,
    throughput_charts,
)
from cbench.harness.results.config import Setting
from cbench.harness.results.studies import SweepPoint, SweepResult

_LOAD_AXES = {"rate": "offered requests/s", CONCURRENCY: "concurrency"}
_MAX_NAMED_TIES = 4


def sweep_page(sweep: SweepResult, folder: Path) -> Page:
    done, simulated = _complete(sweep.points), _complete(sweep.simulated_points)
    sections = [Section("Across the grid", [*_heat_map(sweep, done), *_curves(sweep, done)])]
    if simulated:
        table = point_table(sweep, sweep.simulated_points, "Simulated points", link_prefix=None)
        sections.append(Section("The whole grid, simulated", list(_heat_map(sweep, simulated)), [table]))
    sections += [
        shared.point_details("Each point", [(as_flags(point.settings), point) for point in sweep.points]),
        shared.configuration_section(sweep, "the first point"),
    ]
    lead_charts = list(throughput_charts([NamedSweep("", sweep, sweep.price_per_gpu_hour)]))
    return Page(_overview(sweep), sections, lead_charts)


def _complete(points: list[SweepPoint]) -> list[SweepPoint]:
    return [point for point in points if point.status == "complete"]


def _overview(sweep: SweepResult) -> Overview:
    verdict, explanation = _verdict(sweep)
    table = point_table(sweep, sweep.points, "Points", link_prefix="", price=sweep.price_per_gpu_hour)
    predictions: list[Row] = []
    for point in _complete(sweep.points):
        if point.predicted:
            predictions.append([as_flags(point.settings), "measured", *shared.metric_cells(sweep, point)])
            predictions.append(["", "simulated", *shared.metric_cells(sweep, point.predicted)])
    predicted = Table("Predicted beside measured", ["", "", *shared.metric_header(sweep)], predictions)
    return Overview(
        title=(f"{sweep.name}: sweep"),
        subtitle=(shared.subtitle(sweep)),
        simulated=(sweep.simulated),
        tables=([table, predicted] if predictions else [table]),
        headline=Headline((verdict), ("good" if sweep.best else "bad"), (explanation), Action("")),
        caveats=(study_caveats(sweep, sweep.points, "point")),
    )


def _goodput(point: SweepPoint) -> str:
    return f"goodput {per_second(point.goodput_per_s)} at {percent(shared.attainment(point))} attainment"


def _verdict(sweep: SweepResult) -> tuple[str, str]:
    best, done = sweep.best, _complete(sweep.points)
    if best:
        if sweep.ranked_by == "capacity" and best.capacity:
            result = (
                f"a {'simulated ' if best.capacity.simulated else ''}capacity of {per_second(best.capacity.rate_per_s)}"
            )
        else:
            result = (
                _goodput(best) if shared.has_slo(sweep) else f"{number(best.tokens_per_s)} {shared.token_label(sweep)}"
            )
        if best.gpu_hours:
            result += f", on {number(best.gpu_hours)} GPU-hours"
        by = "" if best.gpu_hours else f" by {sweep.ranked_by}"
        ties = [as_flags(point.settings) for point in sweep.points if point.tie]
        more = f"; and {len(ties) - _MAX_NAMED_TIES} more" if len(ties) > _MAX_NAMED_TIES else ""
        tied = f"Within noise of it: {'; '.join(ties[:_MAX_NAMED_TIES])}{more}." if ties else ""
        return f"Best{by}: {as_flags(best.settings)}, with {result}.", sweep.reason or tied
    if not done:
        return "No point was measured.", next((point.error for point in sweep.points if point.error), "")
    closest = max(done, key=lambda point: (shared.attainment(point) or 0, point.goodput_per_s or 0))
    verdict = "No point meets the SLO" + (" without starving a request." if any(p.met for p in done) else ".")
    advice = "Try a lower load; cbench capacity finds the highest."
    return verdict, sentences(f"The closest is {as_flags(closest.settings)}, with {_goodput(closest)}.", advice)


def _standing(point: SweepPoint, best: SweepPoint | None) -> Cell:
    if point.status != "complete":
        return Cell(point.status, "bad" if point.error else "plain", point.error or "")
    if best and point == best:
        return Cell("★ best", "good")
    if point.met is False:
        return Cell("FAIL", "bad", limit_label(point.limiting) if point.limiting else point.top_cause or "")
    if point.met and point.starved:
        return Cell("starves", "bad")
    return Cell("≈ tie", "good") if point.tie else Cell("PASS" if point.met else "")


def point_table(
    sweep: SweepResult, points: list[SweepPoint], title: str, *, link_prefix: str | None, price: float | None = None
) -> Table:
    """Rows link to their runs' reports, unless `link_prefix` is None."""
    extra: dict[str, list[Cell | str]] = {}
    if is_concurrency_sweep(sweep) and shared.generates(sweep):
        extra["tokens/s per user"] = [number(throughput_chart.per_user(point)) for point in points]
        if any(map(throughput_chart.per_gpu, points)):
            extra["steady tokens/s per GPU"] = [number(throughput_chart.per_gpu(point)) for point in points]
        else:
            extra["steady tokens/s"] = [number(throughput_chart.total(point)) for point in points]
    if price and not shared.generates(sweep):
        gpus = (sweep.config and sweep.config.target.gpus) or 1
        rates = [point.prompt_tokens_per_s for point in points]
        extra["$ per 1M prompt tokens"] = [
            dollars(price * gpus / 3600 / rate * 1e6 if rate else None) for rate in rates
        ]
    elif price:
        extra["$ per 1M output tokens"] = [dollars(throughput_chart.cost_per_million_tokens(p, price)) for p in points]
    if any(point.gpu_hours for point in points):
        extra["GPU-hours"] = [number(point.gpu_hours) for point in points]
    if any(point.prefix_hit_rate for point in points):
        extra["prefix hit rate"] = [percent(point.prefix_hit_rate) for point in points]
    if any(point.imbalance for point in points):
        extra["imbalance"] = [f"{point.imbalance:.2f}×" if point.imbalance else "" for point in points]
    if any(point.capacity for point in points):
        is_simulated = not sweep.simulated and any(point.capacity and point.capacity.simulated for point in points)
        extra["simulated capacity/s" if is_simulated else "capacity/s"] = list(map(_capacity, points))
    rows: list[Row] = []
    for index, point in enumerate(points):
        label = ", ".join(map(format_value, point.settings.values()))
        folder = link_prefix + point.runs[0] if link_prefix is not None and point.runs else None
        cells = [*(column[index] for column in extra.values()), *shared.metric_cells(sweep, point)]
        rows.append([shared.link_cell(label, folder, index), _standing(point, sweep.best), *cells])
    names = ", ".join(map(_axis_name, points[0].settings)) if points else ""
    return Table(title, [names, "", *extra, *shared.metric_header(sweep)], rows, shared.describe_limits(sweep))


def _capacity(point: SweepPoint) -> Cell:
    if not point.capacity:
        return Cell("")
    rate, failed_at = point.capacity.rate_per_s, point.capacity.failed_at_per_s
    if rate is None or failed_at is None:
        return Cell(value_range(rate, failed_at, number))
    return Cell(number(rate), detail=f"fails at {number(failed_at)}")


def _axis_name(name: str) -> str:
    return name if "." in name else name.replace("_", " ")


def _levels(points: list[SweepPoint]) -> dict[str, list[str]]:
    """The values of each swept option."""
    return {
        name: list(dict.fromkeys(format_value(point.settings[name]) for point in points))
        for name in (points[0].settings if points else ())
    }


def _curves(sweep: SweepResult, points: list[SweepPoint]) -> Iterator[Chart]:
    """Against the load if that varies, or else against the option with the most values."""
    levels = _levels(points)
    if not levels:
        return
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
        axis = Axis(_axis_name(along), "category", categories=levels[along])
    yield from shared.curve_charts(sweep, curves, axis)


def _heat_map(sweep: SweepResult, points: list[SweepPoint]) -> Iterator[Chart]:
    """Of the two options with the most values. A square shows its best point: one that passes, if any does."""
    levels = {name: values for name, values in _levels(points).items() if len(values) > 1}
    if len(levels) < 2:
        return
    x, y = sorted(levels, key=lambda name: -len(levels[name]))[:2]
    has_slo = shared.has_slo(sweep)

    def score(point: SweepPoint) -> float:
        return (point.goodput_per_s if has_slo else point.tokens_per_s) or 0

    def passes(point: SweepPoint) -> bool:
        return point.met is not False and not (point.met and point.starved)

    ranked = sorted(points, key=lambda point: (passes(point), point == sweep.best, score(point)))
    squares = {(format_value(point.settings[x]), format_value(point.settings[y])): point for point in ranked}
    grid = [[squares.get((column, row)) for column in levels[x]] for row in levels[y]]
    heat_map = HeatMap(
        values=[[score(point) if point else None for point in row] for row in grid],
        labels=[[f"{'' if passes(p) else '✗ '}{number(score(p))}" if p else "" for p in row] for row in grid],
        notes=[[as_flags(point.settings) if point else "" for point in row] for row in grid],
    )
    note = sentences(
        "✗ misses the SLO." if has_slo else None,
        "Each square is the best over the other options; hover for its settings." if len(levels) > 2 else None,
    )
    axes = (Axis(_axis_name(name), "category", categories=levels[name]) for name in (x, y))
    title = "Goodput/s" if has_slo else "Output tokens/s"
    yield Chart(title, next(axes), next(axes), heat_map=heat_map, note=note, wide=True)
