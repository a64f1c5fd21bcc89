"""A service level objective: limits that each request must meet, and limits on percentiles."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import ConfigDict, Field, model_validator

from cbench.harness.formatting import suggestion
from cbench.harness.metrics import PERCENTILE_LIMITS, REQUEST_LIMITS
from cbench.harness.workload.spec.units import Fraction, Limit, Relative, SpecModel

_PERCENTILE_KEY = re.compile(r"p(\d+(?:\.\d+)?)_(\w+)")


class PercentileLimit(NamedTuple):
    key: str  # as the user wrote it, like p99_ttft
    metric: str
    percentile: float  # above 0, and at most 100
    limit: float | Relative  # in seconds, once a probe has resolved it


def limit_metric(key: str) -> str:
    """The metric that a key limits: `ttft` for both `ttft` and `p99_ttft`."""
    match = _PERCENTILE_KEY.fullmatch(key)
    return match[2] if match else key


def _describe_keys(schema: dict[str, Any]) -> None:
    limit = schema["additionalProperties"]
    schema["properties"] |= dict.fromkeys(REQUEST_LIMITS, limit)
    schema["patternProperties"] = {rf"^p[0-9.]+_({'|'.join(PERCENTILE_LIMITS)})$": limit}
    schema["additionalProperties"] = False


class Slo(SpecModel):
    """Each limit is a time, or a multiple of the idle median such as 10x."""

    model_config = ConfigDict(extra="allow", json_schema_extra=_describe_keys)
    __pydantic_extra__: dict[str, Limit | None] = Field(init=False)

    attainment: Fraction = Field(0.9, description="The fraction of requests that must meet every per-request limit.")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for key in given:
                _check_key(str(key))
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.all_limits:
            raise ValueError(f"needs at least one of {', '.join(REQUEST_LIMITS)}, or a percentile like p99_ttft")
        return self

    @property
    def all_limits(self) -> dict[str, float | Relative]:
        """Both kinds of limit, by key."""
        return {key: limit for key, limit in self.__pydantic_extra__.items() if limit is not None}

    @property
    def limits(self) -> dict[str, float | Relative]:
        """The per-request limits, by metric. An SLO on percentiles alone has none."""
        given = self.all_limits
        return {name: given[name] for name in REQUEST_LIMITS if name in given}

    @property
    def percentile_limits(self) -> list[PercentileLimit]:
        matches = [(_PERCENTILE_KEY.fullmatch(key), limit) for key, limit in self.all_limits.items()]
        return [PercentileLimit(match[0], match[2], float(match[1]), limit) for match, limit in matches if match]

    def with_limits(self, limits: Mapping[str, float]) -> "Slo":
        return self.model_copy(update=limits)


class UnknownSloKey(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _check_key(key: str) -> None:
    match = _PERCENTILE_KEY.fullmatch(key)
    if match and not 0 < float(match[1]) <= 100:
        raise UnknownSloKey(key, "a percentile is above 0 and at most 100, like p99 or p99.9")
    if match and match[2] not in PERCENTILE_LIMITS:
        raise UnknownSloKey(key, f"unknown key; {suggestion(key, [f'p{match[1]}_{m}' for m in PERCENTILE_LIMITS])}")
    if key in PERCENTILE_LIMITS and key not in REQUEST_LIMITS:
        raise UnknownSloKey(key, f"a request has many of these; limit a percentile like p99_{key}, or max_{key}")
    if not match and key not in (*REQUEST_LIMITS, "attainment"):
        swapped = "_".join(reversed(key.rsplit("_", 1)))  # ttft_p99
        choices = (
            [swapped] if limit_metric(swapped) in PERCENTILE_LIMITS else [*REQUEST_LIMITS, "attainment", "p99_ttft"]
        )
        raise UnknownSloKey(key, f"unknown key; {suggestion(swapped if len(choices) == 1 else key, choices)}")
