"""A step's inputs at fixed addresses, so that a captured CUDA graph can be replayed on the next step's."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from cbench.engine.core.errors import EngineError
from cbench.engine.core.shape import ModelShape
from cbench.engine.runtime.batch import ForwardBatch
from cbench.engine.runtime.kernels.work_list import ITEM_FIELDS, MERGE_FIELDS, AttentionConfig, WorkList, plan_attention
from cbench.engine.runtime.state import DeviceState

_INTERPRETER_SMS = 6  # few enough to be quick on the CPU, and enough to split tiles


def padded_head_dim(shape: ModelShape) -> int:
    return max(next_power_of_2(shape.head_dim), 16)


def attention_configs(
    shape: ModelShape, dtype: torch.dtype, device: torch.device
) -> tuple[AttentionConfig, AttentionConfig]:
    """For decode and for prefill. Both fit the 99 KB of shared memory of the smallest supported GPUs."""
    num_sms = _INTERPRETER_SMS
    if device.type != "cpu":
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:  # Triton uses no tensor cores there, and the kernels spill registers
            raise EngineError(f"the kernels need compute capability 8.0 or above, and this is {gpu.major}.{gpu.minor}")
        num_sms = gpu.multi_processor_count

    def config(block_m: int, block_n: int, programs_per_sm: int, num_warps: int) -> AttentionConfig:
        block_m = max(block_m, next_power_of_2(shape.group))
        num_workers = max(programs_per_sm * num_sms // shape.kv_heads, 1)
        # Triton divides the stages between the block table's load and the loads that depend on it. With 3 stages K
        # and V get one buffer, and with 5 they get two.
        return AttentionConfig(block_m, block_n, block_m // shape.group, num_workers, num_warps, num_stages=5)

    if dtype == torch.float32:  # no tensor cores, so large tiles would spill registers
        return config(16, 16, 2, 8), config(32, 16, 2, 8)
    if padded_head_dim(shape) > 128:
        return config(16, 32, 2, 4), config(64, 16, 1, 4)
    return config(16, 64, 2, 4), config(128, 64, 1, 8)


class CpuGpuBuffer(NamedTuple):
    """A part of the step's one buffer, as the host fills it and as the kernels read it."""

    cpu: NDArray[np.int32]
    gpu: Tensor


class AttentionInputs(NamedTuple):
    config: AttentionConfig
    indptr: CpuGpuBuffer
    merges: CpuGpuBuffer


class StepInputs:
    """The host updates one array in place, and one copy takes it to the device."""

    def __init__(self, shape: ModelShape, state: DeviceState, max_tokens: int) -> None:
        self._state = state
        decode, prefill = attention_configs(shape, state.kv_cache.dtype, state.device)
        sizes = [max_tokens] * 5
        for config in (decode, prefill):
            sizes += [config.num_workers + 1, config.num_workers * MERGE_FIELDS]
        # A tile has a token, and each worker adds at most one item. Items come last, so that unused ones are not sent.
        sizes.append((max_tokens + decode.num_workers + prefill.num_workers) * ITEM_FIELDS)
        # Each array starts at a multiple of 16 bytes, since Triton compiles again for a pointer that does not.
        offsets = np.cumsum([0, *(-(-size // 4) * 4 for size in sizes)]).tolist()
        self._host = np.zeros(offsets[-1], np.int32)
        self._device = torch.zeros(offsets[-1], dtype=torch.int32, device=state.device)
        self._items_offset = offsets[-2]
        arrays = [
            CpuGpuBuffer(self._host[offset : offset + size], self._device[offset : offset + size])
            for offset, size in zip(offsets, sizes, strict=False)
        ]
        self.tokens, self.positions, self.slots, self.logits_indices, self.output_slots = arrays[:5]
        self.decode, self.prefill = AttentionInputs(decode, *arrays[5:7]), AttentionInputs(prefill, *arrays[7:9])
        self.work_items = arrays[9]

    def load(self, batch: ForwardBatch) -> bool:
        """Upload the batch, with padding after it. Returns whether any sequence needs the prefill kernel."""
        padding_slot = self._state.padding_slot
        for array, values, padding in (
            (self.tokens, batch.tokens, 0),
            (self.positions, batch.positions, 0),
            (self.slots, batch.slots, padding_slot),
            (self.logits_indices, batch.logits_indices, 0),
            (self.output_slots, batch.output_slots, padding_slot),
        ):
            array.cpu[: len(values)] = values
            array.cpu[len(values) :] = padding

        is_prefill = batch.query_lens > self.decode.config.tile_tokens
        num_items = 0
        for phase, selected in ((self.decode, ~is_prefill), (self.prefill, is_prefill)):
            work = plan_attention(batch, batch.query_starts[selected], batch.query_lens[selected], phase.config)
            self._write_work_list(phase, work, num_items)
            num_items += len(work.items)
        self._upload(self._items_offset + num_items * ITEM_FIELDS)
        return bool(is_prefill.any())

    def _write_work_list(self, phase: AttentionInputs, work: WorkList, first_item: int) -> None:
        phase.indptr.cpu[:] = first_item + work.indptr
        self.work_items.cpu.reshape(-1, ITEM_FIELDS)[first_item : first_item + len(work.items)] = work.items
        merges = phase.merges.cpu.reshape(-1, MERGE_FIELDS)
        merges[: len(work.merges)] = work.merges
        merges[len(work.merges) :] = 0  # a tile with no tokens

    def _upload(self, size: int) -> None:
        source = torch.from_numpy(self._host[:size])
        if self._device.is_cuda:
            # A pinned copy, which torch reuses only once the transfer has ended. So the next step can be written now.
            source = source.pin_memory()
        self._device[:size].copy_(source, non_blocking=True)
