"""How far to trust a simulated GPU: the held-out errors of the public measurements that are most like it."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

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
_WIDENING_POWER = 1.5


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
    """From the most specific group that covers the deployment, or else the one that comes nearest."""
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
    servers = RUNTIMES[group.runtime].title if group.runtime else "several servers"
    return ErrorBand(
        tpot=group.tpot,
        ttft=group.ttft,
        basis=f"{group.points} public measurements of {group.kind} on {servers}{_IN_MODE[group.mode]}",
        prompt_tokens=group.prompt_tokens,
        output_tokens=group.output_tokens,
        max_running=group.max_running,
        extrapolated=[*differences(group), *unmeasured],
    )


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
    """Half as wide again, and at least the band of all measurements. A rule of caution: nothing there was measured."""
    low, high = band
    return min(low, low**_WIDENING_POWER, overall[0]), max(high, high**_WIDENING_POWER, overall[1])


def _is_outside(value: float, measured: Range) -> bool:
    return not measured[0] / _RANGE_TOLERANCE <= value <= measured[1] * _RANGE_TOLERANCE
