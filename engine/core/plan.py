"""The boundary between scheduler and executor: a plan goes out, sampled tokens come back."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from msgspec import Struct, field

from cbench.engine.core.messages import Sampling
from cbench.engine.core.options import Limits
from cbench.engine.core.steps import Step

PADDING = -1  # the request id of work whose result is thrown away


class Entry(Struct, gc=False):
    """Compute positions [start, start + count) of the sequence in `slot`."""

    request_id: int
    slot: int
    start: int
    count: int
    tokens: Sequence[int]  # empty when the input is the slot's last sample, which the host has not seen yet
    samples: int  # how many of the last positions to sample from


class Copy(Struct):
    to_host: bool
    device_blocks: list[int]
    host_blocks: list[int]


class TableWrite(Struct):
    """Put `blocks` into the block table of `slot`, from `index` on."""

    slot: int
    index: int
    blocks: list[int]


class Plan(Struct):
    """One step. An executor applies the lists in the order of these fields, and each list in its own order."""

    copies: list[Copy] = []
    joins: list[tuple[int, Sampling]] = []  # slots that have a new request
    table_writes: list[TableWrite] = []
    entries: list[Entry] = []
    # The scheduler's notes to itself, for the commit.
    first_steps: list[int] = []
    step: Step = field(default_factory=Step)


Handle = TypeVar("Handle")


class Executor(Protocol[Handle]):
    """Runs plans strictly in the order of their launch, which lets a freed block be reused at once."""

    limits: Limits

    def launch(self, plan: Plan) -> Handle: ...

    def collect(self, handle: Handle) -> list[int]:
        """Wait for the step. Gives one token for each sampled position, in the order of the entries."""
