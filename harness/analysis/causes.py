"""Why requests missed: each miss's time, split by what the engine's step log says it was spent on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from cbench.harness.analysis.advice import CAUSES, advise
from cbench.harness.analysis.engine_figures import CACHE_REFUSALS
from cbench.harness.analysis.judged import RequestMetrics
from cbench.harness.arrays import Floats

Meter = Callable[[Floats, Floats], Floats]  # how much of something lies between two times
_BLOCKERS = ("slot", "budget", "kv", "group")


def rank_causes(judged: RequestMetrics) -> list[dict[str, Any]] | None:
    """Every miss has the same weight, shared among its causes by their time. None without a step log."""
    if judged.run.steps is None or not len(judged.run.steps) or not judged.has_slo:
        return None
    seconds = split_misses(judged)
    shares = seconds.div(seconds.sum(axis=1), axis=0).fillna(0)
    ranked = shares.mean().sort_values(ascending=False) if len(shares) else pd.Series()
    return [
        {
            "cause": cause,
            "label": CAUSES[cause],
            "share": float(share),
            "seconds": float(seconds[cause].sum()),
            "requests": int((shares.idxmax(axis=1) == cause).sum()),
            **advise(cause, judged),
        }
        for cause, share in ranked.items()
        if share >= 0.005
    ]


def split_misses(judged: RequestMetrics) -> pd.DataFrame:
    """A row for each miss, holding the seconds of only those phases that its broken limits cover."""
    misses = judged.table[judged["counted"] & ~judged["attained"]]
    meters = _meters(judged.run.steps)
    is_baseline = judged.run.info.contract["engine_options"]["batching"] != "continuous"
    first, last = misses["first_token_s"].to_numpy(), misses["last_token_s"].to_numpy()
    preempted = misses["preempted_s"].fillna(0).to_numpy()
    preempted_later = np.minimum(preempted, np.nan_to_num(last - first))

    before = _before_first_token(misses, meters, preempted - preempted_later, is_baseline=is_baseline)
    after = _while_decoding(meters, first, last, preempted_later)
    gap_end = _longest_gap_ends(judged, misses.index.to_numpy())
    stall = np.fmin(np.minimum(preempted_later, misses["longest_wait_s"].to_numpy()), misses["max_itl_s"].to_numpy())
    in_gap = _while_decoding(meters, gap_end - misses["max_itl_s"].to_numpy(), gap_end, stall)
    # No setting shortens the lightest step, so it is a cause only where it alone would break a limit.
    floor = after["own_decoding"].to_numpy()
    is_too_slow = (floor > misses["e2e_limit_s"]) | (floor > misses["tpot_limit_s"] * (misses["output_tokens"] - 1))
    after["own_decoding"] *= is_too_slow.to_numpy()
    in_gap["own_decoding"] *= in_gap["own_decoding"].to_numpy() > misses["max_itl_limit_s"].to_numpy()

    whole_reply = misses["broke_tpot"] | misses["broke_e2e"]
    phases = [
        (before, misses["broke_ttft"] | misses["broke_e2e"] | misses["code"].isin(["deadline"])),
        (after, whole_reply),
        (in_gap, misses["broke_max_itl"] & ~whole_reply),
    ]
    seconds = pd.DataFrame(0.0, range(len(misses)), list(CAUSES))
    for phase, applies in phases:
        seconds = seconds.add(phase.fillna(0).clip(lower=0).mul(applies.to_numpy(), axis=0), fill_value=0)
    code, is_failure = misses["code"], misses["outcome"].isin(["error", "timeout", "rejected"])
    reason = np.select(
        [code.isin(CACHE_REFUSALS), code.isin(["queue_full"]), is_failure], ["kv", "queue_full", "failed"], ""
    )
    is_unexplained = seconds.sum(axis=1).to_numpy() <= 0
    for cause in ("kv", "queue_full", "failed", ""):
        seconds.loc[is_unexplained & (reason == cause), cause or "own_decoding"] = 1e-9
    return seconds.set_axis(misses.index)


def _before_first_token(
    misses: pd.DataFrame, meters: dict[str, Meter], preempted: Floats, *, is_baseline: bool
) -> pd.DataFrame:
    end = misses["first_token_s"].fillna(misses["ended_s"])
    sent = misses["sent_s"].fillna(end).to_numpy()
    start = np.fmin(sent + misses["queue_s"].to_numpy(), end.to_numpy())
    parts = pd.DataFrame({name: meters[name](sent, start) for name in _BLOCKERS})
    parts["others_prefill"] = meters["unblocked_prefill"](sent, start)
    parts["group" if is_baseline else "large_batch"] = start - sent - parts.drop(columns="group").sum(axis=1)
    parts["client"] = sent - misses["scheduled_s"].to_numpy()
    return parts.assign(preempted=preempted, own_prefill=end.to_numpy() - start - preempted)


def _while_decoding(meters: dict[str, Meter], start: Floats, end: Floats, preempted: Floats) -> pd.DataFrame:
    running = 1 - preempted / np.maximum(end - start, 1e-12)
    parts = pd.DataFrame({name: meters[name](start, end) * running for name in ("others_prefill", "large_batch")})
    return parts.assign(own_decoding=(end - start) * running - parts.sum(axis=1), preempted=preempted)


def _meters(steps: pd.DataFrame) -> dict[str, Meter]:
    """A step's time is that of the lightest decode, plus what its batch adds, plus what its prompts add."""
    duration, start = steps["duration_s"].to_numpy(), steps["start_s"].to_numpy()
    usual = steps[steps["prefill_tokens"] == 0].groupby("decode_tokens")["duration_s"].median()
    decoding = (
        np.interp(steps["decode_tokens"], usual.index, usual) if len(usual) else np.full(len(steps), duration.min())
    )
    decoding = np.where(
        steps["prefill_tokens"] > 0, np.minimum(decoding * (steps["decode_tokens"] > 0), duration), duration
    )
    blocker = steps["blocked_by"]
    amounts = {name: duration * (blocker == name) for name in _BLOCKERS} | {
        "others_prefill": duration - decoding,
        "unblocked_prefill": (duration - decoding) * (blocker == ""),
        "large_batch": np.maximum(decoding - (usual.min() if len(usual) else duration.min()), 0),
    }
    edges = np.maximum.accumulate(np.column_stack([start, start + duration]).ravel())

    def meter(amount: Floats) -> Meter:
        totals = np.repeat(np.concatenate([[0], np.cumsum(amount)]), 2)[1:-1]
        return lambda begin, end: np.interp(end, edges, totals) - np.interp(begin, edges, totals)

    return {name: meter(amount) for name, amount in amounts.items()}


def _longest_gap_ends(judged: RequestMetrics, rows: Any) -> Floats:
    events, ends = judged.run.events, np.full(len(rows), np.nan)
    for place in np.flatnonzero(judged["broke_max_itl"][rows] & (events.counts[rows] > 1)):
        first, end = events.starts[rows[place]] + 1, events.starts[rows[place] + 1]
        ends[place] = events.times[first + judged.gaps[first:end].argmax()]
    return ends
