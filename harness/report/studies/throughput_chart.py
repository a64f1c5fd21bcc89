"""The standard chart of a concurrency sweep: output tokens/s per GPU against output tokens/s per user."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cbench.harness.formatting import as_flags, milliseconds
from cbench.harness.report.charts import RED, Axis, Chart, Line, Region, Series, rounded
from cbench.harness.report.content import sentences
from cbench.harness.results.studies import SweepPoint, SweepResult

CONCURRENCY = "concurrency"
_MAX_LABELLED_CURVES = 4


class NamedSweep(NamedTuple):
    name: str  # empty when it is alone on the chart
    sweep: SweepResult
    price_per_gpu_hour: float | None


def is_concurrency_sweep(sweep: SweepResult) -> bool:
    return any(CONCURRENCY in point.settings for point in sweep.points)


def per_user(point: SweepPoint) -> float | None:
    return point.steady_state.output_tokens_per_s_per_user if point.steady_state else None


def per_gpu(point: SweepPoint) -> float | None:
    return point.steady_state.output_tokens_per_s_per_gpu if point.steady_state else None


def cost_per_million(price_per_gpu_hour: float | None, tokens_per_s_per_gpu: float | None) -> float | None:
    """Where the tokens are outputs, they also pay for their prompts."""
    if not (price_per_gpu_hour and tokens_per_s_per_gpu):
        return None
    return price_per_gpu_hour / 3600 / tokens_per_s_per_gpu * 1e6


def throughput_charts(sweeps: Sequence[NamedSweep]) -> Iterator[Chart]:
    curves: dict[str, list[tuple[SweepPoint, float | None]]] = defaultdict(list)
    for name, sweep, price in sweeps:
        drawn = [point for point in sweep.points if CONCURRENCY in point.settings and per_user(point)]
        for point in sorted(drawn, key=lambda point: float(str(point.settings[CONCURRENCY]))):
            others = {key: value for key, value in point.settings.items() if key != CONCURRENCY and _varies(sweep, key)}
            curves[" ".join(filter(None, [name, as_flags(others)]))].append((point, price))
    points = [point for curve in curves.values() for point, _ in curve]
    if not points:
        return
    knows_gpus = all(map(per_gpu, points))
    lines, regions, slo_note = _slo_region([named.sweep for named in sweeps], points)

    def chart(title: str, y: Axis, values: dict[str, list[float | None]], note: str) -> Chart:
        series, failed = [], Series("misses the SLO", [], [], RED, "markers", "circle-open", 17)
        for style, (name, curve) in enumerate(curves.items()):
            users = [str(point.settings[CONCURRENCY]) for point, _ in curve]
            xs, ys = rounded(per_user(point) for point, _ in curve), rounded(values[name])
            notes = [f"concurrency {count}" for count in users]
            labels = users if len(curves) <= _MAX_LABELLED_CURVES else []
            series.append(Series(name or "points", xs, ys, style, "lines+markers", labels=labels, notes=notes))
            for index in (index for index, (point, _) in enumerate(curve) if point.met is False):
                failed.x.append(xs[index])
                failed.y.append(ys[index])
                failed.notes.append(f"{name} {notes[index]}".strip())
        series += [failed] if failed.x else []
        return Chart(
            title, Axis("output tokens/s per user"), y, series, lines, regions, note=note, wide=True, height=380
        )

    rates = {
        name: [per_gpu(point) if knows_gpus else total(point) for point, _ in curve] for name, curve in curves.items()
    }
    note = sentences(
        "Over each run's steady window; tokens/s per user is 1 / TPOT. Each point is one concurrency.",
        slo_note,
        None if knows_gpus else "Give --gpus for the throughput per GPU.",
    )
    y_title = "output tokens/s per GPU" if knows_gpus else "output tokens/s"
    yield chart("Throughput against interactivity", Axis(y_title), rates, note)
    costs = {
        name: [cost_per_million(price, per_gpu(point)) for point, price in curve] for name, curve in curves.items()
    }
    if any(map(any, costs.values())):
        y = Axis("cost of a million output tokens", "dollars", "log")
        yield chart("Cost against interactivity", y, costs, "The GPUs' whole price, over output tokens alone.")


def total(point: SweepPoint) -> float | None:
    return point.steady_state.output_tokens_per_s if point.steady_state else None


def _varies(sweep: SweepResult, key: str) -> bool:
    return len({str(point.settings.get(key)) for point in sweep.points}) > 1


def _slo_region(sweeps: list[SweepResult], points: list[SweepPoint]) -> tuple[list[Line], list[Region], str | None]:
    """A limit on TPOT is a floor on tokens/s per user. Other limits show only in which points pass."""
    limits_ms = [
        limit
        for sweep in sweeps
        for limits in sweep.limits_ms.values()
        for key, limit in limits.items()
        if key == "tpot" or key.endswith("_tpot")
    ]
    speeds = [per_user(point) or 0 for point in points]
    if limits_ms:
        floor, limit = 1e3 / min(limits_ms), milliseconds(min(limits_ms))
        region = Region(floor, 1.1 * max(*speeds, floor), "SLO")
        note = "The shaded region is within the TPOT limit; a ringed point misses the SLO on any of its limits."
        return [Line("x", floor, f"TPOT {limit}")], [region], note
    fastest_miss = max((speed for speed, point in zip(speeds, points, strict=True) if not point.met), default=0)
    if passing := [speed for speed in speeds if speed > fastest_miss]:
        return [], [Region(min(passing), 1.1 * max(passing), "SLO")], "Every point in the shaded region meets the SLO."
    return [], [], None
