"""The HTTP process's handle on the engine's process."""

import asyncio
import socket
import sys
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import msgspec

from cbench._checkout import child_environment, module_command
from cbench._processes import describe_exit
from cbench.engine.core.errors import EngineError
from cbench.engine.core.outputs import Finished, TokenOutput
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.server.ipc import Failed, FrameDecoder, Launch, Ready, Update, frame
from cbench.engine.server.metrics import Metrics, StepLog

_READ_BYTES = 1 << 16


class OutputHandler(Protocol):
    """Called from the event loop, and never blocks, so a slow client holds up no other."""

    def on_output(self, tokens: list[int], finished: Finished | None) -> None: ...

    def flush(self) -> None:
        """Follows the outputs that came in one read: one step's, or several if this process has fallen behind."""

    def on_failure(self, error: EngineError) -> None: ...


class EngineClient:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.metrics, self.step_log = Metrics(), StepLog()
        self.ready: asyncio.Future[Ready] = asyncio.Future()
        self.failure: asyncio.Future[EngineError] = asyncio.Future()
        self._writer = writer
        self._handlers: dict[int, OutputHandler] = {}
        self._unflushed: set[int] = set()
        self._stopped: set[int] = set()
        self._cancelled: dict[int, str] = {}

    async def wait_until_ready(self) -> None:
        """Returns once the model is loaded and warm."""
        await asyncio.wait([self.ready, self.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if self.failure.done():
            raise self.failure.result()

    def submit(self, submit: Submit, handler: OutputHandler) -> None:
        if self.failure.done():
            raise self.failure.result()
        self._handlers[submit.id] = handler
        self._writer.write(frame(submit))

    def stop(self, request_id: int) -> None:
        """Ends a request that has reached a stop string. The scheduler knows only of stop tokens."""
        if self._send_cancel(request_id):
            self._stopped.add(request_id)

    def cancel(self, request_id: int, client_id: str) -> None:
        """Ends a request whose client has disconnected. Its stats go to the step log, under `client_id`."""
        if request_id not in self._stopped and self._send_cancel(request_id):
            self._cancelled[request_id] = client_id

    async def listen(self, reader: asyncio.StreamReader, process: asyncio.subprocess.Process) -> None:
        try:
            error = await self._read(reader) or EngineError(describe_exit("the model's process", await process.wait()))
        except Exception as bug:  # otherwise every request would hang
            traceback.print_exc()
            error = EngineError(f"the server failed: {type(bug).__name__}: {bug}")
        self.failure.set_result(error)
        for handler in self._handlers.values():
            handler.on_failure(error)

    async def _read(self, reader: asyncio.StreamReader) -> EngineError | None:
        """Reads until the engine reports a failure or closes the socket."""
        decoder: FrameDecoder[Ready | Failed | Update] = FrameDecoder(Ready | Failed | Update)
        with suppress(ConnectionError):
            while data := await reader.read(_READ_BYTES):
                for message in decoder.feed(data):
                    if isinstance(message, Update):
                        self._deliver(message)
                    elif isinstance(message, Ready):
                        self.metrics.kv_tokens = message.limits.kv_tokens
                        self.ready.set_result(message)
                    else:
                        return message.as_error()
                for request_id in self._handlers.keys() & self._unflushed:
                    self._handlers[request_id].flush()
                self._unflushed.clear()
                await asyncio.sleep(0)  # `read` does not yield while it has data
        return None

    def _deliver(self, update: Update) -> None:
        """A request's last tokens and its end come in one update, and go to its handler in one call."""
        finished = {output.id: output for output in update.outputs if isinstance(output, Finished)}
        last_tokens: dict[int, list[int]] = {request_id: [] for request_id in finished}
        for output in update.outputs:
            if isinstance(output, TokenOutput):
                if output.id in finished:
                    last_tokens[output.id] += output.tokens
                else:
                    self._handlers[output.id].on_output(output.tokens, None)
                    self._unflushed.add(output.id)
        for request_id, output in finished.items():
            self._finish(output, last_tokens[request_id])
        if update.step:
            self.step_log.add_step(update.step)
            self.metrics.count_step(update.step)
        if not self._handlers:
            self.metrics.reset_gauges()

    def _finish(self, finished: Finished, tokens: list[int]) -> None:
        if finished.id in self._stopped:
            self._stopped.remove(finished.id)
            finished.reason, finished.stats.cancel_to_release_s = "stop", None
        if finished.id in self._cancelled:
            self.step_log.add_cancelled(self._cancelled.pop(finished.id), finished.stats)
        self.metrics.count_request(finished.reason, finished.stats)
        self._handlers.pop(finished.id).on_output(tokens, finished)

    def _send_cancel(self, request_id: int) -> bool:
        is_running = request_id in self._handlers and not self.failure.done()
        if is_running:
            self._writer.write(frame(Cancel(request_id, time.monotonic())))
        return is_running


@asynccontextmanager
async def start_engine(launch: Launch) -> AsyncIterator[EngineClient]:
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        process = await asyncio.create_subprocess_exec(
            *module_command("cbench.engine.server.worker"),
            str(child_socket.fileno()),
            msgspec.json.encode(launch),
            env=child_environment(),
            pass_fds=[child_socket.fileno()],
            stdin=asyncio.subprocess.PIPE,
            stdout=sys.stderr,
            start_new_session=True,  # Ctrl-C is for this process alone
        )
    reader, writer = await asyncio.open_connection(sock=parent_socket)
    engine = EngineClient(writer)
    listener = asyncio.create_task(engine.listen(reader, process))
    try:
        yield engine
    finally:
        listener.cancel()
        writer.close()
        with suppress(ProcessLookupError):
            process.kill()  # it has nothing to save
        await process.wait()
