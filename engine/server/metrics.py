"""Prometheus metrics, all derived from the step log and the requests' endings."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from cbench.engine.core.outputs import Finished, Step

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_STEP_COUNTERS = {
    "prefill_tokens": "Prompt and recomputed tokens run.",
    "decode_tokens": "Decode tokens run.",
    "draft_tokens": "Draft tokens tried.",
    "accepted_tokens": "Draft tokens accepted.",
    "preemptions": "Requests preempted.",
    "swaps": "Preemptions that swapped.",
    "swapped_bytes": "Bytes swapped, in both directions.",
    "evictions": "Blocks evicted from the prefix cache.",
}
_STEP_GAUGES = {
    "running": "Requests that hold a slot.",
    "waiting": "Requests queued, or preempted for recompute.",
    "swapped": "Requests in swap space.",
}


class Metrics:
    def __init__(self) -> None:
        self.kv_tokens = 1
        self._registry = registry = CollectorRegistry()
        self._counters = {
            name: Counter(f"cbench_{name}", text, registry=registry) for name, text in _STEP_COUNTERS.items()
        }
        self._gauges = {
            name: Gauge(f"cbench_requests_{name}", text, registry=registry) for name, text in _STEP_GAUGES.items()
        }
        self._kv_usage = Gauge("cbench_kv_usage_ratio", "Share of the KV cache that requests hold.", registry=registry)
        self._requests = Counter("cbench_requests", "Requests ended, by reason.", ["reason"], registry=registry)
        self._cached = Counter("cbench_cached_tokens", "Prompt tokens found in the prefix cache.", registry=registry)
        self._queue = Histogram("cbench_queue_seconds", "Arrival to first step.", buckets=_SECONDS, registry=registry)
        self._steps = Histogram("cbench_step_seconds", "Duration of a step.", buckets=_SECONDS, registry=registry)

    def count_step(self, step: Step) -> None:
        self._steps.observe(step.duration_s)
        self._kv_usage.set(step.kv_used_tokens / self.kv_tokens)
        for name, counter in self._counters.items():
            if amount := getattr(step, name):
                counter.inc(amount)
        for name, gauge in self._gauges.items():
            gauge.set(getattr(step, name))

    def count_request(self, finished: Finished) -> None:
        self._requests.labels(finished.reason).inc()
        self._cached.inc(finished.stats.cached_tokens)
        if finished.stats.queue_s is not None:
            self._queue.observe(finished.stats.queue_s)

    def go_idle(self) -> None:
        """No step comes to say that the last request has left."""
        for gauge in (*self._gauges.values(), self._kv_usage):
            gauge.set(0)

    def render(self) -> bytes:
        return generate_latest(self._registry)
