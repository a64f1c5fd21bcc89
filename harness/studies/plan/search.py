"""Branch and bound for the cheapest fleet that meets the SLO.

Arithmetic says where to start, and rules out most fleets. The types of replica that look cheapest get a bisection over
their number of replicas, in short runs. Every type then challenges the leader with the largest fleet that would cost
less, under other settings, and a leader with two pools is tried with fewer replicas in each. A leader
that is left is confirmed in whole runs on fresh seeds, or else gives way.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cbench.engine.core.config import OFFLOAD_OPTIONS
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Search, together
from cbench.harness.search.space import DECODE_LATENCIES
from cbench.harness.studies.plan.branch import Branch, branch_of, is_far
from cbench.harness.studies.plan.confirm import all_seeds, confirm, confirm_margin, worst_run
from cbench.harness.studies.plan.estimate import HOPE
from cbench.harness.studies.plan.fleets import SHORT, Conditions, Fleet, FleetSimulator, Tested
from cbench.harness.studies.plan.replica_type import ReplicaType, Size
from cbench.harness.studies.plan.space import ANY_COUNT
from cbench.harness.studies.plan.tuning import MIN_GAIN, is_near, tune
from cbench.harness.targets.base import Log
from cbench.harness.workload.spec.slo import limit_metric

_FIRST_TYPES = 2  # searched at once, until a fleet passes and its cost can rule out other types
_STRIDE = 1.1  # from the first guess, which is usually within a replica or two
_MIN_OFFLOAD_HITS = 0.001  # of the prompt tokens
_WITH_MARGIN = replace(SHORT, load=1.1)  # the winner's settings are those that do best here


class PlanSearch:
    def __init__(
        self,
        simulator: FleetSimulator,
        branches: list[Branch],
        log: Log,
        *,
        ceiling: float = math.inf,
        spares: int = 0,
        margin_seeds: list[int] | None = None,
        allowed: tuple[Sequence[int], Sequence[int]] = (ANY_COUNT, ANY_COUNT),
    ) -> None:
        """It finds only a fleet that costs less than `ceiling`, with its `spares`, which are paid for and not run.

        `allowed` are the numbers of replicas that the decode pool and the prefill pool may have.
        """
        self.simulator, self.branches, self._log, self._allowed = simulator, list(branches), log, allowed
        self._trimmed, self._detoured = set[tuple[ReplicaType, Size]](), set[tuple[ReplicaType, int]]()
        self._ceiling, self._spares, self._is_margin = ceiling, spares, bool(margin_seeds)
        self._seeds = margin_seeds or all_seeds(simulator.levels)  # first the last on which a leader failed
        self._announced, self._logged = math.inf, set[str]()
        self.confirmations: list[Tested] = []

    def first_estimate(self) -> Fleet | None:
        expected = [branch.guess for branch in self.branches if branch.is_expected]
        return min(expected, key=lambda fleet: fleet.ranked_cost, default=None)

    def sketch(self) -> Search[Tested | None]:
        """Only the first stage of `run`, for a fleet that is compared and not offered."""
        expected = sorted((b for b in self.branches if b.is_expected), key=lambda branch: branch.guess.ranked_cost)
        hopeful = [b for b in expected[:_FIRST_TYPES] if b.guess.ranked_cost <= HOPE * expected[0].guess.ranked_cost]
        yield from together([self._explore(branch) for branch in hopeful])
        return self.leader()

    def run(self) -> Search[Tested | None]:
        while True:
            leader = self.leader()
            max_cost = self._cost(leader.fleet) if leader else self._ceiling
            if leader and max_cost != self._announced and not self._is_margin:
                self._announced = max_cost
                self._log(f"Best so far, not yet confirmed: {leader.fleet}, {leader.fleet.price}.")
            if leader and leader.fleet.kind.prefill:
                self._add_trims(leader)
            for branch in [branch for branch in self.branches if branch.kind.prefill and not self._is_margin]:
                self._add_detour(branch)
            unsearched = [branch for branch in self.branches if branch.counts and not branch.is_begun]
            if unsearched and max_cost == math.inf:
                unsearched.sort(key=lambda branch: (not branch.estimate.expected, branch.guess.ranked_cost))
                yield from together([self._explore(branch) for branch in unsearched[:_FIRST_TYPES]])
            elif self._is_margin and leader and leader.conditions.is_short:
                yield from self._try_whole(leader)
            elif challenges := [(b, n) for b in self.branches if (n := self._challenger(b, max_cost))]:
                yield from together([self._challenge(branch, count, max_cost) for branch, count in challenges])
            elif leader is None:
                return None
            elif winner := (yield from self._confirm(leader)):
                return winner

    def _cost(self, fleet: Fleet) -> float:
        return fleet.kind.ranked_cost(fleet.size.with_spares(self._spares))

    def _add_trims(self, leader: Tested) -> None:
        """Arithmetic matched the two pools. Each is now searched alone, down to what the leader's run kept full."""
        fleet, used = leader.fleet, leader.result.verdict.pool_utilization
        if (fleet.kind, fleet.size) in self._trimmed:
            return
        self._trimmed.add((fleet.kind, fleet.size))
        runs = (tested for branch in self.branches if branch.kind is fleet.kind for tested in branch.tested.values())
        failed, own = [tested.fleet.size for tested in runs if not tested.result.passed], self._branch_of(leader)
        for pool, name, allowed, count in zip(
            ("decode", "prefill"), Size._fields, self._allowed, fleet.size, strict=True
        ):
            sizes = (fleet.size._replace(**{name: n}) for n in allowed if used.get(pool, 0) * count <= n < count)
            sizes = (size for size in sizes if own.estimate.fewest.is_within(size))
            sizes = (size for size in sizes if not any(map(size.is_within, failed)))
            self._add_branch(branch_of(own.estimate, sizes, math.inf), fleet)

    def _add_detour(self, branch: Branch) -> None:
        """Where arithmetic grew one pool while the other went on missing, that other is now grown alone."""
        misses = [(_pool_that_missed(t), t.fleet) for _, t in sorted(branch.tested.items()) if not t.result.passed]
        for (pool, fleet), (next_pool, larger) in pairwise(misses):
            count, key = fleet.size[pool], (fleet.kind, pool)
            if (pool, count) == (next_pool, larger.size[pool]) and key not in self._detoured:
                self._detoured.add(key)
                counts = (n for n in self._allowed[pool] if count < n <= 2 * count)
                sizes = (fleet.size._replace(**{Size._fields[pool]: n}) for n in counts)
                max_gpus = max(map(fleet.kind.gpus, branch.sizes.values()))
                self._add_branch(branch_of(branch.estimate, sizes, max_gpus), fleet)

    def _add_branch(self, branch: Branch, source: Fleet) -> None:
        """It goes on from the settings of the fleet that it came from."""
        if branch.counts:
            self.branches.append(replace(branch, settings=source.settings, is_begun=True))

    def leader(self) -> Tested | None:
        """Of equal costs, the one that is furthest within its limits."""
        passed = filter(None, (branch.cheapest for branch in self.branches))
        costs = ((self._cost(tested.fleet), tested) for tested in passed)
        cost, tested = min(costs, key=lambda pair: (pair[0], pair[1].result.rank), default=(math.inf, None))
        return tested if cost < self._ceiling else None

    def _challenger(self, branch: Branch, max_cost: float) -> int | None:
        """The largest fleet that costs less than the leader, unless its settings have been searched."""
        is_unseen = branch.counts and not branch.is_begun and branch.estimate.expected
        if is_unseen and not self._is_margin and branch.guess.ranked_cost == max_cost < self._ceiling:
            return branch.guess.size.total  # it may be further within its limits
        cheaper = [count for count in branch.counts if branch.cost(count, self._spares) < max_cost]
        if not cheaper or branch.is_too_slow or branch.is_exhausted or cheaper[-1] in branch.tuned:
            return None
        if not (branch.is_begun or branch.estimate.could_pass(branch.sizes[cheaper[-1]])):
            return None
        a_larger_failed = any(count > cheaper[-1] and not branch.tested[count].result.passed for count in branch.tuned)
        return None if a_larger_failed else cheaper[-1]

    def _is_fast_enough(self, branch: Branch) -> Search[bool]:
        """One request at a time is slow to run on many ranks, so there arithmetic's word is taken for a pass."""
        if not branch.is_begun:
            levels, response_s = self.simulator.levels, branch.estimate.response_s(branch.guess.size)
            self.simulator.allow_for(branch.kind, levels.ramp_up_s + levels.ramp_up_turns * response_s)
            branch.is_begun = True
            if branch.kind.is_wide and branch.estimate.expected:
                return True
            branch.idle = yield from self.simulator.test_idle(branch.kind)
            if branch.is_too_slow:
                self._log(f"{branch.kind.name}: FAIL even one request at a time, {branch.idle.reason}")
        return not branch.is_too_slow

    def _explore(self, branch: Branch) -> Search[None]:
        if (yield from self._is_fast_enough(branch)):
            yield from self._bisect(branch, branch.guess, SHORT)

    def _bisect(self, branch: Branch, fleet: Fleet, conditions: Conditions) -> Search[None]:
        """Finds the fewest replicas that pass. It stops where another type undercuts it, or replicas gain nothing."""
        bracket = Bracket(fleet.size.total, _STRIDE, choices=branch.counts)
        previous_scale, stable_failures = math.inf, 0
        while (count := int(bracket.next() or 0)) and not (branch.tested and self._is_undercut(branch, count)):
            is_untried = conditions.is_short and not (bracket.high or branch.tuned)  # no settings are proven yet
            fleet = branch.estimated(count) if is_untried else fleet.resized(branch.sizes[count])
            tested = yield from self._test(fleet, conditions)
            if not tested.result.passed and not bracket.high:
                stable_failures += not (tested.result.verdict.is_growing or tested.result.refused)
                is_last = count == branch.counts[-1]
                is_stuck = stable_failures > 1 and not tested.result.slo_scale < MIN_GAIN * previous_scale
                if stable_failures == 2 or is_last or is_stuck:  # a limit that more replicas may not help with
                    branch.tuned.add(count)
                    tested = yield from tune(self._test, branch.estimate, tested.fleet, conditions)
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
            # Fewer replicas than the work takes need no run. Where that is far fewer, the strides are a better guide.
            too_few = math.ceil(count * (tested.result.verdict.utilization or 0) - 1e-3) - 1
            if not branch.kind.prefill and max(bracket.low or 0, count / _STRIDE**3) < too_few < branch.counts[-1]:
                bracket.low = min(too_few, (bracket.high or math.inf) - 1)

    def _is_undercut(self, branch: Branch, count: int) -> bool:
        leader, cost = self.leader(), branch.cost(count, self._spares)
        return self._cost(leader.fleet) < cost if leader else self._ceiling <= cost

    def _challenge(self, branch: Branch, count: int, max_cost: float) -> Search[None]:
        if not (yield from self._is_fast_enough(branch)):
            return
        fleet = branch.estimated(count)
        if self._cost(fleet) == max_cost:
            return self._record(branch, (yield from self._test(fleet, SHORT)))
        if branch.tested:  # what was learned at another count goes before what arithmetic expects
            nearest = min(branch.tested, key=lambda known: abs(known - count))
            fleet = branch.tested[nearest].fleet.resized(fleet.size)
        branch.tuned.add(count)
        if branch.is_long_shot and is_far(tested := (yield from self._test(fleet, SHORT))):
            return self._record(branch, tested)
        tested = yield from tune(self._test, branch.estimate, fleet, SHORT)
        if is_near_miss := self.simulator.is_near_miss(tested.result):
            tested = yield from self._test(tested.fleet, Conditions())
        self._record(branch, tested)
        if tested.result.passed and not is_near_miss:
            yield from self._bisect(branch, tested.fleet, SHORT)

    def _confirm(self, leader: Tested) -> Search[Tested | None]:
        """The plan gets the settings that have the most room. A margin looks for those once its own have failed.

        If both miss narrowly, the settings are searched once more, on the seed that failed.
        """
        branch, count = self._branch_of(leader), leader.fleet.size.total
        if leader.conditions.is_short:
            self.simulator.allow_for(branch.kind, leader.result.verdict.ramp_up_s)
        misses: list[Tested] = []
        for choice in ("own", "roomiest") if self._is_margin else ("roomiest", "own", "mended"):
            fleet = leader.fleet
            if choice == "roomiest" and not fleet.kind.prefill:  # its one searched limit gains too little
                fleet = yield from self._roomiest(branch, fleet)
            if choice == "roomiest" and not self._is_margin:
                fleet = yield from self._without_idle_offload(fleet)
            elif choice == "mended":
                fleet = yield from self._mended(branch, min(misses, key=lambda tested: tested.result.rank))
            if all(fleet != missed.fleet for missed in misses):
                worst = worst_run(runs := (yield from self._on_every_seed(fleet)))
                if worst.result.passed:
                    self.confirmations, branch.tested[count] = runs, worst
                    return worst
                self._seeds = sorted(self._seeds, key=lambda seed: seed != worst.conditions.replication)
                misses.append(worst)
        missed = branch.tested[count] = min(misses, key=lambda tested: tested.result.rank)
        branch.counts = [larger for larger in branch.counts if larger > count]
        for trim in self.branches:
            if trim.kind is branch.kind and trim.settings == missed.fleet.settings:
                trim.counts = [n for n in trim.counts if not trim.sizes[n].is_within(missed.fleet.size)]
        if branch.counts and not self._is_undercut(branch, branch.counts[0]):
            conditions = Conditions(replication=missed.conditions.replication)
            yield from self._bisect(branch, missed.fleet.resized(branch.sizes[branch.counts[0]]), conditions)
        return None

    def _try_whole(self, leader: Tested) -> Search[None]:
        """Before cheaper fleets are tuned against a leader that only a short run has passed."""
        branch = self._branch_of(leader)
        self.simulator.allow_for(branch.kind, leader.result.verdict.ramp_up_s)
        tested = yield from self._test(leader.fleet, Conditions(replication=self._seeds[0]))
        if tested.result.passed:
            self._record(branch, tested)
        else:
            yield from self._confirm(leader)

    def _branch_of(self, tested: Tested) -> Branch:
        return next(branch for branch in self.branches if branch.tested.get(tested.fleet.size.total) is tested)

    def _roomiest(self, branch: Branch, fleet: Fleet) -> Search[Fleet]:
        roomiest = (yield from tune(self._test, branch.estimate, fleet, _WITH_MARGIN)).fleet
        return roomiest if (yield from self._test(roomiest, SHORT)).result.passed else fleet

    def _without_idle_offload(self, fleet: Fleet) -> Search[Fleet]:
        """The search gives every fleet host memory. The plan keeps it only if it adds hits, at a little more load."""
        settings = {name: value for name, value in fleet.settings.items() if name not in OFFLOAD_OPTIONS}
        if settings == fleet.settings or any(len(fleet.kind.choices.get(name, ())) > 1 for name in OFFLOAD_OPTIONS):
            return fleet
        fleets = fleet, replace(fleet, settings=settings)
        with_it, without = yield from together([self._test(each, _WITH_MARGIN) for each in fleets])
        return fleets[with_it.result.hit_rate - without.result.hit_rate < _MIN_OFFLOAD_HITS]

    def _mended(self, branch: Branch, missed: Tested) -> Search[Fleet]:
        """The same fleet with settings that pass the run that it missed, if there are any."""
        if not is_near(missed) or missed.conditions.length > 1:
            return missed.fleet
        tuned = yield from tune(self._test, branch.estimate, missed.fleet, missed.conditions)
        return (tuned if tuned.result.passed else missed).fleet

    def _on_every_seed(self, fleet: Fleet) -> Search[list[Tested]]:
        self._log(f"Confirming {fleet}.")
        if self._is_margin:
            return confirm_margin(self._test, fleet, self._seeds)
        return confirm(self._test, fleet, self.simulator.levels, self._seeds)

    def _test(self, fleet: Fleet, conditions: Conditions) -> Search[Tested]:
        tested = yield from self.simulator.test(fleet, conditions)
        case = f", {conditions}" if str(conditions) else ""
        if (line := f"{fleet}{case}: {tested.result.outcome}") not in self._logged:
            self._logged.add(line)
            self._log(line)
        return tested

    def _record(self, branch: Branch, tested: Tested) -> None:
        """A whole run overrules a short one."""
        count = tested.fleet.size.total
        known = branch.tested.get(count)
        if not known or tested.result.rank < known.result.rank or not tested.conditions.is_short:
            branch.tested[count] = tested


def _pool_that_missed(tested: Tested) -> int:
    """Its place in a Size."""
    verdict = tested.result.verdict
    is_decode = limit_metric(verdict.limiting or "") in DECODE_LATENCIES or verdict.bottleneck == "decode"
    return Size._fields.index("replicas" if is_decode else "prefill_replicas")
