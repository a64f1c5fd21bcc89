"""A load that changes and a fleet that follows it: their charts, and the SLO in each hour."""

from collections.abc import Iterator

import numpy as np

from cbench.harness.analysis.fleet import count_at, fleet_span_s, replica_spans
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.formatting import elapsed, number, percent
from cbench.harness.report.charts import GREY, RED, TIME, Axis, Chart, Series, rounded, stairs
from cbench.harness.report.content import Cell, Row, Table, verdict_cell
from cbench.harness.results.summary import Summary

_MAX_BINS, _REQUESTS_PER_BIN = 288, 100


def fleet_charts(metrics: RequestMetrics) -> Iterator[Chart]:
    info, span_s = metrics.run.info, fleet_span_s(metrics)
    if not (span_s and (info.has_curve or info.fleet.lives)):
        return
    edges = np.linspace(0, span_s, min(max(len(metrics.table) // _REQUESTS_PER_BIN, 20), _MAX_BINS) + 1)
    arrived, counted, missed = (
        np.histogram(metrics["scheduled_s"][rows], edges)[0]
        for rows in (metrics.all_rows, metrics.verdicts.counted, metrics.verdicts.missed)
    )
    yield Chart("Load", TIME, Axis("requests/s"), [Series("", *stairs(edges, arrived / edges[1]))])
    for pool in filter(info.fleet.lives_in, info.config.target.engines):
        paid = replica_spans(metrics, pool, "asked_s", "gone_s")
        serving = replica_spans(metrics, pool, "ready_s", "removed_s")
        changes = np.unique(np.concatenate([*paid, *serving]))
        series = [
            Series("with those starting or draining", *stairs(changes, count_at(paid, changes[:-1])), GREY),
            Series("serving", *stairs(changes, count_at(serving, changes[:-1]))),
        ]
        yield Chart(f"Replicas, {pool} pool" if pool else "Replicas", TIME, Axis("replicas"), series)
    if missed.any():
        times, shares = stairs(edges, 100 * missed / np.maximum(counted, 1))
        yield Chart("Misses, by arrival", TIME, Axis("missed", "percent"), [Series("", times, rounded(shares), RED)])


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
