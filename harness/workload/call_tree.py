"""The shape of agents' sessions: which requests wait for which, and whose context each continues."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from cbench.harness.arrays import Floats, Ints


class Call(NamedTuple):
    """One request. It names earlier requests by their places in its session."""

    agent: int  # 0 is the session's own, and each sub-agent has a number
    waits_for: Sequence[int]  # it is sent a pause after the last of these has ended, or after the session's start
    continues: int | None  # its prompt begins with that request's prompt and response


@dataclass(frozen=True)
class CallTree:
    """A row for each request. A row names earlier ones by how far back they are, so any session can be taken out."""

    agents: Ints
    continues: Ints  # 0 for a row that begins a context
    wait_starts: Ints  # where each row's entries in `waits` begin
    wait_counts: Ints
    waits: Ints

    @classmethod
    def of(cls, sessions: Sequence[Sequence[Call]]) -> "CallTree":
        calls = [(place, call) for session in sessions for place, call in enumerate(session)]
        counts = np.array([len(call.waits_for) for _, call in calls], np.int64)
        return cls(
            np.array([call.agent for _, call in calls], np.int64),
            np.array([0 if call.continues is None else place - call.continues for place, call in calls], np.int64),
            counts.cumsum() - counts,
            counts,
            np.fromiter(chain.from_iterable([p - other for other in call.waits_for] for p, call in calls), np.int64),
        )

    @classmethod
    def linear(cls, session_starts: Ints) -> "CallTree":
        """Each turn follows and continues the one before it."""
        zeros, is_later = np.zeros(session_starts[-1], np.int64), np.ones(session_starts[-1], np.int64)
        is_later[session_starts[:-1]] = 0
        return cls(zeros, is_later, zeros, is_later.copy(), np.ones(1, np.int64))

    def waits_of(self, row: int) -> list[int]:
        return self.waits[self.wait_starts[row] :][: self.wait_counts[row]].tolist()

    def take(self, rows: Ints) -> "CallTree":
        """Of each session, they must be the first ones."""
        per_row = ("agents", "continues", "wait_starts", "wait_counts")
        return replace(self, **{name: getattr(self, name)[rows] for name in per_row})

    def timeline(self, session_starts: Ints, think_s: Floats, response_s: Floats) -> Floats:
        """When each request is sent, from its session's start, if the responses take so long."""
        sent_s = np.zeros(len(think_s))
        for rows in by_place(session_starts):
            ready_s, counts = np.zeros(len(rows)), self.wait_counts[rows]
            for number in range(counts.max()):
                waiting = np.flatnonzero(counts > number)
                others = rows[waiting] - self.waits[self.wait_starts[rows[waiting]] + number]
                ready_s[waiting] = np.maximum(ready_s[waiting], sent_s[others] + response_s[others])
            sent_s[rows] = ready_s + think_s[rows] * ((counts > 0) | (self.agents[rows] > 0))
        return sent_s

    def contexts(self, session_starts: Ints, prompt_tokens: Ints, output_tokens: Ints, prefix_tokens: Ints) -> Ints:
        """Each row's whole prompt, where `prompt_tokens` is what it adds."""
        totals = prompt_tokens + prefix_tokens
        for rows in by_place(session_starts):
            rows = rows[self.continues[rows] > 0]
            earlier = rows - self.continues[rows]
            totals[rows] = totals[earlier] + output_tokens[earlier] + prompt_tokens[rows]
        return totals


def by_place(session_starts: Ints) -> Iterator[Ints]:
    """The first rows of all sessions, then their second rows, and so on. Each depends only on those before it."""
    firsts, ends = session_starts[:-1], session_starts[1:]
    rows = firsts[firsts < ends]
    ends = ends[firsts < ends]
    while len(rows):
        yield rows
        goes_on = rows + 1 < ends
        rows, ends = rows[goes_on] + 1, ends[goes_on]


def first_rows(starts: Ints, counts: Ints) -> Ints:
    """So many consecutive rows from each of these."""
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
