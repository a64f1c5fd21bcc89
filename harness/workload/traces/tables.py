"""Reads a trace's columns from CSV, JSON Lines, a JSON array or Parquet, which are told apart by content."""

import csv
import io
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.conversations import NESTING_KEYS, Omissions, flatten, read_prompt
from cbench.harness.workload.traces.encoding import open_bytes, open_text
from cbench.harness.workload.traces.formats import TraceLayout, recognise
from cbench.harness.workload.traces.rows import Conversation

MAX_ROWS = 50_000_000
MAX_LINE_CHARACTERS = 1 << 25
_MAX_TITLE_LINES = 50
_CHUNK_ROWS = 10_000
_TEXT_ROLES = ("prompt", "context", "system", "history", "response")


@dataclass(frozen=True)
class TraceTable:
    layout: TraceLayout
    columns: dict[str, pa.ChunkedArray]  # by role
    locate: Callable[[int], str]  # where a row is in the file, like "line 7"
    omitted: Omissions
    malformed: str | None = None  # a note on the rows that could not be parsed
    messages: list[Conversation | None] = field(default_factory=list)
    delimiter: str = ","
    is_text_file: bool = True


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
            header = _find_header(text, trace)
            if header:
                return _read_csv(text, header, trace)
            text.seek(0)
            return _read_objects(_json_lines(text, trace), trace, lambda number: f"line {number}")
    except (pa.ArrowException, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a trace: {str(error)[:200]}") from error


def _unknown_columns(names: Iterable[str], trace: TraceConfig) -> BadInput:
    listed = ", ".join(names)[:200]
    if not listed:
        return BadInput(f"{trace.path} has no rows; a trace has the columns timestamp, input_length and output_length")
    return BadInput(
        f"{trace.path}: its columns ({listed}) match no trace format; name them timestamp, input_length and "
        "output_length, or prompt, or map each like --set trace.columns.input_length=NAME"
    )


def _check_rows(count: int, trace: TraceConfig) -> None:
    if count > MAX_ROWS:
        raise BadInput(f"{trace.path} has more than {MAX_ROWS:,} rows; split it")


def _from_arrow(table: pa.Table, layout: TraceLayout, locate: Callable[[int], str], trace: TraceConfig) -> TraceTable:
    """`table` has the layout's columns under the file's names."""
    omitted = Omissions(dict.fromkeys(layout.unused))
    if "prompt" not in layout.columns:
        return TraceTable(layout, {role: table[name] for role, name in layout.columns.items()}, locate, omitted)
    rows = (row for batch in table.to_batches(_CHUNK_ROWS) for row in batch.to_pylist())
    filled = ((number, row) for number, row in enumerate(rows) if any(row.values()))
    return _read_objects(filled, trace, locate, omitted)


def _read_parquet(file: IO[bytes], trace: TraceConfig) -> TraceTable:
    parquet = pyarrow.parquet.ParquetFile(file)
    _check_rows(parquet.metadata.num_rows, trace)
    names = parquet.schema_arrow.names
    layout = recognise(names, trace.columns)
    if layout and NESTING_KEYS.isdisjoint(names):
        return _from_arrow(parquet.read(list(layout.columns.values())), layout, lambda row: f"row {row + 1}", trace)
    rows = (row for batch in parquet.iter_batches(_CHUNK_ROWS) for row in batch.to_pylist())
    return _read_objects(enumerate(rows, 1), trace, lambda number: f"row {number}")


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
        delimiter = max(",;\t|", key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        layout = recognise(names, trace.columns)
        if layout:
            return _Header(names, layout, delimiter, number)
        widest = max(widest, names, key=len)
    raise _unknown_columns(widest, trace)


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
        _check_rows(num_rows, trace)
        batches.append(batch)
    cells = pa.Table.from_batches(batches, reader.schema).rename_columns(wanted)
    table = replace(_from_arrow(cells, header.layout, locate, trace), delimiter=header.delimiter)
    if not num_malformed:
        return table
    records = _csv_records(trace, header)
    first = next((line for line, cells in records if len(cells) != width and any(map(str.strip, cells))), "unknown")
    return replace(table, malformed=_malformed_note(num_malformed, f"line {first}"))


class _Utf8Reader(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._text.read(size // 4).encode()  # a character takes at most 4 bytes


def _malformed_note(count: int, first: str) -> str:
    return f"skipped {pluralize(count, 'malformed row')}; the first is {first}"


def _json_lines(text: IO[str], trace: TraceConfig) -> Iterator[tuple[int, object]]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        try:
            yield number, decode(line)
        except msgspec.DecodeError:
            if len(line) == MAX_LINE_CHARACTERS:
                raise BadInput(f"{trace.path}: line {number} has over {MAX_LINE_CHARACTERS:,} characters") from None
            if line.strip():
                yield number, None


class _ColumnBuilder:
    """Gathers rows, whose keys may differ, into one column for each role."""

    def __init__(self, trace: TraceConfig, omitted: Omissions) -> None:
        self._trace, self._omitted = trace, omitted
        self._chunks: list[dict[str, pa.Array]] = []
        self._sizes: list[int] = []
        self.layouts: dict[tuple[str, ...], TraceLayout | None] = {}  # by a row's keys
        self.numbers, self.malformed = array("q"), array("q")
        self.messages: list[Conversation | None] = []

    def add(self, rows: list[tuple[int, Any]]) -> None:
        cells: dict[str, list[object]] = {}
        size = 0
        for keys, group in groupby(rows, lambda row: tuple(row[1]) if type(row[1]) is dict else ()):
            numbers, objects = zip(*group, strict=True)
            if keys not in self.layouts:
                self.layouts[keys] = recognise(keys, self._trace.columns)
            layout = self.layouts[keys]
            if not layout:
                self.malformed.extend(numbers)
                continue
            for role, values in self._cells(objects, layout).items():
                column = cells.setdefault(role, [])
                column += [None] * (size - len(column)) + values
            self.numbers.extend(numbers)
            size += len(objects)
        _check_rows(len(self.numbers), self._trace)
        self._chunks.append({role: _as_array(column + [None] * (size - len(column))) for role, column in cells.items()})
        self._sizes.append(size)

    def _cells(self, objects: tuple[Any, ...], layout: TraceLayout) -> dict[str, list[object]]:
        plain = {role: name for role, name in layout.columns.items() if role not in _TEXT_ROLES}
        cells: dict[str, list[object]] = {role: [row[name] for row in objects] for role, name in plain.items()}
        self._omitted.fields |= dict.fromkeys(layout.unused)
        if "prompt" in layout.columns:
            whole = self._trace.conversation == "whole" if self._trace.conversation else not layout.is_sharegpt
            prompts = [read_prompt(row, layout, whole, self._omitted) for row in objects]
            self.messages += [None] * (len(self.numbers) - len(self.messages)) + [p.messages for p in prompts]
            cells |= {"prompt": [p.text for p in prompts], "response": [p.response for p in prompts]}
        return cells

    def columns(self) -> dict[str, pa.ChunkedArray]:
        roles = dict.fromkeys(role for chunk in self._chunks for role in chunk)
        chunks = list(zip(self._chunks, self._sizes, strict=True))
        return {role: _concatenate([chunk.get(role, pa.nulls(size)) for chunk, size in chunks]) for role in roles}


def _flat_rows(items: Iterable[tuple[int, object]]) -> Iterator[tuple[int, object]]:
    for number, item in items:
        if type(item) is dict and NESTING_KEYS.isdisjoint(item):
            yield number, item
        else:
            yield from ((number, row) for row in flatten(item, number))


def _read_objects(
    items: Iterable[tuple[int, object]],
    trace: TraceConfig,
    place: Callable[[int], str],
    omitted: Omissions | None = None,
) -> TraceTable:
    """Each item comes with a number, which `place` turns into its place in the file."""
    omitted = omitted or Omissions()
    builder, rows = _ColumnBuilder(trace, omitted), _flat_rows(items)
    for chunk in iter(lambda: list(islice(rows, _CHUNK_ROWS)), []):
        builder.add(chunk)
        if not builder.numbers:
            break
    layouts = [layout for layout in builder.layouts.values() if layout]
    if not layouts:
        raise _unknown_columns(dict.fromkeys(key for keys in builder.layouts for key in keys), trace)
    numbers, malformed = builder.numbers, builder.malformed
    merged = TraceLayout(
        next((layout.format for layout in layouts if layout.format.time_unit), layouts[0].format),
        {role: name for layout in layouts for role, name in layout.columns.items()},
        {role: unit for layout in layouts for role, unit in layout.units.items()},
        [],
    )
    has_messages = any(builder.messages)
    return TraceTable(
        merged,
        builder.columns(),
        lambda row: place(numbers[row]),
        omitted,
        _malformed_note(len(malformed), place(malformed[0])) if malformed else None,
        builder.messages + [None] * (len(numbers) - len(builder.messages)) if has_messages else [],
    )


def _as_array(values: list[object]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # mixed types are read from their text, like the cells of a CSV
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def _concatenate(arrays: list[pa.Array]) -> pa.ChunkedArray:
    try:
        return pa.concat_tables([pa.table({"cells": part}) for part in arrays], promote_options="permissive")["cells"]
    except pa.ArrowException:
        texts = [[None if value is None else str(value) for value in part.to_pylist()] for part in arrays]
        return pa.chunked_array(texts, pa.string())
