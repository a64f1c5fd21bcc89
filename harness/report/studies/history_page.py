"""The report of `cbench history`."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from cbench.harness.analysis.history_findings import Finding, current_groups, findings, leading_finding, lineage
from cbench.harness.formatting import UNIT_FORMATS, capitalize, percent, pluralize
from cbench.harness.metrics import METRICS
from cbench.harness.report.caveats import caveats_of
from cbench.harness.report.charts import GREEN, RED, Axis, Chart, Line, Series, limit_lines, rounded
from cbench.harness.report.configuration import describe_target
from cbench.harness.report.content import Cell, Overview, Row, Table, Tone, sentences, verdict_cell
from cbench.harness.report.figures import limit_tiles
from cbench.harness.report.headlines.history import (
    describe_finding,
    describe_switch,
    group_title,
    history_headline,
    is_limited,
    limit_name,
    limit_value,
    run_name,
)
from cbench.harness.report.labels import format_date, format_tags
from cbench.harness.report.page import Page, Section
from cbench.harness.results.studies import HistoryGroup, HistoryResult, HistoryRun
from cbench.harness.results.summary import LimitValue

_COLUMNS = ("goodput_per_s", "attainment", "output_tokens_per_s", "ttft_p95_ms", "tpot_p95_ms")
_EMBEDDINGS_COLUMNS = ("goodput_per_s", "attainment", "prompt_tokens_per_s", "e2e_p95_ms")
_MAX_CHANGES, _MAX_ROWS, _MAX_CHARTED_GROUPS, _MAX_TILES = 5, 8, 6, 6  # they keep a page to about three screens
_DATE_FORMATS = ("%b %d", "%b %d %H:%M", "%Y-%m-%d", "%Y-%m-%d %H:%M", "%b %d %H:%M:%S")  # the shortest first
_MAX_TAG_CHARS = 12
_KINDS = {"lost": "SLO missed", "regained": "SLO met", "switch": "new settings"}


def history_page(history: HistoryResult, folder: Path) -> Page:
    groups, lead = history.groups, leading_finding(history)
    missing = [group for group in current_groups(history) if group.runs[-1].met is False]
    group = lead.group if lead else (missing or groups)[0]
    found = sorted(findings(history), key=lambda finding: _started(finding.after), reverse=True)
    found.sort(key=lambda finding: lead is None or finding.after is not lead.after)
    groups = sorted(groups, key=lambda other: (other is not group, all(other is not missed for missed in missing)))
    is_outlier = lead and lead.kind == "change" and lead.after is group.runs[-1]
    overview = Overview(
        title=f"History of {history.source}",
        subtitle=f"{pluralize(sum(len(g.runs) for g in groups), 'run')} in {pluralize(len(groups), 'configuration')}",
        simulated=history.simulated,
        headline=history_headline(history, folder),
        tiles=_tiles(group),
        facts=sentences(
            f"These figures are of run {run_name(group.runs[-1])}, the newest of {group_title(group)}.",
            "Only that run shows the change, so it may be an outlier." if is_outlier else None,
        ),
        caveats=caveats_of(history.warnings),
        tables=[
            *[_change_table(found, "Changes", _MAX_CHANGES)] * bool(found),
            _group_table(groups, "Configurations", _MAX_ROWS) if len(groups) > 1 else _run_table(group, _MAX_ROWS),
        ],
    )
    sections = [
        Section(group_title(g), list(_charts(g)), [_run_table(g, len(g.runs))], folded=True)
        for g in groups[:_MAX_CHARTED_GROUPS]
    ]
    others = {f"runs-{place}": _run_table(g, len(g.runs)) for place, g in enumerate(groups[_MAX_CHARTED_GROUPS:])}
    sections.append(Section("The other configurations", folded_tables=others, folded=True))
    if len(groups) > _MAX_ROWS:
        sections.append(Section("All configurations", tables=[_group_table(groups, "", len(groups))], folded=True))
    if len(found) > _MAX_CHANGES:
        sections.append(Section("All changes", tables=[_change_table(found, "", len(found))], folded=True))
    return Page(overview, sections, list(_lead_chart(lineage(history, group)[-2:], lead)))


def _started(run: HistoryRun) -> datetime:
    return datetime.fromisoformat(run.started).astimezone()


def _tiles(group: HistoryGroup) -> list[tuple[str, Cell]]:
    run = group.runs[-1]
    tiles = limit_tiles(run.limits)
    if group.target and (attainment := run.metrics.get("attainment")) is not None:
        tone: Tone = "good" if run.met or attainment >= group.target else "bad"
        tiles.insert(0, ("Attainment", Cell(percent(attainment), tone, f"target {percent(group.target)}")))
    for name in _columns([group]):
        if name != "attainment" and METRICS[name].label not in dict(tiles):
            tiles.append((capitalize(METRICS[name].label), Cell(_text(run, name) + "/s" * (name == "goodput_per_s"))))
    return sorted(tiles, key=lambda tile: tile[1].tone != "bad")[:_MAX_TILES]


def _text(run: HistoryRun, metric: str) -> str:
    return UNIT_FORMATS[METRICS[metric].unit](run.metrics.get(metric))


def _run_link(run: HistoryRun, text: str) -> Cell:
    return Cell(text, link=f"{run.folder}/report.html")


def _change_table(found: list[Finding], title: str, most: int) -> Table:
    rows: list[Row] = []
    for finding in found[:most]:
        tone: Tone = "plain" if finding.kind == "switch" else "bad" if finding.is_worse else "good"
        switch = f"{capitalize(describe_switch(finding.settings))}." if finding.settings else None
        what = sentences(switch, describe_finding(finding))
        rows.append(
            [
                _run_link(finding.after, run_name(finding.after)),
                Cell(_KINDS.get(finding.kind) or finding.changes[0].verdict, tone),
                group_title(finding.group),
                what,
            ]
        )
    note = f"These are {most} of {len(found):,} changes." if len(found) > most else ""
    return Table(title, ["began at", "", "configuration", "what changed"], rows, note, numeric=False)


def _columns(groups: Sequence[HistoryGroup]) -> list[str]:
    known = {name for group in groups for run in group.runs for name in run.metrics}
    return [name for name in (_COLUMNS if "output_tokens_per_s" in known else _EMBEDDINGS_COLUMNS) if name in known]


def _group_table(groups: list[HistoryGroup], title: str, most: int) -> Table:
    columns = _columns(groups)
    rows: list[Row] = [
        [
            _run_link(run, group_title(group)),
            f"{len(group.runs):,}",
            verdict_cell(run.met),
            *(_text(run, name) for name in columns),
        ]
        for group in groups[:most]
        for run in group.runs[-1:]
    ]
    note = sentences(
        "Each row shows the newest run.",
        f"These are {most} of {len(groups):,} configurations." if len(groups) > most else None,
    )
    return Table(title, ["configuration", "runs", "SLO", *(METRICS[name].label for name in columns)], rows, note)


def _run_table(group: HistoryGroup, most: int) -> Table:
    columns, first = _columns([group]), max(len(group.runs) - most, 0)
    has_tags, has_slo = any(run.tags for run in group.runs), any(run.met is not None for run in group.runs)
    rows: list[Row] = []
    for index, run in enumerate(group.runs[first:], first):
        changes = {change.metric: change for change in group.changes if change.run == index}
        row: Row = [_run_link(run, run.name), format_date(run.started)]
        row += [*([format_tags(run.tags)] if has_tags else []), *([verdict_cell(run.met)] if has_slo else [])]
        for name in columns:
            text, change = _text(run, name), changes.get(name)
            row.append(Cell(f"► {text}", "good" if change.verdict == "better" else "bad") if change else text)
        rows.append(row)
    header = ["run", "started", *(["tags"] if has_tags else []), *(["SLO"] if has_slo else [])]
    note = sentences(
        f"{capitalize(describe_target(group.config.target))}.",
        "► is where a change began." if any(c.run >= first and c.metric in columns for c in group.changes) else None,
        f"These are the newest {len(rows)} of {len(group.runs):,} runs." if first else None,
    )
    return Table(f"Runs of {group_title(group)}", [*header, *(METRICS[name].label for name in columns)], rows, note)


def _lead_chart(line: list[HistoryGroup], lead: Finding | None) -> Iterator[Chart]:
    """Of the figure that the headline's reason gives. It begins at the earlier configuration if that is the news."""
    groups, group = line if lead and lead.settings else line[-1:], line[-1]
    worst = max(group.runs[-1].limits, key=lambda limit: limit.ratio, default=None)
    if sum(len(g.runs) for g in groups) < 2:
        return
    if lead and not lead.is_of_slo:
        chart = _metric_chart(groups, lead.changes[0].metric)
    elif limit := lead.limit if lead else worst:
        chart = _limit_chart(groups, limit)
    else:
        columns = _columns(groups)
        chart = _metric_chart(groups, "attainment" if "attainment" in columns else columns[0])
    chart.wide = True
    yield chart


def _charts(group: HistoryGroup) -> Iterator[Chart]:
    shown = {*_columns([group]), *(change.metric for change in group.changes)}
    if len(group.runs) > 1:
        limits = [_limit_chart([group], limit) for limit in group.runs[-1].limits]
        metrics = [
            _metric_chart([group], name)
            for name in sorted(METRICS, key=lambda n: not is_limited(n, group))
            if name in shown
        ]
        yield from limits + [chart for chart in metrics if chart.title not in {other.title for other in limits}]


def _limit_chart(groups: list[HistoryGroup], limit: LimitValue) -> Chart:
    name = limit_name(limit, groups[-1])
    return _chart(groups, Axis(name, "ms"), lambda run: limit_value(run, limit), limit_lines("y", [limit.limit_ms]))


def _metric_chart(groups: list[HistoryGroup], name: str) -> Chart:
    metric, group = METRICS[name], groups[-1]
    if metric.unit == "fraction":
        lines = [Line("y", 100 * group.target, f"target {percent(group.target)}")] if group.target else []
        y, factor = Axis(metric.label, "percent"), 100
    else:
        latency, percentile, _ = name.rsplit("_", 2)
        limits = (limits.get(f"{percentile}_{latency}", limits.get(latency)) for limits in group.limits_ms.values())
        y, factor, lines = Axis(metric.label, "ms" if metric.unit == "ms" else "number"), 1, limit_lines("y", limits)
    chart = _chart(groups, y, lambda run: run.metrics.get(name) and factor * run.metrics[name], lines)
    own = chart.series[-1]
    for verdict, style in (("worse", RED), ("better", GREEN)):
        if places := [c.run for c in group.changes if (c.metric, c.verdict) == (name, verdict)]:
            x, values = [own.x[place] for place in places], [own.y[place] for place in places]
            chart.series.append(Series(f"got {verdict}", x, values, style, "markers", "circle-open", 17))
    return chart


def _chart(
    groups: list[HistoryGroup], y: Axis, value: Callable[[HistoryRun], float | None], lines: list[Line]
) -> Chart:
    x = _run_axis([run for group in groups for run in group.runs])
    places = iter(x.categories)
    series = [
        Series(
            group_title(group) if len(groups) > 1 else "runs",
            [next(places) for _ in group.runs],
            rounded(map(value, group.runs)),
            style,
            "lines+markers",
            notes=[f"{run_name(run)}, {format_date(run.started)}" for run in group.runs],
        )
        for style, group in enumerate(groups)
    ]
    return Chart(capitalize(y.title), x, y, series, lines)


def _run_axis(runs: list[HistoryRun]) -> Axis:
    """A tag if one tells every run apart, and otherwise the date. Runs of the same second have their names too."""
    options = [(key, [run.tags.get(key, "")[:_MAX_TAG_CHARS] for run in runs]) for key in runs[-1].tags]
    times = [datetime.fromisoformat(run.started) for run in runs]
    options += [("started", [f"{time:{pattern}}" for time in times]) for pattern in _DATE_FORMATS]
    named = "started", [f"{time:%b %d %H:%M} ({run.name})" for time, run in zip(times, runs, strict=True)]
    title, labels = next((option for option in options if len(set(option[1]) - {""}) == len(runs)), named)
    return Axis(title, "category", categories=labels)
