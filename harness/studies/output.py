"""Writes what is derived from a run's records or a study's result: summaries, histograms and reports."""

from pathlib import Path

import msgspec

from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.metrics import HEADLINE_LATENCIES
from cbench.harness.report.run_page import run_page
from cbench.harness.report.study_pages import STUDY_PAGES
from cbench.harness.results import folder as files
from cbench.harness.results.histograms import write_histograms
from cbench.harness.results.run import read_run, write_records
from cbench.harness.results.studies import Study
from cbench.harness.results.summary import Summary


def rebuild_run(folder: Path) -> Summary:
    return write_run(folder, request_metrics(read_run(folder)), with_records=(folder / files.JOURNAL).exists())


def write_run(folder: Path, metrics: RequestMetrics, *, with_records: bool) -> Summary:
    if with_records:
        write_records(folder, metrics.run, metrics.good)
    summary = summarize(metrics)
    files.write_json(folder / files.SUMMARY, summary)
    latencies = ((name, metrics.latencies(name, metrics.all_rows)) for name in HEADLINE_LATENCIES)
    write_histograms(folder, metrics.run.info, latencies)
    files.write_text(folder / files.REPORT, run_page(metrics, msgspec.to_builtins(summary)))
    return summary


def checkpoint_study(folder: Path, study: Study) -> None:
    """Enough for `cbench report` to show the finished points if the study is killed."""
    files.write_json(folder / f"{study.kind}.json", study)


def write_study(folder: Path, study: Study) -> None:
    checkpoint_study(folder, study)
    write_study_report(folder, study)


def write_study_report(folder: Path, study: Study) -> None:
    files.write_text(folder / files.REPORT, STUDY_PAGES[study.kind](msgspec.to_builtins(study)))
