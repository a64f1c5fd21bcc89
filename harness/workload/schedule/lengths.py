"""Distributions of whole numbers: token counts and turns."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, WrapSerializer, model_validator

from cbench.harness.arrays import Floats, Ints
from cbench.harness.workload.schedule.randomness import Seed
from cbench.harness.workload.spec.units import MAX_TOKENS, Positive, Section, Share, Tokens, check_keys

_KEYS = {  # needed, and allowed beside min and max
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


class Distribution(Section):
    dist: Literal["fixed", "lognormal", "normal", "uniform", "exponential", "zipf", "empirical", "mixture"]
    value: Tokens | None = None
    median: Typical | None = None
    mean: Typical | None = None
    sigma: float | None = Field(None, ge=0, le=10, description="The standard deviation of the logarithm.")
    std: float | None = Field(None, ge=0, le=MAX_TOKENS)
    alpha: float | None = Field(None, gt=0, le=20, description="The k-th length from min has the weight k^-alpha.")
    values: list[Tokens] | None = Field(None, min_length=1)
    weights: list[Positive] | None = None
    quantiles: dict[Share, Tokens] | None = Field(None, description="From 0 to 1; lengths between are interpolated.")
    parts: list["Distribution"] | None = Field(None, min_length=1)
    weight: Positive | None = Field(None, description="For a part of a mixture. Default: 1.")
    min: Tokens | None = Field(None, description="Shorter draws are raised to this.")
    max: Tokens | None = Field(None, description="Longer draws are cut to this.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed, allowed = _KEYS[self.dist]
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

    def draw(self, seed: Seed, count: int) -> Ints:
        return np.rint(self._unrounded(seed, count)).clip(self.min or 1, self.max or MAX_TOKENS).astype(np.int64)

    def _unrounded(self, seed: Seed, count: int) -> Floats | Ints:
        random, least, most = seed.generator(), self.min or 1, self.max or MAX_TOKENS
        match self:
            case Distribution(value=int(value)):
                return np.full(count, value)
            case Distribution(sigma=float(sigma), median=float(median)):
                return random.lognormal(math.log(median), sigma, count)
            case Distribution(sigma=float(sigma), mean=float(mean)):
                return random.lognormal(math.log(mean) - sigma**2 / 2, sigma, count)
            case Distribution(std=float(std), mean=float(mean)):
                return random.normal(mean, std, count)
            case Distribution(mean=float(mean)):
                return random.exponential(mean, count)
            case Distribution(alpha=float(alpha)):
                return least + _choose(random, np.arange(1.0, most - least + 2) ** -alpha, count)
            case Distribution(values=list(values)):
                return np.array(values)[_choose(random, self.weights or np.ones(len(values)), count)]
            case Distribution(quantiles=dict(quantiles)):
                shares, lengths = np.array(sorted(quantiles.items())).T
                return np.asarray(np.exp(np.interp(random.random(count), shares, np.log(lengths))))
            case Distribution(parts=list(parts)):
                chosen, drawn = _choose(random, [part.weight or 1 for part in parts], count), np.empty(count)
                for index, part in enumerate(parts):
                    drawn[chosen == index] = part.draw(seed / index, int((chosen == index).sum()))
                return drawn
        return np.floor(random.uniform(least, most + 1, count))

    def describe(self) -> str:
        if self.value:
            return str(self.value)
        given = {name: value for name, value in self if value is not None and name != "dist"}
        spelt = (f"{len(v)} {name}" if isinstance(v, list | dict) else f"{name} {v:g}" for name, v in given.items())
        return f"{self.dist} ({', '.join(spelt)})"


def _choose(random: np.random.Generator, weights: Any, count: int) -> Ints:
    edges = np.cumsum(weights)
    return np.searchsorted(edges, random.random(count) * edges[-1], side="right")


def _expand(value: Any) -> Any:
    return {"dist": "fixed", "value": value} if isinstance(value, int | float | str) else value


Length = Annotated[
    Distribution,
    BeforeValidator(_expand, json_schema_input_type=Tokens | Distribution),
    WrapSerializer(lambda length, dump: length.value if length.model_fields_set == {"dist", "value"} else dump(length)),
]
