"""Times, rates and limits as a workload file writes them."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, WithJsonSchema

from cbench.harness.errors import BadInput
from cbench.harness.formatting import number

MAX_REQUESTS = 10_000_000
MAX_TOKENS = 10_000_000
MAX_SECONDS = 366 * 86_400
MIN_RATE, MAX_RATE = 1e-6, 1e6

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86_400.0}
_UNIT_NAMES = {
    "μs": "us",
    "µs": "us",
    "msec": "ms",
    "millisecond": "ms",
    "sec": "s",
    "second": "s",
    "min": "m",
    "minute": "m",
    "hr": "h",
    "hour": "h",
    "day": "d",
}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_PART = rf"({_NUMBER})\s*([^\W\d]+)\s*"


class SpecModel(BaseModel):
    """A part of a workload file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True)
class Relative:
    """A fraction of the saturated rate, or a multiple of an idle latency. A probe makes it absolute."""

    factor: float
    text: str


def unit_named(name: str) -> str | None:
    name = name.strip().lower()
    return name if name in UNIT_SECONDS else _UNIT_NAMES.get(name) or _UNIT_NAMES.get(name.removesuffix("s"))


def parse_seconds(value: object) -> float:
    text = _as_text(value)
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit; write {text}s or {text}ms")
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART}){{1,4}}", text) else []
    units = [unit_named(name) for _, name in parts]
    if not parts or None in units:
        raise ValueError(f"{text!r} is not a time; write it like 500ms, 2s, 5m or 1h")
    total = sum(float(amount) * UNIT_SECONDS[unit] for (amount, _), unit in zip(parts, units, strict=True) if unit)
    if not 0 <= total <= MAX_SECONDS:
        raise ValueError(f"{text} is out of range; a time lies between 0s and 366d")
    return round(total, 12)


def format_duration(value: float | Relative) -> str:
    """The inverse of reading a time."""
    if isinstance(value, Relative):
        return value.text
    return f"{value * 1000:.12g}ms" if 0 < value < 1 else f"{value:.12g}s"


def parse_duration(value: object) -> float:
    seconds = parse_seconds(value)
    if not seconds:
        raise ValueError("must be longer than 0s")
    return seconds


def parse_rate(value: object) -> float | Relative:
    text = _as_text(value)
    match = re.fullmatch(rf"({_NUMBER})\s*(%|/s|rps|req/s|)", text)
    if not match:
        raise ValueError(f"{text!r} is not a rate; write requests/s like 4, or a part of saturation like 60%")
    amount = float(match[1])
    if not MIN_RATE <= amount <= (1000 if match[2] == "%" else MAX_RATE):
        raise ValueError(f"{text} is out of range; a rate is from {MIN_RATE:f} to {MAX_RATE:,.0f} a second, or 1000%")
    return Relative(amount / 100, f"{amount:g}%") if match[2] == "%" else amount


def _parse_limit(value: object) -> float | Relative:
    match = re.fullmatch(rf"({_NUMBER})\s*[x×]", _as_text(value))
    if not match:
        return parse_duration(value)
    factor = float(match[1])
    if not 0 < factor <= 1e6:
        raise ValueError("a multiple must be above 0, like 10x")
    return Relative(factor, f"{factor:g}x")


def parse_fraction(value: object) -> float:
    text = _as_text(value)
    match = re.fullmatch(rf"({_NUMBER})\s*(%?)", text)
    fraction = float(match[1]) / (100 if match[2] else 1) if match else math.nan
    if not 0 <= fraction <= 1:
        raise ValueError(f"{text} is not a fraction; write it like 0.9 or 90%")
    return fraction


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    text = _as_text(value)
    if isinstance(value, str) and re.fullmatch(_NUMBER, text):
        return int(text) if text.isdigit() else float(text)
    return value


def _as_text(value: object) -> str:
    return str(value).strip().lower()[:100]


def _format_rate(rate: float | Relative) -> float | str:
    return rate.text if isinstance(rate, Relative) else rate


def _schema(pattern: str, *, numbers: bool = False) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"] if numbers else "string", "pattern": pattern})


_TIME_SCHEMA = _schema(r"^[0-9.].*[a-zA-Z]$")
Seconds = Annotated[float, PlainValidator(parse_seconds), PlainSerializer(format_duration), _TIME_SCHEMA]
Duration = Annotated[float, PlainValidator(parse_duration), PlainSerializer(format_duration), _TIME_SCHEMA]
Limit = Annotated[float | Relative, PlainValidator(_parse_limit), PlainSerializer(format_duration), _TIME_SCHEMA]
Rate = Annotated[
    float | Relative, PlainValidator(parse_rate), PlainSerializer(_format_rate), _schema("^[0-9.]", numbers=True)
]
Fraction = Annotated[float, PlainValidator(parse_fraction), _schema("%$", numbers=True)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, le=MAX_REQUESTS), BeforeValidator(_whole)]
TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0, le=1e9)]


def check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise BadInput(
            f"the workload has about {number(requests)} requests, and a run holds {MAX_REQUESTS:,}; "
            "lower its rate or duration, or set requests"
        )


def check_keys(section: BaseModel, kind: str, needed: str, allowed: str) -> None:
    """For a section whose keys depend on its kind. In `needed`, `a|b` means one of the two."""
    given = {name for name, value in section if value is not None}
    known = set(re.split(r"[ |]", f"{needed} {allowed}"))
    stray = sorted(given - known)
    if stray:
        raise ValueError(f"{stray[0]} does not apply to {kind}, which takes {', '.join(sorted(known - {''}))}")
    for choice in needed.split():
        found = given & set(choice.split("|"))
        if len(found) != 1:
            either = choice.replace("|", " or ")
            raise ValueError(f"{kind} takes {either}, not both" if found else f"{kind} needs {either}")
