"""The step log: one record for each forward pass."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

# Why the first waiting request was left waiting.
Blocker = Literal["", "slot", "budget", "kv", "group"]


class Step(Struct, array_like=True, gc=False):
    start_s: float = 0.0
    duration_s: float = 0.0
    sequences: int = 0  # unfinished requests with work in this step
    prefill_tokens: int = 0
    decode_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0  # drafts that the model agreed with
    padding_tokens: int = 0
    samples: int = 0  # rows of logits
    context_tokens: int = 0  # KV read: the summed lengths of the step's sequences
    attention_pairs: int = 0  # query-key pairs of the entries that have several tokens
    running: int = 0
    waiting: int = 0
    swapped: int = 0
    oldest_wait_s: float = 0.0
    blocked_by: Blocker = ""
    kv_used_tokens: int = 0
    evictions: int = 0
    preemptions: int = 0
    forced_preemptions: int = 0  # past --max-preemptions, because nothing else could advance
    swaps: int = 0
    swapped_bytes: int = 0  # in both directions


def as_columns(steps: Sequence[Step]) -> dict[str, Sequence[Any]]:
    return dict(zip(Step.__struct_fields__, zip(*map(astuple, steps), strict=True), strict=False))
