"""The commands that put load on a target."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from cbench.harness.cli.terminal import TerminalProgress, show_run, show_study
from cbench.harness.errors import CbenchError
from cbench.harness.options.engine import EngineFlags, given_settings
from cbench.harness.options.server_log.study import with_server_log
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.target import SimulationWorkers, TargetFlags
from cbench.harness.options.vllm_flags import VllmFlags
from cbench.harness.options.workload import WorkloadFlags, WorkloadOverrides, parsed
from cbench.harness.workload.spec.units import MAX_RATE, parse_fraction, parse_seconds

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new folder. Default: results/<date-time>-<name>.", show_default=False),
]
Repeats = Annotated[
    int, typer.Option(min=1, max=100, metavar="N", help="Runs of each, to show the spread between runs.")
]
SLO_MISSED = 3


def run(
    source: WorkloadFlags,
    overrides: WorkloadOverrides,
    target: TargetFlags,
    engine: EngineFlags,
    vllm: VllmFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if the SLO is missed.")] = False,
    repeats: Repeats = 1,
    no_advice: Annotated[
        bool, typer.Option("--no-advice", help="Do not replay the run under other settings or sizes of cache.")
    ] = False,
) -> None:
    """Measure one target on one workload, and write a report."""
    from cbench.harness.studies.run.study import run as run_study

    options = StudyOptions(source, overrides, target, given_settings(engine), out, vllm=vllm)
    options = with_server_log(options, TerminalProgress().log)
    results = run_study(options, TerminalProgress(), repeats=repeats, check=check, advice=not no_advice)
    for result in results:
        show_run(result.summary, result.folder)
    if results[-1].was_interrupted:
        raise KeyboardInterrupt
    if results[-1].failure:
        raise CbenchError(results[-1].failure)
    if check and not all(result.summary.slo.met for result in results):
        raise typer.Exit(SLO_MISSED)


def sweep(
    source: WorkloadFlags,
    overrides: WorkloadOverrides,
    target: TargetFlags,
    engine: EngineFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if no point meets the SLO.")] = False,
    by: Annotated[
        Literal["goodput", "capacity"],
        typer.Option(help="What ranks the points. Capacity also settles a tie in goodput."),
    ] = "goodput",
    capacity_time: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="How long to measure capacities on a real server. 0s leaves ties as they are."
        ),
    ] = None,
    repeats: Repeats = 1,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the sweep in --out.")] = False,
    shortlist: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Simulate the grid, then measure the best K.")
    ] = None,
    serve_cmd: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Starts your server for each point: 'serve --port {port} --n {n}'."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values for a workload key, an engine option or {KEY} in --serve-cmd."),
    ] = None,
    price: Annotated[
        str | None, typer.Option(metavar="DOLLARS", help="Of a GPU-hour. Adds the cost of a million output tokens.")
    ] = None,
) -> None:
    """Run one schedule at every combination of settings, and name the best.

    Engine options, --rate, --concurrency, --input-len and --output-len take lists, like --token-budget 128,512.
    Alone, --token-budget sweeps four budgets that suit the workload.
    """
    from cbench.harness.studies.sweep.study import SweepOptions
    from cbench.harness.studies.sweep.study import sweep as sweep_study

    options = StudyOptions(source, overrides, target, given_settings(engine), out, serve_cmd=serve_cmd)
    options = with_server_log(options, TerminalProgress().log, vary=vary or ())
    capacity_time_s = parsed("--capacity-time", capacity_time, parse_seconds) if capacity_time else None
    how = SweepOptions(vary or (), by, capacity_time_s, repeats, shortlist, resume, check, price)
    folder, result = sweep_study(options, how, TerminalProgress())
    show_study(result, folder)
    if all(point.status == "failed" for point in result.points):
        raise CbenchError("every point failed")
    if check and not result.best:
        raise typer.Exit(SLO_MISSED)


def capacity(
    source: WorkloadFlags,
    overrides: WorkloadOverrides,
    target: TargetFlags,
    engine: EngineFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if no load meets the SLO.")] = False,
    search: Annotated[
        Literal["rate", "concurrency"], typer.Option(help="Find the highest rate, or the most users in a closed loop.")
    ] = "rate",
    precision: Annotated[str, typer.Option(metavar="SHARE", help="How narrow the bracket must be.")] = "3%",
    max_rate: Annotated[
        float, typer.Option(min=1e-6, metavar="RATE", help="Never offer more.", show_default=False)
    ] = MAX_RATE,
) -> None:
    """Find the highest load that meets the SLO with a stable queue. --rate or --concurrency is where it starts."""
    from cbench.harness.studies.capacity import CapacityOptions
    from cbench.harness.studies.capacity import capacity as capacity_study

    options = StudyOptions(source, overrides, target, given_settings(engine), out)
    options = with_server_log(options, TerminalProgress().log)
    how = CapacityOptions(search, parsed("--precision", precision, parse_fraction), max_rate)
    folder, result = capacity_study(options, how, TerminalProgress())
    show_study(result, folder)
    if check and not result.low:
        raise typer.Exit(SLO_MISSED)


def tune(
    source: WorkloadFlags,
    overrides: WorkloadOverrides,
    target: TargetFlags,
    engine: EngineFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if no settings meet the SLO.")] = False,
) -> None:
    """Search the token budget, the batch size, the policy and more for the highest capacity, in simulation.

    Engine options that you give stay fixed. Without --simulate, it first calibrates on the bundled engine.
    """
    from cbench.harness.studies.tune.study import tune as tune_study

    options = StudyOptions(source, overrides, target, given_settings(engine), out)
    folder, result = tune_study(with_server_log(options, TerminalProgress().log, "tune"), TerminalProgress())
    show_study(result, folder)
    if check and not result.best:
        raise typer.Exit(SLO_MISSED)


def plan(
    source: WorkloadFlags,
    overrides: WorkloadOverrides,
    workers: SimulationWorkers,
    engine: EngineFlags,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="GPUs to choose among, like h100,h200, or files of GPUs or cost profiles."),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="GPU=DOLLARS", help="Of one GPU for an hour, like h100=2.5. Default: rank by GPUs."),
    ] = None,
    max_gpus: Annotated[int, typer.Option(min=1, metavar="N", help="The largest fleet to consider.")] = 256,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if no deployment meets the SLO.")] = False,
) -> None:
    """Search GPUs, --tp, replicas, routers and scheduler settings for the cheapest fleet, in simulation.

    An engine option with one value stays fixed, and a list is searched, like --tp 2,4. --runtime is vllm by default.
    """
    from cbench.harness.studies.plan.space import parse_gpus
    from cbench.harness.studies.plan.study import PlanOptions
    from cbench.harness.studies.plan.study import plan as plan_study

    options = StudyOptions(source, overrides, TargetFlags(**asdict(workers)), given_settings(engine), out)
    options = with_server_log(options, TerminalProgress().log, "plan", gpus=lambda: parse_gpus(gpu or (), price or ()))
    folder, result = plan_study(options, PlanOptions(gpu or (), price or (), max_gpus), TerminalProgress())
    show_study(result, folder)
    if check and not result.best:
        raise typer.Exit(SLO_MISSED)
