"""The table of metrics. Summaries, intervals, SLOs, comparisons, exports and reports are all built from it."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct

from cbench.harness.arrays import Floats, Ints, Mask

PERCENTILES = {"p50": 50, "p95": 95, "p99": 99}


class Timings(Struct, frozen=True, dict=True):
    """What the formulas read: one value for each request, in seconds, and NaN where it is unknown."""

    scheduled_s: Floats
    sent_s: Floats
    first_answer_s: Floats
    ended_s: Floats
    output_tokens: Floats
    buffered: Mask  # its tokens arrived together, so the times between them mean nothing
    # As the server reports them.
    queue_s: Floats
    preemptions: Floats
    preempted_s: Floats
    cancel_to_release_s: Floats
    decode_queue_s: Floats
    transfer_s: Floats
    # All token-bearing events, end to end. Request i has those from event_starts[i] to event_starts[i + 1].
    event_times: Floats
    event_tokens: Ints
    event_starts: Ints
    generates: bool = True  # an embedding is one event with no tokens
    thinned_max_itl_s: Floats | None = None  # of the requests of which only the first and last events were kept

    @cached_property
    def num_events(self) -> Ints:
        return np.diff(self.event_starts)

    @cached_property
    def first_token_s(self) -> Floats:
        return self._per_request(self.event_times[self._first_events])

    @cached_property
    def first_output_s(self) -> Floats:
        return self.first_token_s if self.generates else np.full(len(self.scheduled_s), np.nan)

    @cached_property
    def last_token_s(self) -> Floats:
        return self._per_request(self.event_times[self.event_starts[1:][self.num_events > 0] - 1])

    @cached_property
    def decode_tokens(self) -> Floats:
        """Output tokens after the first event. NaN for a response that came in one event or was buffered."""
        tokens = self.output_tokens - self._per_request(self.event_tokens[self._first_events])
        return np.where((self.num_events > 1) & (tokens > 0) & ~self.buffered, tokens, np.nan)

    @cached_property
    def gaps_s(self) -> Floats:
        """The gap before each event. NaN before a request's first, and in a buffered or thinned response."""
        gaps = np.empty(len(self.event_times))
        np.subtract(self.event_times[1:], self.event_times[:-1], out=gaps[1:])
        gaps[self._first_events] = np.nan
        unknown = self.buffered if self.thinned_max_itl_s is None else self.buffered | ~np.isnan(self.thinned_max_itl_s)
        if unknown.any():
            gaps[np.repeat(unknown, self.num_events)] = np.nan
        return gaps

    @cached_property
    def max_gap_s(self) -> Floats:
        longest = self._per_request(np.fmax.reduceat(self.gaps_s, self._first_events))
        return longest if self.thinned_max_itl_s is None else np.fmax(longest, self.thinned_max_itl_s)

    def sum_by_request(self, per_event: Ints) -> Floats:
        return np.nan_to_num(self._per_request(np.add.reduceat(per_event, self._first_events, dtype=per_event.dtype)))

    @cached_property
    def _first_events(self) -> Ints:
        return self.event_starts[:-1][self.num_events > 0]

    def _per_request(self, values: Floats | Ints) -> Floats:
        """Spreads values of the requests that have events over all requests."""
        spread = np.full(len(self.num_events), np.nan)
        spread[self.num_events > 0] = values
        return spread


Formula = Callable[[Timings], Floats]


class Latency(Struct, frozen=True):
    """A latency in seconds. Lower is better."""

    name: str
    label: str
    formula: Formula
    headline: bool = True  # it has confidence intervals, and is shown in every table, chart and comparison
    per_event: bool = False  # the formula gives a value for each event, and percentiles pool them
    ok_only: bool = True  # percentiles cover only the requests that succeeded
    includes_queue: bool = False  # it grows without bound under overload
    needs_streaming: bool = False  # a buffered response has no value, and misses any limit on it
    is_owed: bool = False  # a whole response that has no value misses any limit on it
    min_limit_s: float | None = None  # an SLO can limit it; a relative limit below this would measure jitter
    lower_bound: Formula | None = None  # for a request that was cut short; by default the formula


_LATENCIES = (
    Latency("queue", "Queue time", lambda t: t.queue_s, includes_queue=True),
    Latency(
        "ttft",
        "TTFT",
        lambda t: t.first_output_s - t.scheduled_s,
        includes_queue=True,
        min_limit_s=0.02,
        lower_bound=lambda t: np.fmin(t.first_token_s, t.ended_s) - t.scheduled_s,
    ),
    Latency("ttft_from_send", "TTFT from send", lambda t: t.first_output_s - t.sent_s, headline=False),
    Latency(
        "first_answer",
        "First answer",
        lambda t: t.first_answer_s - t.scheduled_s,
        headline=False,
        includes_queue=True,
        is_owed=True,
        min_limit_s=0.02,
        lower_bound=lambda t: np.fmin(t.first_answer_s, t.ended_s) - t.scheduled_s,
    ),
    Latency("itl", "ITL", lambda t: t.gaps_s, per_event=True, needs_streaming=True, min_limit_s=0.002),
    Latency(
        "tpot",
        "TPOT",
        lambda t: (t.last_token_s - t.first_token_s) / t.decode_tokens,
        needs_streaming=True,
        min_limit_s=0.002,
    ),
    Latency(
        "max_itl",
        "Max ITL",
        lambda t: t.max_gap_s,
        headline=False,
        needs_streaming=True,
        min_limit_s=0.02,
        lower_bound=lambda t: np.fmax(t.max_gap_s, t.ended_s - t.last_token_s),
    ),
    Latency(
        "e2e",
        "E2E",
        lambda t: t.last_token_s - t.scheduled_s,
        includes_queue=True,
        min_limit_s=0.05,
        lower_bound=lambda t: np.fmax(t.last_token_s, t.ended_s) - t.scheduled_s,
    ),
    Latency(
        "preempted", "Time preempted", lambda t: np.where(t.preemptions > 0, t.preempted_s, np.nan), headline=False
    ),
    Latency("cancel_to_release", "Cancel to release", lambda t: t.cancel_to_release_s, headline=False, ok_only=False),
    Latency("decode_queue", "Queue time for the decode pool", lambda t: t.decode_queue_s, headline=False),
    Latency("transfer", "KV transfer", lambda t: t.transfer_s, headline=False),
)
LATENCIES = {latency.name: latency for latency in _LATENCIES}
HEADLINE_LATENCIES = tuple(name for name, latency in LATENCIES.items() if latency.headline)
COMPARED_LATENCIES = tuple(name for name in LATENCIES if name in (*HEADLINE_LATENCIES, "first_answer"))
REQUEST_LATENCIES = tuple(name for name, latency in LATENCIES.items() if not latency.per_event)
OUTPUT_LATENCIES = ("ttft", "ttft_from_send", "first_answer", "itl", "tpot", "max_itl")  # embeddings have none
# What an SLO can limit: at a percentile, and for each request.
PERCENTILE_LIMITS = tuple(name for name, latency in LATENCIES.items() if latency.min_limit_s)
REQUEST_LIMITS = tuple(name for name in PERCENTILE_LIMITS if name in REQUEST_LATENCIES)


class Metric(Struct, frozen=True):
    """One number of a run, as `intervals` and `compare` name it."""

    name: str
    label: str
    unit: Literal["ms", "per_s", "fraction"]
    higher_is_better: bool


def percentile_name(latency: str, percentile: str) -> str:
    return f"{latency}_{percentile}_ms"


_METRICS = (
    *(
        Metric(percentile_name(name, percentile), f"{LATENCIES[name].label} {percentile}", "ms", False)
        for name in COMPARED_LATENCIES
        for percentile in PERCENTILES
    ),
    Metric("requests_per_s", "requests/s", "per_s", True),
    Metric("output_tokens_per_s", "output tokens/s", "per_s", True),
    Metric("prompt_tokens_per_s", "prompt tokens/s", "per_s", True),  # in place of that, for embeddings
    Metric("goodput_per_s", "goodput", "per_s", True),
    Metric("attainment", "attainment", "fraction", True),
)
METRICS = {metric.name: metric for metric in _METRICS}
