"""A run's report."""

from pathlib import Path

from cbench.harness.analysis.fleet import fleet_span_s
from cbench.harness.analysis.pools import pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.report.charts import Chart, of_pool
from cbench.harness.report.configuration import configuration_tables
from cbench.harness.report.content import Cell, sentences
from cbench.harness.report.page import SHARED_SCRIPT, Page, Section
from cbench.harness.report.run.cache import HIT_RATE, cache_charts
from cbench.harness.report.run.charts import by_arrival, distributions, output_charts, timeline
from cbench.harness.report.run.engine_charts import BATCH, KV_USAGE, engine_charts
from cbench.harness.report.run.fleet import REPLICAS, fleet_charts, hour_tables
from cbench.harness.report.run.memory import memory_tables
from cbench.harness.report.run.overview import overview
from cbench.harness.report.run.phases import has_inferred_preemptions
from cbench.harness.report.run.request_data import charted_latencies, request_data
from cbench.harness.report.run.tables import breakdown_tables, cause_tables, count_tables
from cbench.harness.report.run.what_if import MAX_CLASSES, what_if
from cbench.harness.report.tracks import Span
from cbench.harness.results.folder import REPORT
from cbench.harness.results.summary import Summary

_MAX_REQUESTS, _MAX_REQUESTS_IN_A_STUDY = 100_000, 2000
_MAX_TRACK_ROWS, _MAX_TRACK_ROWS_IN_A_STUDY = 100_000, 8000
_CHARTS_OF_CAUSES = {
    **dict.fromkeys(("kv", "preempted"), KV_USAGE),
    **dict.fromkeys(("slot", "budget", "group", "queue_full", "queued_for_decode"), BATCH),
    "evicted_prefix": HIT_RATE,
    "replicas_starting": REPLICAS,
}
_IN_THE_DECODE_POOL = ("preempted", "queued_for_decode")


def run_page(metrics: RequestMetrics, summary: Summary, folder: Path, *, standalone: bool) -> Page:
    """A run within a study links back to it, and shares its script unless it must stand alone."""
    study = metrics.run.info.study
    shares_script = study is not None and not standalone
    max_requests = _MAX_REQUESTS_IN_A_STUDY if shares_script else _MAX_REQUESTS
    sampled = _describe_sample(len(metrics.table), max_requests, shares_script=shares_script)
    end_s = float(metrics["scheduled_s"].max(initial=max(fleet_span_s(metrics), 1e-3)))
    span = Span(end_s, _MAX_TRACK_ROWS_IN_A_STUDY if shares_script else _MAX_TRACK_ROWS)

    over_time, of_cache = _over_time(metrics, summary, span, sampled), cache_charts(summary)
    lead = _lead_chart(metrics, summary, [*over_time, *of_cache])
    latencies = list(distributions(metrics, summary))
    can_try_limits = metrics.outcomes.ok.any() and len(summary.classes) <= MAX_CLASSES
    sections = [
        Section("Why requests missed", tables=cause_tables(summary), bullets=summary.evidence),
        Section("Latencies with a limit", [chart for chart in latencies if chart.lines]),
        Section("Over time", [chart for chart in over_time if chart is not lead], folded=True),
        *_request_sections(metrics, summary, max_requests, sampled),
        Section("Try other limits", what_if=what_if(metrics, summary) if can_try_limits else None, folded=True),
        Section("Latencies with no limit", [chart for chart in latencies if not chart.lines], folded=True),
        Section("Prefix cache", [chart for chart in of_cache if chart is not lead], folded=True),
        Section(
            "Counts",
            small_tables=count_tables(summary),
            tables=hour_tables(summary) + breakdown_tables(summary),
            folded=True,
        ),
        Section("GPU memory", small_tables=memory_tables(summary), folded=True),
        Section("Run configuration", small_tables=configuration_tables(summary.contract), folded=True),
    ]
    return Page(
        overview(summary, folder, study.label if study else ""),
        sections,
        [lead] if lead else [],
        parent=Cell(f"← Back to the {study.kind}", link=f"{study.root}/{REPORT}") if study else None,
        shared_script=f"{study.root}/{SHARED_SCRIPT}" if study and shares_script else None,
        end_s=end_s,
    )


def _over_time(metrics: RequestMetrics, summary: Summary, span: Span, sampled: str) -> list[Chart]:
    if not len(metrics.table):
        return []
    return [
        *(by_arrival(summary, latency, sampled) for latency in charted_latencies(metrics, summary)),
        *fleet_charts(metrics, span),
        *engine_charts(metrics, span),
        *output_charts(metrics, summary, span),
    ]


def _lead_chart(metrics: RequestMetrics, summary: Summary, charts: list[Chart]) -> Chart | None:
    """The chart of the main cause of a missed SLO, or else that of the latency which decides the verdict."""
    cause = summary.causes[0].cause if summary.slo.met is False and summary.causes else ""
    if title := _CHARTS_OF_CAUSES.get(cause):
        pools = [pool.name for pool in pool_logs(metrics)][:: -1 if cause in _IN_THE_DECODE_POOL else 1]
        by_title = {chart.title: chart for chart in charts}
        if found := [by_title[name] for pool in (*pools, "") if (name := of_pool(title, pool)) in by_title]:
            return found[0]
    return next((chart for chart in charts if chart.of_requests), None)


def _request_sections(metrics: RequestMetrics, summary: Summary, max_requests: int, sampled: str) -> list[Section]:
    if not len(metrics.table):
        return []
    inferred = "This run stored only how many preemptions each request had; they are drawn in its longest gaps."
    chart = timeline(sentences(sampled, inferred if has_inferred_preemptions(metrics) else None))
    usage = sentences("Click a heading to sort, and a row to see where that request's time went.", sampled)
    return [
        Section(chart.title, [chart], folded=True),
        Section("Requests", requests=request_data(metrics, summary, max_requests), note=usage, folded=True),
    ]


def _describe_sample(count: int, max_requests: int, *, shares_script: bool) -> str:
    if count <= max_requests:
        return ""
    return sentences(
        f"This page holds {max_requests:,} of the {count:,} requests: the slowest, the preempted and a sample.",
        "cbench report on this run's folder makes one with more." if shares_script else None,
    )
