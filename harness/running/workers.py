"""Simulations side by side, on this machine's cores or on a Ray cluster."""

import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from loky import ProcessPoolExecutor

from cbench._checkout import child_environment
from cbench._processes import become_worker
from cbench.harness.errors import CbenchError
from cbench.harness.results.folder import replacing
from cbench.harness.running.measure import RunResult, RunSpec, measure
from cbench.harness.running.progress import Progress
from cbench.harness.targets.base import Target

Key = TypeVar("Key")
Value = TypeVar("Value")
Queue = list[tuple[Key, Callable[[], Value]]]  # tasks under their keys, from the first to start
# Otherwise glibc returns each long prompt's memory to the system, and the next prompt takes page faults to get it back.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


class Workers:
    """Processes that start when they are first needed, and serve every batch of tasks until the block ends.

    Unlike multiprocessing, loky does not import the caller's script. A pool fails all its tasks when one process is
    killed, so each process has a pool of its own.
    """

    def __init__(self, count: int | None, ray: str | None = None) -> None:
        self._count, self._ray, self._pools = count or os.cpu_count() or 1, ray, list[ProcessPoolExecutor]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools:
            pool.shutdown(kill_workers=True)

    def run(self, todo: Queue[Key, Value]) -> Iterator[tuple[Key, Value | CbenchError]]:
        """Each task's key and its value or error, as they end. Tasks must be picklable.

        A task leaves the queue as it starts, and the caller may add more between two results.
        """
        while todo:
            if self._ray:
                yield from _on_ray(todo, self._ray)
            elif min(self._count, len(todo)) > 1:
                yield from self._on_this_machine(todo)
            else:
                key, task = todo.pop(0)
                yield key, _attempt(task)

    def _on_this_machine(self, todo: Queue[Key, Value]) -> Iterator[tuple[Key, Value | CbenchError]]:
        idle = list(self._pools)
        running: dict[Future[Value | CbenchError], tuple[Key, Executor]] = {}
        while todo or running:
            if todo and len(running) < self._count:
                pool = idle.pop() if idle else self._new_pool()
                try:
                    running[pool.submit(_attempt, todo[0][1])] = todo[0][0], pool
                    del todo[0]
                except BrokenProcessPool:  # its process was killed, so another takes its place
                    self._pools.remove(pool)
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key, pool = running.pop(future)
                idle.append(pool)
                yield key, _outcome(future)

    def _new_pool(self) -> ProcessPoolExecutor:
        warnings.filterwarnings("ignore", "A worker was restarted")  # loky's way to return a large run's memory
        # A safe path keeps the user's own numpy.py out of the worker.
        environment = child_environment() | {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"} | _KEEP_MEMORY
        self._pools.append(ProcessPoolExecutor(1, initializer=become_worker, initargs=(os.getpid(),), env=environment))
        return self._pools[-1]


def run_tasks(
    tasks: Sequence[Callable[[], Value]], workers: int | None, ray: str | None = None
) -> Iterator[tuple[int, Value | CbenchError]]:
    with Workers(workers, ray) as pool:
        yield from pool.run(list(enumerate(tasks)))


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


def _outcome(future: "Future[Value | CbenchError]") -> Value | CbenchError:
    try:
        return future.result()
    except BrokenProcessPool as error:
        killer = re.search(r"\{(SIG\w+)", str(error))
        how = f"was killed by {killer[1]}" if killer else "ended"
        return CbenchError(f"its worker {how}; the system may have run out of memory")


def _measure_remotely(target: Target, spec: RunSpec) -> tuple[RunResult, dict[str, bytes]]:
    """The nodes may share no disk, so the run folder travels back with the result."""
    with tempfile.TemporaryDirectory() as folder:
        result = measure(target, replace(spec, out=Path(folder)), Progress())
        return result, {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _on_ray(todo: Queue[Key, Value], address: str) -> Iterator[tuple[Key, Value | CbenchError]]:
    from cbench.harness.client.load.ray_worker import connect_to_ray  # it imports the HTTP client

    ray = connect_to_ray(address)
    remote = ray.remote(scheduling_strategy="SPREAD")(_attempt)
    pending: dict[object, Key] = {}
    while todo or pending:
        pending |= {remote.remote(task): key for key, task in todo}
        todo.clear()
        [done], _ = ray.wait(list(pending))
        try:
            outcome = ray.get(done)
        except ray.exceptions.RayError as error:
            outcome = CbenchError(f"its Ray worker was lost: {str(error).strip().splitlines()[-1]}")
        yield pending.pop(done), outcome
