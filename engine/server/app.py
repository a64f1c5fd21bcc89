"""The HTTP server: its routes, and running it until a signal comes or the engine fails."""

import asyncio
import gc
import logging
import resource
import secrets
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.description import describe_engine
from cbench.engine.core.errors import EngineError
from cbench.engine.server.engine_client import EngineClient, start_engine
from cbench.engine.server.generate import GenerationRoutes, engine_failed, model_not_found
from cbench.engine.server.ipc import Launch
from cbench.engine.server.responses import ApiError, json_response
from cbench.engine.server.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer

MAX_BODY_BYTES = 8 << 20

log = logging.getLogger(__name__)
# aiohttp logs a traceback for each malformed request, which is the client's error and is answered with a 400.
log.addFilter(
    lambda record: (
        not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
    )
)


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int
    object: str = "model"
    owned_by: str = "cbench"


def make_app(engine: EngineClient, launch: Launch, tokenizer: Tokenizer, api_key: str | None) -> web.Application:
    options, ready = EngineOptions.model_validate(launch.options), engine.ready.result()
    card = ModelCard(options.model, int(time.time()), ready.limits.max_context)
    generation = GenerationRoutes(engine, options.model, launch.checkpoint, tokenizer)

    @web.middleware
    async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
        if api_key and request.path != "/health":
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        return await handler(request)

    async def health(_: web.Request) -> web.Response:
        if engine.failure.done():
            raise engine.failure.result()
        return json_response({"status": "ok"})

    async def models(_: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [card]})

    async def model(request: web.Request) -> web.Response:
        if request.match_info["id"] != card.id:
            raise model_not_found(request.match_info["id"], card.id)
        return json_response(card)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=engine.metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def info(_: web.Request) -> web.Response:
        return json_response(
            msgspec.to_builtins(describe_engine(options, ready.limits, launch.checkpoint.shape.vocab, ready.runtime))
        )

    async def steps(request: web.Request) -> web.Response:
        after = request.query.get("after", "0")
        if not (after.isascii() and after.isdigit() and len(after) < 20):
            raise ApiError(400, "after must be the cursor of an earlier response")
        return json_response(engine.step_log.after(int(after)))

    app = web.Application(middlewares=[_errors_as_json, authorize], client_max_size=MAX_BODY_BYTES)
    app.add_routes(
        [
            web.post("/v1/completions", generation.completions),
            web.post("/v1/chat/completions", generation.chat),
            web.get("/v1/models", models),
            web.get("/v1/models/{id:.+}", model),
            web.get("/health", health),
            web.get("/metrics", metrics),
            web.get("/cbench/info", info),
            web.get("/cbench/steps", steps),
        ]
    )
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        failure = ApiError(error.status, f"{request.method} {request.path}: {error.text}")
    except (web.RequestPayloadError, HttpProcessingError):
        failure = ApiError(400, "the request body does not match its Content-Encoding or Transfer-Encoding")
    except EngineError as error:
        failure = engine_failed(error)
    except ApiError as error:
        failure = error.with_traceback(None)  # its frames would keep the body in memory until a full collection
    response = json_response(failure.body, failure.status)
    if request.content.exception():  # the rest of the body cannot be told from the next request
        response.force_close()
    return response


def serve(launch: Launch, host: str, port: int, on_ready: Callable[[int], None], api_key: str | None = None) -> None:
    """The port is bound first, so that a clash is reported before the model loads. It opens once the model is warm."""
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
    async with start_engine(launch) as engine:
        tokenizer = load_tokenizer(launch.checkpoint)  # while the engine's process loads the model
        if isinstance(tokenizer, ByteTokenizer) and not launch.options.get("random_weights"):
            log.warning("Warning: the model has no tokenizer.json, so only prompts of token ids mean anything to it.")
        await engine.wait_until_ready()
        app = make_app(engine, launch, tokenizer, api_key)
        # Cancelling a handler when its client disconnects is what cancels the request in the engine.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=log, shutdown_timeout=0.25)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            gc.freeze()
            on_ready(listener.getsockname()[1])
            raise await asyncio.shield(engine.failure)
        finally:
            await runner.cleanup()
