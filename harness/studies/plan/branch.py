"""One line of a plan's search: the fleets of one type, from the smallest up, and what is known of them."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from cbench.harness.analysis.objectives import FAILURES
from cbench.harness.search.evaluator import Evaluation
from cbench.harness.search.space import Settings
from cbench.harness.studies.plan.estimate import Estimate
from cbench.harness.studies.plan.fleets import Fleet, Tested
from cbench.harness.studies.plan.replica_type import ReplicaType, Size

_BLIND_GUESS = 1.4  # times the arithmetic bound, where arithmetic expects no fleet to pass
_FAR = 2.0  # an SLO scale


@dataclass(eq=False)
class Branch:
    """A fleet goes by its count, which is the replicas of both its pools."""

    estimate: Estimate
    sizes: dict[int, Size]  # by their counts
    counts: list[int]  # those that are still possible, in order
    settings: Settings | None = None  # to start from, in place of what arithmetic expects
    is_begun: bool = False
    idle: Evaluation | None = None
    tested: dict[int, Tested] = field(default_factory=dict)  # the best settings so far at each count
    tuned: set[int] = field(default_factory=set)  # the counts whose settings have been searched
    is_exhausted: bool = False  # no count passes
    is_long_shot: bool = False  # in a margin: the search for the plan found no settings that brought this type near

    @property
    def kind(self) -> ReplicaType:
        return self.estimate.kind

    @property
    def cheapest(self) -> Tested | None:
        return next((self.tested[n] for n in self.counts if n in self.tested and self.tested[n].result.passed), None)

    @property
    def is_too_slow(self) -> bool:
        return self.idle is not None and not self.idle.passed and self.idle.verdict.significant

    @property
    def stayed_far(self) -> bool:
        """Whether every fleet whose settings were searched is still far from the SLO."""
        return bool(self.tuned) and all(count in self.tested and is_far(self.tested[count]) for count in self.tuned)

    @property
    def why_too_slow(self) -> str:
        assert self.idle
        has_failures = self.idle.verdict.limiting == FAILURES
        return f"even one request at a time{',' if has_failures else ' gets'} {self.idle.reason}"

    @property
    def is_expected(self) -> bool:
        """Whether arithmetic expects one of its fleets to pass."""
        expected = self.estimate.expected
        return bool(self.counts and expected and expected.is_within(self.sizes[self.counts[-1]]))

    @property
    def guess(self) -> Fleet:
        if expected := self.estimate.expected:
            place = bisect_left(self.counts, True, key=lambda count: expected.is_within(self.sizes[count]))
        else:
            place = bisect_left(self.counts, _BLIND_GUESS * self.counts[0] - 1)
        return self.estimated(self.counts[min(place, len(self.counts) - 1)])

    def estimated(self, count: int) -> Fleet:
        return Fleet(self.kind, self.sizes[count], self.settings or self.estimate.settings(self.sizes[count]))

    def cost(self, count: int, spares: int = 0) -> float:
        return self.kind.ranked_cost(self.sizes[count].with_spares(spares))


def is_far(tested: Tested) -> bool:
    """An overload does not count, since a few more replicas can end it."""
    verdict = tested.result.verdict
    return verdict.slo_scale > _FAR and (verdict.utilization or 0) < 1


def branch_of(estimate: Estimate, sizes: Iterable[Size], max_gpus: float) -> Branch:
    by_count = {size.total: size for size in takewhile(lambda size: estimate.kind.gpus(size) <= max_gpus, sizes)}
    return Branch(estimate, by_count, list(by_count))
