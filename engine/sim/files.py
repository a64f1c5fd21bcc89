"""Reads the file that --simulate names: a cost profile, or a GPU's data sheet."""

import json
from pathlib import Path

from pydantic import ValidationError

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.cost.profile import FORMAT_VERSION, Profile
from cbench.engine.sim.model.hardware import GPU

MAX_FILE_BYTES = 1 << 18
_EXAMPLES = {
    Profile: 'the smallest profile is {"step_ms": 10}',
    GPU: "a GPU needs name, memory_mib, memory_gb_per_s and bf16_tflops",
}


def read_simulated(path: Path) -> Profile | GPU:
    content = _load(path)
    fields = content if isinstance(content, dict) else {}
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise OptionError(f"{path} has format version {version}, and this cbench reads {FORMAT_VERSION}; upgrade it")
    kind = GPU if "step_ms" not in fields and fields.keys() & GPU.model_fields.keys() else Profile
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        field, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = "unknown key" if "." in field else f"unknown key; the keys are {', '.join(kind.model_fields)}"
        raise OptionError(": ".join(filter(None, [str(path), field, f"{problem}; {_EXAMPLES[kind]}"]))) from error


def _load(path: Path) -> object:
    import yaml  # a GPU that is simulated by name need not wait for it

    if path.stat().st_size > MAX_FILE_BYTES:
        raise OptionError(f"{path} is larger than {MAX_FILE_BYTES >> 10} KiB, so it is no cost profile or GPU file")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    try:
        return yaml.safe_load(path.read_bytes()) if is_yaml else json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        problem = f"{path} cannot be read as YAML" if is_yaml else f"{path} cannot be read as JSON"
        raise OptionError(f"{problem}: {error}; {_EXAMPLES[GPU if is_yaml else Profile]}") from error
