"""What the server exposes about the engine: Prometheus metrics, and the log of its latest steps."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from cbench.engine.core.outputs import Step, as_columns
from cbench.engine.core.request import RequestStats

MAX_LOGGED_STEPS = 100_000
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
    "running": "Requests running.",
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
        self._offloaded = Counter("cbench_offloaded_tokens", "Those that came from host memory.", registry=registry)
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

    def count_request(self, reason: str, stats: RequestStats) -> None:
        self._requests.labels(reason).inc()
        self._cached.inc(stats.cached_tokens)
        self._offloaded.inc(stats.offloaded_tokens)
        if stats.queue_s is not None:
            self._queue.observe(stats.queue_s)

    def reset_gauges(self) -> None:
        """For an idle engine, which runs no step that would update them."""
        for gauge in (*self._gauges.values(), self._kv_usage):
            gauge.set(0)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class StepLogPage(Struct):
    cursor: int
    lost: int  # entries that were dropped before this poll
    now_s: float
    steps: Mapping[str, Sequence[object]]  # a column for each field of Step
    cancelled: dict[str, RequestStats]


class StepLog:
    """The latest steps, for a client that polls with a cursor.

    It also holds the stats of requests whose client disconnected, since no response can carry those.
    """

    def __init__(self) -> None:
        self._entries: deque[Step | tuple[str, RequestStats]] = deque(maxlen=MAX_LOGGED_STEPS)
        self._cursor = 0

    def add_step(self, step: Step) -> None:
        self._entries.append(step)
        self._cursor += 1

    def add_cancelled(self, client_id: str, stats: RequestStats) -> None:
        self._entries.append((client_id, stats))
        self._cursor += 1

    def after(self, cursor: int) -> StepLogPage:
        wanted = max(self._cursor - cursor, 0)
        entries = list(islice(reversed(self._entries), wanted))[::-1]
        return StepLogPage(
            cursor=self._cursor,
            lost=wanted - len(entries),
            now_s=time.monotonic(),
            steps=as_columns([entry for entry in entries if isinstance(entry, Step)]),
            cancelled=dict(entry for entry in entries if isinstance(entry, tuple)),
        )
