"""A rule of thumb against each cause of SLO misses, and what can be said of a server that keeps no step log."""

import math
from collections import Counter

import numpy as np

from cbench.harness.analysis.blame import blame
from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.steady_state import steady_window
from cbench.harness.analysis.utilization import utilization
from cbench.harness.arrays import group_medians, known
from cbench.harness.formatting import milliseconds, percent, pluralize
from cbench.harness.results.columns import Columns
from cbench.harness.results.config import TargetConfig
from cbench.harness.results.folder import Advice, AdviceResult
from cbench.harness.results.summary import Cause, Summary

_POOL_GROWTH = 1.5  # enough to show in the next run, whatever the pool's size
_NOTABLE_MISSES = 0.02  # of the prompt tokens
_OFFLOAD_ROOM = 1.5  # times the size that was enough for this run, since a longer one has busier moments
_POOL_UTILIZATION = 0.85  # nearer to capacity, random arrivals queue for long


def run_advice(stored: AdviceResult | None, causes: list[Cause]) -> AdviceResult:
    """The advice that was tested. Where no test was possible, the rule of thumb against the main cause."""
    if stored and stored.was_tested:
        return stored
    options = causes[0].options if causes else None
    return AdviceResult([Advice(options.split())] if options else [], stored.note if stored else "")


def rule_of_thumb(cause: str, metrics: RequestMetrics) -> tuple[str | None, str]:
    """Options for the next run, if any would help, and the reason."""
    pools = pool_logs(metrics)
    if cause == "evicted_prefix":
        return _rule_for_prefixes(metrics, pools[0])
    if len(pools) > 1 and (rule := _rule_for_pools(cause, metrics, *pools)):
        return rule
    engine, steps = pools[-1].engine, pools[-1].steps
    budget, max_seqs = engine.token_budget, engine.max_seqs
    more_cache, how = _more_cache(metrics.run.info.config.target, engine.kv_tokens)
    cache_had_room = steps["kv_used_tokens"].max(initial=0) < 0.9 * engine.kv_tokens
    late_prompts = known(metrics["prompt_tokens"][blame(metrics).exceeded["ttft"]])
    options: str | None = None
    match cause:
        case "slot":
            options = f"--max-seqs {2 * max_seqs}"
            if budget < 4 * max_seqs:
                options += f" --token-budget {4 * max_seqs}"
            reason = f"The batch was at its limit of {max_seqs} running sequences."
        case "budget":
            options, reason = f"--token-budget {2 * budget}", f"Steps of {budget} tokens were full."
        case "kv":
            options, reason = more_cache, f"The KV cache had no room for them.{how}"
        case "preempted" if engine.policy in ("priority", "deadline") and cache_had_room:
            options, reason = f"--max-seqs {2 * max_seqs}", "Requests of higher priority preempted them."
        case "preempted":
            options = more_cache
            reason = f"The KV cache filled up.{how or ' With no memory to spare, try --on-full swap or wait.'}"
        case "group":
            options, reason = "--batching continuous", "Static batching admits no request until the batch has ended."
        case "others_prefill":
            options = f"--token-budget {_budget_within_limits(metrics, steps)}"
            if engine.prefill != "chunked":
                options = f"--prefill chunked {options}"
            reason = "Steps with other requests' prefills were long. Smaller steps cost some TTFT."
        case "own_prefill" if engine.batching == "padded":
            options, reason = "--batching continuous", "Padded batching holds each response until its batch has ended."
        case "own_prefill" if len(late_prompts) and np.median(late_prompts) > budget:
            options, reason = f"--token-budget {2 * budget}", "Their prefills took several steps."
        case "large_batch":
            options = f"--max-seqs {_batch_within_limits(metrics, steps)}"
            reason = "Decode steps slow down as the batch grows. A smaller batch moves that wait into the queue."
        case "own_prefill" | "own_decoding":
            reason = "Scheduling cannot shorten this. It takes a faster device, a smaller model or a looser limit."
        case "replicas_starting" if any(pool.engine.autoscale for pool in pools):
            reason = "The load rose faster than replicas could start. It takes a higher min or a lower target."
            reason += " cbench plan finds them for a curve."
        case "replicas_starting":
            reason = "The load rose before the new replicas were ready. Ask for them earlier in the timetable."
        case "offload_load":
            options, reason = more_cache, f"The link to host memory is slower than a cache on the device.{how}"
        case "client":
            reason = "Raise max_concurrency if the workload sets it, and otherwise --workers."
        case "buffered":
            reason = "A gateway held the stream, or the server or the client was short of CPU."
        case "queue_full":
            options = f"--max-queue {2 * (engine.max_queue or 4)}"
            reason = "A longer queue turns rejections into waits."
        case _:
            errors = Counter(filter(None, metrics["error"][blame(metrics).failed])).most_common(1)
            reason = f"One of their errors: {errors[0][0].rstrip('.')}." if errors else "See their errors."
    if cause in ("slot", "budget", "kv") and engine.policy == "fcfs" and len(metrics.run.info.classes) > 1:
        reason += " All classes share one queue; --policy fair or priority can isolate one from another."
    return options, reason


def _rule_for_prefixes(metrics: RequestMetrics, pool: PoolLog) -> tuple[str | None, str]:
    """The cache's curve tells the prefixes that were evicted from those that were on another replica."""
    engine, curve = pool.engine, metrics.run.info.cache_curve
    assert curve
    options, reasons = [], []
    is_scattered = curve.reusable - curve.hit_rates[-1] > _NOTABLE_MISSES and engine.schedulers > 1
    if is_scattered:
        if engine.router != "session":
            options.append("--router session" if engine.router == "prefix" else "--router prefix")
        reasons.append("Turns went to replicas that did not have their sessions' prefixes.")
    if curve.enough_tokens > engine.cache_tokens or not is_scattered:
        options.append(_room_for(pool, max(_OFFLOAD_ROOM * curve.enough_tokens, 2 * engine.cache_tokens)))
        reasons.append("The KV cache evicted prefixes between turns; a larger cache or host memory would keep them.")
    return " ".join(options) or None, " ".join(reasons)


def _room_for(pool: PoolLog, tokens: float) -> str:
    """First on the device, where running requests can use it too, and then in host memory."""
    engine, memory = pool.engine, pool.target.gpu_memory
    # Some of the unused memory lies outside the server's share, so only half is taken.
    growth = 1 + memory.unused_bytes // (2 * memory.cache_bytes) if memory and not pool.name else 1
    on_device = engine.kv_tokens * min(growth, math.ceil(tokens / engine.kv_tokens))
    options = [f"--kv-tokens {on_device}"] * (on_device > engine.kv_tokens)
    offloaded = float(f"{engine.dp * (tokens - on_device):.2g}")
    given_gb = float(str((pool.target.engine_options or {}).get("offload_gb") or 0))
    size = f"gb {given_gb * offloaded / engine.offload_tokens:.0f}" if given_gb and engine.offload_tokens else ""
    options += [f"--offload-{size or f'tokens {offloaded:.0f}'}"] * (offloaded > (engine.offload_tokens or 0))
    return " ".join(options)


def _rule_for_pools(
    cause: str, metrics: RequestMetrics, prefill: PoolLog, decode: PoolLog
) -> tuple[str | None, str] | None:
    """For the causes that lie in the prefill pool or between the pools. The others are the decode pool's."""
    used = utilization(metrics, window) if (window := steady_window(metrics)) else {}
    more_prefill, more_decode = (_more_replicas(pool, used.get(pool.name, 0)) for pool in (prefill, decode))
    budget, max_seqs = prefill.engine.token_budget, prefill.engine.max_seqs
    late_prompts = known(metrics["prompt_tokens"][blame(metrics).exceeded["ttft"]])
    was_at_limit = decode.steps["duration_s"][decode.steps["blocked_by"] == "slot"].sum()
    was_full = decode.steps["duration_s"][decode.steps["blocked_by"] == "kv"].sum()
    if prefill.engine.is_scaled and cause in ("budget", "kv", "others_prefill"):
        return None, "The prefill pool had too few replicas."
    if decode.engine.is_scaled and cause in ("queued_for_decode", "large_batch"):
        return None, "The decode pool had too few replicas."
    match cause:
        case "slot":
            return f"--prefill-max-seqs {2 * max_seqs}", f"Its steps were at their limit of {max_seqs} prompts."
        case "budget" | "kv" | "others_prefill":
            return f"--prefill-replicas {more_prefill}", "The prefill pool was busy with other prompts."
        case "own_prefill" if len(late_prompts) and np.median(late_prompts) > budget:
            return f"--prefill-token-budget {2 * budget}", "Their prefills took several steps."
        case "own_prefill":
            return None, "It takes a faster device, a higher --prefill-tp or a looser limit."
        case "queued_for_decode" if was_at_limit > was_full:
            limit = decode.engine.max_seqs
            return f"--max-seqs {2 * limit}", f"The decode pool was at its limit of {limit} running sequences."
        case "queued_for_decode" if was_full:
            return f"--replicas {more_decode}", "The decode pool's KV cache had no room for them."
        case "queued_for_decode":
            return None, "A request joins the decode pool between two of its steps."
        case "kv_transfer":
            has_16_bits = decode.target.gpu_memory and (decode.target.engine_options or {})["kv_dtype"] != "fp8"
            reason = "It takes a smaller KV format, a faster link, or more replicas, since each has its own links."
            return "--kv-dtype fp8" if has_16_bits else None, reason
        case "large_batch":
            return f"--replicas {more_decode}", "Decode steps slow down as the batch grows. More replicas share it."
    return None


def _more_replicas(pool: PoolLog, used: float) -> int:
    """An overloaded pool gets what its work takes."""
    return math.ceil(pool.engine.replicas * (used / _POOL_UTILIZATION if used > 1 else _POOL_GROWTH))


def _more_cache(target: TargetConfig, kv_tokens: int) -> tuple[str | None, str]:
    """Options for a larger KV cache. A simulated GPU has only so much memory, so a sentence says what else it takes."""
    memory, options = target.gpu_memory, target.engine_options or {}
    if memory is None or memory.unused_bytes >= memory.cache_bytes:
        return f"--kv-tokens {2 * kv_tokens}", ""
    how = " It takes a smaller format, a higher --gpu-memory-utilization or more GPUs."
    return None if options.get("kv_dtype") == "fp8" else "--kv-dtype fp8", how


def _gap_limits_s(metrics: RequestMetrics) -> dict[str, float]:
    """The lowest on TPOT and on a gap, whether the run met them or not."""
    both = metrics.verdicts.limits_s, blame(metrics).limits_s
    return {name: min(float(limits_s[name].min()) for limits_s in both) for name in ("tpot", "max_itl")}


def _budget_within_limits(metrics: RequestMetrics, steps: Columns) -> int:
    """The largest power of two below this run's steps whose steps should meet the limits on TPOT and max ITL."""
    limits_s, tokens = _gap_limits_s(metrics), steps["prefill_tokens"] + steps["decode_tokens"]
    largest = tokens >= tokens.max() / 2
    token_s = np.median(steps["duration_s"][largest] / tokens[largest])
    fitting = min(limits_s["max_itl"], 2 * limits_s["tpot"]) * 0.7 / token_s
    return 1 << max(int(min(fitting, tokens.max() / 2)).bit_length() - 1, 4)


def _batch_within_limits(metrics: RequestMetrics, steps: Columns) -> int:
    """A batch smaller than this run's, whose decode steps should meet the limits on TPOT and max ITL."""
    limits_s, (sizes, step_s) = _gap_limits_s(metrics), group_medians(steps["sequences"], steps["duration_s"])
    fitting = sizes[np.maximum.accumulate(step_s) <= 0.9 * min(limits_s["max_itl"], limits_s["tpot"])]
    return max(min(int(np.quantile(steps["sequences"], 0.9)) // 2, int(fitting.max(initial=1))), 1)


def evidence(metrics: RequestMetrics, summary: Summary) -> list[str]:
    """Facts about the misses at a server that gives no step log. They do not add up to a cause."""
    missed = metrics.verdicts.missed
    if not missed.any():
        return []
    engine, latency_ms = summary.engine, summary.latency_ms
    late = metrics.table.take(missed & metrics.verdicts.exceeded["ttft"])
    in_client = np.nansum(late["ttft_s"] - late["ttft_from_send_s"]) / (np.nansum(late["ttft_s"]) or 1)
    facts = []
    if failed := int((missed & metrics.outcomes.failed).sum()):
        facts.append(f"{failed:,} of the {missed.sum():,} that missed failed or were rejected.")
    if in_client > 0.05:
        facts.append(f"Late first tokens spent {percent(in_client)} of their wait in the client, before the send.")
    if len(late) and latency_ms["queue"].mean is not None:
        queue, ttft = milliseconds(latency_ms["queue"].mean), milliseconds(latency_ms["ttft"].mean)
        facts.append(f"The server reports a mean queue time of {queue}, of a mean TTFT of {ttft}.")
    if engine.peak_waiting is not None:
        facts.append(f"When its metrics were read, at most {pluralize(int(engine.peak_waiting), 'request')} waited.")
    if engine.peak_kv_usage is not None:
        facts.append(f"Its KV cache was at most {percent(engine.peak_kv_usage)} full.")
    if engine.preemptions is not None:
        facts.append(f"It counted {pluralize(engine.preemptions, 'preemption')}.")
    return [*facts, "This server gives no step log, so the time of a miss cannot be split into causes."]
