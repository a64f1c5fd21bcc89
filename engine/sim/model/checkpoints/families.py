"""The families of models that are known, and how each lays out its layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cbench.engine.core.errors import OptionError
from cbench.engine.core.quantization import Json
from cbench.engine.sim.model.checkpoints import transformer as plain
from cbench.engine.sim.model.checkpoints.keys import Keys, Ratio
from cbench.engine.sim.model.layers.attention import Attention, CompressedAttention, Indexer, SparseAttention
from cbench.engine.sim.model.layers.kind import LayerKind, Part
from cbench.engine.sim.model.layers.mlp import MLP, Experts
from cbench.engine.sim.model.layers.recurrent import GatedDeltaNet, KimiDeltaAttention, Mamba

LayerReader = Callable[[Keys, int], list[LayerKind]]

_STATE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "auto": 2}


def _transformer(keys: Keys, index: int) -> list[LayerKind]:
    return [plain.attention(keys, index), plain.mlp(keys, index)]


def _state_bytes(keys: Keys, name: str, default: str) -> int:
    dtype = keys.text(name) or default
    if dtype not in _STATE_BYTES:
        raise OptionError(f"{name} in config.json must be one of {', '.join(_STATE_BYTES)}")
    return _STATE_BYTES[dtype]


def _llama4(keys: Keys, index: int) -> list[LayerKind]:
    """The layers with RoPE attend within a chunk."""
    has_rope = keys.entry(index, "no_rope_layers")
    if has_rope is None:
        has_rope = (index + 1) % keys.size("no_rope_layer_interval", default=4)
    layer_type = keys.entry(index, "layer_types") or ("chunked_attention" if has_rope else "full_attention")
    full = plain.grouped_attention(keys)
    choices = {"full_attention": full, "chunked_attention": plain.windowed(keys, full, is_chunked=True)}
    return [plain.of_type(layer_type, choices), plain.mlp(keys, index)]


def _gemma4(keys: Keys, index: int) -> list[LayerKind]:
    """Global layers have larger heads. The last layers may share KV, and a dense MLP runs beside any experts."""
    attention, dense = plain.grouped_attention(keys), plain.dense_mlp(keys)
    keys_are_values = keys.flag("attention_k_eq_v")
    global_kv_heads = keys.size("num_global_key_value_heads", default=attention.kv_heads)
    is_given_by_layer = keys.get(Any, "per_layer_config", default=None)
    full = replace(
        attention,
        kv_heads=global_kv_heads if keys_are_values else attention.kv_heads,
        head_dim=keys.size("global_head_dim", default=attention.head_dim if is_given_by_layer else 512),
        keys_are_values=keys_are_values,
    )
    choices = {"full_attention": full, "sliding_attention": plain.windowed(keys, attention)}
    attention = plain.of_type(plain.attention_type(keys, index), choices)
    is_double_wide = keys.flag("use_double_wide_mlp")
    if index >= plain.layer_count(keys) - keys.count("num_kv_shared_layers"):
        attention, dense = replace(attention, shares_kv=True), MLP(dense.width * (2 if is_double_wide else 1))
    return [
        attention,
        replace(plain.experts(keys), shared_width=dense.width) if keys.flag("enable_moe_block") else dense,
    ]


def _mimo_v2(keys: Keys, index: int) -> list[LayerKind]:
    full = plain.grouped_attention(keys)
    local = Attention(
        keys.size("swa_num_attention_heads", default=full.heads),
        keys.size("swa_num_key_value_heads", default=2 * full.kv_heads),
        keys.size("swa_head_dim", default=full.head_dim),
        value_dim=keys.size("swa_v_head_dim", default=full.value_dim),
    )
    local, layer_type = plain.windowed(keys, local), keys.entry(index, "hybrid_layer_pattern", "layer_types")
    if layer_type is None:
        raise OptionError("config.json lacks hybrid_layer_pattern")
    choices = {0: full, 1: local, "full_attention": full, "sliding_attention": local}
    return [plain.of_type(layer_type, choices), plain.mlp(keys, index)]


def _step3(keys: Keys, index: int) -> list[LayerKind]:
    """Windowed layers may have more heads, and each head has a gate of one value."""
    full = replace(plain.grouped_attention(keys), gate_dim=1)
    heads = keys.size("num_sliding_attention_heads", "attention_other_setting.num_attention_heads", default=full.heads)
    choices = {"full_attention": full, "sliding_attention": plain.windowed(keys, replace(full, heads=heads))}
    return [plain.of_type(keys.entry(index, "layer_types") or "full_attention", choices), plain.mlp(keys, index)]


def _nemotron_nas(keys: Keys, index: int) -> list[LayerKind]:
    """A search gave each layer its own shape, and removed the attention of some."""
    entry = keys.entry(index, "block_configs")
    block = Keys(entry if isinstance(entry, dict) else {}, f"entry {index} of config.json's block_configs")
    if block.flag("attention.replace_with_linear") or block.flag("ffn.replace_with_linear"):
        raise OptionError("it has layers of type replace_with_linear, which the cost model does not cover")
    kinds: list[LayerKind] = []
    if not block.flag("attention.no_op"):
        attention = plain.grouped_attention(keys)
        kinds.append(replace(attention, kv_heads=max(attention.heads // block.size("attention.n_heads_in_group"), 1)))
    if not block.flag("ffn.no_op"):
        width = block.count("ffn.intermediate_size")
        if not width:  # two thirds of the multiple, rounded up to 256
            multiple = block.get(Ratio, "ffn.ffn_mult")
            width = -(-int(2 * multiple * plain.hidden_size(keys) / 3) // 256) * 256
        kinds.append(MLP(width))
    return kinds


def _nemotron_h(keys: Keys, index: int) -> list[LayerKind]:
    """Each layer is only one of Mamba, attention, an MLP and experts."""
    mamba = Mamba(
        heads=keys.size("mamba_num_heads"),
        key_heads=keys.size("n_groups", "mamba_n_groups"),
        key_dim=keys.size("ssm_state_size"),
        value_dim=keys.size("mamba_head_dim"),
        conv_tokens=keys.size("conv_kernel", "mamba_d_conv", default=4),
        state_value_bytes=_state_bytes(keys, "mamba_ssm_cache_dtype", "float32"),
    )
    choices: dict[str, Callable[[Keys], LayerKind]] = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), lambda _: mamba),
        **dict.fromkeys(("*", "attention", "full_attention"), plain.grouped_attention),
        **dict.fromkeys(("-", "mlp"), plain.dense_mlp),
        **dict.fromkeys(("E", "moe"), plain.experts),
    }
    return [plain.of_type(keys.entry(index, *NEMOTRON_H_PATTERNS), choices)(keys)]


def _qwen3_next(keys: Keys, index: int) -> list[LayerKind]:
    linear = GatedDeltaNet(
        heads=keys.size("linear_num_value_heads"),
        key_heads=keys.size("linear_num_key_heads"),
        key_dim=keys.size("linear_key_head_dim"),
        value_dim=keys.size("linear_value_head_dim"),
        conv_tokens=keys.size("linear_conv_kernel_dim", default=4),
        state_value_bytes=_state_bytes(keys, "mamba_ssm_dtype", "auto"),
    )
    is_linear = (index + 1) % keys.size("full_attention_interval", default=4)
    layer_type = keys.entry(index, "layer_types") or ("linear_attention" if is_linear else "full_attention")
    choices = {"linear_attention": linear, "full_attention": plain.grouped_attention(keys)}
    return [plain.of_type(layer_type, choices), plain.mlp(keys, index)]


def _kimi_linear(keys: Keys, index: int) -> list[LayerKind]:
    heads = keys.size("linear_attn_config.num_heads", "linear_num_heads")
    head_dim = keys.size("linear_attn_config.head_dim", "linear_head_dim")
    linear = KimiDeltaAttention(
        heads=heads,
        key_heads=heads,
        key_dim=head_dim,
        value_dim=head_dim,
        conv_tokens=keys.size("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim", default=4),
        has_full_rank_gate=keys.flag("linear_attn_config.use_full_rank_gate"),
    )
    layer_type = keys.entry(index, "layer_types")
    if not layer_type:  # these numbers start at 1
        is_linear = index + 1 in keys.get(list[int], "linear_attn_config.kda_layers")
        layer_type = "linear_attention" if is_linear else "full_attention"
    choices = {"linear_attention": linear, "full_attention": plain.latent_attention(keys)}
    mlp = plain.mlp(keys, index)
    if isinstance(mlp, Experts):  # vLLM keeps Kimi-K3's latent projections in 16 bits, though no list excludes them
        mlp = replace(mlp, latent_part="fixed")
    return [plain.of_type(layer_type, choices), mlp]


def _deepseek_indexer(keys: Keys) -> Indexer:
    return Indexer(keys.size("index_n_heads"), keys.size("index_head_dim"), keys.size("q_lora_rank"))


def _deepseek_v32(keys: Keys, index: int) -> list[LayerKind]:
    """From GLM-5.2 on, most layers take the picks of the last layer that has an indexer."""
    offset, period = keys.get(int, "index_skip_topk_offset", default=2), keys.size("index_topk_freq", default=1)
    listed = keys.entry(index, "indexer_types", "index_topk_pattern")
    indexer_type = listed or ("shared" if max(index - offset + 1, 0) % period else "full")
    own = _deepseek_indexer(keys)
    indexer = plain.of_type(indexer_type, {"full": own, "F": own, "shared": None, "S": None})
    sparse = SparseAttention(plain.latent_attention(keys), keys.size("index_topk"), indexer)
    choices = dict.fromkeys((None, "indexed_attention", "deepseek_sparse_attention", "full_attention"), sparse)
    return [plain.of_type(keys.entry(index, "layer_types"), choices), plain.mlp(keys, index)]


def _minimax_m3(keys: Keys, index: int) -> list[LayerKind]:
    """Its indexer picks whole blocks of tokens."""
    full, section = plain.grouped_attention(keys), "sparse_attention_config"
    indexer = Indexer(
        keys.size(f"{section}.sparse_num_index_heads", "index_n_heads"),
        keys.size(f"{section}.sparse_index_dim", "index_head_dim"),
    )
    blocks = keys.size(f"{section}.sparse_topk_blocks", "index_topk_blocks")
    sparse = SparseAttention(full, blocks * keys.size(f"{section}.sparse_block_size", "index_block_size"), indexer)
    choices = {None: full, 0: full, 1: sparse, "full_attention": full, "indexed_attention": sparse}
    layer_type = keys.entry(index, "layer_types", f"{section}.sparse_attention_freq")
    return [plain.of_type(layer_type, choices), plain.mlp(keys, index)]


def _deepseek_v4(keys: Keys, index: int) -> list[LayerKind]:
    window_only = CompressedAttention(
        heads=plain.head_count(keys),
        head_dim=keys.size("head_dim"),
        rope_dim=keys.size("qk_rope_head_dim", default=64),
        q_rank=keys.size("q_lora_rank"),
        output_groups=keys.size("o_groups"),
        output_rank=keys.size("o_lora_rank"),
        window=keys.size("sliding_window"),
    )
    layer_type = keys.entry(index, "compress_ratios", "layer_types")
    if layer_type is None:
        raise OptionError("config.json lacks compress_ratios")
    top_k, indexer = keys.size("index_topk"), _deepseek_indexer(keys)
    fine = keys.size("compress_rates.compressed_sparse_attention", default=4)
    coarse = keys.size("compress_rates.heavily_compressed_attention", default=128)
    choices = {
        **dict.fromkeys((0, "sliding_attention"), window_only),
        **dict.fromkeys(
            (4, "compressed_sparse_attention"), replace(window_only, ratio=fine, top_k=top_k, indexer=indexer)
        ),
        **dict.fromkeys((128, "heavily_compressed_attention"), replace(window_only, ratio=coarse)),
    }
    if isinstance(layer_type, int) and layer_type not in choices:
        raise OptionError(f"it has layers with {layer_type} in compress_ratios, and only 0, 4 and 128 are known")
    return [plain.of_type(layer_type, choices), plain.mlp(keys, index)]


@dataclass(frozen=True)
class Family:
    layer: LayerReader = _transformer  # the kinds of the layer that has this index
    defaults: Json = field(default_factory=dict)  # what its code assumes where config.json is silent
    modules: Mapping[Part, tuple[str, ...]] = field(default_factory=dict)  # where it names a part unlike the others
    caveats: Mapping[str, str] = field(default_factory=dict)  # keys that are not honoured, and what to say of each
    has_fp8_cache: bool = False  # its kernels keep KV in FP8 unless they are told otherwise


NEMOTRON_H_PATTERNS = ("layers_block_type", "hybrid_override_pattern", "layer_types")
_TIED: Json = {"tie_word_embeddings": True}
_UNGATED: Json = {"gated_mlp": False}
_GEMMA: Json = {**_TIED, "head_dim": 256}
_GEMMA3: Json = {
    **_GEMMA,
    "sliding_window_pattern": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
}

_PLAIN = """
    cohere2_moe cwm deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo glm glm4 glm4_moe
    glm4_moe_lite granite granitemoe granitemoeshared helium hy_v3 hyperclovax internlm3 kimi_k2 llama mimo minicpm3
    minimax_m2 ministral ministral3 mistral mixtral olmo olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen2_5_vl qwen2_moe
    qwen2_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe seed_oss smollm3 solar_open stablelm
"""

# By `model_type`, without any "_text".
_FAMILIES = {
    _PLAIN: Family(),
    "afmoe": Family(defaults={"attn_output_gate": True}),
    "apertus arcee codegen falcon gpt_bigcode gpt_neox gptj jais2": Family(defaults=_UNGATED),
    "mpt nemotron persimmon phi starcoder2": Family(defaults=_UNGATED),
    "gpt2 opt bloom": Family(defaults={**_UNGATED, **_TIED}),
    "cohere": Family(defaults=_TIED),
    "cohere2": Family(defaults={**_TIED, "sliding_window_pattern": 4}),
    "gemma": Family(defaults=_GEMMA),
    "gemma2": Family(defaults={**_GEMMA, "sliding_window_pattern": 2}),
    "gemma3": Family(defaults={**_GEMMA3, "vocab_size": 262_208}),
    "gemma4 gemma4_unified": Family(
        _gemma4,
        {**_GEMMA3, "vocab_size": 262_144, "sliding_window": 512},
        {"shared experts": ("mlp",), "routed experts": ("experts.0", "moe.experts.0")},
    ),
    "gpt_oss": Family(defaults={"sliding_window_pattern": 2}),
    "llama4": Family(_llama4, {"n_shared_experts": 1}),
    "mllama mllama_text_model": Family(
        caveats={"cross_attention_layers": "Layers that attend to images are simulated as if they attended to text."}
    ),
    "mimo_v2 mimo_v2_flash": Family(_mimo_v2),
    "step3p5 step3p7": Family(_step3, {"first_k_dense_replace": 3}),
    "nemotron-nas nemotron_nas": Family(_nemotron_nas),
    "nemotron_h": Family(_nemotron_h, {**_UNGATED, "rotary_dim": 0}),
    "qwen3_next qwen3_5 qwen3_5_moe": Family(_qwen3_next, {"attn_output_gate": True}),
    "kimi_linear kimi_k3": Family(_kimi_linear, {"rotary_dim": 0}),
    "deepseek_v32 glm_moe_dsa": Family(_deepseek_v32),
    "minimax_m3 minimax_m3_vl": Family(_minimax_m3),
    "deepseek_v4 deepseek_ref": Family(_deepseek_v4, has_fp8_cache=True),
}
FAMILIES = {model_type: family for types, family in _FAMILIES.items() for model_type in types.split()}
