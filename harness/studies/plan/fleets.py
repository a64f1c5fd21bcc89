"""Simulations of whole fleets, for a plan."""

import math
import pickle
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

from cbench.engine.core.config import OFFLOAD_OPTIONS
from cbench.engine.sim.machine import Machine
from cbench.harness.analysis.objectives import FAILURES
from cbench.harness.formatting import as_flags, dollars, percent, pluralize
from cbench.harness.results.studies import fleet_name
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.evaluator import CLEAR_FAILURE, Evaluation, Search, Trial, evaluate, together
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.paired_runs import RAMP_UP_MARGIN, PairedRuns
from cbench.harness.search.space import Settings, with_implied_priorities
from cbench.harness.studies.plan.replica_type import ReplicaType, Size
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.build import build_schedule

NEAR_CAPACITY = 0.95  # above this utilization a queue wanders for longer than a run lasts
_MIN_REQUESTS, _MAX_REQUESTS = 3000, 30_000
AMPLE_REQUESTS = 3 * _MIN_REQUESTS  # a run of so many counts for three seeds
_MIN_TAIL_SAMPLES = 15  # of each class, beyond its highest percentile
_MIN_CLASS_REQUESTS = 100  # of a class with no SLO, to see whether its queue grows
_IDLE_REQUESTS = 400
_CLEAR_OVERLOAD = 1.05  # a utilization beyond the luck of a short run's lengths
_STEADY_RAMP_UPS = 3  # sessions overlap for a whole ramp-up, so a shorter run sees about one state of the fleet
_PATIENCE = 1.25  # error budgets: past one the SLO is lost, but misses of the ramp-up are not judged


@dataclass(frozen=True)
class Fleet:
    kind: ReplicaType
    size: Size
    settings: Settings

    @property
    def cost(self) -> float:
        return self.kind.cost(self.size)

    @property
    def ranked_cost(self) -> float:
        return self.kind.ranked_cost(self.size)

    @property
    def price(self) -> str:
        return f"{dollars(self.cost)} an hour" if self.kind.price else pluralize(round(self.cost), self.kind.device)

    @property
    def label(self) -> str:
        return fleet_name(self.kind.label, self.kind.prefill.label if self.kind.prefill else None, *self.size)

    @property
    def effective_settings(self) -> Settings:
        """Those that are simulated and printed."""
        settings = self.kind.fit(self.settings).settings
        return {
            name: value
            for name, value in settings.items()
            if name != "router" or self.kind.needs_router(self.size, value)
        }

    @property
    def machine(self) -> Machine:
        return self.kind.machine(self.effective_settings, self.size)

    @property
    def doubt(self) -> str | None:
        return self.kind.fit(self.settings).doubt

    def __str__(self) -> str:
        choices = self.kind.choices
        names = [name for name, values in choices.items() if len(values) > 1 or name in OFFLOAD_OPTIONS]
        searched = {name: value for name, value in self.effective_settings.items() if name in names}
        return " with ".join(filter(None, [self.label, as_flags(searched)]))

    def resized(self, size: Size) -> "Fleet":
        return replace(self, size=size)


@dataclass(frozen=True)
class Conditions:
    """How a simulation differs from a whole run of the planned load, on the workload's own seed."""

    length: float = 1.0  # times that of a whole run, after the ramp-up
    load: float = 1.0  # times the workload's
    replication: int = 0  # from 1 on, each has a seed that the search does not use
    keeps_records: bool = False

    @property
    def is_short(self) -> bool:
        """Such a run shows enough to compare fleets, and never enough to confirm one."""
        return self.length < 1

    def __str__(self) -> str:
        if self.is_short:
            return f"in a short run at {percent(self.load)} of the load" if self.load != 1 else ""
        length = "in a long run " if self.length > 1 else ""
        return f"{length}on fresh seed {self.replication}" if self.replication else "in a whole run"


SHORT = Conditions(length=0.25)


@dataclass(frozen=True)
class Tested:
    fleet: Fleet
    result: Evaluation
    conditions: Conditions


Test = Callable[[Fleet, Conditions], Search[Tested]]


class FleetSimulator:
    def __init__(self, levels: LoadLevels, options: RunOptions, min_requests: int | None = None) -> None:
        self.levels, self._options, self.size = copy(levels), options, _run_size(levels, min_requests or _MIN_REQUESTS)
        self._is_random = levels.can_replicate and _depends_on_seed(levels)
        self.levels.steady_ramp_ups, self.levels.ample_requests = _STEADY_RAMP_UPS, AMPLE_REQUESTS
        self._without_slo = {traffic.name for traffic in levels.workload.all_classes() if not traffic.slo}
        self._runs: dict[ReplicaType, PairedRuns] = {}  # a slower type of replica needs longer runs

    def fork(self) -> "FleetSimulator":
        """A copy whose runs can be lengthened without changing this one's."""
        forked = copy(self)
        forked._runs = {kind: copy(runs) for kind, runs in self._runs.items()}
        return forked

    def allow_for(self, kind: ReplicaType, ramp_up_s: float) -> None:
        """Makes this type's runs long enough for a load that takes so long to build up."""
        self._runs[kind] = PairedRuns(self.levels, self._options, self.size)
        self._runs[kind].levels.ramp_up_s = RAMP_UP_MARGIN * ramp_up_s

    def is_near_miss(self, found: Evaluation) -> bool:
        """Whether a short run may have failed by bad luck, as by one burst."""
        is_clear = found.budgets_spent >= CLEAR_FAILURE or (found.verdict.utilization or 0) > _CLEAR_OVERLOAD
        return not (found.passed or is_clear) and self._is_random and self.levels.is_stationary

    def requests(self, kind: ReplicaType, rate: float) -> float:
        """About how many a whole run has at this rate of arrivals."""
        return rate * self.levels.turns * self._runs[kind].levels.span_s(rate, self.size)

    def test(self, fleet: Fleet, conditions: Conditions) -> Search[Tested]:
        while True:
            found = yield from evaluate(self.trial(fleet, conditions))
            if conditions.is_short or not self._runs[fleet.kind].was_too_short(self._level(conditions), found):
                return Tested(fleet, self._serving_all(found), conditions)

    def _serving_all(self, found: Evaluation) -> Evaluation:
        """A class with no SLO has no error budget that a refusal could spend, so one fails the fleet."""
        if not (found.passed and (refused := found.refused & self._without_slo)):
            return found
        name = min(refused)
        why = {"reason": f"it refuses requests of the class {name}", "limiting": FAILURES, "traffic_class": name}
        return replace(found, verdict=replace(found.verdict, passed=False, **why))  # type: ignore[arg-type]

    def test_idle(self, kind: ReplicaType) -> Search[Evaluation]:
        """Each class with an SLO, one request at a time. No fleet of this type has lower latencies."""
        fleet, workload = Fleet(kind, kind.smallest, next(filter(kind.fits, kind.leanest()))), self.levels.workload
        target = Simulated(kind.slowed(fleet.machine))
        alone = [self.levels.one_at_a_time(c, _IDLE_REQUESTS) for c in workload.all_classes() if c.slo]
        trials = [Trial(target, workload, self._options, ttft_factor=kind.ttft_stretch) for workload in alone]
        results = yield from together([*map(evaluate, trials)])
        worst = max(results, key=lambda result: result.rank)
        return replace(worst, limits=[limit for result in results for limit in result.limits])

    def trial(self, fleet: Fleet, conditions: Conditions, size: int | None = None) -> Trial:
        runs, machine = self._runs[fleet.kind], fleet.kind.slowed(fleet.machine)
        if size:
            runs = PairedRuns(runs.levels, self._options, size)
        share = conditions.length if self.levels.is_stationary else 1.0  # a shape in time has to be replayed whole
        trial = runs.trial(Simulated(machine), self._level(conditions), conditions.replication * self._is_random, share)
        has_priorities = machine.options.policy == "priority"
        return replace(
            trial,
            workload=with_implied_priorities(trial.workload) if has_priorities else trial.workload,
            # Short runs are ranked against each other, so they all go to their end.
            patience=math.inf if conditions.is_short or conditions.keeps_records else _PATIENCE,
            ttft_factor=fleet.kind.ttft_stretch,
            logs_steps=self.levels.search == "rate" or conditions.keeps_records,  # they show a slight overload
            keeps_records=conditions.keeps_records,
        )

    def _level(self, conditions: Conditions) -> float:
        level = self.levels.declared_level * conditions.load
        return level if self.levels.search == "rate" else max(level, 1)


def _depends_on_seed(levels: LoadLevels) -> bool:
    """Even arrivals of fixed lengths do not, so one run stands for every seed."""
    one, other = (build_schedule(levels.at(levels.declared_level, _MIN_REQUESTS, seed)) for seed in (0, 1))
    return pickle.dumps(one) != pickle.dumps(other)


def _run_size(levels: LoadLevels, min_requests: int) -> int:
    """Enough requests for a rare class, or a high percentile, to have some samples in its tail."""
    schedule = build_schedule(levels.at(levels.declared_level, _MIN_REQUESTS, levels.workload.seed))
    counts = {stream.name: max(len(stream.prompt_tokens), 1) for stream in schedule.measured}
    size = float(min_requests)
    for traffic in levels.workload.all_classes():
        wanted = float(_MIN_CLASS_REQUESTS)
        if slo := traffic.slo:
            tails = [1 - limit.percentile / 100 for limit in slo.percentile_limits] + [1 - slo.attainment]
            wanted = _MIN_TAIL_SAMPLES / max(min(tails), 1e-4)
        size = max(size, wanted * sum(counts.values()) / counts[traffic.name])
    return round(min(size, _MAX_REQUESTS))
