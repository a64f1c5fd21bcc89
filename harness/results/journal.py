"""journal.bin: records appended as the run goes, so that a crash loses only the last of them.

Each record is a frame of its own: a marker, the payload's length and CRC-32, then the payload. After damage the reader
resumes at the next marker. The first frame is a header that is rewritten in place, which works even on a full disk.
"""

import fcntl
import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import msgspec

from cbench.harness.errors import CbenchError
from cbench.harness.results.records import Record, RecordBatch

_MARKER = b"\xc1cbj"  # MessagePack never uses 0xc1 as a type byte
_FRAME = struct.Struct(">4sII")
_HEADER = struct.Struct(">QI")  # the file's size when it was closed (0 until then), and the errno of a failed write
_LENGTH_BYTES = 4
_UNFRAMED_BATCH = re.compile(rb"(?s).{4}[\x81-\x8f]\xa5now_s")  # a length, then a map whose first key is now_s

_encode_into = msgspec.msgpack.Encoder().encode_into
_decode_batch = msgspec.msgpack.Decoder(RecordBatch).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode

# A payload's first byte says what it holds.
_HEADER_KIND, _BATCH, _BEGUN, _RECORD = b"H", b"S", b"B", b"R"
_DECODERS: dict[bytes, Callable[[bytes], RecordBatch]] = {
    _BATCH: _decode_batch,
    _BEGUN: lambda body: RecordBatch(0.0, begun=[_decode_record(body)]),
    _RECORD: lambda body: RecordBatch(0.0, records=[_decode_record(body)]),
}


def _add_frame(frames: bytearray, kind: bytes, content: object) -> None:
    """Encodes in place, since a simulation writes a hundred megabytes in seconds."""
    start, payload_start = len(frames), len(frames) + _FRAME.size
    frames += bytes(_FRAME.size) + kind
    if isinstance(content, bytes):
        frames += content
    else:
        _encode_into(content, frames, -1)
    with memoryview(frames)[payload_start:] as payload:
        _FRAME.pack_into(frames, start, _MARKER, len(payload), zlib.crc32(payload))


class Journal:
    """The writer. It holds a lock on the file until it is closed."""

    def __init__(self, path: Path) -> None:
        self._errno = 0
        try:
            self._file = path.open("xb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._write(self._header(closed_size=0))
        except OSError as error:
            raise CbenchError(f"{path} cannot be written: {error.strerror}") from error

    def append(self, batch: RecordBatch) -> None:
        frames = bytearray()
        _add_frame(frames, _BATCH, msgspec.structs.replace(batch, records=[], begun=[]))
        for kind, records in ((_BEGUN, batch.begun), (_RECORD, batch.records)):
            for record in records:
                _add_frame(frames, kind, record)
        try:
            self._write(frames)
        except OSError as error:
            self._errno = error.errno or 0
            raise

    def close(self) -> None:
        with self._file, suppress(OSError):
            os.pwrite(self._file.fileno(), self._header(closed_size=self._file.tell()), 0)

    def _header(self, closed_size: int) -> bytearray:
        frame = bytearray()
        _add_frame(frame, _HEADER_KIND, _HEADER.pack(closed_size, self._errno))
        return frame

    def _write(self, data: bytearray) -> None:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]


class JournalReader:
    """Iterates over what can be read. The attributes are final once the iteration ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = self.unread_bytes = path.stat().st_size
        self.has_checksums = False
        self.closed_size = 0  # 0 if the writer never closed it
        self.write_error: str | None = None

    @property
    def is_truncated(self) -> bool:
        return self.size < self.closed_size

    def __iter__(self) -> Iterator[RecordBatch]:
        if not self.size:
            return
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield from self._read_frames(data)
            if not self.has_checksums:
                yield from self._read_unframed(data)

    def _read_frames(self, data: mmap.mmap) -> Iterator[RecordBatch]:
        start = data.find(_MARKER, 0)
        while 0 <= start <= self.size - _FRAME.size:
            _, length, checksum = _FRAME.unpack_from(data, start)
            end = start + _FRAME.size + length
            payload = data[start + _FRAME.size : end] if end <= self.size else b""
            if not payload or zlib.crc32(payload) != checksum:
                start = data.find(_MARKER, start + 1)
                continue
            self.has_checksums = True
            self.unread_bytes -= end - start
            kind, body = payload[:1], payload[1:]
            if kind == _HEADER_KIND:
                self.closed_size, errno = _HEADER.unpack(body)
                self.write_error = os.strerror(errno) if errno else None
            else:
                yield _DECODERS[kind](body)
            start = data.find(_MARKER, end)

    def _read_unframed(self, data: mmap.mmap) -> Iterator[RecordBatch]:
        """cbench 0.1 wrote length-prefixed batches with no checksums, so there damage costs a whole batch."""
        position = 0
        while match := _UNFRAMED_BATCH.search(data, position):
            body_start = match.start() + _LENGTH_BYTES
            end = body_start + int.from_bytes(data[match.start() : body_start])
            try:
                batch = _decode_batch(data[body_start:end])
            except (msgspec.DecodeError, UnicodeDecodeError):
                position = match.end()
                continue
            position = end if end <= self.size else match.end()
            if _is_valid_step_log(batch.steps):
                self.unread_bytes -= min(end, self.size) - match.start()
                yield batch


def _is_valid_step_log(columns: dict[str, Sequence[Any]]) -> bool:
    def is_valid(name: str, value: object) -> bool:
        if name == "blocked_by":
            return isinstance(value, str)
        return type(value) in (int, float) and -(2**53) < cast(float, value) < 2**53

    lengths = {len(column) for column in columns.values()}
    return len(lengths) <= 1 and all(is_valid(name, value) for name in columns for value in columns[name])


def is_being_written(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
