"""Reads plain TCP connections on Linux, with the time at which the kernel received the bytes (SO_TIMESTAMPNS).

The reader's own delay is then no part of a latency, so with many connections it polls once a millisecond instead of
waking for each packet. Packets that wait in one socket all get the timestamp of the newest. A reader that falls behind
therefore serves first tokens first: TTFT, TPOT and end-to-end latency stay exact, and only single ITLs are merged.
"""

import asyncio
import select
import socket
import struct
import time
from contextlib import suppress
from typing import Protocol

_SO_TIMESTAMPNS = 35  # the socket module lacks it
_TIMESPEC = struct.Struct("ll")
_READ_BYTES = 1 << 16
_READS_PER_POLL = 64  # then the event loop gets a turn, so that sends stay on time
_POLL_INTERVAL_S = 0.001
_MIN_CONNECTIONS_TO_POLL = 64


class Readable(Protocol):
    sock: socket.socket
    fd: int
    timestamp: float  # of its last send or read

    def feed(self, data: bytes, timestamp: float) -> None: ...

    def on_closed(self, error: Exception | None) -> None: ...


class TimestampingReader:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._all, self._urgent = select.epoll(), select.epoll()
        self._connections: dict[int, Readable] = {}
        self._timer: asyncio.Handle | None = None  # set while polling
        self._lag_s = 0.0
        self._loop.add_reader(self._all.fileno(), self._poll)

    def add(self, connection: Readable) -> None:
        connection.sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._connections[connection.fd] = connection
        self._all.register(connection.fd, select.EPOLLIN)

    def remove(self, connection: Readable) -> None:
        if self._connections.get(connection.fd) is connection:
            del self._connections[connection.fd]
            with suppress(OSError):  # after a failed write, the transport may have closed the socket already
                self._all.unregister(connection.fd)

    def set_urgent(self, connection: Readable, is_urgent: bool) -> None:
        with suppress(OSError):  # it is in that state already, or closed
            if is_urgent:
                self._urgent.register(connection.fd, select.EPOLLIN)
            else:
                self._urgent.unregister(connection.fd)

    def take_lag_s(self) -> float:
        """How long a packet had waited when it was read: the worst of those sampled since the last call."""
        lag_s, self._lag_s = self._lag_s, 0.0
        return lag_s

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._all.fileno())
        self._all.close()
        self._urgent.close()

    def _poll(self) -> None:
        ready = self._all.poll(0, _READS_PER_POLL)
        is_behind = len(ready) == _READS_PER_POLL
        self._read(self._urgent.poll(0, _READS_PER_POLL) + ready if is_behind else ready)
        if ready and len(self._connections) >= _MIN_CONNECTIONS_TO_POLL:
            if not self._timer:
                self._loop.remove_reader(self._all.fileno())
            self._timer = self._loop.call_later(0 if is_behind else _POLL_INTERVAL_S, self._poll)
        elif self._timer:
            self._timer = None
            self._loop.add_reader(self._all.fileno(), self._poll)

    def _read(self, ready: list[tuple[int, int]]) -> None:
        """All the system calls come before all the parsing, which keeps each in the CPU's caches."""
        connections, reads = self._connections, []
        failed: list[tuple[Readable, OSError]] = []
        for fd, _ in ready:
            connection = connections.get(fd)
            if connection:
                try:
                    reads.append((connection, connection.sock.recvmsg(_READ_BYTES, 64)))
                except BlockingIOError:
                    pass
                except OSError as error:
                    failed.append((connection, error))
        now, offset = _read_clocks()
        for connection, (data, ancillary, _, _) in reads:
            timestamp = now
            if ancillary:
                seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
                timestamp = seconds + offset + nanoseconds * 1e-9
                if not connection.timestamp <= timestamp <= now:  # reordered packets, or the wall clock was set
                    timestamp = now
            if data:
                connection.feed(data, timestamp)
            else:
                connection.on_closed(None)
        if reads:
            self._lag_s = max(self._lag_s, now - timestamp)
        for connection, failure in failed:
            connection.on_closed(failure)


def _read_clocks() -> tuple[float, float]:
    """The monotonic time, and its offset from the wall clock that the kernel's timestamps use."""
    while True:
        before, wall, after = time.monotonic(), time.time(), time.monotonic()
        if after - before < 2e-5:  # otherwise this process was descheduled between the clocks
            return after, (before + after) / 2 - wall
