"""The sizes of cache for which a run's curve of hit rates can be believed."""

from msgspec.structs import replace

from cbench.harness.analysis.pools import pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.step_time import added_time
from cbench.harness.results.folder import CacheCurve

_MAX_CHANGE = 0.1  # in the share of the replicas' time that prefills take
_THRASHING = 0.5  # above that share, the run's own misses have made its sessions pile up


def cache_curve(metrics: RequestMetrics, hit_rate: float | None) -> CacheCurve | None:
    """The curve keeps the run's timing. That holds where the misses of another size take about as much time.

    Further out, misses slow the sessions down and so cause more misses, or hits do the opposite.
    """
    curve, pools = metrics.run.info.cache_curve, pool_logs(metrics)
    if not (curve and pools and metrics.busy_s and metrics["turn"].any()) or hit_rate is None or curve.replayed:
        return curve
    steps = pools[0].replica_steps
    busy = float(pools[0].weighted(steps, added_time(steps)[0]).sum()) / metrics.busy_s / pools[0].mean_replicas
    changes = (busy * abs(rate - hit_rate) / max(1 - hit_rate, 1e-9) for rate in curve.hit_rates)
    sizes = [size for size, change in zip(curve.tokens, changes, strict=True) if change <= _MAX_CHANGE]
    own = pools[0].engine.cache_tokens
    low, high = min([own, *sizes]), own if busy > _THRASHING else max([own, *sizes])
    return replace(curve, unsure=[(a, b) for a, b in ((curve.tokens[0], low), (high, curve.tokens[-1])) if a < b])
