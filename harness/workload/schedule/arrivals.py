"""Arrival processes. Each makes a stream of rate 1 and bends its clock, so a new rate only rescales time."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from cbench.harness.arrays import Floats
from cbench.harness.workload.schedule.randomness import Seed, gamma_times
from cbench.harness.workload.spec.units import Count, Rate, Relative, Seconds, Section, Span, check_keys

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


class Arrival(Section):
    process: Literal["poisson", "gamma", "constant", "onoff", "ramp", "closed", "offline"] = "poisson"
    rate: Rate | None = Field(None, description="Mean arrivals a second, or a share of saturation such as 60%.")
    cv: float | None = Field(None, ge=0.01, le=30, description="The gaps' coefficient of variation; Poisson has 1.")
    burstiness: float | None = Field(None, ge=0.001, le=10_000, description="vLLM's spelling: 1 / cv².")
    on: Span | None = Field(None, description="How long each burst lasts.")
    off: Seconds | None = Field(None, description="How long each silence lasts.")
    start_rate: Rate | None = None
    end_rate: Rate | None = None
    concurrency: Count | None = Field(None, description="Users, who each send a request when their last one ends.")
    think: Seconds | None = Field(None, description="A user's pause between requests.")
    max_concurrency: Count | None = Field(None, description="Most requests in flight; the rest wait in the client.")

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
            raise ValueError("start_rate and end_rate must both be numbers or both be shares")
        return self

    @property
    def rates(self) -> dict[str, float | Relative]:
        return {key: rate for key in RATE_KEYS if (rate := getattr(self, key)) is not None}

    @property
    def is_relative(self) -> bool:
        return any(isinstance(rate, Relative) for rate in self.rates.values())

    @property
    def mean_rate(self) -> float:
        """A share, where the rates are relative; 0 where there is none."""
        rates = [rate.factor if isinstance(rate, Relative) else rate for rate in self.rates.values()]
        return sum(rates) / len(rates) if rates else 0.0

    @property
    def gap_cv(self) -> float:
        return 0.0 if self.process == "constant" else self.cv or (self.burstiness or 1.0) ** -0.5

    def scaled(self, factor: float, *, relative: bool = False) -> "Arrival":
        amounts = {key: factor * (r.factor if isinstance(r, Relative) else r) for key, r in self.rates.items()}
        rates = {key: Relative(a, f"{100 * a:.6g}%") if relative else float(f"{a:.6g}") for key, a in amounts.items()}
        return self.model_copy(update=rates)

    def times(self, seed: Seed, count: int, ramp_s: float) -> Floats:
        """The first `count` arrivals, of which the first is at 0. A ramp holds its end rate after `ramp_s`."""
        if self.process == "offline":
            return np.zeros(count)
        events = np.concatenate([[0.0], gamma_times(seed, 1.0, self.gap_cv, count - 1).cumsum()])
        match self:
            case Arrival(on=float(on), off=float(off)):
                busy = events / self.mean_rate * on / (on + off)
                return busy + busy // on * off
            case Arrival(start_rate=float(start), end_rate=float(end)):
                within = np.minimum(events, self.mean_rate * ramp_s)
                rate_then = np.sqrt(np.maximum(start**2 + 2 * within * (end - start) / ramp_s, 0))
                return np.asarray(2 * within / (start + rate_then) + (events - within) / end)
        return events / self.mean_rate

    def describe(self) -> str:
        given = self.model_dump(exclude_none=True, exclude={"process"})
        spelt = [f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}" for key, value in given.items()]
        return f"{self.process} ({', '.join(spelt)})" if spelt else self.process
