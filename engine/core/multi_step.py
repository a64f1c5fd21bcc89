"""Multi-step scheduling for the simulator: advance over decode steps in which the scheduler has nothing to decide.

In such a step every running request decodes one token, and none is admitted, preempted or finished. The scheduler's
state and the step log come out exactly as they would step by step. The executor is not told of the new KV blocks, so
this suits only one that computes nothing.
"""

import math
from array import array
from collections import deque
from itertools import chain
from operator import itemgetter, sub

from msgspec import Struct
from msgspec.structs import replace

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.kv_cache import KVCacheManager, append_blocks
from cbench.engine.core.outputs import Blocker, Plan, ScheduledRequest, Step
from cbench.engine.core.policies import OVERDUE
from cbench.engine.core.request import Request
from cbench.engine.core.scheduler import Scheduler

MAX_STEPS = 512


class DecodePlan(Struct, gc=False):
    first: Step
    max_steps: int
    until: float  # no step may be scheduled at or after this time


class DecodeSteps(Struct, gc=False):
    """Consecutive rows of the step log. They equal `first`, but for their times and for what grows with each step."""

    first: Step
    scheduled_s: float  # of the first; each of the others is scheduled when a step ends
    end_times: list[float]
    overlap: bool  # the first of those ends is then an earlier step's, and the last step scheduled is still in flight
    oldest_since: float  # when the head of the queue began to wait
    allocations: list[int]  # for each KV block, the step that allocated it
    evictions: list[int]  # those of them that evicted a block

    @property
    def count(self) -> int:
        return len(self.end_times) - self.overlap


def plan_decodes(scheduler: Scheduler, in_flight: Plan | None, now: float) -> DecodePlan | None:
    """The decode steps that would follow if no command arrived. With overlap, one step must be in flight."""
    running, options = scheduler.running, scheduler.options
    if not running or options.speculate or options.batching == "padded":
        return None
    batch_size = len(running)
    if in_flight is not None and not in_flight.step.decode_tokens == len(in_flight.scheduled) == batch_size:
        return None
    max_steps, context_tokens = MAX_STEPS, batch_size
    unseen_tokens = 0 if in_flight is not None else 1  # known tokens that no step has been given yet
    for request in running:
        computed, known = request.num_computed_tokens, len(request.tokens)
        if known - computed != unseen_tokens or computed < request.num_prefill_tokens or request.stop_ids:
            return None
        if known - request.num_hashed_tokens > BLOCK_SIZE:  # just swapped in, with blocks yet to be cached
            return None
        context_tokens += computed
        if request.max_total_tokens - known <= max_steps:  # the step that finishes a request is left out
            max_steps = request.max_total_tokens - known - 1
    if scheduler.cache.device.num_free < batch_size * (max_steps // BLOCK_SIZE + 1):
        max_steps = min(max_steps, _steps_until_cache_is_full(scheduler, max_steps))
    if max_steps < 1 or (scheduler.policy.drops_late_requests and any(r.deadline < math.inf for r in running)):
        return None
    first = Step(sequences=batch_size, decode_tokens=batch_size, samples=batch_size, context_tokens=context_tokens)
    until = math.inf
    if scheduler.waiting.since:
        first.blocked_by = _lasting_blocker(scheduler, now)
        if not first.blocked_by:
            return None
        oldest_since = scheduler.waiting.oldest_since()
        if options.max_wait is not None and now - oldest_since < options.max_wait:
            until = oldest_since + options.max_wait - 1e-9
    return DecodePlan(first, max_steps, until)


def _steps_until_cache_is_full(scheduler: Scheduler, max_steps: int) -> int:
    """Each growing request takes a block when its last one fills, and every BLOCK_SIZE steps after that."""
    room = (request.num_allocated_tokens - request.num_computed_tokens for request in scheduler.running)
    first_allocations = sorted(steps for steps in room if steps < max_steps)
    if not first_allocations:
        return max_steps
    rounds, index = divmod(scheduler.cache.device.num_free, len(first_allocations))
    return first_allocations[index] + rounds * BLOCK_SIZE


def _lasting_blocker(scheduler: Scheduler, now: float) -> Blocker:
    """What keeps the head of the queue waiting until a request finishes, or "" if it might be admitted sooner."""
    if scheduler.options.batching != "continuous":
        return "group"
    policy, running, head = scheduler.policy, scheduler.running, scheduler.waiting.peek(now)
    if head is None or (policy.drops_late_requests and head.deadline < math.inf):
        return ""
    if policy.preemptive and head.rank[0] != OVERDUE and any(r.rank[0] > head.rank[0] for r in running):
        return ""
    if not scheduler.free_slots:
        return "slot"
    if scheduler.options.on_full == "reject" or not policy.has_fixed_order:
        return ""
    # Free blocks only get fewer, but a block that a running request fills could be a prefix cache hit for the head.
    if any(head.tokens[: len(r.tokens)] == r.tokens for r in running if len(head.tokens) > len(r.tokens)):
        return ""
    return scheduler.blocker(head, scheduler.cache.get_computed_blocks(head))


def run_decodes(
    scheduler: Scheduler, first: Step, in_flight: Plan | None, now: float, end_times: list[float]
) -> DecodeSteps:
    """Schedule one step and finish one for each of `end_times`. Every sampled token is 0.

    With overlap, the first to finish is the plan in flight, which is then changed into the last step scheduled.
    """
    count, policy, running = len(end_times), scheduler.policy, scheduler.running
    scheduler.record_state(first, now)
    running.sort(key=policy.sort_key)
    allocations, evictions = _advance_requests(scheduler, count, overlap=in_flight is not None)
    if not policy.has_fixed_order:  # the order in which the last step was scheduled
        policy.on_scheduled(running, 1, count - 1)
        running.sort(key=policy.sort_key)
    policy.on_scheduled(running, 1, count if policy.has_fixed_order else 1)

    oldest_since, start_s = scheduler.waiting.oldest_since(), now
    if in_flight is not None:
        finished, last_s = in_flight.step, end_times[-2] if count > 1 else now
        start_s = finished.start_s = max(finished.start_s, scheduler.last_step_end)
        finished.duration_s = end_times[0] - finished.start_s
        in_flight.scheduled = [ScheduledRequest(r.id, r.slot, r.num_computed_tokens - 1, 1, (), 1) for r in running]
        in_flight.step = replace(
            first,
            start_s=last_s,
            context_tokens=first.context_tokens + (count - 1) * len(running),
            oldest_wait_s=last_s - oldest_since if oldest_since < math.inf else 0.0,
            kv_used_tokens=first.kv_used_tokens + len(allocations) * BLOCK_SIZE,
            evictions=evictions.count(count - 1),
        )
    policy.on_steps(map(sub, end_times, chain([start_s], end_times)))
    scheduler.last_step_end = end_times[-1]
    return DecodeSteps(first, now, end_times, in_flight is not None, oldest_since, allocations, evictions)


def _advance_requests(scheduler: Scheduler, count: int, *, overlap: bool) -> tuple[list[int], list[int]]:
    """Give each running request `count` tokens. Returns the step of each block allocated, and of each evicted."""
    cache, pool, tokens = scheduler.cache, scheduler.cache.device, array("i", bytes(4 * count))
    allocations: list[int] = []
    growing: list[tuple[Request, int]] = []  # with the number of its new blocks
    cachings: list[tuple[int, int, int, Request]] = []  # the step, the place in the batch, and the tokens to cache
    for place, request in enumerate(scheduler.running):
        computed = request.num_computed_tokens
        finished = computed - overlap
        request.num_computed_tokens = computed + count
        request.tokens += tokens
        if steps := range(request.num_allocated_tokens - computed, count, BLOCK_SIZE):
            allocations += steps
            growing.append((request, len(steps)))
        if request.num_hashed_tokens + BLOCK_SIZE > request.max_shared_tokens:
            request.num_hashed_tokens = (finished + count) // BLOCK_SIZE * BLOCK_SIZE
            continue
        for step in range(-(finished + 1) % BLOCK_SIZE, count, BLOCK_SIZE):
            cachings.append((step, place, finished + step + 1, request))
    if cachings:
        owners = [request for request, num_blocks in growing for _ in range(num_blocks)]
        return allocations, _allocate_and_cache(
            cache, sorted(zip(allocations, owners, strict=True), key=itemgetter(0)), cachings
        )
    blocks, start = pool.allocate(len(allocations)), 0
    for request, num_blocks in growing:
        append_blocks(request, blocks[start : start + num_blocks])
        start += num_blocks
    allocations.sort()
    evictions, pool.evictions = allocations[len(allocations) - pool.evictions :], 0  # the pool evicts last
    return allocations, evictions


def _allocate_and_cache(
    cache: KVCacheManager, allocations: list[tuple[int, Request]], cachings: list[tuple[int, int, int, Request]]
) -> list[int]:
    """In the order of their steps, since which comes first decides what is evicted. Returns the evictions' steps."""
    pool, evictions, pending = cache.device, [], deque(allocations)

    def allocate_through(last_step: float) -> None:
        while pending and pending[0][0] <= last_step:
            step, request = pending.popleft()
            append_blocks(request, pool.allocate(1))
            if pool.evictions:
                evictions.append(step)
                pool.evictions = 0

    for step, _, num_full_tokens, request in sorted(cachings):
        allocate_through(step)
        cache.cache_full_blocks(request, num_full_tokens)
    allocate_through(math.inf)
    return evictions
