"""Counts, rates and percentiles of any group of requests."""

from typing import Any

import numpy as np

from cbench.harness.analysis.judged import Mask, RequestMetrics
from cbench.harness.arrays import Floats
from cbench.harness.results.records import OUTCOMES
from cbench.harness.workload.spec.slo import LIMITS

LATENCIES = ("queue", "ttft", "ttft_from_send", "first_answer", "itl", "tpot", "e2e", "preempted", "cancel_to_release")
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99}


def spread_ms(seconds: Floats) -> dict[str, Any]:
    """It may reorder `seconds`."""
    if not len(seconds):
        return {"count": 0, **dict.fromkeys(("mean", *PERCENTILES, "max"))}
    mean, found = seconds.mean(), np.percentile(seconds, [*PERCENTILES.values(), 100], overwrite_input=True)
    values = (np.array([mean, *found]) * 1e3).round(6).tolist()
    return {"count": len(seconds), **dict(zip(("mean", *PERCENTILES, "max"), values, strict=True))}


def group_figures(judged: RequestMetrics, rows: Mask, *, has_slo: bool) -> dict[str, Any]:
    ok, span = rows & judged["ok"], judged.busy_s
    outcomes = judged.table["outcome"][rows].value_counts()
    totals = {"requests": ok.sum(), **{name: judged[name][ok].sum() for name in ("output_tokens", "prompt_tokens")}}
    slo = {"attainment": attainment(judged, rows), "goodput_per_s": goodput(judged, rows)}
    return {
        "requests": {"scheduled": int(rows.sum()), **{name: int(outcomes.get(name, 0)) for name in OUTCOMES}},
        "throughput": {f"{n}_per_s": float(t / span) if span and t >= 0 else None for n, t in totals.items()},
        "latency_ms": {name: spread_ms(judged.latencies(name, rows)) for name in LATENCIES},
        "slo": (slo if has_slo else dict.fromkeys(slo))
        | {"broken": {name: int((rows & judged[f"broke_{name}"]).sum()) for name in LIMITS} if has_slo else None},
    }


def attainment(judged: RequestMetrics, rows: Mask) -> float | None:
    counted = rows & judged["counted"]
    return float(judged["attained"][counted].mean()) if counted.any() else None


def goodput(judged: RequestMetrics, rows: Mask) -> float | None:
    if span := judged.goodput_span_s:
        return float((rows & judged["good"]).sum() / span)
    return 0.0 if rows.any() else None


def by_prompt_length(judged: RequestMetrics) -> list[dict[str, Any]]:
    """In bands that double. A run whose prompts all lie in one band has none."""
    lengths = judged.table["prompt_tokens"].fillna(judged.table["asked_prompt_tokens"]).to_numpy()
    bands = np.floor(np.log2(np.maximum(lengths, 1)))
    present = np.unique(bands[~np.isnan(bands)])
    return [
        {
            "from_tokens": 2 ** int(band),
            "to_tokens": 2 ** int(band + 1) - 1,
            "requests": int((bands == band).sum()),
            "attainment": attainment(judged, bands == band) if judged.has_slo else None,
            "latency_ms": {name: spread_ms(judged.latencies(name, bands == band)) for name in ("ttft", "tpot", "e2e")},
        }
        for band in (present if len(present) > 1 else ())
    ]


def peak_concurrency(judged: RequestMetrics) -> int:
    """A request that ends at the instant when another is sent does not overlap it."""
    sent = np.sort(judged["sent_s"][~np.isnan(judged["sent_s"])])
    ended = np.sort(np.nan_to_num(judged["ended_s"][~np.isnan(judged["sent_s"])], nan=np.inf))
    return int((np.arange(1, len(sent) + 1) - np.searchsorted(ended, sent, side="right")).max(initial=0))
