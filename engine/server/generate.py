"""The completions and chat routes: from a request body to the engine, and from its tokens to a response."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import cast

from aiohttp import HttpVersion11, web

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.errors import EngineError
from cbench.engine.core.outputs import Finished
from cbench.engine.core.request import RequestStats, SamplingParams, Submit
from cbench.engine.server.detokenizer import IncrementalDetokenizer
from cbench.engine.server.engine_client import EngineClient
from cbench.engine.server.responses import (
    DONE_EVENT,
    ApiError,
    Choice,
    ResponseBuilder,
    json_response,
    printable,
    sse_event,
)
from cbench.engine.server.schema import ChatRequest, CompletionRequest, GenerationRequest, StreamOptions, parse_request
from cbench.engine.server.tokenizer import Tokenizer, is_far_too_long

_REFUSAL_STATUS = {"too_long": 400, "cache_too_small": 400, "queue_full": 429, "cache_full": 503, "deadline": 503}
_MAX_INLINE_BODY_BYTES = 4096  # tokenizing more than this on the event loop would hold up the other streams
# Past these two, a slow reader's tokens are merged into a later event, which bounds its memory.
_MAX_BUFFERED_BYTES = 1 << 16
_MAX_HELD_EVENTS = 256
_MIN_TEMPERATURE = 1e-4  # below it, sampling is greedy
_DEFAULT_MAX_TOKENS = 16  # of /v1/completions, as at OpenAI


class Generation:
    """One request's state between the engine's outputs and its response."""

    def __init__(
        self,
        body: GenerationRequest,
        builder: ResponseBuilder,
        detokenizer: IncrementalDetokenizer,
        stop_in_engine: Callable[[], None],
    ) -> None:
        self._builder, self._detokenizer, self._stop_in_engine = builder, detokenizer, stop_in_engine
        self._options, self._return_token_ids = body.stream_options or StreamOptions(), body.return_token_ids
        self._num_sent_tokens = 0
        self._finished: Finished | None = None
        self._error: ApiError | None = None
        self._started, self._ended = asyncio.Event(), asyncio.Event()
        self._stream = bool(body.stream)
        self._events: list[bytes] = []  # not yet written
        self._transport: asyncio.Transport | None = None  # set once the headers are out
        self._chunked = True

    def on_output(self, tokens: list[int], finished: Finished | None) -> None:
        detokenizer = self._detokenizer
        was_stopped = detokenizer.stopped
        detokenizer.update(tokens)
        if finished:
            if finished.reason in _REFUSAL_STATUS and not detokenizer.stopped:
                status = _REFUSAL_STATUS[finished.reason]
                self._error = ApiError(status, finished.detail, finished.reason, finished.stats)
            self._finished = finished
            self._end()
        elif detokenizer.stopped:
            if not was_stopped:
                self._stop_in_engine()
        elif self._stream and len(self._events) < _MAX_HELD_EVENTS:
            text = detokenizer.take_text()
            if self._return_token_ids:
                self._events.append(self._event(self._choice(text)))
            else:
                output_tokens = len(detokenizer.token_ids) if self._options.continuous_usage_stats else None
                self._events.append(self._builder.token_event(text, output_tokens))

    def flush(self) -> None:
        """Writes to the transport itself, since waking the handler's task would cost more than making the event."""
        transport = self._transport
        if not self._events:
            return
        if transport is None:
            self._started.set()
        elif not transport.is_closing() and transport.get_write_buffer_size() < _MAX_BUFFERED_BYTES:
            data = self._take_events()
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def on_failure(self, error: EngineError) -> None:
        self._error = engine_failed(error)
        self._end()

    async def respond(self) -> web.Response:
        await self._ended.wait()
        choice, stats = self._last_choice()
        usage = self._builder.usage(self._num_sent_tokens, stats)
        return json_response(self._builder.completion([choice], usage, stats))

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """The headers wait for the first token, so that a refusal can still have its own status."""
        await self._started.wait()
        if self._error and not self._events:
            raise self._error
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        with suppress(ConnectionError):
            await response.prepare(request)
            while self._events:
                await response.write(self._take_events())
            self._transport, self._chunked = request.transport, request.version >= HttpVersion11
            await self._ended.wait()
            await response.write_eof(self._take_events() + self._last_events() + DONE_EVENT)
        return response

    def _take_events(self) -> bytes:
        data = b"".join(self._events)
        self._events.clear()
        return data

    def _last_events(self) -> bytes:
        if self._error:
            return sse_event(self._error.body)
        choice, stats = self._last_choice()
        events = self._event(choice, stats)
        if self._options.include_usage:
            usage = self._builder.usage(self._num_sent_tokens, stats)
            events += sse_event(self._builder.completion([], usage, stats))
        return events

    def _event(self, choice: Choice, stats: RequestStats | None = None) -> bytes:
        usage = self._builder.usage(self._num_sent_tokens) if self._options.continuous_usage_stats else None
        return sse_event(self._builder.completion([choice], usage, stats))

    def _choice(self, text: str) -> Choice:
        choice, token_ids = self._builder.choice(text), self._detokenizer.token_ids
        if self._return_token_ids:
            choice.token_ids = token_ids[self._num_sent_tokens :]
        self._num_sent_tokens = len(token_ids)
        return choice

    def _last_choice(self) -> tuple[Choice, RequestStats]:
        if self._error:
            raise self._error
        assert self._finished
        self._detokenizer.flush()
        choice = self._choice(self._detokenizer.take_text(last=True))
        choice.finish_reason = "stop" if self._detokenizer.stopped else self._finished.reason
        return choice, self._finished.stats

    def _end(self) -> None:
        self._started.set()
        self._ended.set()


class GenerationRoutes:
    def __init__(self, engine: EngineClient, model: str, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._engine, self._model, self._checkpoint, self._tokenizer = engine, model, checkpoint, tokenizer
        self._limits = engine.ready.result().limits
        self._ids = count()

    async def completions(self, request: web.Request) -> web.StreamResponse:
        data, arrival = await request.read(), time.monotonic()
        body = parse_request(data, CompletionRequest)
        prompt = await _run(partial(self._completion_prompt, body), len(data))
        return await self._generate(request, body, prompt, _DEFAULT_MAX_TOKENS, arrival)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        data, arrival = await request.read(), time.monotonic()
        body = parse_request(data, ChatRequest)
        prompt = await _run(partial(self._chat_prompt, body), len(data))
        return await self._generate(request, body, prompt, self._limits.max_request_tokens - len(prompt), arrival)

    def _completion_prompt(self, body: CompletionRequest) -> list[int]:
        prompt = body.prompt[0] if len(body.prompt) == 1 and not isinstance(body.prompt[0], int) else body.prompt
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=body.add_special_tokens is not False)
        if set(map(type, prompt)) - {int}:
            raise ApiError(400, "prompt must be one string or one list of token ids; send several as several requests")
        return cast(list[int], prompt)

    def _chat_prompt(self, body: ChatRequest) -> list[int]:
        messages = [message.for_template() for message in body.messages]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, body.template_variables(), add_generation_prompt=body.add_generation_prompt is not False
            )
        except ValueError as error:
            raise ApiError(400, str(error)) from error
        return self._encode(text, add_special_tokens=bool(body.add_special_tokens))

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if is_far_too_long(self._tokenizer, text, self._limits.max_context):
            raise self._too_long(f"{len(text)} characters")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _too_long(self, size: str) -> ApiError:
        """For a prompt that is not worth sending to the scheduler, which refuses the others."""
        self._engine.metrics.count_request("too_long", RequestStats())
        message = f"a prompt of {size} exceeds the model's context of {self._limits.max_context} tokens; shorten it"
        return ApiError(400, message, "too_long", RequestStats())

    def _make_submit(self, body: GenerationRequest, prompt: list[int], default_tokens: int, arrival: float) -> Submit:
        vocab_size = self._checkpoint.shape.vocab
        max_tokens = body.max_completion_tokens or body.max_tokens or max(default_tokens, 1)
        if body.model and body.model != self._model:
            raise model_not_found(body.model, self._model)
        if not prompt:
            raise ApiError(400, "the prompt is empty")
        if len(prompt) > self._limits.max_context:
            raise self._too_long(f"{len(prompt)} tokens")
        if min(prompt) < 0 or max(prompt) >= vocab_size:
            raise ApiError(400, f"the prompt's token ids must lie between 0 and {vocab_size - 1}")
        if (body.min_tokens or 0) > max_tokens:
            raise ApiError(400, f"min_tokens is above max_tokens, which is {max_tokens}")
        eos_ids = () if body.ignore_eos else self._checkpoint.stop_ids
        return Submit(
            id=next(self._ids),
            prompt=prompt,
            max_tokens=max_tokens,
            arrival=arrival,
            sampling=_sampling_params(body),
            stop_ids=frozenset([*eos_ids, *(body.stop_token_ids or ())]),
            tenant=body.tenant or "",
            priority=body.priority or 0,
            deadline=None if body.deadline_ms is None else arrival + body.deadline_ms / 1000,
        )

    def _make_detokenizer(self, body: GenerationRequest, submit: Submit) -> IncrementalDetokenizer:
        hidden_ids = frozenset[int]() if body.skip_special_tokens is False else self._tokenizer.special_ids
        if not body.include_stop_str_in_output and not submit.stop_ids <= hidden_ids:
            hidden_ids |= submit.stop_ids
        return IncrementalDetokenizer(
            self._tokenizer,
            () if isinstance(body, ChatRequest) else submit.prompt,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
            include_stop=bool(body.include_stop_str_in_output),
            min_tokens=body.min_tokens or 0,
            hidden_ids=hidden_ids,
        )

    async def _generate(
        self, request: web.Request, body: GenerationRequest, prompt: list[int], default_tokens: int, arrival: float
    ) -> web.StreamResponse:
        submit = self._make_submit(body, prompt, default_tokens, arrival)
        is_chat = isinstance(body, ChatRequest)
        builder = ResponseBuilder(
            self._model, len(prompt), chat=is_chat, stream=bool(body.stream), request_id=body.request_id
        )
        detokenizer = self._make_detokenizer(body, submit)
        generation = Generation(body, builder, detokenizer, partial(self._engine.stop, submit.id))
        self._engine.submit(submit, generation)
        try:
            return await (generation.stream(request) if body.stream else generation.respond())
        finally:  # it is still running only if the client has disconnected
            self._engine.cancel(submit.id, printable(request.headers.get("X-Request-Id", builder.id)))


def engine_failed(error: EngineError) -> ApiError:
    return ApiError(500, str(error), "engine_failed")


def model_not_found(requested: str, served: str) -> ApiError:
    return ApiError(404, f"the model {requested} is not served here; use {served}", "model_not_found")


def _sampling_params(body: GenerationRequest) -> SamplingParams:
    temperature = 1.0 if body.temperature is None else body.temperature
    if temperature < _MIN_TEMPERATURE or body.top_p == 0:  # top_p 0 keeps only the most likely token
        return SamplingParams()
    seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
    return SamplingParams(temperature, max(body.top_k or 0, 0), body.top_p or 1.0, seed)


async def _run(make_prompt: Callable[[], list[int]], body_bytes: int) -> list[int]:
    return make_prompt() if body_bytes < _MAX_INLINE_BODY_BYTES else await asyncio.to_thread(make_prompt)
