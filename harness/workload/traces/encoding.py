"""Opens a user's file as bytes or as text."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from cbench.harness.errors import BadInput

BinaryFormat = Literal["Parquet", "Arrow file", "Arrow stream", "SQLite", "HDF5", "zip", "tar"]

_SIGNATURES: dict[BinaryFormat, bytes] = {
    "Parquet": rb"PAR1",
    "Arrow file": rb"ARROW1\0",
    "Arrow stream": rb"\xff\xff\xff\xff",
    "SQLite": rb"SQLite format 3\0",
    "HDF5": rb"\x89HDF\r\n",
    "zip": rb"PK\x03\x04",
    "tar": rb"(?s).{257}ustar(\0|  \0)",
}
_HEAD_BYTES = 1 << 16
# No legacy code page is a candidate. Only the head is sampled, and its first accent may come later; and a UTF-8 file
# with a single bad byte fits no encoding. So such bytes are decoded one by one.
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("cbench.cp1252", _as_windows_1252)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Unpacks gzip. Whatever goes wrong while the file is read becomes a message that names it."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            yield file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def binary_format(path: Path) -> BinaryFormat | None:
    with open_bytes(path) as file:
        head = file.read(512)
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), None)


@contextmanager
def open_text(path: Path, errors: str = "cbench.cp1252") -> Iterator[IO[str]]:
    """Every kind of line ending becomes a line feed. Bytes that are not Unicode are read as Windows-1252."""
    from charset_normalizer import from_bytes  # a run that reads no file need not wait for it

    with open_bytes(path) as file:
        match = from_bytes(file.read(_HEAD_BYTES), cp_isolation=_UNICODE).best()
        file.seek(0)
        yield io.TextIOWrapper(file, match.encoding if match and match.encoding != "utf_8" else "utf_8_sig", errors)


def first_undecodable_line(path: Path) -> int | None:
    with open_text(path, errors="surrogateescape") as text:
        for number, line in enumerate(text, 1):
            try:
                line.encode()
            except UnicodeEncodeError:
                return number
    return None
