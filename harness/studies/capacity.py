"""`cbench capacity`: the highest rate, or the most users, at which the SLO is met and the queue is stable."""

from dataclasses import dataclass, replace
from pathlib import Path

from cbench.harness.errors import BadInput
from cbench.harness.formatting import number, seconds
from cbench.harness.options.study import StudyOptions
from cbench.harness.results.folder import RunWarning, check_unused, new_folder
from cbench.harness.results.studies import CapacityResult, StudyStatus
from cbench.harness.running.output import checkpoint_study, write_study
from cbench.harness.running.probe import (
    check_consent,
    probe_warnings,
    require_fixed_fleet,
    require_slo,
    resolve,
    run_probe,
)
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions, run_options
from cbench.harness.search.capacity_search import CapacitySearch, SearchOptions
from cbench.harness.search.load_levels import LoadKind, LoadLevels
from cbench.harness.search.points import limits_ms
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.spec.units import MAX_RATE

_MIN_REQUESTS, _MAX_LENGTHENING = 40, 4  # on a real server
_MIN_SIMULATED_REQUESTS, _MAX_SIMULATED_REQUESTS, _MAX_SIMULATED_TOKENS = 2000, 150_000, 6_000_000
_MAX_USERS, _FIRST_USERS = 65_536, 8
_START_FRACTION = 0.8  # of the saturated rate
_BEYOND_LUCK = 1.25  # a short probe can pass a little above the capacity
_USUAL_LEVELS, _LONG_SEARCH_S = 9, 1800.0


@dataclass(frozen=True)
class CapacityOptions:
    search: LoadKind = "rate"
    precision: float = 0.03
    max_rate: float = MAX_RATE


def capacity(options: StudyOptions, how: CapacityOptions, progress: Progress) -> tuple[Path, CapacityResult]:
    workload, choice = options.workload(), options.choice()
    if how.search not in ("rate", "concurrency"):
        raise BadInput(f"--search {how.search} is not known; use rate or concurrency")
    require_slo(workload, "capacity")
    require_fixed_fleet(workload, choice, "capacity")
    check_unused(options.out)
    if how.search == "concurrency" and sample_schedule(workload).offered_s is not None:
        workload = workload.at_concurrency(_FIRST_USERS).model_copy(update={"max_concurrency": None})
    check_consent(workload, choice, may_saturate=options.may_saturate)
    choice.check(workload)
    if not workload.has_relative_rate:
        LoadLevels(workload, how.search)  # refuses what cannot be searched, before a server is started
    with choice.open(workload, progress.log) as target:
        may_saturate = options.may_saturate or not choice.urls
        saturate = how.search == "rate" and options.overrides.rate is None and may_saturate
        probe = run_probe(target, workload, progress.log, saturate=saturate)
        workload, probe = resolve(workload, probe, simulated=target.simulated)
        probe.rates.clear()  # the search sets its own rates
        levels = LoadLevels(workload, how.search)
        start, stride = levels.declared_level or _FIRST_USERS, 2.0
        if saturate and probe.saturated_rate_per_s:
            start, stride = _START_FRACTION * probe.saturated_rate_per_s, 1.25
        folder = new_folder(options.out, f"{workload.title}-capacity")
        with_probe = replace(run_options(options), probe=probe)
        return folder, search_capacity(target, levels, how, with_probe, folder, progress, start, stride)


def search_options(levels: LoadLevels, how: CapacityOptions, *, simulated: bool) -> SearchOptions:
    """A real probe starts at the workload's own length. A simulated one is cheap enough to choose its own."""
    if simulated:
        by_tokens = round(_MAX_SIMULATED_TOKENS / levels.mean_output_tokens)
        min_size = _MIN_SIMULATED_REQUESTS
        max_size = max(min(_MAX_SIMULATED_REQUESTS, by_tokens), 2 * min_size, levels.declared_size)
    else:
        min_size = max(levels.declared_size, _MIN_REQUESTS)
        max_size = _MAX_LENGTHENING * min_size
    max_level = min(how.max_rate, MAX_RATE) if how.search == "rate" else _MAX_USERS
    return SearchOptions(min_size, max_size, max(how.precision, 0.002), max_level)


def search_capacity(
    target: Target,
    levels: LoadLevels,
    how: CapacityOptions,
    options: RunOptions,
    folder: Path | None,
    progress: Progress,
    start: float,
    stride: float,
) -> CapacityResult:
    """A search that is interrupted, or whose target fails, writes the probes that it has before it raises."""
    sizes = search_options(levels, how, simulated=target.simulated)
    search = CapacitySearch(target, levels, sizes, options, folder, progress)
    search.warnings += probe_warnings(options.probe) if options.probe else []
    if not target.simulated and how.search == "rate":
        _announce_duration(search, levels.span_s(min(start, how.max_rate), sizes.min_size), levels, progress)

    def result(status: StudyStatus) -> CapacityResult:
        return _result(search, levels, status, simulated=target.simulated)

    if not folder:
        search.run(start, stride)
        return result("complete")
    search.on_probe = lambda: checkpoint_study(folder, result("interrupted"))
    search.on_probe()
    try:
        search.run(start, stride)
    except BaseException as error:
        write_study(folder, result("interrupted" if isinstance(error, KeyboardInterrupt) else "failed"))
        progress.log(f"The probes so far are in {folder}")
        raise
    complete = result("complete")
    write_study(folder, complete)
    return complete


def _announce_duration(search: CapacitySearch, probe_s: float, levels: LoadLevels, progress: Progress) -> None:
    total_s = _USUAL_LEVELS * probe_s
    why = ""
    if levels.period_s:
        why = f", to cover several cycles of {seconds(levels.period_s)}"
    elif levels.ramp_up_s:
        why = f", since sessions last {seconds(levels.ramp_up_s)} and the load takes as long to build up"
    text = f"Each probe takes about {seconds(probe_s)}{why}, and the search at least {seconds(total_s)}."
    if total_s > _LONG_SEARCH_S:
        text = (
            f"An honest answer takes long on this server. {text} Shorter probes would overstate the capacity; "
            "cbench calibrate --url and then --simulate answer in minutes."
        )
        search.warnings.append(RunWarning("long_search", text))
    progress.log(text)


def _result(search: CapacitySearch, levels: LoadLevels, status: StudyStatus, *, simulated: bool) -> CapacityResult:
    low, high, summary, warnings = search.low, search.high, search.summary, list(search.warnings)
    if high and "client_behind" in high.probe.warnings:
        message = "The client fell behind in the probe that failed, so the limit found may be the client's."
        warnings.append(RunWarning("client_behind", message))
    if search.cache_tips:
        message = (
            "Above this load the prefix cache tips into thrashing and does not recover. A rare busy spell can tip it "
            "sooner, so leave a margin, or give the cache more room, as with --offload-gb."
        )
        warnings.append(RunWarning("cache_can_tip", message))
    interval = search.interval
    if low and high and status == "complete" and (not interval.low or not interval.high):
        more = "a longer trace" if levels.is_trace else "a longer --duration or more --requests"
        message = f"The probes were too short to bound the capacity beyond sampling noise; it takes {more}."
        warnings.append(RunWarning("not_converged", message))
    highest_pass = max((tested.level for tested in search.tested if tested.verdict.passed), default=0)
    failures = [tested.level for tested in search.tested if tested.verdict.significant and not tested.verdict.passed]
    if failures and highest_pass > _BEYOND_LUCK * min(failures) and not search.cache_tips:
        message = (
            f"The probes disagree: a load of {number(highest_pass)} passed, and {number(min(failures))} failed. "
            "The server's speed may vary, so the interval may be too narrow."
        )
        warnings.append(RunWarning("probes_disagree", message))
    asked, longest = levels.workload.requests, max((probe.requests or 0 for probe in search.probes), default=0)
    if asked and longest > 1.1 * asked:
        message = f"Probes had up to {longest:,} requests and not the workload's {asked:,}"
        warnings.append(RunWarning("longer_probes", f"{message}, since fewer cannot tell a pass from luck."))
    rate = low.probe.rate_per_s if low else None
    return CapacityResult(
        name=levels.workload.name,
        status=status,
        simulated=simulated,
        search=levels.search,
        rate_per_s=rate,
        requests_per_s=rate and float(f"{rate * levels.turns:.4g}"),
        concurrency=low.probe.concurrency if low else None,
        low=low.level if low else None,
        high=high.level if high else None,
        interval=interval,
        limiting=high.verdict.limiting if high else None,
        limiting_class=high.verdict.traffic_class if high else None,
        probes=search.probes,
        warnings=warnings,
        config=summary.config if summary else None,
        contract=summary.contract if summary else None,
        limits_ms=limits_ms(summary) if summary else {},
    )
