"""A run's step log by pool, and within a pool by replica and data-parallel rank."""

from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cbench.harness.analysis.fleet import mean_replicas
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints, encode_texts
from cbench.harness.results.columns import Columns
from cbench.harness.results.config import EngineSettings, TargetConfig


class PoolLog(Struct, frozen=True, dict=True):
    name: str  # prefill or decode, and empty where every replica does both
    target: TargetConfig
    engine: EngineSettings
    steps: Columns  # a row for each rank that had work in a step
    mean_replicas: float  # that were serving or draining
    sample_s: float = 0.0  # a long run keeps the step that is under way at each multiple of this

    @property
    def mean_schedulers(self) -> float:
        return self.mean_replicas * self.engine.dp

    def spans(self, steps: Columns) -> tuple[Floats, Floats]:
        """The times that each step stands for."""
        start_s, end_s = steps["start_s"], steps["start_s"] + steps["duration_s"]
        if not (sample_s := self.sample_s):
            return start_s, end_s
        return (np.floor(start_s / sample_s) + 0.5) * sample_s, (np.floor(end_s / sample_s) + 0.5) * sample_s

    def weighted(self, steps: Columns, amounts: NDArray[Any]) -> NDArray[Any]:
        """Each step's amount, with that of the steps that it stands for."""
        if not self.sample_s:
            return amounts
        start_s, end_s = self.spans(steps)
        return amounts * (end_s - start_s) / steps["duration_s"]

    def total(self, column: str) -> float:
        return float(self.weighted(self.steps, self.steps[column]).sum())

    def places(self, table: Columns) -> Ints:
        """The replica and the rank of each step or request, as one number."""
        prefix = "prefill_" if self.name == "prefill" and "prefill_replica" in table else ""
        replica, rank = (
            np.nan_to_num(table[name]).astype(int) if name in table else np.zeros(len(table), int)
            for name in (f"{prefix}replica", f"{prefix}rank")
        )
        return replica * self.engine.dp + rank

    @cached_property
    def replica_steps(self) -> Columns:
        """A row for each step of a replica, in which the counts of its ranks are summed."""
        if self.engine.dp == 1:
            return self.steps
        steps, firsts = self.steps, self._first_rows

        def column(name: str) -> NDArray[Any]:
            is_count = steps[name].dtype.kind == "i" and name not in ("replica", "rank")
            return np.add.reduceat(steps[name], firsts) if is_count else steps[name][firsts]

        return Columns([name for name in steps.names if name != "rank"], len(firsts), column)

    def for_each_rank(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a value for each of `replica_steps` to one for each of `steps`."""
        return values if self.engine.dp == 1 else values.repeat(np.diff(self._first_rows, append=len(self.steps)))

    @cached_property
    def _first_rows(self) -> Ints:
        """The log is sorted by time and then by replica, and ranks begin a step together."""
        is_later = np.diff(self.steps["start_s"], prepend=-np.inf) > 0
        return np.flatnonzero(is_later | (np.diff(self.steps["replica"], prepend=0) != 0))


def pool_logs(metrics: RequestMetrics) -> list[PoolLog]:
    """The first pool prefills and the last decodes. Without a step log there are none."""
    return metrics.once("pool_logs", lambda: _pool_logs(metrics))


def _pool_logs(metrics: RequestMetrics) -> list[PoolLog]:
    target, fleet, steps = metrics.run.info.config.target, metrics.run.info.fleet, metrics.run.steps
    if not (target.engine and steps):
        return []

    def pool(name: str, own: TargetConfig, its_steps: Columns) -> PoolLog:
        return PoolLog(name, own, target.engines[name], its_steps, mean_replicas(metrics, name), fleet.step_sample_s)

    if not target.prefill:
        return [pool("", target, steps)]
    names, places = encode_texts(steps["pool"])
    is_prefill = (np.array(names) == "prefill")[places]
    return [pool("prefill", target.prefill, steps.take(is_prefill)), pool("decode", target, steps.take(~is_prefill))]
