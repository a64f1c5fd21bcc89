"""A trace's requests, as arrays."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cbench.harness.arrays import Floats, Ints, Mask
from cbench.harness.workload.call_tree import CallTree, first_rows
from cbench.harness.workload.requests import VerbatimRequest
from cbench.harness.workload.segments import Segments

Conversation = list[dict[str, object]]  # OpenAI chat messages. Each has a role, and content that is text


@dataclass(frozen=True)
class HashIds:
    """Rows that have the same id at some position have the same tokens up to the end of that block."""

    ids: Ints
    starts: Ints  # where each row's ids begin
    counts: Ints
    tokens: int  # in each block

    def of(self, row: int) -> list[int]:
        return list(self.ids[self.starts[row] :][: self.counts[row]].tolist())

    def take(self, rows: Ints) -> "HashIds":
        return replace(self, starts=self.starts[rows], counts=self.counts[rows])


@dataclass(frozen=True)
class SessionLabels:
    """For each row of a trace whose turns all have their own times: its session, and how many turns that has."""

    ids: Ints
    turns: Ints

    def take(self, rows: Ints) -> "SessionLabels":
        return SessionLabels(self.ids[rows], self.turns[rows])


@dataclass(frozen=True)
class TraceRows:
    """A row for each request. The turns of a session are consecutive rows, which all have the session's time."""

    prompt_tokens: Ints
    output_tokens: Ints | None
    times: Floats | None = None
    texts: list[str] | None = None
    messages: list[Conversation | None] | None = None
    verbatim: list[VerbatimRequest] | None = None  # sent in place of the texts, which then only give the lengths
    blocks: HashIds | None = None
    is_first_turn: Mask | None = None  # None if every row is a session
    think_s: Floats | None = None
    session_labels: SessionLabels | None = None
    tree: CallTree | None = None  # None if each turn of a session follows the one before it
    segments: Segments | None = None  # `prompt_tokens` is then the whole prompt, also for a later turn
    cached_tokens: Ints | None = None  # as logged, until they have been turned into segments
    tick_s: float | None = None  # set when the clock is so coarse that many arrivals share a tick
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt_tokens)

    @cached_property
    def _session_starts(self) -> Ints:
        assert self.is_first_turn is not None
        return np.append(np.flatnonzero(self.is_first_turn), len(self))

    @property
    def num_sessions(self) -> int:
        return len(self) if self.is_first_turn is None else len(self._session_starts) - 1

    @property
    def is_agents(self) -> bool:
        """Such sessions stand for many like them, so they may be replayed again and again."""
        return self.is_first_turn is not None and bool(self.tree or self.segments)

    def session_times(self) -> Floats:
        assert self.times is not None
        return self.times if self.is_first_turn is None else self.times[self.is_first_turn]

    def session_turns(self, sessions: Ints) -> Ints:
        return np.diff(self._session_starts)[sessions]

    def take_sessions(self, sessions: Ints, turns: Ints) -> "TraceRows":
        """The first `turns` rows of each of these sessions."""
        return self.take(first_rows(self._session_starts[sessions], turns))

    def take(self, rows: Ints) -> "TraceRows":
        return replace(
            self,
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=None if self.output_tokens is None else self.output_tokens[rows],
            times=None if self.times is None else self.times[rows],
            texts=self.texts and [self.texts[row] for row in rows.tolist()],
            messages=self.messages and [self.messages[row] for row in rows.tolist()],
            verbatim=self.verbatim and [self.verbatim[row] for row in rows.tolist()],
            blocks=self.blocks and self.blocks.take(rows),
            session_labels=self.session_labels and self.session_labels.take(rows),
            is_first_turn=None if self.is_first_turn is None else self.is_first_turn[rows],
            think_s=None if self.think_s is None else self.think_s[rows],
            tree=self.tree and self.tree.take(rows),
            segments=self.segments and self.segments.take(rows),
            cached_tokens=None if self.cached_tokens is None else self.cached_tokens[rows],
        )
