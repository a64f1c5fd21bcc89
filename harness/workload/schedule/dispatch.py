"""Says which requests are due, on any clock. Every target runs a schedule through this."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from cbench.harness.workload.schedule.request import OpenTree, WorkloadRequest
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule

_PRIMING_CONCURRENCY = 4  # more would gain little, and a small cache would preempt them


class Shard(NamedTuple):
    """Every `total`-th session, from `number` on."""

    number: int = 0
    total: int = 1

    def share(self, whole: int) -> int:
        return len(range(self.number, whole, self.total))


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


def priming_requests(schedule: Schedule, shard: Shard) -> list[WorkloadRequest]:
    """Those that warm the caches for a steady start, in order."""
    requests, time = [], schedule.start_s
    for stream in schedule.streams:
        if stream.under_way and (starts := stream.session_starts) is not None:
            _, rows, tokens = stream.under_way
            sessions = np.searchsorted(starts, rows, side="right") - 1
            for number, (row, size, place) in enumerate(np.column_stack([rows, tokens, sessions]).tolist()):
                if place % shard.total == shard.number:
                    turn, turns = row - int(starts[place]), int(starts[place + 1] - starts[place])
                    where = place - stream.sessions, turn, turns, row - len(stream.prompt_tokens)
                    request = WorkloadRequest(stream, *where, time, time, measured=False, primed_tokens=size)
                    requests.append((number / len(rows), request))
    return [request for _, request in sorted(requests, key=lambda pair: pair[0])]


class Dispatcher:
    def __init__(self, schedule: Schedule, shard: Shard | None = None) -> None:
        shard = shard or Shard()
        self._shard = shard
        self._heap: list[tuple[float, int, int, WorkloadRequest | _Cursor]] = []
        self._tie_breaker = count()
        limits = [stream.concurrency_limit for stream in schedule.streams if stream.concurrency_limit]
        self._semaphores = {limit.name: _Semaphore(shard.share(limit.size)) for limit in limits}
        self._cursors: dict[tuple[str, bool], _Cursor] = {}  # by class, and whether it is the warm-up
        self._is_steady, self._held_paces = schedule.is_steady, schedule.held_paces
        self._released: list[WorkloadRequest] = []
        self._num_started = 0
        self._max_requests = math.inf if schedule.max_requests is None else shard.share(schedule.max_requests)
        self._min_requests = shard.share(schedule.min_requests)
        self.in_flight = 0
        self._unprimed = deque(priming_requests(schedule, shard) if schedule.only_primes else ())
        for _ in range(min(len(self._unprimed), _PRIMING_CONCURRENCY)):
            self._push(schedule.start_s, self._unprimed.popleft())
        if not schedule.only_primes:
            self._open_streams(schedule)

    def _open_streams(self, schedule: Schedule) -> None:
        shard = self._shard
        resumed = {stream.name: self._resume(stream) for stream in schedule.streams if stream.under_way}
        for stream in (stream for stream in schedule.streams if not stream.under_way):
            left = math.inf if stream.max_requests is None else shard.share(stream.max_requests)
            cursor = self._cursors[stream.name, stream.is_warmup] = _Cursor(stream, shard.number, left)
            self._push_next_arrival(cursor)
            for user in range(shard.share(stream.concurrency) - resumed.get(stream.name, 0)):
                self._push(stream.start_s, cursor, user)

    def _resume(self, stream: RequestStream) -> int:
        """Returns how many of the sessions under way have requests to come."""
        assert stream.under_way and stream.tree and stream.session_starts is not None
        count, due_s = 0, stream.under_way.due_s
        for place in range(self._shard.number, stream.sessions, self._shard.total):
            first, end = stream.session_starts[place : place + 2].tolist()
            to_come = np.flatnonzero(~np.isnan(due_s[first:end])).tolist()
            tree, count = OpenTree(stream.tree, first, to_come), count + bool(to_come)
            for turn in (turn for turn in to_come if not tree.num_waits[turn]):
                where = place - stream.sessions, turn, end - first, first + turn - len(stream.prompt_tokens)
                time = float(due_s[first + turn])
                self._push(time, WorkloadRequest(stream, *where, time, time, measured=False, tree=tree))
        return count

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
            if request is None or (self._is_steady and not self._is_within_run(request)):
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
        if request.primed_tokens:
            if self._unprimed:
                self._push(now, self._unprimed.popleft())
            return
        history, tree = history if stream.adds_history else None, request.tree
        if tree and stream.tree:
            for turn in tree.end(request.turn, history):
                back = int(stream.tree.continues[request.row + turn - request.turn])
                self._follow(request, turn, now, tree.inherit(turn - back) if back else None)
        elif request.turn + 1 < request.turns:
            self._follow(request, request.turn + 1, now, history)
        if stream.concurrency and not (tree.num_left if tree else request.turn + 1 < request.turns):
            self._push(now + stream.user_think_s, self._cursors[stream.name, stream.is_warmup])

    def _follow(self, earlier: WorkloadRequest, turn: int, now: float, history: Any) -> None:
        """That turn of the same session is due after its pause."""
        stream, ahead = earlier.stream, turn - earlier.turn
        assert stream.think_s is not None
        think_s = float(stream.think_s[earlier.row + ahead])
        time = now + think_s
        if pace := self._held_paces.get(stream.name):
            time = max(earlier.scheduled_s + pace.response_s(earlier.output_tokens) + think_s, now)
        # A session from the warm-up goes on into the measured part, as background load.
        if time < stream.until_s or stream.is_warmup or self._num_started <= self._min_requests:
            where = earlier.session, turn, earlier.turns, earlier.index + ahead
            self._push(time, WorkloadRequest(stream, *where, time, time, earlier.measured, history, earlier.tree))

    def _is_within_run(self, request: WorkloadRequest) -> bool:
        """After a steady start. It also counts the request."""
        if request.scheduled_s < 0 or request.stream.is_warmup or request.primed_tokens:
            return True
        is_late = request.scheduled_s >= request.stream.until_s and self._num_started >= self._min_requests
        if is_late or self._num_started >= self._max_requests:
            return False
        request.measured, self._num_started = True, self._num_started + 1
        if self._num_started >= self._max_requests:
            self._heap.clear()
        return True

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
        left = self._max_requests - self._num_started
        allowed = min(cursor.requests_left, math.inf if self._is_steady else left)
        if (stream.concurrency and is_over) or min(allowed, left) <= 0:
            return None
        cursor.next_session += self._shard.total
        self._push_next_arrival(cursor)
        index, turns = session, 1
        if stream.session_starts is not None:
            lap, position = divmod(session, stream.sessions)
            first, end = stream.session_starts[position : position + 2].tolist()
            index, turns = lap * len(stream.prompt_tokens) + first, int(min(end - first, allowed))
        if measured:
            self._num_started += 0 if self._is_steady else turns
            cursor.requests_left -= turns
        request = WorkloadRequest(stream, session, 0, turns, index, time, time, measured)
        if stream.tree is None:
            return request
        tree = request.tree = OpenTree(stream.tree, request.row, list(range(turns)))
        for turn in (turn for turn in range(1, turns) if not tree.num_waits[turn]):
            self._follow(request, turn, time, None)
        return request
