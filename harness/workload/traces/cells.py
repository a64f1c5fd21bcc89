"""Reads a trace's cells as lengths and times. A cell that holds neither becomes NaN."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbench.harness.arrays import Floats
from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.units import UNIT_SECONDS, unit_named
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.tables import TraceTable

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SPACES = "[\\s\u00a0\u202f'_]"
_CLOCK = r"^(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d+(?:[.,]\d+)?)$"
_DATE = (
    r"^(?:(?P<day>.*?)[T\s:]+)??(?P<hours>\d\d?):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+)?))?"
    r"[\s\pZ]*(?:(?P<half>[AaPp])[Mm])?\s*(?:Z|UTC|GMT)?(?P<zone>[-+]\d\d(?::?\d\d)?)?$"
)
_EPOCH_SECONDS = (5e8, 5e9)  # from 1985 to 2128
_SAMPLE = 200


def read_lengths(cells: pa.ChunkedArray) -> Floats:
    """Lengths are whole, so a mark before three digits groups thousands, and any other is a decimal mark."""
    if not _is_text(cells):
        return _floats(cells)
    with suppress(pa.ArrowInvalid):
        return _floats(cells.cast(pa.int64()))
    cells = pc.replace_substring_regex(cells, _SPACES, "")
    grouped = pc.match_substring_regex(cells, r"^[1-9]\d{0,2}([.,]\d{3})+$")
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, "[.,]", ""), cells)
    return _decimals(cells)


def read_times(table: TraceTable, trace: TraceConfig) -> tuple[Floats, list[str]]:
    """Seconds from any origin, and what had to be assumed."""
    cells = table.columns["timestamp"]
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        return _from_first(cells.cast(pa.int64())) * UNIT_SECONDS[cells.type.unit], []
    if not _is_text(cells):
        return _in_seconds(_floats(cells), table, trace)
    cells = pc.utf8_trim_whitespace(cells)
    samples = [text for text in cells.take(np.linspace(0, len(cells) - 1, _SAMPLE).astype(int)).to_pylist() if text]

    def mostly(pattern: str) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, text)) for text in samples) > len(samples)

    if mostly(r"[-+]?[\d.,\s]+([eE][-+]?\d+)?"):
        return _in_seconds(_decimals(cells), table, trace)
    if mostly(r"[\d.,]+\s*[^\W\d]+"):
        parts = pc.extract_regex(cells, r"^(?P<amount>[\d.,]+)\s*(?P<unit>\pL+)$")
        factors = _each(pc.struct_field(parts, "unit"), lambda name: UNIT_SECONDS.get(unit_named(name) or ""))
        return _decimals(pc.struct_field(parts, "amount")) * factors, []
    if mostly(_CLOCK):
        hours, minutes, seconds = (_decimals(pc.struct_field(pc.extract_regex(cells, _CLOCK), part)) for part in "hms")
        return np.nan_to_num(hours) * 3600 + minutes * 60 + seconds, []
    return _read_dates(cells, samples, trace), []


def _is_text(cells: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def _floats(cells: pa.ChunkedArray) -> Floats:
    if pa.types.is_nested(cells.type) or pa.types.is_boolean(cells.type):
        return np.full(len(cells), np.nan)
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _decimals(cells: pa.ChunkedArray) -> Floats:
    with suppress(pa.ArrowInvalid):
        return _floats(cells)
    cells = pc.replace_substring_regex(cells, _SPACES, "")
    for mark, pattern in ((",", r",\d{3}[.,]"), (".", r"\.\d{3}[.,]")):  # a mark that another follows groups thousands
        if pc.any(pc.match_substring_regex(cells, pattern)).as_py():
            cells = pc.replace_substring(cells, mark, "")
            break
    cells = pc.replace_substring(cells, ",", ".")
    return _floats(pc.if_else(pc.match_substring_regex(cells, f"^{_NUMBER}$"), cells, None))


def _from_first(ticks: pa.ChunkedArray) -> Floats:
    """Subtracts while the ticks are whole numbers, since a float cannot hold an epoch time to the nanosecond."""
    return _floats(pc.subtract(ticks, pc.min(ticks)))


def _in_seconds(amounts: Floats, table: TraceTable, trace: TraceConfig) -> tuple[Floats, list[str]]:
    valid, notes = amounts[np.isfinite(amounts)], []
    if not len(valid):
        return amounts, []
    low, high = _EPOCH_SECONDS
    epoch = (
        u
        for u in ("s", "ms", "us", "ns")
        if low < valid.min() * UNIT_SECONDS[u] <= valid.max() * UNIT_SECONDS[u] < high
    )
    unit = trace.time_unit or table.layout.header_unit or next(epoch, None) or table.layout.format.time_unit
    if unit is None and np.ptp(valid) > 0:
        if (valid == valid.round()).all():
            raise BadInput(
                f"{trace.path}: its times are whole numbers, from {valid.min():.0f} to {valid.max():.0f}, which may be "
                "seconds or milliseconds; say which with --set trace.time_unit=s or --set trace.time_unit=ms"
            )
        notes.append("its times have no unit and are read as seconds; trace.time_unit sets another")
    return (amounts - valid.min()) * UNIT_SECONDS[unit or "s"], notes


def _read_dates(cells: pa.ChunkedArray, samples: list[str], trace: TraceConfig) -> Floats:
    """Splits each cell into a day, a time of day and a zone. A trace has few days, so those are read one by one."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return _from_first(cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())) * 1e-9
    parts = pc.extract_regex(cells, _DATE)
    day, hours, minutes, seconds, half, zone = (pc.struct_field(parts, index) for index in range(6))
    clock = _decimals(hours)
    if pc.any(pc.not_equal(half, "")).as_py():
        clock = clock % 12 + _each(half, lambda letter: 12.0 * (letter.lower() == "p"))
    clock = clock * 3600 + _decimals(minutes) * 60 + np.nan_to_num(_decimals(seconds)) - _each(zone, _zone_seconds)
    orders = (True, False) if trace.day_first is None else (trace.day_first,)
    readings = [_each(day, partial(_day_number, day_first=first)) for first in orders]
    if not (most := max(np.isfinite(days).sum() for days in readings)):
        raise BadInput(
            f"{trace.path}: the time {next(iter(samples), '')[:40]!r} cannot be read; "
            "write times as numbers or like 2025-03-04 15:30:00.250"
        )
    best, *rivals = [days - np.nanmin(days) for days in readings if np.isfinite(days).sum() == most]
    if any(not np.array_equal(best, rival, equal_nan=True) for rival in rivals):
        raise BadInput(
            f"{trace.path}: dates like {samples[-1]!r} may have the day or the month first; "
            "say which with --set trace.day_first=true or --set trace.day_first=false"
        )
    return np.asarray(best * 86_400 + clock)


def _each(cells: pa.ChunkedArray, read: Callable[[str], float | None]) -> Floats:
    """For a column with few different texts."""
    texts = pc.unique(cells.drop_null())
    return _floats(pa.array(map(read, texts.to_pylist()), pa.float64()).take(pc.index_in(cells, texts)))


def _day_number(text: str, day_first: bool) -> int | None:
    words = re.sub(r"[\W_]+", " ", text).strip()
    order = "%d %m" if day_first else "%m %d"
    spellings = ("%Y %m %d", "%Y%m%d", f"{order} %Y", f"{order} %y", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y")
    for spelling in (*spellings, "%B %d %Y", "%a %d %b %Y", "%a %b %d %Y"):
        with suppress(ValueError):
            return datetime.strptime(words, spelling).toordinal()
    return None if words else 0


def _zone_seconds(text: str) -> float:
    digits = text[1:].replace(":", "").ljust(4, "0")
    return (int(digits[:2]) * 3600 + int(digits[2:]) * 60) * (-1 if text.startswith("-") else 1)
