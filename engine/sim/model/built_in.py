"""The models that --model knows by name, each with the name of its checkpoint on the Hugging Face hub."""

from dataclasses import replace
from typing import Any

from cbench.engine.core.config import DEFAULT_MODEL
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.sim.model.formats import BLOCK_FP8, FORMATS, UNQUANTIZED
from cbench.engine.sim.model.layers.attention import Attention, LatentAttention
from cbench.engine.sim.model.layers.kind import LayerKind
from cbench.engine.sim.model.layers.mlp import MLP, Experts
from cbench.engine.sim.model.models import Architecture, LayerGroup


def _model(
    vocab: int, hidden: int, context: int, *groups: tuple[int, LayerKind], rope: int = 128, **rest: Any
) -> Architecture:
    """`rope` is the values that each position has in the table of sines and cosines."""
    layers = tuple(LayerGroup(*group) for group in groups)
    return Architecture(vocab, hidden, context, layers, rope_values=context * rope, **rest)


def _uniform(vocab: int, hidden: int, context: int, layers: int, heads: int, kv: int, mlp: LayerKind) -> Architecture:
    return _model(vocab, hidden, context, (layers, Attention(heads, kv, 128)), (layers, mlp))


def _of_engine(name: str) -> Architecture:
    shape = BUILT_IN_SHAPES[name]
    attention, mlp = Attention(shape.heads, shape.kv_heads, shape.head_dim), MLP(shape.intermediate)
    sizes = (shape.vocab, shape.hidden, shape.max_context)
    groups = (shape.layers, attention), (shape.layers, mlp)
    return _model(*sizes, *groups, rope=shape.head_dim, tied_embeddings=shape.tied_embeddings)


def _gpt_oss(layers: int, experts: int) -> Architecture:
    full = Attention(64, 8, 64)
    groups = (layers // 2, replace(full, window=128)), (layers // 2, full), (layers, Experts(experts, 4, 2880))
    return _model(201_088, 2880, 131_072, *groups, rope=64).in_formats(UNQUANTIZED, FORMATS["mxfp4"])


def _fp8(model: Architecture) -> Architecture:
    return model.in_formats(BLOCK_FP8, BLOCK_FP8)


def _deepseek_v3(attention: LayerKind) -> Architecture:
    groups = (61, attention), (3, MLP(18_432)), (58, Experts(256, 8, 2048, 2048))
    return _fp8(_model(129_280, 7168, 163_840, *groups, rope=64))


_LLAMA_70B = _uniform(128_256, 8192, 131_072, 80, 64, 8, MLP(28_672))

_TABLE: dict[str, tuple[str | None, Architecture]] = {
    "tiny": (None, _of_engine("tiny")),
    "smollm2-135m": (DEFAULT_MODEL, _of_engine("smollm2-135m")),
    "llama-3.2-1b": ("meta-llama/Llama-3.2-1B-Instruct", _of_engine("llama-3.2-1b")),
    "llama-3.1-8b": ("meta-llama/Llama-3.1-8B-Instruct", _of_engine("llama-3.1-8b")),
    "llama-3.1-70b": ("meta-llama/Llama-3.1-70B-Instruct", _LLAMA_70B),
    "llama-3.3-70b": ("meta-llama/Llama-3.3-70B-Instruct", _LLAMA_70B),
    "llama-3.1-405b": (
        "meta-llama/Llama-3.1-405B-Instruct",
        _uniform(128_256, 16_384, 131_072, 126, 128, 8, MLP(53_248)),
    ),
    "qwen3-0.6b": ("Qwen/Qwen3-0.6B", _of_engine("qwen3-0.6b")),
    "qwen3-8b": ("Qwen/Qwen3-8B", _uniform(151_936, 4096, 40_960, 36, 32, 8, MLP(12_288))),
    "qwen3-14b": ("Qwen/Qwen3-14B", _uniform(151_936, 5120, 40_960, 40, 40, 8, MLP(17_408))),
    "qwen3-32b": ("Qwen/Qwen3-32B", _uniform(151_936, 5120, 40_960, 64, 64, 8, MLP(25_600))),
    "qwen3-30b-a3b": (
        "Qwen/Qwen3-30B-A3B-Instruct-2507",
        _uniform(151_936, 2048, 262_144, 48, 32, 4, Experts(128, 8, 768)),
    ),
    "qwen3-235b-a22b": ("Qwen/Qwen3-235B-A22B", _uniform(151_936, 4096, 40_960, 94, 64, 4, Experts(128, 8, 1536))),
    "mixtral-8x7b": (
        "mistralai/Mixtral-8x7B-Instruct-v0.1",
        _uniform(32_000, 4096, 32_768, 32, 32, 8, Experts(8, 2, 14_336)),
    ),
    "gpt-oss-20b": ("openai/gpt-oss-20b", _gpt_oss(24, 32)),
    "gpt-oss-120b": ("openai/gpt-oss-120b", _gpt_oss(36, 128)),
    "minimax-m2.5": (
        "MiniMaxAI/MiniMax-M2.5",
        _fp8(_model(200_064, 3072, 196_608, (62, Attention(48, 8, 128)), (62, Experts(256, 8, 1536)), rope=64)),
    ),
    "deepseek-v3": ("deepseek-ai/DeepSeek-V3", _deepseek_v3(LatentAttention(128, 1536))),
}
BUILT_IN_MODELS = {name: architecture for name, (_, architecture) in _TABLE.items()}


def built_in_model(name: str) -> Architecture | None:
    return BUILT_IN_MODELS.get("smollm2-135m" if name == DEFAULT_MODEL else name.lower())


def hub_name(name: str) -> str:
    """What a real server calls a built-in model. Any other name stays as it is."""
    return (name.lower() in _TABLE and _TABLE[name.lower()][0]) or name
