"""How far apart two points' scores can be by chance. They share a schedule, so its luck cancels in their ratio."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbench.harness.analysis.intervals import NUM_BATCHES, RunEstimates, batch_means_variance
from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.analysis.statistics import half_width
from cbench.harness.arrays import Floats, Ints
from cbench.harness.results.config import token_rate
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import SweepPoint


def score_batches(runs: Sequence[Path]) -> list[float]:
    """The score in each tenth of a point's runs, as a share of its mean. Empty if they have too few requests."""
    repeats = [request_metrics(read_run(run)) for run in runs]
    if min(len(metrics.table) for metrics in repeats) < NUM_BATCHES:
        return []
    batches = np.mean([_score_batches(metrics) for metrics in repeats], axis=0)
    return (batches / batches.mean()).round(4).tolist() if batches.mean() > 0 else []


def _score_batches(metrics: RequestMetrics) -> Floats:
    """A request's place in its class is the same in every run of a schedule."""
    by_class = metrics.table.to_pandas(["class", "index"]).groupby("class")["index"]
    places = (by_class.rank() / by_class.transform("size")).rank(method="first").to_numpy(int) - 1
    in_time = places * NUM_BATCHES // len(places)
    attainments = np.array([metrics.attainment(in_time == batch) for batch in range(NUM_BATCHES)], float)
    # A simulation does not drift, so its batches are interleaved, and its first and last waves count as no noise.
    batch_ids = places % NUM_BATCHES if metrics.run.info.config.target.simulated else in_time
    return np.nan_to_num(attainments, nan=1.0) * _rates(metrics, batch_ids)


def _rates(metrics: RequestMetrics, batch_ids: Ints) -> Floats:
    """In proportion to how fast each batch was served, where that can vary by chance."""
    info = metrics.run.info
    if info.offered_s is None and info.concurrency:  # by Little's law, which the users' waves do not disturb
        seconds = [metrics.latencies("e2e", batch_ids == batch) for batch in range(NUM_BATCHES)]
        return np.array([len(batch) / (batch.sum() or math.inf) for batch in seconds])
    is_rate_given = metrics.has_slo and info.offered_s is not None
    if is_rate_given or info.config.target.simulated:
        return np.ones(NUM_BATCHES)
    rates = RunEstimates(metrics, metrics.all_rows, is_overloaded=False).rate_batches
    return rates.get(token_rate(info.config), (0, np.ones(NUM_BATCHES)))[1]


def difference_noise(a: SweepPoint, b: SweepPoint) -> float:
    """Half the 95% interval of the difference of their scores."""
    if not (a.batches and b.batches):
        return math.inf
    within = half_width(*batch_means_variance(0.0, np.subtract(a.batches, b.batches)))
    return max(within * math.sqrt(a.score * b.score), math.hypot(a.noise, b.noise))
