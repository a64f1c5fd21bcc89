"""Whether two runs, or two sets of repeats, differ by more than noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cbench.harness.analysis.intervals import NUM_BATCHES, Estimate, RunEstimates, batch_means_variance
from cbench.harness.analysis.quantiles import normal_quantile
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.statistics import half_width
from cbench.harness.arrays import Floats
from cbench.harness.metrics import COMPARED_LATENCIES, METRICS, PERCENTILES, percentile_name
from cbench.harness.results.config import Contract
from cbench.harness.results.studies import Difference, IdenticalResponses, MetricChange

# Some twenty related metrics are compared at once. At 95% each, one pair in three would show a false difference.
CONFIDENCE = 0.995
_SAME_RATE = 0.05
_MIN_FAILURES = 0.001  # of the requests
_INCIDENTAL = ("cbench", "clock_offsets_ms", "relative")
_SLO_METRICS = ("goodput_per_s", "attainment")

Runs = Sequence[RequestMetrics]  # the repeats of one side


@dataclass(frozen=True)
class _Sample:
    """One metric of one run."""

    estimate: Estimate
    batch_values: Floats  # NaN where a batch has no sample


def are_paired(a: Runs, b: Runs) -> bool:
    return all(_share_a_schedule(a[0], other) for other in (*a[1:], *b))


def compare_metrics(
    a: Runs, b: Runs, traffic_class: str | None = None, min_effect: float = 0.05
) -> dict[str, MetricChange]:
    """Over one class, or over all requests."""
    is_paired, is_comparable = are_paired(a, b), same_slo_and_load(a[0], b[0], traffic_class)
    latencies = [name for name in COMPARED_LATENCIES if any(run.has_own(name) for run in (*a, *b))]
    samples_a, samples_b = (
        [_samples(run, traffic_class, latencies, is_paired=is_paired) for run in side] for side in (a, b)
    )
    changes = {}
    for name in METRICS:
        if not all(name in samples for samples in (*samples_a, *samples_b)):
            continue
        change = _change(name, [s[name] for s in samples_a], [s[name] for s in samples_b], is_paired=is_paired)
        if name in _SLO_METRICS and not is_comparable:
            change.verdict, change.reason = "unclear", "the runs' rates or limits differ"
        elif change.verdict == "unclear":
            change.evidence = "no_change" if _rules_out_regression(name, change, min_effect) else "too_little_data"
        changes[name] = change
    return changes


def same_slo_and_load(a: RequestMetrics, b: RequestMetrics, traffic_class: str | None = None) -> bool:
    """Only then do goodput and attainment mean the same on both sides."""
    classes_a, classes_b = a.run.info.classes, b.run.info.classes
    if classes_a.keys() != classes_b.keys():
        return False
    names = [traffic_class] if traffic_class else list(classes_a)
    same_slo = all(classes_a[name].same_slo(classes_b[name]) for name in names)
    return same_slo and math.isclose(_load(a), _load(b), rel_tol=_SAME_RATE)


def failure_shares(a: Runs, b: Runs) -> tuple[float, float] | None:
    """Of both sides, if the second has failures where the first had none, or more of them than chance explains."""
    (failed_a, size_a), (failed_b, size_b) = (
        (sum(int(run.outcomes.failed.sum()) for run in side), sum(len(run.table) for run in side)) for side in (a, b)
    )
    share_a, share_b, pooled = failed_a / size_a, failed_b / size_b, (failed_a + failed_b) / (size_a + size_b)
    chance = normal_quantile(CONFIDENCE) * math.sqrt(pooled * (1 - pooled) * (1 / size_a + 1 / size_b))
    return (share_a, share_b) if share_b - share_a > max(chance * bool(failed_a), _MIN_FAILURES) else None


def _load(run: RequestMetrics) -> float:
    """The declared or else the offered rate; in a closed loop, the number of users."""
    info = run.run.info
    if info.offered_s is None:
        return info.concurrency or float((run["scheduled_s"] <= 0).sum())
    declared = [traffic.declared_rate_per_s or 0 for traffic in info.classes.values()]
    return sum(declared) if all(declared) else (info.planned_requests or len(run.table)) / info.offered_s


def _share_a_schedule(a: RequestMetrics, b: RequestMetrics) -> bool:
    """The same requests, at the same times up to a change of rate."""
    seed_a, seed_b = a.run.info.config.seed, b.run.info.config.seed
    if (seed_a is None or seed_a != seed_b) and not np.array_equal(a["scheduled_s"], b["scheduled_s"]):
        return False
    both = _joined(a, b)
    same_lengths = both["asked_output_tokens_a"].equals(both["asked_output_tokens_b"])
    firsts = both[both["turn_a"] == 0]
    same_prompts = firsts["asked_prompt_tokens_a"].equals(firsts["asked_prompt_tokens_b"])
    return bool(len(both) == len(a.table) == len(b.table) and same_lengths and same_prompts)


def _joined(a: RequestMetrics, b: RequestMetrics) -> pd.DataFrame:
    columns = ["class", "index", "turn", "asked_prompt_tokens", "asked_output_tokens", "ok", "reply_digest"]
    return a.table.to_pandas(columns).merge(b.table.to_pandas(columns), on=["class", "index"], suffixes=("_a", "_b"))


def _samples(
    run: RequestMetrics, traffic_class: str | None, latencies: list[str], *, is_paired: bool
) -> dict[str, _Sample]:
    rows = run.where("class", traffic_class) if traffic_class else run.all_rows
    estimates = RunEstimates(run, rows, is_overloaded=False, confidence=CONFIDENCE, latencies=latencies)
    batch_values = {name: values for name, (_, values) in estimates.rate_batches.items()}
    if is_paired:
        # A request's place in its class is the same in every run of a schedule.
        by_class = run.table.to_pandas(["class", "index"]).groupby("class")["index"]
        batch_ids = ((by_class.rank() - 1) / by_class.transform("size") * NUM_BATCHES).to_numpy(int)
        batches = [rows & (batch_ids == index) for index in range(NUM_BATCHES)]
        batch_values["attainment"] = np.array([run.attainment(batch) for batch in batches], float)
        for name in latencies:
            by_batch = np.array([_percentiles_ms(run.latencies(name, batch)) for batch in batches])
            batch_values |= {percentile_name(name, p): v for p, v in zip(PERCENTILES, by_batch.T, strict=True)}
    return {name: _Sample(found, batch_values.get(name, np.empty(0))) for name, found in estimates.estimates.items()}


def _percentiles_ms(seconds: Floats) -> Floats:
    if not len(seconds):
        return np.full(len(PERCENTILES), np.nan)
    return (1e3 * np.percentile(seconds, list(PERCENTILES.values()))).round(6)


def _change(name: str, a: list[_Sample], b: list[_Sample], *, is_paired: bool) -> MetricChange:
    values_a, values_b = (np.array([sample.estimate.value for sample in side]) for side in (a, b))
    mean_a, mean_b = float(values_a.mean()), float(values_b.mean())
    difference = mean_b - mean_a
    below, above = _paired_margins(a, b, difference) if is_paired else _unpaired_margins(a, b)
    if degrees := len(a) + len(b) - 2:  # the spread between repeats, pooled over both sides
        variance = (values_a.var() * len(a) + values_b.var() * len(b)) / degrees * (1 / len(a) + 1 / len(b))
        between = half_width(variance, degrees, CONFIDENCE)
        below, above = max(below, between), max(above, between)
    low, high, rounding = difference - below, difference + above, 1e-9 * abs(mean_a)
    is_significant = low > rounding or high < -rounding
    is_better = (difference > 0) == METRICS[name].higher_is_better
    return MetricChange(
        a=mean_a,
        b=mean_b,
        difference=difference,
        low=low if math.isfinite(low) else None,
        high=high if math.isfinite(high) else None,
        change=difference / mean_a if mean_a else None,
        verdict=("better" if is_better else "worse") if is_significant else "unclear",
    )


def _paired_margins(a: list[_Sample], b: list[_Sample], difference: float) -> tuple[float, float]:
    """Batch means of the differences, in which the luck of the shared schedule cancels."""
    batches_a, batches_b = (np.mean([sample.batch_values for sample in side], axis=0) for side in (a, b))
    half = half_width(*batch_means_variance(difference, batches_b - batches_a), CONFIDENCE)
    below, above = _unpaired_margins(a, b)  # narrower where a large change falls on a few batches
    return min(half, below), min(half, above)


def _unpaired_margins(a: list[_Sample], b: list[_Sample]) -> tuple[float, float]:
    """Each side's margins add in quadrature (the MOVER method), which keeps their asymmetry."""

    def margins(side: list[_Sample]) -> tuple[float, float]:
        below = math.hypot(*(sample.estimate.value - sample.estimate.low for sample in side))
        above = math.hypot(*(sample.estimate.high - sample.estimate.value for sample in side))
        return below / len(side), above / len(side)

    (below_a, above_a), (below_b, above_b) = margins(a), margins(b)
    return math.hypot(below_b, above_a), math.hypot(above_b, below_a)


def _rules_out_regression(name: str, change: MetricChange, min_effect: float) -> bool:
    worst_case = change.low if METRICS[name].higher_is_better else change.high
    return worst_case is not None and abs(worst_case) <= min_effect * abs(change.a)


def contract_differences(a: Contract, b: Contract, path: str = "") -> Iterator[tuple[str, Difference]]:
    for key in dict.fromkeys([*a, *b]):
        value_a, value_b = a.get(key), b.get(key)
        if isinstance(value_a, dict) and isinstance(value_b, dict):
            yield from contract_differences(value_a, value_b, f"{path}{key}.")
        elif value_a != value_b and key not in _INCIDENTAL:
            yield path + key, Difference(value_a, value_b)


def identical_responses(a: RequestMetrics, b: RequestMetrics) -> IdenticalResponses | None:
    """For paired runs that sent the same prompts to real servers."""
    configs = a.run.info.config, b.run.info.config
    if configs[0].seed != configs[1].seed or any(c.target.simulated or not c.same_prompts for c in configs):
        return None
    both = _joined(a, b).query("ok_a and ok_b")
    return IdenticalResponses(len(both), int((both["reply_digest_a"] == both["reply_digest_b"]).sum()))
