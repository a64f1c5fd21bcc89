"""The capacities of a sweep's points, found on one shared schedule so that they compare closely."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cbench.engine.core.config import ModelConfig
from cbench.harness.calibration.step_log import fit_profile
from cbench.harness.errors import CbenchError
from cbench.harness.formatting import pluralize, seconds
from cbench.harness.results.folder import RunWarning, slug, write_json
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import PointCapacity
from cbench.harness.running.measure import RunSpec
from cbench.harness.running.output import link_to_study
from cbench.harness.running.probe import run_probe
from cbench.harness.running.progress import Progress
from cbench.harness.running.workers import Workers
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Evaluator, Search, evaluate, together
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.paired_runs import PairedRuns
from cbench.harness.targets.choice import TargetChoice

Outcome = PointCapacity | CbenchError

_PRECISION, _MEASURED_PRECISION = 0.02, 0.05
_STRIDE, _START_FRACTION = 1.3, 0.85
_COST_OPTIONS = tuple(ModelConfig.model_fields)
_MEASURED_PROBES = 4  # for each point, in the default time


@dataclass(frozen=True)
class CapacityTask:
    label: str
    choice: TargetChoice
    spec: RunSpec
    folders: Sequence[Path]  # the point's runs
    met: bool


def find_capacities(
    tasks: list[CapacityTask], folder: Path, budget_s: float | None, progress: Progress
) -> tuple[list[PointCapacity | None], list[RunWarning]]:
    if not tasks:
        return [], []
    if tasks[0].choice.simulate:
        outcomes, warnings = _simulate_all(tasks, progress), []
    elif budget_s or tasks[0].choice.is_external or not _share_their_costs(tasks):
        budget_s = budget_s or _MEASURED_PROBES * sum(task.spec.schedule.offered_s or 0 for task in tasks)
        progress.log(f"Measuring the capacity of {pluralize(len(tasks), 'point')}, for about {seconds(budget_s)}.")
        outcomes = [_measure(task, folder, budget_s / len(tasks), progress) for task in tasks]
        message = f"Capacities were measured within a budget of {seconds(budget_s)}, which --capacity-time sets."
        warnings = [RunWarning("capacity_time", message)]
    else:
        profile = folder / "fitted-profile.json"
        write_json(profile, fit_profile([read_run(path) for task in tasks for path in task.folders]).model_dump())
        outcomes = _simulate_all([_on_profile(task, profile) for task in tasks], progress)
        message = f"Capacities are simulated, on costs fitted to these runs' step logs ({profile.name})"
        warnings = [RunWarning("simulated_capacities", f"{message}; --capacity-time measures them.")]
    for task, outcome in zip(tasks, outcomes, strict=True):
        if isinstance(outcome, CbenchError):
            warnings.append(RunWarning("unknown_capacity", f"The capacity of {task.label} is unknown: {outcome}."))
    capacities = [None if isinstance(outcome, CbenchError) else outcome for outcome in outcomes]
    if any(capacities):
        message = "These capacities come from short runs, to rank by. Size a deployment with cbench capacity."
        warnings.append(RunWarning("short_capacities", message))
    return capacities, warnings


def _share_their_costs(tasks: list[CapacityTask]) -> bool:
    """Whether the points differ only in how they schedule, so that one cost profile describes them all."""
    engines = [task.choice.engine(task.spec.workload) for task in tasks]
    return all(getattr(engine, name) == getattr(engines[0], name) for engine in engines for name in _COST_OPTIONS)


def _on_profile(task: CapacityTask, profile: Path) -> CapacityTask:
    workload = task.spec.workload
    settings = {name: value for name, value in task.choice.settings.items() if name not in _COST_OPTIONS}
    defaults = {name: value for name, value in workload.engine.items() if name.replace("-", "_") not in _COST_OPTIONS}
    spec = replace(task.spec, workload=workload.model_copy(update={"engine": defaults}))
    return replace(task, choice=replace(task.choice, simulate=str(profile), settings=settings), spec=spec)


def _simulate_all(tasks: list[CapacityTask], progress: Progress) -> list[Outcome]:
    """The first point's capacity is where the others' searches start."""
    progress.log(f"Simulating the capacity of {pluralize(len(tasks), 'point')}.")
    client = tasks[0].choice.client
    with Workers(client.workers, client.ray) as workers:
        evaluator = Evaluator(workers)
        first = evaluator.run(_simulate(tasks[0], None))
        start = first.rate_per_s if isinstance(first, PointCapacity) else None
        return [first, *evaluator.run(together([_simulate(task, start) for task in tasks[1:]]))]


def _simulate(task: CapacityTask, start: float | None) -> Search[Outcome]:
    levels, stride = LoadLevels(task.spec.workload), 1 + _PRECISION
    try:
        target = task.choice.simulator(levels.workload)
        if not start:
            saturated = run_probe(target, levels.workload, lambda _: None, saturate=True).saturated_rate_per_s
            start, stride = _START_FRACTION * (saturated or levels.declared_level), 1.15
        bracket = yield from PairedRuns(levels, task.spec.options).capacity(target, start, stride, _PRECISION)
    except CbenchError as error:
        return error
    return PointCapacity(bracket.low, bracket.high, simulated=True)


def _measure(task: CapacityTask, sweep_folder: Path, budget_s: float, progress: Progress) -> Outcome:
    """It starts from the run that the sweep has made of the point. No probe starts once the time is spent."""
    levels, home = LoadLevels(task.spec.workload), sweep_folder / "capacity" / slug(task.label)
    folder = home / f"search-{len(list(home.glob('*'))) + 1}"  # a resumed sweep keeps its earlier probes
    runs, evaluator = PairedRuns(levels, task.spec.options, levels.declared_size), Evaluator(progress=progress)
    bracket = Bracket(levels.declared_level, _STRIDE, _MEASURED_PRECISION)
    bracket.add(levels.declared_level, is_below=task.met)
    try:
        with task.choice.open(levels.workload, progress.log) as target:
            deadline, level = time.monotonic() + budget_s, bracket.next()
            while level and time.monotonic() < deadline:
                out, label = folder / f"{evaluator.runs + 1:02}-rate={level:g}", levels.describe(level)
                link = link_to_study(sweep_folder, "sweep", out, label)
                found = evaluator.run(evaluate(replace(runs.trial(target, level), out=out, label=label, study=link)))
                if not runs.was_too_short(level, found):
                    progress.log(f"{label}: {found.outcome}")
                    bracket.add(level, is_below=found.passed)
                    level = bracket.next()
    except CbenchError as error:
        return error
    return PointCapacity(bracket.low, bracket.high, simulated=False)
