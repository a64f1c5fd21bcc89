"""How far to trust a simulated GPU: the held-out errors of the public measurements that are most like it."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.profile import ErrorBand
from cbench.engine.sim.model.deployment import Deployment, Pool
from cbench.engine.sim.model.models import Architecture
from cbench.engine.sim.model.runtimes import RUNTIMES

Range = tuple[float, float]

AGGREGATED, DISAGGREGATED, SPECULATION = "aggregated serving", "disaggregated serving", "speculation"
_IN_MODE = {AGGREGATED: "", DISAGGREGATED: ", disaggregated", SPECULATION: ", with speculation"}
_LARGE_MODEL_PARAMETERS = 50e9
_RANGE_TOLERANCE = 1.5  # a size within this factor of the measured ones counts as measured


class ErrorGroup(msgspec.Struct, frozen=True):
    """Measurements of one kind of model. `tpot` and `ttft` are 80% prediction intervals of real / simulated."""

    mode: str
    kind: str
    runtime: str | None  # None for all of `runtimes`
    runtimes: list[str]
    points: int
    tpot: Range
    ttft: Range
    parameters: Range
    prompt_tokens: Range
    output_tokens: Range
    max_running: float


class HeldOutErrors(msgspec.Struct, frozen=True):
    """Each point was predicted without its GPU or without its model, so the bands hold for others like them."""

    groups: list[ErrorGroup]  # the most specific first
    tpot: Range  # of all measurements
    ttft: Range
    features: list[str]  # of the models' layers
    quantizations: list[str]

    def of_any_model(self, metric: Literal["tpot", "ttft"]) -> Range:
        """Outside the measurements a model's own errors need not hold, so every kind's are possible."""
        kinds = [group for group in self.groups if group.mode == AGGREGATED and group.runtime is None]
        return _span(getattr(errors, metric) for errors in (self, *kinds))


@cache
def held_out_errors() -> HeldOutErrors:
    """As benchmarks/accuracy.py wrote them."""
    return msgspec.json.decode(files("cbench.engine.sim.cost").joinpath("errors.json").read_bytes(), type=HeldOutErrors)


def model_kind(model: Architecture) -> str:
    if model.experts:
        return "MoE models"
    return "large dense models" if model.parameters >= _LARGE_MODEL_PARAMETERS else "small dense models"


def mode_of(options: EngineOptions, pool: Pool = "") -> str:
    """Speculation has the larger errors, whether or not its server is also disaggregated."""
    return SPECULATION if options.speculate else DISAGGREGATED if options.prefill_replicas or pool else AGGREGATED


def find_band(deployment: Deployment, mode: str, errors: HeldOutErrors, unmeasured: Sequence[str] = ()) -> ErrorBand:
    """That of the group which covers the deployment on its runtime, or else the span of all that it may be like."""
    model, gpu, quantization = deployment.model, deployment.gpu, deployment.quantization
    kind = model_kind(model)

    def differences(group: ErrorGroup) -> list[str]:
        differs = {
            f"{mode} with {kind}": (group.mode, group.kind) != (mode, kind),
            f"the runtime {deployment.runtime}": deployment.runtime not in group.runtimes,
            f"the {gpu.name}": not (gpu.nvlink_gb_per_s and gpu.fp8_tflops),  # unlike nearly all that were measured
            f"{quantization} weights": quantization not in errors.quantizations,
            f"a model of {_in_words(model.parameters)} parameters": _is_outside(model.parameters, group.parameters),
        }
        features = [feature for feature in model.features if feature not in errors.features]
        return [difference for difference, applies in differs.items() if applies] + features

    alike = [group for group in errors.groups if group.runtime in (deployment.runtime, None)]
    group = min(alike, key=lambda group: (group.mode != mode, group.kind != kind, len(differences(group))))
    sources = [group] if group.runtime and not differences(group) else _comparable(deployment, mode, errors)
    return ErrorBand(
        tpot=_span(source.tpot for source in sources),
        ttft=_span(source.ttft for source in sources),
        basis=_basis(sources),
        prompt_tokens=group.prompt_tokens,
        output_tokens=group.output_tokens,
        max_running=group.max_running,
        extrapolated=[*differences(group), *unmeasured],
    )


def _comparable(
    deployment: Deployment, mode: str, errors: HeldOutErrors, *, any_runtime: bool = False
) -> list[ErrorGroup]:
    """An unmeasured model may err as any kind does, and a runtime with no band of its own as any runtime does."""
    model, runtime = deployment.model, deployment.runtime
    in_mode = [group for group in errors.groups if group.mode == mode]
    of_kind = [group for group in in_mode if group.kind == model_kind(model)]
    has_size = any(not _is_outside(model.parameters, group.parameters) for group in of_kind)
    is_measured = has_size and set(model.features) <= set(errors.features)
    on_runtime = {group.kind for group in in_mode if group.runtime == runtime}
    any_runtime = any_runtime or not any(group.kind in on_runtime for group in of_kind or in_mode)
    groups = [
        group
        for group in (of_kind if is_measured else in_mode)
        if any_runtime or group.kind not in on_runtime or group.runtime in (runtime, None)
    ]
    if is_measured or mode == AGGREGATED:
        return groups
    return groups + _comparable(deployment, AGGREGATED, errors, any_runtime=any_runtime)


def _basis(groups: Sequence[ErrorGroup]) -> str:
    """The groups of one runtime are parts of those of several."""
    wholes = [group for group in groups if group.runtime is None] or groups
    first, points = wholes[0], sum(group.points for group in wholes)
    kind = first.kind if all(group.kind == first.kind for group in wholes) else "several kinds of model"
    servers = RUNTIMES[first.runtime].title if first.runtime else "several servers"
    mode = _IN_MODE[first.mode] * all(group.mode == first.mode for group in wholes)
    return f"{points:,} public measurements of {kind} on {servers}{mode}"


def _span(bands: Iterable[Range]) -> Range:
    lows, highs = zip(*bands, strict=True)
    return min(lows), max(highs)


def _in_words(parameters: float) -> str:
    return f"{parameters / 1e12:.3g}T" if round(parameters, -9) >= 1e12 else f"{parameters / 1e9:.3g}B"


def load_differences(band: ErrorBand, prompt_tokens: float, output_tokens: float, running: float) -> list[str]:
    """How a load, given by its mean lengths and its largest batch, lies outside the band's measurements."""
    differs = {
        f"prompts of {prompt_tokens:,.0f} tokens": _is_outside(prompt_tokens, band.prompt_tokens),
        f"outputs of {output_tokens:,.0f} tokens": _is_outside(output_tokens, band.output_tokens),
        f"{running:,.0f} running sequences": _is_outside(running, (0, band.max_running)),
    }
    return [difference for difference, applies in differs.items() if applies]


def widen(band: Range, overall: Range) -> Range:
    """So that less evidence never gives a narrower band."""
    return _span([band, overall])


def _is_outside(value: float, measured: Range) -> bool:
    return not measured[0] / _RANGE_TOLERANCE <= value <= measured[1] * _RANGE_TOLERANCE
