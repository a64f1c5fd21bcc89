"""The dimensions of a Llama-family model."""

from dataclasses import dataclass
from typing import Any

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.errors import OptionError
from cbench.engine.core.quantization import quantization_keys

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


@dataclass(frozen=True)
class Llama3Rope:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class ModelShape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    rope_theta: float = 10_000.0
    rope_scaling: Llama3Rope | None = None
    norm_eps: float = 1e-5
    tied_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def layer_parameters(self) -> int:
        """Matrix entries in all the layers: each costs two operations a token."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden * (attention + 3 * self.intermediate)

    @property
    def head_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.head_parameters * (1 if self.tied_embeddings else 2)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    @property
    def attention_flops_per_pair(self) -> int:
        """Operations for one query token to attend to one context token."""
        return 4 * self.layers * self.heads * self.head_dim

    def block_bytes(self, value_bytes: int) -> int:
        return BLOCK_SIZE * self.kv_values_per_token * value_bytes


# Columns: vocab, hidden, intermediate, layers, heads, KV heads, head size, context, RoPE base.
BUILT_IN_SHAPES = {
    "tiny": ModelShape(512, 64, 128, 2, 4, 2, 16, 16_384),
    "smollm2-135m": ModelShape(49_152, 576, 1536, 30, 9, 3, 64, 8192, 1e5, tied_embeddings=True),
    "qwen3-0.6b": ModelShape(
        151_936, 1024, 3072, 28, 16, 8, 128, 40_960, 1e6, norm_eps=1e-6, tied_embeddings=True, qk_norm=True
    ),
    "llama-3.2-1b": ModelShape(
        128_256, 2048, 8192, 16, 32, 8, 64, 131_072, 5e5, Llama3Rope(32, 1, 4, 8192), tied_embeddings=True
    ),
    "llama-3.1-8b": ModelShape(128_256, 4096, 14_336, 32, 32, 8, 128, 131_072, 5e5, Llama3Rope(8, 1, 4, 8192)),
}


def shape_from_config(config: dict[str, Any]) -> ModelShape:
    """Read a checkpoint's config.json, refusing whatever the forward pass would compute wrongly."""
    architecture = (config.get("architectures") or [config.get("model_type", "unknown")])[0]
    if architecture not in ARCHITECTURES:
        raise OptionError(f"the architecture {architecture} is not supported; use one of {', '.join(ARCHITECTURES)}")
    for key in quantization_keys(config):
        raise OptionError(f"quantized weights ({key}) are not supported; use the model's unquantized checkpoint")
    if config.get("hidden_act", "silu") != "silu":
        raise OptionError(f"the activation {config['hidden_act']} is not supported, only silu")

    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise OptionError("a partial_rotary_factor other than 1 is not supported")
    heads = config["num_attention_heads"]
    context = config["max_position_embeddings"]
    # Within its window, sliding-window attention is full attention, so the window becomes the context.
    if config.get("sliding_window") and config.get("use_sliding_window", architecture == "MistralForCausalLM"):
        context = min(context, config["sliding_window"])
    return ModelShape(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        intermediate=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        max_context=context,
        rope_theta=float(rope.get("rope_theta") or config.get("rope_theta", 10_000)),
        rope_scaling=_rope_scaling(rope),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", False),
        qkv_bias=architecture == "Qwen2ForCausalLM" or config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        qk_norm=architecture == "Qwen3ForCausalLM",
    )


def _rope_scaling(rope: dict[str, Any]) -> Llama3Rope | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        raise OptionError(f"RoPE scaling of type {kind} is not supported, only llama3")
    return Llama3Rope(
        rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], rope["original_max_position_embeddings"]
    )
