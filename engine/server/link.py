"""The HTTP process's hold on the model's process."""

import asyncio
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from cbench._checkout import child_environment, module_command
from cbench.engine.core.errors import EngineError
from cbench.engine.core.outputs import Finished, TokenOutput
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.server.metrics import Metrics
from cbench.engine.server.step_log import StepLog
from cbench.engine.server.wire import Failed, Launch, Ready, Unframer, Update, frame


class Generation:
    """One request's outputs. They gather here while its reader is slow, so nobody else waits."""

    def __init__(self, request_id: int) -> None:
        self.id = request_id
        self.tokens: list[int] = []
        self.finished: Finished | None = None
        self.failure: EngineError | None = None
        self.abandoned_as: str | None = None  # the client's name for it, once the client has left
        self.has_news = asyncio.Event()

    async def take(self) -> list[int]:
        """Wait for tokens or the end."""
        await self.has_news.wait()
        if self.failure:
            raise self.failure
        if not self.finished:
            self.has_news.clear()
        tokens, self.tokens = self.tokens, []
        return tokens


class EngineLink:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.metrics, self.log = Metrics(), StepLog()
        self.ready: asyncio.Future[Ready] = asyncio.Future()
        self.failure: asyncio.Future[EngineError] = asyncio.Future()
        self._writer = writer
        self._generations: dict[int, Generation] = {}

    def submit(self, submit: Submit) -> Generation:
        if self.failure.done():
            raise self.failure.result()
        generation = self._generations[submit.id] = Generation(submit.id)
        self._writer.write(frame(submit))
        return generation

    def cancel(self, generation: Generation) -> None:
        if generation.id in self._generations and not self.failure.done():
            self._writer.write(frame(Cancel(generation.id, time.monotonic())))

    async def listen(self, reader: asyncio.StreamReader, process: asyncio.subprocess.Process) -> None:
        messages: Unframer[Ready | Failed | Update] = Unframer(Ready | Failed | Update)
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                for message in messages.feed(data):
                    if isinstance(message, Update):
                        self._deliver(message)
                    elif isinstance(message, Ready):
                        self.metrics.kv_tokens = message.limits.kv_tokens
                        self.ready.set_result(message)
                    else:
                        self._fail(message.as_error())
                        return
        self._fail(EngineError(describe_exit("the model's process", await process.wait())))

    def _deliver(self, update: Update) -> None:
        for output in update.outputs:
            generation = self._generations[output.id]
            if isinstance(output, TokenOutput):
                generation.tokens += output.tokens
            else:
                del self._generations[output.id]
                generation.finished = output
                self.metrics.count_request(output)
                if generation.abandoned_as is not None:
                    self.log.add_abandoned(generation.abandoned_as, output.stats)
            generation.has_news.set()
        if update.step:
            self.log.add_step(update.step)
            self.metrics.count_step(update.step)
        if not self._generations:
            self.metrics.go_idle()

    def _fail(self, error: EngineError) -> None:
        self.failure.set_result(error)
        for generation in self._generations.values():
            generation.failure = error
            generation.has_news.set()


def describe_exit(who: str, code: int) -> str:
    if code >= 0:
        return f"{who} exited with code {code}"
    hint = "; the system may have run out of memory" if code == -signal.SIGKILL else ""
    return f"{who} was killed by {signal.Signals(-code).name}{hint}"


@asynccontextmanager
async def start_engine(launch: Launch) -> AsyncIterator[EngineLink]:
    """Yields once the model is warm."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *module_command("cbench.engine.server.worker"),
            str(theirs.fileno()),
            msgspec.json.encode(launch),
            env=child_environment(),
            pass_fds=[theirs.fileno()],
            stdin=asyncio.subprocess.PIPE,
            stdout=sys.stderr,
            start_new_session=True,  # Ctrl-C is for this process alone
        )
    reader, writer = await asyncio.open_connection(sock=ours)
    link = EngineLink(writer)
    listening = asyncio.create_task(link.listen(reader, process))
    try:
        await asyncio.wait([link.ready, link.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if link.failure.done():
            raise link.failure.result()
        yield link
    finally:
        listening.cancel()
        writer.close()
        with suppress(ProcessLookupError):
            process.kill()  # it holds nothing that outlives it
        await process.wait()
