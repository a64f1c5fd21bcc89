"""Makes one curve of the series in a file of rates, or says why it cannot."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from cbench.harness.arrays import Floats
from cbench.harness.errors import BadInput
from cbench.harness.formatting import number, pluralize, seconds
from cbench.harness.workload.curve import Curve
from cbench.harness.workload.spec.rates import RateFile
from cbench.harness.workload.spec.units import MAX_RATE, MAX_SECONDS, format_duration
from cbench.harness.workload.traces.rate_series import Series, read_series
from cbench.harness.workload.traces.rate_tables import words

_SUM = "sum"
_MAX_LISTED = 8
_LONG_GAP = 2.5  # usual steps; one missed sample is no long gap
_TOTAL_WITHIN = 0.02  # a dashboard rounds each series to three digits
_TOTAL_NAME = re.compile(r"(grand )?total( req\w*| rate| rps| qps)?|all( \w+)?|sum|overall")
_COUNTER_NAME = re.compile(r"_(total|count)\b|cumulative|counter", re.IGNORECASE)
_COUNT_NAME = re.compile(r"(num |n |total )?(requests|hits|calls)|(request )?count")
# A series with no telling name is taken for a counter only if it is longer and larger than a ramp that someone typed.
_COUNTER_POINTS, _COUNTER_VALUE = 6, 1000


def read_rates(file: RateFile) -> tuple[Curve, tuple[str, ...]]:
    """The curve, and notes on what had to be assumed."""
    try:
        status = Path(file.path).stat()
    except (OSError, ValueError) as error:
        raise BadInput(f"{file.path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    return _read_rates(file, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=16)
def _read_rates(file: RateFile, _version: object) -> tuple[Curve, tuple[str, ...]]:
    notes: list[str] = []
    parts = [_checked(series, file, notes) for series in _chosen(read_series(file, notes), file)]
    times_s, rates = _summed(parts, file, notes) if len(parts) > 1 else (parts[0].times_s, parts[0].values)
    curve = _held(times_s, rates, file, notes)
    return curve, tuple(f"{Path(file.path).name}: {note}" for note in dict.fromkeys(notes))


def _chosen(found: list[Series], file: RateFile) -> list[Series]:
    found = [series for series in found if series.problem or np.isfinite(series.values).any()]
    if not found:
        raise BadInput(f"{file.path} has no rates: all its values are empty")
    names = ", ".join(series.name[:80] for series in found[:_MAX_LISTED]) + ", …" * (len(found) > _MAX_LISTED)
    if not file.series:
        if len(found) > 1:
            raise BadInput(
                f"{file.path} has {len(found):,} series ({names}); "
                "choose one with --set arrival.series=NAME, or add them with --set arrival.series=sum"
            )
        return found
    if file.series == _SUM and not any(series.name == _SUM for series in found):
        return found
    chosen = {}
    for name in [file.series] if isinstance(file.series, str) else file.series:
        matches = [series for series in found if series.name == name]
        matches = matches or [series for series in found if f" {words(name)} " in f" {words(series.name)} "]
        if len(matches) != 1:
            raise BadInput(f"{file.path} has {len(matches) or 'no'} series named {name[:80]}; it has {names}")
        chosen[id(matches[0])] = matches[0]
    return list(chosen.values())


def _checked(series: Series, file: RateFile, notes: list[str]) -> Series:
    """In order of time, with each time once."""
    if series.problem:
        raise BadInput(f"{file.path}: {series.problem}")
    if len(negative := np.flatnonzero(series.values < 0)):
        raise BadInput(f"{file.path}: the rate at {series.places[negative[0]]} is negative; a rate is 0 or more")
    if (np.diff(series.times_s) < 0).any():
        notes.append("its rows were not in order of time, and are sorted")
    order = np.lexsort([series.values, series.times_s])  # an empty value comes last among those of one time
    times_s, values = series.times_s[order], series.values[order]
    is_repeat = np.diff(times_s) == 0
    if len(clashes := np.flatnonzero(is_repeat & (np.diff(values) > 0))):
        first, second = (series.places[row] for row in sorted(order[clashes[0] : clashes[0] + 2]))
        raise BadInput(
            f"{file.path}: {first} and {second} have the same time and different rates; "
            "keep one, name each row's series in a column, or write the times in UTC if the clocks went back"
        )
    if is_repeat.any():
        notes.append(f"left out {pluralize(int(is_repeat.sum()), 'row')} with a repeated time")
    is_kept = np.append(True, ~is_repeat)
    series = replace(series, times_s=times_s[is_kept], values=values[is_kept])
    _check_meaning(series, file, notes)
    return series


def _check_meaning(series: Series, file: RateFile, notes: list[str]) -> None:
    """A running total, or a count in each step, would pass for a far higher rate."""
    values = series.values[np.isfinite(series.values)]
    if series.has_unit or len(values) < 3:
        return
    changes, is_whole = np.diff(values), bool((values == values.round()).all())
    resets = (changes < 0) & (values[1:] < values[:-1] / 2)
    only_rises = (changes > 0).sum() > _COUNTER_POINTS * resets.sum() and not ((changes < 0) & ~resets).any()
    is_large = is_whole and len(values) >= _COUNTER_POINTS and values.max() >= _COUNTER_VALUE
    if only_rises and (is_large or _COUNTER_NAME.search(series.metric)):
        raise BadInput(
            f"{file.path}: its values only rise, to {number(values.max())}, so they look like a counter; "
            "export sum(rate(COUNTER[5m])), or add --set arrival.per=1s if they are requests/s"
        )
    step_s = float(np.median(np.diff(series.times_s)))
    if is_whole and step_s != 1 and _COUNT_NAME.fullmatch(words(series.metric)):
        per = format_duration(step_s)
        notes.append(f"its values are read as requests/s; if they count each step's, add --set arrival.per={per}")


def _long_gap_s(times_s: Floats) -> float:
    """No step is a gap in a table whose times are as uneven as a person may write them."""
    steps_s = np.diff(times_s)
    if not len(steps_s):
        return np.inf
    usual_s = float(np.percentile(steps_s, 50, method="lower"))
    return _LONG_GAP * usual_s if np.isclose(steps_s, usual_s, rtol=0.1).mean() > 0.5 else np.inf


def _summed(parts: list[Series], file: RateFile, notes: list[str]) -> tuple[Floats, Floats]:
    """A series adds nothing before it begins, after it ends or in a long gap, as when a replica is not running."""
    times_s = np.unique(np.concatenate([series.times_s for series in parts]))
    columns = np.array([_values_at(series, times_s) for series in parts])
    total = np.nansum(columns, axis=0)
    for series, column in zip(parts, np.nan_to_num(columns), strict=True):
        is_their_sum = len(parts) > 2 and abs(total - 2 * column).sum() < _TOTAL_WITHIN * column.sum()
        if file.series == _SUM and (is_their_sum or _TOTAL_NAME.fullmatch(words(series.name))):
            raise BadInput(
                f"{file.path}: {series.name[:80]} looks like the total of the other series, so a sum would count "
                "requests twice; choose it with --set arrival.series=NAME, or list those to add like [NAME, NAME]"
            )
    is_missing = np.isnan(columns)
    if len(holes := np.argwhere(is_missing & ~is_missing.all(axis=0))):
        partial, (series_place, time_place) = len(set(holes[:, 0].tolist())), holes[0]
        notes.append(
            f"{partial:,} of the {len(parts):,} series are missing at some times, and count as 0 there, "
            f"such as {parts[series_place].name[:80]} from {seconds(times_s[time_place] - times_s[0])}"
        )
    return times_s, np.where(is_missing.all(axis=0), np.nan, total)


def _values_at(series: Series, times_s: Floats) -> Floats:
    is_known = np.isfinite(series.values)
    own_s, values = series.times_s[is_known], series.values[is_known]
    steps_s = np.diff(own_s)
    usual_s = float(np.median(steps_s if len(steps_s) else np.diff(times_s))) if len(times_s) > 1 else np.inf
    lasts_s = np.append(np.where(steps_s > _long_gap_s(own_s), usual_s, steps_s), usual_s)
    latest = np.searchsorted(own_s, times_s, "right") - 1
    is_held = (latest >= 0) & ((times_s - own_s[latest]).round(6) < lasts_s[latest].round(6))
    return np.where(is_held, values[latest], np.nan)


def _held(times_s: Floats, rates: Floats, file: RateFile, notes: list[str]) -> Curve:
    known = np.flatnonzero(np.isfinite(rates))
    if len(known) < 2:
        raise BadInput(f"{file.path} has a rate for only one time, and a curve needs two; for one rate, use --rate")
    if empty := len(rates) - len(known):
        notes.append(f"it has no value at {pluralize(empty, 'time')}; a rate holds until the next one that it has")
    last_s = times_s[known[-1]] - times_s[known[-1] - 1]
    times_s, rates = times_s[known] - times_s[known[0]], rates[known]
    steps_s = np.diff(times_s)
    if gaps := int((steps_s > _long_gap_s(times_s)).sum()):
        longest = steps_s.argmax()
        notes.append(
            f"it has {pluralize(gaps, 'long gap')}; {number(rates[longest])}/s is held across the longest, "
            f"for {seconds(steps_s[longest])} from {seconds(times_s[longest])}; add a row of 0 if nothing arrived then"
        )
    if not rates.any():
        raise BadInput(f"{file.path}: every rate is 0, so nothing would arrive")
    if rates.max() > MAX_RATE:
        raise BadInput(f"{file.path}: {number(rates.max())} a second is above the highest rate, {MAX_RATE:,.0f}")
    if times_s[-1] + last_s > MAX_SECONDS:
        raise BadInput(f"{file.path} spans more than 366 days; check its times, or give arrival.time_unit")
    return Curve(np.append(times_s, times_s[-1] + last_s).round(9), rates)
