"""`cbench tune`: the engine options with the highest capacity, with no grid given."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from cbench.engine.sim.machine import Machine
from cbench.harness.calibration.calibrate import calibrated_choice
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import as_flags, option_words
from cbench.harness.options.serve_command import as_simulated, server_settings
from cbench.harness.options.server_flags import missing_flags, server_words
from cbench.harness.options.study import StudyOptions
from cbench.harness.results.folder import RunWarning, check_unused, new_folder
from cbench.harness.results.studies import CapacityResult, TunedSettings, TuneResult
from cbench.harness.running.output import write_study
from cbench.harness.running.probe import probe_warnings, require_fixed_fleet, require_slo, resolve, run_probe
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions, run_options
from cbench.harness.running.workers import run_tasks
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import Settings, priorities_warning, priority_settings, with_implied_priorities
from cbench.harness.studies.capacity import CapacityOptions, search_capacity
from cbench.harness.studies.tune.search import TuneSearch
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.spec.workload import Workload

_START_FRACTION = 0.7  # of the saturated rate


def tune(options: StudyOptions, progress: Progress) -> tuple[Path, TuneResult]:
    """Engine options that the user gave stay fixed. The search is always simulated."""
    workload, choice = options.workload(), options.choice()
    require_slo(workload, "tune")
    require_fixed_fleet(workload, choice, "tune")
    check_unused(options.out)
    if choice.is_external:
        raise BadInput(
            "tune cannot restart a server at --url; fit a cost profile with cbench calibrate --url and tune with "
            "--simulate, or sweep the server's flags with cbench sweep --serve-cmd"
        )
    if sample_schedule(workload).offered_s is None:
        raise BadInput(
            f"tune ranks by rate, and {workload.title} is closed or offline; give a first rate like --rate 2"
        )
    choice.check(workload)
    fixed = {name: value for name, value in choice.settings.items() if name != "model"}
    folder, warnings = new_folder(options.out, f"{workload.title}-tune"), []
    if not choice.simulate:
        choice = calibrated_choice(choice, workload, folder, progress)
        message = "The search is simulated, on a cost profile calibrated on this machine's engine (profile.json)."
        warnings.append(RunWarning("simulated_search", message))
    with choice.open(workload, progress.log) as target:
        probe = run_probe(target, workload, progress.log, saturate=True)
    workload, probe = resolve(workload, probe, simulated=True)
    probe.rates.clear()  # the search sets its own rates
    declared, workload = workload, with_implied_priorities(workload)  # only the priority policy reads them
    with_probe = replace(run_options(options), probe=probe)
    search = TuneSearch(choice, LoadLevels(workload), with_probe, progress)
    search.run(_START_FRACTION * (probe.saturated_rate_per_s or 1))

    progress.log("Confirming the capacity on other seeds.")
    finalists = {"best": search.best, "default": search.default}
    if search.best == search.default:
        del finalists["default"]
    tasks = [
        partial(_confirm, choice.with_settings(settings), workload, with_probe, folder / name, search.rate_of(settings))
        for name, settings in finalists.items()
    ]
    confirmed = {}
    for index, outcome in run_tasks(tasks, choice.client.workers):
        if isinstance(outcome, CbenchError):
            raise outcome
        confirmed[list(finalists)[index]] = outcome
    tuned = {
        name: _tuned(settings, fixed, search.machine(settings), confirmed[name], name)
        for name, settings in finalists.items()
    }
    best, default = tuned["best"], tuned.get("default", tuned["best"])
    if best is not default and (best.rate_per_s or 0) <= (default.rate_per_s or 0):
        message = f"On other seeds {as_flags(best.settings)} did no better than the defaults, so they stay."
        warnings.append(RunWarning("no_gain", message))
        best = default
    if best.settings.get("policy") == "priority":
        best.options += option_words(priority_settings(declared))
        warnings.append(priorities_warning(declared))
    shown = confirmed[best.folder or "best"]
    result = TuneResult(
        name=workload.name,
        status="complete",
        simulated=True,
        best=best if best.rate_per_s else None,
        baseline=default,
        candidates=search.candidates,
        runs=search.runs,
        warnings=[*warnings, *_missing_flags(search.machine(best.settings)), *probe_warnings(probe), *shown.warnings],
        config=shown.config,
        contract=shown.contract,
        limits_ms=shown.limits_ms,
    )
    write_study(folder, result)
    return folder, result


def _confirm(
    choice: TargetChoice, workload: Workload, options: RunOptions, folder: Path, rate: float
) -> CapacityResult:
    folder.mkdir()
    target = choice.simulator(workload)
    return search_capacity(target, LoadLevels(workload), CapacityOptions(), options, folder, Progress(), rate, 1.05)


def _tuned(
    settings: Settings, fixed: Settings, machine: Machine, capacity: CapacityResult, folder: str
) -> TunedSettings:
    """`settings` are those that were searched. Each spelling of the options has the fixed ones too."""
    passed = capacity.highest_pass
    return TunedSettings(
        settings=as_simulated(settings, machine),
        options=option_words(as_simulated(fixed | settings, machine)),
        vllm_options=server_words("vllm", server_settings("vllm", machine)[0]),
        sglang_options=server_words("sglang", server_settings("sglang", machine)[0]),
        rate_per_s=capacity.rate_per_s,
        interval=capacity.interval,
        limiting=capacity.limiting,
        folder=folder,
        run=f"{folder}/{passed.folder}" if passed else None,
        limits=passed.limits if passed else [],
    )


def _missing_flags(machine: Machine) -> list[RunWarning]:
    notes = ["The flags for vLLM and SGLang are the decode pool's; cbench plan prints both pools'."] * bool(
        machine.prefill
    )
    for server in ("vllm", "sglang"):
        settings, server_notes = server_settings(server, machine)
        notes += server_notes
        if missing := missing_flags(server, settings):
            hint = "" if server == machine.options.runtime else f"; --runtime {server} searches only what it has"
            notes.append(f"{missing}{hint}.")
    return [RunWarning("command", note) for note in dict.fromkeys(notes)]
