"""Reads a trace's columns from a file or a folder, whose format is told by its content."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.workload import Columns, TraceConfig
from cbench.harness.workload.traces.binary import read_arrow, read_binary
from cbench.harness.workload.traces.columns import (
    ColumnBuilder,
    NoColumns,
    TraceTable,
    check_rows,
    from_arrow_table,
    malformed_note,
    read_objects,
    unknown_columns,
)
from cbench.harness.workload.traces.encoding import binary_format, open_text
from cbench.harness.workload.traces.folders import folder_rows, open_folder
from cbench.harness.workload.traces.formats import TraceLayout, loose_prompt, recognise
from cbench.harness.workload.traces.records import numbered_turns

MAX_LINE_CHARACTERS = 1 << 25
MAX_TITLE_LINES = 50
_BLOCK_CHARACTERS = 1 << 21
_TAIL_CHARACTERS = 1 << 14
_NO_DELIMITER = "\x1f"
_TOTALS_NOTE = "left out its last row, which holds totals"
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), list: pa.list_(pa.int64())}


def read_table(trace: TraceConfig, notes: list[str]) -> TraceTable:
    try:
        return _read_table(trace, notes)
    except NoColumns as error:
        if not error.loose_prompt:
            raise
        columns = (trace.columns or Columns()).model_copy(update={"prompt": error.loose_prompt})
        table = _read_table(trace.model_copy(update={"columns": columns}), notes)
        if all((text or "0").strip().isdecimal() for text in table.columns["prompt"][:100].to_pylist()):
            raise  # a trace may count its turns, or its context, under such a name
    notes.append(f"the column {columns.prompt} is read as the prompt; trace.columns names another")
    return table


def _read_table(trace: TraceConfig, notes: list[str]) -> TraceTable:
    path = Path(trace.path)
    try:
        if folder := open_folder(path):
            if folder.kind == "shards":
                return replace(read_arrow(folder.files, trace), is_text_file=False)
            return replace(read_rows(folder_rows(folder, path, notes), trace), is_text_file=False)
        if kind := binary_format(path):
            return replace(read_binary(kind, path, trace), is_text_file=False)
        with open_text(path) as text:
            head = text.read(1 << 20)
            text.seek(0)
            if re.match(r"\s*\[\s*[\[{]", head) and not re.match(r"\s*\[.*\]\s*\n\s*\[", head):
                items = msgspec.json.decode(text.read(), type=list)
                return read_objects(enumerate(items, 1), trace, lambda number: f"item {number}")
            if re.match(r"\s*\{\s*\n", head) and not re.search(r"\n\}\s*\{", head):  # one object, on many lines
                return read_objects([(1, msgspec.json.decode(text.read()))], trace, lambda _: "in its list of rows")
            is_txt = re.search(r"\.te?xt", path.name.lower())
            if is_txt and _is_prose(head, trace):
                lines = ((number, {"prompt": line.strip()}) for number, line in enumerate(text, 1) if line.strip())
                return replace(read_objects(lines, trace, lambda number: f"line {number}"), is_plain_text=True)
            header = _find_header(text, trace)
            if is_txt and header and len(header.names) == 1 and header.layout and "prompt" in header.layout.columns:
                header = replace(header, delimiter=_NO_DELIMITER)  # a comma is then a part of the prompt
            if header and trace.verbatim:
                raise BadInput(f"{path} is a table, whose cells are all text; --verbatim needs JSON or Parquet")
            if header:
                table = (
                    _read_csv(text, header, header.layout, trace, notes)
                    if header.layout
                    else _read_turns(header, trace, notes)
                )
                table.omitted.has_requests = False
                return table
            text.seek(0)
            return _read_json_lines(text, trace)
    except (pa.ArrowException, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a trace: {str(error)[:200]}") from error


def _is_prose(head: str, trace: TraceConfig) -> bool:
    """Its lines are words, and none is a header.

    A line like "question" may be a prompt, so below the first line only `prompt` is a header, and only near the top.
    """
    lines = [line for line in head.split("\n")[:MAX_TITLE_LINES] if line.strip()]
    names = [split_cells(line[: 1 << 16])[1] for line in lines]
    layouts = [recognise(cells, trace.columns) for cells in names]
    if not lines or layouts[0] or trace.columns or re.match(r'\s*[\[{]\s*["{]', head):
        return False
    if any([name.strip().lower() for name in cells if name.strip()] == ["prompt"] for cells in names[:-1][:4]):
        return False
    if numbered_turns(tuple(names[0])) and len(names[0]) > 1:
        return False
    if any(layout and layout.columns.keys() & {"input_length", "output_length", "timestamp"} for layout in layouts):
        return False
    return 2 * sum(bool(re.search(r"[^\W\d]{2}", line)) for line in lines) > len(lines)


def split_cells(line: str) -> tuple[str, list[str]]:
    delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", line).count)
    return delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


@dataclass(frozen=True)
class _Header:
    names: list[str]
    layout: TraceLayout | None  # None if its columns are numbered turns
    delimiter: str
    line: int


def _find_header(text: IO[str], trace: TraceConfig) -> _Header | None:
    """The first line that names a trace's columns, below any titles. None if a line of JSON comes first."""
    widest: list[str] = []
    loose: list[str] = []  # the first line that names a prompt loosely
    for number in range(1, MAX_TITLE_LINES + 1):
        line = text.readline(1 << 16)
        if re.match(r"\s*(\[\s*)?\{", line):
            return None
        delimiter, names = split_cells(line)
        layout = recognise(names, trace.columns)
        if layout and len(layout.columns) == 1 and "prompt" in layout.columns and len(names) == len(loose) > 1:
            break  # it is a row below that header, with a cell like "text"
        if layout or (len(names) > 1 and numbered_turns(tuple(names))):
            return _Header(names, layout, delimiter, number)
        widest, loose = max(widest, names, key=len), loose or (names if loose_prompt(names) else [])
    raise unknown_columns(widest, trace, loose)


def _csv_records(trace: TraceConfig, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the line on which it starts. Arrow's reader does not count lines."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    with open_text(Path(trace.path)) as text:
        reader, lines_read = csv.reader(islice(text, header.line, None), delimiter=header.delimiter), 0
        for cells in reader:
            if cells:
                yield header.line + lines_read + 1, cells
            lines_read = reader.line_num


def _read_turns(header: _Header, trace: TraceConfig, notes: list[str]) -> TraceTable:
    """A row is a session, so it is read as an object."""
    records = [(line, cells) for line, cells in _csv_records(trace, header) if any(map(str.strip, cells))]
    if len(records) > 1 and _totals_label(records[-1][1]) is not None:
        records.pop()
        notes.append(_TOTALS_NOTE)

    def as_object(cells: list[str]) -> dict[str, str] | None:
        names = header.names
        return None if any(names[len(cells) :]) or any(cells[len(names) :]) else dict(zip(names, cells, strict=False))

    rows = ((line, as_object(cells)) for line, cells in records)
    return replace(read_objects(rows, trace, lambda number: f"line {number}"), delimiter=header.delimiter)


def _csv_width(header: _Header, layout: TraceLayout, trace: TraceConfig) -> int:
    """The number of cells in a row. A delimiter may end each row, or the header alone."""
    names = header.names
    samples = [cells for _, cells in islice(_csv_records(trace, header), 100) if any(map(str.strip, cells))]
    if not samples:
        raise BadInput(f"{trace.path} has a header and no rows")
    width = max(len(names), min(map(len, samples)))
    if not any(len(cells) == width for cells in samples):
        width = max(*(names.index(name) + 1 for name in layout.columns.values()), *map(len, samples))
    if width > len(names) and any(any(cells[len(names) :]) for cells in samples):
        raise BadInput(
            f"{trace.path}: its rows have more cells than its header; quote values that hold a comma, "
            "or save the file with semicolons"
        )
    return width


def _read_csv(text: IO[str], header: _Header, layout: TraceLayout, trace: TraceConfig, notes: list[str]) -> TraceTable:
    wanted = list(layout.columns.values())
    for name in wanted:
        if [other.strip().lower() for other in header.names].count(name.strip().lower()) > 1:
            raise BadInput(f"{trace.path}: the column {name} is repeated; keep one")
    width, num_malformed = _csv_width(header, layout, trace), 0

    def skip(row: Any) -> str:
        nonlocal num_malformed
        num_malformed += bool(row.text.strip(f' \t"{header.delimiter}'))
        return "skip"

    def locate(row: int) -> str:
        lines = (line for line, cells in _csv_records(trace, header) if len(cells) == width)
        return next((f"line {line}" for line in islice(lines, row, None)), f"row {row + 1}")

    types = {f"c{header.names.index(name)}": pa.string() for name in wanted}
    reader = pyarrow.csv.open_csv(
        source := _Utf8Reader(text),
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
    totals = _totals_from_end(source.tail, header, layout, width)
    if 0 < totals < len(cells):
        cells = cells.slice(0, len(cells) - totals)
        notes.append(_TOTALS_NOTE)
    table = replace(from_arrow_table(cells, layout, locate, trace), delimiter=header.delimiter)
    if not num_malformed:
        return table
    records = _csv_records(trace, header)
    first = next((line for line, cells in records if len(cells) != width and any(map(str.strip, cells))), "unknown")
    return replace(table, malformed=malformed_note(num_malformed, f"line {first}"))


def _totals_from_end(tail: str, header: _Header, layout: TraceLayout, width: int) -> int:
    """How many rows from the end a spreadsheet's totals are, with only empty rows below them. 0 if it has none.

    A label in a column of numbers needs no such care, since its row cannot be read.
    """
    numeric = [layout.columns.get(role) for role in ("timestamp", "input_length", "output_length")]
    rows = 0
    for line in reversed(tail.split("\n")[1:]):
        cells = next(csv.reader([line], delimiter=header.delimiter), [])
        rows += len(cells) == width
        if any(map(str.strip, cells)):
            label = _totals_label(cells[: len(header.names)])
            return rows if label is not None and len(cells) == width and header.names[label] not in numeric else 0
    return 0


def _totals_label(cells: list[str]) -> int | None:
    """Where a row of totals has its label, which comes before its sums. None for any other row."""
    filled = [place for place, cell in enumerate(cells) if cell.strip()]
    is_totals = len(filled) > 1 and re.fullmatch(r"(grand )?totals?:?|sum:?", cells[filled[0]].strip().lower())
    return filled[0] if is_totals else None


class _Utf8Reader(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text, self.tail = text, "\n"  # the end of what has been read

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        block = self._text.read(size // 4)  # a character takes at most 4 bytes
        self.tail = (self.tail + block[-_TAIL_CHARACTERS:])[-_TAIL_CHARACTERS:]
        return block.encode()


def read_rows(rows: Iterable[tuple[str, object]], trace: TraceConfig) -> TraceTable:
    """Rows that have been parsed, each with its place in the file."""
    places, objects = [*zip(*rows, strict=True)] or ((), ())
    return read_objects(enumerate(objects), trace, lambda row: places[row].removeprefix(f"{trace.path}: "))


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
