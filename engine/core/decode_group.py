"""Running requests that only decode, and whose tokens nobody reads. They advance as one, at the cost of one.

A request's own counts stand still while it is a member, and are brought up to date when it leaves. Every token that
it gains is 0, and the executor is not told of it, so only a simulator's requests can join.
"""

import heapq
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Callable

from msgspec import Struct

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.kv_cache import BlockPool
from cbench.engine.core.outputs import Plan, ScheduledRequest
from cbench.engine.core.request import Request

_ZERO = array("i", [0])


class _Member(Struct, order=True, gc=False):
    exit_step: int  # it must leave before this one
    id: int
    joined: int  # the step
    request: Request
    growing: set[Request] | None  # those that need their blocks in the same steps; None if it has all of its own


class DecodeGroup:
    def __init__(self, pool: BlockPool) -> None:
        self.members: dict[Request, _Member] = {}
        self.num_steps = 0  # that have been scheduled
        self.end_times = array("d")  # of those that have ended
        self.next_exit = math.inf  # no member has to leave before this step
        self.num_computed_tokens = 0  # of all members
        self.tenants = defaultdict[str, int](int)  # each one's members
        # The members that need a new block at the next step, at the one after it, and so on around.
        self.growing = deque(set[Request]() for _ in range(BLOCK_SIZE))
        self.growth = deque([0] * BLOCK_SIZE)  # the pages that those blocks take
        self.has_blocks = False  # for the next step
        self.last_plan = Plan()
        # Given a request's id and the times of its tokens, when it leaves.
        self.on_tokens: Callable[[int, array[float]], None] = lambda *_: None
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
        exit_step = self.num_steps + min(request.watched_from, request.regular_until) - computed
        member = self.members[request] = _Member(exit_step, request.id, self.num_steps, request, growing)
        heapq.heappush(self._exits, member)
        self.next_exit = self._exits[0].exit_step
        self.num_computed_tokens += computed
        self.tenants[request.tenant] += 1

    def leave(self, request: Request) -> None:
        joined, growing = self.members[request].joined, self.members[request].growing
        if growing:
            growing.remove(request)
            phase = request.num_allocated_tokens - request.num_computed_tokens - (self.num_steps - joined)
            self.growth[phase % BLOCK_SIZE] -= request.block_pages
            request.append_blocks(self._pool.take(self.num_blocks(request) - len(request.blocks)))
        del self.members[request]
        times = self.end_times[joined:]
        written = request.num_computed_tokens + len(times)
        if times:
            request.tokens += _ZERO * len(times)
            request.num_written_tokens = written
        request.num_computed_tokens += self.num_steps - joined
        if written < request.num_computed_tokens:  # the step in flight brings it one more token
            self.last_plan.scheduled.append(ScheduledRequest(request.id, request.slot, written, 1, (), 1))
        self.num_computed_tokens -= request.num_computed_tokens
        self.tenants[request.tenant] -= 1
        if not self.tenants[request.tenant]:
            del self.tenants[request.tenant]
        exits = self._exits
        while exits and self.members.get(exits[0].request) is not exits[0]:
            heapq.heappop(exits)
        self.next_exit = exits[0].exit_step if exits else math.inf
        self.on_tokens(request.id, times)

    @property
    def next_to_leave(self) -> Request:
        return self._exits[0].request

    def num_blocks(self, request: Request) -> int:
        """Of any running request. A member's include those that are only reserved."""
        member = self.members.get(request)
        if member is None or member.growing is None:
            return len(request.blocks)
        return blocks_for(request.num_computed_tokens + self.num_steps - member.joined + self.has_blocks)

    def advance(self, steps: int, plan: Plan) -> None:
        """Schedule this many steps, whose blocks are reserved. `plan` has the last of them."""
        self.num_steps += steps
        self.num_computed_tokens += steps * len(self.members)
        self.growing.rotate(-steps)
        self.growth.rotate(-steps)
        self.has_blocks, self.last_plan, plan.has_group = False, plan, True
