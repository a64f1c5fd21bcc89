"""Finds a model's files. It needs no torch, so a wrong name is refused before anything heavy loads."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from cbench.engine.core.config import (
    DEFAULT_MODEL,
    DEPLOYMENT_OPTIONS,
    FLEET_OPTIONS,
    PREFILL_OPTIONS,
    SCALING_OPTIONS,
    EngineOptions,
    Trait,
    options_with,
)
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.quantization import QUANTIZATION_FILES
from cbench.engine.core.shape import BUILT_IN_SHAPES, ModelShape, shape_from_config
from cbench.engine.core.wording import flag

_TOKENIZER_FILES = ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
# Files beside config.json which mean that the tensors are not the model's weights as they stand.
_UNQUANTIZED = "which the engine cannot run; use the model's unquantized checkpoint"
_UNSUPPORTED_FILES = {
    **{name: f"weights quantized with {tool}, {_UNQUANTIZED}" for name, tool in QUANTIZATION_FILES.items()},
    "adapter_config.json": "a LoRA adapter, which the engine cannot apply; merge it into the weights first",
}
_NO_DOWNLOAD = f"To run without a download, add --random-weights with a built-in --model: {', '.join(BUILT_IN_SHAPES)}"


@dataclass(frozen=True)
class Checkpoint:
    shape: ModelShape
    folder: str | None = None  # None for a built-in shape
    stop_ids: tuple[int, ...] = ()


def find_shape(model: str) -> ModelShape:
    """The shape alone, which costs at most the download of config.json."""
    if shape := BUILT_IN_SHAPES.get("smollm2-135m" if model == DEFAULT_MODEL else model):
        return shape
    return _read_shape(config_folder(model))


def find_checkpoint(options: EngineOptions) -> Checkpoint:
    """Downloads what is missing, and the weights only once the architecture is known to be supported."""
    if scaling := options.changed(SCALING_OPTIONS):
        raise OptionError(f"{flag(scaling[0])} is for a simulated fleet; add --simulate")
    if options.changed(FLEET_OPTIONS):
        flags = " and ".join(flag(name) for name in FLEET_OPTIONS if name not in SCALING_OPTIONS)
        raise OptionError(f"{flags} need --simulate; for real replicas, start each and repeat --url")
    if simulated := options.changed([*DEPLOYMENT_OPTIONS, *PREFILL_OPTIONS, *options_with(Trait.SIMULATED_ONLY)]):
        raise OptionError(
            f"{flag(simulated[0])} has no effect on the bundled engine; it goes with a simulated GPU: --simulate h100"
        )
    model = options.model
    if options.random_weights and (model in BUILT_IN_SHAPES or model == DEFAULT_MODEL):
        return Checkpoint(_limit_context(find_shape(model), options))
    if model in BUILT_IN_SHAPES and not Path(model).is_dir():
        raise OptionError(f"--model {model} is a built-in shape, which has no weights; add --random-weights")
    folder = config_folder(model)
    shape = _limit_context(_read_shape(folder), options)
    if options.random_weights:
        folder = _folder_with(model, _TOKENIZER_FILES)
    else:
        _refuse_modified_weights(folder)
        folder = _folder_with(model, _TOKENIZER_FILES + _WEIGHT_FILES, show_progress=not weight_files(folder))
        if not weight_files(folder):
            raise OptionError(f"--model {model} has no model*.safetensors file; convert it, or add --random-weights")
    stop_ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        ids = read_json(folder / name).get("eos_token_id")
        stop_ids.update([ids] if isinstance(ids, int) else ids or ())
    return Checkpoint(shape, str(folder), tuple(sorted(stop_ids)))


def weight_files(folder: Path) -> list[Path]:
    """As transformers chooses them, so that other variants and stale shards in the folder are not mixed in."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    weight_map = read_json(folder / "model.safetensors.index.json").get("weight_map")
    files = sorted(folder.glob("model*.safetensors"))
    return [file for file in files if file.name in weight_map.values()] if isinstance(weight_map, dict) else files


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as empty."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise OptionError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise OptionError(f"{path} must hold a JSON object")
    return content


def config_folder(model: str) -> Path:
    """The folder that holds the model's config.json. Only configuration files are downloaded."""
    folder = _folder_with(model, ["config.json", *_UNSUPPORTED_FILES])
    if not (folder / "config.json").exists():
        raise OptionError(f"--model: {folder} has no config.json; give the folder of a Hugging Face checkpoint")
    return folder


def _read_shape(folder: Path) -> ModelShape:
    path = folder / "config.json"
    try:
        shape = msgspec.convert(asdict(shape_from_config(read_json(path))), ModelShape)
    except KeyError as error:
        raise OptionError(f"{path} lacks the field {error}") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise OptionError(f"{path} has a field with an invalid value: {error}") from error
    sizes = (shape.vocab, shape.hidden, shape.intermediate, shape.layers, shape.heads, shape.kv_heads, shape.head_dim)
    if min(*sizes, shape.max_context) < 1 or shape.heads % shape.kv_heads or shape.head_dim % 2:
        raise OptionError(f"{path}: sizes must be positive, head_dim even, and the heads a multiple of the KV heads")
    return shape


def _limit_context(shape: ModelShape, options: EngineOptions) -> ModelShape:
    return replace(shape, max_context=options.context_limit(shape.max_context))


def _refuse_modified_weights(folder: Path) -> None:
    for name, meaning in _UNSUPPORTED_FILES.items():
        if (folder / name).exists():
            raise OptionError(f"{folder / name} marks {meaning}")


def _folder_with(model: str, patterns: list[str], *, show_progress: bool = False) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or model.startswith(("/", ".", "~")):
        raise OptionError(f"--model {model} is not a folder; give the folder that holds config.json")

    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})

    try:
        folder = Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=None if show_progress else Silent))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise OptionError(
            f"--model {model} is no folder, built-in shape or hub model that you can read; "
            f"check the name, and set HF_TOKEN if the model is gated. {_NO_DOWNLOAD}"
        ) from error
    except Exception as error:  # the hub's client passes on the errors of its transports, which share no base
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise EngineError(f"could not download {model}: {reason}. {_NO_DOWNLOAD}") from error
    return folder
