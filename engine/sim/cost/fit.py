"""Fits a profile's terms to measured times, by non-negative least squares (NNLS): a larger step is never cheaper."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.profile import Curve, Profile

Floats = NDArray[np.float64]

_LINEAR_TERMS = ("step_ms", "prefill_step_ms", "sequence_ms", "context_token_ms", "attention_pair_ms")
_TOKEN_KNOTS = (2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
_SAMPLE_KNOTS = (8, 64)
_MAX_HOST_GAP_S = 0.05


@dataclass(frozen=True)
class StepBasis:
    """A step's time is linear in the profile's terms, with one weight for each segment of a curve."""

    token_knots: list[int]
    sample_knots: list[int]

    @classmethod
    def covering(cls, steps: Sequence[Step]) -> Self:
        return cls(_knots(_tokens(steps), _TOKEN_KNOTS), _knots(_column(steps, "samples"), _SAMPLE_KNOTS))

    def design_matrix(self, steps: Sequence[Step]) -> Floats:
        counts = [_column(steps, field) for field in ("sequences", "context_tokens", "attention_pairs")]
        linear = [np.ones(len(steps)), _column(steps, "prefill_tokens") > 0, *counts]
        ramps = _ramps(_tokens(steps), self.token_knots) + _ramps(_column(steps, "samples"), self.sample_knots)
        return np.column_stack(linear + ramps)

    def curvature_matrix(self, profile: Profile) -> Floats:
        """A row for each bend of the token curve, relative to the time there. It settles what the data leave open."""
        knots, first = self.token_knots, len(_LINEAR_TERMS)
        widths = np.diff([0, *knots])
        rows = np.zeros((len(knots) - 1, first + len(knots) + len(self.sample_knots)))
        for index, knot in enumerate(knots[:-1]):
            step_ms = 1e3 * profile.device_s(Step(sequences=1, prefill_tokens=knot))
            rows[index, first + index : first + index + 2] = (
                np.array([-1, 1]) / widths[index : index + 2] * knot / step_ms
            )
        return rows

    def profile(self, weights: Floats) -> Profile:
        linear, tokens, samples = np.split(weights, np.cumsum([len(_LINEAR_TERMS), len(self.token_knots)]))
        terms = dict(zip(_LINEAR_TERMS, linear.tolist(), strict=True))
        terms["step_ms"] = max(terms["step_ms"], 1e-3)
        curves = {"tokens_ms": _curve(self.token_knots, tokens), "samples_ms": _curve(self.sample_knots, samples)}
        return Profile.model_validate({**terms, **curves})


def fit_steps(steps: Sequence[Step]) -> Profile:
    """The device's terms, from an engine's step log."""
    basis = StepBasis.covering(steps)
    return basis.profile(relative_fit(basis.design_matrix(steps), 1e3 * _column(steps, "duration_s")))


def fit_host_terms(steps: Sequence[Step]) -> dict[str, float]:
    """The host's time lies between steps that follow each other with no wait for a request."""
    gaps = [(a.sequences, b.start_s - a.start_s - a.duration_s) for a, b in pairwise(steps) if b.decode_tokens]
    sequences, gaps_s = np.array([gap for gap in gaps if 0 <= gap[1] + 1e-6 < _MAX_HOST_GAP_S]).T
    (fixed, each), _ = nnls(np.column_stack([np.ones(len(sequences)), sequences]), 1e3 * gaps_s)
    return {"host_ms": float(fixed), "host_sequence_ms": float(each)}


def step_errors(profile: Profile, steps: Sequence[Step]) -> dict[str, float]:
    real, predicted = _column(steps, "duration_s"), np.array([profile.device_s(step) for step in steps])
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


def _column(steps: Sequence[Step], field: str) -> Floats:
    return np.array([getattr(step, field) for step in steps], dtype=float)


def _tokens(steps: Sequence[Step]) -> Floats:
    return _column(steps, "prefill_tokens") + _column(steps, "decode_tokens") + _column(steps, "draft_tokens")


def _knots(counts: Floats, candidates: Sequence[int]) -> list[int]:
    largest = int(counts.max())
    return [knot for knot in candidates if 2 * knot <= largest] + [largest]


def _ramps(counts: Floats, knots: Sequence[int]) -> list[Floats]:
    """One column for each segment of a curve, rising from 0 to 1 along it."""
    return [np.clip((counts - low) / (high - low), 0, 1) for low, high in pairwise([0, *knots])]


def _curve(knots: Sequence[int], rises: Floats) -> Curve:
    return list(zip(knots, np.cumsum(rises).tolist(), strict=True))
