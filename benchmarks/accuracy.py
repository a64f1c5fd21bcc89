"""The simulator's error on public measurements of real GPUs, each series predicted by constants fitted without it."""

import argparse
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from threading import Event

import msgspec
import numpy as np
import pyarrow as pa

from benchmarks.common import print_table
from benchmarks.gpu_fit.bands import METRICS, Prediction, group_errors, within_band
from benchmarks.gpu_fit.fit import Fit, as_constants, record_mixes
from benchmarks.gpu_fit.measurements import Point, read_points
from cbench.engine.sim.cost.constants import Constants
from cbench.engine.sim.machine import gpu_machine
from cbench.harness.results.records import RecordBatch
from cbench.harness.targets.bursts import burst
from cbench.harness.targets.simulated import Simulated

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
        write_results(constants, predictions)


def fit_constants(points: Sequence[Point], pool: Executor) -> tuple[Constants, dict[str, Constants]]:
    """The constants of all points, and for each series those of all the others, fitted from scratch."""
    rough = Fit(points, record_mixes(points)).solve()
    fit = Fit(points, record_mixes(points, as_constants(rough)))
    series = sorted({point.series for point in points})
    held_out = map(as_constants, pool.map(fit.solve, series))
    return as_constants(fit.solve(), digits=4), dict(zip(series, held_out, strict=True))


def simulate(point: Point, constants: Constants) -> Prediction | None:
    """By the target that `cbench run --simulate` uses."""
    ttfts, tpots, peaks = list[float](), list[float](), [0]

    def on_batch(batch: RecordBatch) -> None:
        if batch.step_table:
            peaks.append(max(pa.ipc.open_stream(batch.step_table).read_all()["running"].to_pylist()))
        for record in batch.records:
            times = np.frombuffer(record.event_times) if record.outcome == "ok" else [math.nan]
            ttfts.append(times[0] - record.scheduled_s)
            tpots.append((times[-1] - times[0]) / max(record.output_tokens - 1, 1))

    target = Simulated(gpu_machine(point.deployment.gpu, point.options, constants))
    target.run(burst(point.prompts, point.outputs, point.arrivals, point.concurrency), "", on_batch, Event())
    tpot_ms, ttft_ms = 1e3 * float(np.mean(tpots)), 1e3 * float(np.mean(ttfts))
    return None if math.isnan(ttft_ms) else Prediction(point, tpot_ms, ttft_ms, max(peaks))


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
