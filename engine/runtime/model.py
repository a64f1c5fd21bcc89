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
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [2, head_dim]: for queries, then keys
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Ops(Protocol):
    """Everything between the matrix products, bound to one step. There is one in torch and one in Triton."""

    def add_norm(self, stream: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `stream` in place, and give the sum's RMS norm."""

    def rope_and_store(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        """Write the rotated keys and the values to the cache. Gives rotated queries, [tokens, heads, head_dim]."""

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """Causal attention over each token's own sequence in the cache: [tokens, heads * head_dim]."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Model:
    shape: ModelShape
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear
    rope: Tensor  # [position, 2, head_dim / 2]: cosines, then sines

    def forward(self, tokens: Tensor, ops: Ops) -> Tensor:
        """Hidden states. The caller applies `head` to the few rows that it samples from."""
        stream, update = self.embedding.index_select(0, tokens), None
        for index, layer in enumerate(self.layers):
            x = ops.add_norm(stream, update, layer.attention_norm)
            queries = ops.rope_and_store(index, layer.qkv(x), layer.qk_norm)
            update = layer.out(ops.attend(index, queries))
            x = ops.add_norm(stream, update, layer.mlp_norm)
            update = layer.down(ops.silu_mul(layer.gate_up(x)))
        return ops.add_norm(stream, update, self.norm)


def rope_table(shape: ModelShape) -> Tensor:
    frequency = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2).float() / shape.head_dim)
    if scaling := shape.rope_scaling:
        # Llama 3 keeps fast waves, slows the ones that outlast the original context, and blends those between.
        turns = scaling.original_context * frequency / (2 * math.pi)
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / scaling.factor
    angles = torch.outer(torch.arange(shape.max_context).float(), frequency)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
