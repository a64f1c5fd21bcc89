"""A request: the commands that start and cancel it, and its state inside the scheduler."""

import math
from array import array
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from cbench.engine.core.config import EngineOptions, Limits

# After the first three, the engine turned the request away.
Reason = Literal["stop", "length", "cancelled", "too_long", "cache_too_small", "cache_full", "queue_full", "deadline"]


class SamplingParams(Struct, frozen=True, array_like=True):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0


class Submit(Struct, tag=True, array_like=True):
    id: int
    prompt: Sequence[int]
    max_tokens: int
    arrival: float = 0.0
    sampling: SamplingParams = SamplingParams()
    stop_ids: frozenset[int] = frozenset()
    tenant: str = ""
    priority: int = 0  # lower goes first
    deadline: float | None = None  # when the last token is due


class Cancel(Struct, tag=True, array_like=True):
    id: int
    time: float


class RequestStats(Struct, gc=False):
    queue_s: float | None = None  # None until its first step
    preemptions: int = 0
    preempted_s: float = 0.0
    longest_wait_s: float = 0.0  # the longest single spell queued or preempted
    recomputed_tokens: int = 0
    cached_tokens: int = 0
    cancel_to_release_s: float | None = None


Command = Submit | Cancel

NO_SLOT = -1


class Request:
    """All work is `planned` catching up with `tokens`: prefill, recompute, decode and drafts alike."""

    def __init__(self, submit: Submit, rank: tuple[float, int]) -> None:
        self.id = submit.id
        self.sampling = submit.sampling
        self.stop_ids = submit.stop_ids
        self.tenant = submit.tenant
        self.deadline = math.inf if submit.deadline is None else submit.deadline
        self.rank = rank  # the policy's urgency, then the order of arrival; lower goes first

        self.tokens = array("i", submit.prompt)  # every known token: the prompt, then the reply so far
        self.prompt_len = len(self.tokens)
        self.final_len = self.prompt_len + submit.max_tokens
        self.planned = 0  # positions that are computed or in flight
        self.prefill_end = self.prompt_len  # the tokens known at its latest admission
        self.writable = 0  # positions that have a block and will be needed

        self.slot = NO_SLOT
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.sealed = 0  # positions in blocks that have been offered to the prefix cache

        self.arrival = submit.arrival
        self.has_started = False
        self.cancelled_at: float | None = None
        self._waiting_since: float | None = submit.arrival  # None while it makes progress
        self._furthest = 0  # the most positions it had when preempted
        self.stats = RequestStats()

    @property
    def needs_block(self) -> bool:
        """The reply's last token is never fed back, so it needs no room."""
        return self.writable <= self.planned < self.final_len - 1

    def record_chunk(self, start: int, end: int, now: float) -> None:
        self.end_wait(now)
        if not self.has_started:
            self.has_started, self.stats.cached_tokens = True, start
        self.stats.recomputed_tokens += max(min(end, self._furthest) - start, 0)
        self.planned = end

    def record_preemption(self, now: float) -> None:
        self.stats.preemptions += 1
        if self._waiting_since is None:
            self._waiting_since, self._furthest = now, max(self._furthest, self.planned)

    def end_wait(self, now: float) -> None:
        if self._waiting_since is None:
            return
        waited_s, self._waiting_since = max(now - self._waiting_since, 0.0), None
        self.stats.longest_wait_s = max(self.stats.longest_wait_s, waited_s)
        if self.has_started:
            self.stats.preempted_s += waited_s


def refusal(request: Request, options: EngineOptions, limits: Limits) -> tuple[Reason, str] | None:
    size = f"{request.prompt_len} prompt + {request.final_len - request.prompt_len} output tokens"
    if request.final_len > limits.max_context:
        return "too_long", f"{size} exceed the model's context of {limits.max_context}; shorten one of them"
    if request.final_len > limits.kv_tokens:
        return "cache_too_small", f"{size} exceed the KV cache of {limits.kv_tokens}; raise --kv-tokens"
    if options.prefill == "whole" and request.prompt_len > limits.token_budget:
        return "too_long", (
            f"a prompt of {request.prompt_len} tokens exceeds the token budget of {limits.token_budget}, "
            "and --prefill whole never splits one; raise --token-budget"
        )
    return None
