"""Result folders: where they go, and the facts of a run that its records do not hold."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from cbench.harness.errors import BadInput, CbenchError

FORMAT_VERSION = 1

INFO, JOURNAL, WORKLOAD, SUMMARY, REPORT = "run.json", "journal.bin", "workload.yaml", "summary.json", "report.html"
REQUESTS, STEPS, SAMPLES, HISTOGRAMS = "requests.parquet", "steps.parquet", "server_metrics.parquet", "latency.hlog"
ENGINE_LOG = "engine.log"

Status = Literal["running", "complete", "interrupted", "failed"]


class RunWarning(Struct, frozen=True):
    code: str
    message: str


class ClassInfo(Struct):
    limits_s: dict[str, float] = {}
    attainment: float | None = None
    tenant: str | None = None
    declared_rate_per_s: float | None = None


class RunInfo(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    started: str  # ISO 8601
    status: Status = "running"
    failure: str | None = None
    contract: dict[str, Any]
    classes: dict[str, ClassInfo]
    planned_requests: int | None = None
    offered_s: float | None = None  # None for closed loops and offline
    ended_s: float | None = None
    starved_after_s: float | None = None
    loop_lag_ms: dict[str, float] | None = None
    notices: list[RunWarning] = []


def check_unused(out: Path | None) -> None:
    try:
        if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"--out {out} already holds something, and results are never overwritten; name a new folder")
    except OSError as error:
        raise BadInput(f"--out {out} cannot be used: {error.strerror}") from error


def new_folder(out: Path | None, name: str) -> Path:
    check_unused(out)
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{slug(name)}"
    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
            return out
        Path("results").mkdir(exist_ok=True)
        for attempt in count(1):
            folder = Path("results", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise BadInput(
            f"the folder {out or 'results'} cannot be made: {error.strerror}; choose another --out"
        ) from error
    return folder


def slug(name: str) -> str:
    return re.sub(r"[^\w.=-]+", "-", name, flags=re.ASCII).strip("-.")[:80] or "run"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. The file takes its name only when it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise CbenchError(f"{path} cannot be written: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def write_json(path: Path, content: Any) -> None:
    """NaN and the infinities become null."""
    write_text(path, msgspec.json.format(msgspec.json.encode(content, enc_hook=_from_numpy)).decode() + "\n")


def _from_numpy(value: Any) -> Any:
    return value.tolist()


def read_json(path: Path) -> dict[str, Any]:
    """Refuses what a newer release wrote."""
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise BadInput(
            f"{path.parent} has format version {version}, and this cbench reads up to {FORMAT_VERSION}; upgrade cbench"
        )
    return content


def read_info(folder: Path) -> RunInfo:
    if (folder / SUMMARY).exists():
        with _unless_damaged():
            read_json(folder / SUMMARY)
    if not (folder / INFO).is_file():
        raise BadInput(
            f"{folder} is not a run folder: {f'it has no {INFO}' if folder.exists() else 'it does not exist'}"
        )
    try:
        return msgspec.convert(read_json(folder / INFO), RunInfo)
    except msgspec.ValidationError as error:
        raise BadInput(f"{folder / INFO} is damaged: {error}") from error


@contextmanager
def _unless_damaged() -> Iterator[None]:
    """A damaged summary can be rebuilt. One from a newer release must not be."""
    try:
        yield
    except BadInput as error:
        if error.__cause__ is None:
            raise
