"""Which model a logged server ran. Its path is often one that only the server's machine has."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cbench.engine.core.errors import EngineError
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS, hub_name
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.models import Architecture

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_CACHED_NAME = re.compile(r"models--([\w.-]+?)--([\w.-]+)")  # a folder of Hugging Face's cache
_LAST_PARTS = 3  # of a path, as in /models/Qwen3-8B/v2/weights
# By a part of the server's name for a method. Others, such as compressed-tensors, hold several formats.
_FORMATS = {"mxfp4": "mxfp4", "fp4": "fp4", "fp8": "fp8", "int8": "int8", "awq": "int4", "gptq": "int4"}


@dataclass(frozen=True)
class LoggedModel:
    name: str  # as --model takes it
    architecture: Architecture
    is_guess: bool = False  # from a name that the server's owner chose


def find_logged_model(names: Sequence[str]) -> LoggedModel | None:
    """`names` has the server's path or hub name, and then the names under which it served the model."""
    if not names:
        return None
    cached = _CACHED_NAME.search(names[0])
    if model := _opened("/".join(cached.groups()) if cached and not _is_folder(names[0]) else names[0]):
        return model
    parts = [*reversed(re.split(r"[/\\]", shown_path(names[0]))[-_LAST_PARTS:])]
    for name in (*parts, *(served.rpartition("/")[2] for served in names[1:])):
        if built_in := _built_in(name):
            return LoggedModel(built_in, BUILT_IN_MODELS[built_in], is_guess=True)
    served = (_opened(name) for name in names[1:] if name != names[0] and _HUB_NAME.fullmatch(name))
    return next((LoggedModel(model.name, model.architecture, is_guess=True) for model in served if model), None)


def shown_path(path: str) -> str:
    """A URL may hold credentials before its host or after its path."""
    return re.sub(r"(?<=://).*@|[?#].*", "", path).rstrip("/\\")[:200]


def is_same_model(logged: LoggedModel, name: str) -> bool:
    """A model has many names, so their shapes decide. A guess says nothing of the checkpoint's format."""
    ours, theirs = find_architecture(name), logged.architecture
    has_same_shape = all(getattr(ours, size) == getattr(theirs, size) for size in ("vocab", "hidden", "layers"))
    return has_same_shape and (logged.is_guess or ours.quantization == theirs.quantization)


def quantization_of(method: str) -> str | None:
    return next((name for part, name in _FORMATS.items() if part in method), None)


def _is_folder(name: str) -> bool:
    with suppress(OSError, ValueError):
        return (Path(name) / "config.json").is_file()
    return False


def _opened(name: str) -> LoggedModel | None:
    """A built-in model needs no download, and no token where the hub's is gated."""
    if not _is_folder(name):
        if not _HUB_NAME.fullmatch(name):
            return None
        name = next((key for key in BUILT_IN_MODELS if hub_name(key).lower() == name.lower()), name)
    with suppress(EngineError, OSError):
        return LoggedModel(name, find_architecture(name))
    return None


def _built_in(name: str) -> str | None:
    """Llama-3.1-8B-Instruct, meta-llama_Llama-3.1-8B-Instruct and Meta-Llama-3.1-8B name one model."""

    def plain(text: str) -> str:
        return re.sub(r"[^a-z\d]", "", text.lower()).removeprefix("meta").removesuffix("instruct")

    def spellings(key: str) -> set[str]:
        return set(map(plain, (key, hub_name(key), hub_name(key).rpartition("/")[2])))

    return next((key for key in BUILT_IN_MODELS if key != "tiny" and plain(name) in spellings(key)), None)
