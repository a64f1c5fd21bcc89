"""HTTP/1.1 on a bare protocol. A read is stamped before anything else is done, and wakes no task."""

import asyncio
import socket
import ssl
from collections import deque
from functools import cached_property
from time import monotonic
from typing import Any, Protocol

import httptools

from cbench.harness.client.address import Address

_IDLE_S = 3.0  # servers commonly close an idle connection after 5 s


class Listener(Protocol):
    def on_status(self, status: int) -> None: ...

    def on_body(self, data: bytes, stamp: float) -> None: ...

    def on_end(self, problem: str | None) -> None:
        """`problem` is None for a response that came whole."""


class Connection(asyncio.Protocol):
    def __init__(self, pool: "ConnectionPool | None") -> None:
        self.listener: Listener | None = None
        self.transport: Any = None
        self.stamp = 0.0
        self._pool = pool
        self._parser: Any = httptools.HttpResponseParser(self)
        self._is_framed = self._is_whole = False

    def send(self, listener: Listener, data: bytes) -> None:
        self.listener, self._is_framed, self._is_whole = listener, False, False
        self.transport.write(data)

    def close(self) -> None:
        self.listener = None
        self.transport.abort()

    def close_if_unfinished(self) -> None:
        if not (self.listener or self._is_whole):
            self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.stamp = monotonic()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(f"the answer is not HTTP ({error})")
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None  # it refers back to this object
        if self._pool:
            self._pool.open.discard(self)
        self._end(f"the connection broke ({error})" if error else "the connection closed" if self._is_framed else None)

    def on_header(self, name: bytes, _: bytes) -> None:
        self._is_framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        if self.listener and (status := self._parser.get_status_code()) >= 200:
            self.listener.on_status(status)

    def on_body(self, data: bytes) -> None:
        if self.listener:
            self.listener.on_body(data, self.stamp)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._is_whole = True
            self._end(None)
            if self._pool and self._parser.should_keep_alive():
                self._pool.idle.append(self)
            else:
                self.close()

    def _end(self, problem: str | None) -> None:
        listener, self.listener = self.listener, None
        if listener:
            listener.on_end(problem)


class ConnectionPool:
    """As many connections as there are requests in flight: no cap hides load from the server."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.idle: deque[Connection] = deque()
        self.open: set[Connection] = set()
        self._peers: list[tuple[str, int]] = []

    def take_idle(self) -> Connection | None:
        while self.idle:
            if not (connection := self.idle.pop()).transport.is_closing():
                return connection
        return None

    async def connect(self) -> Connection:
        address, loop = self.address, asyncio.get_running_loop()
        tls: dict[str, Any] = {"server_hostname": address.host, "ssl_handshake_timeout": 1e9} if address.tls else {}
        connection = Connection(self)
        if address.proxy and address.tls:
            tunnel = await self._dial(Connection(None))
            try:
                await _ask_for_tunnel(tunnel, address)
                connection.transport = await loop.start_tls(tunnel.transport, connection, self._tls, **tls)
            except BaseException:
                tunnel.close()
                raise
        else:
            await self._dial(connection, **({"ssl": self._tls, **tls} if tls else {}))
        self.open.add(connection)
        return connection

    def close_stale(self, now: float) -> None:
        while self.idle and now - self.idle[0].stamp > _IDLE_S:
            self.idle.popleft().close()

    def close(self) -> None:
        for connection in list(self.open):
            connection.close()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def _dial(self, connection: Connection, **how: Any) -> Connection:
        """The name is looked up once, and the first of its addresses that answers is kept."""
        loop, address = asyncio.get_running_loop(), self.address
        if not self._peers:
            host, port = (
                (address.proxy.hostname, address.proxy.port or 80) if address.proxy else (address.host, address.port)
            )
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            self._peers = [(str(entry[4][0]), port) for entry in found]
        peers = self._peers
        for peer in peers:
            try:
                await loop.create_connection(lambda: connection, *peer, **how)
            except OSError as error:
                if peer is peers[-1] or isinstance(error, ssl.SSLError):
                    raise
            else:
                self._peers = [peer]
                break
        return connection


class _Whole:
    """Gathers a response that is not timed."""

    def __init__(self) -> None:
        self.status: asyncio.Future[int] = asyncio.Future()
        self.ended: asyncio.Future[str | None] = asyncio.Future()
        self.body = bytearray()

    def on_status(self, status: int) -> None:
        self.status.set_result(status)

    def on_body(self, data: bytes, stamp: float) -> None:
        self.body += data

    def on_end(self, problem: str | None) -> None:
        if not self.ended.done():
            self.ended.set_result(problem if self.status.done() else problem or "the connection closed")


async def _ask_for_tunnel(tunnel: Connection, address: Address) -> None:
    target = address.authority if address.port != 443 else f"{address.authority}:443"
    login = "".join(f"{name}: {value}\r\n" for name, value in address.proxy_login.items())
    tunnel.on_message_complete = lambda: None  # type: ignore[method-assign]
    tunnel.send(answer := _Whole(), f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
    await asyncio.wait([answer.status, answer.ended], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    if not answer.status.done() or answer.status.result() != 200:
        raise ConnectionError(
            f"the proxy refused a tunnel ({answer.status.result() if answer.status.done() else 'closed'})"
        )
