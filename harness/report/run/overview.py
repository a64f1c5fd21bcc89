"""A run's first screen: the verdict, the headline metrics, and the tables of latencies and classes."""

from collections.abc import Callable
from pathlib import Path

from cbench.harness.formatting import (
    UNKNOWN,
    capitalize,
    elapsed,
    milliseconds,
    number,
    per_second,
    percent,
    pluralize,
    seconds,
    value_range,
)
from cbench.harness.metrics import (
    LATENCIES,
    METRICS,
    PERCENTILES,
    percentile_name,
)
from cbench.harness.report.caveats import caveats_of
from cbench.harness.report.configuration import describe_target
from cbench.harness.report.content import Action, Cell, Headline, Overview, Row, Table, Tone, sentences, verdict_cell
from cbench.harness.report.labels import (
    column_latencies,
    format_date,
    format_tags,
    limit_label,
    tail_label,
    tail_percentile,
    workload_title,
)
from cbench.harness.report.run.cache import hit_rate_tile
from cbench.harness.report.run.fleet import fleet_tile
from cbench.harness.report.run.pools import pool_tables
from cbench.harness.report.run.prediction import describe_prediction, prediction_tables
from cbench.harness.results.summary import (
    ClassSlo,
    GroupSummary,
    Interval,
    PercentileResult,
    SloResult,
    Summary,
)

_MAX_ATTAINMENT_WIDTH = 0.9  # a wider interval says nothing


def overview(summary: Summary, folder: Path, part: str = "") -> Overview:
    verdict, tone = _verdict(summary)
    if summary.slo.too_close_to_call:
        verdict, tone = f"{verdict} Too close to call.", "plain"
    facts = [describe_target(summary.config.target), format_date(summary.started), format_tags(summary.tags)]
    tables = [
        *prediction_tables(summary),
        _latency_table(summary),
        _class_table(summary),
        _model_table(summary),
        _percentile_table(summary),
        _session_table(summary),
        *pool_tables(summary),
    ]
    return Overview(
        title=(": ".join(filter(None, [workload_title(summary.name, summary.config), part]))),
        subtitle=(" · ".join(filter(None, facts))),
        simulated=(summary.config.target.simulated),
        tiles=(_tiles(summary)),
        tables=([table for table in tables if table.rows]),
        headline=Headline(
            (verdict),
            (tone),
            (
                sentences(
                    describe_prediction(summary),
                    _explanation(summary),
                )
            ),
            Action(""),
        ),
        caveats=caveats_of(summary.warnings, summary.slo.met),
    )


def _verdict(summary: Summary) -> tuple[str, Tone]:
    slo, requests = summary.slo, summary.requests
    partial = "" if summary.status == "complete" else " in this partial run"
    if not requests.ok and not requests.cancelled:
        return "No request succeeded.", "bad"
    if slo.met is None or slo.worst_class is None:
        declared = any(group.slo.limits_ms or group.slo.percentiles for group in summary.classes.values())
        why = "No request with an SLO finished." if declared else "No SLO was declared."
        return f"{requests.ok:,} of {pluralize(requests.scheduled, 'request')} succeeded{partial}. {why}", "plain"
    worst = summary.classes[slo.worst_class].slo
    if limit := worst.percentiles.get(slo.limiting or ""):
        measured = (
            f"{limit_label(slo.limiting or '')} {_percentile_value(limit)} (limit {milliseconds(limit.limit_ms)})"
        )
    else:
        measured = f"{percent(worst.attainment)} attainment"
        measured += f" (target {percent(worst.target)})" if worst.target else ""
    if len(summary.classes) > 1:
        with_slo = sum(group.slo.met is not None for group in summary.classes.values())
        measured += f" in {'the worst class,' if with_slo > 1 else 'the class'} {slo.worst_class}"
    if slo.met and slo.builds_up_s:
        return f"SLO met so far, but the load had not built up: {measured}.", "plain"
    if slo.met and (missed := [hour for hour in summary.hours if hour.met is False]):
        when = f"{len(missed)} of its {len(summary.hours)} hours, first from {elapsed(missed[0].start_s)} into it"
        return f"SLO met over the whole run, but missed in {when}: {measured} overall.", "plain"
    return (f"SLO met{partial}: {measured}.", "good") if slo.met else (f"SLO missed{partial}: {measured}.", "bad")


def _percentile_value(limit: PercentileResult) -> str:
    why = "responses that failed or never answered" if LATENCIES[limit.latency].is_owed else "failures"
    return f"infinite, from {why}" if limit.value_ms is None and not limit.met else milliseconds(limit.value_ms)


def _explanation(summary: Summary) -> str:
    if summary.slo.met and (builds_up_s := summary.slo.builds_up_s):
        return f"Sessions last up to about {seconds(builds_up_s)}, longer than this run. Add --set start=steady."
    if summary.slo.met is not False:
        return ""
    # Beside a percentile that failed, the few requests beyond other limits are not the reason.
    is_on_percentile = summary.slo.limiting in summary.classes[summary.slo.worst_class or ""].slo.percentiles
    exceeded = {} if is_on_percentile else summary.slo.broken or {}
    counts = [f"{count:,} exceeded the {limit_label(name)} limit" for name, count in exceeded.items() if count]
    groups = [group.requests for group in summary.classes.values() if group.slo.met is not None]
    if failed := sum(group.failed for group in groups):
        counts.append(f"{failed:,} failed or were rejected")
    with_slo = sum(group.scheduled for group in groups)
    whose = pluralize(with_slo, "request") + (" with an SLO" if with_slo < summary.requests.scheduled else "")
    top = summary.causes[0] if summary.causes else None
    return sentences(
        f"Of {whose}, {' and '.join(counts)}." if counts else None,
        f"Main cause ({percent(top.share)}): {top.label}." if top else None,
        _advice(summary) or (top.advice if top else None),
    )


def _advice(summary: Summary) -> str:
    best = summary.advice[0] if summary.advice else None
    if best is None:
        return summary.advice_note or ""
    options = " ".join(best.options)
    if not best.tested:
        return sentences(f"Try {options} (a rule of thumb, not tested).", summary.advice_note)
    if best.meets_slo:
        replay = f"a simulated replay meets the SLO, with {percent(best.attainment)} attainment"
        return sentences(f"Try {options}: {replay}.", summary.advice_note)
    return sentences(summary.advice_note, f"The best was {options}, with {percent(best.attainment)} attainment.")


def _interval(interval: Interval | None, format_: Callable[[float], str]) -> str:
    if not interval:
        return ""
    return "unbounded" if not interval.low and interval.high is None else value_range(*interval, format_)


def _attainment_interval(interval: Interval | None) -> str:
    if interval and (interval.high or 1) - (interval.low or 0) > _MAX_ATTAINMENT_WIDTH:
        return "long run unknown"
    return _interval(interval, percent)


def _tiles(summary: Summary) -> list[tuple[str, Cell]]:
    slo, requests, steady = summary.slo, summary.requests, None if summary.follows_curve else summary.steady_state
    tiles = []
    if slo.attainment is not None and slo.worst_class is not None:
        if steady and steady.goodput_per_s is not None:
            detail = f"steady state; whole run {per_second(slo.goodput_per_s)}"
            tiles.append(("Goodput", Cell(per_second(steady.goodput_per_s), detail=detail)))
        else:
            tiles.append(("Goodput", Cell(per_second(slo.goodput_per_s))))
        worst = summary.classes[slo.worst_class]
        whose = slo.worst_class if len(summary.classes) > 1 else ""
        detail = ", ".join(filter(None, [whose, _attainment_interval(worst.intervals.get("attainment"))]))
        tiles.append(("Attainment", Cell(percent(worst.slo.attainment), detail=detail)))
    generates = summary.config.target.generates
    for name in ("output_tokens_per_s",) if generates else ("requests_per_s", "prompt_tokens_per_s"):
        rate = Cell(number(getattr(summary.throughput, name)))
        if steady:
            rate = Cell(number(getattr(steady, name)), detail=f"steady state; whole run {rate.text}")
        tiles.append((capitalize(METRICS[name].label), rate))
    has_worst = slo.worst_class and len(summary.classes) > 1
    headline: GroupSummary = summary.classes[slo.worst_class or ""] if has_worst else summary
    of_class = f"{slo.worst_class}; " if has_worst else ""
    for name in ("ttft", "first_answer", "itl") if generates else ("e2e",):
        if name == "first_answer" and not _shows_first_answer(summary):
            continue
        stats = headline.latency_ms[name]
        tail = milliseconds(stats.at(tail_percentile(name)))
        tiles.append((tail_label(name), Cell(tail, detail=f"{of_class}p50 {milliseconds(stats.p50)}")))
    tiles += hit_rate_tile(summary) + fleet_tile(summary)
    if (preemptions := summary.engine.preemptions) is not None:
        recomputed = summary.engine.recomputed_tokens
        detail = f"{pluralize(recomputed, 'token')} recomputed" if recomputed else ""
        tiles.append(("Preemptions", Cell(number(preemptions), detail=detail)))
    if accepted := summary.engine.accepted_length:
        tiles.append(("Accepted length", Cell(f"{accepted:.2f}", detail="tokens a step")))
    others = [name for name in requests.__struct_fields__ if name not in ("ok", "scheduled")]
    detail = ", ".join(f"{getattr(requests, name):,} {name}" for name in others if getattr(requests, name))
    sent = summary.client.achieved_rate_per_s
    detail = f"of {requests.scheduled:,}; {detail or (f'sent at {per_second(sent)}' if sent else 'sent at once')}"
    return [*tiles, ("Succeeded", Cell(f"{requests.ok:,}", detail=detail))]


def _shows_first_answer(summary: Summary) -> bool:
    """Without reasoning, it is the TTFT again."""
    first_answer = summary.latency_ms["first_answer"]
    return bool(first_answer.count) and first_answer != summary.latency_ms["ttft"]


def _limit_at(slo: ClassSlo, latency: str, statistic: str) -> float | None:
    """The limit on this percentile, or else the limit on each request."""
    on_percentile = slo.percentiles.get(f"{statistic}_{latency}")
    return on_percentile.limit_ms if on_percentile else slo.limits_ms.get(latency)


def _latency_cell(value: float | None, limit: float | None, detail: str = "") -> Cell:
    if value is not None and limit is not None and value > limit:
        return Cell(f"▲ {milliseconds(value)}", "bad", detail)
    return Cell(milliseconds(value), detail=detail)


def _latency_table(summary: Summary) -> Table:
    slos = [group.slo for group in summary.classes.values()]
    rows: list[Row] = []
    for name, latency in LATENCIES.items():
        limits = {slo.limits_ms.get(name) for slo in slos}
        is_shown = latency.headline or limits != {None} or (name == "first_answer" and _shows_first_answer(summary))
        if not is_shown or not (summary.config.target.generates or summary.latency_ms[name].count or name == "e2e"):
            continue
        row: Row = [latency.label]
        for statistic in (*PERCENTILES, "max"):
            shared = {_limit_at(slo, name, statistic) for slo in slos}
            interval = _interval(summary.intervals.get(percentile_name(name, statistic)), milliseconds)
            value = summary.latency_ms[name].at(statistic)
            row.append(_latency_cell(value, shared.pop() if len(shared) == 1 else None, interval))
        if any(slo.limits_ms for slo in slos):
            row.append("by class" if len(limits) > 1 else "" if None in limits else milliseconds(*limits))
        rows.append(row)
    requests, queue = summary.requests, summary.latency_ms["queue"]
    texts = [cell.text for row in rows for cell in row if isinstance(cell, Cell)]
    note = sentences(
        f"Over the {requests.ok:,} of {pluralize(requests.scheduled, 'request')} that succeeded.",
        "All classes are pooled." if len(summary.classes) > 1 else None,
        "Ranges in the report are 95% confidence intervals." if summary.intervals else None,
        "▲ is over its limit." if any("▲" in text for text in texts) else None,
        f"{UNKNOWN} is unknown." if UNKNOWN in texts else None,
        f"The server's metrics give a mean queue time of {milliseconds(queue.mean)}."
        if queue.p50 is None and queue.mean is not None
        else None,
    )
    return Table("Latency", ["", *PERCENTILES, "max", "limit"][: len(rows[0])], rows, note)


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


def _percentile_table(summary: Summary) -> Table:
    rows: list[Row] = [
        [
            f"{name}: {limit_label(key)}" if len(summary.classes) > 1 else capitalize(limit_label(key)),
            _percentile_value(limit),
            milliseconds(limit.limit_ms),
            verdict_cell(limit.met),
        ]
        for name, group in summary.classes.items()
        for key, limit in group.slo.percentiles.items()
    ]
    note = "Here a failed request counts as infinitely slow."
    return Table("Limits on percentiles", ["", "measured", "limit", "SLO"], rows, note)
