"""A server on a real socket that plays a script, and keeps what it was sent."""

import asyncio
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

CLOSE, HANG, DROP = object(), object(), object()
DONE = b"data: [DONE]\n\n"


def event(body):
    return b"data: %b\n\n" % json.dumps(body).encode()


def token(text="a", count=None, finish=None, **more):
    usage = {} if count is None else {"usage": {"completion_tokens": count}}
    return event({"choices": [{"text": text, "finish_reason": finish}], **usage, **more})


def delta(finish=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish}]})


def usage(completion, prompt=16, **more):
    return event({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}})


@dataclass
class Whole:
    status: int
    body: object


@dataclass
class Sent:
    path: str
    headers: dict
    body: dict
    time: float
    is_on_reused_connection: bool

    @property
    def is_trial(self):
        return (self.wanted or 3) <= 2

    @property
    def wanted(self):
        return next(
            filter(None, map(self.body.get, ("max_tokens", "max_completion_tokens", "max_output_tokens"))), None
        )

    @property
    def prompt_tokens(self):
        prompt = self.body.get("prompt") or " ".join(message["content"] for message in self.body["messages"])
        return len(prompt.split() if isinstance(prompt, str) else prompt)


def steady(first_ms=0, gap_ms=0, extra_prompt=0):
    """A script that gives each request all that it asks for. The trial gets it at once."""

    def script(sent):
        first, gap = (0, 0) if sent.is_trial else (first_ms, gap_ms)
        tokens = [
            (first + gap * n, token(" a", finish="length" if n == sent.wanted - 1 else None))
            for n in range(sent.wanted)
        ]
        return [*tokens, (0, usage(sent.wanted, sent.prompt_tokens + extra_prompt) + DONE)]

    return script


class MockServer:
    """A script gives a Whole, DROP, or pieces of a stream as (ms from the request, bytes or CLOSE or HANG)."""

    def __init__(self, script=None, routes=None, owned_by="somebody", models=("m",), tls=None, port=0):
        self.script, self.sent, self.asked = script or steady(), [], []
        self.routes = {"/v1/models": {"data": [{"id": name, "owned_by": owned_by} for name in models]}} | (routes or {})
        self.in_flight = self.peak = self.ended = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listening = asyncio.start_server(self._serve, "127.0.0.1", port, backlog=2048, ssl=tls)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def load(self):
        return [sent for sent in self.sent if not sent.is_trial]

    def close(self):
        async def shut():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(shut(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _serve(self, reader, writer):
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                is_reused = False
                while await self._answer(reader, writer, is_reused):
                    is_reused = True
        finally:
            writer.close()

    async def _answer(self, reader, writer, is_reused):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        path, headers = first.split()[1], {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
        data = await reader.readexactly(int(headers.get("content-length", 0)))
        if not data:
            self.asked.append(path)
            found = self.routes.get(path.partition("?")[0], Whole(404, "no such route"))
            found = found() if callable(found) else found
            return self._write_whole(writer, found if isinstance(found, Whole) else Whole(200, found))
        self.sent.append(sent := Sent(path, headers, json.loads(data), time.monotonic(), is_reused))
        pieces = self.script(sent)
        if pieces is DROP:
            return False
        if isinstance(pieces, Whole):
            return self._write_whole(writer, pieces)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for at_ms, piece in pieces:
                await asyncio.sleep(max(sent.time + at_ms / 1e3 - time.monotonic(), 0))
                if piece is HANG:
                    await reader.read()
                if piece in (CLOSE, HANG):
                    return False
                writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            writer.write(b"0\r\n\r\n")
            self.ended += not sent.is_trial
            return True
        finally:
            self.in_flight -= 1

    @staticmethod
    def _write_whole(writer, whole):
        body = (whole.body if isinstance(whole.body, str) else json.dumps(whole.body)).encode()
        writer.write(b"HTTP/1.1 %d Whatever\r\nContent-Length: %d\r\n\r\n%b" % (whole.status, len(body), body))
        return True
