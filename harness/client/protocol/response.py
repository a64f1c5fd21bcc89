"""A response as every API's events build it: the times of its tokens, its counts, and how it ended."""

from array import array
from bisect import bisect_right
from hashlib import blake2b

from cbench.harness.client.http.sse import MAX_EVENT_BYTES
from cbench.harness.client.protocol.decoding import MAX_COUNT, Event, convert_valid_fields, is_valid, loads, printable
from cbench.harness.results.records import TOOL_CALLS, Record, ServerStats

NORMAL_FINISH_REASONS = frozenset(
    [
        *("stop", "length", "eos", "eos_token", *TOOL_CALLS),
        *("end_turn", "max_tokens", "stop_sequence", "pause_turn", "model_context_window_exceeded"),
    ]
)
_THINK, _END_OF_THINK = b"<think>", b"</think>"

# A response is buffered if so many of its tokens came with the first one that TPOT would be a tenth too low.
_MIN_BUFFERED_TOKENS, _MIN_BUFFERED_SHARE = 4, 0.1
_BURST_GAP_S = 0.00025  # events closer than this were not generated one after the other
_MIN_DECODE_STEP_S, _MIN_HOLD_S = 0.001, 0.02  # a shorter wait for the first token cannot have hidden the burst


class Response:
    """Each API reads its own events, and hands their tokens to `add_tokens`."""

    is_streamed = True
    max_body_bytes = MAX_EVENT_BYTES  # of one that comes whole

    def __init__(self) -> None:
        self.times, self.tokens = array("d"), array("i")  # of each event that carries tokens
        self.num_tokens = 0
        self.text = bytearray()  # of the answer, with any tool calls
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.code: str | None = None
        self.is_done = False
        self.has_event_counts = False  # the server counts the tokens of each event, not only their total
        self.has_reasoning = False  # that the server sets apart from the answer
        self._begins_with_call = False
        self._text_ends = array("i")  # the length of the text after each event
        # As the server counts them.
        self._prompt_tokens = self._output_tokens = self._reasoning_tokens = 0
        self._stats: ServerStats | None = None

    @property
    def finished_normally(self) -> bool:
        return self.error is None and self.finish_reason in NORMAL_FINISH_REASONS and bool(self.times)

    def answer_tokens(self, record: Record) -> int:
        """Those that a later turn repeats. Reasoning that the server sets apart is not sent back."""
        reasoning = self.tokens[: bisect_right(self._text_ends, 0)] if self.has_reasoning else ()
        return max(record.output_tokens - sum(reasoning), 0)

    def add_event(self, kind: bytes, data: bytes, time: float) -> None:
        raise NotImplementedError

    def add_body(self, body: bytes, time: float) -> None:
        """A response that came whole."""
        self.add_event(b"", body, time)

    def add_tokens(self, time: float, answer: str | None, tokens: int = 1) -> None:
        self.num_tokens += tokens
        self.times.append(time)
        self.tokens.append(tokens)
        if answer:
            self.text += answer.encode("utf-8", "replace")
        self._text_ends.append(len(self.text))

    def add_call(self, time: float, answer: str | None, tokens: int = 1) -> None:
        """The model has generated a tool's name, so that event carries tokens."""
        self._begins_with_call |= not self.times
        self.add_tokens(time, answer, tokens)

    def add_reasoning(self, time: float) -> None:
        self.has_reasoning = True
        self.add_tokens(time, None)

    def set_error(self, body: bytes) -> None:
        """Takes the server's message and code from an error body, in any of the shapes that servers use."""
        text = body.decode(errors="replace")
        try:
            error = loads(text)
        except (ValueError, RecursionError):
            error = text
        if isinstance(error, dict):
            if isinstance(error.get("cbench"), dict):
                self._stats = convert_valid_fields(error["cbench"], ServerStats)
            error = error["response"] if isinstance(error.get("response"), dict) else error
            details = error["error"] if isinstance(error.get("error"), dict) else error
            codes = (details.get(key) for key in ("code", "error_type", "http_status_code", "type"))
            self.code = next((printable(code) for code in codes if code is not None), None)
            error = details.get("message") or details.get("detail") or details.get("error") or text
        self.error, self.is_done = printable(error), True

    def fill(self, record: Record) -> None:
        total = self._output_tokens or (self.num_tokens if self.has_event_counts else 0)
        if self._reasoning_tokens and not self.has_reasoning and self._reasoning_tokens <= total:
            record.hidden_reasoning_tokens = self._reasoning_tokens
            total -= self._reasoning_tokens
        if (total or record.hidden_reasoning_tokens) and 2 * total >= len(self.times):
            record.counted_by = "server"
            if self.tokens and total > self.num_tokens:
                self._place_uncounted(total - self.num_tokens)
        else:  # no count, or one too small to be cumulative
            total = len(self.times)
            self.tokens = array("i", [1]) * total
        record.output_tokens, record.first_answer_s = total, self._first_answer_s()
        record.reply_digest = blake2b(self.text, digest_size=8).hexdigest() if self.times else None
        self._fill_from_server(record)

    def _place_uncounted(self, count: int) -> None:
        """The tokens that no event accounts for go to the last, but a tool-call parser holds back a call's first."""
        times, tokens = self.times, self.tokens
        if self.has_event_counts or not self._begins_with_call:
            tokens[-1] += count
            return
        tokens[0] += count
        if len(times) > 1 and times[1] - times[0] <= _BURST_GAP_S:  # the arguments began in the same step
            tokens[0], tokens[1] = tokens[0] + tokens[1], 0

    def _fill_from_server(self, record: Record) -> None:
        record.prompt_tokens = self._prompt_tokens or None
        record.server_stats = self._stats and _possible_stats(self._stats, record.prompt_tokens)
        record.event_times, record.event_tokens = self.times.tobytes(), self.tokens.tobytes()

    def _first_answer_s(self) -> float | None:
        """A server with no reasoning parser leaves the reasoning in the text. Its template may write the first tag."""
        if self.has_reasoning:
            start = 0
        elif (end := self.text.find(_END_OF_THINK)) >= 0:
            start = len(self.text) - len(self.text[end + len(_END_OF_THINK) :].lstrip())
        else:
            return self.times[0] if self.times and not self.text[:64].lstrip().startswith(_THINK) else None
        event = bisect_right(self._text_ends, start)
        return self.times[event] if event < len(self.times) else None

    def _decode_leniently(self, kind: bytes, data: bytes, event: type[Event], tokens_field: str) -> Event:
        """For the end marker, a heartbeat, JSON that holds half a character, and an invalid field."""
        if data.strip() == b"[DONE]":
            self.is_done = True
        elif data.strip() and self._is_own_event(kind):
            text = data.decode(errors="replace")
            try:
                fields = loads(text)
                if is_valid((tokens_field,), fields.get(tokens_field), event):
                    return convert_valid_fields(fields, event)
            except (ValueError, AttributeError, RecursionError):
                pass
            self.error, self.is_done = f"an event is not a completion: {printable(text)}", True
        return event()

    def _is_own_event(self, kind: bytes) -> bool:
        """Whether an event of this name belongs to the API, and is no gateway's heartbeat."""
        return kind in (b"", b"message")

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


def _possible_stats(stats: ServerStats, prompt_tokens: int | None) -> ServerStats:
    for name in stats.__struct_fields__:
        value = getattr(stats, name)
        if isinstance(value, int | float) and not 0 <= value <= MAX_COUNT:
            setattr(stats, name, None)
    if prompt_tokens and (stats.cached_tokens or 0) > prompt_tokens:
        stats.cached_tokens = None
    return stats
