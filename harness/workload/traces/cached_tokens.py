"""From a log's counts of cached tokens to prompts that repeat as much of earlier ones."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import replace

import numpy as np

from cbench.harness.arrays import Ints
from cbench.harness.formatting import percent
from cbench.harness.workload.segments import SegmentBuilder
from cbench.harness.workload.traces.rows import TraceRows

_RECENT_ROWS = 5000  # among which a row with no earlier turn finds the prompt that it repeats
_NOTABLE_LOSS = 0.01  # of all prompt tokens


def with_repeats(rows: TraceRows, cached: Ints, notes: list[str]) -> TraceRows:
    """A row repeats its session's last turn. If that is too short, it repeats the recent row that fits most closely."""
    prompts = rows.prompt_tokens.tolist()
    totals = (rows.prompt_tokens + (0 if rows.output_tokens is None else rows.output_tokens)).tolist()
    builder, last_turns = SegmentBuilder(), dict[int, int]()
    by_length, recent = list[tuple[int, int]](), deque[tuple[int, int]]()
    sessions = _sessions(rows)
    for row, (session, wanted) in enumerate(
        zip(sessions, np.minimum(cached, rows.prompt_tokens).tolist(), strict=True)
    ):
        source = last_turns.get(session)
        if wanted and by_length and (source is None or 2 * totals[source] < wanted):
            source = -by_length[min(bisect_left(by_length, (wanted, -row)), len(by_length) - 1)][1]
        repeated = 0 if source is None else min(wanted, prompts[source])
        # A server cannot be sent a part of its own response, so that is repeated whole or not at all.
        if source is not None and 2 * wanted > prompts[source] + totals[source] and totals[source] <= prompts[row]:
            repeated = totals[source]
        builder.add(prompts[row], source, repeated, is_shared=source is not None and sessions[source] != session)
        last_turns[session] = row
        insort(by_length, (totals[row], -row))
        recent.append((totals[row], -row))
        if len(recent) > _RECENT_ROWS:
            del by_length[bisect_left(by_length, recent.popleft())]
    segments = builder.finish()
    logged, kept = (float(tokens.sum() / rows.prompt_tokens.sum()) for tokens in (cached, segments.repeated_tokens))
    if logged - kept > _NOTABLE_LOSS:
        notes.append(
            f"{percent(logged)} of its prompt tokens were cached, and {percent(kept)} repeat in a replay; "
            "the others came from requests that it does not have"
        )
    return replace(rows, segments=segments, cached_tokens=None)


def _sessions(rows: TraceRows) -> list[int]:
    if rows.is_first_turn is not None:
        return rows.is_first_turn.cumsum().tolist()
    return rows.session_labels.ids.tolist() if rows.session_labels else list(range(len(rows)))
