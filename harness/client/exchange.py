"""One request, from its send to its record."""

import asyncio
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from cbench.harness.client.connection import Connection, ConnectionPool
from cbench.harness.client.event_stream import EventStream
from cbench.harness.client.response import Response
from cbench.harness.results.records import BROKEN, CLIENT_FAULT, UNREACHABLE, Outcome, Record
from cbench.harness.workload.schedule.dispatch import WorkloadRequest

_OWN_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
_REJECTIONS = {"429", "503", "queue_full", "cache_full", "cache_too_small", "deadline"}
_STALE_WITHIN_S = 0.25  # a kept connection that closes this soon, and in silence, was closing before we wrote
_MAX_ERROR_BYTES, _MAX_MESSAGE = 1 << 16, 400
_LINGER_S = 2.0


@dataclass
class Shared:
    """What the exchanges of one worker share."""

    loop: asyncio.AbstractEventLoop
    origin: float  # the monotonic time of the run's zero
    timeout_s: float
    on_end: Callable[["Exchange"], None]
    heard: float = 0.0  # when the server last sent a byte


class Exchange:
    def __init__(
        self, shared: Shared, pool: ConnectionPool, request: WorkloadRequest, record: Record, data: bytes
    ) -> None:
        self.request, self.record, self.response = request, record, Response()
        self.status: int | None = None
        self._shared, self._pool, self._data = shared, pool, data
        self._events = EventStream()
        self._whole: bytearray | None = bytearray()  # the body, until it proves to be an event stream
        self._connection: Connection | None = None
        self._pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        self._may_be_stale = self._is_over = False
        self._cancel_at_tokens = request.stream.cancel_after_tokens if request.cancels else None

    def begin(self) -> None:
        shared, stream = self._shared, self.request.stream
        if connection := self._pool.take_idle():
            self._may_be_stale = True
            self._send(connection)
        else:
            self._pending.append(shared.loop.create_task(self._connect()))
        self._pending.append(shared.loop.call_later(shared.timeout_s, self._time_out))
        if stream.cancel_after_s and self.request.cancels:
            self._pending.append(shared.loop.call_later(stream.cancel_after_s, self.end, "cancelled"))

    def on_status(self, status: int) -> None:
        self.status, self._data = status, b""
        self._shared.heard = monotonic()

    def on_body(self, data: bytes, stamp: float) -> None:
        shared, response = self._shared, self.response
        shared.heard = stamp
        if self._whole is not None and len(self._whole) < _MAX_ERROR_BYTES * (1 if self.status != 200 else 1024):
            self._whole += data
        if self.status != 200:
            return
        for kind, event in self._events.feed(data):
            self._whole = None
            response.add(kind, event, stamp - shared.origin)
            if response.is_done:
                self._conclude(None)
                return
        if self._cancel_at_tokens and response.count >= self._cancel_at_tokens and not response.finish_reason:
            self.end("cancelled")

    def on_end(self, problem: str | None) -> None:
        connection, self._connection = self._connection, None
        assert connection and self.record.sent_s is not None
        if self.status is None and self._may_be_stale and self._now() - self.record.sent_s < _STALE_WITHIN_S:
            self._may_be_stale = False
            self._pending.append(self._shared.loop.create_task(self._connect()))
            return
        time = connection.stamp - self._shared.origin
        if self.status == 200 and self._whole and self._whole.lstrip().startswith(b"{"):  # it did not stream
            self.response.add(b"", bytes(self._whole), time)
        elif self.status == 200 and not problem:
            for kind, event in self._events.end():
                self.response.add(kind, event, time)
        self._conclude(problem)

    def end(self, outcome: Outcome, error: str | None = None, code: str | None = None) -> None:
        if self._is_over:
            return
        self._is_over, record = True, self.record
        record.ended_s = self._now()
        for pending in self._pending:
            pending.cancel()
        self._pending = []
        if connection := self._connection:
            self._connection = connection.listener = None
            if outcome != "ok":  # closing is what tells the server to stop
                connection.close()
            else:  # the response's last bytes may be yet to come
                self._shared.loop.call_later(_LINGER_S, connection.close_if_unfinished)
        self.response.fill(record)
        record.outcome, record.code = outcome, code or record.code
        record.error = error and self._pool.address.redact(error)[:_MAX_MESSAGE]
        self._shared.on_end(self)

    def _conclude(self, problem: str | None) -> None:
        response = self.response
        if self.status is None:
            self.end("error", f"{problem or 'the connection closed'} before any answer", BROKEN)
        elif self.status != 200:
            response.fail(bytes(self._whole or b""))
            is_rejected = _REJECTIONS & {str(self.status), response.code}
            self.end("rejected" if is_rejected else "error", f"HTTP {self.status}: {response.error}".removesuffix(": "))
        elif response.error is not None:
            self.end(
                "rejected" if response.code in _REJECTIONS else "error", response.error or "an error with no message"
            )
        elif response.ended_well and response.times:
            self.end("ok")
        elif response.finish_reason:
            self.end(
                "error", f"finish_reason was {response.finish_reason!r}{'' if response.times else ' and no token'}"
            )
        elif problem:
            self.end("error", f"{problem} in mid-reply", BROKEN)
        else:
            self.end("error", f"the stream ended without {'a finish reason' if response.times else 'a token'}")

    async def _connect(self) -> None:
        try:
            connection = await self._pool.connect()
        except OSError as error:
            reason = describe_os_error(error)
            if error.errno in _OWN_ERRNOS:
                self.end("unfinished", f"the client could not open a connection: {reason}", CLIENT_FAULT)
            else:
                self.end("error", f"could not connect: {reason}", UNREACHABLE)
        else:
            if connection.transport.is_closing():
                self.end("error", "the connection closed before any answer", BROKEN)
            else:
                self._send(connection)

    def _send(self, connection: Connection) -> None:
        self._connection = connection
        # Before the write, which on loopback may hand the core to the server until it has answered.
        self.record.sent_s = self._now()
        connection.send(self, self._data)

    def _time_out(self) -> None:
        if self.response.ended_well and self.response.times:  # only the end marker is missing
            self.end("ok")
        else:
            self.end("timeout", f"no complete reply within the timeout of {self._shared.timeout_s:g} s")

    def _now(self) -> float:
        return monotonic() - self._shared.origin


def describe_os_error(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    is_plain = type(error).__module__ == "builtins" and error.errno and error.errno > 0
    return (
        os.strerror(error.errno) if is_plain and error.errno else error.strerror or str(error) or type(error).__name__
    )
