"""What the engine did, from the best source at hand: its step log, its responses or its Prometheus metrics."""

import numpy as np

from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, is_among, known
from cbench.harness.results.columns import Columns
from cbench.harness.results.summary import EngineStats, LatencyStats

_STARVED_TTFT_MULTIPLE, _STARVED_S = 5, 10.0
CACHE_REFUSALS = ("cache_full", "cache_too_small")
_GAUGES = ("running", "waiting", "kv_usage")
_STEP_COUNTERS = (
    "preemptions",
    "forced_preemptions",
    "swaps",
    "swapped_bytes",
    "evictions",
    "draft_tokens",
    "accepted_tokens",
)


def engine_stats(metrics: RequestMetrics) -> EngineStats:
    table, steps, samples = metrics.table, metrics.run.steps, metrics.run.samples
    engine, pools = metrics.run.info.config.target.engine, pool_logs(metrics)
    offloaded = _token_share(table, "offloaded_tokens")
    stats = EngineStats(
        preemptions=_total(table["preemptions"]),
        recomputed_tokens=_total(table["recomputed_tokens"]),
        starved=_starved(metrics),
        out_of_memory=int(is_among(table["code"], *CACHE_REFUSALS).sum()) if engine else None,
        prefix_hit_rate=prefix_hit_rate(table, samples),
        offload_hit_rate=_scraped_share(samples, "offload_hits") if offloaded is None else offloaded,
    )
    for name in _GAUGES:
        peaks = [peak(pool, name) for pool in pools] or [_scraped_peak(samples, name)]
        setattr(stats, f"peak_{name}", max((value for value in peaks if value is not None), default=None))
    if steps and pools and steps["duration_s"].sum():
        preemptions = stats.preemptions
        for name in _STEP_COUNTERS:
            setattr(stats, name, round(sum(pool.total(name) for pool in pools)))
        stats.steps = round(pools[0].weighted(steps, np.ones(len(steps))).sum())
        if pools[0].sample_s:
            stats.preemptions = preemptions
        if stats.draft_tokens:
            stats.accepted_length = 1 + (stats.accepted_tokens or 0) / sum(
                pool.total("decode_tokens") for pool in pools
            )
        if decoding := pools[-1].replica_steps:
            slots = pools[-1].engine.max_seqs * pools[-1].engine.dp
            times_s = pools[-1].weighted(decoding, decoding["duration_s"])
            stats.slot_utilization = float(np.average(decoding["sequences"], weights=times_s) / slots)
        return stats
    if stats.preemptions is None and (scraped := _increase(samples, "preemptions")) is not None:
        stats.preemptions = int(scraped)
    stats.accepted_length = _scraped_accepted_length(samples)
    return stats


def _scraped_accepted_length(samples: Columns | None) -> float | None:
    """A request's first token comes from its prefill, and not from a step that verifies drafts."""
    if verifications := _increase(samples, "verifications"):
        if (accepted := _increase(samples, "accepted_tokens")) is not None:
            return 1 + accepted / verifications
        if generated := _increase(samples, "generated_tokens"):
            return (generated - (_increase(samples, "first_tokens") or 0)) / verifications
    if not samples or "accepted_length" not in samples or "running" not in samples:
        return None
    gauge = samples["accepted_length"]
    in_use = gauge[(samples["time_s"] > 0) & (samples["running"] > 0) & (gauge >= 1)]
    return float(in_use.mean()) if len(in_use) else None


def scraped_queue_time(samples: Columns | None) -> LatencyStats:
    """A server's histogram is too coarse for percentiles, but gives an exact mean."""
    count, total = _increase(samples, "queue_count"), _increase(samples, "queue_sum")
    return LatencyStats(int(count), 1e3 * total / count) if count and total is not None else LatencyStats()


def _starved(metrics: RequestMetrics) -> int | None:
    waits, ttft_limits = metrics.table["longest_wait_s"], metrics.verdicts.limits_s["ttft"]
    default_s = np.where(np.isfinite(ttft_limits), _STARVED_TTFT_MULTIPLE * ttft_limits, _STARVED_S)
    return int((waits > (metrics.run.info.starved_after_s or default_s)).sum()) if len(known(waits)) else None


def _total(values: Floats) -> int | None:
    return int(known(values).sum()) if len(known(values)) else None


def _increase(samples: Columns | None, counter: str) -> float | None:
    """As Prometheus's increase(), over the measured part: a counter that falls was reset to zero."""
    if samples is None or counter not in samples:
        return None
    log = samples.take(np.argsort(samples["replica"], kind="stable"))
    increases = np.where(np.diff(log["replica"]) == 0, np.diff(log[counter]), np.nan)
    increases = known(np.where(increases < 0, log[counter][1:], increases)[log["time_s"][1:] > 0])
    return float(increases.sum()) if len(increases) else None


def prefix_hit_rate(table: Columns, samples: Columns | None) -> float | None:
    reported = _token_share(table, "cached_tokens")
    return _scraped_share(samples, "prefix_hits") if reported is None else reported


def _token_share(table: Columns, column: str) -> float | None:
    reported = table.take(~np.isnan(table[column] + table["prompt_tokens"] + table["first_token_s"]))
    return float(reported[column].sum() / total) if (total := reported["prompt_tokens"].sum()) else None


def _scraped_share(samples: Columns | None, counter: str) -> float | None:
    queries = _increase(samples, "prefix_queries")
    return (_increase(samples, counter) or 0) / queries if queries and samples and counter in samples else None


def peak(pool: PoolLog, gauge: str) -> float | None:
    """Requests are counted over a replica's ranks. A rank has a KV cache of its own, so the fullest counts."""
    if not pool.steps:
        return None
    if gauge == "kv_usage":
        return float(pool.steps["kv_used_tokens"].max() / pool.engine.kv_tokens)
    return float(pool.replica_steps[gauge].max())


def _scraped_peak(samples: Columns | None, gauge: str) -> float | None:
    return float(np.fmax.reduce(samples[gauge])) if samples and gauge in samples else None
