"""The commands that read results."""

from pathlib import Path
from typing import Annotated

import typer

from cbench.harness.cli.terminal import err, show_run, show_study, tell
from cbench.harness.errors import BadInput
from cbench.harness.options.workload import parsed
from cbench.harness.results.folder import run_folders
from cbench.harness.results.studies import read_study, study_kind
from cbench.harness.running.output import rebuild_run, write_study_report
from cbench.harness.studies.compare.overlay import are_sweeps, parse_prices
from cbench.harness.studies.compare.study import GATED
from cbench.harness.studies.compare.study import compare as compare_study
from cbench.harness.studies.export import export_folder
from cbench.harness.studies.history import history as history_study
from cbench.harness.workload.spec.units import parse_fraction

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a study.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder.", show_default=False)]
_REGRESSION = 3


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="A B ...",
            help="Each is a run, a folder of repeats, runs joined by commas, a vLLM result file or a sweep.",
        ),
    ],
    out: Out = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 on a regression.")] = False,
    metric: Annotated[
        list[str] | None,
        typer.Option("--metric", "--metrics", metavar="NAME", help=f"What may regress. Default: {', '.join(GATED)}."),
    ] = None,
    min_effect: Annotated[str, typer.Option(metavar="SHARE", help="A smaller change is no regression.")] = "5%",
    price: Annotated[
        str | None,
        typer.Option(metavar="DOLLARS", help="Of a GPU-hour, for sweeps: one price, or a list with one for each."),
    ] = None,
    per_user: Annotated[
        float | None,
        typer.Option(metavar="TOKENS", help="For sweeps: the output tokens/s per user at which to compare them."),
    ] = None,
) -> None:
    """Compare each run with the first, and say which differences are significant.

    Sweeps over --concurrency are drawn on one chart.
    """
    if check and are_sweeps(runs):
        raise BadInput("--check judges runs, not sweeps; name the folders of the points to compare")
    metrics = [name.strip() for text in metric or () for name in text.split(",")]
    folder, result = compare_study(
        runs, out, metrics, parsed("--min-effect", min_effect, parse_fraction), parse_prices(price), per_user
    )
    show_study(result, folder)
    passed = [comparison for comparison in result.comparisons if not comparison.regressions]
    undecided = [name for comparison in passed for name in comparison.too_little_data]
    if check and undecided:
        text = (
            f"WARNING: too little data for --check to rule out a regression in {', '.join(dict.fromkeys(undecided))}."
        )
        tell(f"{text} Use longer runs or --repeats.", "bold yellow", err)
    if check and any(comparison.regressions for comparison in result.comparisons):
        raise typer.Exit(_REGRESSION)


def history(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that holds runs, at any depth.")],
    out: Out = None,
) -> None:
    """Show how the runs in a folder have moved, and where a change began. Unlike configurations are kept apart."""
    out, result = history_study(folder, out)
    show_study(result, out)


def report(
    folder: Folder,
    caveats: Annotated[bool, typer.Option("--caveats", help="Print every caveat in full.")] = False,
) -> None:
    """Rebuild the summary and the report from the raw records. This also recovers a run that was killed."""
    if kind := study_kind(folder):
        study = read_study(folder, kind)
        write_study_report(folder, study)
        show_study(study, folder, caveats=caveats)
    else:
        for run in run_folders(folder):
            show_run(rebuild_run(run, standalone=True), run, caveats=caveats)


def export(
    folder: Folder,
    formats: Annotated[
        str | None,
        typer.Option("--format", metavar="NAMES", help="Any of csv, markdown, perfetto. Default: all that apply."),
    ] = None,
) -> None:
    """Write requests.csv, summary.md and perfetto.json into the folder."""
    for path in export_folder(folder, [name.strip() for name in formats.split(",")] if formats else []):
        tell(f"Wrote {path}")
