"""Whether two runs, or two sets of repeats, differ by more than noise."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cbench.harness.analysis.intervals import COMPARED_LATENCIES, Estimate, estimates, half_width
from cbench.harness.analysis.judged import RequestMetrics

HIGHER_IS_BETTER = ("requests_per_s", "output_tokens_per_s", "goodput_per_s", "attainment")
METRICS = (*(f"{name}_{p}_ms" for name in COMPARED_LATENCIES for p in ("p50", "p95", "p99")), *HIGHER_IS_BETTER)
# Some twenty related metrics are judged at once. At 95% each, one pair in three would show a false difference.
CONFIDENCE = 0.995
_KEY = ["class", "index"]
_LOAD_KEYS = ("arrival_process", "concurrency", "slo")
_INCIDENTAL = ("cbench", "clock_offsets_ms", "relative")


def compare(a: Sequence[RequestMetrics], b: Sequence[RequestMetrics]) -> dict[str, Any]:
    is_paired = all(_share_a_schedule(a[0], other) for other in (*a[1:], *b))
    first, second = ([estimates(run, _rank(run) if is_paired else None) for run in side] for side in (a, b))
    contracts = a[0].run.info.contract, b[0].run.info.contract
    same_terms = all(contracts[0].get(key) == contracts[1].get(key) for key in _LOAD_KEYS)
    metrics = {}
    for name in METRICS:
        if all(name in found for found in (*first, *second)):
            metrics[name] = _judge(name, [e[name] for e in first], [e[name] for e in second], is_paired=is_paired)
            if name in ("goodput_per_s", "attainment") and not same_terms:
                metrics[name] |= {"verdict": "unclear", "reason": "the runs' rates or limits differ"}
    return {
        "paired": is_paired,
        "repeats": [len(a), len(b)],
        "metrics": metrics,
        "contract_differences": {key: {"a": x, "b": y} for key, x, y in _differences(*contracts)},
        "replies": _identical_replies(a[0], b[0]) if is_paired else None,
    }


def _share_a_schedule(a: RequestMetrics, b: RequestMetrics) -> bool:
    """The same requests, at the same times up to a change of rate."""
    if a.run.info.contract.get("seed", "a") != b.run.info.contract.get("seed", "b") and not _same_times(a, b):
        return False
    both = _joined(a, b)
    same_lengths = both["asked_output_tokens_a"].equals(both["asked_output_tokens_b"])
    firsts = both[both["turn_a"] == 0]
    same_prompts = firsts["asked_prompt_tokens_a"].equals(firsts["asked_prompt_tokens_b"])
    return bool(len(both) == len(a.table) == len(b.table) and same_lengths and same_prompts)


def _same_times(a: RequestMetrics, b: RequestMetrics) -> bool:
    return np.array_equal(a["scheduled_s"], b["scheduled_s"])


def _joined(a: RequestMetrics, b: RequestMetrics) -> pd.DataFrame:
    columns = [*_KEY, "turn", "asked_prompt_tokens", "asked_output_tokens", "ok", "reply_digest"]
    return a.table[columns].merge(b.table[columns], on=_KEY, suffixes=("_a", "_b"))


def _rank(run: RequestMetrics) -> Any:
    """A request's place in its class, which is the same in every run of a schedule."""
    by_class = run.table.groupby("class")["index"]
    return ((by_class.rank() - 1) / by_class.transform("size")).to_numpy()


def _judge(name: str, a: list[Estimate], b: list[Estimate], *, is_paired: bool) -> dict[str, Any]:
    mean_a, mean_b = (_mean(side) for side in (a, b))
    if is_paired:
        within = half_width((mean_b - mean_a).variance, (mean_b - mean_a).degrees, CONFIDENCE)
    else:
        within = _welch(
            [(sum(e.variance for e in side) / len(side) ** 2, sum(e.degrees for e in side)) for side in (a, b)]
        )
    half = within
    if len(a) + len(b) > 2:  # the spread between repeats, pooled over both sides
        squares = sum((e.value - mean.value) ** 2 for side, mean in ((a, mean_a), (b, mean_b)) for e in side)
        degrees = len(a) + len(b) - 2
        half = float(np.fmax(within, half_width(squares / degrees * (1 / len(a) + 1 / len(b)), degrees, CONFIDENCE)))
    difference = mean_b.value - mean_a.value
    is_clear = abs(difference) > half + 1e-9 * abs(mean_a.value)
    is_better = (difference > 0) == (name in HIGHER_IS_BETTER)
    return {
        "a": mean_a.value,
        "b": mean_b.value,
        "difference": difference,
        "low": difference - half if np.isfinite(half) else None,
        "high": difference + half if np.isfinite(half) else None,
        "change": difference / mean_a.value if mean_a.value else None,
        "verdict": ("better" if is_better else "worse") if is_clear else "unclear",
    }


def _mean(repeats: list[Estimate]) -> Estimate:
    return Estimate(float(np.mean([e.value for e in repeats])), np.mean([e.stretches for e in repeats], axis=0))


def _welch(sides: list[tuple[float, int]]) -> float:
    variance = sum(own for own, _ in sides)
    if not variance > 0:
        return variance
    return half_width(variance, variance**2 / sum(own**2 / degrees for own, degrees in sides), CONFIDENCE)


def _differences(a: dict[str, Any], b: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key in dict.fromkeys([*a, *b]):
        x, y = a.get(key), b.get(key)
        if isinstance(x, dict) and isinstance(y, dict):
            yield from _differences(x, y, f"{path}{key}.")
        elif x != y and key not in _INCIDENTAL:
            yield path + key, x, y


def _identical_replies(a: RequestMetrics, b: RequestMetrics) -> dict[str, int] | None:
    contracts = [run.run.info.contract for run in (a, b)]
    if (
        not all(c.get("same_prompts") and not c["simulated"] for c in contracts)
        or len({c["seed"] for c in contracts}) > 1
    ):
        return None
    both = _joined(a, b).query("ok_a and ok_b")
    return {"compared": len(both), "identical": int((both["reply_digest_a"] == both["reply_digest_b"]).sum())}
