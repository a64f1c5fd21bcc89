"""What the scheduler produces: a plan for the executor, outputs for clients, and a record of each step."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from cbench.engine.core.request import Reason, RequestStats, SamplingParams

# Why the head of the queue was not admitted: --max-seqs, --token-budget, the KV cache, or a baseline's running batch.
Blocker = Literal["", "slot", "budget", "kv", "group"]


class Step(Struct, array_like=True, gc=False):
    """One row of the step log: a forward pass."""

    start_s: float = 0.0
    duration_s: float = 0.0
    sequences: int = 0  # unfinished requests with work in this step
    prefill_tokens: int = 0
    decode_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0  # draft tokens that the model agreed with
    padding_tokens: int = 0
    samples: int = 0  # rows of logits
    context_tokens: int = 0  # KV read: the summed lengths of the step's sequences
    attention_pairs: int = 0  # query-key pairs of the sequences that have several tokens in this step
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


PADDING = -1  # the request id of work whose result is thrown away


class ScheduledRequest(Struct, gc=False):
    """Compute positions [start, start + count) of the sequence in `slot`."""

    request_id: int
    slot: int
    start: int
    count: int
    tokens: Sequence[int]  # empty when the input is the slot's last sample, which the host has not seen yet
    samples: int  # how many of the last positions to sample from


class BlockCopy(Struct):
    to_host: bool
    device_blocks: Sequence[int]
    host_blocks: Sequence[int]


class BlockTableWrite(Struct, gc=False):
    """Put `blocks` into the block table of `slot`, from `index` on."""

    slot: int
    index: int
    blocks: Sequence[int]


class Plan(Struct, gc=False):
    """One step. An executor applies the lists in the order of these fields, and each list in its own order."""

    copies: list[BlockCopy] = []
    new_requests: list[tuple[int, SamplingParams]] = []  # slots that have a newly admitted or resumed request
    table_writes: list[BlockTableWrite] = []
    scheduled: list[ScheduledRequest] = []
    # These are for the scheduler itself.
    first_scheduled: list[int] = []  # requests that have never run before
    has_group: bool = False  # the step also gives a token to each member of the DecodeGroup
    step: Step = field(default_factory=Step)


class TokenOutput(Struct, tag=True, array_like=True, gc=False):
    id: int
    tokens: list[int]


class Finished(Struct, tag=True, array_like=True, gc=False):
    """A request's last output. There is exactly one for each Submit."""

    id: int
    reason: Reason
    detail: str
    stats: RequestStats


Output = TokenOutput | Finished
