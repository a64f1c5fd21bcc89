"""Reads a response's events: which of them carry tokens, how many, and whether the response finished normally.

A number from the server is used only if it is possible. An impossible one leaves that field unknown.
"""

import json
from array import array
from hashlib import blake2b
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from cbench.harness.results.records import Record, ServerStats

NORMAL_FINISH_REASONS = frozenset(
    ["stop", "length", "eos", "eos_token", "stop_sequence", "end_turn", "max_tokens", "tool_calls", "function_call"]
)
_MAX_COUNT = 2**30
Count = Annotated[int, Meta(ge=0, le=_MAX_COUNT)]

# A response is buffered if so many of its tokens came with the first one that TPOT would be a tenth too low.
_MIN_BUFFERED_TOKENS, _MIN_BUFFERED_SHARE = 4, 0.1
_BURST_GAP_S = 0.00025  # events closer than this were not generated one after the other
_MIN_DECODE_STEP_S, _MIN_HOLD_S = 0.001, 0.02  # a shorter wait for the first token cannot have hidden the burst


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
    queue_time_ms: Annotated[float, Meta(ge=0, le=_MAX_COUNT)] | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _LlamaCppTimings | None = None
    metrics: _VllmMetrics | None = None
    cbench: ServerStats | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


class Response:
    __slots__ = (
        "_has_reasoning",
        "_stats",
        "_usage",
        "code",
        "error",
        "finish_reason",
        "first_answer_s",
        "has_event_counts",
        "is_done",
        "num_tokens",
        "text",
        "times",
        "token_ids",
        "tokens",
    )

    def __init__(self) -> None:
        self.times, self.tokens = array("d"), array("i")  # of each event that carries tokens
        self.num_tokens = 0
        self.text = bytearray()
        self.token_ids: list[int] = []
        self.first_answer_s: float | None = None
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.code: str | None = None
        self.is_done = False
        self.has_event_counts = False  # the server counts the tokens of each event, not only their total
        self._has_reasoning = False
        self._usage = _Usage()
        self._stats: ServerStats | None = None

    @property
    def finished_normally(self) -> bool:
        return self.error is None and self.finish_reason in NORMAL_FINISH_REASONS and bool(self.times)

    def add_event(self, kind: bytes, data: bytes, time: float) -> None:
        if kind == b"error":
            return self.set_error(data)
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            chunk = self._decode_leniently(kind, data)
        if chunk.cbench:
            self._stats = chunk.cbench
        if chunk.error or chunk.object == "error":
            return self.set_error(data)
        running_count = self._read_counts(chunk) if chunk.usage or chunk.timings or chunk.metrics else 0
        if chunk.choices:
            self._add_choice(chunk.choices[0], running_count, time)
        return None

    def set_error(self, body: bytes) -> None:
        """Takes the server's message and code from an error body, in any of the shapes that servers use."""
        text = body.decode(errors="replace")
        try:
            error = json.loads(text, parse_int=_parse_int)
        except (ValueError, RecursionError):
            error = text
        if isinstance(error, dict):
            self._stats = _convert_valid_fields({"cbench": error.get("cbench")}).cbench or self._stats
            details = error["error"] if isinstance(error.get("error"), dict) else error
            codes = (details.get(key) for key in ("code", "error_type", "http_status_code", "type"))
            self.code = next((_printable(code) for code in codes if code is not None), None)
            error = details.get("message") or details.get("detail") or details.get("error") or text
        self.error, self.is_done = _printable(error), True

    def fill(self, record: Record) -> None:
        usage = self._usage
        total = usage.completion_tokens or (self.num_tokens if self.has_event_counts else 0)
        reasoning = usage.completion_tokens_details and usage.completion_tokens_details.reasoning_tokens
        if reasoning and not self._has_reasoning and reasoning <= total:
            record.hidden_reasoning_tokens = reasoning
            total -= reasoning
        if (total or record.hidden_reasoning_tokens) and 2 * total >= len(self.times):
            record.counted_by = "server"
            if self.tokens and total > self.num_tokens:  # the last event takes the tokens that no event accounts for
                self.tokens[-1] += total - self.num_tokens
        else:  # no count, or one too small to be cumulative
            total = len(self.times)
            self.tokens = array("i", [1]) * total
        record.output_tokens, record.prompt_tokens = total, usage.prompt_tokens or None
        if usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens is not None:
            self._server_stats().cached_tokens = usage.prompt_tokens_details.cached_tokens
        record.server_stats = self._stats and _possible_stats(self._stats, record.prompt_tokens)
        record.event_times, record.event_tokens = self.times.tobytes(), self.tokens.tobytes()
        record.first_answer_s = self.first_answer_s
        record.reply_digest = blake2b(self.text, digest_size=8).hexdigest() if self.times else None

    def _add_choice(self, choice: _Choice, running_count: int, time: float) -> None:
        answer, reasoning = choice.text, None
        delta = choice.delta or choice.message
        if delta:
            answer = answer or delta.content or delta.refusal or _call_text(delta.tool_calls or delta.function_call)
            reasoning = delta.reasoning or delta.reasoning_content
            if reasoning:
                self._has_reasoning = True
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
            tokens = max(running_count - self.num_tokens, 0) if running_count else 1
            self.num_tokens += tokens
            self.times.append(time)
            self.tokens.append(tokens)
            if answer:
                self.text += (answer if type(answer) is str else str(answer)).encode("utf-8", "replace")
            if self.first_answer_s is None and (answer or not self._has_reasoning):
                self.first_answer_s = time

    def _read_counts(self, chunk: _Chunk) -> int:
        """Returns the number of output tokens so far, or 0 if the chunk does not give it."""
        count, usage, known = 0, chunk.usage, self._usage
        if usage:  # Ollama sends zeros until the end, and some servers send each field once
            count = usage.completion_tokens or 0
            known.completion_tokens = count or known.completion_tokens
            known.prompt_tokens = usage.prompt_tokens or known.prompt_tokens
            known.prompt_tokens_details = usage.prompt_tokens_details or known.prompt_tokens_details
            known.completion_tokens_details = usage.completion_tokens_details or known.completion_tokens_details
        if chunk.metrics and chunk.metrics.queue_time_ms is not None:
            self._server_stats().queue_s = chunk.metrics.queue_time_ms / 1e3
        if chunk.timings:
            count = chunk.timings.predicted_n or count
            if chunk.timings.cache_n is not None:
                self._server_stats().cached_tokens = chunk.timings.cache_n
        return count

    def _decode_leniently(self, kind: bytes, data: bytes) -> _Chunk:
        """For the end marker, a heartbeat, JSON that holds half a character, and an invalid field."""
        if data.strip() == b"[DONE]":
            self.is_done = True
        elif data.strip() and kind in (b"", b"message"):
            text = data.decode(errors="replace")
            try:
                fields = json.loads(text, parse_int=_parse_int)
                msgspec.convert(fields.get("choices"), list[_Choice] | None, strict=False)
                return _convert_valid_fields(fields)
            except (ValueError, AttributeError, RecursionError):
                self.error, self.is_done = f"an event is not a completion: {_printable(text)}", True
        return _Chunk()

    def _server_stats(self) -> ServerStats:
        self._stats = self._stats or ServerStats()
        return self._stats


def is_buffered(record: Record) -> bool:
    """Whether too many tokens arrived together with the first for the response to have a TPOT."""
    times, tokens = memoryview(record.event_times).cast("d"), memoryview(record.event_tokens).cast("i")
    if len(times) < 2 or record.sent_s is None:
        return bool(times) and record.output_tokens >= _MIN_BUFFERED_TOKENS
    wait_s = times[0] - record.sent_s
    burst = 1
    for index in range(1, len(times)):
        elapsed_s = times[index] - times[0]
        if elapsed_s > wait_s / 20:
            break
        if elapsed_s <= index * _BURST_GAP_S:
            burst = index + 1
    burst_tokens: float = sum(tokens[:burst])
    if max(tokens[:-1]) == 1:  # no counts for single events, so assume that each holds an equal share
        burst_tokens = burst * record.output_tokens / len(times)
    held = burst_tokens - tokens[0]  # TPOT already leaves out the first event's tokens
    is_large = held >= max(_MIN_BUFFERED_TOKENS, _MIN_BUFFERED_SHARE * record.output_tokens)
    return is_large and wait_s >= max(held * _MIN_DECODE_STEP_S, _MIN_HOLD_S)


def _convert_valid_fields(fields: dict[str, object]) -> _Chunk:
    """Converts a decoded event, leaving out each field whose value is invalid."""
    return msgspec.convert(_valid_fields(fields, ()), _Chunk, strict=False)


def _valid_fields(fields: dict[str, object], path: tuple[str, ...]) -> dict[str, object]:
    valid = {}
    for key, value in fields.items():
        if _is_valid((*path, key), value):
            valid[key] = value
        elif isinstance(value, dict) and _is_valid((*path, key), {}):
            valid[key] = _valid_fields(value, (*path, key))
    return valid


def _is_valid(path: tuple[str, ...], value: object) -> bool:
    for key in reversed(path):
        value = {key: value}
    try:
        msgspec.convert(value, _Chunk, strict=False)
    except ValueError:
        return False
    return True


def _parse_int(digits: str) -> int | None:
    return int(digits) if len(digits) < 20 else None


def _possible_stats(stats: ServerStats, prompt_tokens: int | None) -> ServerStats:
    for name in stats.__struct_fields__:
        value = getattr(stats, name)
        if isinstance(value, int | float) and not 0 <= value <= _MAX_COUNT:
            setattr(stats, name, None)
    if prompt_tokens and (stats.cached_tokens or 0) > prompt_tokens:
        stats.cached_tokens = None
    return stats


def _printable(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="replace").decode()


def _call_text(calls: Any) -> str:
    """A tool call's name and arguments are generated output. Its id is not."""
    if not calls:
        return ""
    calls = calls if isinstance(calls, list) else [calls]
    functions = [call.get("function") or call for call in calls if isinstance(call, dict)]
    return "".join(f"{f.get('name') or ''}{f.get('arguments') or ''}" for f in functions if isinstance(f, dict))
