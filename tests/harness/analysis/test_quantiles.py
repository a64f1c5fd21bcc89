import math
from itertools import product

import pytest
from scipy.special import betaincinv, stdtrit

from cbench.harness.analysis.quantiles import beta_quantile, t_quantile

PROBABILITIES = (1e-6, 0.0025, 0.025, 0.3, 0.5, 0.8, 0.975, 0.9975)


def test_beta_quantiles_equal_scipys_from_a_sliver_of_a_sample_to_millions():
    sizes = (1e-7, 0.001, 0.15, 0.5, 1, 2, 7.3, 100, 4e4, 3e7)
    for a, b, probability in product(sizes, sizes, PROBABILITIES):
        if max(a, b) >= 0.5:  # as in every binomial interval
            expected = pytest.approx(betaincinv(a, b, probability), rel=1e-6, abs=1e-12)
            assert beta_quantile(a, b, probability) == expected, (a, b, probability)


def test_t_quantiles_equal_scipys():
    for degrees, probability in product((1, 1.7, 2, 9, 30.5, 1e4, math.inf, math.nan), PROBABILITIES):
        expected = 0 if probability == 0.5 else stdtrit(degrees, probability)
        assert t_quantile(degrees, probability) == pytest.approx(
            expected, rel=1e-7, nan_ok=True
        )  # SciPy 1.12 gives 8 digits
