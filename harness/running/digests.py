"""Digests of a run's inputs, which tell an edited file from the one that had its name before."""

import hashlib
import os
from functools import cache
from pathlib import Path

from cbench.harness.workload.spec.workload import Workload

_MAX_HASHED_BYTES = 1 << 24  # of a file in a folder; weights are told apart by their size


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def file_digest(name: str) -> str | None:
    """Of a file or a folder. None for a name that is neither."""
    path = Path(name).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it accepts a name that is too long
        files = [(file, file.stat().st_size) for file in sorted(path.iterdir()) if file.is_file()]
        return digest([size if size > _MAX_HASHED_BYTES else file_digest(str(file)) for file, size in files])
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    status = path.stat()
    return _contents_digest(path.absolute(), (status.st_size, status.st_mtime_ns))


@cache
def _contents_digest(path: Path, _version: tuple[int, int]) -> str:
    """A search makes many runs of one trace."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "blake2b").hexdigest()


def data_digest(workload: Workload) -> str | None:
    """Of its traces, datasets and curves. None if it reads no file."""
    sources = [
        source
        for traffic in workload.all_classes()
        for source in (traffic.rows and traffic.rows.path, traffic.arrival and traffic.arrival.rates)
    ]
    digests = [file_digest(source) for source in sources if isinstance(source, str)]
    return digest(digests) if any(digests) else None
