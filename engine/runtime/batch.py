"""A step's scheduled requests as flat arrays, with the tokens of all sequences on one axis."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cbench.engine.core.outputs import ScheduledRequest

Ints = NDArray[np.int64]
_LAST_SAMPLE = (-1,)  # stands for the token that the sequence sampled last, which is still on the device


@dataclass(frozen=True)
class ForwardBatch:
    # For each token.
    tokens: Ints
    positions: Ints
    slots: Ints  # its sequence's row in the block tables and the sampling parameters
    # For each sequence.
    query_starts: Ints
    query_lens: Ints
    # For each sample.
    logits_indices: Ints
    output_slots: Ints  # where it is kept as the next input: the padding slot unless it is its sequence's last


def build_batch(scheduled: list[ScheduledRequest], padding_slot: int) -> ForwardBatch:
    # NumPy converts flat lists several times faster than a list of tuples.
    slots = np.array([request.slot for request in scheduled], np.int64)
    starts = np.array([request.start for request in scheduled], np.int64)
    query_lens = np.array([request.count for request in scheduled], np.int64)
    num_samples = np.array([request.samples for request in scheduled], np.int64)
    tokens: list[int] = []
    for request in scheduled:
        tokens += request.tokens or _LAST_SAMPLE
    query_ends = query_lens.cumsum()
    logits_indices = concat_ranges(query_ends - num_samples, num_samples)
    is_last = logits_indices + 1 == query_ends.repeat(num_samples)
    return ForwardBatch(
        tokens=np.array(tokens, np.int64),
        positions=concat_ranges(starts, query_lens),
        slots=slots.repeat(query_lens),
        query_starts=query_ends - query_lens,
        query_lens=query_lens,
        logits_indices=logits_indices,
        output_slots=np.where(is_last, slots.repeat(num_samples), padding_slot),
    )


def concat_ranges(starts: Ints, lengths: Ints, step: int = 1) -> Ints:
    """The ranges that begin at `starts` and have `lengths` values, one after another."""
    offsets = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) * step + (starts - offsets * step).repeat(lengths)
