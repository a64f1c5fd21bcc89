"""Simulations side by side, on this machine's cores or on a Ray cluster.

A local worker is this module run as a program. Unlike multiprocessing's, it does not import the caller's script, and
when it is killed it takes only its own task with it.
"""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from cbench._checkout import child_environment, module_command
from cbench._processes import describe_exit
from cbench.harness.client.ray_worker import connect_to_ray
from cbench.harness.errors import CbenchError
from cbench.harness.results.folder import replacing
from cbench.harness.running.measure import RunResult, RunSpec, measure
from cbench.harness.running.progress import Progress
from cbench.harness.targets.base import Target

Value = TypeVar("Value")


class Workers:
    """Processes that start when they are first needed, and serve every batch of tasks until the block ends."""

    def __init__(self, count: int | None, ray: str | None = None) -> None:
        self._ray, self._stopped = ray, threading.Event()
        self._processes: list[subprocess.Popen[bytes] | None] = [None] * (count or os.cpu_count() or 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        for process in filter(None, self._processes):
            process.kill()
            process.wait()

    def run(self, tasks: Sequence[Callable[[], Value]]) -> Iterator[tuple[int, Value | CbenchError]]:
        """Each task's index and its value or error, as they end. Tasks must be picklable."""
        if self._ray:
            return _on_ray(tasks, self._ray)
        if min(len(self._processes), len(tasks)) <= 1:
            return enumerate(map(_attempt, tasks))
        todo, done = iter(list(enumerate(tasks))), queue.SimpleQueue[tuple[int, Value | CbenchError]]()

        def feed(slot: int) -> None:
            for index, task in todo:
                if self._stopped.is_set():
                    return
                process = self._processes[slot]
                if process is None or process.poll() is not None:
                    process = self._processes[slot] = _start_worker()
                done.put((index, _call(process, task)))

        threads = [threading.Thread(target=feed, args=[slot], daemon=True) for slot in range(len(self._processes))]
        for thread in threads[: len(tasks)]:
            thread.start()
        return (done.get() for _ in tasks)


def run_tasks(
    tasks: Sequence[Callable[[], Value]], workers: int | None, ray: str | None = None
) -> Iterator[tuple[int, Value | CbenchError]]:
    with Workers(workers, ray) as pool:
        yield from pool.run(tasks)


def measure_all(
    runs: Sequence[tuple[Target, RunSpec]], workers: int | None, ray: str | None
) -> Iterator[tuple[int, RunResult | CbenchError]]:
    if not ray:
        yield from run_tasks([partial(measure, *run, Progress()) for run in runs], workers)
        return
    for index, outcome in run_tasks([partial(_measure_remotely, *run) for run in runs], workers, ray):
        if isinstance(outcome, CbenchError):
            yield index, outcome
            continue
        (result, contents), folder = outcome, runs[index][1].out
        assert folder
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with replacing(folder / name) as path:
                path.write_bytes(content)
        yield index, replace(result, folder=folder)


def _attempt(task: Callable[[], Value]) -> Value | CbenchError:
    try:
        return task()
    except CbenchError as error:
        return error


def _measure_remotely(target: Target, spec: RunSpec) -> tuple[RunResult, dict[str, bytes]]:
    """The nodes may share no disk, so the run folder travels back with the result."""
    with tempfile.TemporaryDirectory() as folder:
        result = measure(target, replace(spec, out=Path(folder)), Progress())
        return result, {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _on_ray(tasks: Sequence[Callable[[], Value]], address: str) -> Iterator[tuple[int, Value | CbenchError]]:
    ray = connect_to_ray(address)
    remote = ray.remote(scheduling_strategy="SPREAD")(_attempt)
    pending = {remote.remote(task): index for index, task in enumerate(tasks)}
    while pending:
        [done], _ = ray.wait(list(pending))
        try:
            outcome = ray.get(done)
        except ray.exceptions.RayError as error:
            outcome = CbenchError(f"its Ray worker was lost: {str(error).strip().splitlines()[-1]}")
        yield pending.pop(done), outcome


def _start_worker() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        module_command(__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent
    )


def _call(process: "subprocess.Popen[bytes]", task: Callable[[], Value]) -> Value | CbenchError:
    assert process.stdin and process.stdout
    try:
        pickle.dump(task, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        return CbenchError(describe_exit("its worker", process.wait()))


def _serve() -> None:
    """Runs tasks from standard input, and ends as soon as the parent closes it."""
    results, tasks = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Callable[[], object]]()
    os.dup2(2, 1)  # a task's prints must not mix with the results

    def read_tasks() -> None:
        with suppress(Exception):
            while True:
                tasks.put(pickle.load(sys.stdin.buffer))
        os._exit(1)

    threading.Thread(target=read_tasks, daemon=True).start()
    while True:
        pickle.dump(_attempt(tasks.get()), results)
        results.flush()


if __name__ == "__main__":
    _serve()
