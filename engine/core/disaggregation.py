"""The scheduler in disaggregated serving: one pool computes prompts, and the other loads their KV blocks."""

from collections.abc import Callable

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import Blocker, Finished, TokenOutput
from cbench.engine.core.policies import SchedulingPolicy
from cbench.engine.core.request import Cancel, Reason, Request
from cbench.engine.core.scheduler import Scheduler

# Starts to load a request's prompt, but for the tokens that the cache has already. Returns when it will have arrived.
Load = Callable[[Request, int, float], float]


class PrefillScheduler(Scheduler):
    """Its requests ask for one token. A finished one keeps its blocks until a Cancel says that they have been sent."""

    def __init__(self, options: EngineOptions, limits: Limits, policy: SchedulingPolicy | None = None) -> None:
        super().__init__(options, limits, policy)
        self.unsent: dict[int, Request] = {}

    def cancel(self, cancel: Cancel, now: float) -> None:
        if request := self.unsent.pop(cancel.id, None):
            self.cache.free(request, self.plan)
        else:
            super().cancel(cancel, now)

    def release(self, request: Request, now: float, reason: Reason, detail: str) -> None:
        if reason != "length":
            super().release(request, now, reason, detail)
            return
        self.unsent[request.id] = request
        self.free_slot(request)
        self.outputs.append(Finished(request.id, reason, detail, request.stats))


class DecodeScheduler(Scheduler):
    """It admits a request when it has a slot and blocks for it, and emits its first token once its prompt has loaded.

    A request that is preempted later is recomputed here, as in any engine.
    """

    def __init__(self, options: EngineOptions, limits: Limits, policy: SchedulingPolicy | None, load: Load) -> None:
        super().__init__(options, limits, policy)
        self._load = load
        self._blocker: Blocker = ""

    def allocate(self, now: float) -> None:
        super().allocate(now)
        self._blocker = self._admit_prefilled(now) if self.waiting.since and not self.preempted else ""
        self.start_loaded(now)

    def _admit_prefilled(self, now: float) -> Blocker:
        while (request := super().next_waiting(now)) and not request.has_started:
            hits = self.cache.get_computed_blocks(request)
            blocker = self.blocker(request, hits)
            if blocker == "kv" and self.options.on_full == "reject":
                self.finish(request, now, "cache_full", "the KV cache is full")
            elif blocker:
                return blocker
            else:
                self.admit(request, hits, self.tokens_to_reserve(request))
                request.end_wait(now)
                self.wait_for_load(request, self._load(request, request.num_computed_tokens, now))
        return ""

    def on_loaded(self, request: Request, now: float) -> None:
        request.has_started, request.stats.queue_s = True, now - request.arrival
        request.num_computed_tokens = request.num_written_tokens = request.num_prompt_tokens
        self.cache.cache_full_blocks(request, self.plan)
        request.tokens.append(0)
        self.outputs.append(TokenOutput(request.id, [0]))

    def tokens_to_reserve(self, request: Request) -> int:
        """A prefilled request comes with its first output token."""
        return max(super().tokens_to_reserve(request), len(request.tokens) + (not request.has_started))

    def next_waiting(self, now: float) -> Request | None:
        """Only a preempted request is computed here."""
        request = super().next_waiting(now)
        return request if request and request.has_started else None

    def schedule_waiting(self, budget: int, now: float) -> Blocker:
        return super().schedule_waiting(budget, now) or self._blocker
