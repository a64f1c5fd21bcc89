"""The two generating routes: from a request's body to the engine, and from its tokens to a reply."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from aiohttp import web

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.errors import EngineError
from cbench.engine.core.outputs import Finished
from cbench.engine.core.request import SamplingParams, Submit
from cbench.engine.server.link import EngineLink, Generation
from cbench.engine.server.replies import ChatReply, CompletionReply
from cbench.engine.server.reply_text import ReplyText
from cbench.engine.server.schema import ApiError, Body, ChatBody, CompletionBody, StreamOptions, parse_body
from cbench.engine.server.tokenizer import Tokenizer

_REFUSALS = {"too_long": 400, "cache_too_small": 400, "queue_full": 429, "cache_full": 503, "deadline": 503}
_LONG_BODY_BYTES = 4096  # tokenizing more than this would hold up the other streams
_GREEDY_BELOW = 1e-4

Piece = tuple[str, Finished | None]


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


class Generator:
    def __init__(self, link: EngineLink, model: str, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._link, self._model, self._checkpoint, self._tokenizer = link, model, checkpoint, tokenizer
        self._ids = count()

    async def complete(self, request: web.Request) -> web.StreamResponse:
        data, arrival = await request.read(), time.monotonic()
        body = parse_body(data, CompletionBody)
        prompt: Any = body.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            prompt = await _tokenize(self._tokenizer.encode, prompt, len(data))
        elif set(map(type, prompt)) - {int}:
            raise ApiError(400, "prompt must be one string or one list of token ids; send several as several requests")
        submit = self._submit(body, prompt, body.max_tokens or 16, arrival)
        return await self._answer(request, body, submit, CompletionReply, prompt[-4:])

    async def chat(self, request: web.Request) -> web.StreamResponse:
        data, arrival = await request.read(), time.monotonic()
        body = parse_body(data, ChatBody)
        try:
            prompt = await _tokenize(self._tokenizer.encode_chat, [m.as_text() for m in body.messages], len(data))
        except ValueError as error:
            raise ApiError(400, f"messages: {error}") from error
        room = max(self._link.ready.result().limits.max_request_tokens - len(prompt), 1)
        submit = self._submit(body, prompt, body.max_completion_tokens or body.max_tokens or room, arrival)
        return await self._answer(request, body, submit, ChatReply, [])

    def _submit(self, body: Body, prompt: list[int], max_tokens: int, arrival: float) -> Submit:
        vocab = self._checkpoint.shape.vocab
        if body.model and body.model != self._model:
            raise ApiError(404, f"the model {body.model} is not served here; use {self._model}", "model_not_found")
        if not prompt:
            raise ApiError(400, "the prompt is empty")
        if min(prompt) < 0 or max(prompt) >= vocab:
            raise ApiError(400, f"the prompt's token ids must lie between 0 and {vocab - 1}")
        temperature = 1.0 if body.temperature is None else body.temperature
        seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
        top_k = max(body.top_k or 0, 0)
        return Submit(
            id=next(self._ids),
            prompt=prompt,
            max_tokens=max_tokens,
            arrival=arrival,
            sampling=SamplingParams(temperature, top_k, body.top_p or 1.0, seed)
            if temperature >= _GREEDY_BELOW
            else SamplingParams(),
            stop_ids=frozenset(() if body.ignore_eos else self._checkpoint.stop_ids),
            tenant=body.tenant or "",
            priority=body.priority or 0,
            deadline=None if body.deadline_ms is None else arrival + body.deadline_ms / 1000,
        )

    async def _answer(
        self, request: web.Request, body: Body, submit: Submit, kind: type[CompletionReply], context: list[int]
    ) -> web.StreamResponse:
        reply = kind(self._model, len(submit.prompt))
        text = ReplyText(self._tokenizer, [body.stop] if isinstance(body.stop, str) else body.stop or [], context)
        generation = self._link.submit(submit)
        try:
            pieces = self._pieces(generation, text)
            if body.stream:
                return await _stream(request, pieces, text, reply, body)
            whole = "".join([piece async for piece, _ in pieces])
            assert generation.finished
            reason = _finish_reason(text, generation.finished)
            answer = reply.whole(whole, reason, len(text.ids), generation.finished.stats)
            if body.return_token_ids:
                answer["choices"][0]["token_ids"] = text.ids
            return json_response(answer)
        finally:
            if not generation.finished:  # the client has left
                generation.abandoned_as = request.headers.get("X-Request-Id", reply.id)
                self._link.cancel(generation)

    async def _pieces(self, generation: Generation, text: ReplyText) -> AsyncIterator[Piece]:
        """Text as it comes. The last piece carries the ending."""
        finished = None
        while not finished:
            tokens = await generation.take()
            piece = text.add(tokens, last=generation.finished is not None)
            if text.stopped:
                self._link.cancel(generation)
                while not generation.finished:
                    await generation.take()
            finished = generation.finished
            if finished and finished.reason in _REFUSALS and not text.stopped:
                raise ApiError(_REFUSALS[finished.reason], finished.detail, finished.reason, cbench=finished.stats)
            yield piece, finished


async def _tokenize(encode: Callable[[Any], list[int]], text: Any, size: int) -> list[int]:
    return encode(text) if size < _LONG_BODY_BYTES else await asyncio.to_thread(encode, text)


def _finish_reason(text: ReplyText, finished: Finished) -> str:
    return "stop" if text.stopped else finished.reason


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


async def _stream(
    request: web.Request, pieces: AsyncIterator[Piece], text: ReplyText, reply: CompletionReply, body: Body
) -> web.StreamResponse:
    """The headers wait for the first token, so that a refusal can still have its own status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    options, ending, told = body.stream_options or StreamOptions(), b"", 0
    with suppress(ConnectionError):
        try:
            async for piece, finished in pieces:
                chunk = reply.chunk(piece, _finish_reason(text, finished) if finished else None)
                if options.continuous_usage_stats:
                    chunk["usage"] = reply.usage(len(text.ids))
                if body.return_token_ids:
                    chunk["choices"][0]["token_ids"], told = text.ids[told:], len(text.ids)
                if not response.prepared:
                    await response.prepare(request)
                if finished is None:
                    await response.write(_event(chunk))
                    continue
                ending = _event(chunk | {"cbench": finished.stats})
                if options.include_usage:
                    ending += _event(reply.usage_chunk(len(text.ids), finished.stats))
        except (ApiError, EngineError) as error:
            if not response.prepared:
                raise
            ending = _event(as_api_error(error).body)
        await response.write_eof(ending + b"data: [DONE]\n\n")
    return response


def as_api_error(error: ApiError | EngineError) -> ApiError:
    return error if isinstance(error, ApiError) else ApiError(500, str(error), "engine_failed")
