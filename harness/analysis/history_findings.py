"""What happened in a history of runs, and which of it matters most now."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePath
from typing import Literal, NamedTuple

from cbench.harness.analysis.run_changes import differences, size
from cbench.harness.results.studies import (
    Difference,
    HistoryChange,
    HistoryGroup,
    HistoryResult,
    HistoryRun,
)
from cbench.harness.results.summary import LimitValue

Kind = Literal["lost", "regained", "change", "switch", "hint"]

_ENOUGH_RUNS = 6  # with fewer, even a doubling in the newest run can fall short of significance


class Finding(NamedTuple):
    """What differs between two runs. A `switch` is one of configuration, and a `hint` has too few runs to test."""

    kind: Kind
    group: HistoryGroup  # of the later run
    before: HistoryRun
    after: HistoryRun
    changes: list[HistoryChange]  # the largest first
    settings: dict[str, Difference]

    @property
    def is_of_slo(self) -> bool:
        return self.kind in ("lost", "regained")

    @property
    def is_worse(self) -> bool:
        return self.kind == "lost" if self.is_of_slo else any(change.verdict == "worse" for change in self.changes[:1])

    @property
    def limit(self) -> LimitValue | None:
        """The limit on a percentile that the missed run is furthest beyond, if it is beyond any."""
        missed = self.before if self.kind == "regained" else self.after
        beyond = [limit for limit in missed.limits if limit.ratio > 1 and self.is_of_slo]
        return max(beyond, key=lambda limit: limit.ratio, default=None)


def current_groups(history: HistoryResult) -> list[HistoryGroup]:
    """Those that no other took the place of."""
    replaced = {group.follows.group for group in history.groups if group.follows}
    return [group for index, group in enumerate(history.groups) if index not in replaced]


def lineage(history: HistoryResult, group: HistoryGroup) -> list[HistoryGroup]:
    """With the configurations that it followed, oldest first."""
    line = [group]
    while line[0].follows:
        line.insert(0, history.groups[line[0].follows.group])
    return line


def findings(history: HistoryResult) -> list[Finding]:
    """All that happened, by configuration and then by run."""
    return [finding for group in history.groups for finding in _findings(history, group)]


def _findings(history: HistoryResult, group: HistoryGroup) -> Iterator[Finding]:
    tested = {run: list(changes) for run, changes in groupby(group.changes, lambda change: change.run)}
    for index, after in enumerate(group.runs):
        switch = group.follows if index == 0 else None
        if index == 0 and switch is None:
            continue
        before = history.groups[switch.group].runs[-1] if switch else group.runs[index - 1]
        changes = sorted(tested.get(index, []), key=size, reverse=True)
        is_flip = {before.met, after.met} == {True, False}
        if is_flip or switch:
            changes = changes or differences(before.metrics, after.metrics, index)
        if is_flip or switch or changes:
            kind: Kind = ("regained" if after.met else "lost") if is_flip else "switch" if switch else "change"
            yield Finding(kind, group, before, after, changes, switch.settings if switch else {})


def leading_finding(history: HistoryResult) -> Finding | None:
    """Two configurations may differ by design, so a change within one comes before a switch between them."""
    found = findings(history)
    flips = [flip for group in current_groups(history) if (flip := _standing_flip(lineage(history, group), found))]
    standing = [kept for finding in found if finding.kind == "change" and (kept := _not_undone(finding)).changes]
    switches = [finding for finding in found if finding.kind == "switch" and finding.changes]
    quiet = [group for group in history.groups if all(f.group is not group or f.settings for f in found)]
    hints = [hint for group in quiet if (hint := _hint(group))]
    if flips:
        return max(flips, key=lambda flip: (flip.kind == "lost", _largest(flip)))
    if standing and not any(finding.is_worse for finding in standing):  # good news must not hide what may be bad
        standing += [hint for hint in hints if hint.is_worse]
    return max(standing or [*hints, *switches], key=_largest, default=None)


def _largest(finding: Finding) -> float:
    return max(map(size, finding.changes), default=0)


def _standing_flip(line: list[HistoryGroup], found: list[Finding]) -> Finding | None:
    """The last, unless it is a gain that is no longer news: a regression came after it, or it ended an outlier."""
    events = [finding for group in line for finding in found if finding.group is group]
    flips = [index for index, finding in enumerate(events) if finding.is_of_slo]
    if not flips:
        return None
    last, later = events[flips[-1]], events[flips[-1] + 1 :]
    if last.settings and len(flips) > 1 and _is_sidestepped(loss := events[flips[-2]], line):
        return loss
    has_regressed = any(finding.kind == "change" and finding.is_worse for finding in later)
    was_outlier = len(flips) > 1 and events[flips[-2]].after is last.before and last.after is not line[-1].runs[-1]
    return None if last.kind == "regained" and (has_regressed or was_outlier) else last


def _is_sidestepped(flip: Finding, line: list[HistoryGroup]) -> bool:
    """A configuration lost its SLO and never regained it. That is news until those after it have had more runs."""
    place = next(index for index, group in enumerate(line) if group is flip.group)
    runs_since = sum(len(group.runs) for group in line[place + 1 :])
    return flip.kind == "lost" and not flip.settings and runs_since <= len(flip.group.runs)


def _not_undone(finding: Finding) -> Finding:
    """With the changes whose metric is still nearer to where it went than to where it was."""

    def stands(change: HistoryChange) -> bool:
        now = [other for other in finding.group.changes if other.metric == change.metric][-1].after
        return abs(now - change.after) < abs(now - change.before)

    return finding._replace(changes=list(filter(stands, finding.changes)))


def is_repeat(run: HistoryRun) -> bool:
    return PurePath(run.name).name.startswith("repeat-")


def _hint(group: HistoryGroup) -> Finding | None:
    oldest, newest = group.runs[0], group.runs[-1]
    if is_repeat(oldest) and PurePath(oldest.name).parent == PurePath(newest.name).parent:
        return None  # what differs between the repeats of one command is noise
    changes = differences(oldest.metrics, newest.metrics, len(group.runs) - 1)
    return Finding("hint", group, oldest, newest, changes, {}) if changes and len(group.runs) < _ENOUGH_RUNS else None
