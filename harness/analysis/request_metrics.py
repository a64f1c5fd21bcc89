"""A run with each request's latencies and SLO verdict worked out. All other analysis starts from this."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cbench.harness.analysis.slo import Outcomes, Verdicts, check_requests
from cbench.harness.arrays import Floats, Mask
from cbench.harness.metrics import LATENCIES, REQUEST_LATENCIES, Timings
from cbench.harness.results.records import CLIENT_FAULT
from cbench.harness.results.run import Run


@dataclass(frozen=True)
class RequestMetrics:
    run: Run
    table: pd.DataFrame  # the run's requests, with a column such as ttft_s for each latency
    timings: Timings
    outcomes: Outcomes
    verdicts: Verdicts

    def __getitem__(self, column: str) -> Any:
        return self.table[column].to_numpy()

    @cached_property
    def all_rows(self) -> Mask:
        return np.ones(len(self.table), bool)

    @cached_property
    def has_slo(self) -> bool:
        return any(info.has_slo for info in self.run.info.classes.values())

    @cached_property
    def good(self) -> pd.Series:
        """As it is stored and exported: null for a request with no SLO."""
        return pd.Series(self.verdicts.good, dtype="boolean").where(self.verdicts.has_slo)

    def where(self, column: str, value: object) -> Mask:
        return _equals(self.table[column], value)

    def samples(self, name: str, rows: Mask) -> tuple[Floats, Mask]:
        """A latency for each request or each event, and which of them its percentiles cover."""
        latency = LATENCIES[name]
        covered = rows & self.outcomes.ok if latency.ok_only else rows
        if latency.per_event:
            values, covered = latency.formula(self.timings), np.repeat(covered, self.timings.num_events)
        else:
            values = self[f"{name}_s"]
        return values, covered & ~np.isnan(values)

    def latencies(self, name: str, rows: Mask) -> Floats:
        """In seconds, in order of arrival."""
        values, covered = self.samples(name, rows)
        return values[covered]

    def attainment(self, rows: Mask) -> float | None:
        counted = rows & self.verdicts.counted
        return float(self.verdicts.attained[counted].mean()) if counted.any() else None

    def goodput(self, rows: Mask) -> float | None:
        if span := self.goodput_span_s:
            return float((rows & self.verdicts.good).sum() / span)
        return 0.0 if rows.any() else None

    @cached_property
    def busy_s(self) -> float | None:
        """From the first measured arrival to the last measured token."""
        span = self.table["last_token_s"].max() - self.table["scheduled_s"].min()
        return float(span) if span > 0 else None

    @cached_property
    def goodput_span_s(self) -> float | None:
        info = self.run.info
        if info.offered_s is None:
            return self.busy_s
        offered_s = max(info.offered_s, float(self["scheduled_s"].max(initial=0)))  # later turns may come after
        return offered_s if info.status == "complete" else min(offered_s, info.ended_s or offered_s)


def request_metrics(run: Run) -> RequestMetrics:
    requests, events = run.requests, run.events

    def column(name: str) -> Floats:
        return requests[name].to_numpy(float)

    timings = Timings(
        scheduled_s=column("scheduled_s"),
        sent_s=column("sent_s"),
        first_answer_s=column("first_answer_s"),
        ended_s=column("ended_s"),
        output_tokens=column("output_tokens"),
        buffered=requests["buffered"].to_numpy(bool),
        queue_s=column("queue_s"),
        preemptions=column("preemptions"),
        preempted_s=column("preempted_s"),
        cancel_to_release_s=column("cancel_to_release_s"),
        event_times=events.times,
        event_tokens=events.tokens,
        event_starts=events.starts,
    )
    outcomes = Outcomes(
        ok=_equals(requests["outcome"], "ok"),
        cancelled=_equals(requests["outcome"], "cancelled"),
        unfinished=_equals(requests["outcome"], "unfinished"),
        client_fault=_equals(requests["code"], CLIENT_FAULT),
    )
    class_ids = pd.Index(list(run.info.classes)).get_indexer(requests["class"])
    verdicts = check_requests(timings, outcomes, list(run.info.classes.values()), class_ids)
    table = requests.assign(
        **{f"{name}_s": LATENCIES[name].formula(timings) for name in REQUEST_LATENCIES},
        send_lag_s=np.maximum(column("begun_s") - column("due_s"), 0),
        ok=outcomes.ok,
        good=verdicts.good,
        missed=verdicts.missed,
    )
    return RequestMetrics(run, table, timings, outcomes, verdicts)


def _equals(column: pd.Series, value: object) -> Mask:
    return np.asarray((column == value).to_numpy(bool, na_value=False))
