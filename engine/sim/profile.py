"""A cost profile: what a step costs, as a sum of terms."""

import json
from bisect import bisect_left
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from cbench.engine.core.errors import OptionError
from cbench.engine.core.outputs import Step

FORMAT_VERSION = 1

Ms = Annotated[float, Field(ge=0, le=1e9)]
Curve = list[tuple[Annotated[int, Field(ge=1)], Ms]]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Source(_Strict):
    """Where the terms come from, and the engine that they describe."""

    kind: Literal["hand-written", "calibrated", "data sheet"] = "hand-written"
    hardware: str | None = None
    model: str | None = None
    dtype: str | None = None
    gpu: bool = True  # chooses the default token budget and slots
    max_context: int | None = Field(None, ge=2)
    kv_tokens: int | None = Field(None, ge=16, le=1 << 26)
    kv_token_bytes: int = Field(0, ge=0)
    held_out_error: dict[str, float] = {}


class Profile(_Strict):
    format_version: int = FORMAT_VERSION
    step_ms: Ms
    tokens_ms: Curve = []
    samples_ms: Curve = []
    sequence_ms: Ms = 0
    context_token_ms: Ms = 0
    attention_pair_ms: Ms = 0
    swap_gb_ms: Ms = 0
    host_ms: Ms = 0
    host_sequence_ms: Ms = 0
    request_ms: Ms = 0  # the way through HTTP, there and back
    overlap: bool = False
    draft_acceptance: float = Field(0.5, ge=0, le=1)
    source: Source = Source()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for curve in (self.tokens_ms, self.samples_ms):
            if curve != sorted(dict(curve).items()) or [ms for _, ms in curve] != sorted(ms for _, ms in curve):
                raise ValueError("a curve is a list of [count, ms] in which the counts rise and the times never fall")
        if self.step_ms + along(self.tokens_ms, 1) < 1e-3:
            raise ValueError("step_ms must be at least 0.001")
        return self

    def device_s(self, step: Step) -> float:
        tokens = step.prefill_tokens + step.decode_tokens + step.draft_tokens + step.padding_tokens
        return 1e-3 * (
            self.step_ms
            + along(self.tokens_ms, tokens)
            + along(self.samples_ms, step.samples)
            + self.sequence_ms * step.sequences
            + self.context_token_ms * step.context_tokens
            + self.attention_pair_ms * step.attention_pairs
            + self.swap_gb_ms * step.swapped_bytes * 1e-9
        )

    def host_s(self, step: Step) -> float:
        return 1e-3 * (self.host_ms + self.host_sequence_ms * step.sequences)


def along(curve: Curve, count: int) -> float:
    """Straight lines from zero through the curve's points. The last line goes on."""
    if not curve:
        return 0.0
    index = min(bisect_left(curve, (count, 0.0)), len(curve) - 1)
    (x0, y0), (x1, y1) = curve[index - 1] if index else (0, 0.0), curve[index]
    return y0 + (y1 - y0) * (count - x0) / (x1 - x0)


def read_profile(path: Path) -> Profile:
    example = 'the smallest profile is {"step_ms": 10}'
    try:
        content: Any = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"{path} cannot be read as JSON: {error}; {example}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise OptionError(f"{path} has format version {version}, and this cbench reads {FORMAT_VERSION}; upgrade it")
    try:
        return Profile.model_validate(content)
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        field, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = f"unknown key; the keys are {', '.join(Profile.model_fields)}"
        raise OptionError(": ".join(filter(None, [str(path), field, f"{problem}; {example}"]))) from error
