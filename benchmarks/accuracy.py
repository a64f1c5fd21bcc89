"""The simulator's error on public measurements of real GPUs, each series predicted by constants fitted without it."""

import argparse
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import compress, repeat
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.common import print_table
from benchmarks.gpu_fit.bands import METRICS, Prediction, group_errors, within_band
from benchmarks.gpu_fit.fit import Fit, as_constants, mix_at_measured_tpot
from benchmarks.gpu_fit.measurements import Point, read_points
from benchmarks.gpu_fit.step_mix import run_point
from cbench.engine.sim.cost.constants import Constants, fitted_constants

ROOT = Path(__file__).parents[1]
WORST_CASES = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds measured.csv, models/ and traces/")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants, error bands and plot")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="simulate only every Nth point of grade B")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()

    points = read_points(args.folder)
    with ProcessPoolExecutor(args.workers) as pool:
        constants, held_out = fit_constants(points, pool)
        points = [p for p in points if p.grade == "A"] + [p for p in points if p.grade == "B"][:: args.every]
        results = list(pool.map(simulate, points, [held_out[point.series] for point in points], chunksize=8))
    predictions = [result for result in results if result]
    for point in (point for point, result in zip(points, results, strict=True) if not result):
        print(f"Not predicted, since the simulator refused its requests: {point.series}; {point.load}")
    print_errors(predictions)
    print_worst_cases(predictions)
    if args.write:
        write_results(with_unfitted_runtimes(constants), predictions)


def fit_constants(points: Sequence[Point], pool: Executor) -> tuple[Constants, dict[str, Constants]]:
    """The constants of all points, and for each series those of all the others, fitted from scratch."""
    fit = _prepare_fit(points, as_constants(_prepare_fit(points, None, pool).solve()), pool)
    series = sorted({point.series for point in points})
    held_out = map(as_constants, pool.map(fit.solve, series))
    return as_constants(fit.solve(), digits=4), dict(zip(series, held_out, strict=True))


def _prepare_fit(points: Sequence[Point], constants: Constants | None, pool: Executor) -> Fit:
    mixes = list(pool.map(mix_at_measured_tpot, points, repeat(constants), chunksize=8))
    return Fit(list(compress(points, mixes)), list(filter(None, mixes)))


def simulate(point: Point, constants: Constants) -> Prediction | None:
    ran = run_point(point, point.machine(constants))
    if ran is None:
        return None
    load, steps = ran
    tpot_ms, ttft_ms = float(np.nan_to_num(load.tpot_ms).mean()), float(load.ttft_ms.mean())
    return Prediction(point, tpot_ms, ttft_ms, int(steps["running"].max()))


def print_errors(predictions: Sequence[Prediction]) -> None:
    inside = within_band(predictions)
    groups = defaultdict(list)
    for prediction in predictions:
        point = prediction.point
        groups[point.grade, "all"].append(prediction)
        groups[point.grade, f"{point.group}, {point.deployment.runtime}"].append(prediction)
    rows = []
    for (grade, name), members in sorted(groups.items()):
        row = [grade, name, str(len({p.point.series for p in members})), str(len(members))]
        for metric in METRICS:
            errors = [abs(1 / ratio - 1) for p in members if (ratio := p.ratio(metric))]
            held = [inside[key] for p in members if (key := (p.point.id, metric)) in inside]
            row += [f"{np.mean(errors):.1%}", f"{np.mean(held):.0%}"] if errors else ["", ""]
        rows.append(row)
    print_table(["grade", "group", "series", "points", "TPOT error", "in band", "TTFT error", "in band"], rows)


def print_worst_cases(predictions: Sequence[Prediction]) -> None:
    rows = []
    for grade in "AB":
        for metric in METRICS:
            members = [p for p in predictions if p.point.grade == grade and p.ratio(metric)]
            for p in sorted(members, key=lambda p: -abs(math.log(p.ratio(metric) or 1)))[:WORST_CASES]:
                values = [f"{getattr(source, f'{metric}_ms'):,.1f}" for source in (p.point, p)]
                rows.append([grade, metric.upper(), p.point.series, p.point.load, *values])
    print_table(["grade", "worst in", "series", "load", "measured, ms", "predicted, ms"], rows)


def with_unfitted_runtimes(fitted: Constants) -> Constants:
    """A runtime that has no public measurements keeps its shipped costs."""
    return Constants(fitted.kernels, fitted_constants().runtimes | fitted.runtimes)


def write_results(constants: Constants, predictions: Sequence[Prediction]) -> None:
    for name, content in (("constants", constants), ("errors", group_errors(predictions))):
        (ROOT / f"engine/sim/cost/{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
    plot(predictions, ROOT / "docs/accuracy.png")


def plot(predictions: Sequence[Prediction], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    styles = {"B": ("#e69f00", "grade B: settings unknown"), "A": ("#0072b2", "grade A: settings known")}
    for metric, axes in zip(METRICS, figure.subplots(1, 2), strict=True):
        for grade, (color, label) in styles.items():
            members = [p for p in predictions if p.point.grade == grade and p.ratio(metric)]
            pairs = [[getattr(source, f"{metric}_ms") for source in (p.point, p)] for p in members]
            axes.loglog(*np.transpose(pairs), ".", color=color, markersize=4, alpha=0.6, label=label)
        limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
        axes.plot(limits, limits, color="black", linewidth=0.6)
        axes.set(xlim=limits, ylim=limits, xlabel="measured, ms", ylabel="predicted, ms")
        axes.set_title(f"Mean {metric.upper()}, series held out")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
