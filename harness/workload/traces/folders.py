"""Recognises a folder that holds one dataset or trace, and opens its files."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cbench.harness.errors import BadInput
from cbench.harness.workload.traces.agents import agent_format, files_of, json_items

NOT_A_TRACE = "is a folder, and not one of Weka's or aiperf's traces or a saved Hugging Face dataset"
_POOL_KEYS = re.compile(r"(text|image|audio|video)s?|type")


class Folder(NamedTuple):
    kind: Literal["agents", "shards", "captures", "sessions", "pools"]
    files: list[Path]


def open_folder(path: Path) -> Folder | None:
    """None unless it is a folder that can be read."""
    if not path.is_dir():
        return None
    if agent_format(path):
        return Folder("agents", files_of(path))
    if (path / "dataset_dict.json").is_file():
        splits = sorted(state.parent for state in path.glob("*/state.json"))
        if len(splits) > 1:
            names = ", ".join(split.name for split in splits)
            raise BadInput(f"{path} has the splits {names}; give the folder of one, like {splits[0]}")
        path = splits[0] if splits else path
    if (path / "state.json").is_file() and (shards := sorted(path.glob("data-*.arrow"))):
        return Folder("shards", shards)
    files = [file for file in files_of(path) if ".jsonl" in file.name.lower() and file.is_file()]
    if "messages" in (keys := _first_keys(files)):
        return Folder("sessions", files)
    if keys and all(map(_POOL_KEYS.fullmatch, keys)):
        return Folder("pools", files)
    nested = path.rglob("[!.]*.jsonl")  # SageMaker makes a folder for each hour
    first = list(islice(nested, 1))
    return Folder("captures", sorted([*first, *nested])) if "captureData" in _first_keys(first) else None


def _first_keys(files: list[Path]) -> list[str]:
    return next((list(row) for file in files for _, row in json_items(file, []) if isinstance(row, dict)), [])


def folder_rows(folder: Folder, path: Path, notes: list[str]) -> Iterator[tuple[str, object]]:
    """Each row with its place. A line that cannot be parsed is None."""
    pools = []
    for file in folder.files:
        name, skipped = str(file.relative_to(path)), list[str]()
        rows = [(place.replace(str(file), name, 1), row) for place, row in json_items(file, skipped)]
        yield from ((f"{name}: {line}", None) for line in skipped)
        if folder.kind == "pools":
            yield from ((place, None) for place, row in rows if not isinstance(row, dict))
            pools.append([(place, row) for place, row in rows if isinstance(row, dict)])
        elif folder.kind == "sessions":
            yield from ((place, {"session_id": name, "payload": row}) for place, row in rows)
        else:
            yield from rows
    if len(pools := [pool for pool in pools if pool]) > 1:
        notes.append(f"a prompt joins a row from each of its {len(pools)} files, in order, and shorter files repeat")
    longest = max(pools, key=len, default=[])
    for number, (place, _) in enumerate(longest):
        yield place, _joined([pool[number % len(pool)][1] for pool in pools])


def _joined(rows: list[dict[str, Any]]) -> dict[str, object]:
    others = {key: value for row in rows for key, value in row.items() if key not in ("text", "texts")}
    return others | {"texts": [row.get("text") or row.get("texts") for row in rows]}
