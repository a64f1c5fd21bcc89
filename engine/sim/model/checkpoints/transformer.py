"""Reads a layer of a plain transformer: full, windowed or latent attention, and a dense MLP or experts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.model.checkpoints.context import declared_context
from cbench.engine.sim.model.checkpoints.keys import Count, Keys
from cbench.engine.sim.model.layers.attention import Attention, LatentAttention
from cbench.engine.sim.model.layers.mlp import MLP, Experts

T = TypeVar("T")

_HAS_EXPERTS = {"dense": False, "sparse": True, "moe": True, "hash_moe": True}  # by `mlp_layer_types`


def hidden_size(keys: Keys) -> int:
    return keys.size("hidden_size", "n_embd", "n_embed", "d_model")


def layer_count(keys: Keys) -> int:
    return keys.size("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def head_count(keys: Keys) -> int:
    return keys.size("num_attention_heads", "n_head", "n_heads")


def of_type(layer_type: object, choices: Mapping[Any, T]) -> T:
    if not isinstance(layer_type, str | int | None) or layer_type not in choices:
        raise OptionError(f"it has layers of type {layer_type}, which the cost model does not cover")
    return choices[layer_type]


def grouped_attention(keys: Keys) -> Attention:
    heads = head_count(keys)
    kv_heads = keys.count(
        "num_key_value_heads", "num_kv_heads", "multi_query_group_num", "kv_n_heads", "num_attention_groups"
    )
    is_multi_query = keys.flag("multi_query") and not keys.flag("new_decoder_architecture")
    head_dim = keys.count("head_dim", "attention_head_dim", "kv_channels") or max(hidden_size(keys) // heads, 1)
    gate_dim = head_dim if keys.flag("attn_output_gate", "attention_output_gate") else 0
    kv_heads = 1 if is_multi_query else kv_heads or heads
    return Attention(heads, kv_heads, head_dim, value_dim=keys.count("v_head_dim"), gate_dim=gate_dim)


def latent_attention(keys: Keys) -> LatentAttention:
    return LatentAttention(
        heads=head_count(keys),
        q_rank=keys.count("q_lora_rank"),
        kv_rank=keys.size("kv_lora_rank"),
        nope_dim=keys.size("qk_nope_head_dim", default=128),
        rope_dim=keys.get(Count, "qk_rope_head_dim", default=64),
        value_dim=keys.size("v_head_dim", default=128),
        is_gated=keys.flag("mla_use_output_gate"),
    )


def windowed(keys: Keys, attention: Attention, *, is_chunked: bool = False) -> Attention:
    """A window that is switched off, or as long as the context, is full attention."""
    names = ("sliding_window", "attention_chunk_size")
    window = keys.count(*(reversed(names) if is_chunked else names))
    if keys.get(bool, "use_sliding_window", default=True) and 0 < window < declared_context(keys):
        return replace(attention, window=window, is_chunked=is_chunked)
    return attention


def attention_type(keys: Keys, index: int) -> Any:
    pattern, first_window = keys.get(int | str, "sliding_window_pattern", default=0), keys.count("max_window_layers")
    if listed := keys.entry(index, "layer_types"):
        return listed
    if keys.entry(index, "attn_type_list") == 0:  # as MiniMax-Text-01 marks them
        return "linear_attention"
    period = len(pattern) if isinstance(pattern, str) else pattern  # the last layer of each period is global
    is_local = (index + 1) % period if period > 0 else index >= first_window
    return "sliding_attention" if is_local else "full_attention"


def attention(keys: Keys, index: int) -> Attention | LatentAttention:
    if heads := keys.entry(index, "num_attention_heads_per_layer"):
        keys = keys.overlaid({"num_attention_heads": heads})
    grouped = grouped_attention(keys)
    choices: dict[str, Callable[[], Attention]] = {
        "full_attention": lambda: grouped,
        "attention": lambda: grouped,
        "sliding_attention": lambda: windowed(keys, grouped),
        "chunked_attention": lambda: windowed(keys, grouped, is_chunked=True),
    }
    kind = of_type(attention_type(keys, index), choices)()
    return latent_attention(keys) if keys.count("kv_lora_rank") else kind


def dense_mlp(keys: Keys) -> MLP:
    is_gated = keys.get(bool, "gated_mlp", default=True)
    names = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "ffn_hidden_size", "ffn_dim")
    width = keys.count(*names, "n_inner")
    if is_gated and not width:
        raise OptionError("config.json lacks intermediate_size")
    return MLP(width or 4 * hidden_size(keys), is_gated)


def expert_count(keys: Keys) -> int:
    return keys.count("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


def experts(keys: Keys) -> Experts:
    count = expert_count(keys)
    names = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")
    per_token = keys.count(*names, "moe_top_k", "moe_k", "moe_topk")
    if not 1 <= per_token <= count:
        raise OptionError(f"config.json has {count} experts, so num_experts_per_tok must be 1 to that")
    width = keys.count("moe_intermediate_size", "expert_intermediate_size")
    width = width or keys.size("intermediate_size", "ffn_hidden_size")
    shared_count = keys.count("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    shared_width = keys.count(
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"),
        *("share_expert_dim", "share_expert_dims"),
    )
    return Experts(
        *(count, per_token, width, shared_width or shared_count * width),
        is_gated=keys.get(bool, "gated_mlp", default=True),
        latent_dim=keys.count("moe_latent_size", "routed_expert_hidden_size"),
    )


def _has_experts(keys: Keys, index: int) -> bool:
    first = keys.count("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
    periods = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", "moe_layer_interval")
    period = keys.get(int | list[int], *periods, default=1)
    numbers = keys.get(list[int] | str, "moe_layers", "moe_layers_enum", default=None)
    dense_numbers = keys.get(list[int], "mlp_only_layers", default=[])
    if listed := keys.entry(index, "mlp_layer_types"):
        return of_type(listed, _HAS_EXPERTS)
    if isinstance(period, list):
        return bool(keys.entry(index, *periods))
    if numbers is not None:
        return str(index) in numbers.replace(" ", "").split(",") if isinstance(numbers, str) else index in numbers
    return index >= first and (index - first + 1) % max(period, 1) == 0 and index not in dense_numbers


def mlp(keys: Keys, index: int) -> MLP | Experts:
    return experts(keys) if expert_count(keys) > 1 and _has_experts(keys, index) else dense_mlp(keys)
