"""Workers on a Ray cluster. An actor holds an ordinary local worker, and Ray carries its batches."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cbench.harness.client.load.driver import Job
from cbench.harness.client.load.worker import LocalWorker
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.results.records import RecordBatch

_PLACEMENT_S = 60.0
_CLOCK_SAMPLES = 20


def connect_to_ray(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise BadInput("--ray needs the ray extra; install it with: pip install '.[ray]'") from error
    if not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise CbenchError(f"no Ray cluster answers at {address}: {error}") from error
    return ray


def ray_nodes(address: str) -> int:
    return sum(node["Alive"] and "CPU" in node["Resources"] for node in connect_to_ray(address).nodes())


class _Actor(LocalWorker):
    def clock(self) -> float:
        return time.monotonic()

    def next_batch(self) -> RecordBatch | None:
        return next(self.batches(), None)


class RayWorker:
    def __init__(self, address: str) -> None:
        self._ray = connect_to_ray(address)
        actor = self._ray.remote(num_cpus=1, max_concurrency=2, scheduling_strategy="SPREAD")(_Actor)
        self._actor = actor.remote()
        self.clock_offset_s = 0.0

    def load(self, job: Job) -> None:
        self._loaded = self._actor.load.remote(job)

    def wait_until_ready(self) -> None:
        """The clock offset is from the sample with the shortest round trip, and is exact to half of that trip."""
        with self._lost_as_os_error():
            if not self._ray.wait([self._loaded], timeout=_PLACEMENT_S)[0]:
                raise CbenchError("the Ray cluster has no free CPU for a load worker; lower --workers, or add nodes")
            self._ray.get([self._loaded, self._actor.wait_until_ready.remote()])
            samples = []
            for _ in range(_CLOCK_SAMPLES):
                sent, remote, received = time.monotonic(), self._ray.get(self._actor.clock.remote()), time.monotonic()
                samples.append((received - sent, remote - (sent + received) / 2))
            self.clock_offset_s = min(samples)[1]

    def start(self, origin: float) -> None:
        self._actor.start.remote(origin + self.clock_offset_s)

    def batches(self) -> Iterator[RecordBatch]:
        with self._lost_as_os_error():
            while batch := self._ray.get(self._actor.next_batch.remote()):
                yield batch

    def stop(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        self._ray.wait([self._actor.kill.remote()], timeout=1)  # a frozen worker would outlive its actor
        self.close()

    def close(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._actor)

    @contextmanager
    def _lost_as_os_error(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise ConnectionError(str(error).strip().splitlines()[0]) from error
