"""A study's view of one setting: the figures of its runs, and which setting is best."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbench.harness.analysis.intervals import half_width

Point = dict[str, Any]
_LATENCIES = ("queue", "ttft", "itl", "tpot", "e2e")
_RANKS = ("p50", "p95", "p99", "max")
_OWN_LIMIT = {"ttft": "ttft", "tpot": "tpot", "e2e": "e2e", "max_itl": "itl"}


def point_figures(summaries: Sequence[dict[str, Any]]) -> Point:
    """Means over the repeats."""

    def mean(*path: str) -> float | None:
        values = [value for summary in summaries if (value := _at(summary, path)) is not None]
        return float(np.mean(values)) if values else None

    targets = {
        name: own["slo"]["target"] for name, own in summaries[0]["classes"].items() if own["slo"]["target"] is not None
    }
    attained = {name: mean("classes", name, "slo", "attainment") for name in targets}
    causes = summaries[0]["causes"]
    return {
        "goodput_per_s": mean("slo", "goodput_per_s"),
        "attainment": mean("slo", "attainment"),
        "met": all(share is None or share >= targets[name] - 1e-12 for name, share in attained.items())
        if targets
        else None,
        "starved": mean("engine", "starved"),
        "preemptions": mean("engine", "preemptions"),
        "slot_utilization": mean("engine", "slot_utilization"),
        "requests_per_s": mean("throughput", "requests_per_s"),
        "output_tokens_per_s": mean("throughput", "output_tokens_per_s"),
        "offered_per_s": mean("client", "achieved_rate_per_s"),
        "latency_ms": {name: {p: mean("latency_ms", name, p) for p in _RANKS} for name in _LATENCIES},
        "worst_ratio": float(np.mean([_worst_ratio(summary) for summary in summaries])),
        "noise": _noise(summaries),
        "top_cause": causes[0]["label"] if causes else None,
        "warnings": sorted({warning["code"] for summary in summaries for warning in summary["warnings"]}),
    }


def score(point: Point) -> float:
    """Goodput, or throughput where no SLO was declared."""
    return float(point["output_tokens_per_s" if point["met"] is None else "goodput_per_s"] or 0)


def is_eligible(point: Point) -> bool:
    return point["status"] == "complete" and point["met"] is not False and not (point["met"] and point["starved"])


def ranked(points: Sequence[Point]) -> list[Point]:
    done = [point for point in points if point["status"] == "complete"]
    return sorted(done, key=lambda point: (not is_eligible(point), -round(score(point), 9), point["worst_ratio"]))


def mark_best(points: Sequence[Point]) -> Point | None:
    """Also marks the points that are within noise of the best as ties."""
    eligible = [point for point in ranked(points) if is_eligible(point)]
    for point in points:
        point["tie"] = False
    for point in eligible[1:]:
        point["tie"] = score(eligible[0]) - score(point) <= math.hypot(eligible[0]["noise"], point["noise"]) + 1e-9
    return eligible[0] if eligible else None


def _at(content: Any, path: Sequence[str]) -> Any:
    for key in path:
        content = content[key]
    return content


def _worst_ratio(summary: dict[str, Any]) -> float:
    ratios = [
        (own["latency_ms"][_OWN_LIMIT[name]]["p95"] or 0) / limit
        for own in summary["classes"].values()
        for name, limit in own["slo"]["limits_ms"].items()
    ]
    return float(max(ratios, default=0))


def _noise(summaries: Sequence[dict[str, Any]]) -> float:
    """Half the 95% interval of the score. Points share their arrivals, so only attainment's share of it counts."""
    first = summaries[0]
    has_slo = first["slo"]["attainment"] is not None
    scores = [
        (s["slo"]["goodput_per_s"] if has_slo else s["throughput"]["output_tokens_per_s"]) or 0 for s in summaries
    ]
    low, high = first["intervals"].get("attainment" if has_slo else "output_tokens_per_s") or (0, 0)
    within = (high - low) / 2 * (scores[0] / (first["slo"]["attainment"] or 1) if has_slo else 1)
    between = half_width(float(np.var(scores, ddof=1)) / len(scores), len(scores) - 1) if len(scores) > 1 else 0
    return float(max(within / math.sqrt(len(scores)), between))
