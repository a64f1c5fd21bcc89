"""Simulations of whole fleets, for a plan.

A search is a generator: it yields the simulations that it needs next, and is sent their results. Several searches can
so share the workers, and the answer does not depend on how many workers there are.
"""

import math
from collections.abc import Callable, Generator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from cbench.harness.analysis.load_verdict import LoadVerdict, judge_load
from cbench.harness.analysis.objectives import limit_values
from cbench.harness.analysis.prediction_error import stretched
from cbench.harness.analysis.steady_state import steady_state, steady_window
from cbench.harness.errors import CbenchError
from cbench.harness.results.studies import LimitValue
from cbench.harness.running.measure import RunSpec, simulate
from cbench.harness.running.run_config import RunOptions
from cbench.harness.running.workers import Workers
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import with_implied_priorities
from cbench.harness.studies.plan.space import ReplicaType, Settings
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.workload import Workload

_MIN_REQUESTS, _MAX_REQUESTS = 3000, 30_000
_MIN_TAIL_SAMPLES = 15  # of each class, beyond its highest percentile
_IDLE_REQUESTS = 400


@dataclass(frozen=True)
class Fleet:
    kind: ReplicaType
    replicas: int
    settings: Settings

    @property
    def cost(self) -> float:
        return self.kind.cost(self.replicas)

    def resized(self, replicas: int) -> "Fleet":
        return replace(self, replicas=replicas)


@dataclass(frozen=True)
class Conditions:
    """How a simulation differs from the search's own."""

    load: float = 1.0  # times the workload's
    replication: int = 0  # from 1 on, each has a seed that the search does not use
    tpot_factor: float = 1.0  # how much slower than simulated the real server is taken to be
    ttft_factor: float = 1.0


@dataclass(frozen=True)
class FleetResult:
    verdict: LoadVerdict
    limits: list[LimitValue]
    error: str | None  # of the first request that failed
    requests: int
    output_tokens_per_s: float
    peak_running: int
    peak_step_tokens: int

    @property
    def passed(self) -> bool:
        return self.verdict.passed

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        return not self.passed, self.verdict.slo_scale

    @property
    def reason(self) -> str:
        return f"{self.verdict.reason} ({self.error})" if self.error else self.verdict.reason or ""


Value = TypeVar("Value")
Search = Generator[list[Callable[[], FleetResult]], list[FleetResult], Value]


def together(searches: Sequence[Search[Value]]) -> Search[list[Value]]:
    """Advances the searches side by side."""
    values: dict[int, Value] = {}
    replies: dict[int, list[FleetResult] | None] = dict.fromkeys(range(len(searches)))
    while replies:
        wanted = {}
        for index, reply in replies.items():
            try:
                wanted[index] = next(searches[index]) if reply is None else searches[index].send(reply)
            except StopIteration as end:
                values[index] = end.value
        results = iter((yield [task for tasks in wanted.values() for task in tasks]))
        replies = {index: [next(results) for _ in tasks] for index, tasks in wanted.items()}
    return [values[index] for index in range(len(searches))]


def run_search(search: Search[Value], workers: Workers) -> Value:
    try:
        tasks = next(search)
        while True:
            results = {}
            for index, outcome in workers.run(tasks):
                if isinstance(outcome, CbenchError):
                    raise outcome
                results[index] = outcome
            tasks = search.send([results[index] for index in range(len(tasks))])
    except StopIteration as end:
        return end.value


class FleetSimulator:
    """Runs each simulation once. All share one seed (common random numbers), except the replications."""

    def __init__(self, levels: LoadLevels, options: RunOptions) -> None:
        self.levels, self.options, self.runs = levels, options, 0
        self.size = _run_size(levels)
        self._results: dict[object, FleetResult] = {}
        self._ramp_up_s: dict[ReplicaType, float] = {}

    def test(self, fleet: Fleet, conditions: Conditions | None = None) -> Search[FleetResult]:
        conditions, kind = conditions or Conditions(), fleet.kind
        settings = {name: value for name, value in fleet.settings.items() if name != "router" or fleet.replicas > 1}
        key = (kind, fleet.replicas, frozenset(settings.items()), conditions)
        while key not in self._results:
            spec, machine = self.spec(fleet, conditions), kind.machine(settings, fleet.replicas)
            target = Simulated(replace(machine, profile=machine.profile.slowed(conditions.tpot_factor)))
            ttft_factor = max(conditions.ttft_factor / conditions.tpot_factor, 1.0)
            [result] = yield [partial(_simulate, target, spec, ttft_factor, steady_only=self.levels.is_stationary)]
            self.runs += 1
            # A run that lasts only a few responses is a burst, which a queue can absorb.
            if result.passed and self.levels.is_stationary and result.verdict.ramp_up_s > self._ramp_up(kind):
                self._ramp_up_s[kind] = 1.25 * result.verdict.ramp_up_s
                lengthening = (self._workload(fleet, conditions).duration or 0) / (spec.workload.duration or math.inf)
                if lengthening > (1.5 if result.verdict.covers_ramp_up else 1.0):
                    continue
            self._results[key] = result
        return self._results[key]

    def test_idle(self, kind: ReplicaType) -> Search[FleetResult]:
        """Each class with an SLO, one request at a time. No fleet of this type has lower latencies."""
        settings, workload = kind.largest("token_budget"), self.levels.workload
        while not kind.fits(settings):
            budgets = kind.choices["token_budget"]
            settings["token_budget"] = budgets[budgets.index(settings["token_budget"]) - 1]
        target = Simulated(kind.machine(settings))
        alone = [self.levels.one_at_a_time(c, _IDLE_REQUESTS) for c in workload.all_classes() if c.slo]
        specs = [RunSpec(workload, build_schedule(workload), self.options) for workload in alone]
        results = yield [partial(_simulate, target, spec, 1.0, steady_only=False) for spec in specs]
        self.runs += len(results)
        worst = max(results, key=lambda result: result.rank)
        return replace(worst, limits=[limit for result in results for limit in result.limits])

    def spec(self, fleet: Fleet, conditions: Conditions, size: int | None = None) -> RunSpec:
        workload = self._workload(fleet, conditions, size)
        return RunSpec(workload, build_schedule(workload), self.options)

    def _workload(self, fleet: Fleet, conditions: Conditions, size: int | None = None) -> Workload:
        levels, seed = copy(self.levels), self.levels.workload.seed
        levels.ramp_up_s = self._ramp_up(fleet.kind)
        if conditions.replication:
            seed = (seed + 1) * 1000 + conditions.replication
        level = levels.declared_level * conditions.load
        workload = levels.at(level if levels.search == "rate" else max(level, 1), size or self.size, seed)
        policy = (fleet.kind.fixed | fleet.settings).get("policy")
        return with_implied_priorities(workload) if policy == "priority" else workload

    def _ramp_up(self, kind: ReplicaType) -> float:
        return self._ramp_up_s.get(kind, self.levels.ramp_up_s)


def _run_size(levels: LoadLevels) -> int:
    """Enough requests for a rare class, or a high percentile, to have some samples in its tail."""
    schedule = build_schedule(levels.at(levels.declared_level, _MIN_REQUESTS, levels.workload.seed))
    counts = {stream.name: max(len(stream.prompt_tokens), 1) for stream in schedule.measured}
    size = float(_MIN_REQUESTS)
    for traffic in levels.workload.all_classes():
        if slo := traffic.slo:
            tails = [1 - limit.percentile / 100 for limit in slo.percentile_limits] + [1 - slo.attainment]
            size = max(size, _MIN_TAIL_SAMPLES / max(min(tails), 1e-4) * sum(counts.values()) / counts[traffic.name])
    return round(min(size, _MAX_REQUESTS))


def _simulate(target: Simulated, spec: RunSpec, ttft_factor: float, *, steady_only: bool) -> FleetResult:
    metrics = simulate(target, spec)
    if ttft_factor > 1:
        metrics = stretched(metrics, ttft_factor, 1.0)
    window, steps = steady_window(metrics), metrics.run.steps
    return FleetResult(
        verdict=judge_load([metrics], steady_only=steady_only),
        limits=limit_values(metrics, window.arrivals(metrics) if window and steady_only else metrics.all_rows),
        error=next(filter(None, metrics["error"]), None),
        requests=len(metrics.table),
        output_tokens_per_s=steady_state(metrics, window).output_tokens_per_s if window else 0.0,
        peak_running=0 if steps is None else int(steps["running"].max()),
        peak_step_tokens=0 if steps is None else int(np.max(steps["prefill_tokens"] + steps["decode_tokens"])),
    )
