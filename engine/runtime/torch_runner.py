"""The eager path: a step in torch alone. It is the reference for the Triton kernels and the compiled CPU step."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.runtime.attention import BatchedAttention
from cbench.engine.runtime.batch import ForwardBatch
from cbench.engine.runtime.model import Model
from cbench.engine.runtime.sampler import sample
from cbench.engine.runtime.state import DeviceState


class TorchOps:
    def __init__(self, model: Model, state: DeviceState, batch: ForwardBatch, *, in_place: bool = False) -> None:
        self._shape = shape = model.shape
        self._attention = BatchedAttention(shape, state, batch, in_place=in_place)
        cos, sin = (
            model.cos_sin_cache.index_select(0, state.upload(batch.positions)).to(state.kv_cache.dtype).chunk(2, dim=1)
        )
        self._cos, self._sin = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        self._cache_rows = state.kv_cache.view(-1, shape.kv_heads, shape.head_dim)
        blocks = state.host_block_tables[batch.slots, batch.positions // BLOCK_SIZE].astype(np.int64)
        self._slot_mapping = state.upload(blocks * 2 * shape.layers * BLOCK_SIZE + batch.positions % BLOCK_SIZE)

    def add_rms_norm(self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states
        return self._norm(residual, weight)

    def rope_and_store(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        heads, kv_heads, head_dim = self._shape.heads, self._shape.kv_heads, self._shape.head_dim
        qk, values = qkv.view(len(qkv), -1, head_dim).split([heads + kv_heads, kv_heads], dim=1)
        if qk_norm is not None:
            qk = torch.cat([self._norm(qk[:, :heads], qk_norm[0]), self._norm(qk[:, heads:], qk_norm[1])], dim=1)
        qk = qk.roll(head_dim // 2, dims=2).mul_(self._sin).addcmul_(qk, self._cos)
        self._cache_rows[2 * layer * BLOCK_SIZE :].index_copy_(0, self._slot_mapping, qk[:, heads:])
        self._cache_rows[(2 * layer + 1) * BLOCK_SIZE :].index_copy_(0, self._slot_mapping, values)
        return qk[:, :heads]

    def attention(self, layer: int, queries: Tensor) -> Tensor:
        return self._attention(layer, queries)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate).mul_(up)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self._shape.norm_eps)


class TorchRunner:
    def __init__(self, model: Model, state: DeviceState, *, in_place: bool = False) -> None:
        self._model, self._state, self._in_place = model, state, in_place

    def forward(self, batch: ForwardBatch) -> Tensor:
        state = self._state
        tokens = state.input_tokens(state.upload(batch.tokens), state.upload(batch.slots))
        return self._model.forward(tokens, TorchOps(self._model, state, batch, in_place=self._in_place))

    def sample(self, batch: ForwardBatch, hidden_states: Tensor) -> Tensor:
        state, rows = self._state, batch.logits_indices
        logits = self._model.lm_head(hidden_states.index_select(0, state.upload(rows)))
        params = state.host_sampling_params[batch.slots[rows]]
        temperature, top_k, top_p, _ = params.T
        if temperature.any():
            truncate = bool(top_k.any() or (top_p < 1).any())
            tokens = sample(logits, state.upload(params), state.upload(batch.positions[rows]), truncate=truncate)
        else:
            tokens = logits.argmax(1)
        state.last_tokens[state.upload(batch.output_slots)] = tokens.int()
        return tokens
