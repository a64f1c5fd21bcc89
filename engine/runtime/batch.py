"""A plan's entries as flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cbench.engine.core.plan import Entry

Ints = NDArray[np.int64]
_LAST_SAMPLE = (-1,)


@dataclass(frozen=True)
class Batch:
    # For each token.
    tokens: Ints
    positions: Ints
    slots: Ints
    # For each entry.
    first_rows: Ints
    counts: Ints
    # For each sample.
    sample_rows: Ints
    keep_slots: Ints  # the slot whose next input it is; the spare slot unless it is its entry's last


def flatten(entries: list[Entry], spare_slot: int) -> Batch:
    slots, starts, counts, samples = np.array([(e.slot, e.start, e.count, e.samples) for e in entries], np.int64).T
    tokens: list[int] = []
    for entry in entries:
        tokens += entry.tokens or _LAST_SAMPLE
    ends = counts.cumsum()
    sample_rows = ranges(ends - samples, samples)
    return Batch(
        tokens=np.array(tokens, np.int64),
        positions=ranges(starts, counts),
        slots=slots.repeat(counts),
        first_rows=ends - counts,
        counts=counts,
        sample_rows=sample_rows,
        keep_slots=np.where(sample_rows + 1 == ends.repeat(samples), slots.repeat(samples), spare_slot),
    )


def ranges(starts: Ints, counts: Ints, stride: int = 1) -> Ints:
    """For each start and count, that many numbers from the start on, all in one array."""
    before = counts.cumsum() - counts
    return np.arange(counts.sum()) * stride + (starts - before * stride).repeat(counts)
