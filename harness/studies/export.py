"""`cbench export`."""

from collections.abc import Sequence
from pathlib import Path

from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.report import exports
from cbench.harness.report.configuration import configuration_tables
from cbench.harness.report.run.overview import overview
from cbench.harness.report.run.tables import cause_tables, count_tables
from cbench.harness.report.studies.study_pages import study_page
from cbench.harness.results.folder import run_folders
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import read_study, study_kind

_FILES = {"csv": "requests.csv", "markdown": "summary.md", "perfetto": "perfetto.json"}


def export_folder(folder: Path, formats: Sequence[str]) -> list[Path]:
    """With no formats given, it writes all that apply."""
    if unknown := [name for name in formats if name not in _FILES]:
        raise BadInput(f"--format {unknown[0]} is not known; {suggestion(unknown[0], _FILES)}")
    if kind := study_kind(folder):
        if set(formats) - {"markdown"}:
            raise BadInput(f"{folder} holds a {kind}, which exports only as markdown; name one of the runs inside it")
        page, path = study_page(read_study(folder, kind), folder), folder / _FILES["markdown"]
        details = [table for section in page.sections for table in (*section.tables, *section.small_tables)]
        exports.write_markdown(page.overview, [], details, path)
        return [path]
    writers = {"csv": exports.write_csv, "markdown": _write_run_markdown, "perfetto": exports.write_perfetto}
    paths = []
    for run in run_folders(folder):
        metrics = request_metrics(read_run(run))
        for name in formats or _FILES:
            paths.append(run / _FILES[name])
            writers[name](metrics, paths[-1])
    return paths


def _write_run_markdown(metrics: RequestMetrics, path: Path) -> None:
    summary = summarize(metrics)
    details = [*count_tables(summary), *configuration_tables(summary.contract)]
    exports.write_markdown(overview(summary, path.parent), cause_tables(summary), details, path)
