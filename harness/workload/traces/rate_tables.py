"""Finds the columns of a table of rates, as a dashboard or a spreadsheet saves one."""

import csv
import re
from collections.abc import Callable, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.units import unit_named
from cbench.harness.workload.traces.binary import read_plain_rows
from cbench.harness.workload.traces.encoding import BinaryFormat, open_text
from cbench.harness.workload.traces.tables import MAX_TITLE_LINES, split_cells

MAX_ROWS = 1_000_000
EXAMPLE = "a curve has a column of times and one of requests/s, like start_s,requests_per_s"
_TIME_NAME = re.compile(
    r"(time ?stamp|(start|date|bucket) ?time|time of day|time|ts|t|epoch|(window |period |bucket )?start|from|offset"
    r"|elapsed|bucket|period|date|day|hour|minute|second)s?( \w+)?"
)


class RateTable(NamedTuple):
    names: list[str]
    columns: list[Sequence[str]]
    locate: Callable[[int], str]  # where a row is in the file
    delimiter: str = ","


def words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().lower()


def is_time_name(name: str) -> bool:
    match = _TIME_NAME.fullmatch(words(name))
    return bool(match and (not match[4] or unit_named(match[4]) or match[4].strip() in ("utc", "local")))


def from_objects(rows: Sequence[Any], path: Path) -> RateTable:
    """Rows of JSON, or of a binary table."""
    check_length(rows, path)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise BadInput(f"{path} holds no rows of rates; {EXAMPLE}")
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns: list[Sequence[str]] = [["" if row.get(name) is None else str(row[name]) for row in rows] for name in names]
    return RateTable(names, columns, lambda row: f"row {row + 1}")


def from_binary(kind: BinaryFormat, path: Path) -> RateTable:
    return from_objects(read_plain_rows(kind, path, MAX_ROWS + 1), path)


def from_text(path: Path, max_rows: int = MAX_ROWS + 1) -> RateTable:
    with open_text(path) as text:
        top, delimiter, names = _find_header([text.readline(1 << 16) for _ in range(MAX_TITLE_LINES)], path)
        text.seek(0)
        reader = csv.reader(islice(text, top, None), delimiter=delimiter, skipinitialspace=True)
        filled = ((top + reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
        rows = list(islice(filled, max_rows))
    check_length(rows, path)
    for line, cells in rows:
        if any(map(str.strip, cells[len(names) :])):
            raise BadInput(f"{path}: line {line} has more cells than the header; quote values that hold a comma")
    columns = list(zip_longest(names, *(cells[: len(names)] for _, cells in rows), fillvalue=""))
    cells_by_column: list[Sequence[str]] = [[cell.strip() for cell in column[1:]] for column in columns]
    return RateTable([name.strip() for name in names], cells_by_column, lambda row: f"line {rows[row][0]}", delimiter)


def check_length(rows: Sequence[object], path: Path) -> None:
    if len(rows) > MAX_ROWS:
        raise BadInput(f"{path} has more than {MAX_ROWS:,} rows; export the rates with a longer step")


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The number of lines above the first row, the delimiter, and the names. Titles and `sep=,` may come first."""
    split = [(number, *split_cells(line)) for number, line in enumerate(lines) if line.strip()]
    wide = [
        (number, delimiter, cells) for number, delimiter, cells in split if sum(map(bool, map(str.strip, cells))) > 1
    ]
    for number, delimiter, names in wide:
        if any(map(is_time_name, names)) and not any(re.match(r"\d+([-/.:]\d|$)", name.strip()) for name in names[:1]):
            return number + 1, delimiter, names
    for place, (number, delimiter, cells) in enumerate(split):
        if len(cells) < 2 or not re.match(r"\s*\d", cells[0]):
            continue
        if place and len(split[place - 1][2]) > 1 and not lines[split[place - 1][0]].startswith("sep="):
            return number, *split[place - 1][1:]
        delimiter = next((mark for mark in "\t;" if mark in lines[number]), delimiter)  # beside decimal commas
        width = len(next(csv.reader([lines[number]], delimiter=delimiter)))
        return number, delimiter, ["time", *(f"column {column + 1}" for column in range(1, width))]
    raise BadInput(f"{path} holds no table of rates; {EXAMPLE}")
