"""`cbench workload`."""

import json
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import typer

from cbench.harness.arrays import Floats, Ints
from cbench.harness.cli.groups import flatten_groups
from cbench.harness.cli.terminal import out, show_table, tell
from cbench.harness.errors import BadInput
from cbench.harness.formatting import number, percent, pluralize, seconds
from cbench.harness.options.workload import WorkloadOverrides
from cbench.harness.report.content import Cell, Table
from cbench.harness.results.folder import write_text
from cbench.harness.workload.schedule.stats import ClassStats, ScheduleStats, preview
from cbench.harness.workload.spec.files import dump_workload, shipped_workloads
from cbench.harness.workload.spec.workload import Workload
from cbench.harness.workload.traces.fit import fit_trace

workload = typer.Typer(no_args_is_help=True)
_BAR_WIDTH, _BARS, _SPARKS = 40, 10, " ▁▂▃▄▅▆▇█"
_STATS = ("min", "p50", "p95", "p99", "max", "mean", "sum")
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A hub name or a tokenizer.json, to count real prompts.", show_default=False),
]


@workload.command("list")
def list_shipped() -> None:
    """List the shipped workloads."""
    rows: list[list[Cell | str]] = []
    for name, path in shipped_workloads().items():
        comments = takewhile(lambda line: line.startswith("# "), path.read_text("utf-8").splitlines())
        rows.append([name, " ".join(line[2:] for line in comments)])
    show_table(Table("", [], rows, f"Copy one from {path.parent} to start your own.", numeric=False))


@workload.command()
@flatten_groups
def show(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A workload file, a trace or a shipped workload.")],
    overrides: WorkloadOverrides,
    tokenizer: Tokenizer = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the statistics as JSON.")] = False,
) -> None:
    """Show what a workload or a trace contains."""
    loaded = overrides.load(file, tokenizer)
    schedule, stats = preview(loaded)
    if as_json:
        print(json.dumps(msgspec.to_builtins(stats), indent=2))
        return
    count = pluralize(stats.requests, "request") if stats.requests else "as many requests as the target takes"
    timing = f" over {seconds(stats.span_s)}, {number(stats.rate_per_s)}/s, CV of gaps {number(stats.gap_cv)}"
    tell(f"{loaded.name}: {count}{timing if stats.rate_per_s else ''}", "bold")
    for name, curve in stats.curves.items():
        tell(
            f"The curve{f' of {name}' * bool(loaded.classes)} has {pluralize(curve.steps, 'step')} over "
            f"{seconds(curve.span_s)}: mean {number(curve.mean_per_s)}/s, trough {number(curve.trough_per_s)}/s, "
            f"and peak {number(curve.peak_per_s)}/s from {seconds(curve.peak_at_s)}."
        )
    if stats.sessions:
        started = f", which start {pluralize(stats.subagents, 'sub-agent')} with {stats.subagent_requests:,} of them"
        tell(f"The requests are in {pluralize(stats.sessions, 'session')}{started * bool(stats.subagents)}.")
    if stats.prefix_reuse:
        tell(f"{percent(stats.prefix_reuse)} of prompt tokens repeat an earlier prefix.")
    show_table(_length_table(stats))
    for title, lengths in zip(("Prompt tokens", "Output tokens"), schedule.lengths(), strict=True):
        _draw_histogram(title, lengths)
    if stats.rate_per_s:
        _draw_arrivals(schedule.arrivals())
    out.print()
    for note in stats.notes:
        tell(f"! {note}", "yellow")


@workload.command()
@flatten_groups
def fit(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help="A trace, or a workload that replays one.")],
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The workload file to write.")],
    overrides: WorkloadOverrides,
    tokenizer: Tokenizer = None,
) -> None:
    """Write a small workload file that resembles a trace."""
    if file.exists():
        raise BadInput(f"--out {file} exists, and nothing is overwritten; name a new file")
    fitted = fit_trace(overrides.load(trace, tokenizer))
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, "# Fitted to a trace by `cbench workload fit`.\n" + dump_workload(fitted.workload))
    rows: list[list[Cell | str]] = [
        [name, number(in_trace), number(in_fit), f"{in_fit / in_trace - 1:+.1%}" if in_trace else ""]
        for name, (in_trace, in_fit) in fitted.statistics.items()
    ]
    show_table(Table("", ["", "trace", "fitted", "error"], rows))
    for note in fitted.notes:
        tell(f"! {note}", "yellow")
    tell(f"Wrote {file}", "bold")


@workload.command()
def schema() -> None:
    """Print the JSON Schema of workload files, for editors."""
    from cbench.engine.core.config import POLICY_NAMES, TIME_OPTIONS, EngineOptions

    content, engine = Workload.model_json_schema(), EngineOptions.model_json_schema()
    for name in TIME_OPTIONS:
        engine["properties"][name] = {"type": "string", "description": engine["properties"][name]["description"]}
    engine["properties"]["policy"]["enum"] = POLICY_NAMES  # only the flag can name a file
    content["properties"]["engine"] = engine | {"description": "Defaults for the engine options."}
    print(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **content}, indent=2))


def _length_table(stats: ScheduleStats) -> Table:
    groups: dict[str, ClassStats] = {"": stats}
    if len(stats.classes) > 1:
        groups |= {f"{name} ": class_stats for name, class_stats in stats.classes.items()}
    rows: list[list[Cell | str]] = [
        [f"{label}{side}", *(number(getattr(lengths, stat)) for stat in _STATS)]
        for label, group in groups.items()
        for side, lengths in (("prompt", group.prompt_tokens), ("output", group.output_tokens))
        if lengths
    ]
    return Table("", ["tokens", *_STATS], rows)


def _draw_histogram(title: str, lengths: Ints) -> None:
    if not np.ptp(lengths):
        return
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BARS + 1).round().astype(int))
    counts = np.histogram(lengths, edges)[0]
    tell(f"\n{title}", "bold")
    for low, high, count in zip(edges, edges[1:] - 1, counts, strict=False):
        bar = "█" * round(_BAR_WIDTH * count / counts.max()) or ("▏" if count else "")
        tell(f"{f'{low:,}–{high:,}':>17} {bar} {percent(count / len(lengths))}")


def _draw_arrivals(times: Floats) -> None:
    counts, edges = np.histogram(times, min(60, len(times)))
    step_s = edges[1] - edges[0]
    tell(f"\nArrivals, up to {number(counts.max() / step_s)}/s in steps of {seconds(step_s)}", "bold")
    tell("".join(_SPARKS[level] for level in np.ceil(8 * counts / counts.max()).astype(int)))
