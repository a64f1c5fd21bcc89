"""Says which requests are due, on any clock. Every target plays a schedule through this."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from cbench.harness.workload.schedule.schedule import RequestStream, Schedule


class Shard(NamedTuple):
    """Every `total`-th session, from `number` on."""

    number: int = 0
    total: int = 1

    def share(self, whole: int) -> int:
        return len(range(self.number, whole, self.total))


@dataclass(slots=True, eq=False)
class WorkloadRequest:
    stream: RequestStream
    session: int
    turn: int
    turns: int
    index: int  # within its class: the same request has the same index in every run of a schedule
    scheduled_s: float
    due_s: float  # later than scheduled_s if a cap held it back
    measured: bool
    history: Any = None  # the earlier turns, in the target's own form

    @property
    def row(self) -> int:
        return self.index % len(self.stream.prompt_tokens)

    @property
    def prompt_tokens(self) -> int:
        return int(self.stream.prompt_tokens[self.row])

    @property
    def output_tokens(self) -> int:
        return int(self.stream.output_tokens[self.row])

    @property
    def cancels(self) -> bool:
        return self.stream.cancels is not None and bool(self.stream.cancels[self.row])

    @property
    def has_next_turn(self) -> bool:
        return self.turn + 1 < self.turns


@dataclass
class _Gate:
    free: int
    held: deque[WorkloadRequest] = field(default_factory=deque)


@dataclass
class _Source:
    stream: RequestStream
    next_session: int
    requests_left: float


class Dispatcher:
    def __init__(self, schedule: Schedule, shard: Shard | None = None) -> None:
        self._shard = shard = shard or Shard()
        self._due: list[tuple[float, int, int, WorkloadRequest | _Source]] = []
        self._ties = count()
        self._gates = {
            s.concurrency_limit[0]: _Gate(shard.share(s.concurrency_limit[1]))
            for s in schedule.streams
            if s.concurrency_limit
        }
        self._sources: dict[int, _Source] = {}
        self._released: list[WorkloadRequest] = []
        self._started = 0
        self._most = math.inf if schedule.max_requests is None else shard.share(schedule.max_requests)
        self._least = shard.share(schedule.min_requests)
        self.in_flight = 0
        for stream in schedule.streams:
            left = math.inf if stream.max_requests is None else shard.share(stream.max_requests)
            source = self._sources[id(stream)] = _Source(stream, shard.number, left)
            self._queue_arrival(source)
            for user in range(shard.share(stream.concurrency)):
                self._queue(stream.start_s, source, user)

    @property
    def next_due(self) -> float:
        return -math.inf if self._released else self._due[0][0] if self._due else math.inf

    @property
    def done(self) -> bool:
        return not (self._due or self._released or self.in_flight)

    def pop_due(self, now: float, most: float = math.inf) -> list[WorkloadRequest]:
        """Requests to send now. The target must call `finish` for each."""
        taken, self._released = self._released, []
        while self._due and self._due[0][0] <= now and len(taken) < most:
            time, _, _, item = heapq.heappop(self._due)
            request = self._begin_session(item, time) if isinstance(item, _Source) else item
            if request is None:
                continue
            if request.stream.concurrency_limit:
                concurrency_limit = self._gates[request.stream.concurrency_limit[0]]
                if not concurrency_limit.free:
                    concurrency_limit.held.append(request)
                    continue
                concurrency_limit.free -= 1
            taken.append(request)
        self.in_flight += len(taken)
        return taken

    def finish(self, request: WorkloadRequest, now: float, history: Any = None) -> None:
        stream = request.stream
        self.in_flight -= 1
        if stream.concurrency_limit and (concurrency_limit := self._gates[stream.concurrency_limit[0]]).held:
            self._released.append(released := concurrency_limit.held.popleft())
            released.due_s = max(now, released.due_s)
        elif stream.concurrency_limit:
            concurrency_limit.free += 1
        if request.has_next_turn and stream.think_s is not None:
            time = now + float(stream.think_s[request.row + 1])
            # A session from the warm-up goes on into the measured part, as background load.
            if time < stream.until_s or stream.is_warmup or self._started <= self._least:
                place = (request.session, request.turn + 1, request.turns, request.index + 1)
                self._queue(time, WorkloadRequest(stream, *place, time, time, request.measured, history))
        elif stream.concurrency:
            self._queue(now + stream.user_think_s, self._sources[id(stream)])

    def unsent(self, now: float) -> list[WorkloadRequest]:
        """Requests that are due and have not been sent, for a run that stops early."""
        due = self.pop_due(now)
        return due + [request for concurrency_limit in self._gates.values() for request in concurrency_limit.held]

    def _queue(self, time: float, item: WorkloadRequest | _Source, rank: int = 0) -> None:
        heapq.heappush(self._due, (time, rank, next(self._ties), item))

    def _queue_arrival(self, source: _Source) -> None:
        arrivals = source.stream.arrivals
        if arrivals is not None and source.next_session < len(arrivals):
            self._queue(float(arrivals[source.next_session]), source, source.next_session)

    def _begin_session(self, source: _Source, time: float) -> WorkloadRequest | None:
        stream, session, measured = source.stream, source.next_session, time >= 0
        is_over = time >= stream.until_s and (stream.is_warmup or self._started >= self._least)
        allowed = min(source.requests_left, self._most - self._started)
        if (stream.concurrency and is_over) or allowed <= 0:
            return None
        source.next_session += self._shard.total
        self._queue_arrival(source)
        index, turns = session, 1
        if stream.session_starts is not None:
            lap, place = divmod(session, stream.sessions)
            first, end = stream.session_starts[place : place + 2].tolist()
            index, turns = lap * len(stream.prompt_tokens) + first, int(min(end - first, allowed))
        if measured:
            self._started += turns
            source.requests_left -= turns
        return WorkloadRequest(stream, session, 0, turns, index, time, time, measured)
