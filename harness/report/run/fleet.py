"""A load that changes and a fleet that follows it: their charts, and the SLO in each hour."""

from collections.abc import Iterator

import numpy as np

from cbench.harness.analysis.fleet import fleet_span_s, replica_spans
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.formatting import elapsed, number, percent
from cbench.harness.report.charts import BLUE, GREY, RED, TIME, Axis, Chart, of_pool
from cbench.harness.report.content import Cell, Row, Table, verdict_cell
from cbench.harness.report.run.request_data import missed_requests
from cbench.harness.report.tracks import Span, overlap, peak_track, rate_track, share_track
from cbench.harness.results.summary import Summary

REPLICAS = "Replicas"
_MIN_WINDOWS, _REQUESTS_PER_WINDOW = 20, 20


def fleet_charts(metrics: RequestMetrics, span: Span) -> Iterator[Chart]:
    info = metrics.run.info
    if not (fleet_span_s(metrics) and (info.has_curve or info.fleet.lives)):
        return
    windows = min(max(len(metrics.table) // _REQUESTS_PER_WINDOW, _MIN_WINDOWS), span.max_rows // 4)
    misses = missed_requests(metrics)
    arrived, counted, missed = (
        np.histogram(metrics["scheduled_s"][rows], windows, (0, span.end_s))[0]
        for rows in (metrics.all_rows, metrics.verdicts.counted | misses, misses)
    )
    yield Chart("Load", TIME, Axis("requests/s"), tracks=[rate_track(arrived, span, BLUE)])
    for pool in filter(info.fleet.lives_in, info.config.target.engines):
        paid = overlap(*replica_spans(metrics, pool, "asked_s", "gone_s"))
        serving = overlap(*replica_spans(metrics, pool, "ready_s", "removed_s"))
        tracks = [
            peak_track("with those starting or draining", [paid], span, GREY),
            peak_track("serving", [serving], span, BLUE),
        ]
        yield Chart(of_pool(REPLICAS, pool), TIME, Axis("replicas"), tracks=tracks)
    if missed.any():
        track = share_track(missed, counted, span, RED)
        yield Chart("Misses, by arrival", TIME, Axis("missed", "percent"), tracks=[track])


def fleet_tile(summary: Summary) -> list[tuple[str, Cell]]:
    fleet, engines = summary.fleet, summary.config.target.engines.values()
    if not (fleet and (summary.hours or any(engine.is_scaled for engine in engines))):
        return []
    return [("GPU-hours", Cell(number(fleet.gpu_hours), detail=f"{number(fleet.mean_gpus)} GPUs on average"))]


def hour_tables(summary: Summary) -> list[Table]:
    rows: list[Row] = [
        [elapsed(hour.start_s), f"{hour.requests:,}", percent(hour.attainment), verdict_cell(hour.met)]
        for hour in summary.hours
    ]
    return [Table("Each hour", ["from", "requests", "attainment", "SLO"], rows)] if rows else []
