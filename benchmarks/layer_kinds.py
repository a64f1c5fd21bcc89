"""The simulator's error on models with kinds of layer to which it was not fitted.

It takes the rows of frontier.csv that --tp alone can express: one aggregated replica, with no speculation, expert
parallelism or data-parallel attention. No constant was fitted to them.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy import simulate
from benchmarks.common import print_table
from benchmarks.gpu_fit.bands import METRICS, Prediction
from benchmarks.gpu_fit.measurements import Row, read_point
from cbench.engine.core.errors import DoesNotFit
from cbench.engine.sim.cost.constants import fitted_constants
from cbench.engine.sim.model.hardware import GPU, GPUS
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.arrays import Floats

_EXPRESSIBLE = {"mode": "aggregated", "workers": "1", "ep": "1", "dp_attention": "no", "speculation": "none"}
_COMPARABLE = {"statistic": "mean", "arrival": "closed"}
# Sparse and compressed attention were measured only on this GPU, with AMD's own engine. It is given its data sheet, a
# B200's efficiency and vLLM's costs, so its errors are also those of that guess.
_MI355X = GPU(
    name="AMD MI355X",
    memory_mib=288 * 1024,
    memory_gb_per_s=8000,
    bf16_tflops=2500,
    fp8_tflops=5000,
    fp4_tflops=10_000,
    nvlink_gb_per_s=538,
    efficiency_of="b200",
)
# Some servers held requests back on purpose, and no row gives its share of memory, so a few TTFTs are far out.
_AVERAGES: dict[str, Callable[[Floats], Any]] = {"tpot": np.mean, "ttft": np.median}
_GPUS = {"mi355x": _MI355X} | GPUS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds frontier.csv and models/")
    parser.add_argument("--checkpoints", type=Path, help="holds the configs of quantized checkpoints, as OWNER--NAME")
    args = parser.parse_args()
    with (args.folder / "frontier.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if (_EXPRESSIBLE | _COMPARABLE).items() <= row.items()]
    series, skipped = defaultdict(list), 0
    for row in rows:
        kinds = find_architecture(str(args.folder / "models" / row["model"])).unmeasured
        if not kinds or row["gpu"] not in _GPUS:
            continue
        if prediction := predict(row, args.folder, args.checkpoints):
            series[row["gpu"], kinds[0], row["model"], row["engine"]].append(prediction)
        else:
            skipped += 1
    table = [[*key, len(members), *_errors(members)] for key, members in sorted(series.items())]
    columns = [f"{metric.upper()} {figure}" for metric in METRICS for figure in ("error", "real / simulated")]
    print_table(["GPU", "kind of layer", "model", "engine", "points", *columns], table)
    print(
        f"TPOT's error is a mean, and the rest are medians. {skipped} rows did not fit, or had their requests refused."
    )


def predict(row: Row, folder: Path, checkpoints: Path | None) -> Prediction | None:
    row = row | {"engine": row["engine"] if row["engine"] in RUNTIMES else "vllm"}
    row["engine_version"] = ""  # the oldest that is simulated, since these were measured before today's
    row |= {limit: "" for limit in ("token_budget", "max_seqs") if row[limit] == "-1"}
    if checkpoints and (own := checkpoints / row["checkpoint"].replace("/", "--") / "config.json").exists():
        row |= {"model": str(own.parent.resolve()), "weights_dtype": "auto"}
    try:
        return simulate(read_point(row, folder, _GPUS), fitted_constants())
    except DoesNotFit:
        return None


def _errors(predictions: list[Prediction]) -> list[str]:
    cells = []
    for metric in METRICS:
        ratios = np.array([ratio for prediction in predictions if (ratio := prediction.ratio(metric))])
        error = _AVERAGES[metric](np.abs(1 / ratios - 1)) if len(ratios) else None
        cells += ["", ""] if error is None else [f"{error:.0%}", f"{np.median(ratios):.2f}"]
    return cells


if __name__ == "__main__":
    main()
