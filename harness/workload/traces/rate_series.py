"""Reads the series in a file of rates: a table, or Prometheus's answer to a range query."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
import pyarrow as pa

from cbench.harness.arrays import Floats
from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.workload.spec.rates import RateFile
from cbench.harness.workload.spec.units import UNIT_SECONDS, unit_named
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.cells import read_amounts, read_times
from cbench.harness.workload.traces.columns import TraceTable
from cbench.harness.workload.traces.conversations import Omissions
from cbench.harness.workload.traces.encoding import binary_format, open_text
from cbench.harness.workload.traces.formats import TraceFormat, TraceLayout, recognise
from cbench.harness.workload.traces.rate_tables import (
    EXAMPLE,
    RateTable,
    from_binary,
    from_objects,
    from_text,
    is_time_name,
    words,
)
from cbench.harness.workload.traces.rate_units import cell_unit, named_period_s

_FORMAT = TraceFormat("curve", "", counts_seconds=True)
_BLANK = re.compile(r"|[-–—]|null|nan|none|n/?a|#n/a|undefined|no data", re.IGNORECASE)
_AMOUNT = re.compile(r"([-+]?[.,]?\d(?:[\d.,'\u2019\s_]*\d)?(?:[eE][-+]?\d+)?)\s*(.*)", re.DOTALL)
_LABEL_NAME = re.compile(r"series|metric|name|label|model( name)?|instance|pod|job|service|tenant|replica|status|code")
_UNUSED_NAME = re.compile(r"(end|stop|until|to|duration|step)( \w+)?|unnamed \d+|index|id|row")
_RATE_NAME = re.compile(r"((request|arrival) )?rate|(req|r|q)p[sm]|req(uest)?s?( per)? (s|sec|second|m|min|minute)")
_DAY_S = UNIT_SECONDS["d"]


class _Reading(TraceConfig):
    section: ClassVar[str] = "arrival"


@dataclass(frozen=True)
class Series:
    name: str
    times_s: Floats  # from an origin that the file's series share
    values: Floats  # NaN where the file has none
    places: Sequence[str]  # where each is in the file
    has_unit: bool  # the values are then a second's
    metric: str = ""
    problem: str | None = None  # raised only if the series is used


def read_series(file: RateFile, notes: list[str]) -> list[Series]:
    path = Path(file.path)
    try:
        if kind := binary_format(path):
            return _from_table(from_binary(kind, path), file, notes)
        with open_text(path) as text:
            is_json = re.match(r"\s*(\{\s*\"|\[\s*[\[{\]])", head := text.read(4096))
            whole = head + text.read() if is_json else ""
        if not is_json:
            return _from_table(from_text(path), file, notes)
        is_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", whole)
        content = msgspec.json.Decoder().decode_lines(whole) if is_lines else msgspec.json.decode(whole)
        if (results := _query_results(content, path)) is not None:
            return _from_prometheus(results, file)
        return _from_table(from_objects(content if isinstance(content, list) else [], path), file, notes)
    except (pa.ArrowException, msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a curve: {str(error)[:200]}") from error


def is_plainly_rates(path: Path) -> bool:
    """For a file that was given as a workload, and so might be a trace."""
    if path.is_dir() or binary_format(path):
        return False
    with open_text(path) as text:
        head = text.read(4096)
    if re.match(r"\s*[\[{]", head):
        return bool(re.match(r'\s*\{\s*"status"\s*:\s*"success"\s*,\s*"data"\s*:\s*\{\s*"resultType"', head))
    try:
        table = from_text(path, max_rows=1)
    except (BadInput, csv.Error):
        return False
    if recognise(table.names, None) or not any(map(is_time_name, table.names)):
        return False
    amounts = [_AMOUNT.fullmatch(cell) for cells in table.columns for cell in cells]
    has_unit = any(match and (cell_unit(match[2]) or (1, None))[1] for match in amounts)
    is_named = any(_RATE_NAME.fullmatch(words(name)) or named_period_s(name) for name in table.names)
    return has_unit or is_named or bool(re.match(r'(sep=.\s*)?"Time"', head))


def _query_results(content: Any, path: Path) -> list[Any] | None:
    """The API's answer, its `data`, or the bare list that promtool prints."""
    if isinstance(content, dict) and content.get("status") == "error":
        raise BadInput(f"{path} holds an error from Prometheus: {str(content.get('error'))[:200]}")
    for key in ("data", "result"):
        if isinstance(content, dict) and key in content:
            content = content[key]
            if key == "result" and isinstance(content, list):
                return content
    is_results = isinstance(content, list) and content and isinstance(content[0], dict)
    return content if is_results and isinstance(content[0].get("metric"), dict) else None


class _Result(msgspec.Struct):
    values: list[tuple[float, str | float | None]]
    metric: dict[str, str] = {}


def _from_prometheus(content: list[Any], file: RateFile) -> list[Series]:
    if not content:
        raise BadInput(f"{file.path}: the query matched no series; check its metric and its times")
    if not all(isinstance(result, dict) and "values" in result for result in content):
        raise BadInput(
            f"{file.path} is the answer to an instant query, which has one time; "
            "ask /api/v1/query_range with start, end and step"
        )
    results = msgspec.convert(content, list[_Result], strict=False)
    keys = dict.fromkeys(key for result in results for key in result.metric)
    differing = [key for key in keys if len({result.metric.get(key) for result in results}) > 1]
    found = []
    for number, result in enumerate(results, 1):
        name = "/".join(filter(None, map(result.metric.get, differing))) or f"series {number}"
        times_s, cells = [time_s for time_s, _ in result.values], [str(value) for _, value in result.values]
        places = [f"time {time_s:.13g}" for time_s in times_s]
        series = _with_values(result.metric.get("__name__", ""), np.array(times_s), cells, places, file, ",")
        found.append(replace(series, name=name))
    return found


def _from_table(table: RateTable, file: RateFile, notes: list[str]) -> list[Series]:
    if recognise(table.names, None):
        raise BadInput(
            f"{file.path} has a row for each request, and no rates; replay it with --workload, "
            "or find its curve with cbench workload fit"
        )
    if not table.columns or not table.columns[0]:
        raise BadInput(f"{file.path} has a header and no rows")
    clocks = [place for place, name in enumerate(table.names) if is_time_name(name)] or [0]
    times_s = _times(table, clocks, file, notes)
    rows = np.flatnonzero(np.isfinite(times_s))
    if skipped := np.flatnonzero(np.isnan(times_s)).tolist():
        notes.append(f"skipped {pluralize(len(skipped), 'row')} with no time; the first is {table.locate(skipped[0])}")
    values, labels = _roles(table, clocks, rows.tolist(), has_repeats=len(np.unique(times_s[rows])) < len(rows))
    if not values:
        raise BadInput(f"{file.path}: none of its columns ({', '.join(table.names)[:200]}) holds rates; {EXAMPLE}")
    named = [place for place in values if _RATE_NAME.fullmatch(words(table.names[place]))]
    if len(named) == 1 < len(values) and not file.series:
        values = named
        notes.append(f"the column {table.names[named[0]]} is read as the rate; arrival.series names another")
    groups: dict[tuple[str, ...], list[int]] = {}
    for row in rows.tolist():
        groups.setdefault(tuple(table.columns[place][row] for place in labels), []).append(row)
    found = []
    for label, members in groups.items():
        places = list(map(table.locate, members))
        for place in values:
            cells, header = [table.columns[place][row] for row in members], table.names[place]
            series = _with_values(" ".join([header, *label]), times_s[members], cells, places, file, table.delimiter)
            found.append(replace(series, name="/".join(label if label and len(values) == 1 else [*label, header])))
    return found


def _roles(table: RateTable, clocks: list[int], rows: list[int], *, has_repeats: bool) -> tuple[list[int], list[int]]:
    """The columns of values, and those that say which series a row belongs to."""
    values, labels = [], []
    for place, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        cells = [column[row] for row in rows if not _BLANK.fullmatch(column[row])]
        if place in clocks or not cells or _UNUSED_NAME.fullmatch(words(name)) or (not name and place < clocks[0]):
            continue
        is_numeric = 2 * sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells) >= len(cells)
        if _LABEL_NAME.fullmatch(words(name)) and (has_repeats or not is_numeric):
            labels.append(place)
        elif is_numeric:
            values.append(place)
        elif has_repeats:
            labels.append(place)
    return values, labels


def _times(table: RateTable, clocks: list[int], file: RateFile, notes: list[str]) -> Floats:
    by_name = {words(table.names[place]): table.columns[place] for place in clocks}
    name, cells = next(iter(by_name.items()))
    if (day := by_name.get("date") or by_name.get("day")) and len(by_name) > 1:
        name, cells = next((name, cells) for name, cells in by_name.items() if cells is not day)
        if not any(cell.isdecimal() for cell in day) and all(len(cell) < len("00:00:00.000 AM") for cell in cells):
            cells = [f"{date} {time}{':00' * time.isdecimal()}" for date, time in zip(day, cells, strict=True)]
    is_clock = 2 * sum(bool(re.fullmatch(r"\d\d?:\d\d(:\d\d)?", cell)) for cell in cells) > len(cells)
    if is_clock and file.time_unit not in ("m", "s"):  # in a trace, 9:30 is minutes and seconds
        cells = [cell + ":00" * (cell.count(":") == 1) for cell in cells]
    if table.delimiter != "," and not file.decimal and _groups_thousands(cells):
        cells = [re.sub("[.,]", "", cell) for cell in cells]
    unit = unit_named(name.rpartition(" ")[2])
    times_s = read_times(_as_trace("timestamp", cells, table.delimiter, unit), _reading(file), notes)
    falls = np.flatnonzero(np.diff(times_s) < 0)
    if is_clock and len(falls) == 1 and times_s[-1] < times_s[0] and np.diff(times_s)[falls[0]] < -_DAY_S / 2:
        times_s[falls[0] + 1 :] += _DAY_S  # it passes midnight
    return times_s


def _groups_thousands(times: Sequence[str]) -> bool:
    """As 1.200 does after 600."""
    are_whole = all(re.fullmatch(r"\d{0,3}([.,]\d{3})*", time) for time in times)
    return are_whole and any(re.fullmatch(r"[1-9]\d\d", time) for time in times)


def _with_values(
    name: str, times_s: Floats, cells: Sequence[str], places: Sequence[str], file: RateFile, delimiter: str
) -> Series:
    """The unit in a cell goes before the one in the name, and `per` before both."""
    matches = [_AMOUNT.fullmatch(cell) for cell in cells]
    units = [cell_unit(match[2]) if match else None for match in matches]
    period_s = next((unit[1] for unit in units if unit and unit[1]), None) or named_period_s(name)
    factors = [unit[0] / (file.per or unit[1] or period_s or 1) if unit else np.nan for unit in units]
    amounts = _as_trace("amount", [match[1] if match else "" for match in matches], delimiter)
    values = read_amounts(amounts, _reading(file)) * factors
    unread = next((row for row in np.flatnonzero(np.isnan(values)).tolist() if not _BLANK.fullmatch(cells[row])), None)
    problem = None if unread is None else f"{cells[unread][:40]!r} at {places[unread]} is not a rate of requests"
    return Series(
        name, times_s, values, places, bool(file.per or period_s or _RATE_NAME.fullmatch(words(name))), name, problem
    )


def _as_trace(role: str, cells: Sequence[str], delimiter: str, unit: str | None = None) -> TraceTable:
    layout = TraceLayout(_FORMAT, {role: role}, {role: unit} if unit else {}, [])
    return TraceTable(layout, {role: pa.chunked_array([cells], pa.string())}, str, Omissions(), delimiter=delimiter)


def _reading(file: RateFile) -> TraceConfig:
    return _Reading(path=file.path, time_unit=file.time_unit, day_first=file.day_first, decimal=file.decimal)
