"""OpenAI's completions and chat completions, whose events have one form."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from cbench.harness.client.protocol.apis.adapter import Adapter, Fields
from cbench.harness.client.protocol.decoding import MAX_COUNT, Count
from cbench.harness.client.protocol.dialects import Dialect
from cbench.harness.client.protocol.response import Response
from cbench.harness.results.records import Record, ServerStats
from cbench.harness.workload.requests import TOOL_CHOICES


class _Delta(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None  # from a server that does not stream
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _UsageDetails(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _UsageDetails | None = None
    completion_tokens_details: _UsageDetails | None = None


class _LlamaCppTimings(Struct, gc=False):
    predicted_n: Count | None = None
    cache_n: Count | None = None


class _VllmMetrics(Struct, gc=False):
    queue_time_ms: Annotated[float, Meta(ge=0, le=MAX_COUNT)] | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _LlamaCppTimings | None = None
    metrics: _VllmMetrics | None = None
    cbench: ServerStats | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


class Completion(Response):
    _cached_tokens: int | None = None  # from the usage, which goes before llama.cpp's timings

    def add_event(self, kind: bytes, data: bytes, time: float) -> None:
        if kind == b"error":
            return self.set_error(data)
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            chunk = self._decode_leniently(kind, data, _Chunk, "choices")
        if chunk.cbench:
            self._stats = chunk.cbench
        if chunk.error or chunk.object == "error":
            return self.set_error(data)
        running_count = self._read_counts(chunk) if chunk.usage or chunk.timings or chunk.metrics else 0
        if chunk.choices:
            self._add_choice(chunk.choices[0], running_count, time)
        return None

    def fill(self, record: Record) -> None:
        if self._cached_tokens is not None:
            self._server_stats().cached_tokens = self._cached_tokens
        super().fill(record)

    def _add_choice(self, choice: _Choice, running_count: int, time: float) -> None:
        answer, reasoning, delta = choice.text, None, choice.delta or choice.message
        if answer and not (delta or running_count or choice.token_ids or choice.finish_reason):  # the usual event
            return self.add_tokens(time, answer)
        add = self.add_tokens
        if delta:
            answer = answer or delta.content or delta.refusal
            if not answer:
                answer = _call_text(delta.tool_calls or delta.function_call)
                add = self.add_call if answer else add
            answer = answer if type(answer) is str else str(answer)
            reasoning = delta.reasoning or delta.reasoning_content
            if reasoning:
                self.has_reasoning = True
        if choice.token_ids:
            self.token_ids += choice.token_ids
            running_count = running_count or len(self.token_ids)
        if running_count:
            # A count that first appears on a last or empty event is a total, and says nothing about that event.
            is_total = not self.has_event_counts and self.times and (choice.finish_reason or not (answer or reasoning))
            if is_total or self.finish_reason:
                running_count = 0
            elif not choice.finish_reason:
                self.has_event_counts = True
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
        if answer or reasoning or running_count > self.num_tokens:
            add(time, answer, max(running_count - self.num_tokens, 0) if running_count else 1)
        return None

    def _read_counts(self, chunk: _Chunk) -> int:
        """Returns the number of output tokens so far, or 0 if the chunk does not give it."""
        count, usage = 0, chunk.usage
        if usage:  # Ollama sends zeros until the end, and some servers send each field once
            count = usage.completion_tokens or 0
            self._output_tokens = count or self._output_tokens
            self._prompt_tokens = usage.prompt_tokens or self._prompt_tokens
            if usage.prompt_tokens_details:
                self._cached_tokens = usage.prompt_tokens_details.cached_tokens
            if usage.completion_tokens_details:
                self._reasoning_tokens = usage.completion_tokens_details.reasoning_tokens or 0
        if chunk.metrics and chunk.metrics.queue_time_ms is not None:
            self._server_stats().queue_s = chunk.metrics.queue_time_ms / 1e3
        if chunk.timings:
            count = chunk.timings.predicted_n or count
            if chunk.timings.cache_n is not None:
                self._server_stats().cached_tokens = chunk.timings.cache_n
        return count


def _call_text(calls: Any) -> str:
    """A tool call's name and arguments are generated output. Its id is not."""
    if not calls:
        return ""
    calls = calls if isinstance(calls, list) else [calls]
    functions = [call.get("function") or call for call in calls if isinstance(call, dict)]
    return "".join(f"{f.get('name') or ''}{f.get('arguments') or ''}" for f in functions if isinstance(f, dict))


class Chat(Adapter):
    response_type = Completion
    text_part = b'{"type":"text","text":"%b"}'
    image_part = b',{"type":"image_url","image_url":{"url":"data:image/jpeg;base64,', b'"}}'

    def streaming(self, dialect: Dialect) -> Fields:
        return {"stream": True, "stream_options": dialect.fields.get("stream_options")}

    def settings(self, dialect: Dialect) -> Fields:
        return dialect.fields

    def length_field(self, dialect: Dialect) -> str | None:
        return dialect.chat_length_field

    def tools(self, tools: list[Fields], choice: str | None) -> Fields:
        def nested(tool: Fields) -> Fields:
            return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}

        return {
            "tools": [nested(tool) if tool["type"] == "function" else tool for tool in tools],
            "tool_choice": choice if choice in (None, *TOOL_CHOICES) else nested({"name": choice}),
        }

    def schema(self, schema: Fields) -> Fields:
        return {"response_format": {"type": "json_schema", "json_schema": schema}}


class Completions(Chat):
    has_roles = False

    def length_field(self, dialect: Dialect) -> str | None:
        return "max_tokens"
