"""Groups held-out errors into the bands that the simulator ships, and checks how many points those hold."""

from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from benchmarks.gpu_fit.predictions import METRICS, HoldOut, Prediction
from cbench.engine.sim.cost.error_bands import (
    ErrorGroup,
    HeldOutErrors,
    Range,
    find_band,
    load_differences,
    mode_of,
    model_kind,
    widen,
)

_MIN_GROUPS, _MIN_POINTS = 3, 40
_COVERAGE, _MAX_COVERAGE = 0.8, 0.85


def group_errors(predictions: Sequence[Prediction]) -> HeldOutErrors:
    """For each mode and kind of model: on each runtime, and last on any. Grade B counts only where grade A is few."""
    groups = []
    for mode, kind in sorted({_mode_and_kind(p) for p in predictions}):
        alike = [p for p in predictions if _mode_and_kind(p) == (mode, kind)]
        general = _best_evidence(alike)
        for runtime in sorted({p.point.engine for p in alike}) if general else ():
            if members := _best_evidence([p for p in general if p.point.engine == runtime]):
                groups.append(_group(members, runtime, general))
        groups += [_group(general, None, general)] if general else []
    known = [p for p in predictions if p.point.grade == "A"]
    features = sorted({feature for p in predictions for feature in p.deployment.model.features})
    formats = sorted({p.deployment.quantization for p in predictions})
    return HeldOutErrors(groups, _band(known, "tpot"), _band(known, "ttft"), features, formats)


def within_band(
    tested: Sequence[Prediction], all_predictions: Sequence[Prediction], way: HoldOut
) -> dict[str, list[bool | None]]:
    """For each metric and point: whether it lies in the band that the points which were not left out with it give."""
    keys = {way.key(p.point) for p in tested}
    errors = {key: group_errors([p for p in all_predictions if way.key(p.point) != key]) for key in keys}
    inside: dict[str, list[bool | None]] = {metric: [] for metric in METRICS}
    for prediction in tested:
        point, others = prediction.point, errors[way.key(prediction.point)]
        band = find_band(prediction.deployment, mode_of(point.options), others)
        load = load_differences(band, point.prompts.mean(), point.outputs.mean(), prediction.peak_running)
        for metric in METRICS:
            low, high = getattr(band, metric)
            if band.extrapolated or load:
                low, high = widen((low, high), others.of_any_model(metric))
            inside[metric].append(low <= ratio <= high if (ratio := prediction.ratio(metric)) else None)
    return inside


def _mode_and_kind(prediction: Prediction) -> tuple[str, str]:
    return mode_of(prediction.point.options), model_kind(prediction.deployment.model)


def _points(predictions: Sequence[Prediction]) -> list[Point]:
    """Each once, though it may have been left out in two ways."""
    return list({(p.point.file, p.point.id): p.point for p in predictions}.values())


def _best_evidence(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Empty if even both grades are too few."""
    for grades in ("A", "AB"):
        members = [p for p in predictions if p.point.grade in grades]
        points = _points(members)
        if len({point.group for point in points}) >= _MIN_GROUPS and len(points) >= _MIN_POINTS:
            return members
    return []


def _group(members: Sequence[Prediction], runtime: str | None, general: Sequence[Prediction]) -> ErrorGroup:
    points, (mode, kind) = _points(members), _mode_and_kind(members[0])
    return ErrorGroup(
        mode=mode,
        kind=kind,
        runtime=runtime,
        runtimes=sorted({point.engine for point in points}),
        points=len(points),
        tpot=_band(members, "tpot"),
        ttft=_band(members if sum(bool(point.ttft_ms) for point in points) >= _MIN_POINTS else general, "ttft"),
        parameters=_range(p.deployment.model.parameters for p in members),
        prompt_tokens=_range(point.prompts.mean() for point in points),
        output_tokens=_range(point.outputs.mean() for point in points),
        max_running=max(p.peak_running for p in members),
    )


def _band(predictions: Sequence[Prediction], metric: str) -> Range:
    """Points err together in groups, so the band takes conformal prediction's (n + 1) / n for n of those."""
    ratios = [(p.point.group, ratio) for p in predictions if (ratio := p.ratio(metric))]
    groups = len({group for group, _ in ratios})
    tail = (1 - min(_COVERAGE * (groups + 1) / groups, _MAX_COVERAGE)) / 2
    low, high = np.quantile([ratio for _, ratio in ratios], [tail, 1 - tail]).round(3).tolist()
    return low, high


def _range(values: Iterable[float]) -> Range:
    rounded = [float(f"{value:.2g}") for value in values]
    return min(rounded), max(rounded)
