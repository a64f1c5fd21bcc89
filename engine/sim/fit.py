"""Fits a profile's terms to the step log of a real engine."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from cbench.engine.core.outputs import Step
from cbench.engine.sim.profile import Curve, Profile

Floats = NDArray[np.float64]

_LINEAR_TERMS = {
    "sequence_ms": "sequences",
    "context_token_ms": "context_tokens",
    "attention_pair_ms": "attention_pairs",
}


def fit_terms(steps: Sequence[Step]) -> dict[str, Any]:
    """The device's terms. None can be negative, so a larger step is never cheaper."""
    tokens = _column(steps, "prefill_tokens") + _column(steps, "decode_tokens") + _column(steps, "draft_tokens")
    token_knots, token_ramps = _ramps(tokens, (2, 4, 8, 16, 32, 64, 128, 256, 1024))
    sample_knots, sample_ramps = _ramps(_column(steps, "samples"), (1, 8, 64))
    linear = [_column(steps, field) for field in _LINEAR_TERMS.values()]
    design = np.column_stack([np.ones(len(steps)), *linear, *token_ramps, *sample_ramps])
    fitted = iter(_relative_fit(design, 1e3 * _column(steps, "duration_s")).tolist())
    terms: dict[str, Any] = {name: next(fitted) for name in ("step_ms", *_LINEAR_TERMS)}
    for name, knots in (("tokens_ms", token_knots), ("samples_ms", sample_knots)):
        curve: Curve = list(zip(knots, np.cumsum([next(fitted) for _ in knots]).tolist(), strict=True))
        terms[name] = curve
    return terms


def fit_host_terms(steps: Sequence[Step]) -> dict[str, float]:
    """The host's time lies between steps that follow each other with no wait for a request."""
    busy = [(a, b) for a, b in pairwise(steps) if b.decode_tokens and b.start_s - a.start_s - a.duration_s < 0.05]
    gaps_ms = np.array([1e3 * (b.start_s - a.start_s - a.duration_s) for a, b in busy])
    (fixed, each), _ = nnls(np.array([[1.0, a.sequences] for a, _ in busy]), gaps_ms)
    return {"host_ms": float(fixed), "host_sequence_ms": float(each)}


def prediction_error(profile: Profile, steps: Sequence[Step]) -> dict[str, float]:
    real, predicted = _column(steps, "duration_s"), np.array([profile.device_s(step) for step in steps])
    median, p95 = np.percentile(np.abs(predicted / real - 1), [50, 95])
    total = predicted.sum() / real.sum() - 1
    return {"steps": len(steps), "median": float(median), "p95": float(p95), "total": float(total)}


def _column(steps: Sequence[Step], field: str) -> Floats:
    return np.array([getattr(step, field) for step in steps], dtype=float)


def _ramps(counts: Floats, candidates: Sequence[int]) -> tuple[list[int], list[Floats]]:
    """One column for each line of a curve, rising from 0 to 1 along it."""
    most = int(counts.max())
    knots = [knot for knot in candidates if 2 * knot <= most] + [most]
    return knots, [np.clip((counts - low) / (high - low), 0, 1) for low, high in pairwise([0, *knots])]


def _relative_fit(design: Floats, times: Floats) -> Floats:
    """Errors count relative to the predicted time. Relative to the measured one, slow steps would count for less."""
    scale = np.maximum(design.max(axis=0), 1e-12)
    expected = times
    for _ in range(3):
        weights: Floats = nnls(design / scale / expected[:, None], times / expected, maxiter=10_000)[0] / scale
        expected = np.maximum(design @ weights, 1e-6)
    return weights
