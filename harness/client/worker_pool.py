"""Spreads one schedule over workers on one clock, and merges what they report."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from cbench.harness.client.driver import Job
from cbench.harness.client.worker import Worker
from cbench.harness.errors import CbenchError
from cbench.harness.results.records import RecordBatch
from cbench.harness.workload.schedule.dispatch import Shard
from cbench.harness.workload.schedule.schedule import Schedule

# What one worker is trusted to measure. benchmarks/client.py shows the margin.
WORKER_TOKENS_PER_S, WORKER_REQUESTS_PER_S, WORKER_STREAMS = 25_000, 1_000, 500


def spare_cores() -> int:
    """Half, since a local server and this process need some too."""
    return max((len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) // 2, 1)


def workers_needed(schedule: Schedule) -> int:
    if any(stream.concurrency_limit for stream in schedule.streams):  # only one process can hold a cap exactly
        return 1
    outputs = schedule.lengths()[1]
    if span := schedule.offered_s:
        load = max(outputs.sum() / WORKER_TOKENS_PER_S, len(outputs) / WORKER_REQUESTS_PER_S) / span
    else:
        load = sum(stream.concurrency or stream.sessions for stream in schedule.measured) / WORKER_STREAMS
    return min(max(math.ceil(load), 1), spare_cores())


def max_workers(schedule: Schedule) -> float:
    """Each worker needs a share of every cap, and a user of every closed loop."""
    shares = [s.concurrency_limit.size for s in schedule.streams if s.concurrency_limit] + [
        s.concurrency for s in schedule.measured if s.concurrency
    ]
    return min(shares, default=math.inf)


class WorkerPool:
    def __init__(self, job: Job, size: int, hire: Callable[[], Worker], lead_s: float) -> None:
        """Returns with every worker ready. The first arrival will come `lead_s` after the start."""
        self.workers: list[Worker] = []
        self.lost: list[str] = []
        self._inbox: queue.Queue[tuple[int, RecordBatch | None]] = queue.Queue()
        try:
            self.workers += (hire() for _ in range(size))
            for number, worker in enumerate(self.workers):
                worker.load(replace(job, shard=Shard(number, size)))
            for worker in self.workers:
                worker.wait_until_ready()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise CbenchError(f"a load worker could not start: {error}") from error
            raise
        self._lead_s = lead_s - job.schedule.start_s

    def start(self) -> float:
        """Gives the monotonic time of the run's zero."""
        origin = time.monotonic() + self._lead_s
        for number, worker in enumerate(self.workers):
            with suppress(OSError):  # its reader will find that it is lost
                worker.start(origin)
            threading.Thread(target=self._read, args=(number, worker), daemon=True).start()
        return origin

    def batches(self) -> Iterator[RecordBatch | None]:
        """Until every worker has ended. None comes when there has been no batch for a while."""
        in_flight = dict.fromkeys(range(len(self.workers)), 0)
        while in_flight:
            try:
                number, batch = self._inbox.get(timeout=0.2)
            except queue.Empty:
                yield None
                continue
            if batch is None:
                del in_flight[number]
            else:
                in_flight[number] = batch.in_flight or 0
                batch.in_flight = sum(in_flight.values())
            yield batch

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def _read(self, number: int, worker: Worker) -> None:
        try:
            for batch in worker.batches():
                self._inbox.put((number, batch))
        except (OSError, ValueError) as error:
            self.lost.append(f"load worker {number + 1} of {len(self.workers)} was lost: {error}")
        finally:
            self._inbox.put((number, None))
