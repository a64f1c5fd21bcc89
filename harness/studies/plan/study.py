"""From the options of `cbench plan` to its folder."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from cbench.engine.core.config import PRICED_OPTIONS, SCALING_OPTIONS, Autoscale
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag, option_words, pluralize
from cbench.harness.options.fleet_commands import fleet_commands
from cbench.harness.options.serve_command import PORT
from cbench.harness.options.study import StudyOptions
from cbench.harness.results.folder import (
    AUTOSCALER,
    FLEET_RUN,
    REPLICA_RUN,
    WORKLOAD,
    RunWarning,
    check_unused,
    new_folder,
    write_text,
)
from cbench.harness.results.studies import PlannedFleet, PlanResult
from cbench.harness.results.summary import Summary
from cbench.harness.running.measure import save
from cbench.harness.running.output import link_to_study, write_study
from cbench.harness.running.probe import require_slo
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import run_options
from cbench.harness.running.workers import Workers
from cbench.harness.search.bisection import rounded
from cbench.harness.search.evaluator import Evaluation, Evaluator, Search, Trial, evaluate
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import Settings, priorities_warning
from cbench.harness.studies.plan.candidates import describe
from cbench.harness.studies.plan.day.load import day_of
from cbench.harness.studies.plan.day.planner import DayPlanner
from cbench.harness.studies.plan.fleets import Fleet, FleetSimulator
from cbench.harness.studies.plan.margins import Margins
from cbench.harness.studies.plan.one_replica import one_replica
from cbench.harness.studies.plan.planner import Planner
from cbench.harness.studies.plan.replica_type import ReplicaType
from cbench.harness.studies.plan.space import parse_gpus
from cbench.harness.targets.base import Log
from cbench.harness.targets.choice import engine_errors
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.values import Assignment, as_text
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import dump_workload
from cbench.harness.workload.spec.workload import Workload

_RUN_WARNINGS = (
    "extrapolated",
    "assumed_acceptance",
    "failures",
    "trace",
    "option_ignored",
    "not_represented",
    "no_reasoning",
)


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
    workload, settings, autoscale = _without_scaling(workload, dict(options.settings))
    day = day_of(workload) if workload.has_curve and not workload.has_relative_rate else None
    levels = load_levels(day.peak if day else workload)
    simulator = FleetSimulator(levels, run_options(options))
    with engine_errors():
        prices = parse_gpus(how.gpus, how.prices)
        prefill_gpus = settings.pop("prefill_gpu", None) or workload.engine.get("prefill_gpu")
        prefill_prices = parse_gpus([as_text(prefill_gpus)], how.prices) if prefill_gpus else None
        planner = Planner(simulator, prices, settings, how.max_gpus, progress.log, prefill_prices)
        guess = planner.first_estimate()
        expected = f"{guess}, {guess.price}" if guess else "no fleet surely meets the SLO"
        progress.log(f"First estimate, by arithmetic alone: {expected}.")
        progress.log(f"Searching {pluralize(len(planner.types), 'type')} of replica, in simulation.")
        result = PlanResult(
            name=workload.name,
            title=workload.title,
            is_trace=levels.is_trace,
            search_options=_search_options(options, how),
            status="interrupted",
            simulated=True,
            search=levels.search,
            load=rounded(levels.declared_level),
            requests_per_s=rounded(levels.declared_level * levels.turns) if levels.search == "rate" else None,
            ranked_by="cost" if how.prices else "gpus",
            max_gpus=how.max_gpus,
            device="GPU" if any(kind.device == "GPU" for kind in planner.types) else planner.types[0].device,
            best=None,
            candidates=[],
        )
        notes = (note for traffic in workload.all_classes() if traffic.arrival for note in traffic.arrival.notes)
        result.warn(*(RunWarning("trace", f"{note}.") for note in dict.fromkeys(notes)))
        with Workers(target.workers, target.ray) as workers:
            folder, evaluator = new_folder(options.out, f"{workload.title}-plan"), Evaluator(workers)
            write_text(folder / WORKLOAD, dump_workload(workload))
            try:
                evaluator.run(planner.run())
                if planner.winner:
                    fleet = planner.winner.fleet
                    progress.log(f"The plan is {fleet}, {fleet.price}. Finding its margins.")
                    of_day = DayPlanner(day, simulator.fork(), fleet, autoscale, progress.log) if day else None
                    _describe_winner(result, planner, of_day, evaluator, folder, progress.log)
                result.status = "complete"
            except KeyboardInterrupt:
                saved = "The plan, without its margins," if result.best else "What the search had learned"
                progress.log(f"{saved} is in {folder}")
                raise
            finally:
                if not result.best:
                    result.candidates = planner.candidates(is_stopped=result.status != "complete")
                result.warn(*planner.warnings, *_profile_warnings(planner.types, planner.given))
                result.runs = evaluator.runs
                write_study(folder, result)
    return folder, result


def _search_options(options: StudyOptions, how: PlanOptions) -> list[str]:
    prices = [as_text(price) for price in how.prices]
    given = {"gpu": ",".join(how.gpus), "price": ",".join(prices), "server_log": options.target.server_log}
    settings = {name: as_text(value) if isinstance(value, list) else value for name, value in options.settings.items()}
    max_gpus = {"max_gpus": how.max_gpus} if how.max_gpus != PlanOptions.max_gpus else {}
    return option_words({name: value for name, value in given.items() if value} | settings | max_gpus)


def _without_scaling(workload: Workload, settings: Settings) -> tuple[Workload, Settings, Autoscale]:
    """The search is for a fleet of one size. --autoscale gives the start-up time for a curve's other fleets."""
    in_file = {name: value for name, value in workload.engine.items() if name in SCALING_OPTIONS}
    flags = {name: settings.pop(name) for name in SCALING_OPTIONS if name in settings}
    given = engine_options(flags, in_file, f"the workload {workload.title}")
    if other := min(flags.keys() - {"autoscale"}, default=None):
        raise BadInput(f"plan finds how to scale; leave out {flag(other)}, or try it with cbench run --simulate")
    if flags and not workload.has_curve:
        raise BadInput("--autoscale is for a load that changes; give one like --set arrival.rates=day.csv")
    engine = {name: value for name, value in workload.engine.items() if name not in in_file}
    return workload.model_copy(update={"engine": engine}), settings, given.autoscale or Autoscale()


def load_levels(workload: Workload) -> LoadLevels:
    if workload.has_relative_rate:
        raise BadInput(f"the rate of {workload.title} is a share of a server's saturation; plan for one like --rate 40")
    if workload.has_relative_limits:
        raise BadInput(
            f"the limits of {workload.title} are multiples of a server's idle latency; "
            "plan for times, like --slo p99_ttft:2s,p95_tpot:50ms"
        )
    schedule = build_schedule(workload)
    if schedule.offered_s is not None:
        return LoadLevels(workload)
    if len(schedule.measured) > 1 or not schedule.measured[0].concurrency:
        raise BadInput(
            f"plan needs a load that goes on, and {workload.title} is offline or has a closed loop among its classes; "
            "give one like --rate 40 or --concurrency 200"
        )
    return LoadLevels(workload, "concurrency")


def _describe_winner(
    result: PlanResult, planner: Planner, of_day: DayPlanner | None, evaluator: Evaluator, folder: Path, log: Log
) -> None:
    """The plan is in `result` before the longer searches for its margins begin."""
    best, whole = _add_winner(result, planner, folder)

    def alone() -> Search[None]:
        fleet = planner.confirmations[0].fleet
        share = one_replica(planner.simulator, fleet)
        _save_run(fleet.resized(fleet.kind.smallest), share, (yield from evaluate(share)), folder, REPLICA_RUN)

    def margins() -> Margins:
        return Margins(planner.simulator.fork(), planner.confirmations, planner.branches, log)

    def whole_day() -> Search[None]:
        if of_day:
            best.schedule, best.day = yield from of_day.run()
            best.gpu_hours = (best.day.timetable or best.day.fixed).gpu_hours
            if best.day.autoscaler:
                write_text(folder / AUTOSCALER, best.day.autoscaler.manifest + "\n")

    searches: list[Search[Any]] = [  # the longest first
        whole_day(),
        margins().slow_end(result.prediction_error, whole.engine.peak_running or 0),
        margins().headroom(),
        margins().other_kind(),
        margins().replica_lost(),
        alone(),
    ]
    _, best.slow_end, best.headroom, best.other_kind, best.replica_lost, _ = evaluator.run_apart(searches)


def _add_winner(result: PlanResult, planner: Planner, folder: Path) -> tuple[PlannedFleet, Summary]:
    """It also writes the report of a run that confirmed the plan, whose facts `result` gets."""
    confirmations, simulator = planner.confirmations, planner.simulator
    kept = next(tested for tested in confirmations if tested.result.metrics)
    fleet, result.candidates = kept.fleet, planner.candidates(is_stopped=False)
    whole = _save_run(fleet, simulator.trial(fleet, kept.conditions), kept.result, folder, FLEET_RUN)
    machine, chosen = fleet.machine, result.candidates[0]
    commands = fleet_commands(fleet.kind.server, machine, fleet.kind.history_tokens)
    verify = ["cbench", "run", "--url", f"http://localhost:{PORT}", "--verify", str(folder / REPLICA_RUN)]
    verify += ["--gpus", str(fleet.kind.gpus(fleet.kind.smallest))] if machine.profile.source.gpu else []
    tokens_per_s = sum(tested.result.output_tokens_per_s for tested in confirmations) / len(confirmations)
    if chosen.cost_per_hour and tokens_per_s:
        chosen.cost_per_million_output_tokens = chosen.cost_per_hour * 1e6 / 3600 / tokens_per_s
    result.config, result.contract, result.prediction_error = whole.config, whole.contract, whole.prediction_error
    result.warn(*(RunWarning("command", note) for note in commands.notes))
    result.warn(*[RunWarning("node_names", commands.naming)] if commands.naming else [])
    result.warn(*(warning for warning in whole.warnings if warning.code in _RUN_WARNINGS))
    model, context = fleet.kind.model, machine.limits.max_context
    if model and context < (model.default_context or model.max_context) and "max_context" not in planner.given:
        message = (
            f"The command limits a request to {context:,} tokens, since the cache might not hold one of the model's "
            "whole context. If yours can be longer, plan with --max-context."
        )
        result.warn(RunWarning("short_context", message))
    if machine.options.policy == "priority":
        result.warn(priorities_warning(fleet.kind.workload))
    result.best = PlannedFleet(
        **asdict(chosen),
        command=commands.of_one_replica,
        commands=[process.command for process in commands.processes],
        hosts=[process.host for process in commands.processes],
        verify_command=shlex.join(verify),
        fresh_seeds=len(confirmations) - 1,
        requests=kept.result.requests,
        folder=FLEET_RUN,
    )
    return result.best, whole


def _save_run(fleet: Fleet, trial: Trial, found: Evaluation, folder: Path, name: str) -> Summary:
    assert found.metrics
    described = describe(fleet.kind, fleet.size, fleet.effective_settings)
    found.metrics.run.info.config.target_options = described.target_options
    found.metrics.run.info.study = link_to_study(folder, "plan", folder / name, fleet.label)
    return save(replace(trial, out=folder / name).spec(), found.metrics)


def _profile_warnings(types: list[ReplicaType], given: list[str]) -> Iterator[RunWarning]:
    for kind in (kind for kind in types if not kind.model):
        if unused := [n for n in given if n in PRICED_OPTIONS and n != "runtime" and n not in kind.fixed]:
            flags = ", ".join(map(flag, unused))
            yield RunWarning(
                "unused_options", f"{kind.label} has its own model and GPUs, so {flags} did not apply to it."
            )
        if not kind.machine(kind.start).profile.source.kv_tokens and "kv_tokens" not in given:
            message = f"{kind.label} gives no KV cache size, so its cache never fills; --kv-tokens sets one."
            yield RunWarning("no_kv_size", message)
