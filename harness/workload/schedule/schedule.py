"""The schedule: every length and time of a run, fixed before it starts. It is plain data, which workers share."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cbench.harness.arrays import Floats, Ints, Mask
from cbench.harness.workload.call_tree import CallTree, first_rows
from cbench.harness.workload.requests import NO_EXTRAS, Extras, VerbatimRequest
from cbench.harness.workload.segments import Segments
from cbench.harness.workload.traces.rows import Conversation, HashIds, SessionLabels


class ConcurrencyLimit(NamedTuple):
    """A cap on requests in flight. Streams whose limits have the same name share it."""

    name: str
    size: int


class Pace(NamedTuple):
    """How fast a target responds to a class, on average."""

    ttft_s: float
    tpot_s: float

    def response_s(self, output_tokens: Any) -> Any:
        return self.ttft_s + self.tpot_s * (output_tokens - 1)


class UnderWay(NamedTuple):
    """Sessions that began before the run. Their requests and their own numbers are below zero."""

    due_s: Floats  # for each row, unless it waits for one that is still to come; NaN for a row of the past
    primed: Ints  # the rows whose prompts' beginnings are cached before the run, the least recently used first
    primed_tokens: Ints  # how much of each, after the shared prefix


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
    tree: CallTree | None = None  # None if each turn of a session follows and continues the one before it
    under_way: UnderWay | None = None  # in place of `arrivals`
    concurrency: int = 0
    user_think_s: float = 0.0  # a closed loop's pause between sessions
    start_s: float = 0.0  # below 0 for a warm-up
    until_s: float = math.inf  # nothing is scheduled from here on
    max_requests: int | None = None
    concurrency_limit: ConcurrencyLimit | None = None
    prefix_tokens: int = 0
    prefix_groups: Ints | None = None  # for each session
    prefix_name: str | None = None  # streams with one name share their prefixes; None keeps them to this class
    subagent_prefix_tokens: int | None = None  # None gives sub-agents the class's prefix
    blocks: HashIds | None = None
    segments: Segments | None = None
    texts: list[str] | None = None  # real prompts, with a conversation's messages joined; empty for a synthetic one
    messages: list[Conversation | None] | None = None  # for rows of `texts` that are more than one user message
    distinct_texts: int = 1  # the texts repeat after this many rows
    add_chat_template: bool = False  # prompt_tokens does not include what the server's template adds
    has_cache_buster: bool = True  # before each of the texts
    verbatim: list[VerbatimRequest] | None = None  # sent in place of the texts
    keeps_limits: bool = False  # they are sent with their own limits on tokens, if any, and not with output_tokens
    extras: Extras = NO_EXTRAS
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

    @cached_property
    def models(self) -> list[str]:
        """Those that its requests name."""
        named = self.extras.models or (request.model for request in self.verbatim or ())
        return list(filter(None, dict.fromkeys(named)))

    @cached_property
    def features(self) -> list[str]:
        """Which of tools, a schema and images it has."""
        return self.extras.features or sorted(set[str]().union(*(r.features for r in self.verbatim or ())))

    @property
    def ends_itself(self) -> bool:
        """Its output lengths are only limits, and no server is asked to reach them."""
        return bool(self.verbatim) or self.extras.constrains_output

    @property
    def answer_tokens(self) -> Ints:
        """What a later turn repeats of each response."""
        return self.output_tokens - self.extras.reasoning_tokens(self.output_tokens)

    def total_prompt_tokens(self) -> Ints:
        """Each row's prompt with its prefix and earlier turns, if every response has its full length."""
        return self._total_prompt_tokens

    @cached_property
    def _total_prompt_tokens(self) -> Ints:
        if self.session_starts is None or not self.adds_history:
            return self.prompt_tokens + self.prefix_tokens
        if self.tree:
            lengths = self.prompt_tokens, self.answer_tokens, self.row_prefix_tokens()
            return self.tree.contexts(self.session_starts, *lengths)
        added = self.prompt_tokens + self.answer_tokens
        before = np.cumsum(added) - added
        history = before - np.repeat(before[self.session_starts[:-1]], np.diff(self.session_starts))
        return np.asarray(history + self.prompt_tokens + self.prefix_tokens)

    def row_prefix_tokens(self) -> Ints:
        if self.tree is None or self.subagent_prefix_tokens is None:
            return np.full(len(self.prompt_tokens), self.prefix_tokens)
        return np.where(self.tree.agents > 0, self.subagent_prefix_tokens, self.prefix_tokens)

    def take_sessions(self, sessions: Ints) -> tuple["RequestStream", Ints]:
        """A stream of these sessions, without their arrivals, and the rows that it has."""
        starts, rows, taken = self.session_starts, sessions, dict[str, Any](arrivals=None)
        if starts is not None:
            sizes = np.diff(starts)[sessions]
            rows, taken["session_starts"] = first_rows(starts[sessions], sizes), np.append(0, sizes.cumsum())
        for name in (
            "prompt_tokens",
            "output_tokens",
            "think_s",
            "cancels",
            "session_labels",
            "tree",
            "blocks",
            "segments",
        ):
            taken[name] = None if (values := getattr(self, name)) is None else values.take(rows)
        for name in ("texts", "messages", "verbatim"):
            taken[name] = (values := getattr(self, name)) and [values[row] for row in rows.tolist()]
        taken["prefix_groups"] = None if self.prefix_groups is None else self.prefix_groups[sessions]
        return replace(self, **taken), rows

    def with_synthetic(self, is_synthetic: list[bool]) -> "RequestStream":
        """These rows' real prompts give way to synthetic ones of their lengths."""
        texts = self.texts and ["" if new else text for text, new in zip(self.texts, is_synthetic, strict=True)]
        messages = self.messages and [
            None if new else old for old, new in zip(self.messages, is_synthetic, strict=True)
        ]
        return replace(self, texts=texts, messages=messages)


@dataclass(frozen=True)
class Schedule:
    streams: list[RequestStream]
    offered_s: float | None  # the span over which arrivals are offered; None for closed loops and offline
    max_requests: int | None = None  # these two end a closed loop, whose count is not known beforehand
    min_requests: int = 0
    notes: tuple[str, ...] = ()
    # With a steady start, a request is measured by its own time, not its session's, and max_requests ends any run.
    is_steady: bool = False
    expected: dict[str, int] = field(default_factory=dict)  # the requests of each class that an open loop then sends
    held_paces: dict[str, Pace] = field(default_factory=dict)  # by class: sessions keep to it, and shorten their pauses
    only_primes: bool = False  # it sends only what warms the caches

    @property
    def measured(self) -> list[RequestStream]:
        return [stream for stream in self.streams if not (stream.is_warmup or stream.under_way)]

    @property
    def num_requests(self) -> int | None:
        """An upper bound on the measured requests; None when that depends on the server's speed."""
        if self.is_steady:
            return self.max_requests
        counts = [stream.max_requests if stream.concurrency else len(stream.prompt_tokens) for stream in self.measured]
        known = [count for count in counts if count is not None]
        if len(known) < len(counts):
            return self.max_requests
        return min(sum(known), self.max_requests or sum(known))

    def planned(self) -> dict[str, int]:
        """About how many requests each class of an open loop sends."""
        return {stream.name: len(stream.prompt_tokens) for stream in self.measured} | self.expected

    @property
    def start_s(self) -> float:
        return min(stream.start_s for stream in self.streams)

    @property
    def has_sessions(self) -> bool:
        return any(stream.session_starts is not None for stream in self.streams)

    @property
    def repeats_responses(self) -> bool:
        """Whether some prompts contain an earlier response."""
        return self.has_sessions or any(s.segments and s.segments.repeats_responses for s in self.streams)

    @property
    def has_conversations(self) -> bool:
        """Whether some prompts are lists of messages, which the completions API cannot carry as they are."""
        return any(stream.messages for stream in self.streams)

    @property
    def shares_prefixes(self) -> bool:
        return self.has_sessions or any(s.prefix_tokens or s.blocks or s.segments or s.texts for s in self.streams)

    def lengths(self) -> tuple[Ints, Ints]:
        """Prompt and output tokens of the measured rows."""
        prompts, outputs = zip(*((s.total_prompt_tokens(), s.output_tokens) for s in self.measured), strict=True)
        return np.concatenate(prompts), np.concatenate(outputs)

    def input_tokens(self) -> Ints:
        """What must fit into a context: a row's prompt, or one input of its batch."""
        return np.concatenate([stream.total_prompt_tokens() // stream.extras.batch_size for stream in self.measured])

    def arrivals(self) -> Floats:
        return np.sort(np.concatenate([[], *(s.arrivals for s in self.measured if s.arrivals is not None)]))
