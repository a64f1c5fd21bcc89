"""The headline of a comparison of runs."""

import math
from pathlib import Path, PurePath

from cbench.harness.formatting import capitalize, percent, pluralize, signed_percent
from cbench.harness.report.commands import cbench, nearby, repeat
from cbench.harness.report.configuration import format_value, label, without_restatements
from cbench.harness.report.content import Action, Headline, Tone, sentences
from cbench.harness.report.labels import metric_label, some_of
from cbench.harness.results.studies import CompareResult, Comparison

_MAX_PATH_PARTS = 8
_LONGER = 4  # times the requests, which halves an interval
_SLO_STATES = {(True, True): "Both meet the SLO", (False, False): "Both miss the SLO"}


def side_name(name: str, study: CompareResult) -> str:
    """The last parts of its paths: as many as tell the sides apart, as in main/run and pr/run."""

    def tail(paths: str, count: int) -> str:
        return ",".join(str(PurePath(*PurePath(path).parts[-count:])) for path in paths.split(","))

    names = {side.name for side in study.sweeps} | {side for c in study.comparisons for side in (c.a, c.b)}
    counts = (count for count in range(1, _MAX_PATH_PARTS) if len({tail(side, count) for side in names}) == len(names))
    return tail(name, next(counts, _MAX_PATH_PARTS))


def by_importance(study: CompareResult) -> list[Comparison]:
    """Regressions, and then changes of the SLO's verdict."""
    return sorted(study.comparisons, key=lambda c: (not c.regressions, len({side.met for side in c.sides}) < 2))


def compare_headline(comparison: Comparison, study: CompareResult, folder: Path) -> Headline:
    a, b = side_name(comparison.a, study), side_name(comparison.b, study)
    verdicts = (comparison.sides[0].met, comparison.sides[1].met) if comparison.sides else (None, None)
    changes, differences = significant_changes(comparison), _differences(comparison)
    state = _SLO_STATES.get(verdicts)  # type: ignore[arg-type]
    share = Action("Write this up for a pull request", cbench("export", folder, "--format", "markdown"))
    why = _report(comparison, f"See why {b} misses its SLO") or share

    def headline(finding: str, tone: Tone, reason: str, action: Action, *, is_good_news: bool) -> Headline:
        joint = "and" if is_good_news == verdicts[1] else "but"
        return Headline(f"{state}, {joint} {finding}." if state else f"{finding}.", tone, reason, action)

    if comparison.regressions:
        details = comparison.regression_details
        largest = details[0].message.rstrip(".") if details else some_of([*map(metric_label, comparison.regressions)])
        others = f", and {pluralize(len(details) - 1, 'more regression')}" if len(details) > 1 else ""
        action = why if verdicts[1] is False else share  # only a run that missed its SLO has causes
        gained = f" meets the SLO, which {a} missed, but" if comparison.gained_slo else ""
        return headline(f"{b}{gained} regressed: {largest}{others}", "bad", differences, action, is_good_news=False)
    if comparison.gained_slo:
        cost = f"What it costs: {some_of(changes['worse'])}." if "worse" in changes else "Nothing is worse."
        return Headline(f"{b} meets the SLO, which {a} missed.", "good", cost, share)
    if verdicts == (True, False):
        reason = sentences("Their loads or limits differ, so that does not count as a regression.", differences)
        return Headline(f"{b} misses its SLO, which {a} met.", "plain", reason, why)
    if verdicts == (False, True):
        reason = sentences("Their loads or limits differ, so that does not count as a gain.", differences)
        return Headline(f"{b} meets its SLO, which {a} missed.", "plain", reason, share)
    action = why if verdicts[1] is False else _more_data(comparison, b) if comparison.too_little_data else share
    tone: Tone = "bad" if verdicts[1] is False else "plain"
    if changes:
        finding = f"{b} is {' and '.join(f'{verdict} on {names[0]}' for verdict, names in changes.items())}"
        is_better = list(changes) == ["better"]
        tone = "plain" if is_better and verdicts[1] is False else tone
        tone = "good" if is_better and verdicts[1] is not False and not comparison.too_little_data else tone
        return headline(finding, tone, differences, action, is_good_news=next(iter(changes)) == "better")
    if comparison.too_little_data:
        finding = f"{'there is too' if state else 'Too'} little data to say whether {b} differs"
        return headline(finding, tone, describe_doubt(comparison, study), action, is_good_news=False)
    return headline(f"{b} shows no significant change", tone, differences, action, is_good_news=verdicts[1] is True)


def describe_doubt(comparison: Comparison, study: CompareResult) -> str:
    metrics, name = some_of([*map(metric_label, comparison.too_little_data)]), side_name(comparison.b, study)
    return f"Too little data to rule out a regression of {percent(study.min_effect)} in {name}, on {metrics}."


def describe_changes(comparison: Comparison) -> str:
    changes = significant_changes(comparison)
    is_told = comparison.gained_slo and not comparison.regressions  # the headline has what it costs
    words = [word for word in ("worse", "better")[is_told:] if word in changes]
    return " ".join(f"{capitalize(word)}: {some_of(changes[word])}." for word in words)


def significant_changes(comparison: Comparison) -> dict[str, list[str]]:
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
            text = metric_label(name) + ("" if change.change is None else f" ({signed_percent(change.change)})")
            by_verdict.setdefault(change.verdict, []).append(text)
    return by_verdict


def _differences(comparison: Comparison) -> str:
    found = comparison.contract_differences
    named = [(label(tuple(key.split("."))), found[key]) for key in without_restatements(found)]
    named.sort(key=lambda entry: not entry[0].startswith("--"))  # the others often follow from a flag
    if len(named) == 1:
        name, difference = named[0]
        return f"One setting differs: {name} went from {format_value(difference.a)} to {format_value(difference.b)}."
    return f"They differ in {some_of([name for name, _ in named])}." if named else "No recorded setting differs."


def _report(comparison: Comparison, text: str) -> Action | None:
    """A vLLM result is a file, with no report of its own."""
    side = comparison.sides[1] if comparison.sides else None
    if side is None or side.config.target.kind == "vllm bench serve":
        return None
    return Action(text, cbench("report", nearby(side.folders[0])))


def _more_data(comparison: Comparison, name: str) -> Action:
    side = comparison.sides[1] if comparison.sides else None
    if side is None or not side.requests or side.config.target.kind == "vllm bench serve":
        return Action("Use longer runs or --repeats")
    options = ["--requests", str(_LONGER * side.requests)]
    return repeat(
        f"Run both sides for longer, as this does for {name}", "run", nearby(side.folders[0]), side.config, options
    )
