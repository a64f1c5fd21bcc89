"""The models that --model knows by name, each with the name of its checkpoint on the Hugging Face hub."""

from dataclasses import replace
from typing import Any

from cbench.engine.core.config import DEFAULT_MODEL
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.sim.model.formats import BLOCK_FP8, FORMATS, UNQUANTIZED, Format
from cbench.engine.sim.model.layers.attention import (
    Attention,
    CompressedAttention,
    Indexer,
    LatentAttention,
    SparseAttention,
)
from cbench.engine.sim.model.layers.kind import LayerKind
from cbench.engine.sim.model.layers.mlp import MLP, Experts
from cbench.engine.sim.model.layers.recurrent import GatedDeltaNet, KimiDeltaAttention, Mamba
from cbench.engine.sim.model.models import Architecture, LayerGroup
from cbench.engine.sim.model.packaging import ImageEncoder, Packaging

Group = tuple[int, LayerKind]
_OWN_CODE = Packaging(has_own_code=True)


def _model(vocab: int, hidden: int, context: int, *groups: Group, rope: int = 128, **rest: Any) -> Architecture:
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


def _seeing(model: Architecture, family: str, millions: int, **shape: Any) -> Architecture:
    """With a vision tower of so many million parameters, and the shape that servers read from its config.json."""
    packaging = replace(model.packaging, family=family, encoder=ImageEncoder.model_construct(**shape))
    return replace(model, idle_parameters=millions * 10**6, packaging=packaging)


def _fp8(model: Architecture) -> Architecture:
    return model.in_formats(BLOCK_FP8, BLOCK_FP8)


def _llama_4(context: int, *mlps: Group) -> Architecture:
    full = Attention(40, 8, 128)
    groups = (36, replace(full, window=8192, is_chunked=True)), (12, full), *mlps
    return _seeing(_model(202_048, 5120, context, *groups), "llama4", 871, layers=34, hidden=1408)


def _qwen3_next(vocab: int, hidden: int, layers: int, heads: int, width: int, state: int) -> Architecture:
    linear = GatedDeltaNet(heads=2 * heads, key_heads=16, key_dim=128, value_dim=128, state_value_bytes=state)
    mixers = (3 * layers // 4, linear), (layers // 4, Attention(heads, 2, 256, gate_dim=256))
    experts = layers, Experts(512, 10, width, width)
    return _model(vocab, hidden, 262_144, *mixers, experts, rope=64)


def _gemma_3() -> Architecture:
    groups = (52, Attention(32, 16, 128, window=1024)), (10, Attention(32, 16, 128)), (62, MLP(21_504))
    model = _model(262_208, 5376, 131_072, *groups, rope=1024, tied_embeddings=True)
    return _seeing(model, "gemma3", 417, layers=27, hidden=1152)


def _gemma_4() -> Architecture:
    attention = (50, Attention(32, 16, 256, window=1024)), (10, Attention(32, 4, 512, keys_are_values=True))
    groups = *attention, (60, MLP(21_504))
    model = _model(262_144, 5376, 262_144, *groups, rope=256, tied_embeddings=True)
    return _seeing(model, "gemma4", 551, layers=27, hidden=1152)


def _gpt_oss(layers: int, experts: int) -> Architecture:
    full = Attention(64, 8, 64)
    groups = (layers // 2, replace(full, window=128)), (layers // 2, full), (layers, Experts(experts, 4, 2880))
    return _model(201_088, 2880, 131_072, *groups, rope=64).in_formats(UNQUANTIZED, FORMATS["mxfp4"])


def _deepseek_v3(attention: LayerKind) -> Architecture:
    groups = (61, attention), (3, MLP(18_432)), (58, Experts(256, 8, 2048, 2048))
    return _fp8(_model(129_280, 7168, 163_840, *groups, rope=64))


def _deepseek_v4() -> Architecture:
    coarse = CompressedAttention(128, 512, 64, 1536, output_groups=16, output_rank=1024, window=128, ratio=128)
    fine = replace(coarse, ratio=4, top_k=1024, indexer=Indexer(64, 128, 1536))
    groups = (31, coarse), (30, fine), (61, Experts(384, 6, 3072, 3072))
    model = _model(129_280, 7168, 1_048_576, *groups, rope=64, kv_dtype="fp8", residual_streams=4)
    return model.in_formats(BLOCK_FP8, FORMATS["mxfp4"])


def _glm_5(context: int, indexers: int) -> Architecture:
    indexed = SparseAttention(LatentAttention(64, 2048, nope_dim=192, value_dim=256), 2048, Indexer(32, 128, 2048))
    groups = (indexers, indexed), (78 - indexers, replace(indexed, indexer=None))
    mlps = (3, MLP(12_288)), (75, Experts(256, 8, 2048, 2048))
    return _model(154_880, 6144, context, *(group for group in groups if group[0]), *mlps, rope=64)


def _kimi_k2() -> Architecture:
    groups = (61, LatentAttention(64, 1536)), (1, MLP(18_432)), (60, Experts(384, 8, 2048, 2048))
    model = _seeing(_model(163_840, 7168, 262_144, *groups, rope=64, packaging=_OWN_CODE), "kimi_k25", 465, hidden=1152)
    return model.in_formats(UNQUANTIZED, Format("int4", 0.5 + 2 / 32))


def _kimi_k3() -> Architecture:
    linear = KimiDeltaAttention(heads=96, key_heads=96, key_dim=128, value_dim=128, has_full_rank_gate=True)
    experts = Experts(896, 16, 3072, 6144, latent_dim=3584, latent_part="fixed")
    groups = (69, linear), (24, LatentAttention(96, 1536, is_gated=True)), (1, MLP(33_792)), (92, experts)
    model = _seeing(_model(163_840, 7168, 1_048_576, *groups, rope=0, packaging=_OWN_CODE), "kimi_k3", 442)
    return model.in_formats(UNQUANTIZED, FORMATS["mxfp4"])


def _minimax_m2() -> Architecture:
    return _fp8(_model(200_064, 3072, 196_608, (62, Attention(48, 8, 128)), (62, Experts(256, 8, 1536)), rope=64))


def _minimax_m3() -> Architecture:
    full = Attention(64, 4, 128)
    attention = (3, full), (57, SparseAttention(full, 2048, Indexer(4, 128)))
    mlps = (3, MLP(12_288)), (57, Experts(128, 4, 3072, 3072))
    model = _model(200_064, 6144, 1_048_576, *attention, *mlps, rope=64, packaging=_OWN_CODE)
    return _seeing(model, "minimax_m3_vl", 687, layers=32, hidden=1280)


def _mimo_v2() -> Architecture:
    attention = (9, Attention(64, 4, 192, value_dim=128)), (39, Attention(64, 8, 192, window=128, value_dim=128))
    return _fp8(_model(152_576, 4096, 262_144, *attention, (1, MLP(16_384)), (47, Experts(256, 8, 2048)), rope=64))


def _step_3() -> Architecture:
    full = Attention(64, 8, 128, gate_dim=1)
    attention = (12, full), (33, replace(full, heads=96, window=512))
    mlps = (3, MLP(11_264)), (42, Experts(288, 8, 1280, 1280))
    return _seeing(_model(128_896, 4096, 262_144, *attention, *mlps), "step3p7", 1737)


def _nemotron_3() -> Architecture:
    mamba = Mamba(heads=256, key_heads=8, key_dim=128, value_dim=64)
    experts = Experts(512, 22, 5120, 10_240, is_gated=False, latent_dim=2048)
    return _model(
        131_072, 8192, 262_144, (48, mamba), (12, Attention(64, 2, 128)), (48, experts), rope=0, packaging=_OWN_CODE
    )


def _nemotron_super() -> Architecture:
    widths = {28_672: 49, 17_920: 1, 14_336: 6, 7168: 10, 5632: 8, 2816: 6}
    mlps = ((layers, MLP(width)) for width, layers in widths.items())
    return _model(128_256, 8192, 131_072, (49, Attention(64, 8, 128)), *mlps, packaging=_OWN_CODE)


_LLAMA_70B = _uniform(128_256, 8192, 131_072, 80, 64, 8, MLP(28_672))
_DEEPSEEK_MLA = LatentAttention(128, 1536)

# The columns of _uniform are vocab, hidden, context, layers, heads and KV heads.
_TABLE: list[tuple[str, str, Architecture]] = [
    ("tiny", "tiny", _of_engine("tiny")),  # it has no checkpoint
    ("smollm2-135m", DEFAULT_MODEL, _of_engine("smollm2-135m")),
    ("llama-3.2-1b", "meta-llama/Llama-3.2-1B-Instruct", _of_engine("llama-3.2-1b")),
    ("llama-3.1-8b", "meta-llama/Llama-3.1-8B-Instruct", _of_engine("llama-3.1-8b")),
    ("llama-3.1-70b", "meta-llama/Llama-3.1-70B-Instruct", _LLAMA_70B),
    ("llama-3.3-70b", "meta-llama/Llama-3.3-70B-Instruct", _LLAMA_70B),
    (
        "llama-3.1-405b",
        "meta-llama/Llama-3.1-405B-Instruct",
        _uniform(128_256, 16_384, 131_072, 126, 128, 8, MLP(53_248)),
    ),
    (
        "llama-4-scout",
        "meta-llama/Llama-4-Scout-17B-16E-Instruct",
        _llama_4(10_485_760, (48, Experts(16, 1, 8192, 8192))),
    ),
    (
        "llama-4-maverick",
        "meta-llama/Llama-4-Maverick-17B-128E-Instruct",
        _llama_4(1_048_576, (24, MLP(16_384)), (24, Experts(128, 1, 8192, 8192))),
    ),
    ("qwen3-0.6b", "Qwen/Qwen3-0.6B", _of_engine("qwen3-0.6b")),
    ("qwen3-8b", "Qwen/Qwen3-8B", _uniform(151_936, 4096, 40_960, 36, 32, 8, MLP(12_288))),
    ("qwen3-14b", "Qwen/Qwen3-14B", _uniform(151_936, 5120, 40_960, 40, 40, 8, MLP(17_408))),
    ("qwen3-32b", "Qwen/Qwen3-32B", _uniform(151_936, 5120, 40_960, 64, 64, 8, MLP(25_600))),
    (
        "qwen3-30b-a3b",
        "Qwen/Qwen3-30B-A3B-Instruct-2507",
        _uniform(151_936, 2048, 262_144, 48, 32, 4, Experts(128, 8, 768)),
    ),
    ("qwen3-235b-a22b", "Qwen/Qwen3-235B-A22B", _uniform(151_936, 4096, 40_960, 94, 64, 4, Experts(128, 8, 1536))),
    (
        "qwen3-next-80b-a3b",
        "Qwen/Qwen3-Next-80B-A3B-Instruct",
        _qwen3_next(151_936, 2048, 48, 16, 512, state=2),
    ),
    (
        "qwen3.5-397b-a17b",
        "Qwen/Qwen3.5-397B-A17B",
        _seeing(_qwen3_next(248_320, 4096, 60, 32, 1024, state=4), "qwen3_5_moe", 451, hidden=1152),
    ),
    ("gemma-3-27b", "google/gemma-3-27b-it", _gemma_3()),
    ("gemma-4-31b", "google/gemma-4-31B-it", _gemma_4()),
    (
        "mixtral-8x7b",
        "mistralai/Mixtral-8x7B-Instruct-v0.1",
        _uniform(32_000, 4096, 32_768, 32, 32, 8, Experts(8, 2, 14_336)),
    ),
    ("gpt-oss-20b", "openai/gpt-oss-20b", _gpt_oss(24, 32)),
    ("gpt-oss-120b", "openai/gpt-oss-120b", _gpt_oss(36, 128)),
    ("minimax-m2.5", "MiniMaxAI/MiniMax-M2.5", _minimax_m2()),
    ("minimax-m3", "MiniMaxAI/MiniMax-M3", _minimax_m3()),
    ("deepseek-v3", "deepseek-ai/DeepSeek-V3", _deepseek_v3(_DEEPSEEK_MLA)),
    ("deepseek-r1", "deepseek-ai/DeepSeek-R1-0528", _deepseek_v3(_DEEPSEEK_MLA)),
    (
        "deepseek-v3.2",
        "deepseek-ai/DeepSeek-V3.2",
        _deepseek_v3(SparseAttention(_DEEPSEEK_MLA, 2048, Indexer(64, 128, 1536))),
    ),
    ("deepseek-v4-pro", "deepseek-ai/DeepSeek-V4-Pro", _deepseek_v4()),
    ("glm-5", "zai-org/GLM-5", _glm_5(202_752, indexers=78)),
    ("glm-5.2", "zai-org/GLM-5.2", _glm_5(1_048_576, indexers=21)),
    ("kimi-k2.5", "moonshotai/Kimi-K2.5", _kimi_k2()),
    ("kimi-k3", "moonshotai/Kimi-K3", _kimi_k3()),
    ("mimo-v2-flash", "XiaomiMiMo/MiMo-V2-Flash", _mimo_v2()),
    ("step-3.7-flash", "stepfun-ai/Step-3.7-Flash", _step_3()),
    ("nemotron-3-ultra", "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", _nemotron_3()),
    ("nemotron-super-49b", "nvidia/Llama-3_3-Nemotron-Super-49B-v1", _nemotron_super()),
]
_WITH_MTP = ("deepseek", "glm", "mimo", "minimax", "nemotron-3", "qwen3-next", "qwen3.5", "step")
BUILT_IN_MODELS = {
    name: replace(model, packaging=replace(model.packaging, has_mtp=name.startswith(_WITH_MTP)))
    for name, _, model in _TABLE
}
_HUB_NAMES = {name: hub for name, hub, _ in _TABLE}


def built_in_model(name: str) -> Architecture | None:
    return BUILT_IN_MODELS.get("smollm2-135m" if name == DEFAULT_MODEL else name.lower())


def hub_name(name: str) -> str:
    """What a real server calls a built-in model. Any other name stays as it is."""
    return _HUB_NAMES.get(name.lower(), name)
