"""Arrival processes and length distributions, as a workload file declares them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapSerializer, model_validator

from cbench.harness.errors import BadInput
from cbench.harness.formatting import number, seconds
from cbench.harness.workload.curve import Curve
from cbench.harness.workload.spec.rates import RateFile, Rates, SeriesChoice, TimeUnit
from cbench.harness.workload.spec.units import (
    MAX_TOKENS,
    Count,
    Duration,
    Fraction,
    Positive,
    Rate,
    Relative,
    Seconds,
    SpecModel,
    TokenCount,
    check_keys,
)

_READING_KEYS = RateFile._fields[1:]
PROCESS_KEYS = {  # needed, and allowed
    "poisson": ("rate", "max_concurrency"),
    "gamma": ("rate cv|burstiness", "max_concurrency"),
    "constant": ("rate", "max_concurrency"),
    "onoff": ("rate on off", "max_concurrency"),
    "ramp": ("start_rate end_rate", "max_concurrency"),
    "curve": ("rates", f"rate scale cv burstiness start end speed max_concurrency {' '.join(_READING_KEYS)}"),
    "closed": ("concurrency", "think"),
    "offline": ("", "max_concurrency"),
}
IMPLIED_PROCESS = {  # the first that is given decides
    "rates": "curve",
    "cv": "gamma",
    "burstiness": "gamma",
    "concurrency": "closed",
    "on": "onoff",
    "end_rate": "ramp",
}
RATE_KEYS = ("rate", "start_rate", "end_rate")
MIN_CV, MAX_CV = 0.01, 30


class Arrival(SpecModel):
    process: Literal["poisson", "gamma", "constant", "onoff", "ramp", "curve", "closed", "offline"] = "poisson"
    rate: Rate | None = Field(None, description="Mean arrivals a second, or a percentage of saturation such as 60%.")
    cv: float | None = Field(
        None, ge=MIN_CV, le=MAX_CV, description="The gaps' coefficient of variation; Poisson has 1."
    )
    burstiness: float | None = Field(None, ge=0.001, le=10_000, description="As in vLLM: 1 / cv².")
    on: Duration | None = Field(None, description="How long each burst lasts.")
    off: Seconds | None = Field(None, description="How long each silence lasts.")
    start_rate: Rate | None = None
    end_rate: Rate | None = None
    rates: Rates | None = Field(None, description="A file of times and requests/s, or like {0s: 4, 10m: 12}.")
    scale: float | None = Field(None, ge=1e-9, le=1e6, description="Multiplies every rate of a curve.")
    start: Seconds | None = Field(None, description="The window's start, from the curve's first time.")
    end: Duration | None = None
    speed: float | None = Field(None, ge=1e-6, le=1e6, description="2 plays a curve in half the time, at its rates.")
    series: SeriesChoice | None = Field(None, description="Which of the file's series to use: a name, a list, or sum.")
    per: Duration | None = Field(None, description="Each value in the file counts the requests in so long.")
    time_unit: TimeUnit | None = None
    day_first: bool | None = Field(None, description="Whether 03/04/2025 is the third of April.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark, where 1,200 is ambiguous.")
    concurrency: Count | None = Field(None, description="Users, who each send a request when their last one ends.")
    think: Seconds | None = Field(None, description="A user's pause between requests.")
    max_concurrency: Count | None = Field(None, description="A cap on requests in flight; the rest wait in the client.")

    @model_validator(mode="before")
    @classmethod
    def _imply_process(cls, given: Any) -> Any:
        if isinstance(given, dict) and "process" not in given:
            implied = (process for key, process in IMPLIED_PROCESS.items() if key in given)
            return {"process": next(implied, "poisson")} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed, allowed = PROCESS_KEYS[self.process]
        check_keys(self, self.process, needed, f"{allowed} process")
        if isinstance(self.start_rate, Relative) != isinstance(self.end_rate, Relative):
            raise ValueError("start_rate and end_rate must both be numbers or both be percentages")
        for one, other in (("cv", "burstiness"), ("rate", "scale")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"{self.process} takes {one} or {other}, not both")
        if isinstance(self.rates, Curve) and (key := next((k for k in _READING_KEYS if getattr(self, k)), None)):
            raise ValueError(f"{key} applies only where rates is a file")
        if self.end and self.end <= (self.start or 0):
            raise ValueError("end must come after start")
        return self

    @property
    def given_rates(self) -> dict[str, float | Relative]:
        return {key: rate for key in RATE_KEYS if (rate := getattr(self, key)) is not None}

    @property
    def has_rate(self) -> bool:
        return bool(self.given_rates or self.rates)

    @property
    def is_relative(self) -> bool:
        return any(isinstance(rate, Relative) for rate in self.given_rates.values())

    @property
    def mean_rate(self) -> float:
        """A fraction, where the rates are relative; 0 where there is none."""
        rates = [rate.factor if isinstance(rate, Relative) else rate for rate in self.given_rates.values()]
        if rates:
            return sum(rates) / len(rates)
        return curve.mean if (curve := self.curve) else 0.0

    @property
    def first_rate(self) -> float:
        """What a warm-up offers. For a curve it is the first rate above 0."""
        if curve := self.curve:
            return next(filter(None, curve.rates))
        return self.start_rate if isinstance(self.start_rate, float) else self.mean_rate

    @property
    def curve(self) -> Curve | None:
        """As it is played: within the window, at the speed, and at the mean rate. A relative one has fractions."""
        if self.rates is None:
            return None
        curve = self._read()[0]
        if self.start or self.end:
            if (self.start or 0) >= curve.span_s:
                raise BadInput(f"arrival.start is past the curve's end, which is at {seconds(curve.span_s)}")
            curve = curve.window(self.start or 0, self.end or math.inf)
        if not curve.total:
            raise BadInput("every rate of the curve between arrival.start and arrival.end is 0; widen the window")
        if factor := self.mean_rate / curve.mean if self.rate else self.scale:
            curve = curve.scaled(factor)
        return curve.faster(self.speed) if self.speed else curve

    @property
    def notes(self) -> tuple[str, ...]:
        """What had to be assumed in reading a curve's file."""
        return self._read()[1] if self.rates else ()

    def _read(self) -> tuple[Curve, tuple[str, ...]]:
        if isinstance(self.rates, Curve):
            return self.rates, ()
        from cbench.harness.workload.traces.rate_file import read_rates  # pyarrow is slow to import

        return read_rates(RateFile(str(self.rates), *(getattr(self, key) for key in _READING_KEYS)))

    def expected(self, span_s: float) -> float:
        """The arrivals within so long from the start. A ramp counts at its mean rate."""
        return float(curve.expected(span_s)) if (curve := self.curve) else self.mean_rate * span_s

    def with_curve(self, curve: Curve) -> "Arrival":
        """The same burstiness and cap, on exactly that curve."""
        even = {"cv": MIN_CV} if self.process == "constant" else {}
        return Arrival.model_validate({"rates": curve} | even | self._kept())

    def steady(self, rate: float) -> "Arrival":
        """The same burstiness and cap, at a constant rate."""
        even = {"process": "constant"} if self.process == "constant" else {}
        return Arrival.model_validate({"rate": 1} | even | self._kept()).model_copy(update={"rate": float(rate)})

    def _kept(self) -> dict[str, object]:
        return self.model_dump(include={"cv", "burstiness", "max_concurrency"}, exclude_none=True)

    def at_start(self) -> "Arrival":
        """A process that keeps the first rate of a ramp or a curve."""
        return self.steady(self.first_rate) if self.process in ("ramp", "curve") else self

    @property
    def gap_cv(self) -> float:
        return 0.0 if self.process == "constant" else self.cv or (self.burstiness or 1.0) ** -0.5

    def scaled(self, factor: float, *, relative: bool = False) -> "Arrival":
        given = {"rate": self.mean_rate} if self.rates else self.given_rates
        amounts = {key: factor * (r.factor if isinstance(r, Relative) else r) for key, r in given.items()}
        rates = {key: Relative(a, f"{100 * a:.6g}%") if relative else float(f"{a:.6g}") for key, a in amounts.items()}
        return self.model_copy(update={**rates, "scale": None} if self.scale else rates)

    def describe(self) -> str:
        given = self.model_dump(exclude_none=True, exclude={"process", "rates", "time_unit", "day_first", "decimal"})
        parts = [f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}" for key, value in given.items()]
        if curve := self.curve:
            name = Path(self.rates).name if isinstance(self.rates, str) else "rates"
            levels = f", mean {number(curve.mean)}/s, peak {number(curve.peak)}/s" * (not self.is_relative)
            parts.insert(0, f"{name} over {seconds(curve.span_s)}{levels}")
        return f"{self.process} ({', '.join(parts)})" if parts else self.process


_DISTRIBUTION_KEYS = {  # needed, and allowed beside min and max
    "fixed": ("value", ""),
    "lognormal": ("median|mean sigma", ""),
    "normal": ("mean std", ""),
    "uniform": ("min max", ""),
    "exponential": ("mean", ""),
    "zipf": ("alpha max", ""),
    "empirical": ("values|quantiles", "weights"),
    "mixture": ("parts", ""),
}

Typical = Annotated[float, Field(gt=0, le=MAX_TOKENS)]


class Distribution(SpecModel):
    dist: Literal["fixed", "lognormal", "normal", "uniform", "exponential", "zipf", "empirical", "mixture"]
    value: TokenCount | None = None
    median: Typical | None = None
    mean: Typical | None = None
    sigma: float | None = Field(None, ge=0, le=10, description="The standard deviation of the logarithm.")
    std: float | None = Field(None, ge=0, le=MAX_TOKENS)
    alpha: float | None = Field(None, gt=0, le=20, description="The k-th length from min has the weight k^-alpha.")
    values: list[TokenCount] | None = Field(None, min_length=1)
    weights: list[Positive] | None = None
    quantiles: dict[Fraction, TokenCount] | None = Field(
        None, description="From 0 to 1; lengths between are interpolated."
    )
    parts: list["Distribution"] | None = Field(None, min_length=1)
    weight: Positive | None = Field(None, description="For a part of a mixture. Default: 1.")
    min: TokenCount | None = Field(None, description="Shorter draws are raised to this.")
    max: TokenCount | None = Field(None, description="Longer draws are cut to this.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed, allowed = _DISTRIBUTION_KEYS[self.dist]
        check_keys(self, self.dist, needed, f"{allowed} dist min max weight")
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        if self.weights is not None and len(self.weights) != len(self.values or ()):
            raise ValueError("weights needs one entry for each of values")
        if self.quantiles is not None:
            lengths = [length for _, length in sorted(self.quantiles.items())]
            if not {0, 1} <= set(self.quantiles) or lengths != sorted(lengths):
                raise ValueError("quantiles must run from 0 to 1 and never fall, like {0: 8, 0.5: 200, 1: 2000}")
        return self

    def describe(self) -> str:
        if self.value:
            return str(self.value)
        given = {name: value for name, value in self if value is not None and name != "dist"}
        parts = (f"{len(v)} {name}" if isinstance(v, list | dict) else f"{name} {v:g}" for name, v in given.items())
        return f"{self.dist} ({', '.join(parts)})"


def _expand(value: Any) -> Any:
    return {"dist": "fixed", "value": value} if isinstance(value, int | float | str) else value


Length = Annotated[
    Distribution,
    BeforeValidator(_expand, json_schema_input_type=TokenCount | Distribution),
    WrapSerializer(lambda length, dump: length.value if length.model_fields_set == {"dist", "value"} else dump(length)),
]
