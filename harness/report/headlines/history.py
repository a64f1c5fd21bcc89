"""The headline of a history: a change of the SLO's verdict, or else the largest change that still stands."""

import math
import os
from pathlib import Path

from cbench.harness.analysis.history_findings import Finding, current_groups, is_repeat, leading_finding, lineage
from cbench.harness.formatting import UNIT_FORMATS, capitalize, milliseconds, percent, pluralize
from cbench.harness.metrics import METRICS
from cbench.harness.report.commands import cbench, repeat
from cbench.harness.report.configuration import format_value, label
from cbench.harness.report.content import Action, Headline, Tone
from cbench.harness.report.labels import format_tags, limit_label, some_of, workload_title
from cbench.harness.results.studies import (
    DATA_DIGEST,
    Difference,
    HistoryChange,
    HistoryGroup,
    HistoryResult,
    HistoryRun,
)
from cbench.harness.results.summary import LimitValue

_IN_THE_TITLE = ("length_distributions.prompt", "length_distributions.output")
_MAX_TITLE_SETTINGS = 3


def history_headline(history: HistoryResult, folder: Path) -> Headline:
    lead, state = leading_finding(history), _slo_state(history)
    missing = [group for group in current_groups(history) if group.runs[-1].met is False]
    if lead is None:
        return _unchanged(history, folder, state, missing)
    paths = (_path(folder, run) for run in (lead.before, lead.after))
    action = Action("Compare the runs on each side", cbench("compare", *paths))
    reason, when = describe_finding(lead), _when(lead)
    name = workload_title(lead.group.name, lead.group.config) if lead.settings else group_title(lead.group)
    has_others = len({group.name for group in history.groups} if lead.settings else history.groups) > 1
    whose = f" of {name}" * has_others
    if lead.kind == "lost" and not missing:
        result = f"The SLO is met with newer settings, but that{whose} went from met to missed {when}."
        return Headline(result, "bad", reason, action)
    if lead.is_of_slo:
        move = "met to missed" if lead.kind == "lost" else "missed to met"
        tone: Tone = "bad" if lead.kind == "lost" else "plain" if missing else "good"
        return Headline(f"The SLO{whose} went from {move} {when}.", tone, reason, action)
    verdict = lead.changes[0].verdict
    tone = "bad" if missing else "plain"
    if lead.kind == "hint":
        finding = f"there are too few runs to tell whether the performance{whose} got {verdict}"
        return Headline(_result(state, finding, agrees=bool(missing) or not lead.is_worse), tone, reason, action)
    if lead.kind == "switch":  # another configuration is not expected to perform alike
        finding = f"the figures{whose} got {verdict} {when}"
        return Headline(_result(state, finding, agrees=lead.is_worse == bool(missing)), tone, reason, action)
    if not missing and (lead.is_worse or all(change.verdict == "better" for change in lead.changes)):
        tone = "bad" if lead.is_worse else "good"
    finding = f"the performance{whose} got {verdict} {when}"
    return Headline(_result(state, finding, agrees=lead.is_worse == bool(missing)), tone, reason, action)


def _unchanged(history: HistoryResult, folder: Path, state: str, missing: list[HistoryGroup]) -> Headline:
    group = (missing or history.groups)[0]
    newest = _path(folder, group.runs[-1])
    has_series = any(len(other.runs) > 1 for other in history.groups)
    finding = "nothing changed significantly" if has_series else "there are too few runs to look for a change"
    if missing:
        reason = f"{capitalize(_miss(group))} in the newest run of {group_title(group)}."
        action = Action("See why it misses", cbench("report", newest))
    else:
        total = pluralize(sum(len(other.runs) for other in history.groups), "run")
        reason = f"No metric moved to a new level in {total}." if has_series else "No configuration has run twice."
        action = repeat(
            "Add a run",
            "run",
            newest,
            group.config,
            ["--out", f"{newest.parent if is_repeat(group.runs[-1]) else newest}-again"],
        )
    tone: Tone = "bad" if missing else "good" if has_series and state else "plain"
    return Headline(_result(state, finding, agrees=True), tone, reason, action)


def _result(state: str, finding: str, *, agrees: bool) -> str:
    return f"{state}, {'and' if agrees else 'but'} {finding}." if state else f"{capitalize(finding)}."


def _slo_state(history: HistoryResult) -> str:
    lines = [lineage(history, group) for group in current_groups(history) if group.runs[-1].met is not None]
    newest = [[run.met for group in line for run in group.runs][-2:] for line in lines]
    verdicts = [pair[-1] for pair in newest]
    still = "still " * all(pair == 2 * pair[-1:] for pair in newest)
    if len(set(verdicts)) > 1:
        return f"The SLO is {still}missed in {verdicts.count(False)} of {len(verdicts)} configurations"
    return f"The SLO is {still}{'met' if verdicts[0] else 'missed'}" if verdicts else ""


def describe_finding(finding: Finding) -> str:
    """The figure that decides the SLO, or the largest change with the largest that went the other way."""
    if limit := finding.limit:
        before, after = (_limit_text(run, limit) for run in (finding.before, finding.after))
        name = limit_name(limit, finding.group)
        return f"{name} went from {before} to {after} (limit {milliseconds(limit.limit_ms)})."
    if finding.is_of_slo:
        before, after = (percent(run.metrics.get("attainment")) for run in (finding.before, finding.after))
        latencies = [change for change in finding.changes if METRICS[change.metric].unit == "ms"]
        cause = [change for change in latencies if (change.verdict == "worse") == (finding.kind == "lost")]
        limited = [change for change in cause if is_limited(change.metric, finding.group)]
        return f"Attainment went from {before} to {after}" + (
            f", as {describe_change(limited[0])}." if limited else "."
        )
    if not finding.changes:
        return "No metric moved by enough to matter."
    largest = finding.changes[0]
    opposite = next((change for change in finding.changes if change.verdict != largest.verdict), None)
    return capitalize(describe_change(largest)) + (f", but {describe_change(opposite)}." if opposite else ".")


def describe_change(change: HistoryChange) -> str:
    metric = METRICS[change.metric]
    format_ = UNIT_FORMATS[metric.unit]
    return f"{metric.label} went from {format_(change.before)} to {format_(change.after)}"


def is_limited(metric: str, group: HistoryGroup) -> bool:
    latency = metric.rsplit("_", 2)[0]
    return any(key.endswith(latency) for limits in group.limits_ms.values() for key in limits)


def limit_name(limit: LimitValue, group: HistoryGroup) -> str:
    return limit_label(limit.name) + f" of {limit.traffic_class}" * (len(group.limits_ms) > 1)


def limit_value(run: HistoryRun, limit: LimitValue) -> float | None:
    """Infinite where failures reach the percentile."""
    same = [other for other in run.limits if (other.traffic_class, other.name) == (limit.traffic_class, limit.name)]
    return next((math.inf if other.value_ms is None else other.value_ms for other in same), None)


def _limit_text(run: HistoryRun, limit: LimitValue) -> str:
    value = limit_value(run, limit)
    return (
        "having no limit" if value is None else "infinite, from failures" if value == math.inf else milliseconds(value)
    )


def _miss(group: HistoryGroup) -> str:
    run = group.runs[-1]
    if (limit := max(run.limits, key=lambda limit: limit.ratio, default=None)) and limit.ratio > 1:
        return f"{limit_name(limit, group)} is {_limit_text(run, limit)} (limit {milliseconds(limit.limit_ms)})"
    return f"attainment is {percent(run.metrics.get('attainment'))}"


def _when(finding: Finding) -> str:
    return f"when {describe_switch(finding.settings)}" if finding.settings else f"at run {run_name(finding.after)}"


def describe_switch(settings: dict[str, Difference]) -> str:
    if list(settings) == [DATA_DIGEST]:
        return "the workload's data file was edited"
    names = [_setting_name(key) for key in settings if key != DATA_DIGEST]
    if len(names) > 1:
        return f"{some_of(names)} changed"
    difference = next(difference for key, difference in settings.items() if key != DATA_DIGEST)
    before, after = ("none" if value is None else format_value(value) for value in (difference.a, difference.b))
    return f"{names[0]} went from {before} to {after}"


def _setting_name(key: str) -> str:
    text = label(tuple(key.split("."))).replace(",", "")
    return text[0].lower() + text[1:] if text[1:2].islower() else text


def group_title(group: HistoryGroup) -> str:
    hidden = _IN_THE_TITLE if group.config.workload_title else ()
    shown = {key: value for key, value in group.settings.items() if key not in hidden and value is not None}
    settings = [f"{_setting_name(key)} {format_value(value)}" for key, value in shown.items()]
    more = [f"{len(settings) - _MAX_TITLE_SETTINGS} more"] * (len(settings) > _MAX_TITLE_SETTINGS)
    apart = ", ".join([*settings[:_MAX_TITLE_SETTINGS], *more])
    return workload_title(group.name, group.config) + f" ({apart})" * bool(apart)


def run_name(run: HistoryRun) -> str:
    return f"{run.name} ({format_tags(run.tags)})" if run.tags else run.name


def _path(folder: Path, run: HistoryRun) -> Path:
    return Path(os.path.normpath(folder / run.folder))
