"""The report of `cbench compare`, of runs or of sweeps."""

from pathlib import Path

from msgspec.structs import replace

from cbench.harness.formatting import UNIT_FORMATS, UNKNOWN, bounded_range, capitalize, number, percent, signed_percent
from cbench.harness.metrics import METRICS
from cbench.harness.report.caveats import caveats_of
from cbench.harness.report.charts import GREEN, GREY, RED, Axis, Chart, Line, Series, rounded
from cbench.harness.report.configuration import describe_target, format_value, label, without_restatements
from cbench.harness.report.content import Caveat, Cell, Headline, Overview, Row, Table, Tone, sentences, verdict_cell
from cbench.harness.report.figures import limit_tiles, limit_value, nearest
from cbench.harness.report.headlines.compare import (
    by_importance,
    compare_headline,
    describe_changes,
    describe_doubt,
    side_name,
)
from cbench.harness.report.labels import metric_label
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies.overlay_page import overlay_page
from cbench.harness.results.config import token_rate
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import ComparedSide, CompareResult, Comparison, MetricChange

_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}
_MAX_LINEAR_RATIO, _MIN_RATIO = 5, 0.01  # a logarithmic axis has no zero
_UNCLEAR = {"no_change": "no change", "too_little_data": "too little data", None: "not significant"}


def compare_page(study: CompareResult, folder: Path) -> Page:
    if study.sweeps:
        return overlay_page(study, folder)
    charts = [chart for c in by_importance(study) if (chart := _change_chart(c, study)).series]
    by_class = [
        _metric_table(f"{side_name(comparison.b, study)}: the class {name}", metrics, study.min_effect or 0)
        for comparison in study.comparisons
        for name, metrics in comparison.classes.items()
    ]
    sections = [Section("The other sides", charts[1:], folded=True), Section("By class", tables=by_class, folded=True)]
    return Page(_overview(study, folder), sections, charts[:1])


def _sides(study: CompareResult) -> dict[str, ComparedSide]:
    return {name: side for c in study.comparisons for name, side in zip((c.a, c.b), c.sides, strict=False)}


def _caveats(study: CompareResult, headline: Headline) -> list[Caveat]:
    caveats = []
    for comparison in study.comparisons:
        name, responses = side_name(comparison.b, study), comparison.responses
        if comparison.too_little_data and (doubt := describe_doubt(comparison, study)) != headline.reason:
            caveats.append(Caveat(f"{doubt} Use longer runs or --repeats.", "little data", not comparison.regressions))
        if responses and (differ := responses.compared - responses.identical):
            caveats.append(
                Caveat(f"{differ:,} of {responses.compared:,} responses differ in {name}.", "other responses", True)
            )
        if reason := next((change.reason for change in comparison.metrics.values() if change.reason), None):
            caveats.append(Caveat(f"Some metrics of {name} get no verdict: {reason}.", "metrics with no verdict"))
    told, sides_by_warning = {warning.code for warning in study.warnings}, dict[RunWarning, list[str]]()
    for name, side in _sides(study).items():
        for warning in (warning for warning in side.warnings if warning.code not in told):
            sides_by_warning.setdefault(warning, []).append(side_name(name, study))
    verdicts = {side_name(name, study): side.met for name, side in _sides(study).items()}
    for warning, sides in sides_by_warning.items():
        met = False if warning.code == "queue_growing" and not any(map(verdicts.get, sides)) else None
        [caveat] = caveats_of([RunWarning(warning.code, f"{' and '.join(sides)}: {warning.message}")], met)
        is_shared = len(sides) == len(verdicts)  # then it does not change which side is better
        caveats.append(replace(caveat, changes_verdict=caveat.changes_verdict and not is_shared))
    return caveats + caveats_of(study.warnings)


def _overview(study: CompareResult, folder: Path) -> Overview:
    lead, *others = by_importance(study)
    headline = compare_headline(lead, study, folder)
    models = dict.fromkeys(filter(None, (side.config.target.model for side in _sides(study).values())))
    tables = [_regression_table(study), _run_table(study)]
    for comparison in study.comparisons:
        title = f"{side_name(comparison.b, study)} against {side_name(comparison.a, study)}"
        metrics = _metric_table(title, comparison.metrics, study.min_effect or 0, _method(comparison, study))
        tables += [replace(_difference_table(comparison, study), folded=comparison is not lead)]
        tables += [replace(metrics, folded=True)]
    return Overview(
        title="Comparison",
        subtitle=" · ".join([*models, f"against {lead.a}"]),
        simulated=study.simulated,
        headline=headline,
        tiles=_tiles(lead),
        facts=sentences(describe_changes(lead), *(compare_headline(other, study, folder).result for other in others)),
        caveats=_caveats(study, headline),
        tables=[table for table in tables if table.rows],
    )


def _tiles(comparison: Comparison) -> list[tuple[str, Cell]]:
    """The second side's figures, each with the first's."""
    if not comparison.sides:
        return []
    a, b = comparison.sides
    before, tiles = {(limit.traffic_class, limit.name): limit for limit in a.limits}, []
    for limit, (name, cell) in zip(nearest(b.limits), limit_tiles(b.limits), strict=False):
        earlier = before.get((limit.traffic_class, limit.name))
        tiles.append((name, replace(cell, detail=f"{cell.detail}; was {limit_value(earlier)}") if earlier else cell))
    for name in ("attainment", "goodput_per_s", token_rate(b.config)):
        if change := comparison.metrics.get(name):
            format_ = UNIT_FORMATS[METRICS[name].unit]
            tiles.append((capitalize(METRICS[name].label), Cell(format_(change.b), detail=f"was {format_(change.a)}")))
    if a.gpu_hours and b.gpu_hours:
        tiles.append(("GPU-hours", Cell(number(b.gpu_hours), detail=f"was {number(a.gpu_hours)}")))
    return tiles


def _regression_table(study: CompareResult) -> Table:
    rows: list[Row] = [
        [side_name(comparison.b, study), Cell(regression.message, "bad")]
        for comparison in study.comparisons
        for regression in comparison.regression_details
    ]
    note = f"Significant, and larger than {percent(study.min_effect)}; the largest first."
    return Table("Regressions", ["side", "regression"], rows, note, numeric=False)


def _run_table(study: CompareResult) -> Table:
    rows: dict[str, Row] = {}
    for comparison in study.comparisons:
        for index, name in enumerate((comparison.a, comparison.b)):
            link = Cell(name, link=study.reports.get(name, ""))
            side = comparison.sides[index] if comparison.sides else None
            facts = [describe_target(side.config.target), verdict_cell(side.met)] if side else [UNKNOWN, UNKNOWN]
            rows[name] = [link, str(comparison.repeats[index]), *facts]
    return Table("Runs", ["folder", "runs", "target", "SLO"], list(rows.values()), numeric=False)


def _method(comparison: Comparison, study: CompareResult) -> str:
    responses = comparison.responses
    return sentences(
        "Paired request by request." if comparison.paired else "Not paired, since the schedules differ.",
        f"Intervals are at {percent(study.confidence)} confidence.",
        f"{responses.identical:,} of {responses.compared:,} responses are identical." if responses else None,
    )


def _verdict_text(change: MetricChange, min_effect: float) -> str:
    if change.verdict != "unclear":
        return change.verdict
    if change.evidence == "no_change" and abs(change.change or 0) > min_effect:
        return "no regression"
    return "no verdict" if change.reason else _UNCLEAR[change.evidence]


def _low(change: MetricChange) -> float | None:
    """No metric can fall below zero."""
    return None if change.low is None else max(change.low, -change.a)


def _metric_table(title: str, metrics: dict[str, MetricChange], min_effect: float, note: str = "") -> Table:
    rows: list[Row] = []
    for name, change in metrics.items():
        format_ = UNIT_FORMATS[METRICS[name].unit] if name in METRICS else number
        relative = UNKNOWN if change.change is None else signed_percent(change.change)
        verdict = Cell(_verdict_text(change, min_effect), _TONES.get(change.verdict, "plain"), change.reason or "")
        interval = bounded_range(_low(change), change.high, format_)
        rows.append([metric_label(name), format_(change.a), format_(change.b), relative, verdict, interval])
    return Table(title, ["", "before", "after", "change", "", "interval of the change"], rows, note)


def _difference_table(comparison: Comparison, study: CompareResult) -> Table:
    differences = comparison.contract_differences
    rows: list[Row] = [
        [label(tuple(key.split("."))), format_value(differences[key].a), format_value(differences[key].b)]
        for key in without_restatements(differences)
    ]
    title = f"What differs in {side_name(comparison.b, study)}"
    return Table(title, ["setting", "before", "after"], rows or [["nothing", "", ""]], numeric=False)


def _change_chart(comparison: Comparison, study: CompareResult) -> Chart:
    """In percent, unless a change is so large that only a logarithmic axis shows the others beside it."""
    known = {name: change for name, change in comparison.metrics.items() if change.change is not None}
    is_ratio = any(change.b > _MAX_LINEAR_RATIO * change.a for change in known.values())

    def place(difference: float | None, change: MetricChange) -> float | None:
        if difference is None:
            return None
        return max(1 + difference / change.a, _MIN_RATIO) if is_ratio else 100 * difference / change.a

    series = []
    for style, verdict in ((GREEN, "better"), (RED, "worse"), (GREY, "unclear")):
        if shown := {name: change for name, change in known.items() if change.verdict == verdict}:
            changes = shown.values()
            series.append(
                Series(
                    "not significant" if verdict == "unclear" else verdict,
                    rounded(place(change.difference, change) for change in changes),
                    [metric_label(name) for name in shown],
                    style,
                    "markers",
                    x_low=rounded(place(_low(change), change) for change in changes),
                    x_high=rounded(place(change.high, change) for change in changes),
                )
            )
    first = side_name(comparison.a, study)
    x = Axis(f"times that of {first}", scale="log") if is_ratio else Axis(f"change from {first}", "percent")
    y = Axis("", "category", categories=[metric_label(name) for name in reversed(known)])
    title, unchanged = f"Changes in {side_name(comparison.b, study)}", Line("x", float(is_ratio), "")
    return Chart(title, x, y, series, [unchanged], wide=True, height=80 + 18 * len(known))
