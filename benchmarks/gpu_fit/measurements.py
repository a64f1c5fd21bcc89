"""Reads public measurements of real servers: measured.csv, with models/ and traces/ beside it."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.constants import Constants
from cbench.engine.sim.machine import Machine, find_deployment, gpu_machine
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.hardware import GPU, GPUS
from cbench.engine.sim.model.runtimes import OLDER_RUNTIMES
from cbench.harness.arrays import Floats, Ints

Row = dict[str, str]
_REQUESTS_PER_USER = 10  # InferenceX's rule, also assumed where a source gives no count
_MAX_OPEN_LOOP_REQUESTS = 1500  # a constant rate is steady long before


@dataclass(frozen=True, eq=False)
class Point:
    id: int
    group: str
    grade: str
    series: str  # runtime, GPUs, model and precision: what is held out together
    gpu: str
    model: str
    options: EngineOptions
    deployment: Deployment
    prompts: Ints
    outputs: Ints
    concurrency: int  # 0 in an open loop
    arrivals: Floats | None
    tpot_ms: float
    ttft_ms: float | None  # None where the source's figure is unusable

    def machine(self, constants: Constants) -> Machine:
        return gpu_machine(self.deployment.gpu, self.options, constants, self.deployment.version)

    @property
    def load(self) -> str:
        lengths = f"{self.prompts.mean():,.0f} in, {self.outputs.mean():,.0f} out"
        if self.arrivals is None:
            return f"{lengths}, {self.concurrency} users"
        return (
            f"{lengths}, {len(self.arrivals) / self.arrivals[-1]:.3g}/s" if self.arrivals[-1] else f"{lengths}, burst"
        )


def read_points(folder: Path) -> list[Point]:
    with (folder / "measured.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [read_point(row, folder) for row in rows if "data parallel" not in row["notes"]]  # --tp cannot express it


def read_point(row: Row, folder: Path, gpus: Mapping[str, GPU] = GPUS) -> Point:
    settings = {
        "model": str(folder / "models" / row["model"]),
        "runtime": row["engine"],
        "tp": row["gpus"],
        "quantization": "none" if row["weights_dtype"] == "bf16" else row["weights_dtype"],
        "kv_dtype": "fp8" if row["kv_dtype"] == "fp8" else "auto",
        "prefix_cache": False,  # the prompts are random, so it would find nothing
    } | {name: row[name] for name in ("token_budget", "max_seqs", "kv_tokens") if row[name]}
    options = EngineOptions.model_validate(settings)
    prompts, outputs, arrivals = _requests(row, folder)
    ttft_ms = float(row["ttft_ms"])
    return Point(
        id=int(row["id"]),
        group=row["group"],
        grade=row["grade"],
        series=f"{row['engine']}, {row['gpus']} × {row['gpu']}, {row['model']}, {row['weights_dtype']}",
        gpu=row["gpu"],
        model=row["model"],
        options=options,
        deployment=find_deployment(gpus[row["gpu"]], options, _version(row)),
        prompts=prompts,
        outputs=outputs,
        concurrency=int(row["concurrency"] or 0),
        arrivals=arrivals,
        tpot_ms=float(row["tpot_ms"]),
        ttft_ms=ttft_ms if row["ttft_usable"] == "yes" and ttft_ms > 0 else None,
    )


def _version(row: Row) -> str | None:
    """The simulated version that stands for the measured one. A row that gives only a date is from the oldest."""

    def number(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:2] if part.isdigit()]

    versions = (older.version for older in OLDER_RUNTIMES.get(row["engine"], ()))
    return next((version for version in versions if number(row["engine_version"]) <= number(version)), None)


def _requests(row: Row, folder: Path) -> tuple[Ints, Ints, Floats | None]:
    if row["arrival"] == "trace":
        [path] = (folder / "traces").glob(f"{row['gpu'].upper()}-{row['model']}*.trace.csv")
        times, prompts, outputs = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
        return prompts.astype(np.int64), outputs.astype(np.int64), times
    count = int(row["requests"] or _REQUESTS_PER_USER * int(row["concurrency"]))
    arrivals = None
    if row["arrival"] == "constant":
        rate = float(row["request_rate"])
        count = min(count, max(_MAX_OPEN_LOOP_REQUESTS, int(60 * rate)))
        arrivals = np.arange(count) / rate
    elif row["arrival"] == "offline":
        arrivals = np.zeros(count)
    random = np.random.default_rng(int(row["id"]))

    def lengths(kind: str) -> Ints:
        if row[f"{kind}_min"]:
            return random.integers(int(row[f"{kind}_min"]), int(row[f"{kind}_max"]) + 1, count)
        return np.full(count, round(float(row[f"{kind}_tokens"])))

    return lengths("prompt"), lengths("output"), arrivals
