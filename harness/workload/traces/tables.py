"""Reads a trace's columns from CSV, JSON Lines, a JSON array or Parquet, which are told apart by content."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.columns import (
    CHUNK_ROWS,
    ColumnBuilder,
    TraceTable,
    check_rows,
    malformed_note,
    unknown_columns,
)
from cbench.harness.workload.traces.conversations import NESTING_KEYS, Omissions
from cbench.harness.workload.traces.encoding import open_bytes, open_text
from cbench.harness.workload.traces.formats import TraceLayout, recognise

MAX_LINE_CHARACTERS = 1 << 25
_MAX_TITLE_LINES = 50
_BLOCK_CHARACTERS = 1 << 21
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), list: pa.list_(pa.int64())}


def read_table(trace: TraceConfig) -> TraceTable:
    path = Path(trace.path)
    try:
        with open_bytes(path) as file:
            magic = file.read(4)
            if magic == b"PAR1":
                return replace(_read_parquet(file, trace), is_text_file=False)
        if magic == b"PK\x03\x04":
            raise BadInput(f"{path} is a zip archive or a spreadsheet; unpack it, or save it as CSV")
        with open_text(path) as text:
            head = text.read(1 << 20)
            text.seek(0)
            if re.match(r"\s*\[\s*[\[{]", head) and not re.match(r"\s*\[.*\]\s*\n\s*\[", head):
                items = msgspec.json.decode(text.read(), type=list)
                return _read_objects(enumerate(items, 1), trace, lambda number: f"item {number}")
            if re.match(r"\s*\{\s*\n", head) and not re.search(r"\n\}\s*\{", head):  # one object, on many lines
                return _read_objects([(1, msgspec.json.decode(text.read()))], trace, lambda _: "in its list of rows")
            if ".txt" in path.name.lower() and _is_prose(head, trace):
                lines = ((number, {"prompt": line.strip()}) for number, line in enumerate(text, 1) if line.strip())
                return replace(_read_objects(lines, trace, lambda number: f"line {number}"), is_plain_text=True)
            header = _find_header(text, trace)
            if header and trace.verbatim:
                raise BadInput(f"{path} is a table, whose cells are all text; --verbatim needs JSON or Parquet")
            if header:
                table = _read_csv(text, header, trace)
                table.omitted.has_requests = False
                return table
            text.seek(0)
            return _read_json_lines(text, trace)
    except (pa.ArrowException, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a trace: {str(error)[:200]}") from error


def _is_prose(head: str, trace: TraceConfig) -> bool:
    """Its lines are words, and none is a header. One that names only a prompt is a header only on the first line."""
    lines = [line for line in head.split("\n")[:_MAX_TITLE_LINES] if line.strip()]
    layouts = [recognise(_cells(line[: 1 << 16])[1], trace.columns) for line in lines]
    if not lines or layouts[0] or trace.columns or re.match(r'\s*[\[{]\s*["{]', head):
        return False
    if any(layout and layout.columns.keys() & {"input_length", "output_length", "timestamp"} for layout in layouts):
        return False
    return 2 * sum(bool(re.search(r"[^\W\d]{2}", line)) for line in lines) > len(lines)


def _cells(line: str) -> tuple[str, list[str]]:
    delimiter = max(",;\t|", key=line.count)
    return delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _from_arrow(table: pa.Table, layout: TraceLayout, locate: Callable[[int], str], trace: TraceConfig) -> TraceTable:
    """`table` has the layout's columns under the file's names."""
    omitted = Omissions(dict.fromkeys(layout.unused))
    if "prompt" not in layout.columns:
        return TraceTable(layout, {role: table[name] for role, name in layout.columns.items()}, locate, omitted)
    rows = (row for batch in table.to_batches(CHUNK_ROWS) for row in batch.to_pylist())
    filled = ((number, row) for number, row in enumerate(rows) if any(row.values()))
    return _read_objects(filled, trace, locate, omitted)


def _read_parquet(file: IO[bytes], trace: TraceConfig) -> TraceTable:
    parquet = pyarrow.parquet.ParquetFile(file)
    check_rows(parquet.metadata.num_rows, trace)
    names = parquet.schema_arrow.names
    layout = recognise(names, trace.columns)
    nested = {column.name for column in parquet.schema_arrow if pa.types.is_struct(column.type)}
    is_flat = layout and not (nested & {"usage", "text"} if "prompt" in layout.columns else nested)
    if layout and is_flat and NESTING_KEYS.isdisjoint(names) and not trace.verbatim:
        return _from_arrow(parquet.read(list(layout.columns.values())), layout, lambda row: f"row {row + 1}", trace)
    rows = (row for batch in parquet.iter_batches(CHUNK_ROWS) for row in batch.to_pylist())
    return _read_objects(enumerate(map(_without_nulls, rows), 1), trace, lambda number: f"row {number}")


def _without_nulls(value: object) -> object:
    """In Parquet every row has the keys of all."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class _Header:
    names: list[str]
    layout: TraceLayout
    delimiter: str
    line: int


def _find_header(text: IO[str], trace: TraceConfig) -> _Header | None:
    """The first line that names a trace's columns, below any titles. None if a line of JSON comes first."""
    widest: list[str] = []
    for number in range(1, _MAX_TITLE_LINES + 1):
        line = text.readline(1 << 16)
        if re.match(r"\s*(\[\s*)?\{", line):
            return None
        delimiter, names = _cells(line)
        layout = recognise(names, trace.columns)
        if layout:
            return _Header(names, layout, delimiter, number)
        widest = max(widest, names, key=len)
    raise unknown_columns(widest, trace)


def _csv_records(trace: TraceConfig, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the line on which it starts. Arrow's reader does not count lines."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    with open_text(Path(trace.path)) as text:
        reader, lines_read = csv.reader(islice(text, header.line, None), delimiter=header.delimiter), 0
        for cells in reader:
            if cells:
                yield header.line + lines_read + 1, cells
            lines_read = reader.line_num


def _csv_width(header: _Header, trace: TraceConfig) -> int:
    """The number of cells in a row. A delimiter may end each row, or the header alone."""
    names = header.names
    samples = [cells for _, cells in islice(_csv_records(trace, header), 100) if any(map(str.strip, cells))]
    if not samples:
        raise BadInput(f"{trace.path} has a header and no rows")
    width = max(len(names), min(map(len, samples)))
    if not any(len(cells) == width for cells in samples):
        width = max(*(names.index(name) + 1 for name in header.layout.columns.values()), *map(len, samples))
    if width > len(names) and any(any(cells[len(names) :]) for cells in samples):
        raise BadInput(
            f"{trace.path}: its rows have more cells than its header; quote values that hold a comma, "
            "or save the file with semicolons"
        )
    return width


def _read_csv(text: IO[str], header: _Header, trace: TraceConfig) -> TraceTable:
    wanted = list(header.layout.columns.values())
    for name in wanted:
        if [other.strip().lower() for other in header.names].count(name.strip().lower()) > 1:
            raise BadInput(f"{trace.path}: the column {name} is repeated; keep one")
    width, num_malformed = _csv_width(header, trace), 0

    def skip(row: Any) -> str:
        nonlocal num_malformed
        num_malformed += bool(row.text.strip(f' \t"{header.delimiter}'))
        return "skip"

    def locate(row: int) -> str:
        lines = (line for line, cells in _csv_records(trace, header) if len(cells) == width)
        return next((f"line {line}" for line in islice(lines, row, None)), f"row {row + 1}")

    types = {f"c{header.names.index(name)}": pa.string() for name in wanted}
    reader = pyarrow.csv.open_csv(
        _Utf8Reader(text),
        pyarrow.csv.ReadOptions(column_names=[f"c{n}" for n in range(width)], block_size=1 << 24, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=skip),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
    )
    batches, num_rows = [], 0
    for batch in reader:
        num_rows += len(batch)
        check_rows(num_rows, trace)
        batches.append(batch)
    cells = pa.Table.from_batches(batches, reader.schema).rename_columns(wanted)
    table = replace(_from_arrow(cells, header.layout, locate, trace), delimiter=header.delimiter)
    if not num_malformed:
        return table
    records = _csv_records(trace, header)
    first = next((line for line, cells in records if len(cells) != width and any(map(str.strip, cells))), "unknown")
    return replace(table, malformed=malformed_note(num_malformed, f"line {first}"))


class _Utf8Reader(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._text.read(size // 4).encode()  # a character takes at most 4 bytes


def read_rows(rows: Iterable[tuple[str, object]], trace: TraceConfig) -> TraceTable:
    """Rows that have been parsed, each with its place in the file."""
    places, objects = [*zip(*rows, strict=True)] or ((), ())
    return _read_objects(enumerate(objects), trace, lambda row: places[row].removeprefix(f"{trace.path}: "))


def _read_objects(
    items: Iterable[tuple[int, object]],
    trace: TraceConfig,
    place: Callable[[int], str],
    omitted: Omissions | None = None,
) -> TraceTable:
    builder = ColumnBuilder(trace, omitted)
    builder.add(items)
    return builder.finish(place)


def _read_json_lines(text: IO[str], trace: TraceConfig) -> TraceTable:
    """Arrow's reader is several times faster than a loop, so it gets the first try at each block of lines."""
    builder, first = ColumnBuilder(trace), 1
    for block in iter(lambda: text.read(_BLOCK_CHARACTERS), ""):
        rest = text.readline(MAX_LINE_CHARACTERS)
        block += rest
        num_lines = block.count("\n") + (not block.endswith("\n"))
        if len(rest) == MAX_LINE_CHARACTERS:
            line = first + num_lines - 1
            raise BadInput(f"{trace.path}: line {line} has over {MAX_LINE_CHARACTERS:,} characters")
        table = _parse_with_arrow(block)
        if table is None or len(table) != num_lines or not builder.add_numbers(table, first):
            builder.add(_parse_lines(block, first))
        first += num_lines
    return builder.finish(lambda number: f"line {number}")


def _parse_with_arrow(block: str) -> pa.Table | None:
    """With the types of the first line. Any other key or type fails, and the block is then read line by line."""
    try:
        first_row = msgspec.json.decode(block[: block.find("\n") + 1], type=dict)
        schema = pa.schema({key: _ARROW_TYPES[type(value)] for key, value in first_row.items()})
        data = block.encode()
        return pyarrow.json.read_json(
            io.BytesIO(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
    except (pa.ArrowException, msgspec.DecodeError, KeyError, RecursionError):
        return None


def _parse_lines(block: str, first: int) -> Iterator[tuple[int, object]]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(block.split("\n"), first):
        try:
            yield number, decode(line)
        except (msgspec.DecodeError, RecursionError):
            if line.strip():
                yield number, None
