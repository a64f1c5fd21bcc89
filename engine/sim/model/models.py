"""A model's architecture as far as it decides cost and memory, and the built-in models."""

from dataclasses import dataclass, replace

from cbench.engine.core.config import DEFAULT_MODEL
from cbench.engine.core.footprint import CacheSpec
from cbench.engine.core.shape import BUILT_IN_SHAPES, ModelShape


@dataclass(frozen=True)
class Experts:
    """The mixture-of-experts (MoE) layers."""

    layers: int
    count: int
    per_token: int
    intermediate: int
    shared_intermediate: int = 0  # the shared experts, which every token passes, side by side


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA): all heads read one compressed KV vector."""

    q_rank: int  # 0 when queries are not compressed
    kv_rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    tied_embeddings: bool = False
    mlp_matrices: int = 3  # gate, up and down; 2 without a gate
    experts: Experts | None = None
    latent: LatentAttention | None = None
    window: int = 0  # of sliding-window attention
    window_layers: int = 0
    quantization: str = "none"  # of the checkpoint

    @property
    def expert_parameters(self) -> int:
        """Of the routed experts, in all layers."""
        experts = self.experts
        return experts.layers * experts.count * self.mlp_matrices * self.hidden * experts.intermediate if experts else 0

    @property
    def head_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def embedding_parameters(self) -> int:
        """Of the input embeddings and the LM head together."""
        return self.head_parameters * (1 if self.tied_embeddings else 2)

    @property
    def parameters(self) -> float:
        return self.dense_parameters(1) + self.expert_parameters + self.embedding_parameters

    def dense_parameters(self, tp: int) -> float:
        """The layers' weights that every token uses, on one of `tp` GPUs."""
        experts = self.experts or Experts(0, 0, 0, 0)
        mlp_width = (self.layers - experts.layers) * self.intermediate + experts.layers * experts.shared_intermediate
        routers = experts.layers * experts.count * self.hidden
        return self.layers * self._attention_parameters(tp) + self.mlp_matrices * self.hidden * mlp_width / tp + routers

    def cache_specs(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        """What the layers store on one of `tp` GPUs, with so many bytes for a value."""
        size = self.kv_values_per_layer(tp) * kv_bytes
        specs = [CacheSpec(self.layers - self.window_layers, size), CacheSpec(self.window_layers, size, self.window)]
        return [spec for spec in specs if spec.layers]

    def kv_values_per_layer(self, tp: int) -> int:
        """What one token keeps on one GPU. KV heads are replicated when there are fewer of them than GPUs."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rope_dim
        return 2 * self.local_kv_heads(tp) * self.head_dim

    def local_kv_heads(self, tp: int) -> int:
        return 1 if self.latent else max(self.kv_heads // tp, 1)

    def splits_over(self, tp: int) -> bool:
        """Tensor parallelism gives each GPU whole heads."""
        return self.heads % tp == 0 and (bool(self.latent) or self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def _attention_parameters(self, tp: int) -> float:
        heads, latent = self.heads / tp, self.latent
        if latent is None:
            return self.hidden * (2 * heads * self.head_dim + self.kv_values_per_layer(tp))
        down = self.hidden * (latent.q_rank + latent.kv_rank + latent.rope_dim)
        query = (latent.q_rank or self.hidden) * self.head_dim
        key_value = latent.kv_rank * (self.head_dim - latent.rope_dim + latent.value_dim)
        return down + heads * (query + key_value + latent.value_dim * self.hidden)


def _from_shape(shape: ModelShape) -> Architecture:
    sizes = (shape.vocab, shape.hidden, shape.intermediate, shape.layers, shape.heads, shape.kv_heads, shape.head_dim)
    return Architecture(*sizes, shape.max_context, shape.tied_embeddings)


_LLAMA_70B = Architecture(128_256, 8192, 28_672, 80, 64, 8, 128, 131_072)
_GPT_OSS = Architecture(201_088, 2880, 2880, 36, 64, 8, 64, 131_072, window=128, quantization="mxfp4")

# Columns: vocab, hidden, intermediate, layers, heads, KV heads, head size, context.
BUILT_IN_MODELS = {name: _from_shape(shape) for name, shape in BUILT_IN_SHAPES.items()} | {
    "llama-3.1-70b": _LLAMA_70B,
    "llama-3.3-70b": _LLAMA_70B,
    "llama-3.1-405b": Architecture(128_256, 16_384, 53_248, 126, 128, 8, 128, 131_072),
    "qwen3-8b": Architecture(151_936, 4096, 12_288, 36, 32, 8, 128, 40_960),
    "qwen3-14b": Architecture(151_936, 5120, 17_408, 40, 40, 8, 128, 40_960),
    "qwen3-32b": Architecture(151_936, 5120, 25_600, 64, 64, 8, 128, 40_960),
    "qwen3-30b-a3b": Architecture(151_936, 2048, 6144, 48, 32, 4, 128, 262_144, experts=Experts(48, 128, 8, 768)),
    "qwen3-235b-a22b": Architecture(151_936, 4096, 12_288, 94, 64, 4, 128, 40_960, experts=Experts(94, 128, 8, 1536)),
    "mixtral-8x7b": Architecture(32_000, 4096, 14_336, 32, 32, 8, 128, 32_768, experts=Experts(32, 8, 2, 14_336)),
    "gpt-oss-20b": replace(_GPT_OSS, layers=24, window_layers=12, experts=Experts(24, 32, 4, 2880)),
    "gpt-oss-120b": replace(_GPT_OSS, window_layers=18, experts=Experts(36, 128, 4, 2880)),
    "minimax-m2.5": Architecture(
        200_064, 3072, 1536, 62, 48, 8, 128, 196_608, experts=Experts(62, 256, 8, 1536), quantization="fp8"
    ),
    "deepseek-v3": Architecture(
        *(129_280, 7168, 18_432, 61, 128, 128, 192, 163_840),
        experts=Experts(58, 256, 8, 2048, shared_intermediate=2048),
        latent=LatentAttention(1536, 512, 64, 128),
        quantization="fp8",
    ),
}


def built_in_model(name: str) -> Architecture | None:
    return BUILT_IN_MODELS.get("smollm2-135m" if name == DEFAULT_MODEL else name.lower())
