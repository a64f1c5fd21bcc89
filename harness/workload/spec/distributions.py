"""Arrival processes and length distributions, as a workload file declares them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapSerializer, model_validator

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

PROCESS_KEYS = {  # needed, and allowed
    "poisson": ("rate", "max_concurrency"),
    "gamma": ("rate cv|burstiness", "max_concurrency"),
    "constant": ("rate", "max_concurrency"),
    "onoff": ("rate on off", "max_concurrency"),
    "ramp": ("start_rate end_rate", "max_concurrency"),
    "closed": ("concurrency", "think"),
    "offline": ("", "max_concurrency"),
}
IMPLIED_PROCESS = {"cv": "gamma", "burstiness": "gamma", "concurrency": "closed", "on": "onoff", "end_rate": "ramp"}
RATE_KEYS = ("rate", "start_rate", "end_rate")


class Arrival(SpecModel):
    process: Literal["poisson", "gamma", "constant", "onoff", "ramp", "closed", "offline"] = "poisson"
    rate: Rate | None = Field(None, description="Mean arrivals a second, or a percentage of saturation such as 60%.")
    cv: float | None = Field(None, ge=0.01, le=30, description="The gaps' coefficient of variation; Poisson has 1.")
    burstiness: float | None = Field(None, ge=0.001, le=10_000, description="As in vLLM: 1 / cv².")
    on: Duration | None = Field(None, description="How long each burst lasts.")
    off: Seconds | None = Field(None, description="How long each silence lasts.")
    start_rate: Rate | None = None
    end_rate: Rate | None = None
    concurrency: Count | None = Field(None, description="Users, who each send a request when their last one ends.")
    think: Seconds | None = Field(None, description="A user's pause between requests.")
    max_concurrency: Count | None = Field(None, description="A cap on requests in flight; the rest wait in the client.")

    @model_validator(mode="before")
    @classmethod
    def _imply_process(cls, given: Any) -> Any:
        if isinstance(given, dict) and "process" not in given:
            return {
                "process": next((IMPLIED_PROCESS[key] for key in given if key in IMPLIED_PROCESS), "poisson")
            } | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed, allowed = PROCESS_KEYS[self.process]
        check_keys(self, self.process, needed, f"{allowed} process")
        if isinstance(self.start_rate, Relative) != isinstance(self.end_rate, Relative):
            raise ValueError("start_rate and end_rate must both be numbers or both be percentages")
        return self

    @property
    def rates(self) -> dict[str, float | Relative]:
        return {key: rate for key in RATE_KEYS if (rate := getattr(self, key)) is not None}

    @property
    def is_relative(self) -> bool:
        return any(isinstance(rate, Relative) for rate in self.rates.values())

    @property
    def mean_rate(self) -> float:
        """A fraction, where the rates are relative; 0 where there is none."""
        rates = [rate.factor if isinstance(rate, Relative) else rate for rate in self.rates.values()]
        return sum(rates) / len(rates) if rates else 0.0

    @property
    def gap_cv(self) -> float:
        return 0.0 if self.process == "constant" else self.cv or (self.burstiness or 1.0) ** -0.5

    def scaled(self, factor: float, *, relative: bool = False) -> "Arrival":
        amounts = {key: factor * (r.factor if isinstance(r, Relative) else r) for key, r in self.rates.items()}
        rates = {key: Relative(a, f"{100 * a:.6g}%") if relative else float(f"{a:.6g}") for key, a in amounts.items()}
        return self.model_copy(update=rates)

    def describe(self) -> str:
        given = self.model_dump(exclude_none=True, exclude={"process"})
        parts = [f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}" for key, value in given.items()]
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
