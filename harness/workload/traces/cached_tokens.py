"""From a log's counts of cached tokens to prompts that repeat as much of earlier ones."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import replace

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.formatting import percent
from cbench.harness.workload.segments import SegmentBuilder
from cbench.harness.workload.spec.units import MAX_TOKENS
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.cells import read_lengths
from cbench.harness.workload.traces.columns import TraceTable
from cbench.harness.workload.traces.rows import TraceRows

_RECENT_ROWS = 5000  # among which a row with no earlier turn finds the prompt that it repeats
_NOTABLE_LOSS = 0.01  # of all prompt tokens
_MAX_FAULTY_SHARE = 0.1  # of the rows, for a count that is out of range to be a slip and not the log's way of counting


def read_cached_tokens(table: TraceTable, trace: TraceConfig, notes: list[str]) -> Floats | None:
    """Real prompts and hash_ids say for themselves what they repeat."""
    if "cached_tokens" not in table.columns:
        return None
    if role := next((role for role in ("prompt", "hash_ids") if role in table.columns), None):
        name, cached = (table.layout.columns[each][:40] for each in (role, "cached_tokens"))
        fix = f"; if it only names sessions, say so with --set trace.columns.session={name}" * (role == "prompt")
        what = "not used for reuse" if table.layout.counts_cache_apart else "not used"
        notes.append(f"{what}: {cached}, since the prompts come from the column {name}{fix}")
        return None
    return _counts(table, "cached_tokens", trace)


def whole_prompts(
    table: TraceTable, prompts: Floats, cached: Floats | None, trace: TraceConfig, notes: list[str]
) -> Floats:
    """Some logs count the tokens that were read from the cache, or written to it, apart from the prompt's others."""
    if table.layout.counts_cache_apart:
        roles = [role for role in ("cached_tokens", "cache_written") if role in table.columns]
        names = " + ".join(table.layout.columns[role].rpartition(".")[2] for role in ("input_length", *roles))
        notes.append(f"a prompt is {names}, as Anthropic's API counts")
        return prompts + sum(_counts(table, role, trace) for role in roles)
    if cached is not None and np.count_nonzero(cached > prompts) > _MAX_FAULTY_SHARE * np.count_nonzero(cached):
        notes.append(
            "it has more cached tokens than prompt tokens, so a prompt is their sum, as Anthropic's API counts"
        )
        return prompts + cached
    return prompts


def _counts(table: TraceTable, role: str, trace: TraceConfig) -> Floats:
    return np.nan_to_num(read_lengths(table, role, trace)).clip(0, MAX_TOKENS)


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
