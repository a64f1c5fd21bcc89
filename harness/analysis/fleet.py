"""A simulated fleet over time: its size, its GPU-hours, and the waits that a slow start caused."""

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, fill_unknown, known
from cbench.harness.results.summary import FleetStats

Spans = tuple[Floats, Floats]  # starts and ends


def fleet_span_s(metrics: RequestMetrics) -> float:
    """Until the load's span and its last request have both ended."""
    info = metrics.run.info
    offered_s = (info.offered_s or 0) if info.status == "complete" else 0
    return float(known(metrics["ended_s"]).max(initial=offered_s))


def replica_spans(metrics: RequestMetrics, pool: str, start: str, end: str) -> Spans:
    """Between two moments in the life of each of a pool's replicas, within the run."""
    info, span_s = metrics.run.info, fleet_span_s(metrics)
    if not (lives := info.fleet.lives_in(pool)):
        engine = info.config.target.engines.get(pool)
        count = engine.replicas if engine else 1
        return np.zeros(count), np.full(count, span_s)
    starts, ends = (np.array([getattr(life, name) for life in lives], float) for name in (start, end))
    ends = np.nan_to_num(ends, nan=span_s).clip(0, span_s)
    return np.minimum(starts.clip(0), ends), ends


def count_at(spans: Spans, times: Floats) -> Floats:
    begun, ended = (np.sort(edges).searchsorted(times, "right") for edges in spans)
    return (begun - ended).astype(float)


def mean_replicas(metrics: RequestMetrics, pool: str, start: str = "ready_s") -> float:
    if not metrics.run.info.fleet.lives_in(pool):
        return metrics.run.info.config.target.engines[pool].replicas
    starts, ends = replica_spans(metrics, pool, start, "gone_s")
    return float((ends - starts).sum() / max(fleet_span_s(metrics), 1e-12)) or 1.0


def mean_gpus(metrics: RequestMetrics) -> float:
    """Of a simulation, with the replicas that are starting or draining, and with any prefill pool."""
    engines = metrics.run.info.config.target.engines.items()
    return sum(mean_replicas(metrics, pool, "asked_s") * engine.tp * engine.dp for pool, engine in engines)


def fleet_stats(metrics: RequestMetrics) -> FleetStats | None:
    if not (target := metrics.run.info.config.target).simulated:
        return None
    asked, gpus = replica_spans(metrics, "decode" if target.prefill else "", "asked_s", "removed_s"), mean_gpus(metrics)
    return FleetStats(gpus * fleet_span_s(metrics) / 3600, int(count_at(asked, asked[0]).max(initial=1)), gpus)


def shortage_shares(metrics: RequestMetrics, pool: str) -> Floats:
    """Of each request's wait, the share that comes of replicas that were not ready yet.

    That is all of it while one is starting, or is about to be asked for. Afterwards it is what is left of that backlog:
    the fewest requests that have been waiting since then.
    """
    info, arrived = metrics.run.info, metrics["scheduled_s"]
    autoscale = info.config.target.engines[pool].autoscale or {}
    waits_s = np.nan_to_num(metrics["decode_queue_s" if pool == "decode" else "queue_s"])
    started = [life for life in info.fleet.lives_in(pool) if life.ready_s > life.asked_s]
    asked = np.sort([life.asked_s for life in started]) - autoscale.get("period", 0)
    ready = np.sort([min(life.ready_s, life.removed_s or life.ready_s) for life in started])
    is_during = asked.searchsorted(fill_unknown(metrics["ended_s"], arrived), "right") > ready.searchsorted(arrived)
    waiting = count_at((arrived, arrived + waits_s), arrived)
    episodes = is_during.cumsum()
    offsets = episodes * (waiting.max() + 1)  # so that the minimum begins afresh in each
    left = (np.minimum.accumulate(waiting - offsets) + offsets) * (episodes > 0)
    return np.where(is_during, 1.0, left / waiting.clip(1))
