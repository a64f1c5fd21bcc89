"""Spreads one schedule over load workers on one clock, and merges their records."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from cbench.harness.client.load.driver import Job
from cbench.harness.client.load.worker import Worker
from cbench.harness.client.options import WORKER_REQUESTS_PER_S, WORKER_STREAMS, WORKER_TOKENS_PER_S
from cbench.harness.errors import CbenchError
from cbench.harness.results.records import RecordBatch
from cbench.harness.workload.schedule.dispatch import Shard
from cbench.harness.workload.schedule.schedule import Schedule

_MAX_SILENCE_S = 10.0  # a live worker reports ten times a second
_MAX_START_S = 120
_POLL_S = 0.2


def spare_cores() -> int:
    """Half of them, since a local server and this process need some too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // 2, 1)


def workers_needed(schedule: Schedule) -> int:
    if any(stream.concurrency_limit for stream in schedule.streams):  # only one process can enforce a limit exactly
        return 1
    if any(stream.session_labels and stream.segments for stream in schedule.streams):  # a turn repeats a response
        return 1
    _, outputs = schedule.lengths()
    if schedule.offered_s:
        load = (outputs.sum() / WORKER_TOKENS_PER_S + len(outputs) / WORKER_REQUESTS_PER_S) / schedule.offered_s
    else:
        load = sum(stream.concurrency or stream.sessions for stream in schedule.measured) / WORKER_STREAMS
    return min(max(math.ceil(load), 1), spare_cores())


def max_workers(schedule: Schedule) -> int | None:
    """Each worker needs a share of every concurrency limit and of every closed loop."""
    limits = [stream.concurrency_limit.size for stream in schedule.streams if stream.concurrency_limit]
    closed_loops = [stream.concurrency for stream in schedule.measured if stream.concurrency]
    return min(limits + closed_loops, default=None)


class WorkerPool:
    def __init__(self, job: Job, size: int, new_worker: Callable[[], Worker], lead_s: float) -> None:
        """Returns when every worker is ready. The first request will be due `lead_s` after `start`."""
        self.workers: list[Worker] = []
        self._lost: dict[int, str] = {}
        self._inbox: queue.Queue[tuple[int, RecordBatch | None]] = queue.Queue()
        self._lead_s = lead_s - job.schedule.start_s
        self._start_timed_out, started = False, threading.Event()
        threading.Thread(target=self._kill_all_unless, args=(started,), daemon=True).start()
        try:
            for _ in range(size):
                self.workers.append(new_worker())
            for number, worker in enumerate(self.workers):
                worker.load(replace(job, shard=Shard(number, size)))
            for worker in self.workers:
                worker.wait_until_ready()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                reason = f"it took over {_MAX_START_S:g} s" if self._start_timed_out else error
                raise CbenchError(f"a load worker could not start: {reason}") from error
            raise
        finally:
            started.set()

    @property
    def failure(self) -> str | None:
        if not self._lost:
            return None
        number, reason = next(iter(self._lost.items()))
        return f"load worker {number + 1} of {len(self.workers)} was lost: {reason}"

    def start(self) -> float:
        """Returns the monotonic time of the run's zero."""
        origin = time.monotonic() + self._lead_s
        for number, worker in enumerate(self.workers):
            with suppress(OSError):  # its reader will find that it is lost
                worker.start(origin)
            threading.Thread(target=self._read, args=(number, worker), daemon=True).start()
        return origin

    def batches(self) -> Iterator[RecordBatch | None]:
        """Until every worker has ended or frozen. Yields None when there has been no batch for a while."""
        in_flight = dict.fromkeys(range(len(self.workers)), 0)
        waited_s = 0.0  # time spent waiting here, so that suspending this process does not count against a worker
        last_batch_s = dict.fromkeys(in_flight, 0.0)
        while in_flight:
            began = time.monotonic()
            try:
                number, batch = self._inbox.get(timeout=_POLL_S)
            except queue.Empty:
                number, batch = -1, None
            waited_s += min(time.monotonic() - began, _POLL_S)
            if batch is None:
                in_flight.pop(number, None)
            elif number in in_flight:
                last_batch_s[number], in_flight[number] = waited_s, batch.in_flight or 0
                batch.in_flight = sum(in_flight.values())
            for frozen in [number for number in in_flight if waited_s - last_batch_s[number] > _MAX_SILENCE_S]:
                self._lost.setdefault(frozen, f"it froze, and reported nothing for {_MAX_SILENCE_S:g} s")
                self.workers[frozen].kill()
                del in_flight[frozen]
            yield batch

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _kill_all_unless(self, started: threading.Event) -> None:
        """Waits a second at a time, so that suspending this process does not use up the time."""
        if any(started.wait(1) for _ in range(_MAX_START_S)):
            return
        self._start_timed_out = True
        for worker in self.workers:
            worker.kill()

    def _read(self, number: int, worker: Worker) -> None:
        try:
            for batch in worker.batches():
                self._inbox.put((number, batch))
        except (OSError, ValueError) as error:
            self._lost.setdefault(number, str(error))
        finally:
            self._inbox.put((number, None))
