"""Who is served first, and who gives way."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from cbench.engine.core.messages import Submit
from cbench.engine.core.options import EngineOptions
from cbench.engine.core.request import Request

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
