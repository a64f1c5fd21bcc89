"""A run with each request's latencies and SLO verdict worked out. All other analysis starts from this."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from cbench.harness.analysis.slo import Outcomes, Verdicts, check_requests
from cbench.harness.analysis.statistics import Series
from cbench.harness.arrays import Floats, Ints, Mask, encode_texts, is_given, known
from cbench.harness.metrics import LATENCIES, OUTPUT_LATENCIES, REQUEST_LATENCIES, Timings
from cbench.harness.results.columns import Columns
from cbench.harness.results.records import CLIENT_FAULT
from cbench.harness.results.run import Run

_Result = TypeVar("_Result")


class RequestMetrics(Struct, frozen=True, dict=True):
    run: Run
    table: Columns  # the run's requests, with a column such as ttft_s for each latency
    class_ids: Ints  # each request's place among the run's classes
    timings: Timings
    outcomes: Outcomes
    verdicts: Verdicts

    def __getitem__(self, column: str) -> Any:
        return self.table[column]

    @cached_property
    def all_rows(self) -> Mask:
        return np.ones(len(self.table), bool)

    @cached_property
    def has_slo(self) -> bool:
        return any(info.has_slo for info in self.run.info.classes.values())

    @cached_property
    def has_models(self) -> bool:
        return bool(is_given(self["model"]).any())

    def has_own(self, latency: str) -> bool:
        """False for one that does not exist, and for a first answer that has no limit and is always the first token."""
        if latency == "first_answer" and not np.isfinite(self.verdicts.limits_s[latency]).any():
            ok = self.outcomes.ok
            return self.timings.generates and not np.array_equal(self["first_answer_s"][ok], self["ttft_s"][ok])
        return self.timings.generates or latency not in OUTPUT_LATENCIES

    def where(self, column: str, value: object) -> Mask:
        if column == "class":  # numbers compare many times faster than texts
            return self.class_ids == list(self.run.info.classes).index(str(value))
        return self[column] == value

    def latencies(self, name: str, rows: Mask) -> Floats:
        """The values that a latency's percentiles cover, for each request or each event: in seconds, by arrival."""
        latency = LATENCIES[name]
        covered = rows & self.outcomes.ok if latency.ok_only else rows
        if not latency.per_event:
            return known(self[f"{name}_s"][covered])
        values = latency.formula(self.timings)
        return known(values if covered.all() else values[np.repeat(covered, self.timings.num_events)])

    def series(self, name: str, rows: Mask) -> Series:
        """The same values. Those of the whole run are kept, so that millions of gaps are sorted only once."""
        if not rows.all():
            return Series(self.latencies(name, rows))
        return self.once(name, lambda: Series(self.latencies(name, rows)))

    def once(self, key: str, compute: Callable[[], _Result]) -> _Result:
        """For what both the summary and the report need."""
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    @cached_property
    def _computed(self) -> dict[str, Any]:
        return {}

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
        span = known(self["last_token_s"]).max(initial=-np.inf) - self["scheduled_s"].min(initial=np.inf)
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
        return requests[name].astype(float, copy=False)

    timings = Timings(
        scheduled_s=column("scheduled_s"),
        sent_s=column("sent_s"),
        first_answer_s=column("first_answer_s"),
        ended_s=column("ended_s"),
        output_tokens=column("output_tokens"),
        buffered=requests["buffered"],
        queue_s=column("queue_s"),
        preemptions=column("preemptions"),
        preempted_s=column("preempted_s"),
        cancel_to_release_s=column("cancel_to_release_s"),
        decode_queue_s=column("decode_queue_s"),
        transfer_s=column("transfer_s"),
        event_times=events.times,
        event_tokens=events.tokens,
        event_starts=events.starts,
        generates=run.info.config.target.generates,
        thinned_max_itl_s=column("thinned_max_itl_s"),
    )
    outcomes = Outcomes(
        ok=requests["outcome"] == "ok",
        cancelled=requests["outcome"] == "cancelled",
        unfinished=requests["outcome"] == "unfinished",
        client_fault=requests["code"] == CLIENT_FAULT,
    )
    names, places = encode_texts(requests["class"])
    class_ids = np.array([list(run.info.classes).index(name) for name in names], int)[places]
    verdicts = check_requests(timings, outcomes, list(run.info.classes.values()), class_ids)
    table = requests.assign(
        **{f"{name}_s": LATENCIES[name].formula(timings) for name in REQUEST_LATENCIES},
        send_lag_s=np.maximum(column("begun_s") - column("due_s"), 0),
        ok=outcomes.ok,
        good=verdicts.good,
        missed=verdicts.missed,
    )
    return RequestMetrics(run, table, class_ids, timings, outcomes, verdicts)
