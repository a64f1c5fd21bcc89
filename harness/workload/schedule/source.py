"""Where a class's requests come from: its distributions, or the rows of a trace or a dataset."""

import math
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from cbench.harness.arrays import Ints
from cbench.harness.errors import BadInput
from cbench.harness.workload.schedule.sampling import draw_lengths, gamma_times
from cbench.harness.workload.schedule.schedule import ConcurrencyLimit, RequestStream
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.workload import TrafficClass, Workload
from cbench.harness.workload.traces.rows import TraceRows


@dataclass(frozen=True)
class RequestSource:
    traffic: TrafficClass
    seed: Seed
    rows: TraceRows | None
    arrival: Arrival | None  # None replays the trace's times

    @property
    def is_closed_loop(self) -> bool:
        return self.arrival is not None and self.arrival.process == "closed"

    @property
    def available_sessions(self) -> float:
        """A trace is replayed once. Any other source never runs out."""
        return self.rows.num_sessions if self.rows and self.traffic.trace else math.inf

    @property
    def max_sessions(self) -> float:
        return min(self.available_sessions, self.traffic.requests or math.inf)

    def turns(self, seed: Seed, sessions: int) -> Ints:
        """The number of requests in each of the first sessions."""
        if self.traffic.turns:
            return draw_lengths(self.traffic.turns.count, seed / "turns", sessions)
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
            prompts,
            outputs,
            concurrency_limit=ConcurrencyLimit(traffic.name, cap) if cap else None,
            blocks=rows.blocks if rows else None,
            session_labels=rows.session_labels if rows and not self.arrival and not traffic.turns else None,
            texts=rows.texts if rows else None,
            messages=rows.messages if rows else None,
            verbatim=bool(traffic.prompts and traffic.prompts.vllm_dataset),
            add_chat_template=bool(traffic.add_chat_template),
            distinct_texts=len(self.rows) if self.rows else 1,
            tenant=traffic.tenant,
            priority=traffic.priority,
            deadline_s=traffic.deadline,
        )
        session_starts = np.concatenate([[0], turns.cumsum()]) if self._has_sessions else None
        if traffic.turns:
            think_s = gamma_times(seed / "think", traffic.turns.think, traffic.turns.think_cv, count)
            stream = replace(stream, session_starts=session_starts, think_s=think_s)
        elif rows and rows.is_first_turn is not None:
            # A later turn that is a list of messages already has the history in it.
            has_history = any(compress(rows.messages or (), ~rows.is_first_turn))
            stream = replace(stream, session_starts=session_starts, think_s=rows.think_s, adds_history=not has_history)
        prefix, cancel = traffic.prefix, traffic.cancel
        if prefix:
            groups = ((seed / "prefix").generator().random(len(turns)) * prefix.groups).astype(np.int64)
            stream = replace(stream, prefix_tokens=prefix.tokens, prefix_groups=groups, prefix_name=prefix.name)
        if cancel:
            cancels = (seed / "cancel").generator().random(count) < cancel.share
            stream = replace(
                stream, cancels=cancels, cancel_after_s=cancel.after, cancel_after_tokens=cancel.after_tokens
            )
        return stream

    @property
    def _has_sessions(self) -> bool:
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
            raise BadInput(
                f"{traffic.trace.path} has no times; give a rate like --rate 4, or --rate inf for all at once"
            )
        arrival = Arrival(rate=traffic.trace.rate)
    return RequestSource(traffic, Seed((workload.seed, traffic.name)), rows, arrival)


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
        rows = replace(rows, is_first_turn=None)
    if traffic.lengths:
        return replace(rows, texts=None, messages=None, blocks=None)
    if traffic.prompt_tokens and rows.texts:
        note = f"{Path(traffic.rows.path).name}: its prompts are replaced by synthetic ones of prompt_tokens"
        return replace(rows, texts=None, messages=None, notes=(*rows.notes, note))
    return rows
