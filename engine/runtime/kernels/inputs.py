"""A step's inputs at fixed addresses, so that a captured graph can be replayed on the next step's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from cbench.engine.core.shape import ModelShape
from cbench.engine.runtime.batch import ForwardBatch, Ints, ranges
from cbench.engine.runtime.state import DeviceState

MAX_SPLITS = 32
_MIN_SPLIT_TOKENS = 64
_PROGRAMS_PER_CORE = 4


class Tiles(NamedTuple):
    """Short tiles hold decodes and drafts and may be split over their context; long ones hold prompts."""

    rows: int
    firsts: Tensor
    query_lens: Tensor
    header: Tensor  # the number of tiles, then of splits


class StepInputs:
    def __init__(self, shape: ModelShape, state: DeviceState, capacity: int) -> None:
        self._state = state
        # Rows of a multiple of 16 bytes, since Triton compiles again for a pointer that is aligned otherwise.
        self._buffer = torch.zeros((11, -(-capacity // 4) * 4), dtype=torch.int32, device=state.device)
        self.tokens, self.positions, self.slots, self.logits_indices, self.output_slots = self._buffer[:5]
        self.group_pad: int = next_power_of_2(shape.group)
        self.short = Tiles(max(16, self.group_pad), *self._buffer[5:8])
        self.long = Tiles(max(64, self.group_pad), *self._buffer[8:])
        is_cuda = state.device.type == "cuda"
        cores = torch.cuda.get_device_properties(state.device).multi_processor_count if is_cuda else 4
        self.enough_work = max(_PROGRAMS_PER_CORE * cores // shape.kv_heads, 2)  # tiles × splits that fill the card

    @property
    def long_tokens(self) -> int:
        return self.long.rows // self.group_pad

    def load(self, batch: ForwardBatch, size: int) -> bool:
        """Upload the batch, padded to `size` tokens. Says whether it has long tiles."""
        host = np.zeros((len(self._buffer), max(size, 2)), np.int32)
        host[2] = host[4] = self._state.padding_slot
        is_long = batch.query_lens >= max(self.long_tokens, 2)
        short = _tiles(batch.query_starts[~is_long], batch.query_lens[~is_long], self.short.rows // self.group_pad)
        long = _tiles(batch.query_starts[is_long], batch.query_lens[is_long], self.long_tokens)
        splits = 1
        if tiles := len(short[0]):
            by_length = int(batch.positions[short[0]].max()) // _MIN_SPLIT_TOKENS
            splits = max(min(self.enough_work // tiles, by_length, MAX_SPLITS), 1)
        fields = [batch.tokens, batch.positions, batch.slots, batch.logits_indices, batch.output_slots]
        fields += [*short, np.array([tiles, splits]), *long, np.array([len(long[0]), 1])]
        for row, field in zip(host, fields, strict=True):
            row[: len(field)] = field
        self._buffer[:, : host.shape[1]].copy_(self._state.upload(host))
        return len(long[0]) > 0


def _tiles(query_starts: Ints, query_lens: Ints, most: int) -> tuple[Ints, Ints]:
    pieces = -(-query_lens // most)
    firsts = ranges(query_starts, pieces, most)
    return firsts, np.minimum((query_starts + query_lens).repeat(pieces) - firsts, most)
