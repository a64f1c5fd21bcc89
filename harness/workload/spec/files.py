"""Finds, reads and writes workload files."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.workload.spec.overrides import Overrides, with_rate
from cbench.harness.workload.spec.validation import validate
from cbench.harness.workload.spec.workload import FORMAT_VERSION, Workload
from cbench.harness.workload.spec.yaml_text import MAX_CHARACTERS, dump_yaml, parse_yaml
from cbench.harness.workload.traces.encoding import open_bytes, open_text

_FILE_KEYS = ("trace", "lengths", "prompts")
_FIRST_KEYS = ("format_version", "name", "seed", "duration", "requests", "min_requests", "warmup")
_A_KEY = re.compile(rf"""(^|[{{,])\s*["']?({"|".join(Workload.model_fields)})["']?\s*:""", re.MULTILINE)


def shipped_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("cbench.workloads"))).glob("*.yaml"))}


def find_workload(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_workloads()
    stem = name.removesuffix(".yaml")
    for candidate in (path, Path(f"{path}.yaml"), shipped.get(stem)):
        try:
            if candidate and candidate.is_file():
                return candidate
        except OSError as error:
            raise BadInput(f"{name} cannot be read: {error.strerror}") from error
    if path.is_dir():
        raise BadInput(f"{name} is a folder; give a workload or trace file, or repeat a run with --like {name}")
    raise BadInput(f"{name} is neither a file nor a shipped workload; {suggestion(stem, shipped)}")


def load_workload(name: str, overrides: Overrides | None = None) -> Workload:
    """`name` is a workload file, a trace file or a shipped workload."""
    path = find_workload(name)
    content: dict[str, Any] = _read(path) if _is_workload(path) else {"trace": {"path": path.name}}
    content.setdefault("name", path.name.split(".")[0] or "workload")
    _anchor_paths(content, path.parent)
    return workload_from(content, str(path), overrides)


def workload_from(content: dict[str, Any], source: str, overrides: Overrides | None = None) -> Workload:
    overrides = overrides or Overrides()
    changed = Overrides(rate=overrides.rate) != overrides
    overrides.apply(content)
    _anchor_paths(content, Path())
    workload = validate(Workload, content, f"{source}, with the command line's changes" if changed else source)
    return workload if overrides.rate is None else with_rate(workload, overrides.rate)


def dump_workload(workload: Workload) -> str:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "name": workload.name, "seed": workload.seed}
    content |= workload.model_dump(exclude_unset=True, exclude_none=True)
    for own, dumped in zip(workload.classes or (), content.get("classes", ()), strict=True):
        dumped |= {key: None for key in own.model_fields_set if getattr(own, key) is None}  # it opts out of a default
    return dump_yaml({key: content[key] for key in _FIRST_KEYS if key in content} | content)


def _is_workload(path: Path) -> bool:
    if path.suffix.lower() in (".yaml", ".yml"):
        return True
    with open_bytes(path) as file:
        if file.read(4) == b"PAR1":
            return False
    with open_text(path) as text:
        head = text.read(4096)
    is_rows = head.lstrip().startswith("[") or re.search(r"\}\s*\n\s*\{", head)
    return not is_rows and len({match[2] for match in _A_KEY.finditer(head)}) >= 2


def _read(path: Path) -> dict[str, Any]:
    with open_text(path) as text:
        content = parse_yaml(text.read(MAX_CHARACTERS + 1), str(path))
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds no workload; it needs keys such as duration, arrival and prompt_tokens")
    return content


def _anchor_paths(content: dict[str, Any], folder: Path) -> None:
    """Absolute paths let the resolved workload be run from anywhere."""
    classes = content["classes"] if isinstance(content.get("classes"), list) else []
    for section in filter(lambda section: isinstance(section, dict), [content, *classes]):
        for key in _FILE_KEYS:
            source = {"path": section[key]} if isinstance(section.get(key), str) else section.get(key)
            if isinstance(source, dict) and isinstance(path := source.get("path"), str) and "\0" not in path:
                section[key] = source | {"path": str((folder / Path(path).expanduser()).absolute())}
