"""Reads a trace's columns from CSV, JSON Lines, a JSON array or Parquet, told apart by content."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.encoding import open_bytes, open_text
from cbench.harness.workload.traces.formats import TraceLayout, recognise

MAX_ROWS = 50_000_000
_MAX_TITLE_LINES = 50
_MAX_LINE = 1 << 26
_HEAD_ROWS, _CHUNK_ROWS = 1000, 50_000


@dataclass(frozen=True)
class TraceTable:
    layout: TraceLayout
    columns: dict[str, pa.ChunkedArray]  # by role
    broken_rows: int = 0


def read_table(trace: TraceConfig) -> TraceTable:
    path = Path(trace.path)
    try:
        with open_bytes(path) as file:
            magic = file.read(4)
            if magic == b"PAR1":
                return _read_parquet(file, trace)
        if magic == b"PK\x03\x04":
            raise BadInput(f"{path} is a zip archive or a spreadsheet; unpack it, or save it as CSV")
        with open_text(path) as text:
            head = text.read(1 << 16)
            text.seek(0)
            if head.lstrip().startswith("[") and head.lstrip("[ \t\n").startswith("{"):
                return _read_objects(msgspec.json.decode(text.read(), type=list), trace)
            if any(line.lstrip().startswith("{") for line in head.splitlines()[:_MAX_TITLE_LINES]):
                return _read_json_lines(text, trace)
            return _read_csv(text, trace)
    except (pa.ArrowException, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a trace: {str(error)[:200]}") from error


def _layout(names: list[str], trace: TraceConfig) -> TraceLayout:
    if layout := recognise(names, trace.columns):
        return layout
    if not names:
        raise BadInput(f"{trace.path} has no rows; a trace has the columns timestamp, input_length and output_length")
    raise BadInput(
        f"{trace.path}: its columns ({', '.join(names)[:200]}) match no trace format; name them timestamp, "
        "input_length and output_length, or map each like --set trace.columns.input_length=NAME"
    )


def _bounded(count: int, trace: TraceConfig) -> None:
    if count > MAX_ROWS:
        raise BadInput(f"{trace.path} has more than {MAX_ROWS:,} rows; split it")


def _read_parquet(file: IO[bytes], trace: TraceConfig) -> TraceTable:
    parquet = pyarrow.parquet.ParquetFile(file)
    _bounded(parquet.metadata.num_rows, trace)
    layout = _layout(parquet.schema_arrow.names, trace)
    table = parquet.read(list(set(layout.columns.values())))
    columns = {role: table[name] for role, name in layout.columns.items()}
    if "prompt" in columns and pa.types.is_nested(columns["prompt"].type):
        return _read_objects(table.to_pylist(), trace)
    return TraceTable(layout, columns)


def _read_csv(text: IO[str], trace: TraceConfig) -> TraceTable:
    names, delimiter = _find_header(text, trace)
    layout, broken = _layout(names, trace), 0
    positions = {role: names.index(name) for role, name in layout.columns.items()}
    for name in layout.columns.values():
        if [other.strip().lower() for other in names].count(name.strip().lower()) > 1:
            raise BadInput(f"{trace.path}: the column {name} is repeated; keep one")
    body = text.tell()
    samples = [cells for cells in csv.reader(islice(iter(text.readline, ""), 100), delimiter=delimiter) if any(cells)]
    if not samples:
        raise BadInput(f"{trace.path} has a header and no rows")
    width = max(len(names), min(map(len, samples)))  # a delimiter may end each row, or the header alone
    if not any(len(cells) == width for cells in samples):
        width = max(max(positions.values()) + 1, *map(len, samples))
    if width > len(names) and any(any(cells[len(names) :]) for cells in samples):
        raise BadInput(
            f"{trace.path}: its rows have more cells than its header; quote numbers that hold a comma, "
            "or save the file with semicolons"
        )
    text.seek(body)

    def skip(row: Any) -> str:
        nonlocal broken
        broken += bool(row.text.strip(f" \t{delimiter}"))
        return "skip"

    wanted = {f"c{position}": pa.string() for position in positions.values()}
    reader = pyarrow.csv.open_csv(
        io.BufferedReader(_Utf8(text)),
        pyarrow.csv.ReadOptions(column_names=[f"c{n}" for n in range(width)], block_size=1 << 22, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values="prompt" in positions, invalid_row_handler=skip
        ),
        pyarrow.csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
    )
    table = _gather(reader, trace)
    return TraceTable(layout, {role: table[f"c{position}"] for role, position in positions.items()}, broken)


def _gather(reader: pa.RecordBatchReader, trace: TraceConfig) -> pa.Table:
    batches, rows = [], 0
    for batch in reader:
        _bounded(rows := rows + len(batch), trace)
        batches.append(batch)
    return pa.Table.from_batches(batches, reader.schema)


def _find_header(text: IO[str], trace: TraceConfig) -> tuple[list[str], str]:
    """The first line that names a format's columns; failing that, the widest, for the message."""
    widest: list[str] = []
    for _ in range(_MAX_TITLE_LINES):
        line = text.readline(1 << 16).strip("\n")
        splits = {
            delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in ",;\t|"
        }
        delimiter, names = max(splits.items(), key=lambda split: len(split[1]))
        if recognise(names, trace.columns):
            return names, delimiter
        widest = max(widest, names, key=len)
    return widest, ","


class _Utf8(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text, self._left = text, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._left or self._text.read(len(buffer)).encode()
        size = min(len(buffer), len(data))
        buffer[:size], self._left = data[:size], data[size:]
        return size


def _read_json_lines(text: IO[str], trace: TraceConfig) -> TraceTable:
    """Arrow's reader is several times faster, and takes a file only if every row is as regular as the first ones."""
    head = _read_objects(islice(_json_lines(text), _HEAD_ROWS), trace)
    text.seek(0)
    if "prompt" not in head.columns:
        schema = pa.schema({name: head.columns[role].type for role, name in head.layout.columns.items()})
        how = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        with suppress(pa.ArrowException):
            blocks = pyarrow.json.ReadOptions(use_threads=False, block_size=1 << 22)
            table = _gather(pyarrow.json.open_json(io.BufferedReader(_Utf8(text)), blocks, how), trace)
            return TraceTable(head.layout, {role: table[name] for role, name in head.layout.columns.items()})
    with open_text(Path(trace.path)) as again:  # Arrow may still be reading ahead in the first
        return _read_objects(_json_lines(again), trace)


def _json_lines(text: IO[str]) -> Iterator[Any]:
    decode = msgspec.json.Decoder().decode
    for line in iter(lambda: text.readline(_MAX_LINE), ""):
        try:
            yield decode(line)
        except msgspec.DecodeError:
            if line.strip():
                yield None


def _read_objects(items: Iterable[Any], trace: TraceConfig) -> TraceTable:
    items = iter(items)
    head = list(islice(items, _HEAD_ROWS))
    layout = _layout(list(dict.fromkeys(key for item in head if isinstance(item, dict) for key in item)), trace)
    chunks: dict[str, list[pa.Array]] = {role: [] for role in layout.columns}
    if "prompt" in chunks:
        chunks["reply"] = []
    items, rows, broken = chain(head, items), 0, 0
    while chunk := list(islice(items, _CHUNK_ROWS)):
        objects = [item for item in chunk if isinstance(item, dict)]
        broken += len(chunk) - len(objects)
        _bounded(rows := rows + len(objects), trace)
        cells = {role: [item.get(name) for item in objects] for role, name in layout.columns.items()}
        if "prompt" in cells:
            exchanges = [_first_exchange(prompt) for prompt in cells["prompt"]]
            cells["prompt"] = [prompt for prompt, _ in exchanges]
            cells.setdefault("reply", [reply for _, reply in exchanges])
        for role, values in cells.items():
            chunks[role].append(_as_array(values))
    return TraceTable(layout, {role: _joined(arrays) for role, arrays in chunks.items()}, broken)


def _first_exchange(prompt: Any) -> tuple[str | None, str | None]:
    """Of a conversation, the user's first message and the answer to it."""
    if not isinstance(prompt, list):
        return prompt if isinstance(prompt, str) else None, None
    turns = [
        (t.get("from") or t.get("role"), t.get("value") or t.get("content")) for t in prompt if isinstance(t, dict)
    ]
    for (who, text), (_, answer) in zip(turns, [*turns[1:], (None, None)], strict=False):
        if who in ("human", "user") and isinstance(text, str):
            return text, answer if isinstance(answer, str) else None
    return None, None


def _as_array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # mixed kinds are read from their text, like the cells of a CSV
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def _joined(arrays: list[pa.Array]) -> pa.ChunkedArray:
    try:
        tables = [pa.table({"cells": array}) for array in arrays]
        return pa.concat_tables(tables, promote_options="permissive")["cells"]
    except pa.ArrowException:
        return pa.chunked_array(
            [pa.array([v if v is None else str(v) for v in a.to_pylist()], pa.string()) for a in arrays]
        )
