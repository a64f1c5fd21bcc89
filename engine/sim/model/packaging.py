"""What a server must know of a checkpoint beside its layers: its family, own code, drafter and image encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from cbench.engine.core.errors import OptionError


class ImageEncoder(BaseModel):
    """A vision transformer. Where config.json is silent, it is taken for ViT-L."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    layers: int = Field(24, ge=0, le=1 << 20, alias="num_hidden_layers")
    hidden: int = Field(1024, ge=0, le=1 << 20, validation_alias=AliasChoices("hidden_size", "vt_hidden_size"))


@dataclass(frozen=True)
class Images:
    """How a family turns images and video into tokens."""

    patches_per_token: int = 4
    item_tokens: int = 0  # of the largest image or video; 0 where it is not known to exceed a step
    is_indivisible: bool = False  # an item's tokens attend to each other, so one step must take them all


_QWEN_IMAGES = Images(item_tokens=16_384)  # assumed: 4,096 × 4,096 pixels
_IMAGES = {
    "gemma3": Images(16, 256, is_indivisible=True),
    "gemma4": Images(9, 2496, is_indivisible=True),
    "qwen3_5": _QWEN_IMAGES,
    "qwen3_5_moe": _QWEN_IMAGES,
}


@dataclass(frozen=True)
class Packaging:
    family: str = ""  # `model_type` in config.json
    has_own_code: bool = False  # which a server runs only with --trust-remote-code
    encoder: ImageEncoder | None = None
    has_mtp: bool = False  # layers for multi-token prediction, which a server loads only to speculate

    @property
    def images(self) -> Images:
        return _IMAGES.get(self.family, Images()) if self.encoder else Images()


PLAIN = Packaging()
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_UNDECLARED_MTP = ("qwen3_next", "mimo_v2_flash")  # their checkpoints have such layers, and config.json does not say


def read_packaging(config: Mapping[str, Any], language_model: Mapping[str, Any]) -> Packaging:
    vision = config.get("vision_config")
    try:
        given = (
            {key: value for key, value in vision.items() if isinstance(value, int)} if isinstance(vision, dict) else {}
        )
        encoder = ImageEncoder.model_validate(given) if vision else None
    except ValidationError as error:
        first = error.errors()[0]
        raise OptionError(f"vision_config.{first['loc'][0]} in config.json: {first['msg']}") from error
    family = str(config.get("model_type", ""))
    has_mtp = family in _UNDECLARED_MTP or any(map(language_model.get, _MTP_KEYS))
    return Packaging(family, bool(config.get("auto_map")), encoder, has_mtp)
