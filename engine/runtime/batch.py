"""A plan's entries as flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cbench.engine.core.outputs import ScheduledRequest

Ints = NDArray[np.int64]
_LAST_SAMPLE = (-1,)


@dataclass(frozen=True)
class ForwardBatch:
    # For each token.
    tokens: Ints
    positions: Ints
    slots: Ints
    # For each entry.
    query_starts: Ints
    query_lens: Ints
    # For each sample.
    logits_indices: Ints
    output_slots: Ints  # the slot whose next input it is; the spare slot unless it is its entry's last


def build_batch(entries: list[ScheduledRequest], padding_slot: int) -> ForwardBatch:
    slots, starts, query_lens, samples = np.array([(e.slot, e.start, e.count, e.samples) for e in entries], np.int64).T
    tokens: list[int] = []
    for entry in entries:
        tokens += entry.tokens or _LAST_SAMPLE
    ends = query_lens.cumsum()
    logits_indices = ranges(ends - samples, samples)
    return ForwardBatch(
        tokens=np.array(tokens, np.int64),
        positions=ranges(starts, query_lens),
        slots=slots.repeat(query_lens),
        query_starts=ends - query_lens,
        query_lens=query_lens,
        logits_indices=logits_indices,
        output_slots=np.where(logits_indices + 1 == ends.repeat(samples), slots.repeat(samples), padding_slot),
    )


def ranges(starts: Ints, query_lens: Ints, stride: int = 1) -> Ints:
    """For each start and count, that many numbers from the start on, all in one array."""
    before = query_lens.cumsum() - query_lens
    return np.arange(query_lens.sum()) * stride + (starts - before * stride).repeat(query_lens)
