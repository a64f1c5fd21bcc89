"""Confidence intervals that allow for the correlation between neighbouring requests.

A run is cut into ten stretches. Neighbours share a queue, but stretches are close to independent, so the spread of a
figure over the stretches gives its standard error.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from cbench.harness.analysis.figures import PERCENTILES, attainment, goodput
from cbench.harness.analysis.judged import Mask, RequestMetrics
from cbench.harness.analysis.live import SLACK_S
from cbench.harness.arrays import Floats

STRETCHES = 10
_REACH = 3.0  # in standard errors
COMPARED_LATENCIES = ("queue", "ttft", "itl", "tpot", "e2e")


@dataclass(frozen=True)
class Estimate:
    value: float
    stretches: Floats  # NaN where a stretch has nothing to go on
    least_variance: float = 0.0

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.stretches - other.stretches)

    @property
    def degrees(self) -> int:
        return int(np.isfinite(self.stretches).sum()) - 1

    @property
    def variance(self) -> float:
        """Around the whole run's value, since a tail percentile of a short stretch is biased. NaN if unknown."""
        if self.degrees < 4:
            return np.nan
        squares = float(np.nansum((self.stretches - self.value) ** 2))
        return max(squares / (self.degrees * (self.degrees + 1)), self.least_variance)


def half_width(variance: float, degrees: float, confidence: float = 0.95) -> float:
    return float(stdtrit(max(degrees, 1), (1 + confidence) / 2) * np.sqrt(variance))


def estimates(judged: RequestMetrics, rank: Floats | None = None) -> dict[str, Estimate]:
    """`rank` places each request between 0 and 1; by default in order of arrival."""
    count = len(judged.table)
    stretch = np.floor((np.arange(count) / max(count, 1) if rank is None else rank) * STRETCHES)
    parts = [stretch == index for index in range(STRETCHES)]
    found: dict[str, Estimate] = {}
    for name in COMPARED_LATENCIES:
        found |= {f"{name}_{label}_ms": own for label, own in _percentiles(judged, name, parts).items()}
    if judged.busy_s:
        found["requests_per_s"] = _rate(judged, judged["ok"])
        found["output_tokens_per_s"] = _rate(judged, judged["ok"] * judged["output_tokens"])
    if judged.has_slo:
        shares = np.array([attainment(judged, rows) for rows in (judged.everyone, *parts)], float)
        found["attainment"] = Estimate(float(shares[0]), shares[1:])
        found["goodput_per_s"] = _goodput(judged)
    return {name: estimate for name, estimate in found.items() if np.isfinite(estimate.value)}


def intervals(judged: RequestMetrics) -> dict[str, list[float] | None]:
    """95% intervals for the summary."""
    found: dict[str, list[float] | None] = {}
    for name, estimate in estimates(judged).items():
        half = half_width(estimate.variance, estimate.degrees)
        found[name] = [max(estimate.value - half, 0.0), estimate.value + half] if np.isfinite(half) else None
        if name == "attainment":  # stretches with no miss have no spread, yet prove only so much
            low, high = wilson(estimate.value, int(judged["counted"].sum()))
            wide = found[name] or [low, high]
            found[name] = [min(wide[0], low), min(max(wide[1], high), 1.0)]
    return found


def wilson(share: float, count: int, confidence: float = 0.95) -> tuple[float, float]:
    z2 = ndtri((1 + confidence) / 2) ** 2 / count
    centre, half = share + z2 / 2, np.sqrt(z2 * (share * (1 - share) + z2 / 4))
    return max(float((centre - half) / (1 + z2)), 0.0), min(float((centre + half) / (1 + z2)), 1.0)


def _percentiles(judged: RequestMetrics, name: str, parts: list[Mask]) -> dict[str, Estimate]:
    """Where latencies come in steps or have a long tail, a percentile moves further than its stretches show.

    So its error is at least Woodruff's: how far it would move if its rank were off by that rank's own error.
    """
    whole, ranks = judged.latencies(name, judged.everyone), np.array(list(PERCENTILES.values())) / 100
    if not len(whole):
        return {}
    whole.sort()
    values = _at_ranks(whole, ranks)
    stretches, excess = np.full((STRETCHES, len(ranks)), np.nan), np.zeros((STRETCHES, len(ranks)))
    for index, rows in enumerate(parts):
        if len(own := np.sort(judged.latencies(name, rows))):
            stretches[index] = _at_ranks(own, ranks)
            excess[index] = _count_below(own, values) - len(own) * _count_below(whole, values) / len(whole)
    rank_error = np.sqrt(np.maximum((excess**2).sum(axis=0), len(whole) * ranks * (1 - ranks))) / len(whole)
    moves = np.abs([_at_ranks(whole, ranks + side * _REACH * rank_error) - values for side in (-1, 1)]).max(axis=0)
    return {
        label: Estimate(round(1e3 * float(value), 6), (1e3 * own).round(6), float(1e3 * move / _REACH) ** 2)
        for label, value, own, move in zip(PERCENTILES, values, stretches.T, moves, strict=True)
    }


def _at_ranks(ordered: Floats, ranks: Floats) -> Floats:
    """As NumPy's percentiles, without sorting again."""
    places = ranks.clip(0, 1) * (len(ordered) - 1)
    below, above = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    return below + (above - below) * (places % 1)


def _count_below(ordered: Floats, values: Floats) -> Floats:
    """A tie counts as half."""
    return (np.searchsorted(ordered, values - SLACK_S) + np.searchsorted(ordered, values + SLACK_S)) / 2


def _rate(judged: RequestMetrics, amounts: Floats | Mask) -> Estimate:
    """The stretches are of time, and a request's amount is spread evenly from its first token to its last."""
    span, rows = judged.busy_s or np.nan, amounts > 0
    first, last = judged["first_token_s"][rows], judged["last_token_s"][rows]
    edges = judged["scheduled_s"].min() + np.linspace(0, span, STRETCHES + 1)[1:-1]
    done = [(amounts[rows] * ((edge - first) / np.maximum(last - first, 1e-9)).clip(0, 1)).sum() for edge in edges]
    stretches = np.diff([0, *done, amounts.sum()]) * STRETCHES / span
    return Estimate(float(amounts.sum() / span), stretches if len(amounts) >= STRETCHES else stretches * np.nan)


def _goodput(judged: RequestMetrics) -> Estimate:
    span = judged.goodput_span_s
    if not span or judged.run.info.offered_s is None:
        return _rate(judged, judged["good"]) if span else Estimate(0.0, np.full(STRETCHES, np.nan))
    counts = np.histogram(judged["scheduled_s"][judged["good"]], STRETCHES, (0, span))[0] * STRETCHES / span
    return Estimate(
        goodput(judged, judged.everyone) or 0.0, counts if len(judged.table) >= STRETCHES else counts * np.nan
    )
