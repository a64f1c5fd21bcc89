"""Reads a trace's cells as numbers and times. A cell that holds neither becomes NaN."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbench.harness.arrays import Floats
from cbench.harness.arrow import from_arrow
from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.units import UNIT_SECONDS, unit_named
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.columns import TraceTable

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_THOUSANDS = r"^[1-9]\d{0,2}(%s\d{3})+$"
_EPOCH_SECONDS = (5e8, 5e9)  # from 1985 to 2128
_SERIAL_DATES = (43_831, 51_136)  # a spreadsheet's days, from 2020 to 2040
_MIN_MEAN_GAP_MS = 10  # fractional times closer together than this are taken for seconds
_SAMPLE_ROWS = 200


def is_text(cells: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def read_lengths(table: TraceTable, role: str, trace: TraceConfig) -> Floats:
    """Lengths are whole, so `1.200` among plain numbers is 1200 in any locale. `128.000` depends on the locale."""
    cells = table.columns[role]
    if not is_text(cells):
        return _floats(cells)
    with suppress(pa.ArrowInvalid):
        return _floats(cells.cast(pa.int64()))
    cells, decimal = _without_spaces(cells), _decimal_mark(table, trace)
    for mark, other in (".,", ",."):
        grouped = _matching(cells, _THOUSANDS % re.escape(mark))
        if trace.decimal or not len(grouped) or len(grouped) < len(_matching(cells, re.escape(mark))):
            continue
        has_plain_numbers = bool(len(_matching(cells, r"^\d+$")))
        only_zeros = len(_matching(grouped, r"^\d+.000$")) == len(grouped)
        if only_zeros and not decimal and not has_plain_numbers:
            raise BadInput(
                f"{trace.path}: in lengths like {grouped[0]}, '{mark}' may be a decimal mark or group thousands; "
                f"name the file's decimal mark with --set trace.decimal={mark} or --set trace.decimal={other}"
            )
        if decimal != mark or (has_plain_numbers and not only_zeros):
            return _numbers(cells, other)
    return _numbers(cells, decimal)


def read_amounts(table: TraceTable, trace: TraceConfig) -> Floats:
    """Amounts need not be whole, so `1,200` is read only if another cell shows what the comma is."""
    cells = table.columns["amount"]
    decimal = _decimal_mark(replace(table, delimiter=""), trace)
    marks = ",." if table.delimiter == ";" else ","
    if not decimal and len(grouped := _matching(cells, _THOUSANDS % f"[{marks}]")):
        has_plain_numbers = bool(len(_matching(cells, r"^[1-9]\d\d$")))
        if table.delimiter == "," and has_plain_numbers:
            return _numbers(cells, ".")
        if has_plain_numbers or table.delimiter != ";":
            raise BadInput(
                f"{trace.path}: in numbers like {grouped[0]}, the mark may be a decimal mark or group thousands; "
                f"name the file's decimal mark with --set {trace.section}.decimal=. or --set {trace.section}.decimal=,"
            )
    return _numbers(cells, decimal)


def read_times(table: TraceTable, trace: TraceConfig, notes: list[str]) -> Floats:
    """Seconds from any origin. What had to be assumed is added to `notes`."""
    cells = table.columns["timestamp"]
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        return _from_first(cells.cast(pa.int64())) * UNIT_SECONDS[cells.type.unit]
    if not is_text(cells):
        return _in_seconds(_floats(cells), table, trace, notes)
    cells, decimal = pc.utf8_trim_whitespace(cells), _decimal_mark(table, trace)
    samples = _sample(cells)

    def mostly(pattern: str) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, text)) for text in samples) > len(samples)

    if not samples or mostly(r"[-+]?[\d.,'\u2019\s]+([eE][-+]?\d+)?"):
        return _in_seconds(_numbers(cells, decimal), table, trace, notes)
    if mostly(r"[\d.,]+\s*[^\W\d]+"):
        parts = pc.extract_regex(cells, r"^(?P<amount>[\d.,]+)\s*(?P<unit>\pL+)$")
        units = pc.struct_field(parts, "unit").combine_chunks().dictionary_encode()
        factors = pa.array([UNIT_SECONDS.get(unit_named(name) or "") for name in units.dictionary.to_pylist()], "f8")
        return _numbers(pc.struct_field(parts, "amount"), decimal) * _floats(factors.take(units.indices))
    if mostly(r"(\d+:)?\d+:\d+([.,]\d+)?"):
        parts = pc.extract_regex(cells, r"^(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d+(?:[.,]\d+)?)$")
        hours, minutes, seconds = (_numbers(pc.struct_field(parts, part), None) for part in "hms")
        return np.nan_to_num(hours) * 3600 + minutes * 60 + seconds
    return _read_dates(cells, samples[0], trace)


def read_delays(table: TraceTable, trace: TraceConfig, notes: list[str]) -> Floats:
    unit = table.layout.units.get("delay") or trace.time_unit
    if not unit:
        notes.append("delay is read as milliseconds, as aiperf writes it; trace.time_unit sets another unit")
    cells = table.columns["delay"]
    amounts = _numbers(cells, _decimal_mark(table, trace)) if is_text(cells) else _floats(cells)
    return amounts * UNIT_SECONDS[unit or "ms"]


def _decimal_mark(table: TraceTable, trace: TraceConfig) -> str | None:
    """A mark that cannot be grouping thousands shows the file's locale. So do commas between the cells."""
    if trace.decimal:
        return trace.decimal
    numeric = [table.columns.get(role) for role in ("timestamp", "input_length", "output_length", "delay", "amount")]
    texts = [text.strip() for cells in numeric if cells is not None and is_text(cells) for text in _sample(cells)]
    for text in texts:
        match = re.fullmatch(r"[-+]?[\d.,\s]*([.,])\d+([eE][-+]?\d+)?", text)
        if match and not re.fullmatch(_THOUSANDS % re.escape(match[1]), text):
            return match[1]
    for mark, other in (".,", ",."):  # a number has only one decimal mark, so that of 1.234.567 is the comma
        if any(text.count(mark) > 1 and re.fullmatch(_THOUSANDS % re.escape(mark), text) for text in texts):
            return other
    return "." if table.delimiter == "," else None


def _numbers(cells: pa.ChunkedArray, decimal: str | None) -> Floats:
    """Without a known decimal mark, either mark is one."""
    if decimal != ",":
        with suppress(pa.ArrowInvalid):
            return _floats(cells)
    cells = _without_spaces(cells)
    if decimal:
        separator = re.escape("," if decimal == "." else ".")
        is_grouped = pc.match_substring_regex(cells, rf"^[1-9]\d{{0,2}}({separator}\d{{3}})+([.,]\d+)?$")
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separator, ""), cells)
    cells = pc.replace_substring(cells, ",", ".")
    return _floats(pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None))


def _without_spaces(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """NFKC also makes full-width digits and no-break spaces plain."""
    return pc.replace_substring_regex(pc.utf8_normalize(cells, "NFKC"), "[\\s'\u2019_]", "")


def _floats(cells: pa.ChunkedArray) -> Floats:
    if pa.types.is_nested(cells.type) or pa.types.is_boolean(cells.type):
        return np.full(len(cells), np.nan)
    return from_arrow(cells.cast(pa.float64(), safe=False))


def _matching(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _sample(cells: pa.ChunkedArray) -> list[str]:
    rows = np.unique(np.linspace(0, len(cells) - 1, _SAMPLE_ROWS).astype(int))
    return [text for text in (cells[row].as_py() for row in rows.tolist()) if text]


def _from_first(ticks: pa.ChunkedArray) -> Floats:
    """Subtracts while the ticks are whole numbers, since a float cannot hold an epoch time to the nanosecond."""
    return _floats(pc.subtract(ticks, pc.min(ticks)))


def _in_seconds(amounts: Floats, table: TraceTable, trace: TraceConfig, notes: list[str]) -> Floats:
    valid = amounts[np.isfinite(amounts)]
    if not len(valid):
        return amounts
    unit = trace.time_unit or table.layout.units.get("timestamp") or _epoch_unit(valid)
    if not unit and np.ptp(valid):
        unit = _assumed_unit(valid, table, trace, notes)
    return (amounts - valid.min()) * UNIT_SECONDS[unit or "s"]


def _epoch_unit(amounts: Floats) -> str | None:
    low, high = _EPOCH_SECONDS
    first, last = amounts.min(), amounts.max()
    return next(
        (u for u in ("s", "ms", "us", "ns") if low < first * UNIT_SECONDS[u] <= last * UNIT_SECONDS[u] < high), None
    )


def _assumed_unit(amounts: Floats, table: TraceTable, trace: TraceConfig, notes: list[str]) -> str:
    form, is_whole = table.layout.format, (amounts == amounts.round()).all()
    if form.time_unit and form.is_unit_certain:
        return form.time_unit
    is_sparse = not form.is_only_for_whole and np.ptp(amounts) / (len(amounts) - 1) >= _MIN_MEAN_GAP_MS
    if form.time_unit and (is_whole or is_sparse):
        notes.append(
            f"its times are read as milliseconds, as in {form.name}'s traces; trace.time_unit sets another unit"
        )
        return form.time_unit
    if is_whole and not form.counts_seconds:
        raise BadInput(
            f"{trace.path}: its times are whole numbers, from {amounts.min():.0f} to {amounts.max():.0f}, which may be "
            "seconds or milliseconds; say which with --set trace.time_unit=s or --set trace.time_unit=ms"
        )
    is_serial = _SERIAL_DATES[0] < amounts.min() and amounts.max() < _SERIAL_DATES[1]
    if is_serial and form.counts_seconds and not is_whole:
        notes.append(
            f"its times are read as a spreadsheet's dates, in days; {trace.section}.time_unit sets another unit"
        )
        return "d"
    notes.append(f"its times have no unit and are read as seconds; {trace.section}.time_unit sets another")
    if is_serial:
        notes.append("if its times are a spreadsheet's dates, which count days, format them as dates and save it again")
    return "s"


def _read_dates(cells: pa.ChunkedArray, example: str, trace: TraceConfig) -> Floats:
    for zone in (None, "UTC"):  # Arrow reads ISO 8601 a hundred times faster than pandas reads other spellings
        with suppress(pa.ArrowInvalid):
            return _from_first(cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())) * 1e-9
    cells = pc.replace_substring_regex(cells, r"(/\d{4}):", r"\1 ")  # a web server's log has 24/Mar/2025:23:59:58
    readings = [_parse_dates(cells, day_first) for day_first in _day_orders(cells, trace)]
    if not np.isfinite(readings[0]).any():
        raise BadInput(
            f"{trace.path}: the time {example[:40]!r} cannot be read; "
            "write times as numbers or like 2025-03-04 15:30:00.250"
        )
    if not np.array_equal(readings[0], readings[-1], equal_nan=True):
        raise BadInput(
            f"{trace.path}: dates like {example!r} may have the day or the month first; "
            f"say which with --set {trace.section}.day_first=true or --set {trace.section}.day_first=false"
        )
    return readings[0]


def _day_orders(cells: pa.ChunkedArray, trace: TraceConfig) -> list[bool]:
    """The values of `dayfirst` that the dates allow."""
    parts = pc.extract_regex(cells, r"^(?P<first>\d\d?)[/.-](?P<second>\d\d?)[/.-]").drop_null()
    if not len(parts):
        return [False]
    if trace.day_first is not None:
        return [trace.day_first]
    first, second = (_floats(pc.struct_field(parts, index)) for index in range(2))
    if first.max() > 12 or second.max() > 12 or not (np.ptp(first) or np.ptp(second)):
        return [bool(first.max() > 12)]
    return [True, False]


def _parse_dates(cells: pa.ChunkedArray, day_first: bool) -> Floats:
    import pandas as pd  # slow to import, and needed only here

    cells = pc.replace_substring_regex(cells, r"(:\d\d),(\d)", r"\1.\2")  # pandas 2 drops what follows a decimal comma
    with warnings.catch_warnings(action="ignore"):  # about the names of time zones, which are the same in every row
        dates = pd.to_datetime(cells.to_pandas(), format="mixed", dayfirst=day_first, errors="coerce", utc=True)
    return np.asarray((dates - dates.min()).dt.total_seconds(), float)
