"""Batches appended as the run goes, so that a crash loses only the last of them."""

import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from cbench.harness.results.records import RecordBatch

_HEADER = 4
_decode = msgspec.msgpack.Decoder(RecordBatch).decode


def pack(batch: RecordBatch) -> bytes:
    body = msgspec.msgpack.encode(batch)
    return len(body).to_bytes(_HEADER) + body


def unpack(file: IO[bytes]) -> Iterator[RecordBatch]:
    """Ends quietly at a batch that was cut short."""
    while size := int.from_bytes(file.read(_HEADER)):
        try:
            yield _decode(file.read(size))
        except msgspec.DecodeError:
            return


class Journal:
    """It is locked for as long as its writer lives."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def append(self, batch: RecordBatch) -> None:
        data = memoryview(pack(batch))
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()


def is_being_written(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
