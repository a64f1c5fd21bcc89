"""A request: the commands that submit and cancel it, and its state inside the scheduler.

Times are seconds on the caller's clock.
"""

import math
from array import array
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.limits import Limits
from cbench.engine.core.prefix_tree import Ids, Node

# All but the first three mean that the engine rejected the request.
Reason = Literal["stop", "length", "cancelled", "too_long", "cache_too_small", "cache_full", "queue_full", "deadline"]
NO_SLOT = -1
NEVER = 1 << 62  # a position that no sequence reaches


class SamplingParams(Struct, frozen=True, array_like=True):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0


class Submit(Struct, tag=True, array_like=True, gc=False):
    id: int
    prompt: Sequence[int]  # an array is not copied: the scheduler appends the output to it
    max_tokens: int
    arrival: float = 0.0
    sampling: SamplingParams = SamplingParams()
    stop_ids: frozenset[int] = frozenset()
    tenant: str = ""
    priority: int = 0  # lower goes first
    deadline: float | None = None  # when the last token is due
    # Two promises that a simulated client can make, to save the scheduler work.
    is_private: bool = False  # no other request begins as this one does
    unwatched_tokens: int = 0  # nobody reads or waits for so many of the first output tokens
    # And two things that only a simulated one says.
    session: int | None = None  # for a router that keeps a session on one replica
    is_preload: bool = False  # the prompt is to be in the prefix cache at once, as if it had been served earlier


class Cancel(Struct, tag=True, array_like=True):
    id: int
    time: float


Command = Submit | Cancel


class RequestStats(Struct, gc=False):
    queue_s: float | None = None  # None until its first step
    preemptions: int = 0
    preempted_s: float = 0.0
    longest_wait_s: float = 0.0  # the longest single period queued or preempted
    recomputed_tokens: int = 0
    cached_tokens: int = 0
    cancel_to_release_s: float | None = None
    # Seconds after arrival, one for each preemption. A request that never resumed has fewer resumes.
    preempted_at_s: tuple[float, ...] = ()
    resumed_at_s: tuple[float, ...] = ()
    offloaded_tokens: int = 0  # those of the cached tokens that came from host memory
    load_s: float = 0.0  # the part of its queue time that it waited for them


class Request:
    """Prefill, decode, recompute and speculation are all `num_computed_tokens` catching up with `tokens`."""

    def __init__(self, submit: Submit, rank: tuple[float, int]) -> None:
        self.id = submit.id
        self.sampling = submit.sampling
        self.stop_ids = submit.stop_ids
        self.tenant = submit.tenant
        self.deadline = math.inf if submit.deadline is None else submit.deadline
        self.rank = rank  # the policy's priority, then the order of arrival; lower goes first

        self.tokens = token_ids(submit.prompt)  # the prompt, then the output so far
        self.num_prompt_tokens = len(self.tokens)
        self.max_total_tokens = self.num_prompt_tokens + submit.max_tokens
        self.num_computed_tokens = 0  # includes the steps in flight
        self.num_written_tokens = 0  # positions in its blocks whose step has ended
        self.num_prefill_tokens = self.num_prompt_tokens  # after a preemption, the output so far is prefilled too
        self.num_allocated_tokens = 0  # positions that have a KV block and will be needed
        self.watched_from = self.num_prompt_tokens + submit.unwatched_tokens - 1  # it decodes alone from here on

        self.slot = NO_SLOT  # its row in the executor's block table, while it is running
        self.blocks = array("i")
        self.block_pages = 1  # what its next block will take of the KV cache
        self.regular_until = NEVER  # the position at which that may change, so that it must decode alone
        self.prefix: Node | None = None  # the last of the prefix tree's nodes that it holds
        self.is_private = submit.is_private

        self.arrival = submit.arrival
        self.has_started = False
        self.cancelled_at: float | None = None
        self._waiting_since: float | None = submit.arrival  # None while it makes progress
        self._max_computed_tokens = 0  # at any preemption; positions below it are recomputed
        self.stats = RequestStats()

    def append_blocks(self, blocks: Ids) -> None:
        self.blocks += blocks
        capacity, needed = len(self.blocks) * BLOCK_SIZE, self.max_total_tokens - 1
        self.num_allocated_tokens = capacity if capacity < needed else needed

    def record_prefill(self, start: int, end: int, now: float) -> None:
        stats = self.stats
        self.end_wait(now)
        if not self.has_started:
            self.has_started, stats.cached_tokens = True, start
        if stats.preemptions:
            stats.recomputed_tokens += max(min(end, self._max_computed_tokens) - start, 0)
            stats.resumed_at_s += (now - self.arrival,) * (stats.preemptions - len(stats.resumed_at_s))
        self.num_computed_tokens = end

    def record_preemption(self, now: float) -> None:
        self.stats.preemptions += 1
        self.stats.preempted_at_s += (now - self.arrival,)
        if self._waiting_since is None:
            self._waiting_since = now
            self._max_computed_tokens = max(self._max_computed_tokens, self.num_computed_tokens)

    def end_wait(self, now: float) -> None:
        if self._waiting_since is None:
            return
        waited_s, self._waiting_since = now - self._waiting_since, None
        if waited_s > self.stats.longest_wait_s:
            self.stats.longest_wait_s = waited_s
        if self.has_started and waited_s > 0:
            self.stats.preempted_s += waited_s


def token_ids(prompt: Sequence[int]) -> Ids:
    return prompt if isinstance(prompt, array) else array("i", prompt)


def rejection(request: Request, options: EngineOptions, limits: Limits) -> tuple[Reason, str] | None:
    """Why the request could never finish, even alone."""
    prompt, total = request.num_prompt_tokens, request.max_total_tokens
    if total > limits.max_context:
        whose = "--max-context" if options.max_context else "the model's context of"
        return "too_long", f"{_size(request)} exceed {whose} {limits.max_context}; shorten one of them"
    if total > limits.max_request_tokens:
        longest = limits.max_request_tokens
        return "cache_too_small", f"{_size(request)} exceed the KV cache of {longest}; raise --kv-tokens"
    if prompt > limits.token_budget and options.prefill == "whole":
        return "too_long", (
            f"a prompt of {prompt} tokens exceeds the token budget of {limits.token_budget}, "
            "and --prefill whole never splits one; raise --token-budget"
        )
    return None


def _size(request: Request) -> str:
    return f"{request.num_prompt_tokens} prompt + {request.max_total_tokens - request.num_prompt_tokens} output tokens"
