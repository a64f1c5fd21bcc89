"""Why requests missed their SLO: each miss's time, split by what the engine's step log says it was spent on."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cbench.harness.analysis.advice import rule_of_thumb
from cbench.harness.analysis.engine_stats import CACHE_REFUSALS
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints, encode_texts, fill_unknown, group_medians, is_among
from cbench.harness.results.columns import Columns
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
    shares = (seconds / seconds.sum(axis=1, keepdims=True)).mean(axis=0)
    main_causes = np.bincount(seconds.argmax(axis=1), minlength=len(CAUSES))
    causes = [
        Cause(cause, CAUSES[cause], float(share), float(total_s), int(count), *rule_of_thumb(cause, metrics))
        for cause, share, total_s, count in zip(CAUSES, shares, seconds.sum(axis=0), main_causes, strict=True)
        if share >= _MIN_SHARE
    ]
    return sorted(causes, key=lambda cause: -cause.share)


def split_misses(metrics: RequestMetrics) -> Floats:
    """Seconds, with a row for each miss and a column for each of CAUSES. Only the phases that it was late in count."""
    return metrics.once("split_misses", lambda: _split_misses(metrics))


def _split_misses(metrics: RequestMetrics) -> Floats:
    missed, engine = metrics.verdicts.missed, metrics.run.info.config.target.engine
    assert engine and metrics.run.steps is not None
    misses = metrics.table.take(missed)
    integrals = _replica_integrals(metrics.run.steps, misses["replica"])
    limits_s = {name: limits[missed] for name, limits in metrics.verdicts.limits_s.items()}
    exceeded = {name: rows[missed] for name, rows in metrics.verdicts.exceeded.items()}
    first, last, max_itl = (misses[name] for name in ("first_token_s", "last_token_s", "max_itl_s"))
    preempted = np.nan_to_num(misses["preempted_s"])
    preempted_in_decode = np.minimum(preempted, np.nan_to_num(last - first))

    is_baseline = engine.batching != "continuous"
    prefill = _before_first_token(misses, integrals, preempted - preempted_in_decode, is_baseline=is_baseline)
    decode = _while_decoding(integrals, first, last, preempted_in_decode)
    stall_end = _max_itl_ends(metrics)[missed]
    preempted_in_stall = np.fmin(np.minimum(preempted_in_decode, misses["longest_wait_s"]), max_itl)
    stall = _while_decoding(integrals, stall_end - max_itl, stall_end, preempted_in_stall)
    # No setting shortens the lightest step, so it is a cause only where it alone would exceed a limit.
    decode_limit_s = np.fmin(limits_s["e2e"], limits_s["tpot"] * metrics.timings.decode_tokens[missed])
    decode["own_decoding"][decode["own_decoding"] <= decode_limit_s] = 0
    stall["own_decoding"][stall["own_decoding"] <= limits_s["max_itl"]] = 0

    code, buffered = misses["code"], metrics.timings.buffered[missed]
    whole_decode = (exceeded["tpot"] & ~buffered) | exceeded["e2e"]
    phases = [
        (prefill, exceeded["ttft"] | exceeded["e2e"] | (code == "deadline")),
        (decode, whole_decode),
        (stall, exceeded["max_itl"] & ~whole_decode & ~buffered),
    ]
    seconds = {cause: np.zeros(len(misses)) for cause in CAUSES}
    for phase, applies in phases:
        for cause, spent_s in phase.items():
            seconds[cause] += np.fmax(spent_s, 0) * applies
    is_unexplained = np.sum(list(seconds.values()), axis=0) <= 0
    fallbacks = {
        "kv": is_among(code, *CACHE_REFUSALS),
        "queue_full": code == "queue_full",
        "failed": metrics.outcomes.failed[missed],
        "buffered": buffered,
        "own_decoding": True,
    }
    for cause, applies in fallbacks.items():  # a rejection takes no time, but is still one miss
        seconds[cause][is_unexplained & applies] = 1e-9
        is_unexplained &= np.logical_not(applies)
    return np.column_stack(list(seconds.values()))


def _before_first_token(
    misses: Columns, integrals: dict[str, Integral], preempted: Floats, *, is_baseline: bool
) -> dict[str, Floats]:
    end = fill_unknown(misses["first_token_s"], misses["ended_s"])
    sent = fill_unknown(misses["sent_s"], end)
    start = np.fmin(sent + misses["queue_s"], end)
    parts = {name: integrals[name](sent, start) for name in _BLOCKERS}
    parts["others_prefill"] = integrals["unblocked_prefill"](sent, start)
    explained_s = np.nansum([spent_s for name, spent_s in parts.items() if name != "group"], axis=0)
    parts["group" if is_baseline else "large_batch"] = start - sent - explained_s
    parts["client"] = sent - misses["scheduled_s"]
    return parts | {"preempted": preempted, "own_prefill": end - start - preempted}


def _while_decoding(integrals: dict[str, Integral], start: Floats, end: Floats, preempted: Floats) -> dict[str, Floats]:
    running = 1 - preempted / np.maximum(end - start, 1e-12)
    parts = {name: integrals[name](start, end) * running for name in ("others_prefill", "large_batch")}
    own_s = (end - start) * running - np.nansum(list(parts.values()), axis=0)
    return parts | {"own_decoding": own_s, "preempted": preempted}


def _replica_integrals(steps: Columns, replicas: Ints) -> dict[str, Integral]:
    """Each miss is measured on the step log of the replica that served it."""
    if "replica" not in steps:
        return _integrals(steps)
    stepped = np.flatnonzero(np.bincount(steps["replica"]))
    by_replica = {replica: _integrals(steps.take(steps["replica"] == replica)) for replica in stepped}

    def integral(name: str, begin: Floats, end: Floats) -> Floats:
        seconds = np.zeros(len(replicas))
        for replica, integrals in by_replica.items():
            rows = replicas == replica
            seconds[rows] = integrals[name](begin[rows], end[rows])
        return seconds

    return {name: partial(integral, name) for name in next(iter(by_replica.values()))}


def _integrals(steps: Columns) -> dict[str, Integral]:
    """A step's time is that of the lightest decode, plus what its batch adds, plus what its prefills add."""
    duration, start = steps["duration_s"], steps["start_s"]
    only_decodes = steps["prefill_tokens"] == 0
    sizes, decode_s = group_medians(steps["decode_tokens"][only_decodes], duration[only_decodes])
    if len(decode_s):
        decoding, lightest = np.interp(steps["decode_tokens"], sizes, decode_s), decode_s.min()
    else:
        decoding, lightest = np.full(len(steps), duration.min()), duration.min()
    decoding = np.where(steps["decode_tokens"] > 0, np.minimum(decoding, duration), 0)
    decoding = np.where(steps["prefill_tokens"] > 0, decoding, duration)
    blockers, places = encode_texts(steps["blocked_by"])
    blocked = {name: (np.array(blockers) == name)[places] for name in ("", *_BLOCKERS)}
    amounts = {name: duration * blocked[name] for name in _BLOCKERS} | {
        "others_prefill": duration - decoding,
        "unblocked_prefill": (duration - decoding) * blocked[""],
        "large_batch": np.maximum(decoding - lightest, 0),
    }
    edges = np.maximum.accumulate(np.column_stack([start, start + duration]).ravel())
    starts, ends = edges[::2].copy(), edges[1::2]

    def integral(amount: Floats) -> Integral:
        totals = np.cumsum(amount)

        def until(times: Floats) -> Floats:
            step = np.searchsorted(starts[1:], times, "right")
            to_come = (ends[step] - times) / np.maximum(ends[step] - starts[step], 1e-12)
            return totals[step] - amount[step] * to_come.clip(0, 1)

        return lambda begin, end: until(end) - until(begin)

    return {name: integral(amount) for name, amount in amounts.items()}


def _max_itl_ends(metrics: RequestMetrics) -> Floats:
    """When the longest gap ended, for the requests that exceeded their limit on it."""
    timings, ends = metrics.timings, np.full(len(metrics.table), np.nan)
    for row in np.flatnonzero(metrics.verdicts.exceeded["max_itl"] & (timings.num_events > 1) & ~timings.buffered):
        first, end = timings.event_starts[row] + 1, timings.event_starts[row + 1]
        ends[row] = timings.event_times[first + timings.gaps_s[first:end].argmax()]
    return ends
