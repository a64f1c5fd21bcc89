"""The encoders of images and sound. Text never passes them, but their weights take GPU memory."""

import math

from cbench.engine.core.quantization import Json
from cbench.engine.sim.model.checkpoints.keys import Keys, Ratio, Size

_SECTIONS = {"vision_config": "vision", "audio_config": "audio"}
_GATED_TOWERS = ("gemma4_vision", "pixtral")  # like all whose activation is SiLU
_CONFORMER_SQUARES = 24  # matrices of hidden × hidden in a layer: 16 in two MLPs, 5 in attention, 3 in the convolution


def read_towers(content: Json, text_hidden: int) -> tuple[int, list[str]]:
    """Their parameters, and a caveat for each tower whose shape is not given."""
    counts = {
        tower: _parameters(Keys(content[section], f"config.json's {section}"), text_hidden)
        for section, tower in _SECTIONS.items()
        if isinstance(content.get(section), dict)
    }
    caveats = [
        f"The weights of the {tower} tower are ignored, since config.json does not give its shape."
        for tower, count in counts.items()
        if not count
    ]
    return sum(counts.values()), caveats


def _parameters(tower: Keys, text_hidden: int) -> int:
    hidden = tower.count("vt_hidden_size", "embed_dim", "hidden_size", "width", "d_model")
    layers = tower.count("vt_num_hidden_layers", "num_hidden_layers", "depth", "layers", "encoder_layers")
    if tower.count("conv_kernel_size"):
        return layers * _CONFORMER_SQUARES * hidden**2
    width = tower.count("vt_intermediate_size", "intermediate_size", "encoder_ffn_dim")
    width = width or int(hidden * tower.get(Ratio, "mlp_ratio", default=0))
    if not (hidden and layers and width):
        return 0
    is_gated = tower.text("model_type") in _GATED_TOWERS or tower.text("hidden_act") == "silu"
    layer = hidden * (4 * (tower.count("qkv_hidden_size") or hidden) + (3 if is_gated else 2) * width)
    # A projector joins neighbouring patches in an MLP of two layers. Qwen3-VL has more, for its inner layers.
    side = tower.count("spatial_merge_size", "img_token_compression_config.spatial_merge_size")
    joined = hidden * math.prod(tower.get(list[Size], "merge_kernel_size", default=[side, side]))
    projectors = 1 + len(tower.get(list[int], "deepstack_visual_indexes", default=[]))
    return layers * layer + (projectors * joined * (joined + text_hidden) or hidden * text_hidden)
