"""Reads an architecture from a Hugging Face config.json, and refuses what the cost model would get wrong."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from cbench.engine.checkpoint import config_folder, read_json
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.wording import suggestion
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS, built_in_model
from cbench.engine.sim.model.formats import FORMATS, Format
from cbench.engine.sim.model.layers.attention import Attention, LatentAttention
from cbench.engine.sim.model.layers.kind import LayerKind
from cbench.engine.sim.model.layers.mlp import MLP, Experts
from cbench.engine.sim.model.models import Architecture, LayerGroup

Json = Mapping[str, Any]
Size = Annotated[int, Field(ge=1, le=1 << 30)]
Count = Annotated[int, Field(ge=0, le=1 << 30)]

# What cannot be modelled, and how the keys that give it away begin.
_UNSUPPORTED = {
    "state-space (Mamba) layers": ("mamba_", "ssm_", "hybrid_override_pattern", "state_size", "conv_kernel"),
    "linear attention": ("linear_attn", "linear_num_", "linear_conv", "full_attention_interval", "layer_group_size"),
    "recurrent or convolutional layers": ("lru_width", "conv_L_cache", "attention_hidden_size"),
    "sparse or compressed attention": ("index_topk", "compress_ratios", "sparse_attention_config"),
    "an encoder": ("is_encoder_decoder", "encoder_layers", "num_decoder_layers", "type_vocab_size"),
    "layers of differing shapes": ("block_configs", "ffn_multipliers", "global_head_dim", "swa_num_", "swa_head_dim"),
    "layers that share a KV cache": ("num_kv_shared_layers", "use_cla"),
    "experts that compute nothing": ("zero_expert_num",),
}
_LAYER_TYPES = {"full_attention", "attention", "sliding_attention", "chunked_attention"}
_UNGATED_MLP = {
    *("gpt2", "gptj", "gpt_neox", "gpt_bigcode", "starcoder2", "opt", "bloom", "mpt", "falcon", "phi"),
    *("codegen", "nemotron", "persimmon", "apertus", "arcee"),
}
# What transformers assumes where a config.json of that type is silent.
_GEMMA: Json = {"tie_word_embeddings": True, "head_dim": 256}
_TYPE_DEFAULTS: dict[str, Json] = {
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2},
    "gemma3_text": {
        **_GEMMA,
        "sliding_window_pattern": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    },
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True, "sliding_window_pattern": 4},
    "gpt2": {"tie_word_embeddings": True},
    "opt": {"tie_word_embeddings": True},
    "bloom": {"tie_word_embeddings": True},
}


def _named(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Config(BaseModel):
    """The fields that matter, under each name that model families give them."""

    model_type: str = ""
    vocab: Size = _named("vocab_size", "padded_vocab_size")
    hidden: Size = _named("hidden_size", "n_embd", "n_embed", "d_model")
    layers: Size = _named("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads: Size = _named("num_attention_heads", "n_head", "n_heads")
    intermediate: Count = _named("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", default=0)
    intermediate_size_mlp: Count = 0
    kv_heads: Count = _named("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "kv_n_heads", default=0)
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Count = _named("head_dim", "kv_channels", default=0)
    max_context: Size = _named(
        "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length", default=2048
    )
    tie_word_embeddings: bool = False

    experts: Count = _named("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)
    top_k: Count = _named("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k", "moe_topk", default=0)
    moe_intermediate_size: Count = 0
    shared_experts: Count = _named("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
    shared_intermediate: Count = _named("shared_expert_intermediate_size", "shared_intermediate_size", default=0)
    first_moe_layer: Count = _named("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers", default=0)
    moe_period: Size = _named("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    mlp_only_layers: list[int] = []

    q_lora_rank: Count = 0
    kv_lora_rank: Count = 0
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Size = 128

    window: Count = _named("sliding_window", "attention_chunk_size", default=0)
    use_sliding_window: bool | None = None
    max_window_layers: Count = 0
    sliding_window_pattern: int | str = 0
    layer_types: list[str] = []
    attn_type_list: list[int] = []  # MiniMax: 0 is linear attention


def find_architecture(model: str) -> Architecture:
    """Of a built-in model, a folder or a hub name. It downloads nothing but config.json."""
    if not Path(model).is_dir() and (architecture := built_in_model(model)):
        return architecture
    try:
        folder = config_folder(model)
    except EngineError as error:
        if "/" in model or Path(model).exists():
            raise
        hint = suggestion(model, BUILT_IN_MODELS)
        raise OptionError(f"--model {model} is no folder, hub model or built-in model; {hint}") from error
    try:
        architecture = architecture_from_config(read_json(folder / "config.json"))
    except OptionError as error:
        raise OptionError(f"--model {model} cannot be simulated: {error}") from error
    if exported := read_json(folder / "hf_quant_config.json"):  # NVIDIA's Model Optimizer writes a file of its own
        return _quantized(architecture, _quantization(exported.get("quantization")))
    return architecture


def architecture_from_config(content: Json) -> Architecture:
    fields = _language_model_fields(content)
    for feature, prefixes in _UNSUPPORTED.items():
        if keys := [key for key, value in fields.items() if value and key.startswith(prefixes)]:
            raise OptionError(f"it has {feature} ({keys[0]} in config.json), which the cost model does not cover")
    config = _validate(fields)
    if unknown := sorted(set(config.layer_types) - _LAYER_TYPES):
        raise OptionError(f"it has layers of type {unknown[0]}, which the cost model does not cover")
    if 0 in config.attn_type_list:
        raise OptionError("it has linear attention (attn_type_list), which the cost model does not cover")

    kv_heads = 1 if config.multi_query and not config.new_decoder_architecture else config.kv_heads or config.heads
    attention = Attention(config.heads, kv_heads, config.head_dim or max(config.hidden // config.heads, 1))
    sizes = (config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim)
    full = LatentAttention(config.heads, *sizes, config.v_head_dim) if config.kv_lora_rank else attention
    width = config.intermediate_size_mlp or config.intermediate or 4 * config.hidden
    mlp = MLP(width, config.model_type not in _UNGATED_MLP)
    window_layers, (moe_layers, experts) = _window_layers(config), _experts(config) or (0, mlp)
    counts: list[tuple[int, LayerKind]] = [
        (config.layers - window_layers, full),
        (window_layers, replace(attention, window=config.window)),
        (config.layers - moe_layers, mlp),
        (moe_layers, experts),
    ]
    groups = tuple(LayerGroup(*group) for group in counts if group[0])
    model = Architecture(config.vocab, config.hidden, max(config.max_context, 2), groups, config.tie_word_embeddings)
    return _quantized(model, _quantization(fields.get("quantization_config")))


def _quantized(model: Architecture, name: str) -> Architecture:
    return model.quantized(name) if name in FORMATS else model.in_formats(Format(name, 2), Format(name, 2))


def _language_model_fields(content: Json) -> Json:
    """A multimodal model nests its language model, and DBRX its attention and MLP."""
    fields = dict(content)
    for section in ("text_config", "llm_config", "language_config", "attn_config", "ffn_config"):
        if isinstance(content.get(section), dict):
            fields |= content[section]
    given = {key: value for key, value in fields.items() if value is not None}
    return {**_TYPE_DEFAULTS.get(str(given.get("model_type")), {}), **given}


def _validate(fields: Json) -> _Config:
    try:
        config = _Config.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            raise OptionError(f"config.json lacks {first['loc'][0]}; is it a decoder-only transformer?") from error
        raise OptionError(f"{first['loc'][0]} in config.json: {first['msg']}") from error
    if not (config.intermediate or config.moe_intermediate_size or config.model_type in _UNGATED_MLP):
        raise OptionError("config.json lacks intermediate_size")
    return config


def _experts(config: _Config) -> tuple[int, Experts] | None:
    if config.experts <= 1:
        return None
    if not 1 <= config.top_k <= config.experts:
        raise OptionError(f"config.json has {config.experts} experts, so num_experts_per_tok must be 1 to that")
    layers = (config.layers - config.first_moe_layer) // config.moe_period - len(config.mlp_only_layers)
    width = config.moe_intermediate_size or config.intermediate
    shared = config.shared_intermediate or config.shared_experts * width
    return (layers, Experts(config.experts, config.top_k, width, shared)) if layers > 0 else None


def _window_layers(config: _Config) -> int:
    """Chunked attention is costed as a sliding window of the chunk's size."""
    if not 0 < config.window < config.max_context or config.use_sliding_window is False:
        return 0
    if config.layer_types:
        return min(sum(kind.startswith(("sliding", "chunked")) for kind in config.layer_types), config.layers)
    pattern = config.sliding_window_pattern
    period = len(pattern) if isinstance(pattern, str) else pattern  # the last layer of each period is global
    if period > 0:
        return config.layers - config.layers // period
    return max(config.layers - config.max_window_layers, 0)


def _quantization(settings: object) -> str:
    """A name that --quantization takes, or else the checkpoint's own name for its method."""
    if not isinstance(settings, dict) or not settings:
        return "none"
    method = str(settings.get("quant_algo") or settings.get("quant_method")).lower()
    bits, kind = settings.get("bits") or settings.get("w_bit"), "int"
    groups = settings.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    if isinstance(group, dict) and isinstance(group.get("weights"), dict):  # compressed-tensors
        bits, kind = group["weights"].get("num_bits"), "fp" if group["weights"].get("type") == "float" else "int"
    if named := [name for name in ("mxfp4", "fp4", "fp8") if name in method]:
        return named[0]
    if bits in (4, 8):
        return f"{kind}{bits}"
    return "int4" if "awq" in method else method
