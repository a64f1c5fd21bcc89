"""Groups held-out errors into the bands that the simulator ships, and checks how many points those hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from cbench.engine.sim.cost.error_bands import (
    ErrorGroup,
    HeldOutErrors,
    Range,
    find_band,
    load_differences,
    model_kind,
    widen,
)

METRICS = ("tpot", "ttft")
_MIN_SERIES, _MIN_POINTS = 2, 20
_COVERAGE, _MAX_COVERAGE = 0.8, 0.95


@dataclass(frozen=True)
class Prediction:
    point: Point
    tpot_ms: float
    ttft_ms: float
    peak_running: int

    def ratio(self, metric: str) -> float | None:
        """Real / simulated."""
        measured = getattr(self.point, f"{metric}_ms")
        return measured and measured / getattr(self, f"{metric}_ms")


def group_errors(predictions: Sequence[Prediction]) -> HeldOutErrors:
    """For each runtime and kind of model: grade A alone, then both grades. Last, that kind on any runtime."""
    groups: list[ErrorGroup] = []
    for kind in sorted({model_kind(p.point.deployment.model) for p in predictions}):
        of_kind = [p for p in predictions if model_kind(p.point.deployment.model) == kind]
        general = _group(of_kind, None, kind, None)
        for runtime in sorted({p.point.deployment.runtime for p in of_kind}):
            for grades in ("A", "AB"):
                members = [p for p in of_kind if p.point.deployment.runtime == runtime and p.point.grade in grades]
                if len({p.point.series for p in members}) >= _MIN_SERIES and len(members) >= _MIN_POINTS:
                    groups.append(_group(members, runtime, kind, general))
        groups.append(general)
    return HeldOutErrors(groups, _band(predictions, "tpot"), _band(predictions, "ttft"))


def within_band(predictions: Sequence[Prediction]) -> dict[tuple[int, str], bool]:
    """For each point and metric: whether it lies in the band that the other series would have given it."""
    inside = {}
    for series in {p.point.series for p in predictions}:
        errors = group_errors([p for p in predictions if p.point.series != series])
        for prediction in (p for p in predictions if p.point.series == series):
            point = prediction.point
            band = find_band(point.deployment, errors.groups)
            load = load_differences(band, point.prompts.mean(), point.outputs.mean(), prediction.peak_running)
            for metric in METRICS:
                low, high = getattr(band, metric)
                if band.extrapolated or load:
                    low, high = widen((low, high), getattr(errors, metric))
                if ratio := prediction.ratio(metric):
                    inside[point.id, metric] = low <= ratio <= high
    return inside


def _group(members: Sequence[Prediction], runtime: str | None, kind: str, general: ErrorGroup | None) -> ErrorGroup:
    points, ttfts = [p.point for p in members], _ratios(members, "ttft")
    return ErrorGroup(
        runtime=runtime,
        kind=kind,
        points=len(members),
        tpot=_band(members, "tpot"),
        ttft=general.ttft if general and len(ttfts) < _MIN_POINTS else _band(members, "ttft"),
        gpus=sorted({point.deployment.gpu.name for point in points}),
        quantizations=sorted({point.deployment.quantization for point in points}),
        parameters=_range(point.deployment.model.parameters for point in points),
        prompt_tokens=_range(point.prompts.mean() for point in points),
        output_tokens=_range(point.outputs.mean() for point in points),
        max_running=max(p.peak_running for p in members),
    )


def _ratios(predictions: Sequence[Prediction], metric: str) -> list[float]:
    return [ratio for p in predictions if (ratio := p.ratio(metric))]


def _band(predictions: Sequence[Prediction], metric: str) -> Range:
    """Errors go together within a series, so the band takes conformal prediction's (n + 1) / n for n series."""
    series = len({p.point.series for p in predictions if p.ratio(metric)})
    tail = (1 - min(_COVERAGE * (series + 1) / series, _MAX_COVERAGE)) / 2
    low, high = np.quantile(_ratios(predictions, metric), [tail, 1 - tail]).round(3).tolist()
    return low, high


def _range(values: Iterable[float]) -> Range:
    rounded = [float(f"{value:.2g}") for value in values]
    return min(rounded), max(rounded)
