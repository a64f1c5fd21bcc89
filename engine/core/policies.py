"""Who is served first, and who gives way."""

import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.request import Request, Submit

OVERDUE = -math.inf  # the urgency of a request that has waited past --max-wait


class Policy:
    """First come, first served. Other policies override what they need."""

    displaces = False  # whether a more urgent arrival preempts running work

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        # The order of service. Victims are taken from its other end.
        self.key: Callable[[Request], Any] = attrgetter("rank")

    def urgency(self, submit: Submit) -> float:
        return 0

    def lane(self, request: Request) -> str:
        """Within a lane the order is that of `rank` and never changes. Between lanes `key` decides."""
        return ""

    def arrive(self, request: Request) -> None:
        pass

    def leave(self, request: Request) -> None:
        pass

    def charge(self, requests: Iterable[Request], tokens_each: int) -> None:
        pass

    def observe_step(self, duration_s: float) -> None:
        pass

    def hopeless(self, requests: Iterable[Request], now: float) -> list[Request]:
        return []


class Priority(Policy):
    displaces = True

    def urgency(self, submit: Submit) -> float:
        return submit.priority


class EarliestDeadline(Policy):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._recent_steps_s: deque[float] = deque(maxlen=16)
        self._fastest_step_s = 0.0

    def urgency(self, submit: Submit) -> float:
        return math.inf if submit.deadline is None else submit.deadline

    def observe_step(self, duration_s: float) -> None:
        self._recent_steps_s.append(duration_s)
        self._fastest_step_s = min(self._recent_steps_s)

    def hopeless(self, requests: Iterable[Request], now: float) -> list[Request]:
        """Late even at the fastest recent step, with every draft accepted and a stop at the first chance."""
        step_s, step_tokens, now = self._fastest_step_s, 1 + self._options.speculate, now - 1e-9
        return [
            request
            for request in requests
            if now + step_s * (1 if request.stop_ids else -((len(request.tokens) - request.final_len) // step_tokens))
            > request.deadline
        ]


class FairShare(Policy):
    """The tenant that has been served the fewest tokens for its weight goes first."""

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._served: dict[str, float] = {}
        self._present: Counter[str] = Counter()
        self.key = lambda request: (request.rank[0], self._served[request.tenant], request.rank[1])

    def lane(self, request: Request) -> str:
        return request.tenant

    def arrive(self, request: Request) -> None:
        # A newcomer starts level with the least served, so that time away earns no credit.
        if request.tenant not in self._served:
            self._served[request.tenant] = min(self._served.values(), default=0.0)
        self._present[request.tenant] += 1

    def leave(self, request: Request) -> None:
        self._present[request.tenant] -= 1
        if not self._present[request.tenant]:
            del self._present[request.tenant], self._served[request.tenant]

    def charge(self, requests: Iterable[Request], tokens_each: int) -> None:
        weights = self._options.tenant_weights
        for tenant, count in Counter(map(attrgetter("tenant"), requests)).items():
            self._served[tenant] += count * tokens_each / weights.get(tenant, 1.0)


POLICIES: dict[str, type[Policy]] = {
    "fcfs": Policy,
    "priority": Priority,
    "deadline": EarliestDeadline,
    "fair": FairShare,
}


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
