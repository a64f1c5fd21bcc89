"""Fits a cost profile to latencies that were measured from outside a server.

The client cannot see steps. So each load is replayed in the simulator, which shows the steps that lie within each
request's TTFT and TPOT. Both are then linear in the profile's terms. The replay depends a little on the terms, so
replaying and fitting take turns. Plain decode steps need no replay: they show as the gaps between tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import StepBasis, relative_fit
from cbench.engine.sim.cost.profile import Profile
from cbench.harness.arrays import Floats, Ints
from cbench.harness.results.records import Record

_ROUNDS = 3
_SMOOTHING = 0.1
_OVERLAP_EVIDENCE = 0.7  # assuming overlap must leave at most this share of the squared error
_MIN_REQUEST_MS = 0.05  # a closed loop's next request always comes too late for the step that follows
_MAX_GAPS = 5000  # of each load


@dataclass(frozen=True)
class Load:
    """Requests in the order in which they were sent."""

    users: int  # 0 in an open loop
    prompts: Ints
    outputs: Ints
    sent_s: Floats
    event_s: list[Floats]
    event_tokens: list[Ints]

    @cached_property
    def first_s(self) -> Floats:
        return np.array([times[0] for times in self.event_s])

    @cached_property
    def last_s(self) -> Floats:
        return np.array([times[-1] for times in self.event_s])

    @cached_property
    def later_tokens(self) -> Ints:
        """After the first event, which may hold several."""
        return self.outputs - np.array([tokens[0] for tokens in self.event_tokens])

    @property
    def ttft_ms(self) -> Floats:
        return 1e3 * (self.first_s - self.sent_s)

    @property
    def tpot_ms(self) -> Floats:
        """NaN for a response that came in one event."""
        return 1e3 * (self.last_s - self.first_s) / np.where(self.later_tokens > 0, self.later_tokens, np.nan)

    def running_at(self, times: Floats) -> Floats:
        return _total_until(self.first_s, 1, times) - _total_until(self.last_s, 1, times)


class _Equation(NamedTuple):
    terms: Floats  # how often each of the profile's terms counts; the last is request_ms
    measured_ms: float
    observed_s: float  # how long it was watched for


Replay = Callable[[Profile, Load], tuple[Load, list[Step]]]


def load_of(records: Sequence[Record], users: int) -> Load:
    records = sorted(records, key=lambda record: (record.scheduled_s, record.index))
    return Load(
        users,
        prompts=np.array([record.prompt_tokens or record.asked_prompt_tokens or 1 for record in records]),
        outputs=np.array([max(record.output_tokens, 1) for record in records]),
        sent_s=np.array([record.scheduled_s for record in records]),
        event_s=[np.frombuffer(record.event_times) for record in records],
        event_tokens=[np.frombuffer(record.event_tokens, np.int32).astype(np.int64) for record in records],
    )


def fit_latencies(loads: Sequence[Load], replay: Replay, guess: Profile, ranks: int = 1) -> Profile:
    """Whether the server plans a step ahead cannot be asked, so both are tried."""
    decodes = [step for load in loads for step in plain_decodes(load, ranks)]
    (plain, plain_error), (overlapped, overlapped_error) = (
        _fit(loads, decodes, replay, guess.model_copy(update={"overlap": overlap})) for overlap in (False, True)
    )
    return overlapped if overlapped_error < _OVERLAP_EVIDENCE * plain_error else plain


def plain_decodes(load: Load, ranks: int = 1) -> list[Step]:
    """While no request waits for its first token, the gap between two tokens is one decode step of a known batch."""
    starts, ends = (np.concatenate([times[part] for times in load.event_s]) for part in (slice(-1), slice(1, None)))
    tokens = np.concatenate([counts[1:] for counts in load.event_tokens])
    is_plain = (_total_until(load.sent_s, 1, ends) == _total_until(load.first_s, 1, starts)) & (tokens > 0)
    chosen = np.flatnonzero(is_plain)[:: int(is_plain.sum()) // _MAX_GAPS + 1]
    middles = (starts[chosen] + ends[chosen]) / 2
    batches = np.maximum(load.running_at(middles), 1).astype(int)
    contexts = (
        _total_until(load.first_s, load.prompts, middles)
        + _total_until(np.concatenate(load.event_s), np.concatenate(load.event_tokens), middles)
        - _total_until(load.last_s, load.prompts + [counts.sum() for counts in load.event_tokens], middles)
    )
    durations = (ends - starts)[chosen] / tokens[chosen]
    busiest = -(-batches // ranks)  # the sequences of the data-parallel rank that sets the pace
    contexts = np.maximum(contexts * (busiest / batches), 1).astype(int)
    return [
        Step(duration_s=duration, sequences=own, decode_tokens=batch, samples=own, context_tokens=context)
        for duration, batch, own, context in zip(
            durations, *(n.tolist() for n in (batches, busiest, contexts)), strict=True
        )
    ]


def _total_until(times: Floats, amounts: Ints | int, moments: Floats) -> Floats:
    order = np.argsort(times)
    totals = np.cumsum([0.0, *np.broadcast_to(amounts, len(times))[order]])
    return totals[np.searchsorted(times[order], moments, "right")]


def _fit(loads: Sequence[Load], decodes: list[Step], replay: Replay, profile: Profile) -> tuple[Profile, float]:
    for _ in range(_ROUNDS):
        replays = [replay(profile, load) for load in loads]
        basis = StepBasis.covering([step for _, steps in replays for step in steps])
        equations = _decode_equations(decodes, basis)
        for load, (replayed, steps) in zip(loads, replays, strict=True):
            equations += _latency_equations(load, *_terms(replayed, steps, basis, profile.request_ms / 1e3))
        design, times, observed = map(np.array, zip(*equations, strict=True))
        importance = np.clip(np.sqrt(observed / np.median(observed)), 0.3, 2)
        penalty = np.pad(_SMOOTHING * basis.curvature_matrix(profile), [(0, 0), (0, 1)])
        weights = relative_fit(design, times, importance, penalty)
        outside = {"request_ms": max(float(weights[-1]), _MIN_REQUEST_MS), "overlap": profile.overlap}
        profile = basis.profile(weights[:-1]).model_copy(update=outside)
    return profile, float(np.mean((importance * (design @ weights / times - 1)) ** 2))


def _decode_equations(decodes: list[Step], basis: StepBasis) -> list[_Equation]:
    """One for each batch size and context length, to within a factor of two."""
    groups = defaultdict(list)
    for step in decodes:
        groups[step.decode_tokens.bit_length(), (step.context_tokens // step.sequences).bit_length()].append(step)
    equations = []
    for steps in groups.values():
        mean_ms = 1e3 * float(np.mean([step.duration_s for step in steps]))
        observed_s = sum(step.duration_s / step.decode_tokens for step in steps)
        equations.append(_Equation(np.append(basis.design_matrix(steps).mean(axis=0), 0), mean_ms, observed_s))
    return [equation for equation in equations if equation.measured_ms > 0]


def _terms(replayed: Load, steps: list[Step], basis: StepBasis, delay_s: float) -> tuple[Floats, Floats]:
    """How often each term counts in each request's TTFT and TPOT."""
    rows = basis.design_matrix(steps)
    after = np.cumsum(rows, axis=0)
    edges = np.maximum.accumulate(np.ravel([(step.start_s, step.start_s + step.duration_s) for step in steps]))
    totals = np.stack([after - rows, after], axis=1).reshape(len(edges), -1)

    def work_until(times: Floats) -> Floats:
        return np.column_stack([np.interp(times, edges, column) for column in totals.T])

    sent, first, last = map(work_until, (replayed.sent_s, replayed.first_s - delay_s, replayed.last_s - delay_s))
    tpot = (last - first) / np.maximum(replayed.later_tokens, 1)[:, None]
    return np.pad(first - sent, [(0, 0), (0, 1)], constant_values=1), np.pad(tpot, [(0, 0), (0, 1)])


def _latency_equations(load: Load, ttft_terms: Floats, tpot_terms: Floats) -> list[_Equation]:
    """Concurrent requests interleave differently in a replay, so only their means compare. One user's go by length."""
    sizes = np.round(np.log2(load.prompts)) if load.users == 1 else np.zeros(len(load.prompts))
    equations = []
    for terms, measured, spans_s in (
        (ttft_terms, load.ttft_ms, load.first_s - load.sent_s),
        (tpot_terms, load.tpot_ms, load.last_s - load.first_s),
    ):
        for size in np.unique(sizes):
            members = (sizes == size) & (measured > 0)
            if members.any():
                observed_s = spans_s[members].sum() / load.users
                equations.append(_Equation(terms[members].mean(axis=0), measured[members].mean(), observed_s))
    return equations
