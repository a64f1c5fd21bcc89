"""Draws a workload's schedule from its seed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.errors import BadInput
from cbench.harness.formatting import number
from cbench.harness.workload.schedule.arrivals import arrival_times
from cbench.harness.workload.schedule.sampling import Seed, draw_lengths, gamma_times
from cbench.harness.workload.schedule.schedule import ConcurrencyLimit, RequestStream, Schedule
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.units import MAX_REQUESTS, MAX_SECONDS
from cbench.harness.workload.spec.workload import TrafficClass, Workload
from cbench.harness.workload.traces.rows import TraceRows

_CLOSED_LOOP_SESSIONS = 20_000  # drawn for a closed loop that only time ends
_OFFLINE_WARMUP_USERS = 4
_SAMPLE_REQUESTS = 2000


@dataclass(frozen=True)
class _Draft:
    """A class with more sessions than the run will use."""

    traffic: TrafficClass
    seed: Seed
    rows: TraceRows | None
    arrivals: Floats | None  # None for a closed loop
    turns: Ints
    end_s: float = math.inf  # where its arrivals run out, as a trace's do


def build_schedule(workload: Workload) -> Schedule:
    """The rates must be absolute."""
    drafts = [_draft(workload, traffic) for traffic in workload.all_classes()]
    timed = [draft for draft in drafts if draft.arrivals is not None]
    counts, offered_s = _cut(workload, timed) if timed else ([], 0.0)
    until_s = max(workload.duration or math.inf, offered_s)
    streams = []
    for draft, count in zip(timed, counts, strict=True):
        streams += [_open_stream(draft, count, until_s), *_warmup_streams(draft, workload.warmup)]
    for draft in drafts:
        if draft.arrivals is None:
            streams.append(_closed_stream(draft, workload, until_s))
    if workload.max_concurrency:
        streams = [
            replace(
                stream, concurrency_limit=stream.concurrency_limit or ConcurrencyLimit("", workload.max_concurrency)
            )
            for stream in streams
        ]
    notes = dict.fromkeys(note for draft in drafts if draft.rows for note in draft.rows.notes)
    if len(timed) == len(drafts):
        return Schedule(streams, offered_s or None, notes=tuple(notes))
    return Schedule(streams, None, workload.requests, workload.min_requests or 0, tuple(notes))


def sample_schedule(workload: Workload) -> Schedule:
    """A schedule with the workload's lengths, for use before a probe has resolved its relative rates."""
    if not workload.has_relative_rate:
        return build_schedule(workload)
    sized = {"requests": workload.requests or _SAMPLE_REQUESTS, "duration": None, "min_requests": None, "warmup": None}
    return build_schedule(workload.with_classes(lambda traffic: traffic.absolute_rates(1.0)).model_copy(update=sized))


def load_rows(traffic: TrafficClass) -> TraceRows | None:
    if not traffic.rows:
        return None
    from cbench.harness.workload.traces.reader import (
        read_trace,  # pyarrow is slow to import, and most workloads need none
    )

    rows = read_trace(traffic.rows)
    if rows.output_tokens is None and not traffic.output_tokens:
        raise BadInput(f"{traffic.rows.path} has no output lengths; give them like --set output_tokens=128")
    if traffic.prompts and not rows.texts:
        raise BadInput(f"{traffic.rows.path} has no text for prompts; each line needs a `prompt`, or use it as lengths")
    return replace(rows, texts=None, blocks=None) if traffic.lengths else rows


def _draft(workload: Workload, traffic: TrafficClass) -> _Draft:
    seed, rows, arrival = Seed((workload.seed, traffic.name)), load_rows(traffic), traffic.arrival
    most = min(traffic.requests or math.inf, workload.requests or math.inf)
    available = len(rows) if rows and traffic.trace else math.inf
    end_s = math.inf
    if arrival is None and rows and traffic.trace and rows.times is None:
        if not traffic.trace.rate:
            raise BadInput(
                f"{traffic.trace.path} has no times; give a rate like --rate 4, or --rate inf for all at once"
            )
        arrival = Arrival(rate=traffic.trace.rate)
    if arrival is None:
        arrivals, end_s = _trace_times(traffic, rows, workload.warmup or 0)
    elif arrival.process == "closed":
        count = min(available, _CLOSED_LOOP_SESSIONS if workload.warmup or most == math.inf else most)
        return _Draft(traffic, seed, rows, None, _turns(traffic, seed, int(count)))
    else:
        arrivals = _process_times(arrival, seed, workload, min(most, available))
        if len(arrivals) > available:
            arrivals, end_s = arrivals[:-1], arrivals[-1]
    turns = _turns(traffic, seed, len(arrivals))
    if traffic.requests:
        measured = np.where(arrivals >= 0, turns, 0)
        turns = np.minimum(turns, traffic.requests - (measured.cumsum() - measured))
        if (kept := int((turns > 0).sum())) < len(turns):
            arrivals, turns, end_s = arrivals[:kept], turns[:kept], arrivals[kept]
    return _Draft(traffic, seed, rows, arrivals, turns, end_s)


def _turns(traffic: TrafficClass, seed: Seed, sessions: int) -> Ints:
    return draw_lengths(traffic.turns.count, seed / "turns", sessions) if traffic.turns else np.ones(sessions, np.int64)


def _trace_times(traffic: TrafficClass, rows: TraceRows | None, warmup_s: float) -> tuple[Floats, float]:
    assert rows and rows.times is not None and traffic.trace
    trace, times = traffic.trace, rows.times
    if isinstance(trace.rate, float):
        if not times[-1]:
            raise BadInput(f"{trace.path}: all its rows have one time, so no speed gives it a rate; add an arrival")
        times = times * ((len(times) - 1) / times[-1] / trace.rate)
    times = times / (trace.speed or 1)
    if times[-1] < warmup_s:
        raise BadInput(f"{trace.path} ends within the warm-up; shorten warmup")
    return times - warmup_s, times[-1] * len(times) / max(len(times) - 1, 1) - warmup_s


def _process_times(arrival: Arrival, seed: Seed, workload: Workload, most: float) -> Floats:
    """At least one arrival more than the run can use, since that one ends the span."""
    rate, duration = arrival.mean_rate, workload.duration or math.inf
    if not rate:
        return np.zeros(int(most) + 1)
    expected = min(max(rate * duration, workload.min_requests or 0), most)
    _check_size(expected)
    count = int(min(1.1 * expected + 100, most)) + 1
    while True:
        times = arrival_times(arrival, seed / "arrivals", count, workload.duration or most / rate).round(9)
        if count > most or times[-1] >= duration:
            return times
        count = int(min(2 * count, most + 1))


def _check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise BadInput(
            f"the workload has about {number(requests)} requests, and a run holds {MAX_REQUESTS:,}; "
            "lower its rate or duration, or set requests"
        )


def _cut(workload: Workload, drafts: list[_Draft]) -> tuple[list[int], float]:
    """How many measured requests each class keeps, and the span over which they are offered."""
    times, turns, owners, ranks = [], [], [], []
    for index, draft in enumerate(drafts):
        assert draft.arrivals is not None
        first = np.searchsorted(draft.arrivals, 0)
        times.append(draft.arrivals[first:])
        turns.append(draft.turns[first:])
        owners.append(np.full(len(times[-1]), index, np.int16))
        ranks.append(np.arange(len(times[-1]), dtype=np.int32))
    time, turn, owner = np.concatenate(times), np.concatenate(turns), np.concatenate(owners)
    if len(drafts) > 1:  # classes take turns among arrivals of one instant
        order = np.lexsort((np.concatenate(ranks), time))
        time, turn, owner = time[order], turn[order], owner[order]
    before = turn.cumsum() - turn
    in_time = int(np.searchsorted(time, workload.duration or math.inf))
    kept = max(in_time, int(np.searchsorted(before, workload.min_requests or 0)))
    if workload.requests:
        kept = min(kept, int(np.searchsorted(before, workload.requests)))
        turn = np.minimum(turn, workload.requests - before)
    counts = np.bincount(owner[:kept], turn[:kept], len(drafts))
    _check_size(counts.sum())
    if not kept:
        raise BadInput("no request arrives within the duration; lengthen it")
    next_s = time[kept] if kept < len(time) else max(min(draft.end_s, MAX_SECONDS) for draft in drafts)
    offered_s = min(next_s, workload.duration or math.inf) if kept <= in_time else next_s
    if offered_s > MAX_SECONDS:
        raise BadInput("the arrivals would span more than 366 days; raise the rate, or check a trace's time_unit")
    return counts.astype(int).tolist(), float(offered_s)


def _open_stream(draft: _Draft, requests: int, until_s: float) -> RequestStream:
    assert draft.arrivals is not None
    first = int(np.searchsorted(draft.arrivals, 0))
    turns = np.diff(np.concatenate([[0], draft.turns[first:].cumsum().clip(max=requests)]))
    turns = turns[turns > 0]
    stream = _stream(draft, draft.seed, turns, first_row=first)
    return replace(stream, arrivals=draft.arrivals[first:][: len(turns)], until_s=until_s)


def _warmup_streams(draft: _Draft, warmup_s: float | None) -> list[RequestStream]:
    """They have their own seed, so the measured requests are the same with and without them."""
    assert draft.arrivals is not None
    if not warmup_s:
        return []
    seed, arrival = draft.seed / "warmup", draft.traffic.arrival
    if arrival and arrival.process == "offline":
        stream = replace(_stream(draft, seed, np.ones(100, np.int64)), concurrency=_OFFLINE_WARMUP_USERS)
        return [replace(stream, start_s=-warmup_s, until_s=0.0)]
    times = draft.arrivals[draft.arrivals < 0]
    if arrival:
        steady = Arrival(rate=arrival.start_rate) if arrival.process == "ramp" else arrival
        _check_size(expected := steady.mean_rate * warmup_s)
        times = arrival_times(steady, seed / "arrivals", int(2 * expected) + 100, 0) - warmup_s
        times = times[times < 0]
    stream = _stream(draft, seed, _turns(draft.traffic, seed, len(times)))
    return [replace(stream, arrivals=times, start_s=-warmup_s, until_s=0.0)]


def _closed_stream(draft: _Draft, workload: Workload, until_s: float) -> RequestStream:
    traffic, arrival = draft.traffic, draft.traffic.arrival
    assert arrival and arrival.concurrency
    stream = _stream(draft, draft.seed, draft.turns)
    return replace(
        stream,
        concurrency=arrival.concurrency,
        user_think_s=arrival.think or 0.0,
        start_s=-(workload.warmup or 0.0),
        until_s=until_s,
        max_requests=traffic.requests or (len(draft.rows) if draft.rows and traffic.trace else None),
    )


def _stream(draft: _Draft, seed: Seed, turns: Ints, first_row: int = 0) -> RequestStream:
    traffic, rows, count = draft.traffic, draft.rows, int(turns.sum())
    _check_size(count)
    if rows and traffic.trace:
        rows = rows.take(np.arange(first_row, first_row + count) % len(rows))
    elif rows and traffic.prompts:  # each once before any repeats
        rows = rows.take(np.resize((seed / "rows").generator().permutation(len(rows)), count))
    elif rows:
        rows = rows.take(((seed / "rows").generator().random(count) * len(rows)).astype(np.int64))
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
        texts=rows.texts if rows else None,
        distinct_texts=len(draft.rows) if draft.rows else 1,
        tenant=traffic.tenant,
        priority=traffic.priority,
        deadline_s=traffic.deadline,
    )
    if traffic.turns:
        think_s = gamma_times(seed / "think", traffic.turns.think, traffic.turns.think_cv, count)
        stream = replace(stream, session_starts=np.concatenate([[0], turns.cumsum()]), think_s=think_s)
    if prefix := traffic.prefix:
        groups = ((seed / "prefix").generator().random(len(turns)) * prefix.groups).astype(np.int64)
        stream = replace(stream, prefix_tokens=prefix.tokens, prefix_groups=groups, prefix_name=prefix.name)
    if cancel := traffic.cancel:
        cancels = (seed / "cancel").generator().random(count) < cancel.share
        stream = replace(stream, cancels=cancels, cancel_after_s=cancel.after, cancel_after_tokens=cancel.after_tokens)
    return stream
