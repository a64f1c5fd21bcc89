"""Launches the kernels. A step's sizes reach them only through grids and device memory, so no step compiles."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.runtime.kernels import attention, pointwise, sampler
from cbench.engine.runtime.kernels.inputs import AttentionInputs, StepInputs, padded_head_dim
from cbench.engine.runtime.kernels.work_list import ITEM_FIELDS, MERGE_FIELDS
from cbench.engine.runtime.model import Model
from cbench.engine.runtime.state import DeviceState

_OPTIONS = {"enable_fp_fusion": True}  # newer versions of Triton turn fused multiply-add off by default
_MERGE_VALUES = 8192  # partial outputs that a program of the merge holds in registers at a time


class KernelOps:
    """The model's `Ops` in Triton. Without `has_prefill`, the prefill kernel is not launched."""

    def __init__(self, model: Model, state: DeviceState, inputs: StepInputs, *, has_prefill: bool) -> None:
        self._model, self._state, self._inputs = model, state, inputs
        self._phases = (inputs.prefill, inputs.decode) if has_prefill else (inputs.decode,)
        shape = model.shape
        self._dim_pad = padded_head_dim(shape)
        self._heads = {
            "KV_HEADS": shape.kv_heads,
            "GROUP": shape.group,
            "DIM": shape.head_dim,
            "DIM_PAD": self._dim_pad,
        }
        self._paging = {
            "TABLE_STRIDE": state.block_tables.stride(0),
            "BLOCK_STRIDE": state.kv_cache.stride(0),
            "BLOCK_SIZE": BLOCK_SIZE,
        }

    def add_rms_norm(self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor) -> Tensor:
        output, width_pad = torch.empty_like(residual), next_power_of_2(len(weight))
        pointwise.add_rms_norm[(len(residual),)](
            residual,
            hidden_states,
            weight,
            output,
            WIDTH=len(weight),
            WIDTH_PAD=width_pad,
            EPS=self._model.shape.norm_eps,
            num_warps=_num_warps(width_pad),
            **_OPTIONS,
        )
        return output

    def rope_and_store(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        shape = self._model.shape
        queries = qkv.new_empty((len(qkv), shape.heads, shape.head_dim))
        key_cache, value_cache = self._state.kv_cache[0, layer]
        q_norm, k_norm = (None, None) if qk_norm is None else qk_norm
        pointwise.rope_and_store[len(qkv), shape.kv_heads](
            qkv,
            queries,
            key_cache,
            value_cache,
            q_norm,
            k_norm,
            self._model.cos_sin_cache,
            self._state.block_tables,
            self._inputs.slots.gpu,
            self._inputs.positions.gpu,
            **self._paging,
            **self._heads,
            GROUP_PAD=next_power_of_2(shape.group),
            EPS=shape.norm_eps,
            num_warps=1,
            **_OPTIONS,
        )
        return queries

    def attention(self, layer: int, queries: Tensor) -> Tensor:
        """Padding rows are in no tile, so their output is not written. No other row depends on them."""
        output = torch.empty_like(queries)
        for phase in self._phases:
            self._launch_attention(layer, queries, output, phase)
        return output.flatten(1)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        width, block = gate_up.shape[1] // 2, 1024
        output = gate_up.new_empty((len(gate_up), width))
        pointwise.silu_and_mul[len(gate_up), cdiv(width, block)](gate_up, output, WIDTH=width, BLOCK=block, **_OPTIONS)
        return output

    def _launch_attention(self, layer: int, queries: Tensor, output: Tensor, phase: AttentionInputs) -> None:
        shape, config = self._model.shape, phase.config
        key_cache, value_cache = self._state.kv_cache[0, layer]
        partial_rows = config.max_partials * shape.kv_heads * config.block_m
        partial_output = queries.new_empty((partial_rows, self._dim_pad), dtype=torch.float32)
        partial_lse = queries.new_empty(partial_rows, dtype=torch.float32)
        attention.paged_attention[shape.kv_heads, config.num_workers](
            queries,
            key_cache,
            value_cache,
            output,
            partial_output,
            partial_lse,
            self._state.block_tables,
            phase.indptr.gpu,
            self._inputs.work_items.gpu,
            ITEM_FIELDS=ITEM_FIELDS,
            **self._paging,
            **self._heads,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            SCALE=math.log2(math.e) / math.sqrt(shape.head_dim),
            # Decode waits for memory, so the mask is free there, and a second loop would refill the pipeline.
            MASK_DIAGONAL_ONLY=phase is self._inputs.prefill,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **_OPTIONS,
        )
        # Decode tiles have few rows and many splits, and prefill tiles the reverse.
        rows = config.block_m // 4
        attention.merge_partials[shape.kv_heads, min(config.num_workers, len(queries))](
            output,
            partial_output,
            partial_lse,
            phase.merges.gpu,
            MERGE_FIELDS=MERGE_FIELDS,
            **self._heads,
            BLOCK_M=config.block_m,
            ROWS=rows,
            SPLITS=min(max(_MERGE_VALUES // (rows * self._dim_pad), 1), 16),
            num_warps=8,
            **_OPTIONS,
        )


def sample(logits: Tensor, state: DeviceState, inputs: StepInputs, output: Tensor) -> None:
    vocab = logits.shape[1]
    block = min(next_power_of_2(vocab), 8192)
    sampler.sample[(len(logits),)](
        logits,
        state.sampling_params,
        inputs.slots.gpu,
        inputs.positions.gpu,
        inputs.logits_indices.gpu,
        inputs.output_slots.gpu,
        state.last_tokens,
        output,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=_num_warps(block),
        **_OPTIONS,
    )


def _num_warps(block: int) -> int:
    return min(max(block // 512, 1), 16)
