"""Reads a curve from a table of times and rates."""

from functools import lru_cache

import numpy as np

from cbench.harness.workload.curve import Curve
from cbench.harness.workload.spec.rates import RateFile


@lru_cache(maxsize=16)
def read_rates(file: RateFile) -> tuple[Curve, tuple[str, ...]]:
    times_s, rates = np.loadtxt(file.path, delimiter=",", skiprows=1, unpack=True)
    return Curve.from_samples(times_s, rates), ()
