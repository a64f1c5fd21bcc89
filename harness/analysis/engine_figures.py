"""What the engine did, from the best source at hand: its step log, its replies or its metrics."""

from typing import Any

import pandas as pd

from cbench.harness.analysis.judged import RequestMetrics

_STARVED_TTFT_MULTIPLE, _STARVED_S = 5, 10.0
CACHE_REFUSALS = ("cache_full", "cache_too_small")


def engine_figures(judged: RequestMetrics) -> dict[str, Any]:
    table, steps, samples = judged.table, judged.run.steps, judged.run.samples
    options = judged.run.info.contract.get("engine_options")
    from_steps = (
        "preemptions",
        "forced_preemptions",
        "swaps",
        "swapped_bytes",
        "evictions",
        "draft_tokens",
        "accepted_tokens",
    )
    figures: dict[str, Any] = {"steps": None, **dict.fromkeys(from_steps), "slot_utilization": None}
    if steps is not None and options and steps["duration_s"].sum():
        busy_slots = (steps["sequences"] * steps["duration_s"]).sum() / steps["duration_s"].sum()
        figures |= {name: int(steps[name].sum()) for name in from_steps}
        figures |= {"steps": len(steps), "slot_utilization": float(busy_slots / options["max_seqs"])}
    elif (told := _total(table["preemptions"])) is not None:
        figures["preemptions"] = told
    elif (scraped := _rise(samples, "preemptions")) is not None:
        figures["preemptions"] = int(scraped)
    limit = judged.run.info.starved_after_s or (table["ttft_limit_s"] * _STARVED_TTFT_MULTIPLE).replace(
        float("inf"), _STARVED_S
    )
    return figures | {
        "recomputed_tokens": _total(table["recomputed_tokens"]),
        "starved": int((table["longest_wait_s"] > limit).sum()) if table["longest_wait_s"].notna().any() else None,
        "out_of_memory": int(table["code"].isin(CACHE_REFUSALS).sum()) if options else None,
        "prefix_hit_rate": _prefix_hit_rate(table, samples),
        **_peaks(steps, samples, options),
    }


def scraped_queue_ms(samples: pd.DataFrame | None) -> dict[str, float] | None:
    """A server's histogram is too coarse for percentiles, but gives an exact mean."""
    count, total = _rise(samples, "queue_count"), _rise(samples, "queue_sum")
    return {"count": int(count), "mean": 1e3 * total / count} if count and total is not None else None


def _total(values: pd.Series) -> int | None:
    return int(values.sum()) if values.notna().any() else None


def _rise(samples: pd.DataFrame | None, counter: str) -> float | None:
    """Over the measured part. A counter that falls was reset, and has risen from zero since."""
    if samples is None or counter not in samples:
        return None
    rises = samples.groupby("replica")[counter].diff()
    rises = rises.mask(rises < 0, samples[counter])[samples["time_s"] > 0]
    return float(rises.sum()) if rises.notna().any() else None


def _prefix_hit_rate(table: pd.DataFrame, samples: pd.DataFrame | None) -> float | None:
    told = table[table["cached_tokens"].notna() & table["first_token_s"].notna()]
    if told["prompt_tokens"].sum():
        return float(told["cached_tokens"].sum() / told["prompt_tokens"].sum())
    if queries := _rise(samples, "prefix_queries"):
        return (_rise(samples, "prefix_hits") or 0) / queries
    if samples is not None and "prefix_hit_rate" in samples and (samples["time_s"] > 0).any():
        return float(samples["prefix_hit_rate"][samples["time_s"] > 0].mean())
    return None


def _peaks(steps: pd.DataFrame | None, samples: pd.DataFrame | None, options: dict[str, Any] | None) -> dict[str, Any]:
    source = pd.DataFrame() if samples is None else samples
    if steps is not None and len(steps) and options:
        source = steps[["running", "waiting"]].assign(kv_usage=steps["kv_used_tokens"] / options["kv_tokens"])
    return {
        f"peak_{name}": float(source[name].max()) if name in source else None
        for name in ("running", "waiting", "kv_usage")
    }
