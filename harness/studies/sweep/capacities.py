"""The capacities of a sweep's points, found on one shared schedule so that they compare closely."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cbench.engine.core.config import ModelConfig
from cbench.harness.analysis.load_verdict import LoadVerdict
from cbench.harness.errors import CbenchError
from cbench.harness.formatting import pluralize, seconds
from cbench.harness.results.folder import slug, write_json
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import PointCapacity
from cbench.harness.running.measure import RunSpec
from cbench.harness.running.probe import run_probe
from cbench.harness.running.progress import Progress
from cbench.harness.running.workers import run_tasks
from cbench.harness.search.capacity_search import CapacitySearch, SearchOptions
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.studies.advice.replay import fit_profile
from cbench.harness.targets.choice import TargetChoice

_PRECISION, _MEASURED_PRECISION = 0.02, 0.05
_STRIDE, _START_FRACTION = 1.3, 0.85
_COST_OPTIONS = tuple(ModelConfig.model_fields)
_MIN_REQUESTS, _MAX_REQUESTS, _TOKENS = 1500, 4000, 200_000
_MEASURED_PROBES = 4  # for each point, in the default time


@dataclass(frozen=True)
class CapacityTask:
    label: str
    choice: TargetChoice
    spec: RunSpec
    folders: Sequence[Path]  # the point's runs
    met: bool


def paired_options(levels: LoadLevels, precision: float = _PRECISION) -> SearchOptions:
    size = min(max(round(_TOKENS / levels.mean_output_tokens), _MIN_REQUESTS), _MAX_REQUESTS)
    return SearchOptions(size, size, precision, paired=True)


def find_capacities(
    tasks: list[CapacityTask], folder: Path, budget_s: float | None, progress: Progress
) -> tuple[list[PointCapacity | None], list[str]]:
    """Each point's capacity, and notes on how they were found."""
    if not tasks:
        return [], []
    if tasks[0].choice.simulate:
        return _simulate_all(tasks, progress)
    if budget_s or tasks[0].choice.is_external or not _share_their_costs(tasks):
        return _measure_all(tasks, folder, budget_s, progress)
    profile = folder / "fitted-profile.json"
    write_json(profile, fit_profile([read_run(path) for task in tasks for path in task.folders]).model_dump())
    capacities, notes = _simulate_all([_on_profile(task, profile) for task in tasks], progress)
    note = f"Capacities are simulated, on costs fitted to these runs' step logs ({profile.name})"
    return capacities, [f"{note}; --capacity-time measures them.", *notes]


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


def _simulate_all(tasks: list[CapacityTask], progress: Progress) -> tuple[list[PointCapacity | None], list[str]]:
    """The first point's capacity is where the others' searches start."""
    progress.log(f"Simulating the capacity of {pluralize(len(tasks), 'point')}.")
    client, first = tasks[0].choice.client, _simulate(tasks[0], None)
    others = [partial(_simulate, task, first.rate_per_s) for task in tasks[1:]]
    outcomes = [first, *(outcome for _, outcome in sorted(run_tasks(others, client.workers, client.ray)))]
    capacities, notes = list[PointCapacity | None](), []
    for task, outcome in zip(tasks, outcomes, strict=True):
        capacities.append(None if isinstance(outcome, CbenchError) else outcome)
        if isinstance(outcome, CbenchError):
            notes.append(f"The capacity of {task.label} is unknown: {outcome}.")
    return capacities, notes


def _simulate(task: CapacityTask, start: float | None) -> PointCapacity:
    levels, stride = LoadLevels(task.spec.workload), 1 + _PRECISION
    with task.choice.open(levels.workload, lambda _: None) as target:
        if not start:
            saturated = run_probe(target, levels.workload, lambda _: None, saturate=True).saturated_rate_per_s
            start, stride = _START_FRACTION * (saturated or levels.declared_level), 1.15
        search = CapacitySearch(target, levels, paired_options(levels), task.spec.options)
        search.run(start, stride)
    return PointCapacity(search.low.level if search.low else None, search.high.level if search.high else None, True)


def _measure_all(
    tasks: list[CapacityTask], folder: Path, budget_s: float | None, progress: Progress
) -> tuple[list[PointCapacity | None], list[str]]:
    """Each point gets an equal part of the time, and starts from the run that the sweep has made of it."""
    budget_s = budget_s or _MEASURED_PROBES * sum(task.spec.schedule.offered_s or 0 for task in tasks)
    note = f"Capacities were measured within a budget of {seconds(budget_s)}, which --capacity-time sets."
    progress.log(f"Measuring the capacity of {pluralize(len(tasks), 'point')}, for about {seconds(budget_s)}.")
    capacities, notes = list[PointCapacity | None](), [note]
    for task in tasks:
        try:
            capacities.append(_measure(task, folder, budget_s / len(tasks), progress))
        except CbenchError as error:
            capacities.append(None)
            notes.append(f"The capacity of {task.label} is unknown: {error}.")
    return capacities, notes


def _measure(task: CapacityTask, sweep_folder: Path, budget_s: float, progress: Progress) -> PointCapacity:
    levels, home = LoadLevels(task.spec.workload), sweep_folder / "capacity" / slug(task.label)
    attempt = len(list(home.glob("*"))) + 1  # a resumed sweep keeps its earlier probes
    with task.choice.open(levels.workload, progress.log) as target:
        size, deadline = levels.declared_size, time.monotonic() + budget_s
        options = SearchOptions(size, size, _MEASURED_PRECISION, paired=True, deadline=deadline)
        search = CapacitySearch(target, levels, options, task.spec.options, home / f"search-{attempt}", progress)
        search.study = (sweep_folder, "sweep")
        search.assume(levels.declared_level, LoadVerdict(task.met, significant=False))
        search.run(levels.declared_level * (_STRIDE if task.met else 1 / _STRIDE), _STRIDE)
    return PointCapacity(search.low.level if search.low else None, search.high.level if search.high else None, False)
