"""A load worker: a process that only sends requests and timestamps responses.

It reads a job and then the run's zero from its standard input, and writes batches of records to its standard output.
It stops when the input ends, so it never outlives its parent.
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

import msgspec
import uvloop

from cbench._checkout import child_environment, module_command
from cbench._processes import describe_exit
from cbench.harness.client.load.driver import Driver, Job
from cbench.harness.results.records import RecordBatch

_READY = b"!"
_decode_batch = msgspec.msgpack.Decoder(RecordBatch).decode


class Worker(Protocol):
    """Each call may raise OSError, which means that the worker is lost."""

    clock_offset_s: float  # its monotonic clock minus ours

    def load(self, job: Job) -> None: ...

    def wait_until_ready(self) -> None: ...

    def start(self, origin: float) -> None: ...

    def batches(self) -> Iterator[RecordBatch]: ...

    def stop(self) -> None:
        """The worker reports its requests in flight as unfinished, and its batches end."""

    def kill(self) -> None:
        """Safe to call from another thread."""

    def close(self) -> None: ...


class LocalWorker:
    clock_offset_s = 0.0

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            module_command("cbench.harness.client.load.worker"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C goes only to the parent, which stops the workers cleanly
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def load(self, job: Job) -> None:
        self._send(job)

    def wait_until_ready(self) -> None:
        if self._output.read(1) != _READY:
            raise ChildProcessError(describe_exit("it", self._process.wait()))

    def start(self, origin: float) -> None:
        self._send(origin)

    def batches(self) -> Iterator[RecordBatch]:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield _decode_batch(pickle.load(self._output))
        returncode = self._process.wait()
        if returncode:
            raise ChildProcessError(describe_exit("it", returncode))

    def stop(self) -> None:
        with suppress(OSError):
            self._input.close()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self.stop()
        self._process.wait()
        self._output.close()

    def _send(self, message: object) -> None:
        pickle.dump(message, self._input)
        self._input.flush()


def _write(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os._exit(0)


async def _work(job: Job) -> None:
    with ThreadPoolExecutor(1) as writer:  # a parent that is slow to read must not block the event loop

        def emit(batch: RecordBatch) -> None:
            writer.submit(_write, pickle.dumps(msgspec.msgpack.encode(batch)))

        driver, loop = Driver(job, emit), asyncio.get_running_loop()
        loop.set_exception_handler(_crash)
        gc.freeze()
        gc.set_threshold(100_000, 100)  # a collection among thousands of streams would show as a stall
        _write(_READY)
        origin = pickle.load(sys.stdin.buffer)
        loop.add_reader(0, driver.stop)
        await driver.run(origin)


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """A bug in the client must not be recorded as a server's broken connection."""
    if not isinstance(context.get("exception"), OSError):
        loop.default_exception_handler(context)
        os._exit(1)


def _reserve_file_descriptors() -> None:
    """Linux stalls a threaded process for milliseconds each time its table of descriptors doubles."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with suppress(ValueError, OSError):
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, min(soft_limit, 1 << 16) - 1))


if __name__ == "__main__":
    _reserve_file_descriptors()
    with suppress(EOFError, pickle.UnpicklingError):  # the parent gave up before the start
        uvloop.run(_work(pickle.load(sys.stdin.buffer)))
