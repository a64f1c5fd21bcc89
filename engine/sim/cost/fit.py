"""Fits a profile's terms to measured times, by non-negative least squares (NNLS): a larger step is never cheaper."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from cbench.engine.core.outputs import Step, as_columns
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.cost.terms import TERMS

Floats = NDArray[np.float64]

_RATES = [term for term in TERMS if term.is_fitted and not term.is_curve]
_CURVES = [term for term in TERMS if term.is_fitted and term.is_curve]
_KNOTS = {"tokens_ms": (2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096), "samples_ms": (8, 64)}
_MAX_HOST_GAP_S = 0.05


@dataclass(frozen=True)
class StepBasis:
    """A step's time is linear in these weights: `step_ms`, the fitted rates, and the rise of each curve's segments."""

    knots: dict[str, list[int]]  # by the curve's key

    @classmethod
    def covering(cls, steps: Sequence[Step]) -> Self:
        counts = as_arrays(steps)
        return cls({term.key: _knots(term.count(counts), _KNOTS[term.key]) for term in _CURVES})

    def design_matrix(self, steps: Sequence[Step]) -> Floats:
        counts = as_arrays(steps)
        ramps = [ramp for term in _CURVES for ramp in _ramps(term.count(counts), self.knots[term.key])]
        return np.column_stack([np.ones(len(steps)), *(term.count(counts) * term.unit for term in _RATES), *ramps])

    def curvature_matrix(self, profile: Profile) -> Floats:
        """A row for each bend of the token curve, relative to the time there. It settles what the data leave open."""
        knots, first = self.knots["tokens_ms"], 1 + len(_RATES)
        widths = np.diff([0, *knots])
        rows = np.zeros((len(knots) - 1, first + sum(map(len, self.knots.values()))))
        for index, knot in enumerate(knots[:-1]):
            step_ms = 1e3 * profile.device_s(Step(sequences=1, prefill_tokens=knot))
            rows[index, first + index : first + index + 2] = (
                np.array([-1, 1]) / widths[index : index + 2] * knot / step_ms
            )
        return rows

    def profile(self, weights: Floats) -> Profile:
        values = iter(weights.tolist())
        terms = {"step_ms": max(next(values), 1e-3)} | {term.key: next(values) for term in _RATES}
        for key, knots in self.knots.items():
            terms[key] = list(zip(knots, accumulate(islice(values, len(knots))), strict=True))
        return Profile.model_validate(terms)


def as_arrays(steps: Sequence[Step]) -> Step:
    """One step whose fields are arrays, with an element for each of these."""
    return Step(*map(np.array, as_columns(steps).values()))  # type: ignore[arg-type]


def fit_steps(steps: Sequence[Step]) -> Profile:
    """The device's terms, from an engine's step log."""
    basis = StepBasis.covering(steps)
    return basis.profile(relative_fit(basis.design_matrix(steps), 1e3 * _durations(steps)))


def fit_host_terms(steps: Sequence[Step]) -> dict[str, float]:
    """The host's time lies between steps that follow each other with no wait for a request."""
    gaps = [(a.sequences, b.start_s - a.start_s - a.duration_s) for a, b in pairwise(steps) if b.decode_tokens]
    sequences, gaps_s = np.array([gap for gap in gaps if 0 <= gap[1] + 1e-6 < _MAX_HOST_GAP_S]).T
    (fixed, each), _ = nnls(np.column_stack([np.ones(len(sequences)), sequences]), 1e3 * gaps_s)
    return {"host_ms": float(fixed), "host_sequence_ms": float(each)}


def step_errors(profile: Profile, steps: Sequence[Step]) -> dict[str, float]:
    real, predicted = _durations(steps), np.array([profile.device_s(step) for step in steps])
    median, p95 = np.percentile(np.abs(predicted / real - 1), [50, 95])
    total = predicted.sum() / real.sum() - 1
    return {"steps": len(steps), "median": float(median), "p95": float(p95), "total": float(total)}


def relative_fit(
    design: Floats, times: Floats, importance: Floats | float = 1.0, penalty: Floats | None = None
) -> Floats:
    """Errors count relative to the predicted time. Relative to the measured one, slow steps would count for less."""
    scale = np.maximum(design.max(axis=0), 1e-12)
    penalty = np.zeros((0, len(scale))) if penalty is None else penalty
    expected = times
    for _ in range(3):
        rows = np.vstack([design * (importance / expected)[:, None], penalty]) / scale
        targets = np.concatenate([times * importance / expected, np.zeros(len(penalty))])
        weights: Floats = nnls(rows, targets, maxiter=10_000)[0] / scale
        expected = np.maximum(design @ weights, 1e-6)
    return weights


def _durations(steps: Sequence[Step]) -> Floats:
    return np.array([step.duration_s for step in steps])


def _knots(counts: Floats, candidates: Sequence[int]) -> list[int]:
    largest = int(counts.max())
    return [knot for knot in candidates if 2 * knot <= largest] + [largest]


def _ramps(counts: Floats, knots: Sequence[int]) -> list[Floats]:
    """One column for each segment of a curve, rising from 0 to 1 along it."""
    return [np.clip((counts - low) / (high - low), 0, 1) for low, high in pairwise([0, *knots])]
