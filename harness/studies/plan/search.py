"""Branch and bound for the cheapest fleet that meets the SLO.

Arithmetic says where to start, and rules out most fleets. The types of replica that look cheapest get a bisection over
their number of replicas, in short runs. Every type then challenges the leader with the largest fleet that would cost
less, under other settings. A leader that is left is confirmed in whole runs on fresh seeds, or else gives way.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cbench.harness.formatting import percent
from cbench.harness.results.config import Setting
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import CLEAR_FAILURE, Evaluation, Search, together
from cbench.harness.search.space import DECODE_LATENCIES, RANGES
from cbench.harness.studies.plan.estimate import Estimate
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.studies.plan.space import ReplicaType
from cbench.harness.targets.base import Log
from cbench.harness.workload.spec.slo import limit_metric

FRESH_SEEDS = 5
_FIRST_TYPES = 2  # searched at once, until a fleet passes and its cost can rule out other types
_BLIND_GUESS = 1.4  # times the arithmetic bound, where arithmetic expects no fleet to pass
_STRIDE = 1.1  # from the first guess, which is usually within a replica or two
_MIN_GAIN = 0.97  # in the SLO scale, for a change of settings or a larger fleet to count as progress
_MIN_MOVES = 2  # tried at once, whatever the number of workers, so that the answer does not depend on it
_SHORT = Conditions(is_short=True)
_WITH_MARGIN = Conditions(is_short=True, load=1.1)  # the winner's settings are those that do best here


@dataclass(frozen=True)
class Tested:
    fleet: Fleet
    result: Evaluation
    conditions: Conditions = _SHORT


@dataclass
class Branch:
    """What is known of one type of replica."""

    kind: ReplicaType
    estimate: Estimate
    counts: list[int]  # the numbers of replicas that are still possible, in order
    idle: Evaluation | None = None
    tested: dict[int, Tested] = field(default_factory=dict)  # the best settings so far at each count
    tuned: set[int] = field(default_factory=set)  # the counts whose settings have been searched
    is_exhausted: bool = False  # no count passes
    has_margin: bool = False  # its settings have been chosen with more load

    @property
    def cheapest(self) -> Tested | None:
        return next((self.tested[n] for n in self.counts if n in self.tested and self.tested[n].result.passed), None)

    @property
    def is_too_slow(self) -> bool:
        return self.idle is not None and not self.idle.passed and self.idle.verdict.significant

    @property
    def guess(self) -> Fleet:
        wanted = self.estimate.replicas or _BLIND_GUESS * self.counts[0] - 1
        return self.estimated(self.counts[min(bisect_left(self.counts, wanted), len(self.counts) - 1)])

    def estimated(self, count: int) -> Fleet:
        return Fleet(self.kind, count, self.estimate.settings(count))


class PlanSearch:
    def __init__(
        self,
        simulator: FleetSimulator,
        estimates: Mapping[ReplicaType, Estimate],
        counts: Sequence[int],
        max_gpus: int,
        log: Log,
    ) -> None:
        self.simulator, self._log, self.branches = simulator, log, list[Branch]()
        for kind, estimate in estimates.items():
            allowed = [count for count in counts if count >= estimate.min_replicas and kind.gpus(count) <= max_gpus]
            self.branches.append(Branch(kind, estimate, allowed))
        # Seed 0 is the search's own. A trace has only that one schedule.
        self._seeds = list(range(FRESH_SEEDS + 1 if simulator.levels.can_replicate else 1))
        self._hard_seed: int | None = None  # the last on which a leader failed
        self._announced, self._logged = math.inf, set[str]()
        self.confirmations: list[Tested] = []

    def first_estimate(self) -> Fleet | None:
        expected = [b.guess for b in self.branches if b.counts and (b.estimate.replicas or math.inf) <= b.counts[-1]]
        return min(expected, key=lambda fleet: fleet.cost, default=None)

    def run(self) -> Search[Tested | None]:
        while True:
            leader = self._leader()
            max_cost = leader.fleet.cost if leader else math.inf
            if leader and max_cost != self._announced:
                self._announced = max_cost
                self._log(f"Best so far, not yet confirmed: {leader.fleet}, {leader.fleet.price}.")
            unsearched = [branch for branch in self.branches if branch.counts and not branch.idle]
            if unsearched and not leader:
                unsearched.sort(key=lambda branch: (not branch.estimate.replicas, branch.guess.cost))
                yield from together([self._explore(branch) for branch in unsearched[:_FIRST_TYPES]])
            elif challenges := [(b, n) for b in self.branches if (n := self._challenger(b, max_cost))]:
                yield from together([self._challenge(branch, count, max_cost) for branch, count in challenges])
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
        if branch.counts and not branch.idle and branch.estimate.replicas and branch.guess.cost == max_cost:
            return branch.guess.replicas  # it may be further within its limits
        cheaper = [count for count in branch.counts if branch.kind.cost(count) < max_cost]
        if not cheaper or branch.is_too_slow or branch.is_exhausted or cheaper[-1] in branch.tuned:
            return None
        a_larger_failed = any(count > cheaper[-1] and not branch.tested[count].result.passed for count in branch.tuned)
        return None if a_larger_failed else cheaper[-1]

    def _is_fast_enough(self, branch: Branch) -> Search[bool]:
        if not branch.idle:
            levels, response_s = self.simulator.levels, branch.estimate.response_s(branch.guess.replicas)
            self.simulator.allow_for(branch.kind, levels.ramp_up_s + levels.turns * response_s)
            branch.idle = yield from self.simulator.test_idle(branch.kind)
            if branch.is_too_slow:
                self._log(f"{branch.kind.label}: FAIL even one request at a time, {branch.idle.reason}")
        return not branch.is_too_slow

    def _explore(self, branch: Branch) -> Search[None]:
        if (yield from self._is_fast_enough(branch)):
            yield from self._bisect(branch, branch.guess, _SHORT)

    def _bisect(self, branch: Branch, fleet: Fleet, conditions: Conditions) -> Search[None]:
        """Finds the fewest replicas that pass. It stops where another type undercuts it, or replicas gain nothing."""
        bracket, previous_scale, stable_failures = Bracket(fleet.replicas, _STRIDE, choices=branch.counts), math.inf, 0
        while (count := int(bracket.next() or 0)) and not (branch.tested and self._is_undercut(branch, count)):
            is_untried = conditions.is_short and not (bracket.high or branch.tuned)  # no settings are proven yet
            tested = yield from self._test(branch.estimated(count) if is_untried else fleet.resized(count), conditions)
            if not tested.result.passed and not bracket.high:
                stable_failures += not tested.result.verdict.is_growing
                is_last = count == branch.counts[-1]
                is_stuck = stable_failures > 1 and not tested.result.slo_scale < _MIN_GAIN * previous_scale
                if stable_failures == 2 or is_last or is_stuck:  # a limit that more replicas may not help with
                    branch.tuned.add(count)
                    tested = yield from self._tune(branch, tested.fleet, conditions)
                    branch.is_exhausted = not tested.result.passed and (
                        is_last or (is_stuck and tested.result.peak_decoding <= 1)
                    )
                    bracket.low = None if tested.result.passed and conditions.is_short else bracket.low
                previous_scale = tested.result.slo_scale
            self._record(branch, tested)
            if branch.is_exhausted:
                return
            fleet = tested.fleet
            bracket.add(count, is_below=not tested.result.passed, slo_scale=tested.result.slo_scale)

    def _is_undercut(self, branch: Branch, count: int) -> bool:
        leader = self._leader()
        return leader is not None and leader.fleet.cost < branch.kind.cost(count)

    def _challenge(self, branch: Branch, count: int, max_cost: float) -> Search[None]:
        if not (yield from self._is_fast_enough(branch)):
            return
        fleet = branch.estimated(count)
        if fleet.cost == max_cost:
            return self._record(branch, (yield from self._test(fleet, _SHORT)))
        if branch.tested:  # what was learned at another count goes before what arithmetic expects
            fleet = min(branch.tested.values(), key=lambda known: abs(known.fleet.replicas - count)).fleet.resized(
                count
            )
        branch.tuned.add(count)
        tested = yield from self._tune(branch, fleet, _SHORT)
        is_near_miss = not tested.result.passed and tested.result.budgets_spent < CLEAR_FAILURE
        if is_near_miss and self.simulator.levels.is_stationary:  # one burst can fail a short run
            tested = yield from self._test(tested.fleet, Conditions())
        self._record(branch, tested)
        if tested.result.passed and not is_near_miss:
            yield from self._bisect(branch, tested.fleet, _SHORT)

    def _confirm(self, leader: Tested) -> Search[Tested | None]:
        """The winner must pass a whole run on every seed."""
        branch = next(branch for branch in self.branches if branch.kind is leader.fleet.kind)
        fleets = [leader.fleet]
        if not branch.has_margin:
            branch.has_margin = True
            roomiest = (yield from self._tune(branch, leader.fleet, _WITH_MARGIN)).fleet
            if roomiest != leader.fleet and (yield from self._test(roomiest, _SHORT)).result.passed:
                fleets.insert(0, roomiest)
            self.simulator.allow_for(branch.kind, leader.result.verdict.ramp_up_s)
        misses = []
        for fleet in fleets:
            self._log(f"Confirming {fleet}.")
            runs = yield from self._on_every_seed(fleet)
            worst = max(runs, key=lambda tested: tested.result.rank)
            if worst.result.passed:
                self.confirmations, branch.tested[fleet.replicas] = runs, worst
                return worst
            self._hard_seed = worst.conditions.replication
            misses.append(worst)
        missed = branch.tested[leader.fleet.replicas] = min(misses, key=lambda tested: tested.result.rank)
        branch.counts = [count for count in branch.counts if count > leader.fleet.replicas]
        if branch.counts:
            yield from self._bisect(branch, missed.fleet.resized(branch.counts[0]), missed.conditions)
        return None

    def _on_every_seed(self, fleet: Fleet) -> Search[list[Tested]]:
        """In two rounds, since a fleet that fails usually does so in the first. One run is kept for the report."""
        seeds, runs = sorted(self._seeds, key=lambda seed: seed != self._hard_seed), list[Tested]()
        kept = next(seed for seed in reversed(seeds) if seed or len(seeds) == 1)
        for round_ in (seeds[:2], seeds[2:]):
            if all(tested.result.passed for tested in runs):
                conditions = [Conditions(replication=seed, keeps_records=seed == kept) for seed in round_]
                runs += yield from together([self._test(fleet, each) for each in conditions])
        return runs

    def _test(self, fleet: Fleet, conditions: Conditions) -> Search[Tested]:
        result = yield from self.simulator.test(fleet, conditions)
        case = f", in a short run at {percent(conditions.load)} of the load" if conditions.load != 1 else ""
        if not conditions.is_short:
            case = f", on fresh seed {conditions.replication}" if conditions.replication else ", in a whole run"
        if (line := f"{fleet}{case}: {result.outcome}") not in self._logged:
            self._logged.add(line)
            self._log(line)
        return Tested(fleet, result, conditions)

    def _record(self, branch: Branch, tested: Tested) -> None:
        """A whole run overrules a short one."""
        count = tested.fleet.replicas
        known = branch.tested.get(count)
        if not known or tested.result.rank < known.result.rank or not tested.conditions.is_short:
            branch.tested[count] = tested

    def _tune(self, branch: Branch, fleet: Fleet, conditions: Conditions) -> Search[Tested]:
        """Coordinate descent on the SLO scale. At the planned load it ends as soon as the fleet passes."""
        best, names = (yield from self._test(fleet, conditions)), list(branch.kind.choices)
        todo = list(names)
        while todo and not (best.result.passed and conditions.load == 1):
            moves: list[tuple[str, Fleet]] = []
            while todo and len(moves) < _MIN_MOVES:
                name = todo.pop(0)
                moves += [(name, other) for other in _neighbours(branch, best, name)]
            tried = yield from together([self._test(other, conditions) for _, other in moves])
            failed, scale = best.result.rank
            gains = [(found, name) for found, (name, _) in zip(tried, moves, strict=True)]
            gains = [gain for gain in gains if gain[0].result.rank < (failed, _MIN_GAIN * scale)]
            if gains:
                best, moved = min(gains, key=lambda gain: gain[0].result.rank)
                # A number may gain more by going on. Until the fleet passes, all the others get another turn.
                again = [name for _, name in gains if name != moved or name in RANGES]
                todo = list(dict.fromkeys([*again, *todo, *(() if best.result.passed else names)]))
        return best


def _neighbours(branch: Branch, tested: Tested, name: str) -> list[Fleet]:
    """The fleets that differ in this setting, can be started, and are not ruled out by arithmetic."""
    fleet = tested.fleet
    others = [replace(fleet, settings=fleet.settings | {name: value}) for value in _line(name, tested)]
    others = [other for other in others if other.effective_settings != fleet.effective_settings]
    return [o for o in others if branch.estimate.allows(o.settings, o.replicas) and branch.kind.fits(o.settings)]


def _line(name: str, tested: Tested) -> list[Setting]:
    """The values of one setting that are worth a run, given the limit that the fleet is nearest to."""
    result, values, current = tested.result, tested.fleet.kind.choices[name], tested.fleet.settings[name]
    if current == "prefix":  # where shared prefixes do not matter, that router is the least-loaded one
        return [value for value in values if value != current][:1]
    if name not in RANGES:
        return [value for value in values if value != current]
    limit, numbers, peak = int(str(current)), [int(str(value)) for value in values], result.peak_decoding
    nearest = max(result.limits, key=lambda value: value.ratio, default=None)
    has_slow_decodes = nearest is not None and limit_metric(nearest.name) in DECODE_LATENCIES
    has_slow_decodes = has_slow_decodes and not result.verdict.is_growing
    higher = [number for number in numbers if number > limit]
    if name == "max_seqs":  # a limit above the peak changes nothing
        lower = [number for number in numbers if number < min(peak, limit)]
        return [*lower[-2:]] if has_slow_decodes else [*higher[:2]] if peak >= 0.9 * limit else []
    lower = [budget for budget in numbers if peak / 2 < budget < limit]  # below that, the decodes alone take more
    # A budget that no step fills has to fall far before anything changes. A policy can act only between steps.
    has_classes = len(tested.fleet.kind.workload.all_classes()) > 1
    return [*lower[::-2][: 2 if has_slow_decodes or has_classes else 1], *([] if has_slow_decodes else higher[:1])]
