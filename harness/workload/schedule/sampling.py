"""Draws times and lengths from their distributions."""

import math

import numpy as np
from numpy.typing import ArrayLike

from cbench.harness.arrays import Floats, Ints
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.spec.distributions import Distribution
from cbench.harness.workload.spec.units import MAX_TOKENS


def gamma_times(seed: Seed, mean: float, cv: float, count: int) -> Floats:
    return seed.generator().gamma(cv**-2, mean * cv**2, count) if cv else np.full(count, mean)


def draw_lengths(distribution: Distribution, seed: Seed, count: int) -> Ints:
    return (
        np.rint(_unrounded(distribution, seed, count))
        .clip(distribution.min or 1, distribution.max or MAX_TOKENS)
        .astype(np.int64)
    )


def _unrounded(distribution: Distribution, seed: Seed, count: int) -> Floats | Ints:
    random, low, high = seed.generator(), distribution.min or 1, distribution.max or MAX_TOKENS
    match distribution:
        case Distribution(value=int(value)):
            return np.full(count, value)
        case Distribution(sigma=float(sigma), median=float(median)):
            return random.lognormal(math.log(median), sigma, count)
        case Distribution(sigma=float(sigma), mean=float(mean)):
            return random.lognormal(math.log(mean) - sigma**2 / 2, sigma, count)
        case Distribution(std=float(std), mean=float(mean)):
            return random.normal(mean, std, count)
        case Distribution(mean=float(mean)):
            return random.exponential(mean, count)
        case Distribution(alpha=float(alpha)):
            return low + _choose(random, np.arange(1.0, high - low + 2) ** -alpha, count)
        case Distribution(values=list(values)):
            return np.array(values)[_choose(random, distribution.weights or np.ones(len(values)), count)]
        case Distribution(quantiles=dict(quantiles)):
            shares, lengths = np.array(sorted(quantiles.items())).T
            return np.asarray(np.exp(np.interp(random.random(count), shares, np.log(lengths))))
        case Distribution(parts=list(parts)):
            chosen, drawn = _choose(random, [part.weight or 1 for part in parts], count), np.empty(count)
            for index, part in enumerate(parts):
                drawn[chosen == index] = draw_lengths(part, seed / index, int((chosen == index).sum()))
            return drawn
    return np.floor(random.uniform(low, high + 1, count))


def _choose(random: np.random.Generator, weights: ArrayLike, count: int) -> Ints:
    edges = np.cumsum(weights)
    return np.searchsorted(edges, random.random(count) * edges[-1], side="right")
