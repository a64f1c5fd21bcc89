"""A run's report."""

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.report import run_charts, run_tables
from cbench.harness.report.configuration import configuration_tables
from cbench.harness.report.content import Cell, sentences
from cbench.harness.report.page import SHARED_SCRIPT, Page, Section
from cbench.harness.report.phases import has_inferred_preemptions
from cbench.harness.report.request_data import MAX_REQUESTS, request_data
from cbench.harness.report.run_overview import overview
from cbench.harness.report.what_if import MAX_CLASSES, what_if
from cbench.harness.results.folder import REPORT
from cbench.harness.results.summary import Summary


def run_page(metrics: RequestMetrics, summary: Summary, *, standalone: bool) -> Page:
    """A run within a study links back to it, and shares its script unless it must stand alone."""
    study = metrics.run.info.study
    sections = [Section("Why requests missed", tables=run_tables.cause_tables(summary), bullets=summary.evidence)]
    if metrics.outcomes.ok.any() and len(summary.classes) <= MAX_CLASSES:
        sections.append(Section("Try other limits", what_if=what_if(metrics, summary)))
    if len(metrics.table):
        inferred = "This run stored only how many preemptions each request had; they are drawn in its longest gaps."
        sampled = f"This page holds {MAX_REQUESTS:,} of {len(metrics.table):,} requests, the slowest among them."
        note = sentences(
            "Click a heading to sort, and a row for its timeline and cause.",
            sampled if len(metrics.table) > MAX_REQUESTS else None,
        )
        sections += [
            Section(
                "Over time",
                list(run_charts.over_time(metrics, summary)),
                note=inferred if has_inferred_preemptions(metrics) else "",
                end_s=run_charts.run_end_s(metrics),
            ),
            Section("Requests", requests=request_data(metrics, summary), note=note),
        ]
    sections += [
        Section("Latency distributions", list(run_charts.distributions(metrics, summary))),
        Section("Counts", small_tables=run_tables.count_tables(summary), tables=run_tables.breakdown_tables(summary)),
        Section("Run configuration", small_tables=configuration_tables(summary.contract)),
    ]
    if study is None:
        return Page(overview(summary), sections)
    return Page(
        overview(summary, f"{summary.name}: {study.label}"),
        sections,
        parent=Cell(f"← Back to the {study.kind}", link=f"{study.root}/{REPORT}"),
        shared_script=None if standalone else f"{study.root}/{SHARED_SCRIPT}",
    )
