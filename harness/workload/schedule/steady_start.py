"""A run that begins in the steady state: with sessions at every stage of their lives, and their contexts cached.

By Little's law, the sessions under way are the rate of arrivals times a session's mean time. That time depends on how
fast the target responds, which is its pace. They are an even sample of the moments in many sessions' lives.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.errors import BadInput
from cbench.harness.workload.call_tree import CallTree
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import Pace, RequestStream, Schedule, UnderWay
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.schedule.source import RequestSource, request_source
from cbench.harness.workload.spec.units import MAX_SECONDS, check_size
from cbench.harness.workload.spec.workload import Workload

USUAL_PACE = Pace(ttft_s=0.5, tpot_s=0.02)  # to begin with
_POOL_REQUESTS, _MIN_POOL_SESSIONS, _FIRST_DRAW = 100_000, 100, 200
_SPARE_SPAN = 3  # times the span in which a count of requests is expected


@dataclass(frozen=True)
class Lives:
    """Many sessions of one class, at one pace. Times are from each session's start."""

    stream: RequestStream
    starts: Ints
    sent_s: Floats
    ended_s: Floats
    session_s: Floats

    @property
    def turns(self) -> float:
        return len(self.sent_s) / len(self.session_s)

    @property
    def long_response_s(self) -> float:
        return float(np.percentile(self.ended_s - self.sent_s, 90))

    @cached_property
    def spans(self) -> tuple[Ints, Floats, Floats]:
        """For each request, by size of context: its session, when it is sent, and the time until the session's next."""
        sessions = np.repeat(np.arange(len(self.session_s)), np.diff(self.starts))
        in_time = np.lexsort([self.sent_s, sessions])
        spans_s = np.diff(self.sent_s[in_time], append=0).clip(0)
        spans_s[self.starts[1:] - 1] = 0
        by_size = np.argsort(self.stream.total_prompt_tokens()[in_time], kind="stable")
        return sessions[by_size], self.sent_s[in_time][by_size], spans_s[by_size]


def session_sources(workload: Workload) -> list[RequestSource]:
    """The classes that can be under way: they have sessions, and those keep coming."""
    sources = (request_source(workload, traffic) for traffic in workload.all_classes())
    return [source for source in sources if source.has_sessions and source.never_ends]


def lives(source: RequestSource, pace: Pace) -> Lives:
    return _lives(_PoolKey(source), pace)


@lru_cache(maxsize=8)  # a run asks for each pace several times, and all runs for the usual one
def _lives(key: "_PoolKey", pace: Pace) -> Lives:
    stream = _pool(key)
    assert stream.tree and stream.session_starts is not None and stream.think_s is not None
    starts, response_s = stream.session_starts, pace.response_s(stream.output_tokens)
    sent_s = stream.tree.timeline(starts, stream.think_s, response_s)
    return Lives(stream, starts, sent_s, sent_s + response_s, np.maximum.reduceat(sent_s + response_s, starts[:-1]))


class _PoolKey:
    """Equal for sources whose sessions are alike, whatever their load and their seed."""

    def __init__(self, source: RequestSource) -> None:
        self.source = source
        others = {"arrival": True, "slo": True, "requests": True, "trace": {"rate", "speed"}}
        self._key = source.traffic.model_dump_json(exclude=others), id(source.rows and source.rows.prompt_tokens)  # type: ignore[arg-type]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PoolKey) and self._key == other._key


@lru_cache(maxsize=8)  # a search starts many runs
def _pool(key: _PoolKey) -> RequestStream:
    source, seed = key.source, Seed(("steady start", key.source.traffic.name))
    if source.rows and not source.traffic.turns:
        sessions = source.rows.num_sessions
    else:
        sessions = max(round(_POOL_REQUESTS / source.turns(seed, _FIRST_DRAW).mean()), _MIN_POOL_SESSIONS)
    sizes = source.turns(seed, sessions)
    check_size(sizes.sum())
    stream = source.stream(seed, sizes)
    assert stream.session_starts is not None
    return replace(stream, tree=stream.tree or CallTree.linear(stream.session_starts))


def session_rate(source: RequestSource) -> float:
    """At the run's start; 0 for a closed loop."""
    assert source.arrival
    return source.arrival.first_rate


def steady_schedule(workload: Workload, paces: Mapping[str, Pace]) -> Schedule:
    """The workload's schedule, after a warm-up in which sessions are already under way. The rates must be absolute."""
    workload = workload.ending_with_curves()
    sources = {source.traffic.name: source for source in session_sources(workload)}
    if not (workload.duration or workload.requests):
        raise BadInput("start: steady keeps sessions coming, so the run needs an end; add one like --duration 10m")
    all_lives = {name: lives(source, paces[name]) for name, source in sources.items()}
    arrivals = {traffic.name: traffic.arrival for traffic in workload.all_classes() if traffic.arrival}
    arrivals |= {name: source.arrival for name, source in sources.items() if source.arrival}
    turns = dict.fromkeys(arrivals, 1.0) | {name: each.turns for name, each in all_lives.items()}
    rate, span_s = sum(each.mean_rate * turns[name] for name, each in arrivals.items()), workload.duration

    def requests_within(time_s: float) -> dict[str, float]:
        return {name: each.expected(time_s) * turns[name] for name, each in arrivals.items()}

    def time_for(requests: float) -> float:
        if not workload.has_curve or requests in (0, math.inf):
            return requests / rate
        return bisect_left(range(MAX_SECONDS), requests, key=lambda time_s: sum(requests_within(time_s).values()))

    if rate:  # a count of requests is kept by the dispatcher, since sessions that are under way send them too
        span_s = max(span_s or math.inf, time_for(workload.min_requests or 0))
        span_s = min(span_s, time_for(_SPARE_SPAN * (workload.requests or math.inf)) + _longest_s(all_lives, workload))
    warmup_s = workload.warmup or max(each.long_response_s for each in all_lives.values())
    replays = any(not request_source(workload, c).arrival for c in workload.all_classes())  # a warm-up takes its rows
    ends = {"duration": span_s, "requests": None, "min_requests": None} if rate else {}
    base = build_schedule(workload.model_copy(update=ends | {"warmup": workload.warmup if replays else warmup_s}))

    streams = []
    for stream in base.streams:
        if stream.name not in sources:
            streams.append(stream)
        elif not stream.is_warmup:
            stream = replace(stream, until_s=span_s or math.inf)
            under_way = _under_way(sources[stream.name], all_lives[stream.name], stream, warmup_s)
            streams += [stream, under_way] if under_way.sessions else [stream]
    offered_s = base.offered_s and span_s and min(span_s, time_for(workload.requests or math.inf))
    expected = {name: round(each) for name, each in requests_within(offered_s).items()} if offered_s else {}
    return replace(
        base, streams=streams, offered_s=offered_s, max_requests=workload.requests, is_steady=True, expected=expected
    )


def _longest_s(all_lives: Mapping[str, Lives], workload: Workload) -> float:
    """A few requests may have to wait for a whole session's pauses."""
    return max(float(each.session_s.mean()) for each in all_lives.values()) if workload.requests else 0.0


def _under_way(source: RequestSource, pool: Lives, like: RequestStream, warmup_s: float) -> RequestStream:
    """The sessions that are open when the warm-up begins, those that arrive in it, and those that have just ended."""
    random, mean_s = (source.seed / "steady start").generator(), float(pool.session_s.mean())
    rate = session_rate(source) or like.concurrency / mean_s
    check_size(rate * (mean_s + warmup_s) * pool.turns)
    sessions, ages_s = _moments(pool, like.concurrency or rate * mean_s, random)

    def evenly(span_s: float) -> tuple[Ints, Floats]:
        times_s = np.arange(random.random() / rate, span_s, 1 / rate)
        return random.integers(len(pool.session_s), size=len(times_s)), times_s

    # What ended sessions left in a cache pushes out the contexts that have been idle for longer.
    horizon_s = min(_idle_s(pool, sessions, ages_s), mean_s)
    (arriving, until_s), (ended, since_s) = evenly(0 if like.concurrency else warmup_s), evenly(horizon_s)
    sessions = np.concatenate([sessions, arriving, ended])
    ages_s = np.concatenate([ages_s, -until_s, pool.session_s[ended] + since_s])

    stream, rows = pool.stream.take_sessions(sessions)
    age_s = np.repeat(ages_s, np.diff(pool.starts)[sessions])
    is_past, idle_s = pool.sent_s[rows] <= age_s, np.maximum(age_s - pool.ended_s[rows], 0)
    due_s = np.where(is_past, np.nan, pool.sent_s[rows] - age_s - warmup_s)
    timing = {name: getattr(like, name) for name in ("concurrency", "user_think_s", "until_s", "concurrency_limit")}
    return _resumed(replace(stream, start_s=-warmup_s, **timing), due_s, idle_s, horizon_s)


def _moments(pool: Lives, count: float, random: np.random.Generator) -> tuple[Ints, Floats]:
    """Sessions and their ages, at even steps through the time from each request to the next, by size of context.

    So a small sample has the usual number of sessions and the usual contexts. A moment after a session's last request
    is left out, since nothing of that session is to come.
    """
    sessions, sent_s, spans_s = pool.spans
    if not (total_s := spans_s.sum()):
        return np.empty(0, np.int64), np.empty(0)
    count = count if isinstance(count, int) else count * total_s / pool.session_s.sum()
    edges_s, points_s = spans_s.cumsum(), np.arange(random.random(), count) * total_s / count
    places = np.searchsorted(edges_s, points_s, side="right").clip(max=len(edges_s) - 1)
    chosen = random.permutation(places)
    return sessions[chosen], sent_s[chosen] + random.random(len(chosen)) * spans_s[chosen]


def _idle_s(pool: Lives, sessions: Ints, ages_s: Floats) -> float:
    """The longest that any of these sessions has gone without a request."""
    sent = (pool.sent_s[pool.starts[session] : pool.starts[session + 1]] for session in sessions.tolist())
    return max((age_s - times[times <= age_s].max() for times, age_s in zip(sent, ages_s, strict=True)), default=0.0)


def _resumed(stream: RequestStream, due_s: Floats, idle_s: Floats, horizon_s: float) -> RequestStream:
    """Each context is primed by its last request of the past, or by the first to come if that needs its history.

    Such a request has no history to go on from, so it gets a whole prompt of its own.
    """
    assert stream.tree
    tree, totals, is_past = stream.tree, stream.total_prompt_tokens(), np.isnan(due_s)
    rows = np.arange(len(due_s))
    earlier = rows - tree.continues
    heirs = rows[~is_past & is_past[earlier]]
    is_last = is_past.copy()
    is_last[earlier[is_past & (earlier < rows)]] = False
    is_last &= idle_s <= horizon_s
    is_last[earlier[heirs]] = not stream.adds_history
    lasts, heirs = rows[is_last], heirs[: len(heirs) * stream.adds_history]
    primed, ends = np.append(lasts, heirs), np.append(lasts, earlier[heirs])
    prefixes = stream.row_prefix_tokens()
    tokens = np.maximum(totals[ends] + stream.answer_tokens[ends] * stream.adds_history - prefixes[primed], 1)
    order = np.argsort(-idle_s[ends], kind="stable")
    stream = replace(stream, under_way=UnderWay(due_s, primed[order], tokens[order]))
    if not stream.adds_history:
        return stream
    is_whole = np.isin(rows, primed)
    return replace(
        stream,
        prompt_tokens=np.where(is_whole, totals - prefixes, stream.prompt_tokens),
        tree=replace(tree, continues=np.where(is_whole, 0, tree.continues)),
    ).with_synthetic(is_whole.tolist())
