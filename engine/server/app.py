"""The routes."""

import secrets
import time
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.description import describe_engine
from cbench.engine.core.errors import EngineError
from cbench.engine.server.generate import Generator, as_api_error, json_response
from cbench.engine.server.link import EngineLink
from cbench.engine.server.schema import ApiError
from cbench.engine.server.tokenizer import Tokenizer
from cbench.engine.server.wire import Launch

MAX_BODY_BYTES = 8 << 20


def make_app(link: EngineLink, launch: Launch, tokenizer: Tokenizer, api_key: str | None) -> web.Application:
    options, ready, created = EngineOptions(**launch.options), link.ready.result(), int(time.time())
    generator = Generator(link, options.model, launch.checkpoint, tokenizer)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if api_key and request.path != "/health":
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
                    raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
            return await handler(request)
        except web.HTTPException as error:
            refusal = ApiError(error.status, f"{request.method} {request.path}: {error.text}")
        except (ApiError, EngineError) as error:
            refusal = as_api_error(error)
        return json_response(refusal.body, refusal.status)

    async def health(_: web.Request) -> web.Response:
        if link.failure.done():
            raise link.failure.result()
        return json_response({"status": "ok"})

    async def models(_: web.Request) -> web.Response:
        model: dict[str, Any] = {"id": options.model, "object": "model", "created": created, "owned_by": "cbench"}
        return json_response({"object": "list", "data": [model | {"max_model_len": ready.limits.max_context}]})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=link.metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def info(_: web.Request) -> web.Response:
        return json_response(describe_engine(options, ready.limits, launch.checkpoint.shape.vocab, ready.runtime))

    async def steps(request: web.Request) -> web.Response:
        after = request.query.get("after", "0")
        if not (after.isascii() and after.isdigit() and len(after) < 20):
            raise ApiError(400, "after must be the cursor of an earlier answer")
        return json_response(link.log.after(int(after)))

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes(
        [
            web.post("/v1/completions", generator.complete),
            web.post("/v1/chat/completions", generator.chat),
            web.get("/v1/models", models),
            web.get("/health", health),
            web.get("/metrics", metrics),
            web.get("/cbench/info", info),
            web.get("/cbench/steps", steps),
        ]
    )
    return app
