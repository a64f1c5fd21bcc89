"""Simulations of whole fleets, for a plan."""

import math
from dataclasses import dataclass, replace

from cbench.harness.formatting import as_flags, dollars, pluralize
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.evaluator import Evaluation, Search, Trial, evaluate, together
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.paired_runs import RAMP_UP_MARGIN, PairedRuns
from cbench.harness.search.space import Settings, with_implied_priorities
from cbench.harness.studies.plan.space import ReplicaType
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.build import build_schedule

_MIN_REQUESTS, _MAX_REQUESTS = 3000, 30_000
_MIN_TAIL_SAMPLES = 15  # of each class, beyond its highest percentile
_IDLE_REQUESTS = 400
_SHORT_SHARE = 0.25
_PATIENCE = 1.25  # error budgets: past one the SLO is lost, but misses of the ramp-up are not judged


@dataclass(frozen=True)
class Fleet:
    kind: ReplicaType
    replicas: int
    settings: Settings

    @property
    def cost(self) -> float:
        return self.kind.cost(self.replicas)

    @property
    def price(self) -> str:
        return f"{dollars(self.cost)} an hour" if self.kind.price else pluralize(round(self.cost), "GPU")

    @property
    def label(self) -> str:
        return f"{pluralize(self.replicas, 'replica')} of {self.kind.label}"

    @property
    def effective_settings(self) -> Settings:
        """One replica needs no router, and a step has no more sequences than tokens."""
        settings = {name: value for name, value in self.settings.items() if name != "router" or self.replicas > 1}
        if settings.keys() >= {"max_seqs", "token_budget"}:
            settings["max_seqs"] = min(int(str(settings["max_seqs"])), int(str(settings["token_budget"])))
        return settings

    def __str__(self) -> str:
        searched = {name: value for name, value in self.effective_settings.items() if len(self.kind.choices[name]) > 1}
        return " with ".join(filter(None, [self.label, as_flags(searched)]))

    def resized(self, replicas: int) -> "Fleet":
        return replace(self, replicas=replicas)


@dataclass(frozen=True)
class Conditions:
    """How a simulation differs from a whole run of the planned load, on the workload's own seed."""

    is_short: bool = False  # it shows enough to compare fleets, and never enough to confirm one
    load: float = 1.0  # times the workload's
    replication: int = 0  # from 1 on, each has a seed that the search does not use
    tpot_factor: float = 1.0  # how much slower than simulated the real server is taken to be
    ttft_factor: float = 1.0
    keeps_records: bool = False


class FleetSimulator:
    def __init__(self, levels: LoadLevels, options: RunOptions) -> None:
        self.levels, self._options, self.size = levels, options, _run_size(levels)
        self._runs: dict[ReplicaType, PairedRuns] = {}  # a slower type of replica needs longer runs

    def allow_for(self, kind: ReplicaType, ramp_up_s: float) -> None:
        """Makes this type's runs long enough for a load that takes so long to build up."""
        self._runs[kind] = PairedRuns(self.levels, self._options, self.size)
        self._runs[kind].levels.ramp_up_s = RAMP_UP_MARGIN * ramp_up_s

    def test(self, fleet: Fleet, conditions: Conditions) -> Search[Evaluation]:
        while True:
            found = yield from evaluate(self.trial(fleet, conditions))
            if conditions.is_short or not self._runs[fleet.kind].was_too_short(self._level(conditions), found):
                return found

    def test_idle(self, kind: ReplicaType) -> Search[Evaluation]:
        """Each class with an SLO, one request at a time. No fleet of this type has lower latencies."""
        settings, workload = kind.largest("token_budget"), self.levels.workload
        while not kind.fits(settings):
            budgets = kind.choices["token_budget"]
            settings["token_budget"] = budgets[budgets.index(settings["token_budget"]) - 1]
        target = Simulated(kind.machine(settings))
        alone = [self.levels.one_at_a_time(c, _IDLE_REQUESTS) for c in workload.all_classes() if c.slo]
        results = yield from together([evaluate(Trial(target, workload, self._options)) for workload in alone])
        worst = max(results, key=lambda result: result.rank)
        return replace(worst, limits=[limit for result in results for limit in result.limits])

    def trial(self, fleet: Fleet, conditions: Conditions, size: int | None = None) -> Trial:
        runs, machine = self._runs[fleet.kind], fleet.kind.machine(fleet.effective_settings, fleet.replicas)
        if size:
            runs = PairedRuns(runs.levels, self._options, size)
        if conditions.tpot_factor != 1:
            machine = replace(machine, profile=machine.profile.slowed(conditions.tpot_factor))
        is_short = conditions.is_short and self.levels.is_stationary  # a shape in time has to be replayed whole
        share = _SHORT_SHARE if is_short else 1.0
        trial = runs.trial(Simulated(machine), self._level(conditions), conditions.replication, share)
        has_priorities = machine.options.policy == "priority"
        return replace(
            trial,
            workload=with_implied_priorities(trial.workload) if has_priorities else trial.workload,
            # Short runs are ranked against each other, so they all go to their end.
            patience=math.inf if conditions.is_short or conditions.keeps_records else _PATIENCE,
            ttft_factor=max(conditions.ttft_factor / conditions.tpot_factor, 1.0),
            logs_steps=conditions.keeps_records,
            keeps_records=conditions.keeps_records,
        )

    def _level(self, conditions: Conditions) -> float:
        level = self.levels.declared_level * conditions.load
        return level if self.levels.search == "rate" else max(level, 1)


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
