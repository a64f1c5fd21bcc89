"""A cost profile: the time of a step, as a sum of terms."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cbench.engine.core.outputs import Step

FORMAT_VERSION = 1

Ms = Annotated[float, Field(ge=0, le=1e9)]
Curve = list[tuple[Annotated[int, Field(ge=1)], Ms]]
Ratio = Annotated[float, Field(gt=0, le=1e6)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


@dataclass(frozen=True)
class ErrorBand:
    """Where real / simulated fell for 80% of held-out measurements, and the range that those covered."""

    tpot: tuple[Ratio, Ratio]
    ttft: tuple[Ratio, Ratio]
    basis: str  # which measurements, in words
    prompt_tokens: tuple[float, float]
    output_tokens: tuple[float, float]
    max_running: float
    extrapolated: list[str] = field(default_factory=list)  # the ways in which the deployment differs from all of them


class Source(_Strict):
    """Where the terms come from, and the server that they describe."""

    kind: Literal["hand-written", "calibrated", "data sheet"] = "hand-written"
    hardware: str | None = None
    model: str | None = None
    dtype: str | None = None
    gpu: bool = True  # chooses the default token budget and max_seqs
    max_context: int | None = Field(None, ge=2)
    kv_tokens: int | None = Field(None, ge=16, le=1 << 26)
    kv_token_bytes: int = Field(0, ge=0)
    options: dict[str, bool | int | str] = {}  # the server's engine options, which are the simulation's defaults
    held_out_error: dict[str, float] = {}
    error_band: ErrorBand | None = None


class Profile(_Strict):
    format_version: int = FORMAT_VERSION
    step_ms: Ms
    tokens_ms: Curve = []
    samples_ms: Curve = []
    sequence_ms: Ms = 0
    context_token_ms: Ms = 0
    attention_pair_ms: Ms = 0
    prefill_step_ms: Ms = 0  # added to a step that has prompt tokens
    window_tokens: int = Field(0, ge=0)  # sliding-window layers see at most this much of each sequence
    window_token_ms: Ms = 0
    window_pair_ms: Ms = 0
    launch_ms: Ms = 0  # outside a CUDA graph, a step takes at least as long as launching its kernels
    graph_tokens: int = Field(0, ge=0)  # the largest step with prompt tokens that is still a graph
    swap_gb_ms: Ms = 0
    host_ms: Ms = 0
    host_sequence_ms: Ms = 0
    request_ms: Ms = 0  # the way through HTTP, there and back
    prompt_token_ms: Ms = 0  # tokenizing
    overlap: bool = False
    draft_acceptance: float = Field(0.5, ge=0, le=1)
    source: Source = Source()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for curve in (self.tokens_ms, self.samples_ms):
            if curve != sorted(dict(curve).items()) or [ms for _, ms in curve] != sorted(ms for _, ms in curve):
                raise ValueError("a curve is a list of [count, ms] in which the counts rise and the times never fall")
        if self.step_ms + interpolate(self.tokens_ms, 1) < 1e-3:
            raise ValueError("step_ms must be at least 0.001")
        return self

    def slowed(self, factor: float) -> "Profile":
        """The same server, with every time multiplied."""
        terms = {name: value for name, value in self if name.endswith("_ms")}
        curves = {name: [(count, ms * factor) for count, ms in terms.pop(name)] for name in ("tokens_ms", "samples_ms")}
        return self.model_copy(update={name: ms * factor for name, ms in terms.items()} | curves)

    def device_s(self, step: Step) -> float:
        tokens = step.prefill_tokens + step.decode_tokens + step.draft_tokens + step.padding_tokens
        ms = (
            self._batch_ms(step, tokens)
            + self.context_token_ms * step.context_tokens
            + self.attention_pair_ms * step.attention_pairs
            + self.swap_gb_ms * step.swapped_bytes * 1e-9
        )
        if window := self.window_tokens:
            # A step records only sums over its sequences, so each counts as having the mean length.
            ms += self.window_token_ms * min(step.context_tokens, window * step.sequences)
            ms += self.window_pair_ms * min(step.attention_pairs, window * tokens)
        if step.prefill_tokens:
            ms += self.prefill_step_ms
            if tokens > self.graph_tokens:
                ms = max(ms, self.launch_ms)
        return 1e-3 * ms

    def decode_s(self, step: Step, count: int) -> Iterator[float]:
        """What device_s gives for `count` plain decode steps of one batch, of which `step` is the first."""
        batch_ms, token_ms = self._batch_ms(step, step.decode_tokens), self.context_token_ms
        contexts = range(step.context_tokens, step.context_tokens + count * step.sequences, step.sequences)
        if not self.window_tokens:
            return (1e-3 * (batch_ms + token_ms * context) for context in contexts)
        windows, window_ms = self.window_tokens * step.sequences, self.window_token_ms
        return (1e-3 * (batch_ms + token_ms * context + window_ms * min(context, windows)) for context in contexts)

    def host_s(self, step: Step) -> float:
        return 1e-3 * (self.host_ms + self.host_sequence_ms * step.sequences)

    def delay_s(self, prompt_tokens: int) -> float:
        """What a request spends outside the engine. It delays each of its tokens alike."""
        return (self.request_ms + self.prompt_token_ms * prompt_tokens) / 1e3

    def _batch_ms(self, step: Step, tokens: int) -> float:
        return (
            self.step_ms
            + interpolate(self.tokens_ms, tokens)
            + interpolate(self.samples_ms, step.samples)
            + self.sequence_ms * step.sequences
        )


def interpolate(curve: Curve, count: int) -> float:
    """Straight lines from zero through the curve's points. The last line goes on."""
    if not curve:
        return 0.0
    index = min(bisect_left(curve, (count, 0.0)), len(curve) - 1)
    (x0, y0), (x1, y1) = curve[index - 1] if index else (0, 0.0), curve[index]
    return y0 + (y1 - y0) * (count - x0) / (x1 - x0)
