"""The report of `cbench compare`, of runs or of sweeps."""

import math
from pathlib import Path, PurePath

from cbench.harness.formatting import UNIT_FORMATS, UNKNOWN, as_flags, number, percent, pluralize, value_range
from cbench.harness.metrics import METRICS
from cbench.harness.report.caveats import caveats_of
from cbench.harness.report.charts import GREEN, GREY, RED, Axis, Chart, Line, Series, rounded
from cbench.harness.report.configuration import describe_target, format_value, label, without_restatements
from cbench.harness.report.content import Action, Cell, Headline, Overview, Row, Table, Tone, sentences, verdict_cell
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.report.studies.sweep_page import point_table
from cbench.harness.report.studies.throughput_chart import NamedSweep, per_gpu, per_user, throughput_charts, total
from cbench.harness.results.studies import ComparedSide, CompareResult, Comparison, MetricChange

_TONES: dict[str, Tone] = {"better": "good", "worse": "bad"}
_UNCLEAR = {"no_change": "no change", "too_little_data": "too little data", None: "not significant"}
_MAX_NAMED, _MAX_PATH_PARTS = 4, 8


def compare_page(study: CompareResult, folder: Path) -> Page:
    if study.sweeps:
        return _sweeps_page(study)
    sections = [Section("Changes", [chart for c in study.comparisons if (chart := _change_chart(c, study)).series])]
    by_class = [
        _metric_table(f"{_short(comparison.b, study)}: the class {name}", metrics, study.min_effect or 0)
        for comparison in study.comparisons
        for name, metrics in comparison.classes.items()
    ]
    return Page(_overview(study), [*sections, Section("By class", tables=by_class)])


def _short(name: str, study: CompareResult) -> str:
    """The last parts of its paths: as many as tell the sides apart, as in main/run and pr/run."""

    def tail(paths: str, count: int) -> str:
        return ",".join(str(PurePath(*PurePath(path).parts[-count:])) for path in paths.split(","))

    names = {side.name for side in study.sweeps} | {side for c in study.comparisons for side in (c.a, c.b)}
    counts = (count for count in range(1, _MAX_PATH_PARTS) if len({tail(side, count) for side in names}) == len(names))
    return tail(name, next(counts, _MAX_PATH_PARTS))


def _label(name: str) -> str:
    """For a metric, which may follow its class and a dot."""
    traffic_class, _, metric = name.rpartition(".")
    text = METRICS[metric].label if metric in METRICS else metric.replace("slo", "the SLO").replace("_", " ")
    return f"{text} of {traffic_class}" if traffic_class else text


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def _significant_changes(comparison: Comparison) -> dict[str, list[str]]:
    """By verdict, each with the largest first. The verdict of the very largest comes first too."""
    changes = dict(comparison.metrics)
    for name, metrics in comparison.classes.items():
        changes |= {f"{name}.{metric}": change for metric, change in metrics.items()}

    def size(name: str) -> tuple[bool, float]:
        low, high = sorted((changes[name].a, changes[name].b))
        is_part_of_ttft = name.rpartition(".")[2].startswith("queue")
        return not is_part_of_ttft, high / low if low > 0 else math.inf

    by_verdict: dict[str, list[str]] = {}
    for name in sorted(changes, key=size, reverse=True):
        change = changes[name]
        if change.verdict != "unclear":
            text = _label(name) + ("" if change.change is None else f" ({_signed(change.change)})")
            by_verdict.setdefault(change.verdict, []).append(text)
    return by_verdict


def _signed(change: float) -> str:
    return f"{change:+,.0%}" if abs(change) >= 0.0995 else f"{change:+.1%}"


def _headline(comparison: Comparison, study: CompareResult) -> tuple[str, str]:
    changes, name = _significant_changes(comparison), _short(comparison.b, study)
    rest = " ".join(
        f"{word.capitalize()}: {_listed(changes[word])}." for word in ("worse", "better") if word in changes
    )
    if comparison.gained_slo and not comparison.regressions:
        cost = f"What it costs: {_listed(changes['worse'])}." if "worse" in changes else "Nothing is worse."
        gains = f"Better: {_listed(changes['better'])}." if "better" in changes else None
        return f"{name} meets the SLO, which {_short(comparison.a, study)} missed.", sentences(cost, gains)
    if comparison.regressions:
        details = comparison.regression_details
        largest = details[0].message.rstrip(".") if details else _listed(list(map(_label, comparison.regressions)))
        others = f", and {pluralize(len(details) - 1, 'more regression')}" if len(details) > 1 else ""
        return f"{name} regressed: {largest}{others}.", rest
    if [side.met for side in comparison.sides] == [True, False]:
        why = "Their loads or limits differ, so that does not count as a regression."
        return f"{name} misses its SLO, which {_short(comparison.a, study)} met.", sentences(why, rest)
    if changes:
        kinds = [f"{verdict} on {names[0]}" for verdict, names in changes.items()]
        return f"{name} is {' and '.join(kinds)}.", rest
    if comparison.too_little_data:
        return f"Too little data to say whether {name} differs.", ""
    return f"{name} shows no significant change.", ""


def _sides(study: CompareResult) -> dict[str, ComparedSide]:
    return {name: side for c in study.comparisons for name, side in zip((c.a, c.b), c.sides, strict=False)}


def _warnings(study: CompareResult) -> list[str]:
    warnings = []
    for comparison in study.comparisons:
        name, responses = _short(comparison.b, study), comparison.responses
        if comparison.too_little_data:
            metrics = _listed(list(map(_label, comparison.too_little_data)))
            warnings.append(
                f"Too little data to rule out a regression of {percent(study.min_effect)} in {name}, on {metrics}. "
                "Use longer runs or --repeats."
            )
        if responses and responses.identical < responses.compared:
            warnings.append(
                f"{responses.compared - responses.identical:,} of {responses.compared:,} responses differ in {name}."
            )
        if reason := next((change.reason for change in comparison.metrics.values() if change.reason), None):
            warnings.append(f"Some metrics of {name} get no verdict: {reason}.")
    sides_by_message: dict[str, list[str]] = {}
    for name, side in _sides(study).items():
        for warning in side.warnings:
            sides_by_message.setdefault(warning.message, []).append(_short(name, study))
    warnings += [f"{' and '.join(sides)}: {message}" for message, sides in sides_by_message.items()]
    return [*warnings, *study.notes]


def _overview(study: CompareResult) -> Overview:
    comparisons = sorted(study.comparisons, key=lambda comparison: not comparison.regressions)
    headlines = [_headline(comparison, study) for comparison in comparisons]
    models = dict.fromkeys(filter(None, (side.config.target.model for side in _sides(study).values())))
    tables = [_regression_table(study), _run_table(study)]
    for comparison in study.comparisons:
        title = f"{_short(comparison.b, study)} against {_short(comparison.a, study)}"
        tables.append(_difference_table(comparison, study))
        tables.append(_metric_table(title, comparison.metrics, study.min_effect or 0, _method(comparison, study)))
    return Overview(
        title=("Comparison"),
        subtitle=(" · ".join([*models, f"against {comparisons[0].a}"])),
        simulated=(study.simulated),
        tables=([table for table in tables if table.rows]),
        headline=Headline(
            (" ".join(verdict for verdict, _ in headlines)),
            ("bad" if comparisons[0].regressions else "good" if all(c.gained_slo for c in comparisons) else "plain"),
            (headlines[0][1]),
            Action(""),
        ),
        caveats=caveats_of(study.warnings),
    )


def _regression_table(study: CompareResult) -> Table:
    rows: list[Row] = [
        [_short(comparison.b, study), Cell(regression.message, "bad")]
        for comparison in study.comparisons
        for regression in comparison.regression_details
    ]
    note = f"Significant, and larger than {percent(study.min_effect)}; the largest first."
    return Table("Regressions", [], rows, note, numeric=False)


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


def _metric_table(title: str, metrics: dict[str, MetricChange], min_effect: float, note: str = "") -> Table:
    rows: list[Row] = []
    for name, change in metrics.items():
        format_ = UNIT_FORMATS[METRICS[name].unit] if name in METRICS else number
        relative = UNKNOWN if change.change is None else _signed(change.change)
        verdict = Cell(_verdict_text(change, min_effect), _TONES.get(change.verdict, "plain"), change.reason or "")
        interval = value_range(change.low, change.high, format_)
        rows.append([_label(name), format_(change.a), format_(change.b), relative, verdict, interval])
    return Table(title, ["", "before", "after", "change", "", "interval of the change"], rows, note)


def _difference_table(comparison: Comparison, study: CompareResult) -> Table:
    differences = comparison.contract_differences
    rows: list[Row] = [
        [label(tuple(key.split("."))), format_value(differences[key].a), format_value(differences[key].b)]
        for key in without_restatements(differences)
    ]
    title = f"What differs in {_short(comparison.b, study)}"
    return Table(title, ["setting", "before", "after"], rows or [["nothing", "", ""]], numeric=False)


def _change_chart(comparison: Comparison, study: CompareResult) -> Chart:
    known = {name: change for name, change in comparison.metrics.items() if change.change is not None}
    series = []
    for style, verdict in ((GREEN, "better"), (RED, "worse"), (GREY, "unclear")):
        if shown := {name: change for name, change in known.items() if change.verdict == verdict}:
            changes = shown.values()
            series.append(
                Series(
                    "not significant" if verdict == "unclear" else verdict,
                    rounded(100 * change.difference / change.a for change in changes),
                    [_label(name) for name in shown],
                    style,
                    "markers",
                    x_low=rounded(None if c.low is None else 100 * c.low / c.a for c in changes),
                    x_high=rounded(None if c.high is None else 100 * c.high / c.a for c in changes),
                )
            )
    x = Axis(f"change from {_short(comparison.a, study)}", "percent")
    y = Axis("", "category", categories=[_label(name) for name in reversed(known)])
    return Chart(comparison.b, x, y, series, [Line("x", 0, "")], wide=True, height=120 + 22 * len(known))


def _sweeps_page(study: CompareResult) -> Page:
    sweeps = [NamedSweep(_short(side.name, study), side.result, side.price_per_gpu_hour) for side in study.sweeps]
    if len({named.name for named in sweeps}) < len(sweeps):
        sweeps = [named._replace(name=side.name) for named, side in zip(sweeps, study.sweeps, strict=True)]
    knows_gpus = all(any(map(per_gpu, named.sweep.points)) for named in sweeps)
    unit = "output tokens/s per GPU" if knows_gpus else "output tokens/s"
    rate = per_gpu if knows_gpus else total
    rows: list[Row] = []
    peaks = {}
    for (name, sweep, _), side in zip(sweeps, study.sweeps, strict=True):
        row: Row = [Cell(name, detail=shared.subtitle(sweep), link=study.reports.get(side.name, ""))]
        passing = [point for point in sweep.points if point.status == "complete" and point.met is not False]
        if best := max(passing, key=lambda point: rate(point) or 0, default=None):
            peaks[name] = rate(best) or 0
            rows.append([*row, as_flags(best.settings), number(rate(best)), number(per_user(best))])
        else:
            rows.append([*row, "no point meets the SLO", UNKNOWN, UNKNOWN])
    within = " within the SLO" if any(shared.has_slo(named.sweep) for named in sweeps) else ""
    ranking = ", ".join(f"{name} {number(peaks[name])}" for name in sorted(peaks, key=lambda name: -peaks[name]))
    overview = Overview(
        title=("Comparison of sweeps"),
        subtitle=(" · ".join(named.name for named in sweeps)),
        simulated=(study.simulated),
        tables=([Table(f"Best point of each sweep{within}", ["sweep", "settings", unit, "tokens/s per user"], rows)]),
        headline=Headline(
            (f"Peak {unit}{within}: {ranking}." if peaks else "No point of any sweep meets its SLO."),
            ("plain" if peaks else "bad"),
            ("These are the best points measured; the differences are not tested for significance."),
            Action(""),
        ),
        caveats=caveats_of(study.warnings),
    )
    tables = [point_table(sweep, sweep.points, name, link_prefix=None, price=price) for name, sweep, price in sweeps]
    return Page(overview, [Section("Points", tables=tables)], list(throughput_charts(sweeps)))
