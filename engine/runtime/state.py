"""What stays on the device between steps: the KV cache, and a row for each slot. A step uploads only changes."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import BlockCopy, BlockTableWrite, Plan
from cbench.engine.core.shape import ModelShape

SWAP_PIECE_BYTES = 1 << 27


class SwapSpace:
    """KV blocks in host memory: those of swapped requests, and then those of offloaded prefixes.

    torch rounds each pinned allocation up to a power of two, which could double one large tensor. So the blocks are
    allocated in pieces that each just fill one.
    """

    def __init__(self, num_blocks: int, block: tuple[int, ...], dtype: torch.dtype, *, pin_memory: bool) -> None:
        self._piece_blocks = max(SWAP_PIECE_BYTES // (math.prod(block) * dtype.itemsize), 1)
        self.pieces = [
            torch.empty((min(self._piece_blocks, num_blocks - first), *block), dtype=dtype, pin_memory=pin_memory)
            for first in range(0, num_blocks, self._piece_blocks)
        ]

    def __getitem__(self, block: int) -> Tensor:
        piece, index = divmod(block, self._piece_blocks)
        return self.pieces[piece][index]


class DeviceState:
    """A slot is a running sequence's row in the tables. One extra slot and block take the padding's writes."""

    def __init__(self, shape: ModelShape, limits: Limits, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.padding_slot, self.padding_block = limits.max_seqs, limits.kv_blocks
        slots = limits.max_seqs + 1
        block = (shape.layers, 2, BLOCK_SIZE, shape.kv_heads, shape.head_dim)  # all layers: a swap is one copy
        self.kv_cache = _zeros((limits.kv_blocks + 1, *block), device, dtype)
        self.swap_space = SwapSpace(limits.host_blocks, block, dtype, pin_memory=device.type == "cuda")

        self.host_block_tables = np.zeros((slots, blocks_for(limits.max_context)), np.int32)
        self.host_block_tables[self.padding_slot] = self.padding_block
        self.block_tables = torch.tensor(self.host_block_tables, device=device)
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        # Columns as in SamplingParams. Doubles hold a 32-bit seed exactly.
        self.host_sampling_params = np.zeros((slots, 4), np.float64)
        self.sampling_params = torch.tensor(self.host_sampling_params, device=device)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Does not wait. torch reuses the pinned buffer only once its copy has ended."""
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def apply(self, plan: Plan) -> None:
        """Apply the plan's swaps, sampling parameters and block table writes."""
        for copy in plan.copies:
            self.copy_blocks(copy)
        if plan.new_requests:
            for slot, params in plan.new_requests:
                self.host_sampling_params[slot] = params.temperature, params.top_k, params.top_p, params.seed % 2**32
            self.sampling_params.copy_(self.upload(self.host_sampling_params))
        if plan.table_writes:
            self._write_tables(plan.table_writes)

    def copy_blocks(self, copy: BlockCopy) -> None:
        for device_block, host_block in zip(copy.device_blocks, copy.host_blocks, strict=True):
            pair = self.kv_cache[device_block], self.swap_space[host_block]
            source, target = pair if copy.to_host else pair[::-1]
            target.copy_(source, non_blocking=True)

    def input_tokens(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """A negative token stands for its slot's last sample."""
        return torch.where(tokens < 0, self.last_tokens.index_select(0, slots), tokens)

    def _write_tables(self, writes: list[BlockTableWrite]) -> None:
        # Through the host's copy, since one plan can write an entry twice and a scatter has no order.
        flat, indices = self.host_block_tables.reshape(-1), list[int]()
        for write in writes:
            first = write.slot * self.host_block_tables.shape[1] + write.index
            flat[first : first + len(write.blocks)] = write.blocks
            indices += range(first, first + len(write.blocks))
        where, blocks = self.upload(np.array([indices, flat[indices]], np.int64))
        self.block_tables.view(-1).index_copy_(0, where, blocks.int())


def _zeros(size: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(size, device=device, dtype=dtype)
    # NumPy's zeros take memory only as they are written.
    return torch.from_numpy(np.zeros(size, f"i{dtype.itemsize}")).view(dtype)
