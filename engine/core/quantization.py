"""Where a checkpoint says that its weights are quantized. The simulator reads these, and the engine refuses them."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]

_KEYS = ("quantization_config", "compression_config", "quantization")  # of config.json; the last is MLX's
# Files beside config.json, each with the tool that writes it.
QUANTIZATION_FILES = {
    "quantization_config.json": "another tool",
    "quant_config.json": "AWQ",
    "quantize_config.json": "GPTQ",
    "hf_quant_config.json": "ModelOpt",
}


def quantization_keys(config: Json) -> dict[str, Any]:
    """Those that are set, in config.json itself or in the section of a multimodal model's language model."""
    sections = [section for section in (config.get("text_config"), config) if isinstance(section, Mapping)]
    return {key: section[key] for section in sections for key in _KEYS if section.get(key)}
