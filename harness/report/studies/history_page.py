"""The report of `cbench history`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from cbench.harness.formatting import UNIT_FORMATS, capitalize, pluralize
from cbench.harness.metrics import METRICS
from cbench.harness.report.caveats import caveats_of
from cbench.harness.report.charts import Axis, Chart, Line, Series, rounded
from cbench.harness.report.configuration import describe_target, format_value, label
from cbench.harness.report.content import Action, Cell, Headline, Overview, Row, Table, sentences, verdict_cell
from cbench.harness.report.labels import format_date, format_tags
from cbench.harness.report.page import Page, Section
from cbench.harness.results.studies import HistoryChange, HistoryGroup, HistoryResult, HistoryRun

_COLUMNS = ("goodput_per_s", "attainment", "output_tokens_per_s", "ttft_p95_ms", "tpot_p95_ms")
_EMBEDDINGS_COLUMNS = ("goodput_per_s", "attainment", "prompt_tokens_per_s", "e2e_p95_ms")
_NEWEST_RUNS, _MAX_CHARTED_GROUPS, _MIN_RUNS = 30, 6, 3


def history_page(history: HistoryResult, folder: Path) -> Page:
    groups = history.groups
    sections = [
        Section(
            _title(group),
            list(_charts(group)) if len(group.runs) > 1 and place < _MAX_CHARTED_GROUPS else [],
            folded_tables={f"all-runs-{place}": _run_table(group, 0, "All runs")}
            if len(group.runs) > _NEWEST_RUNS
            else {},
        )
        for place, group in enumerate(groups)
    ]
    changed = [
        (group, run, list(changes)) for group in groups for run, changes in groupby(group.changes, lambda c: c.run)
    ]
    changed.sort(key=lambda entry: (entry[0].runs[entry[1]].started, entry[1]), reverse=True)
    verdict, explanation, is_worse = "No significant change.", "", False
    if changed:
        group, run, changes = changed[0]
        lead = min(changes, key=lambda change: (change.verdict != "worse", change.metric.startswith("queue")))
        verdict, is_worse = (
            f"{group.name} changed at {_run_name(group.runs[run])}: {_describe(lead)}.",
            lead.verdict == "worse",
        )
        explanation = "Only the newest run shows it, so it may be an outlier." if run == len(group.runs) - 1 else ""
    elif all(len(group.runs) < _MIN_RUNS for group in groups):
        verdict = f"Too few runs to look for a change: it takes {_MIN_RUNS} of one configuration."
    rows: list[Row] = [
        [_run_name(group.runs[run]), _title(group), "; ".join(map(_describe, changes))]
        for group, run, changes in changed
    ]
    tables = (
        [Table("Changes", ["began at", "configuration", "medians before and after"], rows, numeric=False)]
        if rows
        else []
    )
    total = sum(len(group.runs) for group in groups)
    overview = Overview(
        title=(f"History of {history.source}"),
        subtitle=(f"{pluralize(total, 'run')} in {pluralize(len(groups), 'configuration')}"),
        simulated=(history.simulated),
        tables=(
            tables + [_run_table(group, max(len(group.runs) - _NEWEST_RUNS, 0), _title(group)) for group in groups]
        ),
        headline=Headline((verdict), ("bad" if is_worse else "plain"), (explanation), Action("")),
        caveats=caveats_of(history.warnings),
    )
    return Page(overview, sections)


def _title(group: HistoryGroup) -> str:
    settings = [f"{label(tuple(key.split('.')))} {format_value(value)}" for key, value in group.settings.items()]
    return " · ".join([group.name, *settings])


def _run_name(run: HistoryRun) -> str:
    return f"{run.name} ({format_tags(run.tags)})" if run.tags else run.name


def _describe(change: HistoryChange) -> str:
    metric = METRICS[change.metric]
    format_ = UNIT_FORMATS[metric.unit]
    return f"{metric.label} went from {format_(change.before)} to {format_(change.after)}"


def _columns(group: HistoryGroup) -> tuple[str, ...]:
    return _COLUMNS if any("output_tokens_per_s" in run.metrics for run in group.runs) else _EMBEDDINGS_COLUMNS


def _run_table(group: HistoryGroup, first: int, title: str) -> Table:
    columns = [name for name in _columns(group) if any(name in run.metrics for run in group.runs)]
    has_tags, has_slo = any(run.tags for run in group.runs), any(run.met is not None for run in group.runs)
    rows: list[Row] = []
    for index, run in enumerate(group.runs[first:], first):
        changes = {change.metric: change for change in group.changes if change.run == index}
        row: Row = [Cell(run.name, link=f"{run.folder}/report.html"), format_date(run.started)]
        row += [*([format_tags(run.tags)] if has_tags else []), *([verdict_cell(run.met)] if has_slo else [])]
        for name in columns:
            text, change = UNIT_FORMATS[METRICS[name].unit](run.metrics.get(name)), changes.get(name)
            row.append(Cell(f"► {text}", "good" if change.verdict == "better" else "bad") if change else text)
        rows.append(row)
    header = ["run", "started", *(["tags"] if has_tags else []), *(["SLO"] if has_slo else [])]
    note = sentences(
        f"{_title(group)}: {describe_target(group.config.target)}.",
        "► is where a change began." if group.changes else None,
        f"The newest {len(rows)} of {len(group.runs):,} runs." if first else None,
    )
    return Table(title, [*header, *(METRICS[name].label for name in columns)], rows, note)


def _charts(group: HistoryGroup) -> Iterator[Chart]:
    changed = {change.metric for change in group.changes}
    for name, metric in METRICS.items():
        values = [run.metrics.get(name) for run in group.runs]
        if (name in _columns(group) or name in changed) and any(value is not None for value in values):
            factor = 100 if metric.unit == "fraction" else 1
            series = Series(
                "",
                list(range(1, len(values) + 1)),
                rounded(value and factor * value for value in values),
                mode="lines+markers",
                notes=[f"{_run_name(run)}, {format_date(run.started)}" for run in group.runs],
            )
            y = Axis(metric.label, "ms" if metric.unit == "ms" else "percent" if factor == 100 else "number")
            lines = [Line("x", c.run + 0.5, c.verdict) for c in group.changes if c.metric == name]
            yield Chart(capitalize(metric.label), Axis("run, oldest first", scale="fit"), y, [series], lines)
