"""Reads a reply's events: which of them bear tokens, how many, and whether the reply ended well."""

import json
from array import array
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Struct

from cbench.harness.results.records import Record, ServerStats

_NORMAL_ENDS = {
    "stop",
    "length",
    "eos",
    "eos_token",
    "stop_sequence",
    "end_turn",
    "max_tokens",
    "tool_calls",
    "function_call",
}
_MAX_MESSAGE = 400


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


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(Struct, gc=False):
    predicted_n: int | None = None
    cache_n: int | None = None


class _Metrics(Struct, gc=False):
    queue_time_ms: float | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    metrics: _Metrics | None = None
    cbench: ServerStats | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


class Response:
    __slots__ = (
        "_count",
        "_figures",
        "_has_reasoned",
        "_has_running_count",
        "_usage",
        "code",
        "error",
        "finish_reason",
        "first_answer_s",
        "ids",
        "is_done",
        "text",
        "times",
        "tokens",
    )

    def __init__(self) -> None:
        self.times, self.tokens = array("d"), array("i")
        self.text = bytearray()
        self.ids: list[int] = []
        self.first_answer_s: float | None = None
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.code: str | None = None
        self.is_done = False
        self._count = 0
        self._has_running_count = self._has_reasoned = False
        self._usage: _Usage | None = None
        self._figures: ServerStats | None = None

    @property
    def count(self) -> int:
        return self._count

    @property
    def ended_well(self) -> bool:
        return self.error is None and self.finish_reason in _NORMAL_ENDS

    def add(self, kind: bytes, data: bytes, time: float) -> None:
        if kind == b"error":
            return self.fail(data)
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if (mended := self._read_odd(kind, data)) is None:
                return None
            chunk = mended
        self._figures = chunk.cbench or self._figures
        if chunk.error or chunk.object == "error":
            return self.fail(data)
        count = 0
        if (usage := chunk.usage) and (usage.completion_tokens or usage.prompt_tokens):  # Ollama sends zeros
            self._usage, count = usage, usage.completion_tokens or 0
        if chunk.timings or chunk.metrics:
            count = self._read_extras(chunk) or count
        if chunk.choices:
            self._add_choice(chunk.choices[0], count if 0 < count < 2**31 else 0, time)
        return None

    def fail(self, body: bytes) -> None:
        """Takes the server's own message from an error's body, in any of the shapes that servers give it."""
        text = body.decode(errors="replace")
        try:
            found = json.loads(text)
            self._figures = msgspec.convert(found["cbench"], ServerStats) if "cbench" in found else self._figures
            found = found.get("error") or found
        except (ValueError, TypeError, AttributeError, RecursionError):
            found = text
        if isinstance(found, dict):
            self.code = None if found.get("code") is None else str(found["code"])[:100]
            found = found.get("message") or found.get("detail") or json.dumps(found)
        self.error, self.is_done = " ".join(str(found).split()).encode(errors="replace").decode(), True

    def fill(self, record: Record) -> None:
        usage, total = self._usage, self._count
        if usage and usage.completion_tokens and 0 < usage.completion_tokens < 2**31:
            details = None if self._has_reasoned else usage.completion_tokens_details
            total = max(usage.completion_tokens - ((details and details.reasoning_tokens) or 0), 0)
            record.counted_by = "server"
        elif self._has_running_count:
            record.counted_by = "server"
        if self.tokens and total > self._count:  # only the total was told, so the last event takes what is left
            self.tokens[-1] += total - self._count
        if usage and usage.prompt_tokens and 0 < usage.prompt_tokens < 2**31:
            record.prompt_tokens = usage.prompt_tokens
        if usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens is not None:
            self._known().cached_tokens = usage.prompt_tokens_details.cached_tokens
        record.output_tokens, record.figures, record.code = total, self._figures, self.code
        record.event_times, record.event_tokens = self.times.tobytes(), self.tokens.tobytes()
        record.finish_reason, record.first_answer_s = self.finish_reason, self.first_answer_s
        record.reply_digest = blake2b(self.text, digest_size=8).hexdigest() if self.times else None

    def _add_choice(self, choice: _Choice, count: int, time: float) -> None:
        answer, other = choice.text, None
        if delta := choice.delta or choice.message:
            answer = answer or delta.content or delta.refusal or _call_text(delta.tool_calls or delta.function_call)
            if other := delta.reasoning or delta.reasoning_content:
                self._has_reasoned = True
        if choice.token_ids:
            self.ids += choice.token_ids
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            if not self._has_running_count and self.times:
                count = 0  # a total, which says nothing of this event
        elif count:
            self._has_running_count = True
        if answer or other or count > self._count:
            tokens = max(count - self._count, 0) if count else 1
            self._count += tokens
            self.times.append(time)
            self.tokens.append(tokens)
            if answer:
                self.text += (answer if type(answer) is str else str(answer)).encode(errors="replace")
            if self.first_answer_s is None and (answer or not (other or self._has_reasoned)):
                self.first_answer_s = time

    def _read_odd(self, kind: bytes, data: bytes) -> _Chunk | None:
        """The end marker, a heartbeat, or JSON that holds half a character."""
        if data.strip() == b"[DONE]":
            self.is_done = True
        elif data.strip() and kind in (b"", b"message"):
            try:
                return msgspec.convert(json.loads(data.decode(errors="replace")), _Chunk, strict=False)
            except (ValueError, RecursionError):
                self.error = f"an event is not a completion: {data[:_MAX_MESSAGE].decode(errors='replace')}"
                self.is_done = True
        return None

    def _read_extras(self, chunk: _Chunk) -> int | None:
        if chunk.metrics and chunk.metrics.queue_time_ms is not None:
            self._known().queue_s = chunk.metrics.queue_time_ms / 1e3
        if chunk.timings and chunk.timings.cache_n is not None:
            self._known().cached_tokens = chunk.timings.cache_n
        return chunk.timings.predicted_n if chunk.timings else None

    def _known(self) -> ServerStats:
        self._figures = self._figures or ServerStats()
        return self._figures


def _call_text(calls: Any) -> str:
    """A tool call's name and arguments are generated output. Its id is not."""
    if not calls:
        return ""
    functions = [c.get("function") or c for c in (calls if isinstance(calls, list) else [calls]) if isinstance(c, dict)]
    return "".join(f"{f.get('name') or ''}{f.get('arguments') or ''}" for f in functions if isinstance(f, dict))
