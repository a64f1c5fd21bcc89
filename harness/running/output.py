"""Writes what is derived from a run's records or a study's result: summaries, histograms and reports."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.metrics import HEADLINE_LATENCIES
from cbench.harness.report.packing import packed_plotly
from cbench.harness.report.page import render_page, write_shared_script
from cbench.harness.report.run.page import run_page
from cbench.harness.report.studies.study_pages import study_page
from cbench.harness.results import folder as files
from cbench.harness.results.histograms import histogram_log
from cbench.harness.results.run import read_run, write_records
from cbench.harness.results.studies import Study
from cbench.harness.results.summary import Summary


def rebuild_run(folder: Path, *, standalone: bool = False) -> Summary:
    metrics = request_metrics(read_run(folder))
    return write_run(folder, metrics, with_records=(folder / files.JOURNAL).exists(), standalone=standalone)


def write_run(folder: Path, metrics: RequestMetrics, *, with_records: bool, standalone: bool = False) -> Summary:
    """Compression releases the GIL, so the records and the chart library are packed beside the analysis."""
    run, verdicts = metrics.run, metrics.verdicts
    if not run.info.study:
        packed_plotly()
    with ThreadPoolExecutor(1) as background:
        written = with_records and background.submit(write_records, folder, run, verdicts.good, verdicts.has_slo)
        summary = summarize(metrics)
        html = render_page(run_page(metrics, summary, folder, standalone=standalone), folder / files.REPORT)
        histograms = histogram_log(
            run.info, {name: metrics.series(name, metrics.all_rows).sorted for name in HEADLINE_LATENCIES}
        )
        if written:
            written.result()
    files.write_json(folder / files.SUMMARY, summary)
    files.write_text(folder / files.HISTOGRAMS, histograms)
    files.write_text(folder / files.REPORT, html)
    return summary


def link_to_study(study_folder: Path, kind: str, run_folder: Path, label: str) -> files.StudyLink:
    """For a run's RunSpec. Its report then links back to the study, and uses the study's one copy of Plotly."""
    write_shared_script(study_folder)
    return files.StudyLink(kind, label, os.path.relpath(study_folder, run_folder))


def checkpoint_study(folder: Path, study: Study) -> None:
    """Enough for `cbench report` to show the finished points if the study is killed."""
    files.write_json(folder / f"{study.kind}.json", study)


def write_study(folder: Path, study: Study) -> None:
    checkpoint_study(folder, study)
    write_study_report(folder, study)


def write_study_report(folder: Path, study: Study) -> None:
    files.write_text(folder / files.REPORT, render_page(study_page(study, folder), folder / files.REPORT))
