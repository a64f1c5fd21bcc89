"""Confidence intervals for samples that are correlated with their neighbours, as the latencies in one queue are.

The integrated autocorrelation time gives an effective sample size, and binomial (Clopper-Pearson) bounds on that many
samples give the interval of a fraction or of a percentile's rank.
"""

import math
from functools import cached_property

import numpy as np

from cbench.harness.analysis.quantiles import beta_quantile, normal_quantile, t_quantile
from cbench.harness.arrays import Floats, Mask

_MAX_BATCHES = 2048  # a longer series is reduced to this many batch means
_THRESHOLDS = (0.5, 0.8, 0.9, 0.95)  # the quantiles at which clustering is measured
_CLUSTER_MARGIN, _CLUSTER_ERROR = 0.25, 6.0
_TAIL_START = 0.8
_MIN_TAIL_SAMPLES = 8  # with fewer effective samples beyond a percentile, its upper bound is extrapolated
_RESOLUTION = 1e-9


def half_width(variance: float, degrees: float, confidence: float = 0.95) -> float:
    """Of Student's t interval."""
    return float(t_quantile(max(degrees, 1), (1 + confidence) / 2) * np.sqrt(variance))


def binomial_interval(fraction: float, samples: float, confidence: float = 0.95) -> tuple[float, float]:
    """Clopper-Pearson's, for a number of samples that need not be whole."""
    hits, alpha = float(fraction * samples), (1 - confidence) / 2
    low = beta_quantile(hits, samples - hits + 1, alpha) if fraction > 0 else 0.0
    high = beta_quantile(hits + 1, samples - hits, 1 - alpha) if fraction < 1 else 1.0
    return low, high


def autocorrelation_time(flags: Mask) -> float:
    """How many neighbouring samples are worth one independent sample, by Geyer's initial positive sequence."""
    fraction = np.count_nonzero(flags) / len(flags)
    if fraction in (0, 1):
        return 1.0
    size = -(-len(flags) // _MAX_BATCHES)
    means = flags[: len(flags) // size * size].reshape(-1, size).view(np.uint8).sum(axis=1, dtype=np.uint32) / size
    count = len(means)
    padded = 1 << (2 * count - 1).bit_length()  # the transform is fastest at a power of two
    covariances = np.fft.irfft(np.abs(np.fft.rfft(means - means.mean(), padded)) ** 2)[:count] / count
    pairs = covariances[: count // 2 * 2].reshape(-1, 2).sum(axis=1)
    lags = int(np.append(pairs > 0, False).argmin())
    variance = size * (2 * pairs[:lags].sum() - covariances[0])
    variance /= max(1 - 2 * lags / count, 0.25) ** 2  # subtracting the sample's own mean shrinks each covariance
    return float(np.clip(variance / (fraction * (1 - fraction)), 1, len(flags)))


def quantile(values: Floats, fraction: float) -> float:
    """For one quantile of many values, this is quicker than a Series, which sorts them."""
    above = math.ceil(fraction * (len(values) - 1) - 1e-9)
    ordered = np.partition(values, above)
    if above:
        ordered[above - 1] = ordered[:above].max()
    return _interpolate(ordered, fraction)


def _interpolate(ordered: Floats, fraction: float) -> float:
    """NumPy's linear interpolation, which on its own gives NaN next to an infinite value."""
    place = min(max(fraction, 0), 1) * (len(ordered) - 1)
    below, above = float(ordered[math.floor(place + 1e-9)]), float(ordered[math.ceil(place - 1e-9)])
    return above if math.isinf(above) else below + (above - below) * float(place % 1)


class Series:
    """Latencies in order of arrival. They may be infinite."""

    def __init__(self, values: Floats) -> None:
        self.values = values

    @cached_property
    def sorted(self) -> Floats:
        return np.sort(self.values)

    def quantile(self, fraction: float) -> float:
        return _interpolate(self.sorted, fraction)

    @cached_property
    def _cluster_size(self) -> float:
        """A lucky run shows no long cluster in its far tail, so the clusters at lower thresholds stand in for it."""
        return max(autocorrelation_time(self.values > self.quantile(q) + _RESOLUTION) for q in _THRESHOLDS)

    def effective_samples(self, exceeded: Mask | None = None) -> float:
        """For the fraction of samples that exceed some threshold."""
        cluster_size = max(self._cluster_size, 1.0 if exceeded is None else autocorrelation_time(exceeded))
        samples = len(self.values) / cluster_size
        # The cluster size is an estimate too, and is lowest in the runs that were lucky.
        return float(samples / (1 + _CLUSTER_MARGIN + _CLUSTER_ERROR / np.sqrt(samples)))

    def quantile_interval(self, fraction: float, confidence: float = 0.95) -> tuple[float, float]:
        """From order statistics. Where too few lie beyond, a queue's exponential tail gives the upper end."""
        value, tail = self.quantile(fraction), 1 - fraction
        samples = self.effective_samples(self.values > value + _RESOLUTION)
        min_tail, max_tail = binomial_interval(tail, samples, confidence)
        low, high = self.quantile(1 - max_tail), self.quantile(1 - min_tail)
        if tail * samples < _MIN_TAIL_SAMPLES:
            start = self.quantile(_TAIL_START)
            excess = self.sorted[np.searchsorted(self.sorted, start + _RESOLUTION, "right") :] - start
            if len(excess):
                error = np.sqrt(len(self.values) / (samples * len(excess)))
                scale = excess.mean() * (1 + normal_quantile((1 + confidence) / 2) * error)
                high = max(high, value + float(scale * np.log(max_tail / tail)))
        return low, high
