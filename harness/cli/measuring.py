"""The commands that put load on a target."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from cbench.harness.cli.engine_flags import EngineFlags, given_settings
from cbench.harness.cli.target_flags import TargetFlags
from cbench.harness.cli.terminal import TerminalProgress, show
from cbench.harness.cli.workload_flags import Changes, WorkloadFlags, parsed
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import flag
from cbench.harness.report.run_tables import overview
from cbench.harness.report.study_tables import capacity_overview, sweep_overview
from cbench.harness.results.folder import REPORT
from cbench.harness.studies import run as running
from cbench.harness.studies.contract import RunOptions
from cbench.harness.workload.spec.units import MAX_RATE, parse_duration, parse_fraction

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
    changes: Changes,
    target: TargetFlags,
    engine: EngineFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if the SLO is missed.")] = False,
    repeats: Repeats = 1,
) -> None:
    """Measure one target on one workload, and write a report."""
    workload, choice = changes.load(source.source()), target.choice(given_settings(engine))
    if check:
        running.need_slo(workload, "--check")
    consent = source.probe or changes.rate is not None
    results = running.run(workload, choice, out, _terms(source), TerminalProgress(), probe=consent, repeats=repeats)
    for result in results:
        show(overview(result.summary), result.folder / REPORT)
    if results[-1].was_interrupted:
        raise KeyboardInterrupt
    if results[-1].failure:
        raise CbenchError(results[-1].failure)
    if check and not all(result.summary["slo"]["met"] for result in results):
        raise typer.Exit(SLO_MISSED)


def sweep(
    source: WorkloadFlags,
    changes: Changes,
    target: TargetFlags,
    engine: EngineFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if no point keeps the SLO.")] = False,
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
        typer.Option(metavar="NAME=A,B", help="Values for {NAME} in --serve-cmd, or for an engine option."),
    ] = None,
) -> None:
    """Run one schedule at every combination of settings, and name the best by goodput.

    Engine options and --rate take lists, like --token-budget 128,512. Alone, --token-budget sweeps a ladder.
    """
    from cbench.harness.studies.sweep import Sweep, SweepOptions

    settings, axes = _split_lists(given_settings(engine) | {"rate": changes.rate}, vary or [])
    rate = settings.pop("rate", None)
    if not axes:  # a list of one is still a sweep
        axes = {
            name: [settings.pop(name)]
            for name in list(settings)
            if name not in ("model", "random_weights", "device", "tenant_weights")
        }
        axes, rate = axes or ({"rate": [rate]} if rate else {}), rate if axes else None
    workload = replace(changes, rate=rate).load(source.source())
    if check:
        running.need_slo(workload, "--check")
    options = SweepOptions(axes, repeats, shortlist, resume, source.probe or changes.rate is not None, rate is not None)
    study = Sweep(workload, target.choice(settings, serve_cmd), options, _terms(source), TerminalProgress())
    content = study.run(out)
    show(sweep_overview(content), study.folder / REPORT)
    if all(point["status"] == "failed" for point in content["points"]):
        raise CbenchError("every point failed")
    if check and not content["best"]:
        raise typer.Exit(SLO_MISSED)


def capacity(
    source: WorkloadFlags,
    changes: Changes,
    target: TargetFlags,
    engine: EngineFlags,
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if no rate keeps the SLO.")] = False,
    precision: Annotated[str, typer.Option(metavar="SHARE", help="How narrow the bracket must be.")] = "3%",
    max_rate: Annotated[
        float, typer.Option(min=1e-6, metavar="RATE", help="Never offer more.", show_default=False)
    ] = MAX_RATE,
) -> None:
    """Find the highest rate that keeps the SLO without a growing queue. --rate is where the search starts."""
    from cbench.harness.studies.capacity import CapacityOptions, find_capacity

    workload, choice = changes.load(source.source()), target.choice(given_settings(engine))
    has_rate = changes.rate is not None
    options = CapacityOptions(
        max(parsed("--precision", precision, parse_fraction), 0.002),
        min(max_rate, MAX_RATE),
        source.probe or has_rate,
        has_rate,
    )
    folder, content = find_capacity(workload, choice, out, options, _terms(source), TerminalProgress())
    show(capacity_overview(content), folder / REPORT)
    if check and not content["rate_per_s"]:
        raise typer.Exit(SLO_MISSED)


def _terms(source: WorkloadFlags) -> RunOptions:
    return RunOptions(
        source.same_prompts,
        parsed("--starved-after", source.starved_after, parse_duration) if source.starved_after else None,
    )


def _split_lists(given: dict[str, Any], varied: list[str]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The settings that stay fixed, and the lists to sweep."""
    lists = {name: text for name, text in given.items() if isinstance(text, str) and ("," in text or text == "ladder")}
    for name, equals, text in (entry.partition("=") for entry in varied):
        if not (equals and name.strip("- ")):
            raise BadInput("--vary: write NAME=A,B, like --vary prefix_cache=true,false")
        lists[name.strip("- ").replace("-", "_")] = text
    axes = {name: list(dict.fromkeys(value.strip() for value in text.split(","))) for name, text in lists.items()}
    for name in (name for name, values in axes.items() if "" in values):
        raise BadInput(f"{flag(name)} has an empty entry in its list; remove the spare comma")
    return {name: value for name, value in given.items() if name not in axes and value is not None}, axes
