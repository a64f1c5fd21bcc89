"""Reads public measurements of real servers: measured.csv and frontier.csv, with models/ and traces/ beside them."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.gpu_fit.settings import AMD_ENGINE, Row, frontier_settings, one_node_settings, version_of
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.constants import Constants
from cbench.engine.sim.machine import Machine, find_machine
from cbench.harness.arrays import Floats, Ints

_REQUESTS_PER_USER = 10  # InferenceX's rule, also assumed where a source gives no count
_MAX_GRADE_B_USERS = 512
_MAX_OPEN_LOOP_REQUESTS = 1500  # a constant rate is steady long before


@dataclass(frozen=True, eq=False)
class Point:
    id: int
    file: str
    grade: str
    engine: str
    series: str  # one engine, GPU, model, format and layout, at several loads
    gpu: str
    model: str
    options: EngineOptions
    version: str | None
    prompts: Ints
    outputs: Ints
    concurrency: int  # 0 in an open loop
    arrivals: Floats | None
    tpot_ms: float
    ttft_ms: float | None  # None where the source's figure is unusable
    is_median: bool = False  # otherwise the two are means

    def machine(self, constants: Constants) -> Machine:
        own = Constants(constants.kernels, {self.options.runtime: constants.runtimes[self.engine]})
        return find_machine(self.gpu, self.options, own, self.version)

    def shortened(self) -> tuple["Point", Ints]:
        """Each user sends a first request, a last one, and one between. With how many each stands for, in order."""
        users = self.concurrency
        counts = np.repeat([1, len(self.prompts) // users - 2, 1], users)
        return replace(self, prompts=self.prompts[: 3 * users], outputs=self.outputs[: 3 * users]), counts

    @property
    def group(self) -> tuple[str, str, str, bool]:
        """The points that err together."""
        return self.engine, self.gpu, self.model, self.options.prefill_replicas > 0

    @property
    def is_offered(self) -> bool:
        """Its engine is a --runtime. The others only inform the fit of their GPUs and kinds of layer."""
        return self.engine != AMD_ENGINE

    @property
    def load(self) -> str:
        lengths = f"{self.prompts.mean():,.0f} in, {self.outputs.mean():,.0f} out"
        if self.arrivals is None:
            return f"{lengths}, {self.concurrency:,} users"
        return (
            f"{lengths}, {len(self.arrivals) / self.arrivals[-1]:.3g}/s" if self.arrivals[-1] else f"{lengths}, burst"
        )


def read_points(folder: Path) -> list[Point]:
    """Without agent traffic, a drafter that is not modelled, and latencies that are neither means nor medians.

    Grade B counts for little, so its largest loads, which are slow to simulate, are left out too.
    """
    points = [_point(row, one_node_settings(row), folder) for row in _rows(folder / "measured.csv")]
    for row in _rows(folder / "frontier.csv"):
        if row["arrival"] == "closed" and row["speculation"] in ("none", "mtp") and row["statistic"] != "unstated":
            points.append(_point(row, frontier_settings(row), folder))
    return [point for point in points if point.grade == "A" or point.concurrency <= _MAX_GRADE_B_USERS]


def _rows(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from (row | {"file": path.name} for row in csv.DictReader(file))


def _point(row: Row, settings: dict[str, object], folder: Path) -> Point:
    ttft_ms, model = float(row["ttft_ms"] or 0), row["model"]
    prompts, outputs, arrivals = _requests(row, folder)
    return Point(
        id=int(row["id"]),
        file=row["file"],
        grade=row["grade"],
        engine=row["engine"].replace(f"vllm-{AMD_ENGINE}", AMD_ENGINE),
        series=row.get("series") or f"{row['engine']} {row['gpu']} {model} {row['weights_dtype']} tp{row['gpus']}",
        gpu=row["gpu"],
        model=model,
        options=EngineOptions.model_validate(settings | {"model": str(folder / "models" / model)}),
        version=version_of(row),
        prompts=prompts,
        outputs=outputs,
        concurrency=int(row["concurrency"] or 0),
        arrivals=arrivals,
        tpot_ms=float(row["tpot_ms"]),
        ttft_ms=ttft_ms if row["ttft_usable"] == "yes" and ttft_ms > 0 else None,
        is_median=row["statistic"] == "median",
    )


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
