"""The headlines of a capacity search, and of tuning, which ranks settings by their capacity."""

import math
import shlex
from pathlib import Path

from cbench.harness.formatting import bounded_range, number, per_second, pluralize
from cbench.harness.report.commands import cbench, repeat
from cbench.harness.report.content import Action, Headline, sentences
from cbench.harness.report.labels import limit_label, load_unit
from cbench.harness.results.studies import Bounds, CapacityResult, TuneResult

_LEAST_SHARE = 0.8  # of the capacity, in the run that checks it


def capacity_unit(study: CapacityResult) -> str:
    return load_unit(study.search, study.rate_per_s, study.requests_per_s)


def capacity_headline(study: CapacityResult, folder: Path) -> Headline:
    unit, capacity, passed = capacity_unit(study), study.concurrency or study.rate_per_s, study.highest_pass
    failures = (probe for probe in study.probes if probe.passed is False and probe.load >= (capacity or 0))
    failure = min(failures, key=lambda probe: probe.load, default=None)
    whose = f" of the class {study.limiting_class}" if study.limiting_class and len(study.limits_ms) > 1 else ""
    reason = sentences(
        study.limiting and f"The limit that breaks first is {limit_label(study.limiting)}{whose}.",
        f"It fails at {number(failure.load)} {unit}: {failure.reason}."
        if failure
        else "No load that was tried failed.",
        f"Main cause there: {failure.top_cause}." if failure and failure.top_cause else None,
    )
    if not (capacity and passed):
        why = Action("See why the lowest load failed", cbench("report", folder / failure.folder)) if failure else None
        if study.status != "complete":
            return Headline("No load had passed when the search ended.", "plain", reason, why or Action("Run it again"))
        too_slow = next((warning.message for warning in study.warnings if warning.code == "too_slow"), None)
        return Headline("No load meets the SLO.", "bad", too_slow or reason, why or Action("Loosen the limits"))
    interval = bounded_range(study.interval.low, study.interval.high, number)
    is_bounded = study.high and study.status == "complete"
    result = f"Capacity is {'' if is_bounded else 'at least '}{number(capacity)} {unit}"
    result += f" (95% interval: {interval})." if interval else "."
    if not study.high:
        start = _load_option(study, passed.load)
        options = [*start, "--search", study.search] + ["--max-rate", f"{10 * passed.load:g}"] * (
            study.search == "rate"
        )
        action = repeat("Search higher", "capacity", folder / passed.folder, study.config, options)
    else:
        safe = _with_margin(passed.load, study.interval)
        safe = math.ceil(safe) if study.search == "concurrency" else safe
        label = f"Leave a margin, and check it with a run at {number(safe)} {unit}"
        action = repeat(label, "run", folder / passed.folder, study.config, _load_option(study, safe))
    return Headline(result, "good" if study.status == "complete" else "plain", reason, action)


def _with_margin(capacity: float, interval: Bounds) -> float:
    """The interval's low end, unless short probes have left that far below the capacity."""
    return float(f"{max(interval.low or 0, _LEAST_SHARE * capacity):.3g}")


def _load_option(study: CapacityResult, load: float) -> list[str]:
    return [f"--{study.search}", f"{load:g}"]


def option_text(options: list[str]) -> str:
    return shlex.join(options) or "the defaults"


def tune_headline(study: TuneResult, folder: Path) -> Headline:
    best, baseline = study.best, study.baseline
    tried = pluralize(len(study.candidates), "candidate")
    if best is None:
        search = folder / ((baseline and baseline.folder) or "best")
        action = Action("See why the default settings fail", cbench("report", search))
        return Headline("No settings meet the SLO.", "bad", f"None of {tried} met it at any load.", action)
    if baseline and baseline.options == best.options:
        reason = f"These are the defaults: none of {tried} beat them."
    elif baseline and baseline.rate_per_s and best.rate_per_s:
        reason = f"That is {number(best.rate_per_s / baseline.rate_per_s)}× the capacity of the defaults."
    else:
        reason = "The defaults meet the SLO at no load."
    action = Action("Start the server with these options", option_text(best.options))
    if best.run and best.rate_per_s:
        safe = _with_margin(best.rate_per_s, best.interval)
        label = f"Check them with a run at {per_second(safe)}"
        action = repeat(label, "run", folder / best.run, study.config, ["--rate", f"{safe:g}"])
    result = f"Best settings: {option_text(best.options)}, with a capacity of {per_second(best.rate_per_s)}."
    return Headline(result, "good", reason, action)
