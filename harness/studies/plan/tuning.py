"""The search for a fleet's settings."""

import math
from collections.abc import Callable
from dataclasses import replace

from cbench.engine.core.config import CACHE_ROUTERS
from cbench.harness.results.config import Setting
from cbench.harness.search.evaluator import Evaluation, Search, together
from cbench.harness.search.space import DECODE_LATENCIES, RANGES
from cbench.harness.studies.plan.estimate import Estimate
from cbench.harness.studies.plan.fleets import Conditions, Fleet, Test, Tested
from cbench.harness.workload.spec.slo import limit_metric

Line = Callable[[str, Tested], list[Setting]]  # the values of a setting to try next

MIN_GAIN = 0.97  # in the SLO scale, for a change of settings or a larger fleet to count as progress
_ROOMY = 0.9  # an SLO scale; tuning beyond it would trade the capacity for more load against latency that is not needed
_MAX_ROUTER_GAIN = 1.1  # taking turns can beat the least-loaded router, but only narrowly
_NEAR = 1.2  # an SLO scale that a change of settings can still bring under 1
_SAME_CAPACITY = 1e-6  # only rounding
_MIN_MOVES = 2  # tried at once, whatever the number of workers, so that the answer does not depend on it


def tune(test: Test, estimate: Estimate, fleet: Fleet, conditions: Conditions) -> Search[Tested]:
    """Coordinate descent on the SLO scale. It ends once the fleet passes, and above the planned load with room.

    A near miss is then also moved against the usual direction: a small budget, for one, can stall more decodes than a
    large one, since it spreads a prompt over more steps.
    """
    best = yield from _descend(test, estimate, (yield from test(fleet, conditions)), _line, list(fleet.kind.choices))
    if best.result.passed or conditions.load != 1 or not is_near(best):
        return best
    return (yield from _descend(test, estimate, best, _both_ways, [n for n in fleet.kind.choices if n in RANGES]))


def is_near(missed: Tested) -> bool:
    return missed.result.slo_scale <= _NEAR and (missed.result.verdict.utilization or 0) <= 1


def _descend(test: Test, estimate: Estimate, best: Tested, line: Line, names: list[str]) -> Search[Tested]:
    todo, conditions = list(names), best.conditions
    while todo and not (best.result.passed and (conditions.load == 1 or best.result.slo_scale < _ROOMY)):
        moves: list[tuple[str, Fleet]] = []
        while todo and len(moves) < _MIN_MOVES:
            name = todo.pop(0)
            moves += [(name, other) for other in _neighbours(estimate, best, name, line)]
        tried = yield from together([test(other, conditions) for _, other in moves])
        failed, scale = best.result.rank
        gains = [(found, name) for found, (name, _) in zip(tried, moves, strict=True)]
        gains = [gain for gain in gains if gain[0].result.rank < (failed, MIN_GAIN * scale)]
        if gains:
            best, moved = min(gains, key=lambda gain: gain[0].result.rank)
            # A number may gain more by going on. Until the fleet passes, all the others get another turn.
            again = [name for _, name in gains if name != moved or name in RANGES]
            todo = list(dict.fromkeys([*again, *todo, *(() if best.result.passed else names)]))
    return best


def _neighbours(estimate: Estimate, tested: Tested, name: str, line: Line) -> list[Fleet]:
    """The fleets that differ in this setting, can be started, and are not ruled out by arithmetic."""
    fleet, kind = tested.fleet, tested.fleet.kind
    changed = [fleet.settings | {name: value} for value in line(name, tested)]
    if name == "token_budget":  # the two limits share the memory that the cache leaves
        follows = fleet.settings == estimate.with_best_batch(fleet.settings)
        changed = [each if kind.fits(each) and not follows else estimate.with_best_batch(each) for each in changed]
    others = [replace(fleet, settings=each) for each in changed if kind.fits(each)]
    others = [other for other in others if other.effective_settings != fleet.effective_settings]
    needed = estimate.fewest_replicas(fleet.settings)
    most = max(fleet.size.replicas / tested.conditions.load, needed)
    needs = [(other, estimate.fewest_replicas(other.settings)) for other in others]
    if needed and (tested.result.verdict.utilization or 0) > 1:  # what leaves the capacity as it is cannot help
        needs = [(other, need) for other, need in needs if not math.isclose(need, needed, rel_tol=_SAME_CAPACITY)]
    return [other for other, need in needs if need <= most]


def _both_ways(name: str, tested: Tested) -> list[Setting]:
    """The nearest values on either side that could change anything."""
    numbers = [int(str(value)) for value in tested.fleet.kind.choices[name]]
    limit, peak = int(str(tested.fleet.settings[name])), tested.result.peak_decoding
    higher = [number for number in numbers if number > limit][: name != "max_seqs" or peak >= 0.9 * limit]
    lower = [number for number in numbers if number < (min(peak, limit) if name == "max_seqs" else limit)]
    return [*lower[-1:], *higher]


def _prefill_budgets(tested: Tested) -> list[Setting]:
    """A larger one serves more prompts, and a smaller one has shorter steps to wait for. Neither helps a decode."""
    fleet, result = tested.fleet, tested.result
    budgets, current = fleet.kind.choices["prefill_token_budget"], fleet.settings["prefill_token_budget"]
    if _has_slow_decodes(result) or not is_near(tested):
        return []
    place = budgets.index(current)
    return [*budgets[place + 1 : place + 2], *budgets[max(place - 1, 0) : place]]


def _has_slow_decodes(result: Evaluation) -> bool:
    nearest = max(result.limits, key=lambda value: value.ratio, default=None)
    return nearest is not None and limit_metric(nearest.name) in DECODE_LATENCIES and not result.verdict.is_growing


def _line(name: str, tested: Tested) -> list[Setting]:
    """The values of one setting that are worth a run, given the limit that the fleet is nearest to."""
    result, values, current = tested.result, tested.fleet.kind.choices[name], tested.fleet.settings.get(name)
    if current in CACHE_ROUTERS:  # where shared prefixes do not matter, those are the least-loaded router
        return [value for value in values if value != current][:1]
    may_gain = tested.conditions.load == 1 and result.slo_scale <= _MAX_ROUTER_GAIN and not tested.fleet.kind.is_wide
    if current == "least-loaded" and not may_gain:
        return []
    if name == "prefill_token_budget":
        return _prefill_budgets(tested)
    if name not in RANGES:
        return [value for value in values if value != current]
    limit, numbers, peak = int(str(current)), [int(str(value)) for value in values], result.peak_decoding
    has_slow_decodes, higher = _has_slow_decodes(result), [number for number in numbers if number > limit]
    if name == "max_seqs":  # a limit above the peak changes nothing
        lower = [number for number in numbers if number < min(peak, limit)]
        return [*lower[-2:]] if has_slow_decodes else [*higher[:2]] if peak >= 0.9 * limit else []
    lower = [budget for budget in numbers if peak / 2 < budget < limit]  # below that, the decodes alone take more
    machine = tested.fleet.kind.fit(tested.fleet.settings).machine
    if machine and machine.options.prefill == "first":  # a smaller step then shortens no stall, and a larger one may
        return [*higher[:2], *lower[-1:]]
    # A budget that no step fills has to fall far before anything changes. A policy can act only between steps.
    has_classes = len(tested.fleet.kind.workload.all_classes()) > 1
    return [*lower[::-2][: 2 if has_slow_decodes or has_classes else 1], *([] if has_slow_decodes else higher[:1])]
