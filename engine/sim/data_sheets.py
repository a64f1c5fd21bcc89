"""Uncalibrated profiles, from a card's data sheet and a model's shape."""

from typing import NamedTuple

from cbench.engine.core.errors import OptionError
from cbench.engine.core.shape import ModelShape
from cbench.engine.sim.profile import Curve, Profile, Source


class Card(NamedTuple):
    name: str
    memory_gb: int
    memory_gb_per_s: int
    dense_16_bit_tflops: int
    host_link_gb_per_s: int


CARDS = {
    "t4": Card("NVIDIA T4", 16, 320, 65, 16),
    "l4": Card("NVIDIA L4", 24, 300, 121, 32),
    "a10": Card("NVIDIA A10", 24, 600, 125, 32),
    "l40s": Card("NVIDIA L40S", 48, 864, 362, 32),
    "rtx4090": Card("NVIDIA RTX 4090", 24, 1008, 165, 32),
    "a100-40gb": Card("NVIDIA A100 40GB", 40, 1555, 312, 32),
    "a100": Card("NVIDIA A100 SXM 80GB", 80, 2039, 312, 32),
    "h100": Card("NVIDIA H100 SXM", 80, 3350, 989, 64),
    "h200": Card("NVIDIA H200 SXM", 141, 4800, 989, 64),
    "b200": Card("NVIDIA B200", 180, 8000, 2250, 64),
}

# Assumptions, not measurements: the shares of the data sheet that a good engine reaches, and its fixed costs.
_BANDWIDTH_SHARE, _MATRIX_SHARE, _ATTENTION_SHARE, _LINK_SHARE, _MEMORY_SHARE = 0.8, 0.6, 0.4, 0.7, 0.9
_LAYER_MS, _HOST_MS, _HOST_SEQUENCE_MS, _REQUEST_MS = 0.02, 0.3, 0.003, 1.0
_VALUE_BYTES = 2


def estimate_profile(card: Card, model: str, shape: ModelShape) -> Profile:
    byte_ms = 1e-6 / (card.memory_gb_per_s * _BANDWIDTH_SHARE)
    flop_ms = 1e-9 / card.dense_16_bit_tflops

    def roofline(parameters: int) -> Curve:
        """Reading the weights sets the time, until there are so many rows that multiplying does."""
        read_ms, row_ms = parameters * _VALUE_BYTES * byte_ms, 2 * parameters * flop_ms / _MATRIX_SHARE
        knee = round(read_ms / row_ms)
        return [(1, read_ms), (knee, read_ms), (2 * knee, 2 * read_ms)]

    weight_bytes, token_bytes = shape.parameters * _VALUE_BYTES, shape.kv_values_per_token * _VALUE_BYTES
    kv_tokens = int(card.memory_gb * 2**30 * _MEMORY_SHARE - weight_bytes) // token_bytes
    if kv_tokens < 1024:
        raise OptionError(
            f"--model {model} has {weight_bytes / 2**30:.0f} GiB of weights, which leaves the {card.name} "
            "no room for a KV cache; simulate a larger card or a smaller model"
        )
    return Profile(
        step_ms=_LAYER_MS * shape.layers,
        tokens_ms=roofline(shape.layer_parameters),
        samples_ms=roofline(shape.head_parameters),
        context_token_ms=token_bytes * byte_ms,
        attention_pair_ms=shape.attention_flops_per_pair * flop_ms / _ATTENTION_SHARE,
        swap_gb_ms=1e3 / (card.host_link_gb_per_s * _LINK_SHARE),
        host_ms=_HOST_MS,
        host_sequence_ms=_HOST_SEQUENCE_MS,
        request_ms=_REQUEST_MS,
        overlap=True,
        source=Source(
            kind="data sheet",
            hardware=card.name,
            model=model,
            dtype="bfloat16",
            max_context=shape.max_context,
            kv_tokens=min(kv_tokens, 1 << 22),
            kv_token_bytes=token_bytes,
        ),
    )
