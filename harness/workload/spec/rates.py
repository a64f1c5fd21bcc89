"""The `rates` of a curve, as a workload file gives them: a file's path, or times with their rates."""

from typing import Annotated, Literal, NamedTuple

from pydantic import PlainSerializer, PlainValidator

from cbench.harness.workload.curve import Curve
from cbench.harness.workload.spec.units import MAX_RATE, format_duration, parse_seconds

_END = "end"
_EXAMPLE = "{0s: 4, 10m: 12, 30m: end}"

TimeUnit = Literal["ns", "us", "ms", "s", "m", "h"]


class RateFile(NamedTuple):
    """A file of rates, and what a workload says about reading it."""

    path: str
    series: str | tuple[str, ...] | None = None
    per: float | None = None
    time_unit: TimeUnit | None = None
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None


def _parse(given: object) -> str | Curve:
    if isinstance(given, Curve) or (isinstance(given, str) and given.strip()):
        return given
    if not isinstance(given, dict) or len(given) < 2:
        raise ValueError(f"must be the path of a file of rates, or two or more times with rates, like {_EXAMPLE}")
    steps = {0.0 if time == 0 else parse_seconds(time): rate for time, rate in given.items()}
    if len(steps) < len(given):
        raise ValueError("a time is repeated; keep one")
    times_s = sorted(steps)
    rates = [steps[time_s] for time_s in times_s]
    if has_end := rates[-1] == _END:
        rates.pop()
    for rate in rates:
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= MAX_RATE:
            raise ValueError(f"{str(rate)[:40]} is not a rate from 0 to {MAX_RATE:,.0f}; write them like {_EXAMPLE}")
    if not any(rates):
        raise ValueError("every rate is 0, so nothing would arrive")
    return Curve([time_s - times_s[0] for time_s in times_s], rates) if has_end else Curve.from_samples(times_s, rates)


def _format(rates: str | Curve) -> object:
    if isinstance(rates, str):
        return rates
    return dict(zip(map(format_duration, rates.edges_s), (*rates.rates, _END), strict=True))


def _parse_series(given: object) -> str | tuple[str, ...]:
    names = given if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str | int | float) and str(name).strip() for name in names):
        raise ValueError("must be sum, a series' name or a list of names; put a name with braces in quotes")
    return tuple(map(str, names)) if names is given else str(given)


SeriesChoice = Annotated[
    str | tuple[str, ...],
    PlainValidator(_parse_series, json_schema_input_type=str | list[str]),
    PlainSerializer(lambda names: names if isinstance(names, str) else list(names)),
]
Rates = Annotated[
    str | Curve, PlainValidator(_parse, json_schema_input_type=str | dict[str, float | str]), PlainSerializer(_format)
]
