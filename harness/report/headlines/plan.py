"""A plan's headline."""

from pathlib import Path

from cbench.harness.formatting import capitalize, dollars, elapsed, milliseconds, number, percent, pluralize
from cbench.harness.report.commands import cbench, changed_options, reachable_slo
from cbench.harness.report.content import Action, Headline, sentences
from cbench.harness.report.figures import limit_name
from cbench.harness.report.labels import load_unit
from cbench.harness.results.studies import FleetDescription, PlanCandidate, PlannedFleet, PlanResult
from cbench.harness.results.summary import LimitValue

_LARGE_GPU = "b300"
_MORE_GPUS = 4  # times as many, in the search that is offered


def plan_unit(study: PlanResult) -> str:
    return load_unit(study.search, study.load, study.requests_per_s)


def fleet_text(fleet: FleetDescription) -> str:
    is_bound = isinstance(fleet, PlanCandidate) and fleet.outcome in ("pruned", "untested") and fleet.replicas
    is_guess = fleet.prefill or max(fleet.dp, fleet.ep) > 1  # the search prunes these by what arithmetic expects
    return f"{'about' if is_guess else 'at least'} {fleet.name}" if is_bound else fleet.name


def plan_headline(study: PlanResult, folder: Path) -> Headline:
    if study.best:
        return _planned(study, study.best)
    return _no_plan(study, folder) if study.status == "complete" else _stopped(study, folder)


def _planned(study: PlanResult, best: PlannedFleet) -> Headline:
    price = f"for {dollars(best.cost_per_hour)} an hour" if best.cost_per_hour else f"the fewest {study.device}s"
    load = f"{number(study.load)} {plan_unit(study)}"
    load = f"the trace, with its peaks and a mean of {load}," if study.is_trace else load
    load = f"the peak of {load}, {elapsed(best.day.peak_at_s)} into the curve," if best.day else load
    result = f"Serve {load} within the SLO on {fleet_text(best)}: {pluralize(best.gpus or 0, study.device)}, {price}."
    checked = f"on all of {best.fresh_seeds} fresh seeds" if best.fresh_seeds else "on the whole trace"
    room = f", with {percent(round(best.headroom.fraction, 2))} headroom" if best.headroom else ""
    reason = sentences(
        f"It met the SLO {checked}{room}.",
        _slow_end(best) if study.status == "complete" else "It was stopped before its margins were found.",
    )
    may_not_start = any(warning.code == "may_not_start" for warning in study.warnings)
    return Headline(result, "plain" if may_not_start else "good", reason, _start(best))


def serves_alone(best: PlannedFleet) -> bool:
    """Whether `command` starts a whole server, and not one process of several."""
    return best.command not in best.commands or len(best.commands) == 1


def _start(best: PlannedFleet) -> Action:
    if serves_alone(best):
        return Action("Start one replica" if (best.replicas or 1) > 1 else "Start it", best.command)
    return Action(f"Start the fleet's {len(best.commands)} processes, of which this is the first", best.commands[0])


def _slow_end(best: PlannedFleet) -> str:
    if (slow := best.slow_end) is None:
        return "Its cost profile has no error band, so how far a real server may differ is not known."
    where, cheapest = "At the slow end of the simulator's error band", slow.cheapest
    if slow.replicas == best.replicas and (not slow.fleet or slow.fleet.gpus == best.gpus):
        is_retuned = slow.fleet and slow.fleet.settings != best.settings
        return f"{where} it is still enough{', with other settings' if is_retuned else ''}."
    need = f"it takes {pluralize(slow.replicas, 'replica')}" if slow.replicas else "more replicas do not meet the SLO"
    if cheapest:
        need = f"it takes {fleet_text(cheapest)}"
    return f"{where} {need}, so check the prediction before you buy."


def _again(label: str, study: PlanResult, folder: Path, *options: str) -> Action:
    if study.search_options is None:
        return Action(f"{label}, with {' '.join(options)}" if options else label)
    return Action(label, cbench("plan", "--like", folder, *changed_options(study.search_options, options)))


def _stopped(study: PlanResult, folder: Path) -> Headline:
    leader = next((candidate for candidate in study.candidates if candidate.outcome == "unconfirmed"), None)
    so_far = "No fleet had passed a run."
    if leader:
        price = f", for {dollars(leader.cost_per_hour)} an hour" if leader.cost_per_hour else ""
        so_far = f"The cheapest that had passed a run is {fleet_text(leader)}{price}. It may fail in longer runs."
    result = f"The search was stopped after {pluralize(study.runs, 'run')}, before it had a plan."
    return Headline(result, "plain", so_far, _again("Run it to its end", study, folder))


def _no_plan(study: PlanResult, folder: Path) -> Headline:
    result = f"No deployment serves {number(study.load)} {plan_unit(study)} within the SLO."
    candidates = study.candidates
    if all(candidate.outcome == "does_not_fit" for candidate in candidates):
        largest = max(candidates, key=lambda c: c.tp * c.dp)
        reason = f"None can start and take every request. The nearest is {fleet_text(largest)}: {largest.reason}."
        return Headline(result, "bad", reason, _to_fit(study, largest, folder))
    lowest = _lowest_latencies(candidates)
    limits = [limit for limit, _ in lowest]
    out_of_reach = [
        f"{capitalize(limit_name(limit, limits))} of {milliseconds(limit.limit_ms)} is out of reach: the best is "
        f"{milliseconds(limit.value_ms)}, on {fleet_text(c)}{'' if c.replicas else ' with one request at a time'}."
        for limit, c in lowest
        if limit.is_over and limit.value_ms is not None
    ]
    closest = min((c for c in candidates if c.slo_scale), key=lambda c: c.slo_scale or 0, default=candidates[0])
    reason = sentences(*out_of_reach) or f"The nearest is {fleet_text(closest)}: {closest.reason}."
    is_capped = any(c.outcome == "pruned" or (c.gpus or 0) + c.tp * c.dp > study.max_gpus for c in candidates)
    if is_capped and not all(c.outcome in ("too_slow", "does_not_fit") for c in candidates):
        label = f"The search allowed {pluralize(study.max_gpus, study.device)}, so allow more"
        action = _again(label, study, folder, "--max-gpus", str(_MORE_GPUS * study.max_gpus))
    elif out_of_reach and len({limit.traffic_class for limit in limits}) == 1:
        action = _again(
            "Try a faster GPU, or plan for limits that are within reach", study, folder, *reachable_slo(limits)
        )
    else:
        action = Action("Try a faster GPU or looser limits, or leave --replicas and --tp to the search")
    return Headline(result, "bad", reason, action)


def _to_fit(study: PlanResult, largest: PlanCandidate, folder: Path) -> Action:
    given = study.search_options
    if given is None or "--" in largest.reason or largest.gpu == _LARGE_GPU:
        return Action("Change that, or try another --tp, GPU or --quantization")
    words = changed_options(given, ["--gpu", _LARGE_GPU], without=["--price", "--tp"])
    return Action("Try --quantization, or a GPU with more memory", cbench("plan", "--like", folder, *words))


def _lowest_latencies(candidates: list[PlanCandidate]) -> list[tuple[LimitValue, PlanCandidate]]:
    """For each limit, with the fleet that reached it."""
    lowest: dict[tuple[str, str], tuple[LimitValue, PlanCandidate]] = {}
    for candidate in candidates:
        for limit in candidate.limits:
            key = limit.traffic_class, limit.name
            if key not in lowest or limit.ratio < lowest[key][0].ratio:
                lowest[key] = limit, candidate
    return list(lowest.values())
