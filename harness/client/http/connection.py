"""HTTP/1.1 for the timed requests: a bare protocol that timestamps each read and wakes no task."""

import asyncio
import socket
import sys
import time
from collections import deque
from typing import Any, Protocol

import aiohappyeyeballs
import httptools

from cbench.harness.client.http.address import Address
from cbench.harness.client.http.reader import TimestampingReader

_MAX_IDLE_S = 3.0  # servers commonly close an idle connection after 5 s
_HAPPY_EYEBALLS_DELAY_S = 0.25  # RFC 8305
_MAX_HEAD_BYTES = 1 << 20
_WRITE_BYTES = (
    1 << 17
)  # of a large body at a time. Then the event loop gets a turn, so that other requests stay on time


class ResponseHandler(Protocol):
    def on_status(self, status: int) -> None: ...

    def on_body(self, data: bytes, timestamp: float) -> None: ...

    def on_end(self, error: str | None) -> None:
        """`error` is None for a complete response."""


class Connection(asyncio.Protocol):
    """httptools calls `on_header` and the methods after it."""

    def __init__(self, pool: "ConnectionPool", sock: socket.socket) -> None:
        self.handler: ResponseHandler | None = None
        self.transport: Any = None
        self.sock, self.fd = sock, sock.fileno()
        self.timestamp = 0.0  # of the last send or read
        self._pool = pool
        self._parser: Any = httptools.HttpResponseParser(self)
        self._has_framing = self._is_complete = False
        self._head_bytes: int | None = 0  # None while reading a body
        self._unsent: deque[memoryview] = deque()
        self._is_paused = False

    def send(self, handler: ResponseHandler, parts: list[bytes]) -> None:
        self.handler, self._has_framing, self._is_complete, self._head_bytes = handler, False, False, 0
        self.timestamp = time.monotonic()
        if sum(map(len, parts)) <= _WRITE_BYTES:
            self.transport.write(b"".join(parts))
        else:
            self._unsent.extend(map(memoryview, parts))
            self._write_some()
        if self._pool.reader:
            self._pool.reader.set_urgent(self, True)

    def on_first_token(self) -> None:
        if self._pool.reader:
            self._pool.reader.set_urgent(self, False)

    def close(self) -> None:
        self.handler = None
        self._unsent.clear()
        self._pool.forget(self)
        self.transport.abort()

    def close_if_incomplete(self) -> None:
        if not (self.handler or self._is_complete):
            self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._write_some()

    def _write_some(self) -> None:
        if self._is_paused or not self._unsent or self.transport.is_closing():
            return
        parts, room = [], _WRITE_BYTES
        while self._unsent and room:
            part = self._unsent.popleft()
            if len(part) > room:
                self._unsent.appendleft(part[room:])
            parts.append(part[:room])
            room -= len(parts[-1])
        self.transport.write(parts[0] if len(parts) == 1 else b"".join(parts))
        if self._unsent:
            asyncio.get_running_loop().call_soon(self._write_some)

    def data_received(self, data: bytes) -> None:
        self.feed(data, time.monotonic())

    def feed(self, data: bytes, timestamp: float) -> None:
        self.timestamp = timestamp
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the response is not HTTP ({error})")
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._fail(f"the response's headers are larger than {_MAX_HEAD_BYTES >> 20} MiB")

    def connection_lost(self, error: Exception | None) -> None:
        self.on_closed(error)
        self._parser = None  # breaks a reference cycle

    def on_closed(self, error: Exception | None) -> None:
        if error:
            self._end(f"the connection broke ({error})")
        else:  # a response with no Content-Length and no chunks ends when the connection does
            self._end("the connection closed" if self._has_framing else None)
        self.close()

    def on_header(self, name: bytes, _: bytes) -> None:
        self._has_framing |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._head_bytes = None
            if self.handler:
                self.handler.on_status(status)

    def on_body(self, data: bytes) -> None:
        if self.handler:
            self.handler.on_body(data, self.timestamp)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._is_complete = True
            self._end(None)
            if self._parser.should_keep_alive() and not self._unsent:  # a server may refuse a body before its end
                self._pool.idle.append(self)
            else:
                self.close()

    def _fail(self, error: str) -> None:
        self._end(error)
        self.close()

    def _end(self, error: str | None) -> None:
        handler, self.handler = self.handler, None
        if handler:
            handler.on_end(error)


class ConnectionPool:
    """Opens a connection for each request in flight, so that no cap hides load from the server."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.idle: deque[Connection] = deque()
        self._open: set[Connection] = set()
        self._peers: list[aiohappyeyeballs.AddrInfoType] = []
        self._resolving = asyncio.Lock()
        self.reader = TimestampingReader() if sys.platform == "linux" and not address.tls else None
        self._ssl = address.ssl_context() if address.tls else None

    def take_idle(self) -> Connection | None:
        while self.idle:
            connection = self.idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self) -> Connection:
        loop, sock = asyncio.get_running_loop(), await self._open_socket()
        connection = Connection(self, sock)
        try:
            if self._ssl:
                if self.address.proxy:
                    await _open_tunnel(sock, self.address)
                await loop.create_connection(
                    lambda: connection,
                    sock=sock,
                    ssl=self._ssl,
                    server_hostname=self.address.host,
                    ssl_handshake_timeout=1e9,  # only the request's timeout applies
                )
            else:
                await loop.create_connection(lambda: connection, sock=sock)
        except BaseException:
            sock.close()
            raise
        if not connection.transport.is_closing():
            self._open.add(connection)
            if self.reader:
                connection.transport.pause_reading()
                self.reader.add(connection)
        return connection

    def forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        if self.reader:
            self.reader.remove(connection)

    def close_idle(self, now: float) -> None:
        while self.idle and now - self.idle[0].timestamp > _MAX_IDLE_S:
            self.idle.popleft().close()

    def close(self) -> None:
        for connection in list(self._open):
            connection.close()
        if self.reader:
            self.reader.close()

    async def _open_socket(self) -> socket.socket:
        """The name is resolved once. Its addresses are tried in turn, starting with the last one that accepted."""
        address = self.address
        async with self._resolving:
            if not self._peers:
                proxy = address.proxy
                host, port = (proxy.hostname, proxy.port or 80) if proxy else (address.host, address.port)
                self._peers = list(await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))
        sock = await aiohappyeyeballs.start_connection(self._peers, happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY_S)
        if len(self._peers) > 1:
            accepted = sock.getpeername()
            self._peers = sorted(self._peers, key=lambda peer: peer[4] != accepted)
        return sock


async def _open_tunnel(sock: socket.socket, address: Address) -> None:
    loop = asyncio.get_running_loop()
    target = address.authority if address.port != 443 else f"{address.authority}:443"
    login = "".join(f"{name}: {value}\r\n" for name, value in address.proxy_headers.items())
    await loop.sock_sendall(sock, f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
    head = b""
    while b"\r\n\r\n" not in head:
        data = await loop.sock_recv(sock, 4096)
        if not data or len(head) > _MAX_HEAD_BYTES:
            raise ConnectionError("the proxy did not answer the request for a tunnel")
        head += data
    status = head[9:12].decode(errors="replace")
    if status != "200":
        raise ConnectionError(f"the proxy refused a tunnel ({status})")
