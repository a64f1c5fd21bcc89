"""A run with each request's latencies worked out and held against its limits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbench.harness.analysis.live import SLACK_S
from cbench.harness.arrays import Floats
from cbench.harness.results.records import CLIENT_FAULT
from cbench.harness.results.run import Events, Run
from cbench.harness.workload.spec.slo import LIMITS

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class RequestMetrics:
    run: Run
    table: pd.DataFrame  # the run's requests, with the columns that `judge` adds
    gaps: Floats  # before each event; NaN before a request's first

    def __getitem__(self, column: str) -> Any:
        return self.table[column].to_numpy()

    @cached_property
    def everyone(self) -> Mask:
        return np.ones(len(self.table), bool)

    @cached_property
    def has_slo(self) -> bool:
        return any(own.limits_s for own in self.run.info.classes.values())

    def where(self, column: str, value: object) -> Mask:
        return np.asarray((self.table[column] == value).to_numpy(bool, na_value=False))

    def latencies(self, name: str, rows: Mask) -> Floats:
        """In seconds, over the requests that the metric covers."""
        if name == "itl":
            is_gap = np.repeat(rows & self["ok"], self.run.events.counts)
            return self.gaps[is_gap & ~np.isnan(self.gaps)]
        covered = {"cancel_to_release": rows, "preempted": rows & self["ok"] & (self["preemptions"] > 0)}
        values: Floats = self[f"{name}_s"][covered.get(name, rows & self["ok"])]
        return values[~np.isnan(values)]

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


def judge(run: Run) -> RequestMetrics:
    table, events = run.requests.copy(), run.events
    gaps = _gaps(events)
    scheduled, first, last = table["scheduled_s"], table["first_token_s"], table["last_token_s"]
    later_tokens = table["output_tokens"] - events.at(events.tokens, events.starts[:-1])
    longest = np.full(len(table), np.nan)
    if len(gaps):
        longest[events.counts > 0] = np.fmax.reduceat(gaps, events.starts[:-1][events.counts > 0])
    table["ttft_s"], table["e2e_s"], table["max_itl_s"] = first - scheduled, last - scheduled, longest
    table["tpot_s"] = ((last - first) / later_tokens).where((events.counts > 1) & (later_tokens > 0))
    table["ttft_from_send_s"], table["first_answer_s"] = first - table["sent_s"], table["first_answer_s"] - scheduled
    table["send_lag_s"] = (table["begun_s"] - table["due_s"]).clip(lower=0)
    table["ok"] = ok = table["outcome"] == "ok"

    # A request that was cut short has broken a limit if it had already waited past it.
    cut_short = table["outcome"].isin(["cancelled", "unfinished"])
    waited = (table["ended_s"] - scheduled).where(cut_short)
    so_far = {
        "ttft": table["ttft_s"].fillna(waited),
        "tpot": table["tpot_s"],
        "max_itl": np.fmax(longest, (table["ended_s"] - last).where(cut_short)),
        "e2e": waited.fillna(table["e2e_s"]),
    }
    for name in LIMITS:
        limits = {own: info.limits_s.get(name, np.inf) for own, info in run.info.classes.items()}
        table[f"{name}_limit_s"] = table["class"].map(limits).astype(float)
        table[f"broke_{name}"] = so_far[name] > table[f"{name}_limit_s"] + SLACK_S
    broke = table[[f"broke_{name}" for name in LIMITS]].any(axis=1)
    table["good"] = ok & ~broke
    table["attained"] = table["good"] | ((table["outcome"] == "cancelled") & ~broke)
    table["counted"] = ((table["outcome"] != "unfinished") | broke) & ~table["code"].isin([CLIENT_FAULT])
    return RequestMetrics(run, table, gaps)


def _gaps(events: Events) -> Floats:
    gaps = np.empty(len(events.times))
    np.subtract(events.times[1:], events.times[:-1], out=gaps[1:])
    gaps[events.starts[:-1][events.counts > 0]] = np.nan
    return gaps
