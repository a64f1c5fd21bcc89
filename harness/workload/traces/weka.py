"""Weka's traces of coding agents: a JSON object for each session, with its requests and its sub-agents."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.workload.call_tree import Call, CallTree
from cbench.harness.workload.segments import SegmentBuilder
from cbench.harness.workload.spec.units import MAX_SECONDS, MAX_TOKENS
from cbench.harness.workload.traces.rows import TraceRows

_Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)]
_CLOCK_S = 2.0  # its times are rounded to whole seconds


class _Entry(Struct):
    """A request, or a sub-agent with entries of its own."""

    t: _Seconds = 0.0
    prompt_tokens: _Tokens | None = field(default=None, name="in")
    output_tokens: _Tokens = field(default=0, name="out")
    hash_ids: list[int] = []
    api_time: _Seconds | None = None
    think_time: _Seconds | None = None
    duration_ms: float | None = None
    requests: "list[_Entry] | None" = None

    @property
    def end_s(self) -> float:
        return self.t + (self.api_time or 0)

    @property
    def span_s(self) -> float:
        """Of a sub-agent."""
        inner = self.requests or []
        return 1e-3 * (self.duration_ms or 0) or (inner[-1].end_s - inner[0].t if inner else 0.0)


class _Session(Struct):
    requests: list[_Entry]
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 64
    hash_id_scope: str = "local"


def read_weka(items: Iterable[tuple[str, object]], block_tokens: int | None, notes: list[str]) -> TraceRows:
    """Each item comes with its place in the file."""
    reader = _Reader(block_tokens)
    for place, item in items:
        try:
            reader.add(msgspec.convert(item, _Session, strict=False))
        except (msgspec.ValidationError, ValueError) as error:
            raise BadInput(f"{place} is not a session in Weka's format: {error}") from error
    sessions = [calls for calls in reader.sessions if calls]
    tree, (prompts, outputs, think_s) = CallTree.of(sessions), np.array(reader.rows).reshape(-1, 3).T
    if empty := int(np.count_nonzero((prompts < 1) | (outputs < 1))):
        notes.append(f"a length of 0 is sent as 1, in {pluralize(empty, 'request')}")
    return TraceRows(
        prompt_tokens=prompts.clip(1).astype(np.int64),
        output_tokens=outputs.clip(1).astype(np.int64),
        is_first_turn=np.array([not place for calls in sessions for place in range(len(calls))], bool),
        think_s=think_s,
        tree=tree,
        segments=reader.segments.finish(),
    )


class _Reader:
    def __init__(self, block_tokens: int | None) -> None:
        self.sessions: list[list[Call]] = []
        self.rows: list[tuple[int, int, float]] = []  # the lengths, and the pause before it
        self.segments = SegmentBuilder()
        self._given_block = block_tokens
        self._first_users: dict[tuple[int, int], int] = {}  # the row that brought a block, by its position and id

    def add(self, session: _Session) -> None:
        if session.hash_id_scope != "global":
            self._first_users.clear()
        self._block, self._first_row, self._agents = self._given_block or session.block_size, len(self.rows), 0
        self.sessions.append([])
        self._add_agent(session.requests, [])

    def _add_agent(self, entries: list[_Entry], after: list[int]) -> list[int]:
        """Neighbouring sub-agents run at once, and the next request waits for all. Returns what the agent ends with."""
        calls, agent = self.sessions[-1], self._agents
        self._agents += 1
        joins, span_s, last, last_place = list[int](), 0.0, None, None
        for entry in entries:
            if entry.requests is not None:
                joins += self._add_agent(entry.requests, after)
                span_s = max(span_s, entry.span_s)
                continue
            if entry.prompt_tokens is None:
                raise ValueError("a request has no `in`")
            self._add_segment(entry, last.hash_ids if last else [], self._first_row + (last_place or 0))
            self.rows.append((entry.prompt_tokens, entry.output_tokens, _pause_s(entry, last, span_s)))
            calls.append(Call(agent, sorted({*after, *joins}), last_place))
            last, last_place = entry, len(calls) - 1
            after, joins, span_s = [last_place], [], 0.0
        return [*after, *joins]

    def _add_segment(self, entry: _Entry, earlier_ids: list[int], earlier_row: int) -> None:
        """It repeats the longest run of blocks that any earlier request had. Usually that was its agent's last."""
        ids, row, first_users = entry.hash_ids, len(self.rows), self._first_users
        known = max(len(earlier_ids) - 1, 0)
        known, source = (known, earlier_row) if known and ids[:known] == earlier_ids[:known] else (0, None)
        while known < len(ids) and (known, ids[known]) in first_users:
            known, source = known + 1, first_users[known, ids[known]]
        first_users.update(dict.fromkeys(enumerate(ids[known:], known), row))
        prompt = max(entry.prompt_tokens or 0, 1)
        repeated = 0 if source is None else min(known * self._block, prompt, self.rows[source][0])
        self.segments.add(prompt, source, repeated, is_shared=source is not None and source < self._first_row)


def _pause_s(entry: _Entry, last: _Entry | None, subagents_s: float) -> float:
    """A pause that was recorded around sub-agents includes their time, which in a replay the server decides."""
    gap_s = entry.t - last.end_s if last else 0.0
    think_s = gap_s if entry.think_time is None else entry.think_time
    return max(think_s - (subagents_s if abs(think_s - gap_s) <= _CLOCK_S else 0), 0.0)
