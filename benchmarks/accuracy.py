"""Fits the simulator to public measurements of real GPUs, and reports its error on GPUs and models left out."""

import argparse
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.common import print_table
from benchmarks.gpu_fit.bands import group_errors, within_band
from benchmarks.gpu_fit.fit import NAMES, Fit, as_constants
from benchmarks.gpu_fit.measurements import Point, read_points
from benchmarks.gpu_fit.predictions import BY_GPU, BY_MODEL, BY_SERIES, METRICS, HoldOut, Prediction, predict
from benchmarks.gpu_fit.ranking import along_curves, at_measured_loads
from benchmarks.gpu_fit.step_mix import record_mix
from cbench.engine.sim.cost.constants import Constants, fitted_constants
from cbench.engine.sim.cost.error_bands import mode_of
from cbench.harness.arrays import Floats

ROOT = Path(__file__).parents[1]
WORST_CASES = 4
HeldOut = Mapping[HoldOut, Sequence[Prediction]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds measured.csv, frontier.csv, models/ and traces/")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants, error bands and plot")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()

    points = read_points(args.folder)
    with ProcessPoolExecutor(args.workers) as pool:
        fit = prepare_fit(points, fitted_constants(), pool)
        logs = fit.solve()
        held_out = {way: hold_out(fit, logs, points, way, pool) for way in (BY_SERIES, BY_MODEL, BY_GPU)}
    assumed = fit.undetermined(logs)
    print_results(held_out)
    print("Assumed:", ", ".join(f"{name} = {np.exp(logs[NAMES.index(name)]):.3g}" for name in assumed))
    if args.write:
        write_results(with_unfitted_runtimes(as_constants(logs, digits=4), assumed), held_out)


def prepare_fit(points: Sequence[Point], constants: Constants, pool: Executor) -> Fit:
    """The constants decide only which steps each point has. A mix of steps gives means, so medians are left out."""
    means = [point for point in points if not point.is_median]
    mixes = pool.map(record_mix, means, repeat(constants), chunksize=4)
    return Fit(*zip(*((point, mix) for point, mix in zip(means, mixes, strict=True) if mix), strict=True))


def hold_out(fit: Fit, logs: Floats, points: Sequence[Point], way: HoldOut, pool: Executor) -> list[Prediction]:
    tested = sorted(filter(way.applies, points), key=lambda point: -len(point.prompts))
    keys = list(dict.fromkeys(map(way.key, tested)))
    kept = (np.array([way.key(point) != key for point in fit.points]) for key in keys)
    constants = dict(zip(keys, map(as_constants, pool.map(fit.solve, kept, repeat(logs))), strict=True))
    predictions = list(filter(None, pool.map(predict, tested, [constants[way.key(point)] for point in tested])))
    refused = len(tested) - len(predictions)
    print(
        f"Each {way.name} left out: {len(keys)} fits; {refused} of {len(tested):,} points had requests refused.",
        flush=True,
    )
    return predictions


def for_bands(held_out: HeldOut) -> list[Prediction]:
    return [p for way in (BY_GPU, BY_MODEL) for p in held_out[way] if p.point.is_offered]


def print_results(held_out: HeldOut) -> None:
    rows = []
    for way, predictions in held_out.items():
        inside, groups = within_band(predictions, for_bands(held_out), way), defaultdict(list)
        for index, point in enumerate(p.point for p in predictions):
            names = [mode_of(point.options), *([f"all of {point.file}"] if way is not BY_SERIES else [])]
            for name in ["all", *names] if point.is_offered else ["AMD's engine"]:
                groups[point.grade, name].append(index)
            if way is not BY_SERIES and point.grade == "A":
                groups["A", f"{way.key(point)}{'' if point.is_offered else ', on its engine'}"].append(index)
        for (grade, name), members in sorted(groups.items()):
            row = [way.name, grade, name, str(len(members))]
            for metric in METRICS:
                held = [is_in for index in members if (is_in := inside[metric][index]) is not None]
                row += [
                    *_errors((predictions[index] for index in members), metric),
                    f"{np.mean(held):.0%}" if held else "",
                ]
            rows.append(row)
    figures = [f"{metric.upper()} {name}" for metric in METRICS for name in ("mean", "median", "ratio", "in band")]
    print_table(["left out", "grade", "points of", "count", *figures], rows)
    known = [p for p in held_out[BY_GPU] if p.point.grade == "A"]
    print_worst_cases(known)
    for name, right in (("at the measured loads", at_measured_loads(known)), ("along the curves", along_curves(known))):
        print(f"The better of two layouts, {name}: {sum(right):,} of {len(right):,}.")


def _errors(predictions: Iterable[Prediction], metric: str) -> list[str]:
    """The mean and the median of the absolute errors, and the median of real / simulated."""
    ratios = np.array([ratio for p in predictions if (ratio := p.ratio(metric))])
    errors = abs(1 / ratios - 1)
    return [f"{errors.mean():.1%}", f"{np.median(errors):.1%}", f"{np.median(ratios):.2f}"] if len(ratios) else [""] * 3


def print_worst_cases(predictions: Sequence[Prediction]) -> None:
    rows = []
    for metric in METRICS:
        for p in sorted(predictions, key=lambda p: -abs(math.log(p.ratio(metric) or 1)))[:WORST_CASES]:
            values = [f"{getattr(source, f'{metric}_ms'):,.1f}" for source in (p.point, p)]
            rows.append([metric.upper(), p.point.series, p.point.load, *values])
    print_table(["worst in", "series", "load", "measured, ms", "predicted, ms"], rows)


def with_unfitted_runtimes(fitted: Constants, assumed: Sequence[str] = ()) -> Constants:
    """A runtime that has no public measurements keeps its shipped costs."""
    return Constants(fitted.kernels, fitted_constants().runtimes | fitted.runtimes, list(assumed))


def write_results(constants: Constants, held_out: HeldOut) -> None:
    for name, content in (("constants", constants), ("errors", group_errors(for_bands(held_out)))):
        (ROOT / f"engine/sim/cost/{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
    plot([p for p in held_out[BY_GPU] if p.point.grade == "A"], ROOT / "docs/accuracy.png")


def plot(predictions: Sequence[Prediction], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    modes = sorted({mode_of(p.point.options) for p in predictions})
    for metric, axes in zip(METRICS, figure.subplots(1, 2), strict=True):
        for mode, color in zip(modes, ("#0072b2", "#e69f00", "#009e73"), strict=False):
            members = [p for p in predictions if mode_of(p.point.options) == mode and p.ratio(metric)]
            pairs = [[getattr(source, f"{metric}_ms") for source in (p.point, p)] for p in members]
            axes.loglog(*np.transpose(pairs), ".", color=color, markersize=4, alpha=0.6, label=mode)
        limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
        axes.plot(limits, limits, color="black", linewidth=0.6)
        axes.set(xlim=limits, ylim=limits, xlabel="measured, ms", ylabel="predicted, ms")
        axes.set_title(f"{metric.upper()}, with each GPU left out")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
