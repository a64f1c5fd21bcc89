"""From the options of `cbench plan` to its folder."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import asdict

from cbench.engine.core.config import PRICED_OPTIONS
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag, pluralize
from cbench.harness.options.server_flags import PORT, serve_command
from cbench.harness.options.study import StudyOptions
from cbench.harness.results.folder import check_unused, new_folder
from cbench.harness.results.studies import PlannedFleet, PlanResult
from cbench.harness.results.summary import Summary
from cbench.harness.running.measure import RunSpec, save, simulate
from cbench.harness.running.output import link_to_study, write_study
from cbench.harness.running.probe import require_slo
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import run_options
from cbench.harness.running.workers import Workers
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import describe_priorities
from cbench.harness.studies.plan import margins
from cbench.harness.studies.plan.bound import min_replicas
from cbench.harness.studies.plan.candidates import candidates
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator, run_search
from cbench.harness.studies.plan.search import PlanSearch, describe_fleet
from cbench.harness.studies.plan.space import MAX_REPLICAS, ReplicaType, parse_gpus, replica_types, split_lists
from cbench.harness.targets.choice import engine_errors
from cbench.harness.targets.simulated import Simulated
from cbench.harness.values import Assignment
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.workload import Workload

_FLEET_RUN, _REPLICA_RUN = "fleet", "one-replica"
_MIN_PREFIX_REUSE = 0.02  # for the prefix router to be worth trying
_VERIFY_S, _MIN_VERIFY_REQUESTS, _MAX_VERIFY_REQUESTS = 300, 100, 2000
_RUN_WARNINGS = ("extrapolated", "assumed_acceptance", "failures", "trace")


@dataclass(frozen=True)
class PlanOptions:
    gpus: Sequence[str] = ()
    prices: Sequence[Assignment] = ()
    max_gpus: int = 256


def plan(options: StudyOptions, how: PlanOptions, progress: Progress) -> tuple[Path, PlanResult]:
    workload, target = options.workload(), options.target
    if target.url or target.simulate:
        raise BadInput("plan simulates what --gpu names; for your own server, give the file of cbench calibrate --url")
    replace(target, simulate="--gpu").choice({})  # refuses the options that are for a server
    require_slo(workload, "plan")
    check_unused(options.out)
    levels = _load_levels(workload)
    simulator = FleetSimulator(levels, run_options(options))
    schedule = build_schedule(levels.at(levels.declared_level, simulator.size, workload.seed))
    reuse = schedule_stats(schedule).prefix_reuse
    with engine_errors():
        prices = parse_gpus(how.gpus, how.prices)
        fixed, lists = split_lists(options.settings, workload)
        counts = lists.get("replicas") or (
            [fixed.pop("replicas")] if "replicas" in fixed else range(1, MAX_REPLICAS + 1)
        )
        types = replica_types(prices, fixed, lists, workload, shares_prefixes=reuse > _MIN_PREFIX_REUSE)
        bounds = {kind: min_replicas(kind, levels, schedule, reuse) for kind in types if not kind.refusal}
        search = PlanSearch(simulator, bounds, [int(str(count)) for count in counts], how.max_gpus, progress.log)
        progress.log(f"Searching {pluralize(len(types), 'type')} of replica, in simulation. It may take minutes.")
        with Workers(target.workers, target.ray) as workers:
            folder = new_folder(options.out, f"{workload.name}-plan")
            winner = run_search(search.run(), workers)
            result = PlanResult(
                name=workload.name,
                status="interrupted" if winner else "complete",
                simulated=True,
                search=levels.search,
                load=float(f"{levels.declared_level:.4g}"),
                requests_per_s=float(f"{levels.declared_level * levels.turns:.4g}")
                if levels.search == "rate"
                else None,
                ranked_by="cost" if how.prices else "gpus",
                max_gpus=how.max_gpus,
                best=None,
                candidates=candidates(types, search.branches, winner),
                notes=_profile_notes(types, [*fixed, *lists]),
            )
            if winner:
                progress.log(f"{describe_fleet(winner.fleet)} is the plan. Finding its margins.")
                _add_winner(result, search, simulator, winner.fleet, folder)
            try:
                if winner:
                    _add_margins(result, simulator, winner.fleet, workers)
            finally:
                result.runs = simulator.runs
                write_study(folder, result)
                if result.status == "interrupted":
                    progress.log(f"The plan, without its margins, is in {folder}")
    return folder, result


def _load_levels(workload: Workload) -> LoadLevels:
    if workload.has_relative_rate:
        raise BadInput(f"the rate of {workload.name} is a share of a server's saturation; plan for one like --rate 40")
    if workload.has_relative_limits:
        raise BadInput(
            f"the limits of {workload.name} are multiples of a server's idle latency; "
            "plan for times, like --slo p99_ttft:2s,p95_tpot:50ms"
        )
    schedule = build_schedule(workload)
    if schedule.offered_s is not None:
        return LoadLevels(workload)
    if len(schedule.measured) > 1 or not schedule.measured[0].concurrency:
        raise BadInput(
            f"plan needs a load that goes on, and {workload.name} is offline or has a closed loop among its classes; "
            "give one like --rate 40 or --concurrency 200"
        )
    return LoadLevels(workload, "concurrency")


def _add_winner(result: PlanResult, search: PlanSearch, simulator: FleetSimulator, fleet: Fleet, folder: Path) -> None:
    """With its commands, and the runs that those check."""
    replication = int(simulator.levels.can_replicate)
    whole = _save_run(fleet, simulator.spec(fleet, Conditions(replication=replication)), folder, _FLEET_RUN)
    _save_run(fleet.resized(1), _one_replica_spec(simulator, fleet), folder, _REPLICA_RUN)
    machine, chosen = fleet.kind.machine(fleet.settings), result.candidates[0]
    command, server_notes = serve_command(fleet.kind.server, machine)
    verify = ["cbench", "run", "--url", f"http://localhost:{PORT}", "--verify", str(folder / _REPLICA_RUN)]
    tokens_per_s = sum(run.output_tokens_per_s for run in search.confirmations) / len(search.confirmations)
    if chosen.cost_per_hour and tokens_per_s:
        chosen.cost_per_million_output_tokens = chosen.cost_per_hour * 1e6 / 3600 / tokens_per_s
    result.best = PlannedFleet(
        **asdict(chosen),
        command=command,
        verify_command=shlex.join([*verify, "--gpus", str(fleet.kind.tp)]),
        fresh_seeds=len(search.confirmations) * replication,
        requests=search.confirmations[0].requests,
        folder=_FLEET_RUN,
    )
    result.config, result.contract, result.prediction_error = whole.config, whole.contract, whole.prediction_error
    result.notes += server_notes + [warning.message for warning in whole.warnings if warning.code in _RUN_WARNINGS]
    if machine.options.policy == "priority":
        result.notes.append(describe_priorities(simulator.levels.workload))


def _add_margins(result: PlanResult, simulator: FleetSimulator, fleet: Fleet, workers: Workers) -> None:
    assert result.best
    result.best.headroom, result.best.slow_end, result.best.replica_lost = (
        run_search(margins.headroom(simulator, fleet), workers),
        run_search(margins.slow_end(simulator, fleet, result.prediction_error), workers),
        run_search(margins.replica_lost(simulator, fleet), workers),
    )
    result.status = "complete"


def _one_replica_spec(simulator: FleetSimulator, fleet: Fleet) -> RunSpec:
    """An even share of the load, for about as long as one would wait for a real server."""
    levels = simulator.levels
    rate = levels.declared_level * levels.turns / fleet.replicas if levels.search == "rate" else 0.0
    size = round(min(max(rate * _VERIFY_S, _MIN_VERIFY_REQUESTS), _MAX_VERIFY_REQUESTS))
    spec = simulator.spec(fleet, Conditions(load=1 / fleet.replicas), size)
    if not levels.is_trace:
        return spec
    workload = spec.workload.model_copy(update={"requests": min(size, levels.declared_size)})
    return replace(spec, workload=workload, schedule=build_schedule(workload))


def _save_run(fleet: Fleet, spec: RunSpec, folder: Path, name: str) -> Summary:
    spec = replace(spec, out=folder / name, study=link_to_study(folder, "plan", folder / name, describe_fleet(fleet)))
    return save(spec, simulate(Simulated(fleet.kind.machine(fleet.settings, fleet.replicas)), spec))


def _profile_notes(types: list[ReplicaType], given: list[str]) -> list[str]:
    notes = []
    for kind in (kind for kind in types if kind.is_profile):
        if unused := [n for n in given if n in PRICED_OPTIONS and n != "runtime" and n not in kind.fixed]:
            notes.append(
                f"{kind.label} has its own model and GPUs, so {', '.join(map(flag, unused))} did not apply to it."
            )
        source = kind.machine(kind.start).profile.source
        if not source.kv_tokens and "kv_tokens" not in given:
            notes.append(f"{kind.label} gives no KV cache size, so its cache never fills; --kv-tokens sets one.")
    return notes
