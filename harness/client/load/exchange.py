"""One request, from its send to its record."""

import asyncio
import errno
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from cbench.harness.client.http.connection import Connection, ConnectionPool
from cbench.harness.client.http.fetch import describe_os_error
from cbench.harness.client.http.redaction import Redactor
from cbench.harness.client.http.sse import MAX_EVENT_BYTES, EventTooLarge, SseParser
from cbench.harness.client.protocol.apis.adapter import Parts
from cbench.harness.client.protocol.response import NORMAL_FINISH_REASONS, Response, is_buffered
from cbench.harness.results.records import BROKEN, CLIENT_FAULT, UNREACHABLE, Outcome, Record
from cbench.harness.workload.schedule.request import WorkloadRequest

_CLIENT_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
# HTTP statuses and error codes by which a server sheds load.
_REJECTIONS = {
    *("429", "503", "529", "overloaded", "overloaded_error", "rate_limit_exceeded", "rate_limit_error"),
    *("queue_full", "cache_full", "cache_too_small", "deadline"),
}
_RESEND_WITHIN_S = 0.25  # a reused connection that closes this soon may have been closing before we wrote
_MAX_ERROR_BYTES = 1 << 16
_MAX_MESSAGE_CHARS, _MAX_CODE_CHARS = 400, 100
_MAX_TEXT_BYTES = 2 * MAX_EVENT_BYTES
_MAX_EXTRA_EVENTS = 100_000  # beyond the tokens that the request asked for
_LINGER_S = 2.0


@dataclass
class ExchangeContext:
    """What all the exchanges of one load worker share."""

    loop: asyncio.AbstractEventLoop
    origin: float  # the monotonic time of the run's zero
    timeout_s: float
    response_type: type[Response]
    on_end: Callable[["Exchange"], None]
    last_received: float = 0.0  # when the server last sent a byte


class Exchange:
    def __init__(
        self, context: ExchangeContext, pool: ConnectionPool, request: WorkloadRequest, record: Record, data: Parts
    ) -> None:
        self.request, self.record, self.response = request, record, context.response_type()
        self.status: int | None = None
        self._context, self._pool, self._data = context, pool, data
        self._sse = SseParser()
        self._body: bytearray | None = bytearray()  # None once it proves to be an event stream
        self._connection: Connection | None = None
        self._pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        self._is_reused = self._has_first_token = self._has_ended = False
        self._cancel_at_tokens = request.stream.cancel_after_tokens if request.cancels else None
        self._max_events = record.asked_output_tokens + _MAX_EXTRA_EVENTS

    def begin(self) -> None:
        context, stream = self._context, self.request.stream
        connection = self._pool.take_idle()
        if connection:
            self._is_reused = True
            self._send(connection)
        else:
            self._pending.append(context.loop.create_task(self._connect()))
        self._pending.append(context.loop.call_later(context.timeout_s, self._time_out))
        if stream.cancel_after_s and self.request.cancels:
            self._pending.append(context.loop.call_later(stream.cancel_after_s, self.end, "cancelled"))

    def on_status(self, status: int) -> None:
        self.status, self._data = status, []
        self._context.last_received = monotonic()

    def on_body(self, data: bytes, timestamp: float) -> None:
        context, response = self._context, self.response
        context.last_received = timestamp
        if self._body is not None:
            self._body += data
            if self.status != 200:
                return self._conclude(None) if len(self._body) > _MAX_ERROR_BYTES else None
            if len(self._body) > response.max_body_bytes:
                return self.end("error", str(EventTooLarge(response.max_body_bytes)))
            if not response.is_streamed:
                return None
        try:
            events = self._sse.feed(data)
        except EventTooLarge as error:
            return self.end("error", str(error))
        for kind, event in events:
            self._body = None
            response.add_event(kind, event, timestamp - context.origin)
            if response.is_done:
                return self._conclude(None)
        if not self._has_first_token and response.times and self._connection:
            self._has_first_token = True
            self._connection.on_first_token()
        if self._cancel_at_tokens and response.num_tokens >= self._cancel_at_tokens and not response.finish_reason:
            self.end("cancelled")
        elif len(response.times) > self._max_events or len(response.text) > _MAX_TEXT_BYTES:
            self.end("error", "the response ran far past max_tokens, and was cut off")
        return None

    def on_end(self, error: str | None) -> None:
        connection, self._connection = self._connection, None
        assert connection and self.record.sent_s is not None
        if self.status is None and self._is_reused and self._now() - self.record.sent_s < _RESEND_WITHIN_S:
            self._is_reused, self.record.resent = False, True
            self._pending.append(self._context.loop.create_task(self._connect()))
            return
        time = connection.timestamp - self._context.origin
        if self.status == 200 and not self.response.is_streamed:
            if not error:
                self.response.add_body(bytes(self._body or b""), time)
        elif self.status == 200 and self._body and self._body.lstrip().startswith(b"{"):
            self.record.buffered = True  # the server ignored `stream`
            self.response.add_body(bytes(self._body), time)
        elif self.status == 200 and not error:
            for kind, event in self._sse.end():
                self.response.add_event(kind, event, time)
        self._conclude(error)

    def end(self, outcome: Outcome, error: str | None = None, code: str | None = None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        record, response = self.record, self.response
        record.ended_s = self._now()
        for pending in self._pending:
            pending.cancel()
        self._pending = []
        connection, self._connection = self._connection, None
        if connection and outcome == "ok":  # the last bytes may still come, and then the connection can be reused
            connection.handler = None
            self._context.loop.call_later(_LINGER_S, connection.close_if_incomplete)
        elif connection:  # closing is what tells the server to stop
            connection.close()
        response.fill(record)
        record.outcome = outcome
        record.buffered = (
            outcome == "ok" and record.asked_output_tokens != 1 and (record.buffered or is_buffered(record))
        )
        record.error = self._redact(error, _MAX_MESSAGE_CHARS)
        record.code = code or self._redact(response.code, _MAX_CODE_CHARS)
        record.finish_reason = response.finish_reason
        if response.finish_reason not in NORMAL_FINISH_REASONS:
            record.finish_reason = self._redact(response.finish_reason, _MAX_CODE_CHARS)
        self._context.on_end(self)

    def _redact(self, text: str | None, max_chars: int) -> str | None:
        """Every text that a record takes from the server passes here."""
        if text is None:
            return None
        redacted = self._pool.address.redact(text[:_MAX_ERROR_BYTES])
        if secrets := self.request.secrets:
            redacted = Redactor(secrets).redact(redacted)
        return " ".join(redacted.split())[:max_chars].encode(errors="replace").decode()

    def _conclude(self, connection_error: str | None) -> None:
        response = self.response
        if self.status is None:
            self.end("error", f"{connection_error or 'the connection closed'} before any response", BROKEN)
        elif self.status != 200:
            response.set_error(bytes(self._body or b""))
            outcome: Outcome = "rejected" if _REJECTIONS & {str(self.status), response.code} else "error"
            self.end(outcome, f"HTTP {self.status}: {response.error}".removesuffix(": "))
        elif response.error is not None:
            outcome = "rejected" if response.code in _REJECTIONS else "error"
            self.end(outcome, response.error or "an error with no message")
        elif response.finished_normally:
            self.end("ok")
        elif response.finish_reason:
            self.end(
                "error", f"finish_reason was '{response.finish_reason}'{'' if response.times else ', with no token'}"
            )
        elif connection_error:
            self.end("error", f"{connection_error} during the response", BROKEN)
        elif self._body and self._body.strip() and not self._body.startswith((b"data:", b"event:", b":")):
            self.end("error", f"the response is not an event stream: {self._body.decode(errors='replace')}")
        else:
            self.end("error", f"the stream ended without {'a finish reason' if response.times else 'a token'}")

    async def _connect(self) -> None:
        try:
            connection = await self._pool.connect()
        except OSError as error:
            reason = describe_os_error(error)
            if error.errno in _CLIENT_ERRNOS:
                self.end("unfinished", f"the client could not open a connection: {reason}", CLIENT_FAULT)
            else:
                self.end("error", f"could not connect: {reason}", UNREACHABLE)
        else:
            if connection.transport.is_closing():
                self.end("error", "the connection closed before any response", BROKEN)
            else:
                self._send(connection)

    def _send(self, connection: Connection) -> None:
        self._connection = connection
        if self.record.sent_s is None:  # a resent request keeps the time of its first attempt
            # Taken before the write, which on loopback may yield the core until the server has responded.
            self.record.sent_s = self._now()
        connection.send(self, self._data)

    def _time_out(self) -> None:
        if self.response.finished_normally:  # only the end marker is missing
            self.end("ok")
        else:
            self.end("timeout", f"no complete response within the timeout of {self._context.timeout_s:g} s")

    def _now(self) -> float:
        return monotonic() - self._context.origin
