"""Says which requests are due, on any clock. Every target runs a schedule through this."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.traces.rows import Conversation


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
    due_s: float  # later than scheduled_s if a concurrency limit held it back
    measured: bool
    history: Any = None  # the earlier turns, in whatever form the target keeps them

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
    def messages(self) -> Conversation | None:
        return self.stream.messages[self.row] if self.stream.messages else None

    @property
    def cancels(self) -> bool:
        return self.stream.cancels is not None and bool(self.stream.cancels[self.row])

    @property
    def named_session(self) -> tuple[int, int] | None:
        """Its session, and how many turns that has in all. None in a class that has no sessions."""
        if labels := self.stream.session_labels:
            return int(labels.ids[self.row]), int(labels.turns[self.row])
        return None if self.stream.session_starts is None else (self.session, self.turns)

    @property
    def has_next_turn(self) -> bool:
        return self.turn + 1 < self.turns


@dataclass
class _Semaphore:
    free: int
    waiting: deque[WorkloadRequest] = field(default_factory=deque)


@dataclass
class _Cursor:
    """How far a stream has been sent."""

    stream: RequestStream
    next_session: int
    requests_left: float


class Dispatcher:
    def __init__(self, schedule: Schedule, shard: Shard | None = None) -> None:
        shard = shard or Shard()
        self._shard = shard
        self._heap: list[tuple[float, int, int, WorkloadRequest | _Cursor]] = []
        self._tie_breaker = count()
        limits = [stream.concurrency_limit for stream in schedule.streams if stream.concurrency_limit]
        self._semaphores = {limit.name: _Semaphore(shard.share(limit.size)) for limit in limits}
        self._cursors: dict[int, _Cursor] = {}
        self._released: list[WorkloadRequest] = []
        self._num_started = 0
        self._max_requests = math.inf if schedule.max_requests is None else shard.share(schedule.max_requests)
        self._min_requests = shard.share(schedule.min_requests)
        self.in_flight = 0
        for stream in schedule.streams:
            left = math.inf if stream.max_requests is None else shard.share(stream.max_requests)
            cursor = self._cursors[id(stream)] = _Cursor(stream, shard.number, left)
            self._push_next_arrival(cursor)
            for user in range(shard.share(stream.concurrency)):
                self._push(stream.start_s, cursor, user)

    @property
    def next_due(self) -> float:
        if self._released:
            return -math.inf
        return self._heap[0][0] if self._heap else math.inf

    @property
    def done(self) -> bool:
        return not (self._heap or self._released or self.in_flight)

    def pop_due(self, now: float, limit: float = math.inf) -> list[WorkloadRequest]:
        """Requests to send now. The target must call `finish` for each."""
        due, self._released = self._released, []
        while self._heap and self._heap[0][0] <= now and len(due) < limit:
            time, _, _, item = heapq.heappop(self._heap)
            request = self._start_session(item, time) if isinstance(item, _Cursor) else item
            if request is None:
                continue
            if request.stream.concurrency_limit:
                semaphore = self._semaphores[request.stream.concurrency_limit.name]
                if not semaphore.free:
                    semaphore.waiting.append(request)
                    continue
                semaphore.free -= 1
            due.append(request)
        self.in_flight += len(due)
        return due

    def finish(self, request: WorkloadRequest, now: float, history: Any = None) -> None:
        stream = request.stream
        self.in_flight -= 1
        if stream.concurrency_limit:
            self._release(self._semaphores[stream.concurrency_limit.name], now)
        if request.has_next_turn and stream.think_s is not None:
            time = now + float(stream.think_s[request.row + 1])
            # A session from the warm-up goes on into the measured part, as background load.
            if time < stream.until_s or stream.is_warmup or self._num_started <= self._min_requests:
                history = history if stream.adds_history else None
                position = (request.session, request.turn + 1, request.turns, request.index + 1)
                self._push(time, WorkloadRequest(stream, *position, time, time, request.measured, history))
        elif stream.concurrency:
            self._push(now + stream.user_think_s, self._cursors[id(stream)])

    def unsent(self, now: float) -> list[WorkloadRequest]:
        """Requests that are due and have not been sent, for a run that stops early."""
        due = self.pop_due(now)
        return due + [request for semaphore in self._semaphores.values() for request in semaphore.waiting]

    def _release(self, semaphore: _Semaphore, now: float) -> None:
        if semaphore.waiting:
            request = semaphore.waiting.popleft()
            request.due_s = max(now, request.due_s)
            self._released.append(request)
        else:
            semaphore.free += 1

    def _push(self, time: float, item: WorkloadRequest | _Cursor, rank: int = 0) -> None:
        heapq.heappush(self._heap, (time, rank, next(self._tie_breaker), item))

    def _push_next_arrival(self, cursor: _Cursor) -> None:
        arrivals = cursor.stream.arrivals
        if arrivals is not None and cursor.next_session < len(arrivals):
            self._push(float(arrivals[cursor.next_session]), cursor, cursor.next_session)

    def _start_session(self, cursor: _Cursor, time: float) -> WorkloadRequest | None:
        stream, session, measured = cursor.stream, cursor.next_session, time >= 0
        is_over = time >= stream.until_s and (stream.is_warmup or self._num_started >= self._min_requests)
        allowed = min(cursor.requests_left, self._max_requests - self._num_started)
        if (stream.concurrency and is_over) or allowed <= 0:
            return None
        cursor.next_session += self._shard.total
        self._push_next_arrival(cursor)
        index, turns = session, 1
        if stream.session_starts is not None:
            lap, position = divmod(session, stream.sessions)
            first, end = stream.session_starts[position : position + 2].tolist()
            index, turns = lap * len(stream.prompt_tokens) + first, int(min(end - first, allowed))
        if measured:
            self._num_started += turns
            cursor.requests_left -= turns
        return WorkloadRequest(stream, session, 0, turns, index, time, time, measured)
