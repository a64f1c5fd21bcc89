"""Multi-step scheduling for the simulator: advance over decode steps in which the scheduler has nothing to decide.

In such a step only the DecodeGroup runs, and no request is admitted, preempted or finished. The scheduler's state and
the step log come out exactly as they would step by step.
"""

import math
from bisect import bisect_right
from itertools import accumulate, chain
from operator import sub

from msgspec import Struct
from msgspec.structs import replace

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.outputs import Plan, Step
from cbench.engine.core.scheduler import Scheduler


class DecodePlan(Struct, gc=False):
    first: Step
    max_steps: int
    until: float  # no step may be scheduled at or after this time
    new_blocks: list[int]  # allocated by the first 0, 1, ... BLOCK_SIZE steps. The pattern then repeats.

    def blocks_after(self, steps: int) -> int:
        return steps // BLOCK_SIZE * self.new_blocks[-1] + self.new_blocks[steps % BLOCK_SIZE]


class DecodeSteps(Struct, gc=False):
    """Consecutive rows of the step log. They equal the plan's first, but for their times and for what grows."""

    plan: DecodePlan
    end_times: list[float]  # the first step is scheduled at its `start_s`, and each of the others when a step ends
    overlap: bool  # the first of those ends is then an earlier step's, and the last step scheduled is still in flight
    oldest_since: float  # when the head of the queue began to wait
    empty_blocks: int  # before the first step. Any further block is taken from the prefix cache.

    @property
    def count(self) -> int:
        return len(self.end_times) - self.overlap


def plan_decodes(scheduler: Scheduler) -> DecodePlan | None:
    """The decode steps that would follow if no command arrived. A step in flight must have only the group."""
    group = scheduler.group
    if scheduler.ungrouped or group.has_blocks or not group.members or group.next_exit <= group.num_steps:
        return None
    size = len(group.members)
    first = Step(sequences=size, decode_tokens=size, samples=size, context_tokens=group.num_computed_tokens + size)
    decodes = DecodePlan(
        first, int(group.next_exit) - group.num_steps, math.inf, [0, *accumulate(map(len, group.growing))]
    )
    if scheduler.waiting.since:
        last, max_wait = scheduler.repeatable, scheduler.options.max_wait
        if last is None or not _stays_blocked(scheduler, last):
            return None
        first.blocked_by = last.blocked_by
        if max_wait is not None and last.oldest_wait_s < max_wait:
            decodes.until = scheduler.waiting.oldest_since() + max_wait - 1e-9
    num_free = scheduler.cache.device.num_free
    if decodes.blocks_after(decodes.max_steps) > num_free:
        rounds, left = divmod(num_free, decodes.new_blocks[-1])
        decodes.max_steps = rounds * BLOCK_SIZE + bisect_right(decodes.new_blocks, left) - 1
    return decodes if decodes.max_steps else None


def _stays_blocked(scheduler: Scheduler, last: Step) -> bool:
    """Whether what held up the queue in the last step lasts until a request finishes. Free blocks only get fewer."""
    policy = scheduler.policy
    if last.blocked_by == "kv":
        return policy.has_fixed_order and not policy.drops_late_requests
    return last.blocked_by == "group" or (last.blocked_by == "slot" and not policy.drops_late_requests)


def run_decodes(
    scheduler: Scheduler, decodes: DecodePlan, in_flight: Plan | None, now: float, end_times: list[float]
) -> DecodeSteps:
    """Schedule one step and finish one for each of `end_times`.

    With overlap, the first to finish is the plan in flight, which is then changed into the last step scheduled.
    """
    count, first, policy, group = len(end_times), decodes.first, scheduler.policy, scheduler.group
    pool, oldest_since, start_s = scheduler.cache.device, scheduler.waiting.oldest_since(), now
    steps = DecodeSteps(decodes, end_times, in_flight is not None, oldest_since, pool.num_empty)
    scheduler.record_state(first, now)
    new_blocks = decodes.blocks_after(count)
    pool.reserve(new_blocks)
    evictions, pool.evictions = pool.evictions, 0
    group.advance(count, in_flight or group.last_plan)
    group.end_times.fromlist(end_times)
    if in_flight is not None:
        finished, last_s = in_flight.step, end_times[-2] if count > 1 else now
        start_s = finished.start_s = max(finished.start_s, scheduler.last_step_end)
        finished.duration_s = end_times[0] - start_s
        in_flight.step = replace(
            first,
            start_s=last_s,
            context_tokens=group.num_computed_tokens,
            oldest_wait_s=last_s - oldest_since if oldest_since < math.inf else 0.0,
            kv_used_tokens=first.kv_used_tokens + new_blocks * BLOCK_SIZE,
            evictions=evictions and min(evictions, new_blocks - decodes.blocks_after(count - 1)),
        )
    if not policy.has_fixed_order:
        policy.on_scheduled(group.tenants, count)
    if policy.drops_late_requests:
        policy.on_steps(map(sub, end_times, chain([start_s], end_times)))
    scheduler.last_step_end = end_times[-1]
    return steps
