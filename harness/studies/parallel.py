"""Simulated runs side by side, on this machine's cores or on a Ray cluster."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

from cbench.harness.client.ray_worker import connect_to_ray
from cbench.harness.errors import CbenchError
from cbench.harness.results.folder import replacing
from cbench.harness.studies.measure import RunResult, RunSpec, measure
from cbench.harness.studies.progress import Progress
from cbench.harness.targets.base import Target

Task = tuple[Target, RunSpec]
Outcome = RunResult | CbenchError


def run_tasks(tasks: Sequence[Task], workers: int | None, ray: str | None) -> Iterator[tuple[int, Outcome]]:
    """Each task's number and outcome, as they end."""
    if ray:
        yield from _on_ray(tasks, ray)
    elif (workers := min(workers or os.cpu_count() or 1, len(tasks))) <= 1:
        yield from enumerate(map(_attempt, tasks))
    else:
        yield from _on_processes(tasks, workers)


def _attempt(task: Task) -> Outcome:
    try:
        return measure(*task, Progress())
    except CbenchError as error:
        return error


def _on_processes(tasks: Sequence[Task], workers: int) -> Iterator[tuple[int, Outcome]]:
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent) as pool:
        try:
            numbers = {pool.submit(_attempt, task): number for number, task in enumerate(tasks)}
            for future in as_completed(numbers):
                try:
                    yield numbers[future], future.result()
                except BrokenProcessPool:
                    yield numbers[future], CbenchError("its process was killed; the system may have run out of memory")
        except BaseException:
            for child in set(multiprocessing.active_children()) - others:  # --resume runs their points again
                child.kill()
            raise


def _follow_parent() -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _attempt_elsewhere(task: Task) -> tuple[Outcome, dict[str, bytes]]:
    """The nodes may share no disk, so the run folder travels back with the outcome."""
    with tempfile.TemporaryDirectory() as folder:
        outcome = _attempt((task[0], replace(task[1], out=Path(folder))))
        return outcome, {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _on_ray(tasks: Sequence[Task], address: str) -> Iterator[tuple[int, Outcome]]:
    ray = connect_to_ray(address)
    remote = ray.remote(scheduling_strategy="SPREAD")(_attempt_elsewhere)
    pending = {remote.remote(task): number for number, task in enumerate(tasks)}
    while pending:
        [done], _ = ray.wait(list(pending))
        number = pending.pop(done)
        try:
            outcome, contents = ray.get(done)
        except ray.exceptions.RayError as error:
            yield number, CbenchError(f"its Ray worker was lost: {str(error).strip().splitlines()[-1]}")
            continue
        folder = tasks[number][1].out
        assert folder
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with replacing(folder / name) as partial:
                partial.write_bytes(content)
        yield number, replace(outcome, folder=folder) if isinstance(outcome, RunResult) else outcome
