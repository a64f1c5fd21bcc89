"""Describes a trace's sessions by the keys under `turns`: their growth, pauses, sub-agents and reuse."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cbench.harness.arrays import Mask
from cbench.harness.workload.call_tree import CallTree
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.stats import new_tokens, schedule_stats
from cbench.harness.workload.traces.quantiles import length_quantiles, pause_quantiles

_COMPACTED = 0.5  # of a context; a turn that keeps less begins a new one
_MIN_EDITED = 0.002
_LIMITS, _MAX_EXCESS = 31, 1.02  # the values of compact_at that are tried, and how much longer the mean prompt may be


def recorded_sessions(stream: RequestStream) -> RequestStream | None:
    """The stream with a call tree, and with each session's turns together. None if it has no sessions."""
    if labels := stream.session_labels:
        assert stream.arrivals is not None
        _, firsts, places = np.unique(labels.ids, return_index=True, return_inverse=True)
        order = np.argsort(firsts[places], kind="stable")
        starts, times = np.append(0, np.bincount(places)[firsts.argsort()].cumsum()), stream.arrivals[order]
        timing: dict[str, Any] = {"arrivals": times[starts[:-1]], "think_s": np.diff(times, prepend=0).clip(0)}
        grouped = replace(stream.take_sessions(order)[0], session_labels=None, adds_history=False, **timing)
        return replace(grouped, session_starts=starts, tree=CallTree.linear(starts))
    if stream.session_starts is None:
        return None
    return stream if stream.tree else replace(stream, tree=CallTree.linear(stream.session_starts))


def fit_turns(stream: RequestStream, draw: Callable[[dict[str, object]], Schedule]) -> dict[str, object]:
    """A class's keys. `draw` gives a schedule for such keys, whose reuse shows how many turns must be edited."""
    tree, starts, think_s = stream.tree, stream.session_starts, stream.think_s
    assert tree and starts is not None and think_s is not None
    totals, outputs, rows = stream.total_prompt_tokens(), stream.output_tokens, np.arange(starts[-1])
    earlier, is_main, is_first = rows - tree.continues, tree.agents == 0, tree.continues == 0
    history, repeated = totals[earlier] + outputs[earlier], totals - new_tokens(stream)
    is_compacted = ~is_first & (totals < _COMPACTED * history)

    def lengths(agents: Mask) -> dict[str, Any]:
        """A prefix is what the first turns of most of them repeat."""
        first, later = agents & is_first, agents & ~is_first & ~is_compacted
        prefix = int(np.median(repeated[first])) if first.any() else 0
        keys = {
            "prefix": prefix,
            "first_prompt_tokens": first.any() and length_quantiles((totals[first] - prefix).clip(1)),
            "prompt_tokens": length_quantiles((totals - history)[later].clip(1)) if later.any() else 1,
            "output_tokens": length_quantiles(outputs[agents]),
            "think": later.any() and pause_quantiles(think_s[later]),
        }
        return {name: value for name, value in keys.items() if value}

    keys = lengths(is_main if is_main.any() else ~is_main)
    turns: dict[str, Any] = {"count": length_quantiles(np.add.reduceat(is_main, starts[:-1], dtype=np.int64).clip(1))}
    turns |= {name: keys.pop(name) for name in ("think", "first_prompt_tokens") if name in keys}
    if is_main.any() and not is_main.all():
        turns["subagents"] = _subagents(stream, tree) | lengths(~is_main)
    keys["turns"] = turns

    # A turn's growth is drawn without regard to its context's length, so a limit has to keep the mean prompt right.
    def is_too_long(limit: int) -> bool:
        drawn = draw(keys | {"turns": turns | {"compact_at": limit}})
        return bool(drawn.lengths()[0].mean() > _MAX_EXCESS * totals.mean())

    limits = np.geomspace(np.percentile(totals + outputs, 90), (totals + outputs).max(), _LIMITS).round().astype(int)
    turns["compact_at"] = int(limits[max(bisect_left(limits.tolist(), True, key=is_too_long) - 1, 0)])

    def reuse(edited: float) -> float:
        return schedule_stats(draw(keys | {"turns": turns | {"edited": edited}})).prefix_reuse

    most, least = reuse(0), reuse(1)
    wanted = schedule_stats(Schedule([stream], None)).prefix_reuse
    if (edited := min((most - wanted) / max(most - least, 1e-9), 1)) > _MIN_EDITED:
        turns["edited"] = round(edited, 3)
    return keys


def _subagents(stream: RequestStream, tree: CallTree) -> dict[str, Any]:
    assert stream.session_starts is not None
    sessions = np.repeat(np.arange(stream.sessions), np.diff(stream.session_starts))
    sub_rows, main_rows = np.flatnonzero(tree.agents), np.flatnonzero(tree.agents == 0)
    names = sessions[sub_rows] * (tree.agents.max() + 1) + tree.agents[sub_rows]
    _, firsts, turns = np.unique(names, return_index=True, return_counts=True)
    started = np.unique(np.searchsorted(main_rows, sub_rows[firsts]), return_counts=True)[1]  # by the turn before
    share = min(float(f"{len(started) / len(main_rows):.3g}"), 1.0)
    return {"share": share, "count": length_quantiles(started), "turns": length_quantiles(turns)}


def session_statistics(schedule: Schedule) -> dict[str, float]:
    stats, stream = schedule_stats(schedule), schedule.measured[0]
    assert stream.tree and stream.think_s is not None
    count, pauses_s = len(stream.prompt_tokens), stream.think_s[stream.tree.wait_counts > 0]
    lengths = {"prompt": stats.prompt_tokens, "output": stats.output_tokens}
    return {
        "requests in a session": count / stream.sessions,
        "sub-agents' requests, %": 100 * stats.subagent_requests / count,
        "prefix reuse, %": 100 * stats.prefix_reuse,
        **{f"pause p{p}, s": float(np.percentile(pauses_s, p)) if len(pauses_s) else 0.0 for p in (50, 95)},
        **{f"{side} {name}": getattr(lengths[side], name) for side in lengths for name in ("p50", "p95", "mean")},
    }
