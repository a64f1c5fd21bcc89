"""What to try against each cause of misses, and what can be said of a server that keeps no step log."""

from typing import Any

from cbench.harness.analysis.judged import RequestMetrics
from cbench.harness.formatting import milliseconds, percent, pluralize

CAUSES = {
    "slot": "waiting for a slot",
    "budget": "waiting for the token budget",
    "kv": "waiting for KV space",
    "group": "waiting for the running group to end",
    "own_prefill": "their own prefill",
    "others_prefill": "slowed by others' prefill",
    "large_batch": "slowed by a large batch",
    "own_decoding": "their own decoding",
    "preempted": "preempted",
    "client": "held in the client",
    "queue_full": "turned away by a full queue",
    "failed": "failed",
}


def advise(cause: str, judged: RequestMetrics) -> dict[str, str | None]:
    """`try` holds options for the next run, and `advice` the reason."""
    engine, steps = judged.run.info.contract["engine_options"], judged.run.steps
    assert steps is not None
    budget, slots = engine["token_budget"], engine["max_seqs"]
    more_cache = f"--kv-tokens {2 * engine['kv_tokens']}"
    options: str | None
    match cause:
        case "slot":
            options = f"--max-seqs {2 * slots}" + (f" --token-budget {4 * slots}" if budget < 4 * slots else "")
            reason = f"All {slots} slots were taken."
        case "budget":
            options, reason = f"--token-budget {2 * budget}", f"Steps of {budget} tokens were full."
        case "kv":
            options, reason = more_cache, "The KV cache had no room for them."
        case "preempted" if engine["policy"] in ("priority", "deadline") and _kv_peak(steps, engine) < 0.9:
            options, reason = f"--max-seqs {2 * slots}", "More urgent requests took their slots."
        case "preempted":
            options, reason = more_cache, "The KV cache filled up. With no memory to spare, try --on-full swap or wait."
        case "group":
            options, reason = "--batching continuous", "A baseline admits nobody until its whole group has ended."
        case "others_prefill":
            smaller = _budget_within_limits(judged)
            options = f"{'' if engine['prefill'] == 'chunked' else '--prefill chunked '}--token-budget {smaller}"
            reason = "Steps that held other requests' prompts were long. Smaller steps cost some TTFT."
        case "own_prefill" if engine["batching"] == "padded":
            options, reason = "--batching continuous", "Padded batching holds every reply until its group has ended."
        case "own_prefill" if judged.table["prompt_tokens"][judged["broke_ttft"]].median() > budget:
            options, reason = f"--token-budget {2 * budget}", "Their prompts took several steps."
        case "large_batch":
            options = f"--max-seqs {_batch_within_limits(judged)}"
            reason = "Steps slow down as they fill. Fewer slots move that wait into the queue."
        case "own_prefill" | "own_decoding":
            options, reason = (
                None,
                "Scheduling cannot shorten this. It takes a faster device, a smaller model or a looser limit.",
            )
        case "client":
            options, reason = None, "Raise max_concurrency if the workload sets it, and otherwise --workers."
        case "queue_full":
            options, reason = (
                f"--max-queue {2 * (engine['max_queue'] or 4)}",
                "A longer queue turns refusals into waits.",
            )
        case _:
            options, reason = None, "See their errors."
    if cause in ("slot", "budget", "kv") and engine["policy"] == "fcfs" and len(judged.run.info.classes) > 1:
        reason += " All classes share one queue; --policy fair or priority can shield one from another."
    return {"try": options, "advice": reason}


def _kv_peak(steps: Any, engine: dict[str, Any]) -> float:
    return float(steps["kv_used_tokens"].max() / engine["kv_tokens"])


def _budget_within_limits(judged: RequestMetrics) -> int:
    """The largest power of two below today's steps whose steps should keep the limits on gaps."""
    steps = judged.run.steps
    assert steps is not None
    tokens = steps["prefill_tokens"] + steps["decode_tokens"]
    largest = steps[tokens >= tokens.max() / 2]
    token_s = (largest["duration_s"] / tokens[largest.index]).median()
    fitting = min(judged["max_itl_limit_s"].min(), 2 * judged["tpot_limit_s"].min()) * 0.7 / token_s
    return 1 << max(int(min(fitting, tokens.max() / 2)).bit_length() - 1, 4)


def _batch_within_limits(judged: RequestMetrics) -> int:
    """A batch smaller than today's, whose decode steps should keep the limits on gaps."""
    steps = judged.run.steps
    assert steps is not None
    usual = steps.groupby("sequences")["duration_s"].median()
    fitting = usual.index[usual.cummax() <= 0.9 * min(judged["max_itl_limit_s"].min(), judged["tpot_limit_s"].min())]
    return max(min(int(steps["sequences"].quantile(0.9)) // 2, max(fitting, default=1)), 1)


def evidence(judged: RequestMetrics, summary: dict[str, Any]) -> list[str]:
    """Facts about the misses at a server that gives no step log. They do not add up to a cause."""
    misses = judged.table[judged["counted"] & ~judged["attained"]]
    if not judged.has_slo or not len(misses):
        return []
    engine, queue, late = summary["engine"], summary["latency_ms"]["queue"], misses[misses["broke_ttft"]]
    facts = []
    if failed := int(misses["outcome"].isin(["error", "timeout", "rejected"]).sum()):
        facts.append(f"{failed:,} of the {len(misses):,} that missed failed or were refused.")
    if (late_s := late["ttft_s"].sum()) and (held := (late["ttft_s"] - late["ttft_from_send_s"]).sum() / late_s) > 0.05:
        facts.append(f"Late first tokens spent {percent(held)} of their wait in the client, before the send.")
    if len(late) and queue["mean"] is not None:
        mean_ttft = milliseconds(summary["latency_ms"]["ttft"]["mean"])
        facts.append(
            f"The server reports a mean queue time of {milliseconds(queue['mean'])}, of a mean TTFT of {mean_ttft}."
        )
    if engine["peak_waiting"] is not None:
        facts.append(f"When its metrics were read, at most {pluralize(int(engine['peak_waiting']), 'request')} waited.")
    if engine["peak_kv_usage"] is not None:
        facts.append(f"Its KV cache was at most {percent(engine['peak_kv_usage'])} full.")
    if engine["preemptions"] is not None:
        facts.append(f"It counted {pluralize(engine['preemptions'], 'preemption')}.")
    return [*facts, "This server gives no step log, so the time of a miss cannot be split into causes."]
