"""A run's first screen: its headline and tiles, and the tables of latencies and classes."""

from pathlib import Path

from cbench.harness.formatting import (
    UNKNOWN,
    bounded_range,
    capitalize,
    milliseconds,
    number,
    percent,
    pluralize,
)
from cbench.harness.metrics import (
    LATENCIES,
    PERCENTILES,
    percentile_name,
)
from cbench.harness.report.caveats import band_caveats, caveats_of
from cbench.harness.report.configuration import describe_target
from cbench.harness.report.content import Cell, Overview, Row, Table, sentences, verdict_cell
from cbench.harness.report.figures import MAX_LIMIT_TILES, limit_name, limit_value, nearest
from cbench.harness.report.headlines.run import run_headline
from cbench.harness.report.labels import (
    column_latencies,
    format_date,
    format_tags,
    tail_label,
    tail_percentile,
    workload_title,
)
from cbench.harness.report.run.pools import pool_tables
from cbench.harness.report.run.prediction import prediction_tables
from cbench.harness.report.run.tiles import shows_first_answer, tiles
from cbench.harness.results.summary import (
    ClassSlo,
    GroupSummary,
    SloResult,
    Summary,
)


def overview(summary: Summary, folder: Path, part: str = "") -> Overview:
    """`part` names a run within its study."""
    facts = [describe_target(summary.config.target), format_date(summary.started), format_tags(summary.tags)]
    tables = [
        *prediction_tables(summary),
        _latency_table(summary),
        _class_table(summary),
        _limit_table(summary),
        _model_table(summary),
        _session_table(summary),
        *pool_tables(summary),
    ]
    headline = run_headline(summary, folder)
    is_told = {
        "queue_growing": "the queue kept growing" in headline.result,
        "too_close_to_call": "a real server could" in headline.result,
        "failures": not summary.requests.ok,
    }
    warnings = [warning for warning in summary.warnings if not is_told.get(warning.code)]
    return Overview(
        title=": ".join(filter(None, [workload_title(summary.name, summary.config), part])),
        subtitle=" · ".join(filter(None, facts)),
        simulated=summary.config.target.simulated,
        headline=headline,
        tiles=tiles(summary),
        facts=_about_the_advice(summary),
        caveats=caveats_of(warnings, summary.slo.met) + band_caveats(summary.prediction_error, summary.config.target),
        tables=[table for table in tables if table.rows],
    )


def _about_the_advice(summary: Summary) -> str:
    if summary.slo.met is not False:
        return ""
    return summary.advice_note or ("" if summary.advice or not summary.causes else summary.causes[0].advice)


def _limit_at(slo: ClassSlo, latency: str, statistic: str) -> float | None:
    """The limit on this percentile, or else the limit on each request."""
    on_percentile = slo.percentiles.get(f"{statistic}_{latency}")
    return on_percentile.limit_ms if on_percentile else slo.limits_ms.get(latency)


def _describe_limits(slo: ClassSlo, latency: str) -> str:
    texts = [milliseconds(slo.limits_ms[latency])] if latency in slo.limits_ms else []
    on_percentiles = (limit for limit in slo.percentiles.values() if limit.latency == latency)
    return ", ".join([*texts, *(f"p{limit.percentile:g} {milliseconds(limit.limit_ms)}" for limit in on_percentiles)])


def _latency_cell(value: float | None, limit: float | None, detail: str = "") -> Cell:
    if value is not None and limit is not None and value > limit:
        return Cell(f"▲ {milliseconds(value)}", "bad", detail)
    return Cell(milliseconds(value), detail=detail)


def _latency_table(summary: Summary) -> Table:
    slos = [group.slo for group in summary.classes.values()]
    rows: list[Row] = []
    for name, latency in LATENCIES.items():
        limits = {_describe_limits(slo, name) for slo in slos}
        is_shown = latency.headline or any(limits) or (name == "first_answer" and shows_first_answer(summary))
        if not is_shown or not (summary.config.target.generates or summary.latency_ms[name].count or name == "e2e"):
            continue
        row: Row = [latency.label]
        for statistic in (*PERCENTILES, "max"):
            shared = {_limit_at(slo, name, statistic) for slo in slos}
            low, high = summary.intervals.get(percentile_name(name, statistic), (None, None))
            interval = bounded_range(low, high, milliseconds)
            value = summary.latency_ms[name].at(statistic)
            row.append(_latency_cell(value, shared.pop() if len(shared) == 1 else None, interval))
        if any(slo.limits_ms or slo.percentiles for slo in slos):
            row.append("by class" if len(limits) > 1 else ", ".join(limits))
        rows.append(row)
    requests, queue = summary.requests, summary.latency_ms["queue"]
    texts = [cell.text for row in rows for cell in row if isinstance(cell, Cell)]
    has_ranges = any(cell.detail for row in rows for cell in row if isinstance(cell, Cell))
    note = sentences(
        f"Over the {requests.ok:,} of {pluralize(requests.scheduled, 'request')} that succeeded.",
        "All classes are pooled." if len(summary.classes) > 1 else None,
        "▲ is over its limit." if any("▲" in text for text in texts) else None,
        f"{UNKNOWN} is unknown." if UNKNOWN in texts else None,
        f"The server's metrics give a mean queue time of {milliseconds(queue.mean)}."
        if queue.p50 is None and queue.mean is not None
        else None,
    )
    ranges = "Ranges are 95% confidence intervals." if has_ranges else ""
    return Table("Latency", ["", *PERCENTILES, "max", "limit"][: len(rows[0])], rows, note, detail_note=ranges)


def group_table(
    summary: Summary, title: str, groups: list[tuple[str, GroupSummary, SloResult]], note: str = ""
) -> Table:
    """A row for each class, model or replica."""
    limits = [limit for group in summary.classes.values() for limit in (*group.slo.limits_ms, *group.slo.percentiles)]
    latencies = column_latencies(limits, generates=summary.config.target.generates)
    has_verdicts = any(slo.met is not None for _, _, slo in groups)
    has_slo = any(slo.attainment is not None for _, _, slo in groups)
    rows: list[Row] = []
    for name, group, slo in groups:
        row: Row = [name, f"{group.requests.ok:,} of {group.requests.scheduled:,}"]
        if has_slo:
            target = f"target {percent(slo.target)}" if isinstance(slo, ClassSlo) and slo.target else ""
            row += ["none" if slo.attainment is None else verdict_cell(slo.met)] * has_verdicts
            row += [Cell(percent(slo.attainment), detail=target), number(slo.goodput_per_s)]
        for latency in latencies:
            statistic = tail_percentile(latency)
            limit = _limit_at(slo, latency, statistic) if isinstance(slo, ClassSlo) else None
            detail = f"limit {milliseconds(limit)}" if limit else ""
            row.append(_latency_cell(group.latency_ms[latency].at(statistic), limit, detail))
        rows.append(row)
    slo_header = [*["SLO"] * has_verdicts, "attainment", "goodput/s"] if has_slo else []
    return Table(title, ["", "succeeded", *slo_header, *map(tail_label, latencies)], rows, note)


def _class_table(summary: Summary) -> Table:
    groups = [(name, group, group.slo) for name, group in summary.classes.items()]
    groups.sort(key=lambda entry: entry[2].met is not False)
    fairness = summary.fairness
    note = f"Jain's fairness index over tenants' output tokens: {fairness.index:.2f}; 1 is fair." if fairness else ""
    return group_table(summary, "Classes", [*groups] if len(groups) > 1 else [], note)


def _model_table(summary: Summary) -> Table:
    models = summary.models
    is_whole = sum(group.requests.scheduled for group in models.values()) == summary.requests.scheduled
    note = "" if is_whole else f"These are the {len(models)} busiest; requests.parquet has each request's model."
    groups = [(name, group, group.slo) for name, group in models.items()]
    return group_table(summary, "Models", [*groups] if len(groups) > 1 else [], note)


def _session_table(summary: Summary) -> Table:
    rows, is_estimated = list[Row](), False
    for name, group in summary.classes.items():
        if sessions := group.sessions:
            whose, count = (
                f"{name}: " if len(summary.classes) > 1 else "",
                f"{sessions.whole:,} of {sessions.started:,}",
            )
            times = {"session time": sessions.time_ms, "without pauses": sessions.waiting_ms}
            if sessions.estimated_time_ms:  # the sessions that fit into the run are the short ones
                times, count, is_estimated = {"session time": sessions.estimated_time_ms}, "estimated", True
            for label, stats in times.items():
                cells = (milliseconds(stats.at(statistic)) for statistic in (*PERCENTILES, "max"))
                rows.append([whose + label if whose else capitalize(label), count, *cells])
    note = (
        "From a session's first arrival to its last token, over the sessions whose every turn was sent and succeeded. "
        "A run that is not much longer than a session cuts off the long ones."
    )
    if is_estimated:
        note = "A whole task with its pauses and sub-agents, if its requests get this run's mean TTFT and TPOT."
    return Table("Whole sessions", ["", "sessions", *PERCENTILES, "max"], rows, note)


def _limit_table(summary: Summary) -> Table:
    """For an SLO that has more limits than there are tiles."""
    limits = summary.limits if len(summary.limits) > MAX_LIMIT_TILES else []
    rows: list[Row] = [
        [limit_name(limit, limits), limit_value(limit), milliseconds(limit.limit_ms), verdict_cell(not limit.is_over)]
        for limit in nearest(limits)
    ]
    note = "A failed request counts as infinitely slow. A limit on each request is read at the attainment target."
    return Table("Every limit", ["", "measured", "limit", "SLO"], rows, note, folded=True)
