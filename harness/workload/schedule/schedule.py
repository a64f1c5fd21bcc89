"""The schedule: every length and time of a run, fixed before it starts. It is plain data, which workers share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cbench.harness.arrays import Floats, Ints, Mask
from cbench.harness.workload.traces.rows import Conversation, HashIds, SessionLabels


class ConcurrencyLimit(NamedTuple):
    """A cap on requests in flight. Streams whose limits have the same name share it."""

    name: str
    size: int


@dataclass(frozen=True)
class RequestStream:
    """The requests of one class, a row each. A session is consecutive rows: the first arrives, and the rest follow it.

    A closed loop has `concurrency` and no `arrivals`, and reuses its rows from the start if it runs out.
    """

    name: str
    prompt_tokens: Ints  # what each turn adds, without the shared prefix and the earlier turns
    output_tokens: Ints
    arrivals: Floats | None = None  # for each session
    session_starts: Ints | None = None  # each session's first row, then the number of rows; None if each has one row
    think_s: Floats | None = None  # the pause before each later turn
    session_labels: SessionLabels | None = None  # in place of those two, where each turn has its own arrival
    adds_history: bool = True  # a later turn carries the earlier prompts and responses
    concurrency: int = 0
    user_think_s: float = 0.0  # a closed loop's pause between sessions
    start_s: float = 0.0  # below 0 for a warm-up
    until_s: float = math.inf  # nothing is scheduled from here on
    max_requests: int | None = None
    concurrency_limit: ConcurrencyLimit | None = None
    prefix_tokens: int = 0
    prefix_groups: Ints | None = None  # for each session
    prefix_name: str | None = None  # streams with one name share their prefixes; None keeps them to this class
    blocks: HashIds | None = None
    texts: list[str] | None = None  # real prompts, with a conversation's messages joined; empty for a synthetic one
    messages: list[Conversation | None] | None = None  # for rows of `texts` that are more than one user message
    distinct_texts: int = 1  # the texts repeat after this many rows
    add_chat_template: bool = False  # prompt_tokens does not include what the server's template adds
    verbatim: bool = False  # send the texts with no cache buster before them
    cancels: Mask | None = None
    cancel_after_s: float | None = None
    cancel_after_tokens: int | None = None
    tenant: str | None = None
    priority: int | None = None
    deadline_s: float | None = None

    @property
    def sessions(self) -> int:
        return len(self.prompt_tokens) if self.session_starts is None else len(self.session_starts) - 1

    @property
    def is_warmup(self) -> bool:
        return self.until_s <= 0

    def total_prompt_tokens(self) -> Ints:
        """Each row's prompt with its prefix and earlier turns, if every response has its full length."""
        if self.session_starts is None or not self.adds_history:
            return self.prompt_tokens + self.prefix_tokens
        before = np.cumsum(self.prompt_tokens + self.output_tokens) - self.prompt_tokens - self.output_tokens
        history = before - np.repeat(before[self.session_starts[:-1]], np.diff(self.session_starts))
        return np.asarray(history + self.prompt_tokens + self.prefix_tokens)


@dataclass(frozen=True)
class Schedule:
    streams: list[RequestStream]
    offered_s: float | None  # the span over which arrivals are offered; None for closed loops and offline
    max_requests: int | None = None  # these two end a closed loop, whose count is not known beforehand
    min_requests: int = 0
    notes: tuple[str, ...] = ()

    @property
    def measured(self) -> list[RequestStream]:
        return [stream for stream in self.streams if not stream.is_warmup]

    @property
    def num_requests(self) -> int | None:
        """An upper bound on the measured requests; None when that depends on the server's speed."""
        counts = [stream.max_requests if stream.concurrency else len(stream.prompt_tokens) for stream in self.measured]
        known = [count for count in counts if count is not None]
        if len(known) < len(counts):
            return self.max_requests
        return min(sum(known), self.max_requests or sum(known))

    @property
    def start_s(self) -> float:
        return min(stream.start_s for stream in self.streams)

    @property
    def has_sessions(self) -> bool:
        return any(stream.session_starts is not None for stream in self.streams)

    @property
    def has_conversations(self) -> bool:
        """Whether some prompts are lists of messages, which only the chat API can carry as they are."""
        return any(stream.messages for stream in self.streams)

    @property
    def shares_prefixes(self) -> bool:
        return self.has_sessions or any(s.prefix_tokens or s.blocks or s.texts for s in self.streams)

    def lengths(self) -> tuple[Ints, Ints]:
        """Prompt and output tokens of the measured rows."""
        prompts, outputs = zip(*((s.total_prompt_tokens(), s.output_tokens) for s in self.measured), strict=True)
        return np.concatenate(prompts), np.concatenate(outputs)

    def arrivals(self) -> Floats:
        return np.sort(np.concatenate([[], *(s.arrivals for s in self.measured if s.arrivals is not None)]))
