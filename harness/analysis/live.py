"""Running totals while a run goes on. Nothing here imports pandas, which would delay the first request."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from cbench.harness.analysis.slo import Outcomes, check_requests
from cbench.harness.arrays import Floats
from cbench.harness.metrics import LATENCIES, Timings
from cbench.harness.results.folder import ClassInfo
from cbench.harness.results.histograms import add_seconds, new_histogram
from cbench.harness.results.records import CLIENT_FAULT, Record, RecordBatch

_MAX_PENDING, _MAX_PENDING_S = 2000, 0.5  # records are checked in groups, which keeps NumPy's overhead off the client


class LiveMetrics:
    def __init__(
        self, classes: dict[str, ClassInfo], planned: int | None, span_s: float | None, latency: str = "ttft"
    ) -> None:
        self.latency = LATENCIES[latency]  # the one that is shown
        self.classes, self.planned, self.span_s = classes, planned, span_s
        self.outcomes: Counter[str] = Counter()
        self.misses: Counter[str] = Counter()  # by class
        self.planned_by_class: dict[str, int] = {}
        self.tokens = self.in_flight = 0
        self.now_s = self.heard_s = 0.0
        self.on_change: Callable[[], None] = lambda: None
        self._class_ids = {name: index for index, name in enumerate(classes)}
        self._histogram = new_histogram()
        self._pending: list[Record] = []
        self._checked_s = 0.0

    def add(self, batch: RecordBatch) -> None:
        self.now_s = max(self.now_s, batch.now_s)
        self.heard_s = max(self.heard_s, batch.heard_s or 0)
        if batch.in_flight is not None:
            self.in_flight = batch.in_flight
        for record in batch.records:
            self.outcomes[record.outcome] += 1
            self.tokens += record.output_tokens
        self._pending += batch.records
        if len(self._pending) >= _MAX_PENDING or (self._pending and self.now_s - self._checked_s >= _MAX_PENDING_S):
            self._check_pending()
        self.on_change()

    def latency_ms(self, percentile: float) -> float | None:
        histogram = self._histogram
        return histogram.get_value_at_percentile(percentile) / 1e3 if histogram.get_total_count() else None

    def _check_pending(self) -> None:
        records, self._pending, self._checked_s = self._pending, [], self.now_s
        timings, outcome = record_timings(records), np.array([record.outcome for record in records])
        client_fault = np.array([record.code == CLIENT_FAULT for record in records])
        outcomes = Outcomes(outcome == "ok", outcome == "cancelled", outcome == "unfinished", client_fault)
        class_ids = np.array([self._class_ids[record.traffic_class] for record in records])
        verdicts = check_requests(timings, outcomes, list(self.classes.values()), class_ids)
        self.misses.update(records[row].traffic_class for row in np.flatnonzero(verdicts.missed))
        values = self.latency.formula(timings)
        add_seconds(self._histogram, values[outcomes.ok & ~np.isnan(values)])


def record_timings(records: Sequence[Record]) -> Timings:
    def column(name: str) -> Floats:
        return np.array([getattr(record, name) for record in records], float)

    def server_column(name: str) -> Floats:
        return np.array([record.server_stats and getattr(record.server_stats, name) for record in records], float)

    return Timings(
        scheduled_s=column("scheduled_s"),
        sent_s=column("sent_s"),
        first_answer_s=column("first_answer_s"),
        ended_s=column("ended_s"),
        output_tokens=column("output_tokens"),
        buffered=np.array([record.buffered for record in records], bool),
        queue_s=server_column("queue_s"),
        preemptions=server_column("preemptions"),
        preempted_s=server_column("preempted_s"),
        cancel_to_release_s=server_column("cancel_to_release_s"),
        decode_queue_s=server_column("decode_queue_s"),
        transfer_s=server_column("transfer_s"),
        event_times=np.frombuffer(b"".join(record.event_times for record in records)),
        event_tokens=np.frombuffer(b"".join(record.event_tokens for record in records), np.int32),
        event_starts=np.cumsum([0, *(len(record.event_times) // 8 for record in records)]),
    )
