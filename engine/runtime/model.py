"""The Llama-family forward pass, over one flat axis that holds the tokens of every sequence in the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from cbench.engine.core.shape import ModelShape

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    input_layernorm: Tensor
    qkv_proj: Linear
    qk_norm: Tensor | None  # [2, head_dim]: for queries, then keys
    o_proj: Linear
    post_attention_layernorm: Tensor
    gate_up_proj: Linear
    down_proj: Linear


class Ops(Protocol):
    """The operations between the linear layers, bound to one batch. Implemented in torch and in Triton."""

    def add_rms_norm(self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor) -> Tensor:
        """Add `hidden_states` to `residual` in place, and return the sum's RMS norm."""

    def rope_and_store(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        """Write the rotated keys and the values to the cache. Returns rotated queries, [tokens, heads, head_dim]."""

    def attention(self, layer: int, queries: Tensor) -> Tensor:
        """Causal attention over each token's sequence in the cache: [tokens, heads * head_dim]."""

    def silu_and_mul(self, gate_up: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Model:
    shape: ModelShape
    embed_tokens: Tensor
    layers: list[Layer]
    norm: Tensor
    lm_head: Linear
    cos_sin_cache: Tensor  # [position, 2, head_dim / 2]: cosines, then sines

    def forward(self, tokens: Tensor, ops: Ops) -> Tensor:
        """Hidden states. The caller applies `lm_head` to the few rows that it samples from."""
        residual, hidden_states = self.embed_tokens.index_select(0, tokens), None
        for index, layer in enumerate(self.layers):
            x = ops.add_rms_norm(residual, hidden_states, layer.input_layernorm)
            queries = ops.rope_and_store(index, layer.qkv_proj(x), layer.qk_norm)
            hidden_states = layer.o_proj(ops.attention(index, queries))
            x = ops.add_rms_norm(residual, hidden_states, layer.post_attention_layernorm)
            hidden_states = layer.down_proj(ops.silu_and_mul(layer.gate_up_proj(x)))
        return ops.add_rms_norm(residual, hidden_states, self.norm)


def build_cos_sin_cache(shape: ModelShape) -> Tensor:
    frequency = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2).float() / shape.head_dim)
    if scaling := shape.rope_scaling:
        # Llama 3 scaling: high frequencies stay, low ones are divided by the factor, and those between are blended.
        cycles = scaling.original_context * frequency / (2 * math.pi)
        smooth = ((cycles - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequency = smooth * frequency + (1 - smooth) * frequency / scaling.factor
    angles = torch.outer(torch.arange(shape.max_context).float(), frequency)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
