"""Running totals while a run goes on."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from cbench.harness.results.folder import ClassInfo
from cbench.harness.results.histograms import new_histogram
from cbench.harness.results.records import Record, RecordBatch

SLACK_S = 1e-9  # a latency that equals its limit keeps it, whatever the rounding


class Live:
    def __init__(self, classes: dict[str, ClassInfo], planned: int | None, span_s: float | None) -> None:
        self.classes, self.planned, self.span_s = classes, planned, span_s
        self.outcomes: Counter[str] = Counter()
        self.misses: Counter[str] = Counter()  # by class
        self.tokens = self.in_flight = 0
        self.now_s = self.heard_s = 0.0
        self.on_change: Callable[[], None] = lambda: None
        self._ttft = new_histogram()

    def add(self, batch: RecordBatch) -> None:
        self.now_s = max(self.now_s, batch.now_s)
        self.heard_s = max(self.heard_s, batch.heard_s or 0)
        self.in_flight = self.in_flight if batch.in_flight is None else batch.in_flight
        for record in batch.records:
            self.outcomes[record.outcome] += 1
            self.tokens += record.output_tokens
            if record.outcome == "ok":
                latencies = record_latencies(record)
                self._ttft.record_value(max(round(latencies["ttft"] * 1e6), 0))
                limits = self.classes[record.traffic_class].limits_s
                self.misses[record.traffic_class] += any(latencies[n] > limit + SLACK_S for n, limit in limits.items())
            elif record.outcome not in ("cancelled", "unfinished"):
                self.misses[record.traffic_class] += 1
        self.on_change()

    def ttft_ms(self, percentile: float) -> float | None:
        return self._ttft.get_value_at_percentile(percentile) / 1e3 if self.outcomes["ok"] else None


def record_latencies(record: Record) -> dict[str, float]:
    """For a record that has events. What is undefined is NaN."""
    times = np.frombuffer(record.event_times)
    first, last = float(times[0]), float(times[-1])
    later_tokens = record.output_tokens - int(np.frombuffer(record.event_tokens, np.int32)[0])
    return {
        "ttft": first - record.scheduled_s,
        "tpot": (last - first) / later_tokens if len(times) > 1 and later_tokens > 0 else np.nan,
        "max_itl": float((times[1:] - times[:-1]).max()) if len(times) > 1 else np.nan,
        "e2e": last - record.scheduled_s,
    }
