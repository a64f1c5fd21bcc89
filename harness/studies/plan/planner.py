"""The search over fleets that surely start, and then over cheaper ones that might not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import PlanCandidate
from cbench.harness.search.evaluator import Search
from cbench.harness.search.space import Settings
from cbench.harness.studies.plan.branch import Branch, branch_of
from cbench.harness.studies.plan.candidates import candidates
from cbench.harness.studies.plan.demand import Demand
from cbench.harness.studies.plan.estimate import AggregatedEstimate, Estimate
from cbench.harness.studies.plan.fleets import Fleet, FleetSimulator, Tested
from cbench.harness.studies.plan.longest import serving_all
from cbench.harness.studies.plan.pool_estimate import pool_estimates
from cbench.harness.studies.plan.replica_type import ReplicaType
from cbench.harness.studies.plan.search import PlanSearch
from cbench.harness.studies.plan.space import ANY_COUNT, replica_types, split_lists
from cbench.harness.targets.base import Log
from cbench.harness.workload.schedule.build import build_schedule


class Planner:
    def __init__(
        self,
        simulator: FleetSimulator,
        prices: Mapping[str, float | None],
        settings: Settings,
        max_gpus: int,
        log: Log,
        prefill_prices: Mapping[str, float | None] | None = None,
    ) -> None:
        self.simulator, self._log, self._max_gpus, levels = simulator, log, max_gpus, simulator.levels
        workload = levels.workload
        schedule = levels.sample  # a run that starts steady has too few whole sessions
        if not levels.starts_steady:
            schedule = build_schedule(levels.at(levels.declared_level, self.simulator.size, workload.seed))
        self._demand = Demand(levels, schedule)
        fixed, lists = split_lists(settings, workload)
        self.given = [*fixed, *lists]  # the names of the user's options

        def counts(name: str) -> Sequence[int]:
            return [int(str(count)) for count in lists.get(name, [fixed.get(name)]) if count] or ANY_COUNT

        self._allowed = counts("replicas"), counts("prefill_replicas")
        types = replica_types(prices, prefill_prices or {}, fixed, lists, workload, self._demand)
        types, self.warnings = serving_all(types, workload, schedule)
        self.types = [kind for kind in types if not kind.pool]
        estimates: list[Estimate] = [AggregatedEstimate(kind, self._demand) for kind in self.types if kind.can_start]
        self._of_pools = [kind for kind in types if kind.pool]
        paired = pool_estimates(self._of_pools, self._demand)
        estimates += [estimate for estimate in paired if estimate.kind.can_start]
        self.types += [estimate.kind for estimate in paired]
        self.types = self.types or [kind for kind in types if not kind.can_start] or types  # to say why none will do
        self.branches = [self._branch(estimate) for estimate in estimates]
        self._sure = PlanSearch(self.simulator, self.branches, log, allowed=self._allowed)
        self._doubtful: list[Branch] = []
        self.winner: Tested | None = None
        self.confirmations: list[Tested] = []  # the winner's runs

    def _branch(self, estimate: Estimate) -> Branch:
        return branch_of(estimate, estimate.sizes(*self._allowed), self._max_gpus)

    def first_estimate(self) -> Fleet | None:
        return self._sure.first_estimate()

    def run(self) -> Search[None]:
        self.winner = sure = yield from self._sure.run()
        self.confirmations = self._sure.confirmations
        # Where the server's own settings surely start, those that might not are far from any that are useful.
        plain = (kind for kind in self.types if not (kind.pool or kind.prefill or kind.refusal))
        tight = (replace(kind, takes_doubts=True) for kind in plain if not kind.fits(kind.start) and _has_doubts(kind))
        self._doubtful = [self._branch(AggregatedEstimate(kind, self._demand)) for kind in tight]
        if not any(branch.kind.prefill for branch in self.branches):
            paired = pool_estimates([replace(kind, takes_doubts=True) for kind in self._of_pools], self._demand)
            self._doubtful += [self._branch(estimate) for estimate in paired if estimate.kind.can_start]
        ceiling = sure.fleet.ranked_cost if sure else math.inf
        search = PlanSearch(self.simulator, self._doubtful, self._log, ceiling=ceiling, allowed=self._allowed)
        self._doubtful = search.branches  # it adds to them
        if not (found := (yield from search.run())):
            return
        fleet = found.fleet
        if sure and fleet.doubt:
            message = f"{fleet} would cost less, at {fleet.price}, but might not start: {fleet.doubt}."
            self.warnings.append(RunWarning("cheaper_but_doubtful", message))
            return
        if fleet.doubt:
            message = f"No fleet that surely starts meets the SLO, and this one might not start: {fleet.doubt}."
            self.warnings.append(RunWarning("may_not_start", message))
        self.winner, self.confirmations = found, search.confirmations
        # The margins are for the types that surely start, and for the plan's own.
        self.branches = [*self.branches, *(branch for branch in self._doubtful if branch.kind is fleet.kind)]

    def candidates(self, *, is_stopped: bool) -> list[PlanCandidate]:
        branches = [*self._sure.branches, *self._doubtful]
        return candidates(self.types, branches, None if is_stopped else self.winner, is_stopped=is_stopped)


def _has_doubts(kind: ReplicaType) -> bool:
    """Whether it has settings that only a doubt rules out."""
    sizes = [{"max_seqs": limit} for limit in kind.choices.get("max_seqs", [])] or [{}]
    fits = map(kind.fit, [*kind.leanest(), *(kind.start | size for size in sizes)])
    return any(fit.doubt and not fit.refusal for fit in fits)
