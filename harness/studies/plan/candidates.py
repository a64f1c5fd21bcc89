"""What the search found of each fleet, and why it lost."""

import math
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from cbench.harness.formatting import dollars, option_words, percent, pluralize
from cbench.harness.results.studies import FleetDescription, PlanCandidate, PlanOutcome
from cbench.harness.search.evaluator import Evaluation
from cbench.harness.search.space import Settings, priority_settings
from cbench.harness.studies.plan.fleets import Tested
from cbench.harness.studies.plan.replica_type import ReplicaType
from cbench.harness.studies.plan.search import Branch


def candidates(
    types: list[ReplicaType], branches: list[Branch], winner: Tested | None, *, is_stopped: bool = False
) -> list[PlanCandidate]:
    """The winner, then the others by their cost. A type that was never simulated under load has one entry."""
    found = [_candidate(kind, None, {}, "does_not_fit", refusal) for kind in types if (refusal := kind.refusal)]
    with_runs = {branch.kind.label for branch in branches if branch.tested or branch.is_too_slow}
    for branch in branches:
        label = branch.kind.label
        if branch.tested or (all(c.label != label for c in found) and (branch.is_too_slow or label not in with_runs)):
            found += _of_branch(branch, winner, is_stopped=is_stopped)
    return sorted(found, key=lambda c: (c.outcome != "best", c.cost_per_hour or c.gpus or math.inf, c.slo_scale or 0))


def _of_branch(branch: Branch, winner: Tested | None, *, is_stopped: bool) -> Iterator[PlanCandidate]:
    kind = branch.kind
    if branch.idle and branch.is_too_slow:
        reason = branch.why_too_slow
        yield _with_result(_candidate(kind, None, {}, "too_slow", reason), branch.idle)
    elif not branch.tested and branch.counts and is_stopped:
        yield _candidate(kind, branch.counts[0], {}, "untested", "the search was stopped before it came to this")
    elif not branch.tested:
        count = branch.counts[0] if branch.counts else branch.estimate.min_replicas
        beyond = _excess(kind, count, winner) if winner and branch.counts else "it is a larger fleet than is allowed"
        yield _candidate(kind, count, {}, "pruned", f"by arithmetic, {beyond}")
    for count, tested in branch.tested.items():
        outcome: PlanOutcome = "misses_slo"
        reason, passed = tested.result.reason, tested.result.passed
        if tested is winner:
            outcome = "best"
        elif not passed:
            reason = f"{tested.conditions}, {reason}" if tested.conditions.replication else reason
        elif is_stopped and count in branch.counts:
            outcome, reason = "unconfirmed", "it passed a run, and the search was stopped before it was confirmed"
        elif winner and tested.fleet.cost >= winner.fleet.cost:
            outcome, reason = "costlier", _excess(kind, count, winner)
        elif count in branch.counts and (doubt := tested.fleet.doubt):
            outcome, reason = "may_not_start", doubt
        else:
            reason = "it passed on one seed, but a larger fleet failed on fresh ones"
        yield _with_result(_candidate(kind, count, tested.fleet.effective_settings, outcome, reason), tested.result)


def _excess(kind: ReplicaType, count: int, winner: Tested) -> str:
    extra = kind.cost(count) - winner.fleet.cost
    if not extra:
        return f"the same {'cost' if kind.price else 'size'}, but nearer its limits"
    if kind.price:
        return f"{dollars(extra)} an hour more (+{percent(round(extra / winner.fleet.cost, 2))})"
    return f"{pluralize(round(extra), f'more {kind.device}')}"


def describe(kind: ReplicaType, count: int | None, settings: Settings) -> FleetDescription:
    options = {name: value for name, value in (kind.fixed | settings).items() if name != "tp"}
    if count == 1:
        options.pop("router", None)
    if options.get("policy") == "priority":
        options |= priority_settings(kind.workload)
    elif options.get("policy") == "fcfs":
        del options["policy"]
    return FleetDescription(
        gpu=kind.gpu,
        label=kind.label,
        tp=kind.tp,
        replicas=count,
        gpus=count and kind.gpus(count),
        settings={name: value for name, value in options.items() if name in settings},
        options=option_words(options),
        cost_per_hour=kind.cost(count) if count and kind.price else None,
    )


def _candidate(
    kind: ReplicaType, count: int | None, settings: Settings, outcome: PlanOutcome, reason: str
) -> PlanCandidate:
    return PlanCandidate(**asdict(describe(kind, count, settings)), outcome=outcome, reason=reason)


def _with_result(candidate: PlanCandidate, result: Evaluation) -> PlanCandidate:
    cost, scale = candidate.cost_per_hour, result.verdict.slo_scale
    has_cost = cost and result.passed and result.output_tokens_per_s
    return replace(
        candidate,
        met=candidate.outcome not in ("misses_slo", "too_slow"),
        slo_scale=scale if math.isfinite(scale) else None,
        limits=result.limits,
        cost_per_million_output_tokens=(cost or 0) * 1e6 / 3600 / result.output_tokens_per_s if has_cost else None,
    )
