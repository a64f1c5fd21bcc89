"""Launches the kernels. Sizes reach them only through grids and device memory, so no step compiles anything."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.runtime.kernels import attention, pointwise, sampling
from cbench.engine.runtime.kernels.inputs import MAX_SPLITS, StepInputs, Tiles
from cbench.engine.runtime.model import Model
from cbench.engine.runtime.state import DeviceState


class KernelOps:
    def __init__(self, model: Model, state: DeviceState, inputs: StepInputs, *, has_long: bool) -> None:
        self._model, self._state, self._inputs, self._has_long = model, state, inputs, has_long
        shape, self._dim_pad = model.shape, max(next_power_of_2(model.shape.head_dim), 16)
        self._heads = {
            "KV_HEADS": shape.kv_heads,
            "GROUP": shape.group,
            "GROUP_PAD": inputs.group_pad,
            "DIM": shape.head_dim,
            "DIM_PAD": self._dim_pad,
        }
        self._paging = {
            "tables": state.block_tables,
            "slots": inputs.slots,
            "positions": inputs.positions,
            "TABLE_WIDTH": state.block_tables.stride(0),
            "BLOCK_STRIDE": state.kv_cache.stride(0),
            "BLOCK_TOKENS": BLOCK_SIZE,
        }
        rows = inputs.enough_work * shape.kv_heads * inputs.short.rows
        self._parts = torch.empty((rows, self._dim_pad), device=state.device), torch.empty(rows, device=state.device)

    def add_rms_norm(self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor) -> Tensor:
        output, width = torch.empty_like(residual), next_power_of_2(len(weight))
        pointwise.add_rms_norm[(len(residual),)](
            residual,
            hidden_states,
            weight,
            output,
            len(weight),
            width,
            self._model.shape.norm_eps,
            num_warps=_warps(width),
        )
        return output

    def rope_and_store(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        shape = self._model.shape
        queries = qkv.new_empty((len(qkv), shape.heads, shape.head_dim))
        norms = (None, None) if qk_norm is None else qk_norm
        pointwise.rope_and_store[len(qkv), shape.kv_heads](
            *(qkv, queries, *self._state.kv_cache[0, layer], *norms, self._model.cos_sin_cache),
            **self._paging,
            **self._heads,
            EPS=shape.norm_eps,
            num_warps=1,
        )
        return queries

    def attention(self, layer: int, queries: Tensor) -> Tensor:
        inputs, shape, output = self._inputs, self._model.shape, torch.empty_like(queries)
        if self._has_long:  # a prompt that has long tiles fills at least half of their tokens
            self._attend_tiles(layer, queries, output, inputs.long, 2 * cdiv(len(queries), inputs.long_tokens))
        self._attend_tiles(layer, queries, output, inputs.short, max(len(queries), inputs.enough_work))
        attention.merge_splits[min(len(queries), inputs.enough_work // 2), shape.kv_heads, shape.group](
            output, *self._parts, *inputs.short[1:], **self._heads, ROWS=inputs.short.rows, MAX_SPLITS=MAX_SPLITS
        )
        return output.flatten(1)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        width, columns = gate_up.shape[1] // 2, 1024
        output = gate_up.new_empty((len(gate_up), width))
        pointwise.silu_and_mul[len(gate_up), cdiv(width, columns)](gate_up, output, width, columns)
        return output

    def _attend_tiles(self, layer: int, queries: Tensor, output: Tensor, tiles: Tiles, programs: int) -> None:
        shape = self._model.shape
        vector_bytes = self._dim_pad * queries.element_size()
        attention.paged_attention[programs, shape.kv_heads](
            *(queries, *self._state.kv_cache[0, layer], output, *self._parts),
            tile_firsts=tiles.firsts,
            tile_counts=tiles.query_lens,
            tile_header=tiles.header,
            **self._paging,
            **self._heads,
            ROWS=tiles.rows,
            COLUMNS=min(max(16_384 // vector_bytes, 16), 64),  # keeps within the 99 KB of shared memory of any card
            SCALE=math.log2(math.e) / math.sqrt(shape.head_dim),
            num_stages=3 if vector_bytes <= 256 else 2,
        )


def sample(logits: Tensor, state: DeviceState, inputs: StepInputs, output: Tensor) -> None:
    vocab = logits.shape[1]
    columns = min(next_power_of_2(vocab), 8192)
    sampling.sample[(len(logits),)](
        *(logits, state.sampling_params, inputs.slots, inputs.positions, inputs.logits_indices, inputs.output_slots),
        *(state.last_tokens, output, vocab, columns),
        num_warps=_warps(columns),
    )


def _warps(columns: int) -> int:
    return min(max(columns // 512, 1), 16)
