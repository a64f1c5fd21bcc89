"""Multi-step scheduling for the simulator: advance over decode steps in which the scheduler has nothing to decide.

In such a step only the DecodeGroup runs, and no request is admitted, preempted or finished. The scheduler's state and
the step log come out exactly as they would step by step.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, pairwise

from msgspec import Struct
from msgspec.structs import replace

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.decode_group import PACE_STEPS
from cbench.engine.core.outputs import Plan, Step
from cbench.engine.core.scheduler import Scheduler


class DecodePlan(Struct, gc=False):
    first: Step
    max_steps: int
    until: float  # no step may be scheduled at or after this time
    new_pages: list[int]  # allocated for the first 0, 1, ... BLOCK_SIZE tokens. The pattern then repeats.
    pace: int  # the group's
    phase: int  # the part of a token that its earlier steps have left over, in the unit of the pace

    def tokens_after(self, steps: int) -> int:
        """What each sequence has gained."""
        return (self.phase + steps * self.pace) // PACE_STEPS

    def pages_after(self, steps: int) -> int:
        tokens = (self.phase + steps * self.pace) // PACE_STEPS
        return tokens // BLOCK_SIZE * self.new_pages[-1] + self.new_pages[tokens % BLOCK_SIZE]

    def contexts(self, count: int) -> Iterable[int]:
        """The `context_tokens` of the first so many steps."""
        size, first = self.first.sequences, self.first.context_tokens
        if self.pace == PACE_STEPS:
            return range(first, first + count * size, size)
        before, start = first - size * self.tokens_after(1), self.phase + self.pace
        return [before + size * (paced // PACE_STEPS) for paced in range(start, start + count * self.pace, self.pace)]


class DecodeSteps(Struct, gc=False):
    """Consecutive rows of the step log. They equal the plan's first, but for their times and for what grows."""

    plan: DecodePlan
    end_times: list[float]  # the first step is scheduled at its `start_s`, and each of the others when a step ends
    overlap: bool  # the first of those ends is then an earlier step's, and the last step scheduled is still in flight
    oldest_since: float  # when the head of the queue began to wait
    empty_pages: int  # before the first step. Any further page is taken from the prefix cache.
    used_pages: int
    block_pages: int

    @property
    def count(self) -> int:
        return len(self.end_times) - self.overlap


def plan_decodes(scheduler: Scheduler, in_flight: Plan | None) -> DecodePlan | None:
    """The decode steps that would follow if no command arrived. With overlap, one step must be in flight."""
    group = scheduler.group
    if (group.has_blocks and group.members) or group.next_exit <= group.num_steps:
        return None
    if scheduler.ungrouped:
        if not _can_join_now(scheduler, in_flight):
            return None
        group.has_blocks = False
        group.join(scheduler.ungrouped.pop())
    elif not group.members or (in_flight and in_flight.scheduled):
        return None
    size, drafts = len(group.members), scheduler.assumed_drafts
    context_tokens = group.num_computed_tokens + size * group.gain
    first = Step(sequences=size, decode_tokens=size, samples=size * (1 + drafts), context_tokens=context_tokens)
    if drafts:
        first.draft_tokens, first.accepted_tokens = size * drafts, size * (group.gain - 1)
    max_steps, new_pages = int(group.next_exit) - group.num_steps, [0, *accumulate(group.growth)]
    phase = group.num_steps * group.pace % PACE_STEPS
    decodes = DecodePlan(first, max_steps, scheduler.next_load_end, new_pages, group.pace, phase)
    if scheduler.waiting.since:
        last, max_wait = scheduler.repeatable, scheduler.options.max_wait
        if last is None or not _stays_blocked(scheduler, last):
            return None
        first.blocked_by = last.blocked_by
        if max_wait is not None and last.oldest_wait_s < max_wait:
            decodes.until = min(decodes.until, scheduler.waiting.oldest_since() + max_wait - 1e-9)
    num_free = scheduler.cache.device.num_free
    if decodes.pages_after(decodes.max_steps) > num_free:
        rounds, left = divmod(num_free, decodes.new_pages[-1])
        tokens = rounds * BLOCK_SIZE + bisect_right(decodes.new_pages, left) - 1
        decodes.max_steps = group.steps_within(group.position + tokens) - group.num_steps
    return decodes if decodes.max_steps else None


def _can_join_now(scheduler: Scheduler, in_flight: Plan | None) -> bool:
    """Whether one request is outside the group, with its whole prompt scheduled, and its step will decide nothing."""
    request = scheduler.ungrouped[0]
    if len(scheduler.ungrouped) > 1 or scheduler.waiting.since or (in_flight and len(in_flight.scheduled) > 1):
        return False
    only_extends = request.prefix and not request.prefix.num_children and scheduler.limits.footprint.is_uniform
    computed, limit = request.num_computed_tokens, min(request.watched_from, request.regular_until)
    is_ready = request.num_prefill_tokens == computed and computed + scheduler.group.gain <= limit
    return is_ready and bool(not in_flight or request.is_private or only_extends)  # or its end may change the pool


def _stays_blocked(scheduler: Scheduler, last: Step) -> bool:
    """Whether what held up the queue in the last step lasts until a request finishes. Free blocks only get fewer."""
    policy = scheduler.policy
    if last.blocked_by == "kv":
        return policy.has_fixed_order and not policy.drops_late_requests
    return last.blocked_by == "group" or (last.blocked_by == "slot" and not policy.drops_late_requests)


def run_decodes(scheduler: Scheduler, decodes: DecodePlan, now: float, end_times: list[float]) -> DecodeSteps:
    """Schedule one step for each of `end_times`.

    With overlap, the first of those is the end of the step that was in flight, which the scheduler has been told of.
    The last step scheduled is then in flight, as the group's `last_plan`.
    """
    count, first, policy, group = len(end_times), decodes.first, scheduler.policy, scheduler.group
    pool, oldest_since, overlap = scheduler.cache.device, scheduler.waiting.oldest_since(), scheduler.limits.depth > 1
    used_pages, block_pages = pool.size - pool.num_free, pool.block_pages
    steps = DecodeSteps(decodes, end_times, overlap, oldest_since, pool.num_empty, used_pages, block_pages)
    scheduler.record_state(first, now)
    new_pages, last_s = decodes.pages_after(count), end_times[-2] if count > 1 else now
    pool.reserve(new_pages)
    evicted, pool.evicted_pages = pool.evicted_pages, 0
    gained, gained_before = decodes.tokens_after(count), decodes.tokens_after(count - 1)
    last = replace(
        first,
        start_s=last_s,
        accepted_tokens=(gained - gained_before - 1) * first.sequences,
        context_tokens=first.context_tokens + (gained - group.gain) * first.sequences,
        oldest_wait_s=last_s - oldest_since if oldest_since < math.inf else 0.0,
        kv_used_tokens=(used_pages + new_pages) * BLOCK_SIZE // block_pages,
        evictions=evicted and -(-min(evicted, new_pages - decodes.pages_after(count - 1)) // block_pages),
    )
    group.advance(count, Plan(step=last))
    group.end_times.fromlist(end_times[overlap:])
    if not policy.has_fixed_order:
        policy.on_scheduled(group.tenants, count * (1 + scheduler.assumed_drafts))
    if policy.drops_late_requests and steps.count:
        policy.on_steps(end - start for start, end in pairwise(end_times if overlap else [now, *end_times]))
    scheduler.last_step_end = end_times[-1]
    return steps
