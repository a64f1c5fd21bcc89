"""Why requests missed their SLO: each miss's time, split by what the engine's step log says it was spent on."""

from collections import Counter
from itertools import chain

import numpy as np

from cbench.harness.analysis.advice import rule_of_thumb
from cbench.harness.analysis.blame import blame
from cbench.harness.analysis.engine_stats import CACHE_REFUSALS
from cbench.harness.analysis.fleet import shortage_shares
from cbench.harness.analysis.pools import pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.step_time import BLOCKERS, Integral, step_integrals
from cbench.harness.arrays import Floats, fill_unknown, is_among
from cbench.harness.results.columns import Columns
from cbench.harness.results.config import CacheLayout
from cbench.harness.results.summary import Cause

CAUSES = {
    "slot": "queued at the limit of running sequences",
    "budget": "queued for the token budget",
    "kv": "queued for KV cache space",
    "group": "queued until the running batch ended",
    "own_prefill": "prefill",
    "others_prefill": "slowed by other requests' prefills",
    "evicted_prefix": "recomputing prefixes that were evicted, or cached on another replica",
    "offload_load": "loading their prefixes from host memory",
    "queued_for_decode": "queued for the decode pool",
    "kv_transfer": "the KV transfer to the decode pool",
    "replicas_starting": "too few replicas, while more were starting",
    "large_batch": "slowed by a large batch",
    "own_decoding": "decode",
    "preempted": "preempted",
    "client": "held in the client",
    "buffered": "tokens arrived together, so TPOT and ITL are unknown",
    "queue_full": "rejected by a full queue",
    "failed": "errors",
}
_FAILURES = {  # by a request's code, or else by its outcome
    "too_long": "refused as too long",
    "rejected": "refused by the server",
    "timeout": "timed out",
    "error": "ended in an error",
}
_HANDOVER = {"queued_for_decode": "decode_queue_s", "kv_transfer": "transfer_s"}
_OF_LOAD = {  # the causes that more replicas would shorten
    "prefill": (*BLOCKERS, "others_prefill"),
    "decode": ("queued_for_decode", "large_batch", "preempted"),
}
_MIN_SHARE = 0.005


def rank_causes(metrics: RequestMetrics) -> list[Cause] | None:
    """Every miss has the same weight, shared among its causes by their time. None without a step log."""
    if not (metrics.has_slo and pool_logs(metrics)):
        return None
    if not blame(metrics).missed.any():
        return []
    seconds, labels = split_misses(metrics), cause_labels(metrics).items()
    shares = (seconds / seconds.sum(axis=1, keepdims=True)).mean(axis=0)
    main_causes = np.bincount(seconds.argmax(axis=1), minlength=len(CAUSES))
    causes = [
        Cause(cause, label, float(share), float(total_s), int(count), *rule_of_thumb(cause, metrics))
        for (cause, label), share, total_s, count in zip(labels, shares, seconds.sum(axis=0), main_causes, strict=True)
        if share >= _MIN_SHARE
    ]
    return sorted(causes, key=lambda cause: -cause.share)


def cause_labels(metrics: RequestMetrics) -> dict[str, str]:
    in_prefill_pool = (*BLOCKERS, "others_prefill") if metrics.run.info.config.target.prefill else ()
    labels = CAUSES | _failure_labels(metrics)
    return labels | {cause: f"{labels[cause]} in the prefill pool" for cause in in_prefill_pool}


def _failure_labels(metrics: RequestMetrics) -> dict[str, str]:
    """What happened to the misses that failed, the commonest first."""
    blamed = blame(metrics)
    endings = Counter(zip(metrics["code"][blamed.failed], metrics["outcome"][blamed.failed], strict=True))
    others = [
        _FAILURES.get(code) or _FAILURES[outcome]
        for (code, outcome), _ in endings.most_common()
        if code not in (*CACHE_REFUSALS, "queue_full")
    ]
    labels = {"failed": ", or ".join(dict.fromkeys(others))} if others else {}
    if refused := sum(count for (code, _), count in endings.items() if code in CACHE_REFUSALS):
        how = "refused" if refused == blamed.missed.sum() else "queued or refused"
        labels["kv"] = f"{how} for want of KV cache space"
    return labels


def split_misses(metrics: RequestMetrics) -> Floats:
    """Seconds, with a row for each of `blame`'s misses and a column for each of CAUSES. Only the late phases count."""
    return metrics.once("split_misses", lambda: _split_misses(metrics))


def _split_misses(metrics: RequestMetrics) -> Floats:
    blamed, pools = blame(metrics), pool_logs(metrics)
    missed = blamed.missed
    misses = metrics.table.assign(answered_s=metrics.timings.first_answer_s).take(missed)
    by_pool = [step_integrals(pool, misses) for pool in pools]
    limits_s = {name: limits[missed] for name, limits in blamed.limits_s.items()}
    exceeded = {name: rows[missed] for name, rows in blamed.exceeded.items()}
    first, last, max_itl = (misses[name] for name in ("first_token_s", "last_token_s", "max_itl_s"))
    preempted = np.nan_to_num(misses["preempted_s"])
    preempted_in_decode = np.minimum(preempted, np.nan_to_num(last - first))

    # The rest of a wait is for the steps in flight or the running batch. An idle prefill pool has a full cache.
    rest = "kv" if len(pools) > 1 else "large_batch" if pools[0].engine.batching == "continuous" else "group"
    prefill = _before_first_token(misses, by_pool[0], preempted - preempted_in_decode, rest)
    if len(pools) > 1:
        prefill = _with_handover(prefill, misses, metrics.table)
    decode = _while_decoding(by_pool[-1], first, last, preempted_in_decode)
    answered = fill_unknown(misses["answered_s"], last)
    reasoning = _while_decoding(by_pool[-1], first, answered, np.fmin(preempted_in_decode, answered - first))
    stall_end = _max_itl_ends(metrics)[missed]
    preempted_in_stall = np.fmin(np.minimum(preempted_in_decode, misses["longest_wait_s"]), max_itl)
    stall = _while_decoding(by_pool[-1], stall_end - max_itl, stall_end, preempted_in_stall)
    if (lost := _lost_tokens(metrics)).any():
        computed = np.nan_to_num(metrics["prompt_tokens"] - metrics["cached_tokens"]).clip(1)
        share = float(lost.sum() / computed.sum())  # of all prefill work
        _blame_evictions(prefill, misses, by_pool[0], (lost / computed)[missed], share)
        for phase in (decode, reasoning, stall):
            phase["evicted_prefix"] = share * phase["others_prefill"]
            phase["others_prefill"] = phase["others_prefill"] - phase["evicted_prefix"]
    # No setting shortens the lightest step, so it is a cause only where it alone would exceed a limit.
    decode_limit_s = np.fmin(limits_s["e2e"], limits_s["tpot"] * metrics.timings.decode_tokens[missed])
    decode["own_decoding"][decode["own_decoding"] <= decode_limit_s] = 0
    reasoning["own_decoding"][reasoning["own_decoding"] <= limits_s["first_answer"]] = 0
    stall["own_decoding"][stall["own_decoding"] <= limits_s["max_itl"]] = 0

    code, buffered = misses["code"], metrics.timings.buffered[missed]
    whole_decode = (exceeded["tpot"] & ~buffered) | exceeded["e2e"]
    phases = [
        (prefill, exceeded["ttft"] | exceeded["first_answer"] | exceeded["e2e"] | (code == "deadline")),
        (decode, whole_decode),
        (reasoning, exceeded["first_answer"] & ~whole_decode),
        (stall, exceeded["max_itl"] & ~whole_decode & ~buffered),
    ]
    seconds = {cause: np.zeros(len(misses)) for cause in CAUSES}
    for phase, applies in phases:
        for cause, spent_s in phase.items():
            seconds[cause] += np.fmax(spent_s, 0) * applies
    for pool in (pool for pool in pools if pool.engine.is_scaled):
        shares = shortage_shares(metrics, pool.name)[missed]
        for cause in _OF_LOAD.get(pool.name) or chain(*_OF_LOAD.values()):
            seconds["replicas_starting"] += shares * seconds[cause]
            seconds[cause] *= 1 - shares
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
    misses: Columns, integrals: dict[str, Integral], preempted: Floats, rest: str
) -> dict[str, Floats]:
    end, (sent, start) = fill_unknown(misses["first_token_s"], misses["ended_s"]), _queue_span(misses)
    load_s = np.nan_to_num(misses["load_s"])
    admitted = np.maximum(start - load_s, sent)
    parts = {name: integrals[name](sent, admitted) for name in BLOCKERS} | {"offload_load": start - admitted}
    parts["others_prefill"] = integrals["others_prefill"](sent, admitted) - integrals["blocked_prefill"](sent, admitted)
    parts[rest] = start - sent - np.nansum([spent_s for name, spent_s in parts.items() if name != rest], axis=0)
    parts["client"] = sent - misses["scheduled_s"]
    # The steps of its prefill also compute other prompts, which take their share by tokens.
    prefilled = np.fmin(sent + misses["prefilled_s"], end)
    tokens = np.nan_to_num(misses["prompt_tokens"]) - np.nan_to_num(misses["cached_tokens"])
    others = 1 - (tokens / np.fmax(integrals["prefill_tokens"](start, prefilled), 1e-9)).clip(0, 1)
    beside = np.nan_to_num(others * integrals["others_prefill"](start, prefilled)) * (preempted == 0)
    parts["others_prefill"] = parts["others_prefill"] + beside
    return parts | {"preempted": preempted, "own_prefill": end - start - preempted - beside}


def _lost_tokens(metrics: RequestMetrics) -> Floats:
    """Of each prompt, those that an unlimited cache would have had and that were computed again."""
    pool = pool_logs(metrics)[0]
    lost = np.nan_to_num(metrics["reusable_tokens"] - metrics["cached_tokens"]) * pool.engine.prefix_cache
    return lost * (lost > 2 * (pool.target.cache_layout or CacheLayout()).resumes_every)  # less is only rounding


def _blame_evictions(
    parts: dict[str, Floats], misses: Columns, integrals: dict[str, Integral], own_shares: Floats, share: float
) -> None:
    """Moves the time of recomputing, and of waiting while others did. A wait grows at least as the work's square."""
    waits = ("slot", "budget", "kv", "others_prefill")
    waited_s = np.nansum([np.fmax(parts[name], 0) for name in waits], axis=0)
    behind_s = np.nan_to_num(integrals["others_prefill"](*_queue_span(misses)))
    moved = (1 - (1 - share) ** 2) * np.minimum(behind_s / np.maximum(waited_s, 1e-12), 1)
    parts["evicted_prefix"] = moved * waited_s + own_shares * parts["own_prefill"]
    parts["own_prefill"] = (1 - own_shares) * parts["own_prefill"]
    parts |= {name: (1 - moved) * parts[name] for name in waits}


def _queue_span(misses: Columns) -> tuple[Floats, Floats]:
    end = fill_unknown(misses["first_token_s"], misses["ended_s"])
    sent = fill_unknown(misses["sent_s"], end)
    return sent, np.fmin(sent + misses["queue_s"], end)


def _with_handover(parts: dict[str, Floats], misses: Columns, requests: Columns) -> dict[str, Floats]:
    """A prompt holds its blocks in the prefill pool until they are moved, so a wait for blocks has those causes too."""
    held_s = {cause: np.nansum(requests[column]) for cause, column in _HANDOVER.items()}
    total_s = max(sum(held_s.values()) + np.nansum(requests["prefilled_s"] - requests["queue_s"]), 1e-12)
    parts, kv_s = dict(parts), parts["kv"]
    for cause, column in _HANDOVER.items():
        own_s, others_s = np.nan_to_num(misses[column]), kv_s * held_s[cause] / total_s
        parts |= {cause: own_s + others_s, "own_prefill": parts["own_prefill"] - own_s, "kv": parts["kv"] - others_s}
    return parts


def _while_decoding(integrals: dict[str, Integral], start: Floats, end: Floats, preempted: Floats) -> dict[str, Floats]:
    running = 1 - preempted / np.maximum(end - start, 1e-12)
    parts = {name: integrals[name](start, end) * running for name in ("others_prefill", "large_batch")}
    own_s = (end - start) * running - np.nansum(list(parts.values()), axis=0)
    return parts | {"own_decoding": own_s, "preempted": preempted}


def _max_itl_ends(metrics: RequestMetrics) -> Floats:
    """When the longest gap ended, for the requests that exceeded their limit on it."""
    timings, ends = metrics.timings, np.full(len(metrics.table), np.nan)
    for row in np.flatnonzero(blame(metrics).exceeded["max_itl"] & (timings.num_events > 1) & ~timings.buffered):
        first, end = timings.event_starts[row] + 1, timings.event_starts[row + 1]
        ends[row] = timings.event_times[first + timings.gaps_s[first:end].argmax()]
    return ends
