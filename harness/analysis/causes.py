"""Why requests missed their SLO: each miss's time, split by what the engine's step log says it was spent on."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from cbench.harness.analysis.advice import rule_of_thumb
from cbench.harness.analysis.engine_stats import CACHE_REFUSALS
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints
from cbench.harness.results.summary import Cause

CAUSES = {
    "slot": "queued at the limit of running sequences",
    "budget": "queued for the token budget",
    "kv": "queued for KV cache space",
    "group": "queued until the running batch ended",
    "own_prefill": "their own prefill",
    "others_prefill": "slowed by other requests' prefills",
    "large_batch": "slowed by a large batch",
    "own_decoding": "their own decode",
    "preempted": "preempted",
    "client": "held in the client",
    "buffered": "tokens arrived together, so TPOT and ITL are unknown",
    "queue_full": "rejected by a full queue",
    "failed": "failed",
}
Integral = Callable[[Floats, Floats], Floats]  # the seconds spent on one thing between two times
_BLOCKERS = ("slot", "budget", "kv", "group")  # the step log's reasons for leaving a request in the queue
_MIN_SHARE = 0.005


def rank_causes(metrics: RequestMetrics) -> list[Cause] | None:
    """Every miss has the same weight, shared among its causes by their time. None without a step log."""
    steps = metrics.run.steps
    if steps is None or not len(steps) or not metrics.has_slo or not metrics.run.info.config.target.engine:
        return None
    if not metrics.verdicts.missed.any():
        return []
    seconds = split_misses(metrics)
    shares = seconds.div(seconds.sum(axis=1), axis=0).fillna(0)
    main_causes = shares.idxmax(axis=1).value_counts()
    return [
        Cause(
            cause,
            CAUSES[cause],
            float(share),
            float(seconds[cause].sum()),
            int(main_causes.get(cause, 0)),
            *rule_of_thumb(cause, metrics),
        )
        for cause, share in shares.mean().sort_values(ascending=False).items()
        if share >= _MIN_SHARE
    ]


def split_misses(metrics: RequestMetrics) -> pd.DataFrame:
    """A row for each miss, holding the seconds of only those phases that the limits it exceeded cover."""
    missed, engine = metrics.verdicts.missed, metrics.run.info.config.target.engine
    assert engine
    misses = metrics.table[missed]
    integrals = _replica_integrals(metrics.run.steps, misses["replica"].to_numpy())
    limits_s = {name: limits[missed] for name, limits in metrics.verdicts.limits_s.items()}
    exceeded = {name: rows[missed] for name, rows in metrics.verdicts.exceeded.items()}
    first, last, max_itl = (misses[name].to_numpy() for name in ("first_token_s", "last_token_s", "max_itl_s"))
    preempted = misses["preempted_s"].fillna(0).to_numpy()
    preempted_in_decode = np.minimum(preempted, np.nan_to_num(last - first))

    is_baseline = engine.batching != "continuous"
    prefill = _before_first_token(misses, integrals, preempted - preempted_in_decode, is_baseline=is_baseline)
    decode = _while_decoding(integrals, first, last, preempted_in_decode)
    stall_end = _max_itl_ends(metrics)[missed]
    preempted_in_stall = np.fmin(np.minimum(preempted_in_decode, misses["longest_wait_s"].to_numpy()), max_itl)
    stall = _while_decoding(integrals, stall_end - max_itl, stall_end, preempted_in_stall)
    # No setting shortens the lightest step, so it is a cause only where it alone would exceed a limit.
    decode_limit_s = np.fmin(limits_s["e2e"], limits_s["tpot"] * metrics.timings.decode_tokens[missed])
    decode.loc[decode["own_decoding"] <= decode_limit_s, "own_decoding"] = 0
    stall.loc[stall["own_decoding"] <= limits_s["max_itl"], "own_decoding"] = 0

    code, buffered = misses["code"], metrics.timings.buffered[missed]
    whole_decode = (exceeded["tpot"] & ~buffered) | exceeded["e2e"]
    phases = [
        (prefill, exceeded["ttft"] | exceeded["e2e"] | code.isin(["deadline"]).to_numpy()),
        (decode, whole_decode),
        (stall, exceeded["max_itl"] & ~whole_decode & ~buffered),
    ]
    seconds = pd.DataFrame(0.0, range(len(misses)), list(CAUSES))
    for phase, applies in phases:
        seconds = seconds.add(phase.fillna(0).clip(lower=0).mul(applies, axis=0), fill_value=0)
    fallback = np.select(
        [code.isin(CACHE_REFUSALS), code.isin(["queue_full"]), metrics.outcomes.failed[missed], buffered],
        ["kv", "queue_full", "failed", "buffered"],
        "own_decoding",
    )
    is_unexplained = seconds.sum(axis=1).to_numpy() <= 0
    for cause in np.unique(fallback):  # a rejection takes no time, but is still one miss
        seconds.loc[is_unexplained & (fallback == cause), cause] = 1e-9
    return seconds.set_axis(misses.index)


def _before_first_token(
    misses: pd.DataFrame, integrals: dict[str, Integral], preempted: Floats, *, is_baseline: bool
) -> pd.DataFrame:
    end = misses["first_token_s"].fillna(misses["ended_s"])
    sent = misses["sent_s"].fillna(end).to_numpy()
    start = np.fmin(sent + misses["queue_s"].to_numpy(), end.to_numpy())
    parts = pd.DataFrame({name: integrals[name](sent, start) for name in _BLOCKERS})
    parts["others_prefill"] = integrals["unblocked_prefill"](sent, start)
    parts["group" if is_baseline else "large_batch"] = start - sent - parts.drop(columns="group").sum(axis=1)
    parts["client"] = sent - misses["scheduled_s"].to_numpy()
    return parts.assign(preempted=preempted, own_prefill=end.to_numpy() - start - preempted)


def _while_decoding(integrals: dict[str, Integral], start: Floats, end: Floats, preempted: Floats) -> pd.DataFrame:
    running = 1 - preempted / np.maximum(end - start, 1e-12)
    parts = pd.DataFrame({name: integrals[name](start, end) * running for name in ("others_prefill", "large_batch")})
    return parts.assign(own_decoding=(end - start) * running - parts.sum(axis=1), preempted=preempted)


def _replica_integrals(steps: pd.DataFrame, replicas: Ints) -> dict[str, Integral]:
    """Each miss is measured on the step log of the replica that served it."""
    if "replica" not in steps:
        return _integrals(steps)
    by_replica = {replica: _integrals(log) for replica, log in steps.groupby("replica")}

    def integral(name: str, begin: Floats, end: Floats) -> Floats:
        seconds = np.zeros(len(replicas))
        for replica, integrals in by_replica.items():
            rows = replicas == replica
            seconds[rows] = integrals[name](begin[rows], end[rows])
        return seconds

    return {name: partial(integral, name) for name in next(iter(by_replica.values()))}


def _integrals(steps: pd.DataFrame) -> dict[str, Integral]:
    """A step's time is that of the lightest decode, plus what its batch adds, plus what its prefills add."""
    duration, start = steps["duration_s"].to_numpy(), steps["start_s"].to_numpy()
    decode_s = steps[steps["prefill_tokens"] == 0].groupby("decode_tokens")["duration_s"].median()
    if len(decode_s):
        decoding, lightest = np.interp(steps["decode_tokens"], decode_s.index, decode_s), decode_s.min()
    else:
        decoding, lightest = np.full(len(steps), duration.min()), duration.min()
    decoding = np.where(steps["decode_tokens"] > 0, np.minimum(decoding, duration), 0)
    decoding = np.where(steps["prefill_tokens"] > 0, decoding, duration)
    blocker = steps["blocked_by"]
    amounts = {name: np.where(blocker == name, duration, 0) for name in _BLOCKERS} | {
        "others_prefill": duration - decoding,
        "unblocked_prefill": np.where(blocker == "", duration - decoding, 0),
        "large_batch": np.maximum(decoding - lightest, 0),
    }
    edges = np.maximum.accumulate(np.column_stack([start, start + duration]).ravel())

    def integral(amount: Floats) -> Integral:
        totals = np.repeat(np.concatenate([[0], np.cumsum(amount)]), 2)[1:-1]
        return lambda begin, end: np.interp(end, edges, totals) - np.interp(begin, edges, totals)

    return {name: integral(amount) for name, amount in amounts.items()}


def _max_itl_ends(metrics: RequestMetrics) -> Floats:
    """When the longest gap ended, for the requests that exceeded their limit on it."""
    timings, ends = metrics.timings, np.full(len(metrics.table), np.nan)
    for row in np.flatnonzero(metrics.verdicts.exceeded["max_itl"] & (timings.num_events > 1) & ~timings.buffered):
        first, end = timings.event_starts[row] + 1, timings.event_starts[row + 1]
        ends[row] = timings.event_times[first + timings.gaps_s[first:end].argmax()]
    return ends
