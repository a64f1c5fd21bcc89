"""A run's report."""

from pathlib import Path

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.report.configuration import configuration_tables
from cbench.harness.report.content import Cell, sentences
from cbench.harness.report.page import SHARED_SCRIPT, Page, Section
from cbench.harness.report.run.cache import cache_charts
from cbench.harness.report.run.charts import distributions, over_time, run_end_s
from cbench.harness.report.run.fleet import hour_tables
from cbench.harness.report.run.memory import memory_tables
from cbench.harness.report.run.overview import overview
from cbench.harness.report.run.phases import has_inferred_preemptions
from cbench.harness.report.run.request_data import request_data
from cbench.harness.report.run.tables import breakdown_tables, cause_tables, count_tables
from cbench.harness.report.run.what_if import MAX_CLASSES, what_if
from cbench.harness.results.folder import REPORT
from cbench.harness.results.summary import Summary

_MAX_REQUESTS, _MAX_REQUESTS_IN_A_STUDY = 100_000, 2000


def run_page(metrics: RequestMetrics, summary: Summary, folder: Path, *, standalone: bool) -> Page:
    """A run within a study links back to it, and shares its script unless it must stand alone."""
    study = metrics.run.info.study
    sections = [Section("Why requests missed", tables=cause_tables(summary), bullets=summary.evidence)]
    sections.append(Section("Prefix cache", cache_charts(summary)))
    if metrics.outcomes.ok.any() and len(summary.classes) <= MAX_CLASSES:
        sections.append(Section("Try other limits", what_if=what_if(metrics, summary)))
    if len(metrics.table):
        sections += _request_sections(metrics, summary, shares_script=study is not None and not standalone)
    sections += [
        Section("Latency distributions", list(distributions(metrics, summary))),
        Section("Counts", small_tables=count_tables(summary), tables=hour_tables(summary) + breakdown_tables(summary)),
        Section("GPU memory", small_tables=memory_tables(summary)),
        Section("Run configuration", small_tables=configuration_tables(summary.contract)),
    ]
    if study is None:
        return Page(overview(summary, folder), sections)
    return Page(
        overview(summary, folder, study.label),
        sections,
        parent=Cell(f"← Back to the {study.kind}", link=f"{study.root}/{REPORT}"),
        shared_script=None if standalone else f"{study.root}/{SHARED_SCRIPT}",
    )


def _request_sections(metrics: RequestMetrics, summary: Summary, *, shares_script: bool) -> list[Section]:
    count, max_requests = len(metrics.table), _MAX_REQUESTS_IN_A_STUDY if shares_script else _MAX_REQUESTS
    sampled = inferred = None
    if count > max_requests:
        sampled = (
            f"This page holds {max_requests:,} of the {count:,} requests: the slowest, the preempted and a sample."
        )
        sampled += " cbench report on this run's folder makes one with more." if shares_script else ""
    if has_inferred_preemptions(metrics):
        inferred = "This run stored only how many preemptions each request had; they are drawn in its longest gaps."
    charts, usage = (
        list(over_time(metrics, summary)),
        "Click a heading to sort, and a row for its timeline and cause.",
    )
    data, note = request_data(metrics, summary, max_requests), sentences(sampled, inferred)
    return [
        Section("Over time", charts, note=note, end_s=run_end_s(metrics), by_arrival=data.charted),
        Section("Requests", requests=data, note=sentences(usage, sampled)),
    ]
