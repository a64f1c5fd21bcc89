"""What the search found of each fleet, and why it lost."""

import math
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from cbench.harness.formatting import dollars, option_words, percent, pluralize
from cbench.harness.results.studies import FleetDescription, PlanCandidate, PlanOutcome, PoolDescription
from cbench.harness.search.evaluator import Evaluation
from cbench.harness.search.space import Settings, priority_settings
from cbench.harness.studies.plan.branch import Branch
from cbench.harness.studies.plan.fleets import Tested
from cbench.harness.studies.plan.replica_type import ReplicaType, Size


def candidates(
    types: list[ReplicaType], branches: list[Branch], winner: Tested | None, *, is_stopped: bool = False
) -> list[PlanCandidate]:
    """The winner, then the others by their cost. A type that was never simulated under load has one entry."""
    found = [_candidate(kind, None, {}, "does_not_fit", refusal) for kind in types if (refusal := kind.refusal)]
    with_runs = {branch.kind.name for branch in branches if branch.tested or branch.is_too_slow}
    for branch in branches:
        name = branch.kind.name
        if branch.tested or (all(c.type_name != name for c in found) and (branch.is_too_slow or name not in with_runs)):
            found += _of_branch(branch, winner, is_stopped=is_stopped)
    return sorted(found, key=lambda c: (c.outcome != "best", c.cost_per_hour or c.gpus or math.inf, c.slo_scale or 0))


def _of_branch(branch: Branch, winner: Tested | None, *, is_stopped: bool) -> Iterator[PlanCandidate]:
    kind = branch.kind
    if branch.idle and branch.is_too_slow:
        reason = branch.why_too_slow
        yield _with_result(_candidate(kind, None, {}, "too_slow", reason), branch.idle)
    elif not branch.tested and branch.counts and is_stopped:
        yield _candidate(
            kind, branch.sizes[branch.counts[0]], {}, "untested", "the search was stopped before it came to this"
        )
    elif not branch.tested:
        yield _pruned(branch, winner)
    for count, tested in branch.tested.items():
        outcome: PlanOutcome = "misses_slo"
        reason, passed = tested.result.reason, tested.result.passed
        if tested is winner:
            outcome = "best"
        elif not passed:
            reason = f"{tested.conditions}, {reason}" if tested.conditions.replication else reason
        elif is_stopped and count in branch.counts:
            outcome, reason = "unconfirmed", "it passed a run, and the search was stopped before it was confirmed"
        elif winner and tested.fleet.ranked_cost >= winner.fleet.ranked_cost:
            outcome, reason = "costlier", _excess(kind, tested.fleet.size, winner)
        elif count in branch.counts and (doubt := tested.fleet.doubt):
            outcome, reason = "may_not_start", doubt
        else:
            reason = "it passed on one seed, but a larger fleet failed on fresh ones"
        found = _candidate(kind, tested.fleet.size, tested.fleet.effective_settings, outcome, reason)
        yield _with_result(found, tested.result)


def _pruned(branch: Branch, winner: Tested | None) -> PlanCandidate:
    kind, estimate = branch.kind, branch.estimate
    size = next(filter(estimate.could_pass, (branch.sizes[count] for count in branch.counts)), None)
    if size and winner:
        return _candidate(kind, size, {}, "pruned", f"by arithmetic, {_excess(kind, size, winner)}")
    if kind.is_wide and not estimate.expected:
        return _candidate(kind, None, {}, "pruned", "by arithmetic, no number of replicas meets the SLO")
    size = estimate.expected if kind.is_wide else estimate.fewest
    return _candidate(kind, size, {}, "pruned", "by arithmetic, it is a larger fleet than is allowed")


def _excess(kind: ReplicaType, size: Size, winner: Tested) -> str:
    extra = kind.cost(size) - winner.fleet.cost
    if extra <= 0 and kind.min_saving > winner.fleet.kind.min_saving:
        return f"it saves under {percent(kind.min_saving)}, too little for a prefill pool"
    if not extra:
        return f"the same {'cost' if kind.price else 'size'}, but nearer its limits"
    if kind.price:
        return f"{dollars(extra)} an hour more (+{percent(round(extra / winner.fleet.cost, 2))})"
    return f"{pluralize(round(extra), f'more {kind.device}')}"


def describe(kind: ReplicaType, size: Size | None, settings: Settings) -> FleetDescription:
    pool: Settings = {"prefill_replicas": size.prefill_replicas} if size and kind.prefill else {}
    options = {name: value for name, value in (pool | kind.fixed | settings).items() if name != "tp"}
    if size and not kind.needs_router(size, options.get("router")):
        options.pop("router", None)
    if options.get("policy") == "priority":
        options |= priority_settings(kind.workload)
    elif options.get("policy") == "fcfs":
        del options["policy"]
    return FleetDescription(
        **asdict(_pool(kind, size and size.replicas)),
        prefill=_pool(kind.prefill, size and size.prefill_replicas) if kind.prefill else None,
        gpus=size and kind.gpus(size),
        settings={name: value for name, value in options.items() if name in settings},
        options=option_words(options),
        cost_per_hour=kind.cost(size) if size and kind.price else None,
    )


def _pool(kind: ReplicaType, replicas: int | None) -> PoolDescription:
    layout = kind.layout
    return PoolDescription(gpu=kind.gpu, label=kind.label, tp=layout.tp, dp=layout.dp, ep=layout.ep, replicas=replicas)


def _candidate(
    kind: ReplicaType, size: Size | None, settings: Settings, outcome: PlanOutcome, reason: str
) -> PlanCandidate:
    return PlanCandidate(**asdict(describe(kind, size, settings)), outcome=outcome, reason=reason)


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
