"""The commands that read results."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec import to_builtins

from cbench.harness.analysis.request_metrics import request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.cli.terminal import show, tell
from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.options.workload import parsed
from cbench.harness.report import exports
from cbench.harness.report.run_tables import cause_table, contract_table, overview
from cbench.harness.report.study_tables import OVERVIEWS, compare_overview
from cbench.harness.results.folder import REPORT
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import read_study, study_kind
from cbench.harness.studies.compare import GATED
from cbench.harness.studies.compare import compare as compare_study
from cbench.harness.studies.output import rebuild_run, write_study_report
from cbench.harness.workload.spec.units import parse_fraction

Folder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The folder of a run, sweep, capacity search or comparison.")
]
_EXPORTS = {"csv": "requests.csv", "markdown": "summary.md", "perfetto": "perfetto.json"}
_REGRESSION = 3


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="A B ...", help="Each is a run, a folder of repeats, runs joined by commas, or a vLLM result file."
        ),
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder.", show_default=False)] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 on a regression.")] = False,
    metric: Annotated[
        list[str] | None,
        typer.Option("--metric", "--metrics", metavar="NAME", help=f"What may regress. Default: {', '.join(GATED)}."),
    ] = None,
    min_effect: Annotated[str, typer.Option(metavar="SHARE", help="A smaller change is no regression.")] = "5%",
) -> None:
    """Compare each run with the first, and say which differences are beyond noise."""
    metrics = [name.strip() for text in metric or () for name in text.split(",")]
    folder, result = compare_study(runs, out, metrics, parsed("--min-effect", min_effect, parse_fraction))
    show(compare_overview(to_builtins(result)), folder / REPORT)
    if check and any(comparison.regressions for comparison in result.comparisons):
        raise typer.Exit(_REGRESSION)


def report(folder: Folder) -> None:
    """Rebuild the summary and the report from the raw records. This also recovers a run that was killed."""
    if kind := study_kind(folder):
        study = read_study(folder, kind)
        write_study_report(folder, study)
        show(OVERVIEWS[kind](to_builtins(study)), folder / REPORT)
    else:
        show(overview(to_builtins(rebuild_run(folder))), folder / REPORT)


def export(
    folder: Folder,
    formats: Annotated[
        str | None,
        typer.Option("--format", metavar="NAMES", help="Any of csv, markdown, perfetto. Default: all that apply."),
    ] = None,
) -> None:
    """Write requests.csv, summary.md and perfetto.json into the folder."""
    kind = study_kind(folder)
    names = formats.split(",") if formats else ["markdown"] if kind else list(_EXPORTS)
    for name in set(names) - set(_EXPORTS):
        raise BadInput(f"--format {name} is not known; {suggestion(name, _EXPORTS)}")
    if kind and names != ["markdown"]:
        raise BadInput(f"{folder} holds a {kind}, which exports only as markdown; name one of the runs inside it")
    if kind:
        exports.write_markdown(
            OVERVIEWS[kind](to_builtins(read_study(folder, kind))), [], folder / _EXPORTS["markdown"]
        )
    else:
        judged = request_metrics(read_run(folder))
        if "csv" in names:
            exports.write_csv(judged, folder / _EXPORTS["csv"])
        if "perfetto" in names:
            exports.write_perfetto(judged, folder / _EXPORTS["perfetto"])
        if "markdown" in names:
            summary = to_builtins(summarize(judged))
            more = filter(None, [cause_table(summary), contract_table(summary["contract"])])
            exports.write_markdown(overview(summary), list(more), folder / _EXPORTS["markdown"])
    for name in names:
        tell(f"Wrote {folder / _EXPORTS[name]}")
