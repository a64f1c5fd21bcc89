"""What a plan can take: more load, a slower server than was simulated, and the loss of a replica.

It also finds by how much the plan beats the other kind of deployment, aggregated or disaggregated.
"""

import math
from dataclasses import dataclass, replace

from msgspec.structs import asdict

from cbench.engine.sim.cost.error_bands import load_differences
from cbench.harness.analysis.prediction_error import prediction_error
from cbench.harness.formatting import pluralize
from cbench.harness.options.fleet_commands import fleet_commands
from cbench.harness.results.studies import Headroom, MarginFleet, OtherKind, ReplicaLost, SlowEnd
from cbench.harness.results.summary import PredictionError
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Evaluation, Search, together
from cbench.harness.studies.plan.branch import Branch, branch_of
from cbench.harness.studies.plan.candidates import describe
from cbench.harness.studies.plan.confirm import all_seeds, confirm, worst_run
from cbench.harness.studies.plan.estimate import Estimate
from cbench.harness.studies.plan.fleets import AMPLE_REQUESTS, Conditions, Fleet, FleetSimulator, Tested
from cbench.harness.studies.plan.replica_type import Size
from cbench.harness.studies.plan.search import PlanSearch
from cbench.harness.studies.plan.space import ANY_COUNT
from cbench.harness.targets.base import Log

_PRECISION = 0.03
_BLIND_STRIDE, _MAX_STRIDE = 1.15, 1.5
_MAX_LOADS = (32, 16, 8, 4, 2)  # times the planned one. Runs of long sessions grow with the load, so it stops sooner
_MAX_REQUESTS = 30_000
_LIKELY_UTILIZATION = 0.7  # up to which a fleet usually meets its SLO
_MAX_GROWTH = 4  # times the plan's cost; a margin that takes more is out of reach for any buyer of the plan
_SEEDS = 3  # the hardest of those that confirmed the plan; a margin holds on each


@dataclass(frozen=True)
class Margins:
    simulator: FleetSimulator
    confirmations: list[Tested]  # of the plan
    branches: list[Branch]  # of the search that found it, with the plan's own
    log: Log

    @property
    def _fleet(self) -> Fleet:
        return self.confirmations[0].fleet

    @property
    def _own(self) -> Branch:
        return next(branch for branch in self.branches if branch.kind is self._fleet.kind)

    @property
    def _rivals(self) -> list[Branch]:
        return [branch for branch in self.branches if branch is not self._own and not branch.is_too_slow]

    @property
    def _whole_runs(self) -> list[Tested]:
        """On the margins' seeds, the hardest first. One limit alone may hardly differ between seeds."""
        whole = [tested for tested in self.confirmations if tested.conditions.length == 1]
        count = 1 if whole[0].result.requests >= AMPLE_REQUESTS else _SEEDS
        return sorted(whole, key=lambda tested: -sum(limit.ratio for limit in tested.result.limits))[:count]

    @property
    def _seeds(self) -> list[int]:
        return [tested.conditions.replication for tested in self._whole_runs]

    def headroom(self) -> Search[Headroom]:
        """It bisects on the hardest seed. Another seed that fails at the load so found lowers it."""
        levels, (hardest, *others) = self.simulator.levels, self._whole_runs
        bracket = self._load_bracket(self._stride(hardest.result))
        failure = yield from self._bisect_load(bracket, hardest)
        while others and (level := bracket.low or 0) > levels.declared_level:
            runs = yield from together([self._test_load(level, seed) for seed in others])
            failed = [(seed, run) for seed, run in zip(others, runs, strict=True) if not run.result.passed]
            if not failed:
                break
            (hardest, failure), others = failed[0], [seed for seed, _ in failed[1:]]
            bracket = self._load_bracket(1 + _PRECISION)
            bracket.add(level, is_below=False, slo_scale=failure.result.slo_scale)
            failure = (yield from self._bisect_load(bracket, hardest)) or failure
        load, verdict = bracket.low or levels.declared_level, failure and failure.result.verdict
        return Headroom(
            fraction=round(load / levels.declared_level - 1, 4),
            load=float(f"{load:.4g}"),
            limiting=verdict.limiting if verdict else None,
            limiting_class=verdict.traffic_class if verdict else None,
        )

    def _load_bracket(self, stride: float) -> Bracket:
        levels, planned = self.simulator.levels, self.simulator.levels.declared_level
        if levels.search == "concurrency":
            return Bracket(planned, stride, _PRECISION, choices=range(1, round(_MAX_LOADS[0] * planned) + 1))
        most = max(_MAX_REQUESTS, 2 * self.simulator.size)
        loads = (n for n in _MAX_LOADS if self.simulator.requests(self._fleet.kind, n * planned) <= most)
        highest = next(loads, _MAX_LOADS[-1]) if levels.is_stationary else _MAX_LOADS[0]
        return Bracket(planned, stride, _PRECISION, highest=highest * planned)

    def _bisect_load(self, bracket: Bracket, as_planned: Tested) -> Search[Tested | None]:
        """On that run's seed. Returns the failure at the lowest load."""
        bracket.add(self.simulator.levels.declared_level, is_below=True, slo_scale=as_planned.result.slo_scale)
        failure, passes = None, 0
        while level := bracket.next():
            tested = yield from self._test_load(level, as_planned)
            found = tested.result
            bracket.add(level, is_below=found.passed, slo_scale=found.slo_scale)
            failure, passes = failure if found.passed else tested, passes + found.passed
            if passes == 1:  # after more, the line is no guide, and the bracket's own strides take over
                bracket.stride = self._stride(found)
        return failure

    def _test_load(self, level: float, as_planned: Tested) -> Search[Tested]:
        levels = self.simulator.levels
        conditions = Conditions(load=level / levels.declared_level, replication=as_planned.conditions.replication)
        tested = yield from self.simulator.test(self._fleet, conditions)
        self.log(f"Headroom: at {levels.describe(level)}, {conditions}: {tested.result.outcome}")
        return tested

    def _stride(self, found: Evaluation) -> float:
        """From this run's load to where the line through it and the idle fleet meets the SLO, or to the capacity."""
        slo_scale, used = found.slo_scale, found.verdict.utilization
        longest = min(max(_MAX_STRIDE, _LIKELY_UTILIZATION / used), 1 / used) if used else _MAX_STRIDE
        idle_scale = self._own.idle.slo_scale if self._own.idle else slo_scale / 2  # a guess, if it was not run
        fall = 1 / idle_scale - 1 / slo_scale if min(idle_scale, slo_scale) > 0 else 0.0
        stride = 1 + (1 / slo_scale - 1) / fall if fall > 0 else longest if used else _BLIND_STRIDE
        return max(min(stride, longest), 1 + _PRECISION)

    def slow_end(self, error: PredictionError | None, peak_running: float) -> Search[SlowEnd | None]:
        """On servers that are as slow as their error bands allow: the plan's type of replica, and then any cheaper."""
        if error is None:
            return None
        own, most = self._slowed(self._own, error), _MAX_GROWTH * self._fleet.cost
        own.counts = [count for count in own.counts if own.cost(count) <= most]
        same = yield from self._search("Slow end", [own])
        rivals = [self._slowed(rival, self._error(rival, peak_running) or error) for rival in self._rivals]
        for rival in rivals:  # where the plan's type will not do, a far dearer one is worth knowing of
            rival.counts = [
                n for n in rival.counts if rival.cost(n) <= max(most, rival.kind.ranked_cost(rival.kind.smallest))
            ]
        cheaper = yield from self._search("Slow end", rivals, same.ranked_cost if same else math.inf)
        return SlowEnd(
            own.kind.tpot_factor,
            own.kind.ttft_factor,
            replicas=same.size.replicas if same else None,
            cost_per_hour=same.cost if same and own.kind.price else None,
            reason=None if same else _why_none(own),
            fleet=_margin_fleet(same) if same else None,
            cheapest=_margin_fleet(cheapest) if (cheapest := cheaper or same) else None,
        )

    def _error(self, branch: Branch, peak_running: float) -> PredictionError | None:
        """That of another type of replica, under a batch like the plan's."""
        kind, demand = branch.kind, branch.estimate.demand
        lean = Fleet(kind, kind.smallest, next(filter(kind.fits, kind.leanest())))
        if not (band := lean.machine.profile.source.error_band):
            return None
        differences = load_differences(band, float(demand.prompts.mean()), float(demand.outputs.mean()), peak_running)
        return prediction_error(band, is_extrapolated=bool(band.extrapolated or differences))

    def _slowed(self, branch: Branch, error: PredictionError) -> Branch:
        return self._no_cheaper(branch, branch.estimate.slowed(max(error.tpot[1], 1.0), max(error.ttft[1], 1.0)))

    def replica_lost(self) -> Search[ReplicaLost]:
        """Another type needs more GPUs than the plan to serve, but its spare may cost less."""
        fleet, counts = self._fleet, self._fleet.size._asdict()
        losses = {name: fleet.size._replace(**{name: count - 1}) for name, count in counts.items() if count}
        reasons = yield from together([self._without(size, name) for name, size in losses.items()])
        spared = {name: counts[name] + 1 for name, reason in zip(losses, reasons, strict=True) if reason}
        same = fleet.resized(fleet.size._replace(**spared))
        rivals = [self._no_cheaper(rival, rival.estimate) for rival in self._rivals]
        cheaper = yield from self._search("One replica lost", rivals, same.ranked_cost, spares=1)
        return ReplicaLost(
            met=not spared,
            reason=next(filter(None, reasons), None),
            replicas=same.size.replicas,
            cost_per_hour=same.cost if same.kind.price else None,
            cheapest=_margin_fleet(cheaper.resized(cheaper.size.with_spares()) if cheaper else same),
            fleet=_margin_fleet(same),
        )

    def _without(self, size: Size, pool: str) -> Search[str | None]:
        """Why what is left misses the SLO, if it does. It is cheaper, so it must pass all that a plan must."""
        if not getattr(size, pool):
            return "nothing is left to serve"
        fewer, levels = self._fleet.resized(size), self.simulator.levels
        runs = [(yield from self.simulator.test(fewer, Conditions(replication=self._seeds[0])))]
        if runs[0].result.passed:
            runs = yield from confirm(self.simulator.test, fewer, levels, all_seeds(levels))
        worst = worst_run(runs)
        self.log(f"One replica lost: {worst.fleet}: {worst.result.outcome}")
        return None if worst.result.passed else worst.result.reason

    def other_kind(self) -> Search[OtherKind | None]:
        """One that passed a run in the plan's search, or a short one among those that should cost least."""
        has_pools, most = self._fleet.kind.prefill is not None, _MAX_GROWTH * self._fleet.cost
        others = [branch for branch in self.branches if (branch.kind.prefill is None) is has_pools]
        if not others:
            return None
        rivals = [self._no_cheaper(branch, branch.estimate) for branch in others if not branch.is_too_slow]
        for rival in rivals:
            rival.counts = [count for count in rival.counts if rival.cost(count) <= most]
        search = PlanSearch(self.simulator, rivals, self._log_as("Aggregated" if has_pools else "Disaggregated"))
        passed = [tested for branch in others for tested in branch.tested.values() if tested.result.passed]
        passed = [t for t in passed if t.fleet.ranked_cost >= self._fleet.ranked_cost and not t.fleet.doubt]
        passed += filter(None, [(yield from search.sketch())])
        if found := min(passed, key=lambda tested: tested.fleet.cost, default=None):
            return OtherKind(_margin_fleet(found.fleet), round(found.fleet.cost / self._fleet.cost - 1, 4), None)
        return OtherKind(None, None, f"none was found that meets the SLO for under {_MAX_GROWTH} times the cost")

    def _no_cheaper(self, searched: Branch, estimate: Estimate) -> Branch:
        """The search for the plan has ruled out every fleet that costs less."""
        least = self._fleet.ranked_cost
        sizes = (size for size in estimate.sizes(ANY_COUNT, ANY_COUNT) if estimate.kind.ranked_cost(size) >= least)
        return replace(branch_of(estimate, sizes, math.inf), is_long_shot=searched.stayed_far)

    def _search(
        self, case: str, branches: list[Branch], ceiling: float = math.inf, spares: int = 0
    ) -> Search[Fleet | None]:
        log = self._log_as(case)
        search = PlanSearch(self.simulator, branches, log, ceiling=ceiling, spares=spares, margin_seeds=self._seeds)
        found = yield from search.run()
        return found.fleet if found else None

    def _log_as(self, case: str) -> Log:
        return lambda line: self.log(f"{case}: {line}")


def _why_none(branch: Branch) -> str:
    if branch.is_too_slow:
        return branch.why_too_slow
    if not branch.tested:
        return f"by arithmetic it takes over {_MAX_GROWTH} times as many replicas"
    largest = branch.tested[max(branch.tested)]
    return f"even {pluralize(largest.fleet.size.total, 'replica')} miss it, with {largest.result.reason}"


def _margin_fleet(fleet: Fleet) -> MarginFleet:
    kind, commands = fleet.kind, fleet_commands(fleet.kind.server, fleet.machine, fleet.kind.history_tokens)
    return MarginFleet(
        **asdict(describe(kind, fleet.size, fleet.effective_settings)),
        command=commands.of_one_replica,
        commands=[process.command for process in commands.processes],
        tpot_factor=kind.tpot_factor,
        ttft_factor=kind.ttft_factor,
    )
