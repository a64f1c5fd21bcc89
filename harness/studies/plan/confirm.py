"""What it takes for a fleet to count as meeting the SLO: a pass on every seed, and in long runs if those were close."""

import math
from collections import defaultdict

import numpy as np

from cbench.harness.search.evaluator import Search, together
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.studies.plan.fleets import NEAR_CAPACITY, Conditions, Fleet, Test, Tested

FRESH_SEEDS = 5
_ROUND = 2  # runs at once, whatever the number of workers, so that the answer does not depend on it
_LONG, _LONG_REQUESTS = (2.0, 5.0), 30_000  # times a whole run, and within that range so many requests
_DEVIATIONS = 3.0  # between seeds, by which a latency must stay clear of its limit to need no long run
_WANDERING = math.sqrt(10)  # near capacity, waits grow with the root of a run's length


def all_seeds(levels: LoadLevels) -> list[int]:
    """Seed 0 is the search's own. A trace has only that one schedule."""
    return list(range(FRESH_SEEDS + 1 if levels.can_replicate else 1))


def confirm(test: Test, fleet: Fleet, levels: LoadLevels, seeds: list[int]) -> Search[list[Tested]]:
    """The runs so far, once one has failed or all have passed. The last fresh seed's keeps its records."""
    kept = next(seed for seed in reversed(seeds) if seed or len(seeds) == 1)
    whole = [Conditions(replication=seed, keeps_records=seed == kept) for seed in seeds]
    runs = yield from _until_failure(test, fleet, whole)
    if all(tested.result.passed for tested in runs) and levels.is_stationary and _is_close(runs):
        length = min(max(_LONG_REQUESTS / runs[0].result.requests, _LONG[0]), _LONG[1])
        long = [Conditions(length, replication=FRESH_SEEDS + 1 + n) for n in range(_ROUND)]
        runs += yield from _until_failure(test, fleet, long)
    return runs


def confirm_margin(test: Test, fleet: Fleet, seeds: list[int]) -> Search[list[Tested]]:
    """A margin has no long runs. The hardest seed goes alone, since the other margins keep the workers busy."""
    hardest, *others = (Conditions(replication=seed) for seed in seeds)
    first = yield from test(fleet, hardest)
    return [first, *((yield from _until_failure(test, fleet, others)) if first.result.passed else [])]


def worst_run(runs: list[Tested]) -> Tested:
    return max(runs, key=lambda tested: tested.result.rank)


def _until_failure(test: Test, fleet: Fleet, conditions: list[Conditions]) -> Search[list[Tested]]:
    runs: list[Tested] = []
    while len(runs) < len(conditions) and all(tested.result.passed for tested in runs):
        runs += yield from together([test(fleet, each) for each in conditions[len(runs) :][:_ROUND]])
    return runs


def _is_close(runs: list[Tested]) -> bool:
    """Whether a far longer run could miss a limit that all of these met."""
    ratios = defaultdict(list)
    for tested in runs:
        for limit in tested.result.limits:
            ratios[limit.traffic_class, limit.name].append(min(max(limit.ratio, 1e-9), 1))
    is_near_capacity = any((tested.result.verdict.utilization or 0) > NEAR_CAPACITY for tested in runs)
    for logs in (np.log(values) for values in ratios.values() if len(set(values)) > 1):
        if logs.mean() + max(_DEVIATIONS * logs.std(ddof=1), is_near_capacity * math.log(_WANDERING)) > 0:
            return True
    return False
