"""Runs the server until a signal comes or the engine fails."""

import asyncio
import gc
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvloop
from aiohttp import web

from cbench.engine.core.errors import EngineError
from cbench.engine.server.app import make_app
from cbench.engine.server.link import start_engine
from cbench.engine.server.tokenizer import load_tokenizer
from cbench.engine.server.wire import Launch


def serve(launch: Launch, host: str, port: int, on_ready: Callable[[int], None], api_key: str | None = None) -> None:
    """The port is taken first, so that a clash is told before the model loads. It answers once the model is warm."""
    with suppress(ValueError, OSError):  # each stream holds a file descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with _bind(host, port) as listener, suppress(asyncio.CancelledError):
        uvloop.run(_serve(launch, listener, on_ready, api_key))


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EngineError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from error
    return listener


async def _serve(launch: Launch, listener: socket.socket, on_ready: Callable[[int], None], api_key: str | None) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    tokenizer = load_tokenizer(launch.checkpoint)
    async with start_engine(launch) as link:
        app = make_app(link, launch, tokenizer, api_key)
        # Cancelling a handler when its client leaves is what cancels the request in the engine.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.25)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            gc.freeze()
            on_ready(listener.getsockname()[1])
            raise await asyncio.shield(link.failure)
        finally:
            await runner.cleanup()
