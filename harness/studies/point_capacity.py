"""The capacities of a sweep's points, found on one shared schedule so that they compare closely."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cbench.harness.errors import CbenchError
from cbench.harness.formatting import number, pluralize, seconds
from cbench.harness.results.folder import slug
from cbench.harness.results.studies import PointCapacity
from cbench.harness.studies.capacity_search import CapacitySearch, SearchOptions
from cbench.harness.studies.load_levels import LoadLevels
from cbench.harness.studies.measure import RunSpec
from cbench.harness.studies.parallel import run_tasks
from cbench.harness.studies.progress import Progress
from cbench.harness.targets.choice import TargetChoice

_PRECISION, _MEASURED_PRECISION = 0.015, 0.05
_STRIDE = 1.3
_MIN_REQUESTS, _MAX_REQUESTS, _TOKENS = 1500, 6000, 600_000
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
    return _measure_all(tasks, folder, budget_s, progress)


def _simulate_all(tasks: list[CapacityTask], progress: Progress) -> tuple[list[PointCapacity | None], list[str]]:
    progress.log(f"Simulating the capacity of {pluralize(len(tasks), 'point')}.")
    client, capacities, notes = tasks[0].choice.client, list[PointCapacity | None]([None] * len(tasks)), []
    for index, outcome in run_tasks([partial(_simulate, task) for task in tasks], client.workers, client.ray):
        if isinstance(outcome, CbenchError):
            notes.append(f"The capacity of {tasks[index].label} is unknown: {outcome}.")
        else:
            capacities[index] = outcome
            progress.log(f"{tasks[index].label}: capacity {number(outcome.rate_per_s)}/s")
    return capacities, notes


def _simulate(task: CapacityTask) -> PointCapacity:
    levels = LoadLevels(task.spec.workload)
    with task.choice.open(levels.workload, lambda _: None) as target:
        search = CapacitySearch(target, levels, paired_options(levels), task.spec.options)
        search.run(levels.declared_level * (_STRIDE if task.met else 1 / _STRIDE), _STRIDE)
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
            capacities.append(_measure(task, folder / "capacity", budget_s / len(tasks), progress))
        except CbenchError as error:
            capacities.append(None)
            notes.append(f"The capacity of {task.label} is unknown: {error}.")
    return capacities, notes


def _measure(task: CapacityTask, parent: Path, budget_s: float, progress: Progress) -> PointCapacity:
    levels, home = LoadLevels(task.spec.workload), parent / slug(task.label)
    attempt = len(list(home.glob("*"))) + 1  # a resumed sweep keeps its earlier probes
    with task.choice.open(levels.workload, progress.log) as target:
        size, deadline = levels.declared_size, time.monotonic() + budget_s
        options = SearchOptions(size, size, _MEASURED_PRECISION, paired=True, deadline=deadline)
        search = CapacitySearch(target, levels, options, task.spec.options, home / f"search-{attempt}", progress)
        search.assume(levels.declared_level, passed=task.met)
        search.run(levels.declared_level * (_STRIDE if task.met else 1 / _STRIDE), _STRIDE)
    return PointCapacity(search.low.level if search.low else None, search.high.level if search.high else None, False)
