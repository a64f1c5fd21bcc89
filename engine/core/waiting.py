"""The requests that hold no slot: new, preempted and swapped, in one order of service."""

import heapq
from collections import OrderedDict

from cbench.engine.core.policies import OVERDUE, Policy
from cbench.engine.core.request import Request


class WaitingQueue:
    """No operation scans the queue, so a long one does not slow a step."""

    def __init__(self, policy: Policy, max_wait_s: float | None) -> None:
        self._policy = policy
        self._max_wait_s = max_wait_s
        self._by_age: OrderedDict[Request, float] = OrderedDict()  # when each began to wait
        # A heap for each lane. A request that leaves from the middle is skipped once it reaches the top.
        self._lanes: dict[str, list[tuple[tuple[float, int], int, Request]]] = {}
        self._pushes = 0  # settles the tie between a request and its own stale heap item

    def __len__(self) -> int:
        return len(self._by_age)

    def __contains__(self, request: Request) -> bool:
        return request in self._by_age

    def push(self, request: Request, since: float) -> None:
        self._by_age[request] = since
        self._pushes += 1
        lane = self._lanes.setdefault(self._policy.lane(request), [])
        heapq.heappush(lane, (request.rank, self._pushes, request))

    def remove(self, request: Request) -> None:
        del self._by_age[request]
        name = self._policy.lane(request)
        lane = self._lanes[name]
        while lane and lane[0][2] not in self._by_age:
            heapq.heappop(lane)
        if not lane:
            del self._lanes[name]

    def oldest_since(self) -> float | None:
        return next(iter(self._by_age.values()), None)

    def first(self, now: float) -> Request | None:
        if not self._by_age:
            return None
        oldest, since = next(iter(self._by_age.items()))
        if self._max_wait_s is not None and now - since >= self._max_wait_s:
            # For good: at its old rank it would be the next victim.
            oldest.rank = (OVERDUE, oldest.rank[1])
            return oldest
        return min((lane[0][2] for lane in self._lanes.values()), key=self._policy.key)
