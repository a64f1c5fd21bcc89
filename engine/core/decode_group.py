"""Running requests that only decode, and whose tokens nobody reads. They advance as one, at the cost of one.

A request's own counts stand still while it is a member, and are brought up to date when it leaves. Every token that
it gains is 0, and the executor is not told of it, so only a simulator's requests can join.

With speculation whose acceptance is assumed, a step gives every decode the same whole number of tokens. That number
alternates between the two that are nearest to the accepted length, so that their mean is that length.
"""

import heapq
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from itertools import chain, islice

from msgspec import Struct

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.kv_cache import BlockPool
from cbench.engine.core.outputs import Plan, ScheduledRequest
from cbench.engine.core.request import Request

_ZERO = array("i", [0])
PACE_STEPS = 1000  # a pace is the tokens that a sequence gains in so many steps


class _Member(Struct, order=True, gc=False):
    exit_step: int  # it must leave before this one
    id: int
    joined: int  # the step
    request: Request
    growing: set[Request] | None  # those that need their blocks in the same steps; None if it has all of its own


class DecodeGroup:
    def __init__(self, pool: BlockPool, tokens_per_step: float) -> None:
        self.members: dict[Request, _Member] = {}
        self.num_steps = 0  # that have been scheduled
        self.pace = round(PACE_STEPS * tokens_per_step)
        self.position = 0  # the tokens that those steps gave a sequence
        self.gain = self.tokens_in(1)  # those that the next step gives it
        self.end_times = array("d")  # of the steps that have ended
        self.next_exit = math.inf  # no member has to leave before this step
        self.num_computed_tokens = 0  # of all members
        self.tenants = defaultdict[str, int](int)  # each one's members
        # The members that need a new block for the next token, for the one after it, and so on around.
        self.growing = deque(set[Request]() for _ in range(BLOCK_SIZE))
        self.growth = deque([0] * BLOCK_SIZE)  # the pages that those blocks take
        self.has_blocks = False  # for the next step
        self.last_plan = Plan()
        # When a request leaves: its id, the ends of its steps, and their tokens if a step can give several.
        self.on_tokens: Callable[[int, array[float], list[int]], None] = lambda *_: None
        self._pool = pool
        self._exits: list[_Member] = []  # a heap; one that left early is skipped when it reaches the top

    def join(self, request: Request) -> None:
        """Like the members, it has its block for the next step only if that step's blocks have been allocated."""
        computed, growing = request.num_computed_tokens, None
        if request.num_allocated_tokens < request.max_total_tokens - 1:
            phase = (request.num_allocated_tokens - computed) % BLOCK_SIZE
            growing = self.growing[phase]
            growing.add(request)
            self.growth[phase] += request.block_pages
        exit_step = self.steps_within(self.position + min(request.watched_from, request.regular_until) - computed)
        member = self.members[request] = _Member(exit_step, request.id, self.num_steps, request, growing)
        heapq.heappush(self._exits, member)
        self.next_exit = self._exits[0].exit_step
        self.num_computed_tokens += computed
        self.tenants[request.tenant] += 1

    def leave(self, request: Request) -> None:
        joined, growing = self.members[request].joined, self.members[request].growing
        start = joined * self.pace // PACE_STEPS
        if growing:
            growing.remove(request)
            phase = request.num_allocated_tokens - request.num_computed_tokens - (self.position - start)
            self.growth[phase % BLOCK_SIZE] -= request.block_pages
            request.append_blocks(self._pool.ids.take(self.num_blocks(request) - len(request.blocks)))
        del self.members[request]
        times = self.end_times[joined:]
        gained = (joined + len(times)) * self.pace // PACE_STEPS - start
        written = request.num_computed_tokens + gained
        if times:
            request.tokens += _ZERO * gained
            request.num_written_tokens = written
        request.num_computed_tokens += self.position - start
        if to_come := request.num_computed_tokens - written:  # from the step in flight
            self.last_plan.scheduled.append(ScheduledRequest(request.id, request.slot, written, to_come, (), to_come))
        self.num_computed_tokens -= request.num_computed_tokens
        self.tenants[request.tenant] -= 1
        if not self.tenants[request.tenant]:
            del self.tenants[request.tenant]
        exits = self._exits
        while exits and self.members.get(exits[0].request) is not exits[0]:
            heapq.heappop(exits)
        self.next_exit = exits[0].exit_step if exits else math.inf
        self.on_tokens(request.id, times, [] if self.pace == PACE_STEPS else self._gains(joined, len(times)))

    def tokens_in(self, steps: int) -> int:
        """What the first so many steps give a sequence."""
        return steps * self.pace // PACE_STEPS

    def steps_within(self, tokens: int) -> int:
        """The most steps, from the first on, that give it no more than so many."""
        return ((tokens + 1) * PACE_STEPS - 1) // self.pace

    def _gains(self, first: int, count: int) -> list[int]:
        start, cycle = first % PACE_STEPS, _cycle_of_gains(self.pace)
        return (cycle * ((start + count) // PACE_STEPS + 1))[start : start + count]

    def next_growth(self) -> int:
        """The pages of the blocks that the next step needs."""
        return self.growth[0] if self.gain == 1 else sum(islice(self.growth, self.gain))

    def next_growing(self) -> list[Request]:
        return list(chain.from_iterable(islice(self.growing, self.gain)))

    @property
    def next_to_leave(self) -> Request:
        return self._exits[0].request

    def num_blocks(self, request: Request) -> int:
        """Of any running request. A member's include those that are only reserved."""
        member = self.members.get(request)
        if member is None or member.growing is None:
            return len(request.blocks)
        gained = self.position - member.joined * self.pace // PACE_STEPS
        return blocks_for(request.num_computed_tokens + gained + self.has_blocks * self.gain)

    def advance(self, steps: int, plan: Plan) -> None:
        """Schedule this many steps, whose blocks are reserved. `plan` has the last of them."""
        self.num_steps += steps
        tokens = steps
        if self.pace != PACE_STEPS:
            tokens = self.tokens_in(self.num_steps) - self.position
            self.gain = self.tokens_in(self.num_steps + 1) - self.position - tokens
        self.position += tokens
        self.num_computed_tokens += tokens * len(self.members)
        self.growing.rotate(-tokens)
        self.growth.rotate(-tokens)
        self.has_blocks, self.last_plan, plan.has_group = False, plan, True


@cache
def _cycle_of_gains(pace: int) -> list[int]:
    return [(step + 1) * pace // PACE_STEPS - step * pace // PACE_STEPS for step in range(PACE_STEPS)]
