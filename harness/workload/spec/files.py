"""Finds, reads and writes workload files."""

import os
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.workload.spec.overrides import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, Overrides, class_sections
from cbench.harness.workload.spec.validation import validate
from cbench.harness.workload.spec.workload import FORMAT_VERSION, Workload
from cbench.harness.workload.spec.yaml_text import MAX_VALUES, dump_yaml, parse_yaml
from cbench.harness.workload.traces.agents import agent_format
from cbench.harness.workload.traces.encoding import binary_format, open_text
from cbench.harness.workload.traces.folders import NOT_A_TRACE, open_folder

DEFAULT_WORKLOAD = "chat"
MAX_CHARACTERS = 100_000
_STORED_FACTOR = 100  # a stored workload has its aliases, shorthands and defaults written out
_FILE_KEYS = ("trace", "lengths", "prompts")
_FIRST_KEYS = (
    "format_version",
    "name",
    "seed",
    "duration",
    "requests",
    "min_requests",
    "exact_rate",
    "warmup",
    "start",
)
_KEY = re.compile(r"""(?:^|[{,])\s*["']?(\w+)["']?\s*:""", re.MULTILINE)
_LOAD_KEYS = {"arrival", "classes", "trace", "lengths", "prompts", "prompt_tokens", "output_tokens", "requests", "slo"}
_REQUEST_KEYS = {"messages", "role", "custom_id", "max_tokens"}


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
    if open_folder(path):
        return path.absolute() if path.name in ("", "..") else path
    if path.is_dir():
        raise BadInput(f"{name} {NOT_A_TRACE}; give a workload or trace file, or repeat a run with --like {name}")
    raise BadInput(f"{name} is neither a file nor a shipped workload; {suggestion(stem, shipped)}")


def load_workload(name: str | None, overrides: Overrides | None = None) -> Workload:
    """`name` is a workload file, a trace or a shipped workload. Without one, the overrides may describe the load."""
    if name is None and overrides and overrides.needs_no_file:
        return workload_from(overrides.fixed_lengths(), "the workload", overrides)
    path = find_workload(name or DEFAULT_WORKLOAD)
    content = _read(path) if _is_workload(path) else _around(path, overrides or Overrides())
    _default_exact_rate(content)
    content.setdefault("name", path.name.split(".")[0] or "workload")
    _anchor_paths(content, path.parent)
    return workload_from(content, str(path), overrides)


def workload_from(content: dict[str, object], source: str, overrides: Overrides | None = None) -> Workload:
    overrides = overrides or Overrides()
    _default_exact_rate(content)
    overrides.apply(content)
    if overrides.tokenizer:
        for file in _file_sections(content):
            file["tokenizer"] = overrides.tokenizer
    if overrides.verbatim:
        files = list(_file_sections(content, ("trace", "prompts")))
        if not files:
            raise BadInput("--verbatim sends the rows of a file of requests; name one with --workload")
        for file in files:
            file["verbatim"] = True
    _anchor_paths(content, Path())
    source += ", with the command line's changes" if overrides.changes_keys else ""
    return overrides.apply_load(validate(Workload, content, source))


def dump_workload(workload: Workload) -> str:
    content: dict[str, object] = {"format_version": FORMAT_VERSION, "name": workload.name, "seed": workload.seed}
    if workload.exact_rate is not None:
        content["exact_rate"] = workload.exact_rate
    content |= workload.model_dump(exclude_unset=True, exclude_none=True)
    for traffic, section in zip(workload.classes or (), class_sections(content), strict=True):
        # A class's null opts out of a default.
        section |= {key: None for key in sorted(traffic.model_fields_set) if getattr(traffic, key) is None}
    return dump_yaml({key: content[key] for key in _FIRST_KEYS if key in content} | content)


def _is_workload(path: Path) -> bool:
    if path.suffix.lower() in (".yaml", ".yml"):
        return True
    if path.is_dir() or binary_format(path):
        return False
    with open_text(path) as text:
        head = text.read(4096)
    is_rows = head.lstrip().startswith("[") or re.search(r"\}\s*\n\s*\{", head)
    keys = set(_KEY.findall(head))
    has_keys = len(keys & Workload.model_fields.keys()) >= 2 and keys & {*_LOAD_KEYS, "duration"}
    is_request = keys & _REQUEST_KEYS and not keys & _LOAD_KEYS  # it may have a model, tools and a seed too
    is_record = keys & {"spans", "span_id", "trace_id", "payloads", "usage"}
    return bool(has_keys) and not (is_rows or is_request or is_record or agent_format(path))


def _around(path: Path, overrides: Overrides) -> dict[str, object]:
    """The workload for a file that is a trace, or a curve."""
    from cbench.harness.workload.traces.rate_series import is_plainly_rates  # pyarrow is slow to import

    if any("trace." in str(setting) for setting in overrides.settings) or not is_plainly_rates(path):
        return {"trace": {"path": path.name}}
    if overrides.input_len is None and overrides.output_len is None:
        raise BadInput(
            f"{path} has rates, and no lengths; add --input-len {DEFAULT_INPUT_LEN} --output-len {DEFAULT_OUTPUT_LEN}, "
            f"or give a workload such as chat with --set arrival.rates={path}"
        )
    return {"arrival": {"rates": path.name}, "prompt_tokens": DEFAULT_INPUT_LEN, "output_tokens": DEFAULT_OUTPUT_LEN}


def _read(path: Path) -> dict[str, object]:
    factor = _STORED_FACTOR if path.with_name("run.json").is_file() else 1
    with open_text(path) as file:
        text = file.read(factor * MAX_CHARACTERS + 1)
    if len(text) > factor * MAX_CHARACTERS:
        raise BadInput(
            f"{path} is longer than {factor * MAX_CHARACTERS:,} characters; put long lists of lengths in a trace"
        )
    content = parse_yaml(text, str(path), factor * MAX_VALUES)
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds no workload; it needs keys such as duration, arrival and prompt_tokens")
    return content


def _default_exact_rate(content: dict[str, object]) -> None:
    """Every stored workload has these three keys, and one without `exact_rate` was run with independent gaps."""
    is_stored = {"format_version", "name", "seed"} <= set(content)
    content.setdefault("exact_rate", None if is_stored else True)


def _file_sections(content: dict[str, object], keys: Sequence[str] = _FILE_KEYS) -> Iterator[dict[str, object]]:
    """Each `trace`, `lengths` and `prompts` in its long form, copied so that it can be changed."""
    for section in (content, *class_sections(content)):
        for key in keys:
            given = section.get(key)
            if isinstance(given, str | dict):
                file: dict[str, object] = {"path": given} if isinstance(given, str) else dict(given)
                section[key] = file
                yield file


def _anchor_paths(content: dict[str, object], folder: Path) -> None:
    """Absolute paths let the resolved workload be run from anywhere."""
    files = list(_file_sections(content))
    places = [(section, key) for section in (content, *class_sections(content)) for key in ("tools", "json_schema")]
    for section in (content, *class_sections(content)):
        if isinstance(arrival := section.get("arrival"), dict):
            section["arrival"] = arrival = dict(arrival)  # it may be a YAML alias, which other sections share
            places.append((arrival, "rates"))
    for section, key in [*places, *((file, "path") for file in files)]:
        if isinstance(path := section.get(key), str) and path and "\0" not in path:
            section[key] = str((folder / Path(path).expanduser()).absolute())
    for file in files:
        if isinstance(tokenizer := file.get("tokenizer"), str):
            file["tokenizer"] = _absolute_if_local(tokenizer, folder)


def _absolute_if_local(tokenizer: str, folder: Path) -> str:
    path = folder / Path(tokenizer).expanduser()
    return str(path.absolute()) if os.path.exists(path) else tokenizer  # noqa: PTH110 (it never raises)
