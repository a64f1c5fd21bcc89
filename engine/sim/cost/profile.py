"""A cost profile: the prices of the terms of a step's time, and where they come from."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cbench.engine.core.footprint import CacheSpec
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.terms import TERMS, context_tokens, is_outside_graph

FORMAT_VERSION = 1

Ms = Annotated[float, Field(ge=0, le=1e9)]
Curve = list[tuple[Annotated[int, Field(ge=1)], Ms]]
Ratio = Annotated[float, Field(gt=0, le=1e6)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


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
    cache: list[CacheSpec] = []  # what the layers store on one GPU. Without it, every layer keeps every token
    options: dict[str, bool | int | float | str] = {}  # the server's engine options: the simulation's defaults
    held_out_error: dict[str, float] = {}
    error_band: ErrorBand | None = None

    @property
    def threads(self) -> int | None:
        """A calibration of the bundled engine on a CPU ends `hardware` with them."""
        found = re.search(r", (\d+) threads$", self.hardware or "")
        return int(found[1]) if found and not self.gpu else None


class Profile(_Strict):
    __slots__ = ("_known_prices",)  # unlike an attribute, a slot is not carried into a changed copy or a pickle

    format_version: int = FORMAT_VERSION
    step_ms: Ms
    tokens_ms: Curve = []
    samples_ms: Curve = []
    replica_tokens_ms: Curve = []  # over the tokens of all data-parallel ranks
    ranks: int = Field(1, ge=1)  # --dp sets it
    drafts_ms: Curve = []  # over a step's draft tokens
    draft_pass_ms: Ms = 0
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
    transfer_ms: Ms = 0  # to move a prompt's KV cache from the prefill pool to the decode pool
    transfer_gb_ms: Ms = 0  # over one rank's link, which moves one prompt at a time
    host_ms: Ms = 0
    host_sequence_ms: Ms = 0
    request_ms: Ms = 0  # the way through HTTP, there and back
    prompt_token_ms: Ms = 0  # tokenizing
    overlap: bool = False
    draft_acceptance: float = Field(0.5, ge=0, le=1)
    source: Source = Source()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for curve in (getattr(self, term.key) for term in TERMS if term.is_curve):
            if curve != sorted(dict(curve).items()) or [ms for _, ms in curve] != sorted(ms for _, ms in curve):
                raise ValueError("a curve is a list of [count, ms] in which the counts rise and the times never fall")
        if self.step_ms + interpolate(self.tokens_ms, 1) < 1e-3:
            raise ValueError("step_ms must be at least 0.001")
        return self

    def slowed(self, factor: float) -> "Profile":
        """The same server, with every time multiplied."""
        terms = {name: value for name, value in self if name.endswith("_ms")}
        curves = {t.key: [(count, ms * factor) for count, ms in terms.pop(t.key)] for t in TERMS if t.is_curve}
        return self.model_copy(update={name: ms * factor for name, ms in terms.items()} | curves)

    def device_s(self, step: Step) -> float:
        """The counts may be means over several steps. Every other rank is taken to have the same step."""
        return self.prices().device_s(step)

    def host_s(self, step: Step) -> float:
        return self.prices().host_s(step)

    def delay_s(self, prompt_tokens: int) -> float:
        """What a request spends outside the engine. It delays each of its tokens alike."""
        return (self.request_ms + self.prompt_token_ms * prompt_tokens) / 1e3

    def prices(self) -> "Prices":
        try:
            return self._known_prices  # type: ignore[attr-defined]  # mypy does not see a slot
        except AttributeError:
            object.__setattr__(self, "_known_prices", Prices(self))
            return self.prices()


class Prices:
    """The terms that cost something in one profile, in the form that is quickest to add up."""

    def __init__(self, profile: Profile, *, with_shared: bool = True) -> None:
        self._step_ms, self._launch_ms, self._graph_tokens = profile.step_ms, profile.launch_ms, profile.graph_tokens
        self._host_ms, self._host_sequence_ms = profile.host_ms, profile.host_sequence_ms
        self._window = profile.window_tokens
        priced = [(term, price) for term in TERMS if (price := getattr(profile, term.key))]
        # Without the shared curve, these are the prices of a rank's own part of a step.
        self._curves = [
            (term.count, cache(partial(interpolate, curve, scale=profile.ranks if term.is_shared else 1)))
            for term, curve in priced
            if term.is_curve and (with_shared or not term.is_shared)
        ]
        self._rates = [(t.within(self._window), rate, t.unit) for t, rate in priced if not t.is_curve]
        # From one plain decode step to the next only the context grows, and such a step counts nothing of later terms.
        self._token_ms, self._window_ms = (getattr(profile, term.key) for term in TERMS if term.count is context_tokens)
        self._batch_ms = cache(self._batch)

    def device_s(self, step: Step) -> float:
        ms = self._ms(step)
        if ms < self._launch_ms and is_outside_graph(step, self._graph_tokens):
            ms = self._launch_ms
        return 1e-3 * ms

    def work_s(self, step: Step) -> float:
        """However long its launch takes."""
        return 1e-3 * self._ms(step)

    def decode_s(self, step: Step, contexts: Iterable[int]) -> list[float]:
        """What device_s gives for plain decode steps that are like this one, but for their contexts."""
        size, token_ms, window_ms = step.sequences, self._token_ms, self._window_ms
        batch_ms = self._batch_ms(size, step.draft_tokens)
        if not window_ms:
            return [1e-3 * (batch_ms + token_ms * context) for context in contexts]
        windows = self._window * size
        return [1e-3 * (batch_ms + token_ms * n + window_ms * (n if n < windows else windows)) for n in contexts]

    def one_decode_s(self, step: Step) -> float:
        """The first of those."""
        size, context = step.sequences, step.context_tokens
        window_ms = self._window_ms and self._window_ms * min(context, self._window * size)
        return 1e-3 * (self._batch_ms(size, step.draft_tokens) + self._token_ms * context + window_ms)

    def host_s(self, step: Step) -> float:
        return 1e-3 * (self._host_ms + self._host_sequence_ms * step.sequences)

    def _batch(self, size: int, drafts: int) -> float:
        return self._ms(Step(sequences=size, decode_tokens=size, draft_tokens=drafts, samples=size + drafts))

    def _ms(self, step: Step) -> float:
        ms = self._step_ms
        for count, curve in self._curves:
            ms += curve(count(step))
        for count, rate, unit in self._rates:
            ms += rate * count(step) * unit
        return ms


def interpolate(curve: Curve, count: float, scale: int = 1) -> float:
    """Straight lines from zero through the curve's points. The last line goes on."""
    if not curve:
        return 0.0
    count *= scale
    index = min(bisect_left(curve, (count, 0.0)), len(curve) - 1)
    (x0, y0), (x1, y1) = curve[index - 1] if index else (0, 0.0), curve[index]
    return y0 + (y1 - y0) * (count - x0) / (x1 - x0)
