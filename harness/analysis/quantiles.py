"""Quantiles of the normal, Student's t and beta distributions. SciPy's take a third of a short run to import."""

import math
from functools import lru_cache
from itertools import count
from statistics import NormalDist

normal_quantile = NormalDist().inv_cdf
_LAST_MISS = 1e-6  # in the log of the probability. Newton's method squares it in the step that follows
_FRACTION_PRECISION = 1e-14


@lru_cache(1024)
def t_quantile(degrees: float, probability: float) -> float:
    if math.isinf(degrees) or probability == 0.5:
        return normal_quantile(probability)
    log_odds = _beta_log_odds(degrees / 2, 0.5, 2 * min(probability, 1 - probability))
    return math.copysign(math.sqrt(degrees * math.exp(-log_odds)), probability - 0.5)


def beta_quantile(a: float, b: float, probability: float) -> float:
    log_odds = _beta_log_odds(a, b, probability) if probability < 0.5 else -_beta_log_odds(b, a, 1 - probability)
    return math.exp(_log_sigmoid(log_odds))


def _beta_log_odds(a: float, b: float, probability: float) -> float:
    """The quantile, as log(x / (1 - x)). The log of the CDF is concave in that, so Newton's method converges."""
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    log_odds, miss = math.log(a / b) + normal_quantile(probability) * math.sqrt(1 / a + 1 / b), math.inf
    while abs(miss) > _LAST_MISS:
        log_x, log_rest = _log_sigmoid(log_odds), _log_sigmoid(-log_odds)
        log_density = a * log_x + b * log_rest - log_beta
        if log_odds < math.log((a + 1) / (b + 1)):
            log_cdf = log_density - math.log(a * _continued_fraction(a, b, math.exp(log_x)))
        else:
            log_cdf = math.log1p(-math.exp(log_density) / (b * _continued_fraction(b, a, math.exp(log_rest))))
        miss = log_cdf - math.log(probability)
        log_odds -= miss * math.exp(log_cdf - log_density)
    return log_odds


def _continued_fraction(a: float, b: float, x: float) -> float:
    """That of the incomplete beta function, by Lentz's method. It converges quickly below the distribution's mean."""
    value, above, below = 1.0, 1.0, 0.0
    for step in count(1):
        half = step // 2
        factor = -(a + half) * (a + b + half) if step % 2 else half * (b - half)
        term = factor * x / ((a + step - 1) * (a + step))
        above, below = 1 + term / above, 1 / (1 + term * below)
        value *= above * below
        if step % 2 and not abs(above * below - 1) > _FRACTION_PRECISION:
            break
    return value


def _log_sigmoid(log_odds: float) -> float:
    return min(log_odds, 0) - math.log1p(math.exp(-abs(log_odds)))
