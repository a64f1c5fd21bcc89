"""Simulates measured points with constants that were fitted without them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from benchmarks.gpu_fit.step_mix import run_point
from cbench.engine.sim.cost.constants import Constants
from cbench.engine.sim.cost.error_bands import AGGREGATED, mode_of
from cbench.engine.sim.model.deployment import Deployment
from cbench.harness.analysis.engine_stats import engine_stats
from cbench.harness.arrays import known

METRICS: tuple[Literal["tpot", "ttft"], ...] = ("tpot", "ttft")
_MAX_TOKENS = 50e6  # of output. A run keeps the time of each, so a longer one is shortened to fit in memory


@dataclass(frozen=True)
class HoldOut:
    """A way to leave points out of the fit. Those with the same key are left out together."""

    name: str
    key: Callable[[Point], Hashable]
    applies: Callable[[Point], bool]


def _is_aggregated(point: Point) -> bool:
    return mode_of(point.options) == AGGREGATED


# Nearly all disaggregated points and most with speculation are of one model, so without it nothing is left of them.
BY_GPU = HoldOut("GPU", lambda point: point.gpu, lambda point: point.is_offered)
BY_MODEL = HoldOut("model", lambda point: point.model, _is_aggregated)
BY_SERIES = HoldOut("series", lambda point: point.series, lambda p: (p.file, p.grade) == ("measured.csv", "A"))


@dataclass(frozen=True)
class Prediction:
    point: Point
    deployment: Deployment  # with a prefill pool, that of the decode pool
    gpus: int
    tpot_ms: float
    ttft_ms: float
    peak_running: int

    def ratio(self, metric: str) -> float | None:
        """Real / simulated."""
        measured = getattr(self.point, f"{metric}_ms")
        return measured and measured / getattr(self, f"{metric}_ms")


def predict(point: Point, constants: Constants) -> Prediction | None:
    """None if the simulator refuses some of its requests."""
    machine, is_long = point.machine(constants), point.outputs.sum() > _MAX_TOKENS
    simulated, counts = point.shortened() if is_long else (point, np.ones(len(point.prompts), int))
    if not (metrics := run_point(simulated, machine)):
        return None
    assert machine.server
    average = np.median if point.is_median else np.mean
    each = np.argsort(metrics["scheduled_s"], kind="stable").repeat(counts)
    tpot_ms, ttft_ms = (1e3 * float(average(known(metrics[f"{name}_s"][each]))) for name in METRICS)
    peak_running = int(engine_stats(metrics).peak_running or 0)
    return Prediction(point, machine.server.deployment, machine.gpus, tpot_ms, ttft_ms, peak_running)
