"""The batch, the queue and the KV cache over time, from the step log or else from the server's metrics."""

from collections.abc import Iterator

import numpy as np

from cbench.harness.analysis.fleet import replica_spans
from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints
from cbench.harness.formatting import seconds
from cbench.harness.report.charts import BLUE, GREY, RED, TIME, Axis, Chart, of_pool
from cbench.harness.report.content import sentences
from cbench.harness.report.tracks import Level, Span, Track, event_track, level, mean, overlap, peak_track, total
from cbench.harness.results.columns import Columns

BATCH, KV_USAGE = "Batch and queue", "KV cache usage"
_REQUESTS, _IN_USE = Axis("requests"), Axis("in use", "percent")
_FULL = 1000  # a cache's usage is kept in thousandths
# An engine is idle after a longer gap between steps. A real one spends the shorter ones on its host.
_IDLE_S, _SIMULATED_IDLE_S = 0.02, 1e-6


def engine_charts(metrics: RequestMetrics, span: Span) -> Iterator[Chart]:
    pools = pool_logs(metrics)
    for pool in pools:
        if len(pool.steps):
            yield from _from_step_log(metrics, pool, span._replace(max_rows=span.max_rows // len(pools)))
    if not pools:
        yield from _from_outside(metrics, span)


class _Schedulers:
    """Splits a column of a pool's step log into a level for each replica and rank."""

    def __init__(self, pool: PoolLog, idle_s: float) -> None:
        (starts, ends), places = pool.spans(pool.steps), pool.places(pool.steps)
        order = np.argsort(places, kind="stable")
        self._parts: list[tuple[Ints, Ints, Floats]] = []
        for rows in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
            before_idle = np.flatnonzero(np.append(starts[rows[1:]] - ends[rows[:-1]] > idle_s, True))
            times = np.insert(starts[rows], before_idle + 1, ends[rows[before_idle]])
            self._parts.append((rows, before_idle + 1, times))

    def levels(self, values: Ints) -> list[Level]:
        return [level(times, np.insert(values[rows], idle, 0)) for rows, idle, times in self._parts]

    def previous(self, values: Ints) -> Ints:
        """For each step, the value in the same scheduler's step before it."""
        shifted = np.zeros_like(values)
        for rows, _, _ in self._parts:
            shifted[rows[1:]] = values[rows[:-1]]
        return shifted


def _from_step_log(metrics: RequestMetrics, pool: PoolLog, span: Span) -> Iterator[Chart]:
    steps, engine = pool.steps, pool.engine
    schedulers = _Schedulers(pool, _SIMULATED_IDLE_S if metrics.run.info.config.target.simulated else _IDLE_S)
    owner = "rank" if engine.dp > 1 else "replica"
    usage = np.rint(steps["kv_used_tokens"] * (_FULL / engine.kv_tokens)).astype(np.int64)
    used = schedulers.levels(usage)
    sampled = f"This long run kept a step every {seconds(pool.sample_s)}, and lost what came between."
    note = sampled if pool.sample_s else ""
    counts = [
        peak_track(name, [total(schedulers.levels(steps[name]))], span, style)
        for style, name in enumerate(("running", "waiting", "swapped"))
        if name == "running" or steps[name].any()
    ]
    summed = f"These are the totals of all {owner}s." if len(used) > 1 else None
    yield Chart(of_pool(BATCH, pool.name), TIME, _REQUESTS, tracks=counts, note=sentences(summed, note))

    replicas = level(np.zeros(1), np.array([engine.replicas]))
    if engine.is_scaled:
        replicas = overlap(*replica_spans(metrics, pool.name, "ready_s", "gone_s"))
    tracks = _usage_tracks(used, Level(replicas.times, replicas.values * engine.dp), owner, span)
    if len(rows := np.flatnonzero(steps["preemptions"])):
        heights = np.maximum(usage, schedulers.previous(usage))  # a step is logged after it has freed the space
        events = steps["start_s"][rows], steps["preemptions"][rows], heights[rows]
        tracks.append(event_track("preemptions", *events, span, RED, 100 / _FULL))
    yield Chart(of_pool(KV_USAGE, pool.name), TIME, _IN_USE, tracks=tracks, note=note)


def _from_outside(metrics: RequestMetrics, span: Span) -> Iterator[Chart]:
    sent = metrics.table.take(~np.isnan(metrics["sent_s"] + metrics["ended_s"]))
    counts = [peak_track("in flight", [overlap(sent["sent_s"], sent["ended_s"])], span, BLUE)]
    counts += [
        peak_track(f"{name}, by the server", [total(levels)], span, style)
        for style, name in enumerate(("running", "waiting"), 1)
        if (levels := _scraped(metrics.run.samples, name))
    ]
    note = "The server's figures are samples, and each is drawn until the next. A peak between two is not seen."
    yield Chart(BATCH, TIME, _REQUESTS, tracks=counts, note=note if len(counts) > 1 else "")
    if used := _scraped(metrics.run.samples, "kv_usage", _FULL):
        tracks = _usage_tracks(used, level(np.zeros(1), np.array([len(used)])), "replica", span)
        yield Chart(KV_USAGE, TIME, _IN_USE, tracks=tracks, note=note)


def _scraped(samples: Columns | None, name: str, scale: int = 1) -> list[Level]:
    """One for each replica that reports it."""
    if samples is None or name not in samples:
        return []
    order = np.argsort(samples["time_s"], kind="stable")
    known = samples.take(order[np.isfinite(samples[name][order])])
    replicas = (known.take(known["replica"] == replica) for replica in np.unique(known["replica"]))
    return [level(own["time_s"], np.rint(own[name] * scale)) for own in replicas]


def _usage_tracks(used: list[Level], caches: Level, owner: str, span: Span) -> list[Track]:
    """A request waits for the cache of its own replica, however empty the others are."""
    if caches.values.max() <= 1:
        return [peak_track("KV cache", used, span, BLUE, 100 / _FULL)]
    return [
        peak_track(f"mean of the {owner}s", [mean(used, caches)], span, GREY, 100 / _FULL),
        peak_track(f"fullest {owner}", used, span, BLUE, 100 / _FULL),
    ]
