"""Where a class's requests come from: its distributions, or the rows of a trace or a dataset."""

import math
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbench.harness.arrays import Ints
from cbench.harness.errors import BadInput
from cbench.harness.workload.requests import APIS, Api, Extras
from cbench.harness.workload.schedule.extras import class_extras
from cbench.harness.workload.schedule.sampling import draw_lengths
from cbench.harness.workload.schedule.schedule import ConcurrencyLimit, RequestStream
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.schedule.sessions import session_sizes, with_turns
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.workload import TrafficClass, Workload
from cbench.harness.workload.traces.rows import TraceRows


@dataclass(frozen=True)
class RequestSource:
    traffic: TrafficClass
    seed: Seed
    rows: TraceRows | None
    arrival: Arrival | None  # None replays the trace's times
    extras: Extras
    has_end: bool = False  # the workload says when the run ends

    @property
    def is_agents(self) -> bool:
        turns = self.traffic.turns
        return bool(turns.subagents or turns.compact_at if turns else self.rows and self.rows.is_agents)

    @property
    def never_ends(self) -> bool:
        """A trace is replayed once, but comes round again on a curve, or as agents' sessions in a run with an end."""
        if not (self.rows and self.traffic.trace) or (self.arrival and self.arrival.rates):
            return True
        return self.rows.is_agents and self.has_end and self.arrival is not None

    @property
    def is_closed_loop(self) -> bool:
        return self.arrival is not None and self.arrival.process == "closed"

    @property
    def available_sessions(self) -> float:
        return self.rows.num_sessions if self.rows and not self.never_ends else math.inf

    @property
    def max_sessions(self) -> float:
        return min(self.available_sessions, self.traffic.requests or math.inf)

    def turns(self, seed: Seed, sessions: int) -> Ints:
        """The number of requests in each of the first sessions."""
        if self.traffic.turns:
            return session_sizes(self.traffic.turns, seed, sessions)
        if self.rows and self.rows.is_first_turn is not None:
            return self.rows.session_turns(self._row_order(seed, 0, sessions))
        return np.ones(sessions, np.int64)

    def stream(self, seed: Seed, turns: Ints, first_session: int = 0) -> RequestStream:
        """Requests for sessions of so many turns. The caller adds their timing."""
        traffic, count = self.traffic, int(turns.sum())
        rows = self._take_rows(seed, turns, first_session)
        prompts, outputs = (None, None) if rows is None else (rows.prompt_tokens, rows.output_tokens)
        if traffic.prompt_tokens:
            prompts = draw_lengths(traffic.prompt_tokens, seed / "prompt_tokens", count)
        if traffic.output_tokens:
            outputs = draw_lengths(traffic.output_tokens, seed / "output_tokens", count)
        assert prompts is not None and outputs is not None
        cap = traffic.arrival and traffic.arrival.max_concurrency
        stream = RequestStream(
            traffic.name,
            prompts * self.extras.batch_size,
            outputs,
            concurrency_limit=ConcurrencyLimit(traffic.name, cap) if cap else None,
            blocks=rows.blocks if rows else None,
            segments=rows.segments if rows else None,
            session_starts=np.concatenate([[0], turns.cumsum()]) if self.has_sessions else None,
            session_labels=rows.session_labels if rows and not self.arrival and not traffic.turns else None,
            texts=rows.texts if rows else None,
            messages=rows.messages if rows else None,
            has_cache_buster=not (traffic.prompts and traffic.prompts.vllm_dataset),
            verbatim=rows.verbatim if rows else None,
            keeps_limits=not traffic.output_tokens,
            extras=self.extras,
            add_chat_template=bool(traffic.add_chat_template),
            distinct_texts=len(self.rows) if self.rows else 1,
            tenant=traffic.tenant,
            priority=traffic.priority,
            deadline_s=traffic.deadline,
        )
        if rows and rows.is_first_turn is not None:
            # Outside a call tree, a later turn that is a list of messages already has the history in it.
            has_messages = not rows.tree and any(compress(rows.messages or (), ~rows.is_first_turn))
            has_history = has_messages or rows.segments or rows.verbatim
            stream = replace(stream, think_s=rows.think_s, tree=rows.tree, adds_history=not has_history)
        prefix, cancel = traffic.prefix, traffic.cancel
        if prefix:
            groups = ((seed / "prefix").generator().random(len(turns)) * prefix.groups).astype(np.int64)
            stream = replace(stream, prefix_tokens=prefix.tokens, prefix_groups=groups, prefix_name=prefix.name)
        if cancel:
            cancels = (seed / "cancel").generator().random(count) < cancel.share
            stream = replace(
                stream, cancels=cancels, cancel_after_s=cancel.after, cancel_after_tokens=cancel.after_tokens
            )
        return with_turns(stream, traffic.turns, seed) if traffic.turns else stream

    @property
    def has_sessions(self) -> bool:
        return bool(self.traffic.turns or (self.rows and self.rows.is_first_turn is not None))

    def _take_rows(self, seed: Seed, turns: Ints, first_session: int) -> TraceRows | None:
        if not self.rows:
            return None
        if self.rows.is_first_turn is None:
            return self.rows.take(self._row_order(seed, first_session, int(turns.sum())))
        return self.rows.take_sessions(self._row_order(seed, first_session, len(turns)), turns)

    def _row_order(self, seed: Seed, first: int, count: int) -> Ints:
        assert self.rows
        size, generator = self.rows.num_sessions, (seed / "rows").generator()
        prompts = self.traffic.prompts
        if self.traffic.trace or (prompts and (prompts.vllm_dataset or not prompts.shuffle)):
            return np.arange(first, first + count) % size
        if prompts:  # each once before any repeats
            return np.resize(generator.permutation(size), count)
        return (generator.random(count) * size).astype(np.int64)


def request_source(workload: Workload, traffic: TrafficClass) -> RequestSource:
    rows, arrival = load_rows(workload, traffic), traffic.arrival
    if arrival is None and rows and traffic.trace and rows.times is None:
        if not traffic.trace.rate:
            remedy = "give a rate like --rate 4, or --rate inf for all at once"
            if rows.is_agents:
                remedy = "keep some sessions open like --concurrency 16, or start them at a rate like --rate 0.1"
            raise BadInput(f"{traffic.trace.path} has no times; {remedy}")
        arrival = Arrival(rate=traffic.trace.rate)
    has_end = bool(workload.duration or workload.requests or traffic.requests)
    seed = Seed((workload.seed, traffic.name))
    return RequestSource(traffic, seed, rows, arrival, class_extras(traffic, seed), has_end)


def load_rows(workload: Workload, traffic: TrafficClass) -> TraceRows | None:
    if not traffic.rows:
        return None
    # Imported here, since pyarrow is slow to import and most workloads read no file.
    from cbench.harness.workload.traces.reader import read_trace
    from cbench.harness.workload.traces.vllm_sampling import sample_like_vllm

    if traffic.prompts and traffic.prompts.vllm_dataset:
        output_len = (traffic.output_tokens.value or 1) if traffic.output_tokens else None
        rows = sample_like_vllm(traffic.prompts, workload.seed, traffic.requests or workload.requests, output_len)
    else:
        rows = read_trace(traffic.rows, needs_outputs=not traffic.output_tokens)
    if rows.output_tokens is None and not traffic.output_tokens:
        raise BadInput(
            f"{traffic.rows.path} has no output lengths; give them like --output-len 128 or --set output_tokens=128"
        )
    if traffic.prompts and not rows.texts:
        raise BadInput(f"{traffic.rows.path} has no text for prompts; each line needs a `prompt`, or use it as lengths")
    if traffic.lengths or traffic.turns:  # these do not follow the file's sessions
        rows = replace(rows, is_first_turn=None, tree=None, segments=None)
    if traffic.lengths:
        return replace(rows, texts=None, messages=None, verbatim=None, blocks=None)
    if traffic.prompt_tokens and rows.texts:
        note = f"{Path(traffic.rows.path).name}: its prompts are replaced by synthetic ones of prompt_tokens"
        return replace(rows, texts=None, messages=None, notes=(*rows.notes, note))
    return rows


class RowFacts(NamedTuple):
    """Of all of a workload's verbatim rows."""

    apis: list[Api]  # that every one could be written for
    features: set[str]
    model: str | None  # the first's, if every one names a model


def verbatim_facts(workload: Workload) -> RowFacts | None:
    files = (load_rows(workload, traffic) for traffic in workload.all_classes() if traffic.is_verbatim)
    if not (requests := [request for rows in files if rows for request in rows.verbatim or ()]):
        return None
    kinds = {request.apis for request in requests}
    return RowFacts(
        [api for api in APIS if all(api in apis for apis in kinds)],
        set().union(*{request.features for request in requests}),
        requests[0].model if all(request.model for request in requests) else None,
    )
