"""What goes into the scheduler and what comes out. Times are seconds on the caller's clock."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

# After the first three, the engine turned the request away.
Reason = Literal["stop", "length", "cancelled", "too_long", "cache_too_small", "cache_full", "queue_full", "deadline"]


class Sampling(Struct, frozen=True, array_like=True):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0


class Submit(Struct, tag=True, array_like=True):
    id: int
    prompt: Sequence[int]
    max_tokens: int
    arrival: float = 0.0
    sampling: Sampling = Sampling()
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


class Tokens(Struct, tag=True, array_like=True, gc=False):
    id: int
    tokens: list[int]


class Finished(Struct, tag=True, array_like=True):
    """A request's last output. There is exactly one for each Submit."""

    id: int
    reason: Reason
    detail: str
    stats: RequestStats


Command = Submit | Cancel
Output = Tokens | Finished
