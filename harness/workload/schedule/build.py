"""Draws a workload's schedule from its seed."""

import math
from dataclasses import replace

import numpy as np

from cbench.harness.arrays import Ints
from cbench.harness.formatting import pluralize, seconds
from cbench.harness.workload.schedule.schedule import ConcurrencyLimit, RequestStream, Schedule
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.schedule.source import RequestSource, request_source
from cbench.harness.workload.schedule.timing import Sessions, measured_sessions, warmup_arrivals
from cbench.harness.workload.spec.units import MAX_REQUESTS, check_size
from cbench.harness.workload.spec.workload import Workload

_CLOSED_LOOP_SESSIONS = 20_000  # drawn for a closed loop that only time ends
_AGENT_SESSIONS = 2000
_OFFLINE_WARMUP_USERS, _OFFLINE_WARMUP_SESSIONS = 4, 100
_SAMPLE_REQUESTS = 2000


def build_schedule(workload: Workload) -> Schedule:
    """The rates must be absolute."""
    asked_s, workload = workload.duration, workload.ending_with_curves()
    sources = [request_source(workload, traffic) for traffic in workload.all_classes()]
    closed_loops = [source for source in sources if source.is_closed_loop]
    open_loops = [source for source in sources if not source.is_closed_loop]
    if not workload.requests and not workload.duration:
        check_size(sum(source.max_sessions for source in closed_loops))
    measured, offered_s = measured_sessions(workload, open_loops) if open_loops else ([], 0.0)
    until_s = max(workload.duration or math.inf, offered_s)

    streams = []
    for sessions in measured:
        stream = _stream(sessions.source, sessions.source.seed, sessions.turns, sessions.first)
        streams.append(replace(stream, arrivals=sessions.arrivals, until_s=until_s))
        if workload.warmup:
            streams.append(_warmup_stream(workload, sessions.source, workload.warmup))
    streams += [_closed_stream(workload, source, until_s, len(closed_loops)) for source in closed_loops]
    if workload.max_concurrency:
        shared = ConcurrencyLimit("", workload.max_concurrency)
        streams = [replace(stream, concurrency_limit=stream.concurrency_limit or shared) for stream in streams]

    notes = list(dict.fromkeys(note for source in sources if source.rows for note in source.rows.notes))
    notes += dict.fromkeys(note for source in sources if source.arrival for note in source.arrival.notes)
    if asked_s and asked_s != workload.duration:
        notes.append(
            f"the curve ends after {seconds(workload.duration)}, before the duration, and the run ends with it"
        )
    notes += filter(None, map(_repeats, measured))
    idle = [sessions.source.traffic.name for sessions in measured if not len(sessions.turns)]
    if idle:
        notes.append(f"the run is too short for any request of the class {idle[0]} to arrive")
    notes += filter(None, (_runs_out(workload, source) for source in sources))
    for source in closed_loops:
        if source.has_sessions and source.arrival and source.available_sessions < (source.arrival.concurrency or 0):
            repeat = "; with --duration they are sent again and again" * source.is_agents
            notes.append(
                f"it has only {pluralize(int(source.available_sessions), 'session')}, "
                f"so {source.arrival.concurrency:,} are never open at once{repeat}"
            )
    if closed_loops:
        return Schedule(streams, None, workload.requests, workload.min_requests or 0, tuple(notes))
    return Schedule(streams, offered_s or None, notes=tuple(notes))


def _repeats(sessions: Sessions) -> str | None:
    """For a trace that is too short for its curve."""
    source = sessions.source
    if not (source.traffic.trace and source.rows and source.arrival and source.arrival.rates) or source.is_agents:
        return None
    if len(sessions.turns) <= source.rows.num_sessions:
        return None
    return f"the curve needs more than the trace's {pluralize(len(source.rows), 'row')}, so they are sent again"


def _runs_out(workload: Workload, source: RequestSource) -> str | None:
    """For a file of prompts that ends the run before its count or its duration does."""
    rows, rate = source.rows, source.arrival and source.arrival.mean_rate
    if not (rows and rows.texts and rows.times is None) or source.never_ends:
        return None
    wanted = workload.requests or (workload.duration and (rate or math.inf) * workload.duration) or 0
    if wanted <= len(rows):
        return None
    return (
        f"the run ends once the file's {pluralize(len(rows), 'row')} have been sent; "
        "to repeat them, name the file under `prompts` in a workload file"
    )


def sample_schedule(workload: Workload) -> Schedule:
    """A schedule with the workload's lengths, for use before a probe has resolved its relative rates."""
    if not workload.has_relative_rate:
        return build_schedule(workload)
    sized = {"requests": workload.requests or _SAMPLE_REQUESTS, "duration": None, "min_requests": None, "warmup": None}
    return build_schedule(workload.with_classes(lambda traffic: traffic.absolute_rates(1.0)).model_copy(update=sized))


def _stream(source: RequestSource, seed: Seed, turns: Ints, first_session: int = 0) -> RequestStream:
    check_size(turns.sum())
    return source.stream(seed, turns, first_session)


def _warmup_stream(workload: Workload, source: RequestSource, warmup_s: float) -> RequestStream:
    """It has a seed of its own, so the measured requests are the same with and without it."""
    seed = source.seed / "warmup"
    if source.arrival and source.arrival.process == "offline":
        stream = _stream(source, seed, np.ones(_OFFLINE_WARMUP_SESSIONS, np.int64))
        stream = replace(stream, concurrency=_OFFLINE_WARMUP_USERS)
    else:
        times = warmup_arrivals(workload, source, seed / "arrivals")
        stream = replace(_stream(source, seed, source.turns(seed, len(times))), arrivals=times)
    return replace(stream, start_s=-warmup_s, until_s=0.0)


def _closed_stream(workload: Workload, source: RequestSource, until_s: float, num_closed_loops: int) -> RequestStream:
    traffic, arrival = source.traffic, source.arrival
    assert arrival and arrival.concurrency
    limit = min(traffic.requests or math.inf, workload.requests or math.inf)
    wanted = _CLOSED_LOOP_SESSIONS if workload.warmup or limit == math.inf else limit
    if source.is_agents:  # a session is then tens or hundreds of requests
        wanted = min(wanted, source.rows.num_sessions if source.rows else max(_AGENT_SESSIONS, arrival.concurrency))
    # A closed loop reuses its rows, so the classes can share the room that one run has.
    sessions = int(min(wanted, source.available_sessions, MAX_REQUESTS // num_closed_loops))
    return replace(
        _stream(source, source.seed, source.turns(source.seed, sessions)),
        concurrency=arrival.concurrency,
        user_think_s=arrival.think or 0.0,
        start_s=-(workload.warmup or 0.0),
        until_s=until_s,
        max_requests=traffic.requests or (len(source.rows) if source.rows and not source.never_ends else None),
    )
