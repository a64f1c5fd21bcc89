"""A load worker: a process that does nothing but send and stamp.

It reads a job and then the run's zero from its standard input, and writes batches. It stops when the input ends, so it
never outlives its parent.
"""

import asyncio
import fcntl
import gc
import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

import uvloop

from cbench._checkout import child_environment, module_command
from cbench.harness.client.driver import Driver, Job
from cbench.harness.results.journal import pack, unpack
from cbench.harness.results.records import RecordBatch


class Worker(Protocol):
    """Each call may raise OSError, which means that the worker is lost."""

    clock_offset_s: float  # its monotonic clock less ours

    def load(self, job: Job) -> None: ...

    def wait_until_ready(self) -> None: ...

    def start(self, origin: float) -> None: ...

    def batches(self) -> Iterator[RecordBatch]: ...

    def stop(self) -> None:
        """It reports what is in flight as unfinished, and its batches end."""

    def close(self) -> None: ...


class LocalWorker:
    clock_offset_s = 0.0

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            module_command("cbench.harness.client.worker"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent, which stops it in good order
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def load(self, job: Job) -> None:
        self._tell(job)

    def wait_until_ready(self) -> None:
        if not self._output.read(1):
            raise ChildProcessError(f"it ended with code {self._process.wait()}")

    def start(self, origin: float) -> None:
        self._tell(origin)

    def batches(self) -> Iterator[RecordBatch]:
        yield from unpack(self._output)
        if code := self._process.wait():
            raise ChildProcessError(f"it ended with code {code}")

    def stop(self) -> None:
        with suppress(OSError):
            self._input.close()

    def close(self) -> None:
        self.stop()
        self._process.kill()
        self._process.wait()
        self._output.close()

    def _tell(self, message: object) -> None:
        pickle.dump(message, self._input)
        self._input.flush()


def _write(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os._exit(0)


async def _work(job: Job) -> None:
    with ThreadPoolExecutor(1) as writer:  # a parent that is slow to read must not hold up the loop

        def emit(batch: RecordBatch) -> None:
            writer.submit(_write, pack(batch))

        driver, loop = Driver(job, emit), asyncio.get_running_loop()
        loop.set_exception_handler(_crash)
        gc.freeze()
        gc.set_threshold(100_000, 100)  # a collection among thousands of streams would show as a stall
        _write(b"!")
        origin = pickle.load(sys.stdin.buffer)
        loop.add_reader(0, driver.stop)
        await driver.run(origin)


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """A fault of ours must not pass for a server's broken connection."""
    if not isinstance(context.get("exception"), OSError):
        loop.default_exception_handler(context)
        os._exit(1)


def _make_room_for_sockets() -> None:
    """Linux stalls a process that has threads for milliseconds each time its table of descriptors doubles."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with suppress(ValueError, OSError):
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 16) - 1))


if __name__ == "__main__":
    _make_room_for_sockets()
    with suppress(EOFError, pickle.UnpicklingError):  # the parent gave up before the start
        uvloop.run(_work(pickle.load(sys.stdin.buffer)))
