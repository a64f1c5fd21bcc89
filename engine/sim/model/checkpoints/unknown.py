"""Notices what a config.json describes that no reader understood."""

import re
from typing import Any

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.model.checkpoints.keys import Keys

# Kinds of layer that some families have and cbench does not read, and how the keys that give them away begin.
_UNREAD_KINDS = {
    "state-space (Mamba) layers": ("mamba_", "ssm_", "hybrid_override_pattern", "state_size", "conv_kernel"),
    "linear attention": ("linear_attn", "linear_num_", "linear_conv", "full_attention_interval", "layer_group_size"),
    "recurrent or convolutional layers": ("lru_width", "conv_L_cache", "attention_hidden_size"),
    "sparse or compressed attention": ("index_topk", "compress_ratios", "sparse_attention_config"),
    "an encoder": ("is_encoder_decoder", "encoder_layers", "num_decoder_layers", "type_vocab_size"),
    "layers of differing shapes": ("block_configs", "ffn_multipliers", "global_head_dim", "swa_num_", "swa_head_dim"),
    "layers that share a KV cache": ("num_kv_shared_layers", "use_cla"),
    "experts that compute nothing": ("zero_expert_num",),
}
# Whatever a new kind of layer is called, its keys must count its heads, size its state or say which layers have it.
_OF_A_LAYER = re.compile(r"(^|_)(heads?|state|kernel|conv|rank|mixer|pattern|layers|layer_(types?|ids|indices))(_|$)")
_OF_A_SHAPE = re.compile(r"(^|_)(dim|size|width|experts?|moe|attn|attention|window|kv|layer|ffn|mlp|gated?)(_|$)")
# Keys that change neither a layer's weights nor its cache: of training, positions, norms, routing, drafts or images.
_HARMLESS = re.compile(
    r"drop|eps|norm|bias|init|loss|rope|rotary|scal(e|ing|ar)|softcap|multiplier|token|router|implementation|act$"
    r"|mtp|nextn|vision|image|video|audio|projector|^mm_|^output_|^chunk_size_feed_forward|ngram_size|^ep_size"
    r"|^qk_head_dim$"
)


def refuse_foreign_kinds(keys: Keys) -> None:
    """Call it once the family's reader has asked for all that it knows."""
    for kind, prefixes in _UNREAD_KINDS.items():
        if names := [name for name in _unexplained(keys) if name.startswith(prefixes)]:
            raise OptionError(f"it has {kind} ({names[0]} in config.json), which cbench does not read in this family")


def check_unknown_family(keys: Keys) -> list[str]:
    """Refuses keys that describe a kind of layer, and returns caveats for the rest.

    A file with no `model_type` was written by hand, and is taken at its word.
    """
    model_type, unexplained = keys.text("model_type"), _unexplained(keys)
    if "ForMaskedLM" in str(keys.get(Any, "architectures", default="")):
        raise OptionError("it is an encoder (architectures in config.json), which generates no tokens")
    sized = [name for name, value in unexplained.items() if not isinstance(value, bool | float)]
    if names := list(filter(_OF_A_LAYER.search, sized)):
        raise OptionError(f"it has a kind of layer that cbench does not know ({', '.join(names)} in config.json)")
    names = list(filter(_OF_A_SHAPE.search, unexplained))
    unknown = f"cbench does not know the family {model_type}, and reads it as a plain transformer."
    ignored = f"These keys of config.json are ignored: {', '.join(names)}."
    return [caveat for caveat, applies in ((unknown, model_type), (ignored, names)) if applies]


def _unexplained(keys: Keys) -> dict[str, Any]:
    return {name: value for name, value in keys.unread().items() if not _HARMLESS.search(name)}
