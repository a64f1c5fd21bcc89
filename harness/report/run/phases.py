"""Each request's life as consecutive phases, for the timeline and the Perfetto trace."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints, is_given

PHASES = (
    "in the client",
    "queued",
    "queued or prefill",
    "prefill",
    "queued for decode",
    "KV transfer",
    "decode",
    "preempted",
    "refused",
    "failed",
)
_CLIENT, _QUEUED, _QUEUED_OR_PREFILL, _PREFILL, _FOR_DECODE, _TRANSFER, _DECODE, _PREEMPTED, _REFUSED, _FAILED = range(
    10
)


class Phases(NamedTuple):
    """Sorted by request, then by time. A phase starts where the one before it ends, or at the request's arrival."""

    row: Ints
    phase: Ints  # a place in PHASES
    end_s: Floats


def request_phases(metrics: RequestMetrics) -> Phases:
    timings, count = metrics.timings, len(metrics.table)
    ended = np.where(metrics.outcomes.ok, timings.last_token_s, np.fmax(timings.ended_s, timings.last_token_s))
    ended = np.fmax(ended, timings.scheduled_s)
    has_tokens, has_queue_time = timings.num_events > 0, ~np.isnan(timings.queue_s)
    refused, failed = metrics.where("outcome", "rejected"), metrics.outcomes.failed | metrics.outcomes.client_fault
    first = np.fmin(timings.first_token_s, ended)
    sent = np.fmin(timings.sent_s, first)
    # A request that failed before it started has no phase but its failure.
    started = np.where(failed & ~has_tokens & ~has_queue_time, sent, np.fmin(sent + timings.queue_s, first))
    first = np.where(failed & ~has_tokens & ~has_queue_time, sent, first)
    admitted = np.maximum(first - np.nan_to_num(timings.transfer_s), started)  # to the decode pool
    never_started = ~has_tokens & (metrics.run.steps is not None)
    columns: list[tuple[int | Ints, Floats]] = [
        (_CLIENT, sent),
        (np.where(has_queue_time | never_started, _QUEUED, _QUEUED_OR_PREFILL), started),
        (_PREFILL, np.maximum(admitted - np.nan_to_num(timings.decode_queue_s), started)),
        (_FOR_DECODE, admitted),
        (_TRANSFER, first),
        (_DECODE, np.where(failed, np.fmax(timings.last_token_s, first), ended)),
        (np.where(refused, _REFUSED, _FAILED), ended),
    ]
    kinds = np.column_stack([np.broadcast_to(kind, count) for kind, _ in columns])
    ends = np.column_stack([end for _, end in columns])
    is_kept = np.diff(ends, axis=1, prepend=timings.scheduled_s[:, None]) > 0
    is_kept[:, -1] = failed  # even if it took no time

    split: list[tuple[int, int, float]] = []
    preempted_at, resumed_at = metrics["preempted_at_s"], metrics["resumed_at_s"]
    for row in np.flatnonzero(timings.preemptions > 0).tolist():
        if preempted_at[row] is None:
            spans = _longest_gaps(metrics, row)
        else:
            resumes = [*(() if resumed_at[row] is None else resumed_at[row]), *[np.inf] * len(preempted_at[row])]
            spans = [
                (sent[row] + start, sent[row] + end) for start, end in zip(preempted_at[row], resumes, strict=False)
            ]
        plain = list(zip(kinds[row, is_kept[row]].tolist(), ends[row, is_kept[row]].tolist(), strict=True))
        split += [(row, *phase) for phase in _with_preemptions(plain, spans, float(ends[row, -2]))]
        is_kept[row] = False
    extra = np.array(split).reshape(-1, 3).T
    rows = np.concatenate([np.nonzero(is_kept)[0], extra[0]]).astype(np.int64)
    order = np.argsort(rows, kind="stable")
    all_kinds = np.concatenate([kinds[is_kept], extra[1]]).astype(np.int64)
    return Phases(rows[order], all_kinds[order], np.concatenate([ends[is_kept], extra[2]])[order])


def has_inferred_preemptions(metrics: RequestMetrics) -> bool:
    return not is_given(metrics["preempted_at_s"][metrics.timings.preemptions > 0]).all()


def _longest_gaps(metrics: RequestMetrics, row: int) -> list[tuple[float, float]]:
    """Where only the number of a request's preemptions was stored, they are placed in its longest gaps."""
    timings = metrics.timings
    times = timings.event_times[timings.event_starts[row] : timings.event_starts[row + 1]]
    longest = np.sort(np.argsort(-np.diff(times))[: int(timings.preemptions[row])])
    return [(times[gap], times[gap + 1]) for gap in longest]


def _with_preemptions(
    phases: list[tuple[int, float]], spans: list[tuple[float, float]], last_s: float
) -> Iterator[tuple[int, float]]:
    """Lays the spans over the phases. Each yields one phase, though it may take no time."""
    cursor = -np.inf
    next_starts = [start for start, _ in spans[1:]] + [last_s]
    for (start, end), next_start in zip(spans, next_starts, strict=False):
        start = min(start, last_s)
        for kind, phase_end in phases:
            if min(phase_end, start) > cursor:
                cursor = min(phase_end, start)
                yield kind, cursor
        cursor = max(cursor, min(end, next_start, last_s))
        yield _PREEMPTED, cursor
    yield from ((kind, end) for kind, end in phases if end > cursor or kind in (_REFUSED, _FAILED))
