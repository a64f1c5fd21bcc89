"""Branch and bound for the cheapest fleet that meets the SLO.

Each type of replica that arithmetic does not rule out gets a bisection over its number of replicas. Every type then
challenges the leader with the largest fleet that would cost less, under other settings. A leader that is left is
confirmed on fresh seeds, or else gives way to the next.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from cbench.harness.formatting import pluralize
from cbench.harness.results.config import Setting
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetResult, FleetSimulator, Search, together
from cbench.harness.studies.plan.space import ReplicaType, Settings
from cbench.harness.targets.base import Log

FRESH_SEEDS = 5
_FIRST_TYPES = 2  # searched at once, until a fleet passes and its cost can rule out other types
_FIRST_GUESS, _GROWTH = 1.4, 1.5  # times the arithmetic bound, and times the last count that failed
_MAX_GRID = 24  # so few combinations of settings are all tried
_MIN_GAIN = 0.97  # in the SLO scale, for a change of settings or a larger fleet to count as progress
_MARGIN_LOAD = 1.1  # the winner's settings are those that do best at this much of the load


@dataclass(frozen=True)
class Tested:
    fleet: Fleet
    result: FleetResult
    fresh_misses: int = 0  # of the seeds that were to confirm it


@dataclass
class Branch:
    """What is known of one type of replica."""

    kind: ReplicaType
    min_replicas: int  # by arithmetic
    counts: list[int]  # the numbers of replicas that are still possible, in order
    idle: FleetResult | None = None
    tested: dict[int, Tested] = field(default_factory=dict)  # the best settings so far at each count
    tuned: set[int] = field(default_factory=set)  # the counts whose settings have been searched
    is_exhausted: bool = False  # no count passes

    @property
    def cheapest(self) -> Tested | None:
        return next((self.tested[n] for n in self.counts if n in self.tested and self.tested[n].result.passed), None)

    @property
    def is_too_slow(self) -> bool:
        return self.idle is not None and not self.idle.passed and self.idle.verdict.significant


class PlanSearch:
    def __init__(
        self,
        simulator: FleetSimulator,
        bounds: Mapping[ReplicaType, int],
        counts: Sequence[int],
        max_gpus: int,
        log: Log,
    ) -> None:
        self._simulator, self._log = simulator, log
        self.branches = []
        for kind, bound in bounds.items():
            allowed = [count for count in counts if count * kind.tp <= max_gpus]
            self.branches.append(Branch(kind, bound, [count for count in allowed if count >= bound]))
        self.confirmations: list[FleetResult] = []

    def run(self) -> Search[Tested | None]:
        while True:
            leader = self._leader()
            max_cost = leader.fleet.cost if leader else math.inf
            unsearched = [b for b in self.branches if b.counts and not b.idle and b.kind.cost(b.counts[0]) <= max_cost]
            if unsearched:
                unsearched.sort(key=lambda branch: branch.kind.cost(branch.counts[0]))
                yield from together(
                    [self._explore(b, max_cost) for b in unsearched[: None if leader else _FIRST_TYPES]]
                )
            elif challenges := [(b, n) for b in self.branches if (n := self._challenger(b, max_cost))]:
                yield from together([self._challenge(branch, count) for branch, count in challenges])
            elif leader is None:
                return None
            elif winner := (yield from self._confirm(leader)):
                return winner

    def _leader(self) -> Tested | None:
        """Of equal costs, the one that is furthest within its limits."""
        passed = filter(None, (branch.cheapest for branch in self.branches))
        return min(passed, key=lambda tested: (tested.fleet.cost, tested.result.rank), default=None)

    def _challenger(self, branch: Branch, max_cost: float) -> int | None:
        """The largest fleet that costs less than the leader, unless its settings have been searched."""
        cheaper = [count for count in branch.counts if branch.kind.cost(count) < max_cost]
        if not cheaper or branch.is_too_slow or branch.is_exhausted or cheaper[-1] in branch.tuned:
            return None
        a_larger_failed = any(count > cheaper[-1] and not branch.tested[count].result.passed for count in branch.tuned)
        return None if a_larger_failed else cheaper[-1]

    def _explore(self, branch: Branch, max_cost: float) -> Search[None]:
        branch.idle = yield from self._simulator.test_idle(branch.kind)
        if branch.is_too_slow:
            self._log(f"{branch.kind.label}: FAIL even one request at a time, {branch.idle.reason}")
            return
        first = _at_least(branch.counts, _FIRST_GUESS * branch.counts[0] - 1)
        yield from self._grow(branch, Fleet(branch.kind, first, branch.kind.start), max_cost)

    def _grow(self, branch: Branch, fleet: Fleet, max_cost: float) -> Search[None]:
        """Adds replicas until the fleet passes, costs more than the leader, or gains nothing by them."""
        failed_at, previous_scale, stable_failures = 0, math.inf, 0
        while not (tested := (yield from self._test(branch, fleet))).result.passed:
            stable_failures += not tested.result.verdict.is_growing
            is_last = fleet.replicas == branch.counts[-1]
            is_stuck = stable_failures > 1 and not tested.result.verdict.slo_scale < _MIN_GAIN * previous_scale
            if fleet.cost >= max_cost:
                return
            if stable_failures == 2 or is_last or is_stuck:  # a limit that more replicas do not help with
                tested = yield from self._tune_count(branch, fleet)
                if tested.result.passed:
                    failed_at = 0
                    break
                if is_last or (is_stuck and tested.result.peak_running <= 1):
                    branch.is_exhausted = True
                    return
            failed_at, previous_scale = fleet.replicas, tested.result.verdict.slo_scale
            fleet = tested.fleet.resized(_at_least(branch.counts, (2 * _GROWTH if is_stuck else _GROWTH) * failed_at))
        yield from self._shrink(branch, tested.fleet, failed_at)

    def _shrink(self, branch: Branch, passed: Fleet, failed_at: int) -> Search[None]:
        """Bisects for the fewest replicas that pass with these settings. A type that another undercuts stops there."""
        between = [count for count in branch.counts if failed_at < count < passed.replicas]
        while between and not self._is_undercut(branch, between[len(between) // 2]):
            middle = len(between) // 2
            tested = yield from self._test(branch, passed.resized(between[middle]))
            between = between[:middle] if tested.result.passed else between[middle + 1 :]

    def _is_undercut(self, branch: Branch, count: int) -> bool:
        leader = self._leader()
        return leader is not None and leader.fleet.cost < branch.kind.cost(count)

    def _challenge(self, branch: Branch, count: int) -> Search[None]:
        nearest = min(branch.tested.values(), key=lambda tested: abs(tested.fleet.replicas - count))
        tested = yield from self._tune_count(branch, nearest.fleet.resized(count))
        if tested.result.passed:
            yield from self._shrink(branch, tested.fleet, 0)

    def _confirm(self, leader: Tested) -> Search[Tested | None]:
        """The winner must pass on every fresh seed. A trace has only one schedule."""
        branch = next(branch for branch in self.branches if branch.kind is leader.fleet.kind)
        self._log(f"{describe_fleet(leader.fleet)}: choosing its settings, and confirming them.")
        roomiest = (yield from self._tune(leader.fleet, Conditions(load=_MARGIN_LOAD), until_passed=False)).fleet
        replications = range(1, FRESH_SEEDS + 1) if self._simulator.levels.can_replicate else [0]
        misses = []
        for fleet in [roomiest] if roomiest == leader.fleet else [roomiest, leader.fleet]:
            results = yield from together(
                [self._simulator.test(fleet, Conditions(replication=n)) for n in replications]
            )
            worst = max(results, key=lambda result: result.rank)
            if worst.passed:
                self.confirmations, branch.tested[fleet.replicas] = results, Tested(fleet, worst)
                return branch.tested[fleet.replicas]
            misses.append(Tested(fleet, worst, sum(not result.passed for result in results)))
        count = leader.fleet.replicas
        branch.tested[count] = missed = min(misses, key=lambda tested: tested.fresh_misses)
        self._log(f"{describe_fleet(leader.fleet)}: FAIL on {missed.fresh_misses} of {len(replications)} fresh seeds")
        branch.counts = [larger for larger in branch.counts if larger > count]
        if branch.counts:
            yield from self._grow(branch, missed.fleet.resized(branch.counts[0]), math.inf)
        return None

    def _test(self, branch: Branch, fleet: Fleet) -> Search[Tested]:
        tested = Tested(fleet, (yield from self._simulator.test(fleet)))
        self._record(branch, tested)
        return tested

    def _tune_count(self, branch: Branch, fleet: Fleet) -> Search[Tested]:
        branch.tuned.add(fleet.replicas)
        tested = yield from self._tune(fleet, Conditions(), until_passed=True)
        self._record(branch, tested)
        return tested

    def _record(self, branch: Branch, tested: Tested) -> None:
        known = branch.tested.get(tested.fleet.replicas)
        if not known or tested.result.rank < known.result.rank:
            branch.tested[tested.fleet.replicas] = tested
        if not known or tested.result.passed > known.result.passed:
            outcome = "PASS" if tested.result.passed else f"FAIL, {tested.result.reason}"
            self._log(f"{describe_fleet(tested.fleet)}: {outcome}")

    def _tune(self, fleet: Fleet, conditions: Conditions, *, until_passed: bool) -> Search[Tested]:
        """Coordinate descent on the SLO scale, with a line search along each setting."""
        best, kind = Tested(fleet, (yield from self._simulator.test(fleet, conditions))), fleet.kind
        is_small = math.prod(map(len, kind.choices.values())) <= _MAX_GRID
        lines, unimproved = [list(kind.choices)] if is_small else [[name] for name in kind.choices], 0
        while unimproved < len(lines) and not (until_passed and best.result.passed):
            names = lines[0]
            values = [kind.choices[name] if is_small else _line(name, best) for name in names]
            changed = [best.fleet.settings | dict(zip(names, chosen, strict=True)) for chosen in product(*values)]
            fleets = [replace(fleet, settings=settings) for settings in changed if _is_distinct(fleet, settings)]
            results = yield from together([self._simulator.test(other, conditions) for other in fleets])
            found = min(map(Tested, fleets, results), key=lambda tested: tested.result.rank, default=best)
            failed, scale = best.result.rank
            if found.result.rank < (failed, _MIN_GAIN * scale):
                best, unimproved = found, 0
            lines, unimproved = [*lines[1:], names], unimproved + 1
        return best


def describe_fleet(fleet: Fleet) -> str:
    return f"{pluralize(fleet.replicas, 'replica')} of {fleet.kind.label}"


def _at_least(counts: list[int], count: float) -> int:
    return counts[min(bisect_left(counts, count), len(counts) - 1)]


def _is_distinct(fleet: Fleet, settings: Settings) -> bool:
    """Whether these settings can be started, and are more than another router in front of one replica."""
    return (fleet.replicas > 1 or settings.get("router") == fleet.settings.get("router")) and fleet.kind.fits(settings)


def _line(name: str, tested: Tested) -> list[Setting]:
    """The values of one setting that are worth a run. A limit above its peak changes nothing."""
    result, values, current = tested.result, tested.fleet.kind.choices[name], tested.fleet.settings[name]
    peak = {"token_budget": result.peak_step_tokens, "max_seqs": result.peak_running}.get(name)
    if peak is None:
        return [value for value in values if value != current]
    limit, numbers = int(str(current)), [int(str(value)) for value in values]
    lower, higher = [n for n in numbers if n < min(peak, limit)], [n for n in numbers if n > limit and peak >= limit]
    if name == "max_seqs":
        return [*lower[-1 if result.verdict.is_growing else -3 :], *higher[:3]]
    lower = [budget for budget in lower if budget > result.peak_running / 2]  # the decodes alone take more
    return [*(lower[-1:] if result.verdict.is_growing else lower), *higher[:2]]
