"""Scheduling policies, and the waiting queue that they order."""

import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.request import Request

OVERDUE = -math.inf  # the priority of a request that has waited past --max-wait


class RequestView(Struct, frozen=True, gc=False):
    """What a policy may know of a request when it arrives. Times are seconds on the engine's clock."""

    prompt_tokens: int
    max_tokens: int
    arrival: float
    tenant: str
    priority: int  # as the client sent it; lower goes first
    deadline: float | None  # when the last token is due


class SchedulingPolicy:
    """First come, first served. Most other policies override only `priority`."""

    preemptive = False  # whether an arrival preempts running requests of a worse priority
    drops_late_requests = False
    has_fixed_order = True  # whether two requests keep their order as they run

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        # The order of service. Preemption takes its victims from the other end.
        self.sort_key: Callable[[Request], tuple[float, ...]] = attrgetter("rank")

    def priority(self, request: RequestView) -> float:
        """Lower goes first, and arrival order breaks ties. It is asked once, when the request arrives."""
        return 0

    def queue_name(self, request: Request) -> str:
        """Each queue is ordered by `rank`. `sort_key` chooses between the heads of the queues."""
        return ""

    def on_arrival(self, request: Request) -> None:
        pass

    def on_finish(self, request: Request) -> None:
        pass

    def on_scheduled(self, tokens_by_tenant: Mapping[str, int], steps: int = 1) -> None:
        """It can be left out where the order is fixed."""

    def on_steps(self, durations_s: Iterable[float]) -> None:
        """It is called only if `drops_late_requests`."""

    def past_deadline(self, requests: Sequence[Request], now: float) -> list[Request]:
        """The requests to drop. It is asked only if `drops_late_requests`."""
        return []


class Priority(SchedulingPolicy):
    preemptive = True

    def priority(self, request: RequestView) -> float:
        return request.priority


class EarliestDeadlineFirst(SchedulingPolicy):
    drops_late_requests = True

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._recent_steps_s: deque[float] = deque(maxlen=16)
        self._fastest_step_s = 0.0

    def priority(self, request: RequestView) -> float:
        return math.inf if request.deadline is None else request.deadline

    def on_steps(self, durations_s: Iterable[float]) -> None:
        self._recent_steps_s += durations_s
        self._fastest_step_s = min(self._recent_steps_s)

    def past_deadline(self, requests: Sequence[Request], now: float) -> list[Request]:
        """Late even at the fastest recent step, with every draft accepted and a stop at the first chance."""
        step_s, step_tokens, now = self._fastest_step_s, 1 + self.options.speculate, now - 1e-9
        return [
            r
            for r in requests
            if now + step_s * (1 if r.stop_ids else -((len(r.tokens) - r.max_total_tokens) // step_tokens)) > r.deadline
        ]


class VirtualTokenCounter(SchedulingPolicy):
    """The tenant that has been served the fewest tokens for its weight goes first (Sheng et al., OSDI 2024)."""

    has_fixed_order = False

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options)
        self._counters: dict[str, float] = {}
        self._num_requests: Counter[str] = Counter()  # of the tenants that are present
        self._last_to_leave = 0.0  # its count
        self._prune_at = 64
        self.sort_key = lambda request: (request.rank[0], self._counters[request.tenant], request.rank[1])

    def queue_name(self, request: Request) -> str:
        return request.tenant

    def on_arrival(self, request: Request) -> None:
        tenant = request.tenant
        if tenant not in self._num_requests:
            # A tenant keeps its count while it is away, but time away earns no credit: the count is lifted to the
            # lowest among the tenants present.
            lowest = min((self._counters[name] for name in self._num_requests), default=self._last_to_leave)
            if len(self._counters) >= self._prune_at:
                self._forget_tenants_below(lowest)
            self._counters[tenant] = max(self._counters.get(tenant, 0.0), lowest)
        self._num_requests[tenant] += 1

    def on_finish(self, request: Request) -> None:
        self._num_requests[request.tenant] -= 1
        if not self._num_requests[request.tenant]:
            del self._num_requests[request.tenant]
            self._last_to_leave = self._counters[request.tenant]

    def _forget_tenants_below(self, lowest: float) -> None:
        """Their counts would be lifted on return anyway. Clients choose tenant names, so the table must not grow."""
        self._counters = {
            name: count for name, count in self._counters.items() if count > lowest or name in self._num_requests
        }
        self._prune_at = 2 * len(self._counters) + 64

    def on_scheduled(self, tokens_by_tenant: Mapping[str, int], steps: int = 1) -> None:
        weights, counters = self.options.tenant_weights, self._counters
        for tenant, tokens in tokens_by_tenant.items():
            cost = tokens / weights.get(tenant, 1.0)
            for _ in range(steps):  # a product would round differently, and break ties differently
                counters[tenant] += cost


POLICIES: dict[str, type[SchedulingPolicy]] = {
    "fcfs": SchedulingPolicy,
    "priority": Priority,
    "deadline": EarliestDeadlineFirst,
    "fair": VirtualTokenCounter,
}


class WaitingQueue:
    """New, preempted and swapped requests. No operation scans the queue, so a long one does not slow a step."""

    def __init__(self, policy: SchedulingPolicy, max_wait_s: float | None) -> None:
        self.since: OrderedDict[Request, float] = OrderedDict()  # when each began to wait, oldest first
        self._policy = policy
        self._max_wait_s = max_wait_s
        # A request that leaves from the middle of its heap is skipped once it reaches the top.
        self._heaps: dict[str, list[tuple[tuple[float, int], int, Request]]] = {}
        self._num_pushes = 0  # breaks the tie between a request and its own stale heap item

    def __len__(self) -> int:
        return len(self.since)

    def push(self, request: Request, since: float) -> None:
        self.since[request] = since
        self._num_pushes += 1
        heap = self._heaps.setdefault(self._policy.queue_name(request), [])
        heapq.heappush(heap, (request.rank, self._num_pushes, request))

    def remove(self, request: Request) -> None:
        del self.since[request]
        name = self._policy.queue_name(request)
        heap = self._heaps[name]
        while heap and heap[0][2] not in self.since:
            heapq.heappop(heap)
        if not heap:
            del self._heaps[name]

    def oldest_since(self) -> float:
        """Infinity if the queue is empty."""
        return next(iter(self.since.values()), math.inf)

    def peek(self, now: float) -> Request | None:
        if not self.since:
            return None
        if self._max_wait_s is not None and now - self.oldest_since() >= self._max_wait_s:
            oldest = next(iter(self.since))
            # The promotion is permanent: at its old rank the request would be the next to be preempted.
            oldest.rank = (OVERDUE, oldest.rank[1])
            return oldest
        if len(self._heaps) == 1:
            (heap,) = self._heaps.values()
            return heap[0][2]
        return min((heap[0][2] for heap in self._heaps.values()), key=self._policy.sort_key)
