"""Fits the cost model's constants to measured points, by robust least squares on the logarithms."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import least_squares

from benchmarks.gpu_fit.measurements import Point
from benchmarks.gpu_fit.priors import KERNEL_PRIORS, OF_THE_HOST, RUNTIME_PRIORS
from benchmarks.gpu_fit.settings import AMD_ENGINE
from benchmarks.gpu_fit.step_mix import PoolMix, StepMix, step_times_ms
from cbench.engine.sim.cost.constants import Constants, KernelCosts, RuntimeCosts
from cbench.engine.sim.cost.roofline import estimate_terms
from cbench.engine.sim.model.deployment import Deployment
from cbench.harness.arrays import Floats, Mask

ENGINES = ("vllm", "sglang", "trtllm", AMD_ENGINE)
NAMES = [*KERNEL_PRIORS, *(f"{engine}.{name}" for engine in ENGINES for name in RUNTIME_PRIORS)]
GUESS, _LOW, _HIGH = np.log([*KERNEL_PRIORS.values(), *list(RUNTIME_PRIORS.values()) * len(ENGINES)]).T
_SPREADS = (_HIGH - _LOW) / 4  # the bounds lie about two standard deviations from a guess
_GUESS_WEIGHT = 0.25
_ALIKE_WEIGHT = 0.3  # pulls a constant of one engine's kernels to the mean of all engines
_GRADE_WEIGHTS = {"A": 1.0, "B": 0.25}
_TTFT_WEIGHT = 0.5  # it is about twice as noisy as TPOT
_GROUP_POINTS = 40  # the points of one engine, GPU and model err together, so more of them count as this many
_OUTLIER_SCALE = 0.08
_STEP = 0.01  # of a finite difference


def _pulls() -> Floats:
    """A row for each residual of the prior, from the constants' distances to their guesses."""
    to_mean = np.kron(
        np.eye(len(ENGINES)) - 1 / len(ENGINES), np.diag([name not in OF_THE_HOST for name in RUNTIME_PRIORS])
    )
    alike = np.pad(to_mean, [(0, 0), (len(KERNEL_PRIORS), 0)])
    return np.vstack([_GUESS_WEIGHT * np.eye(len(GUESS)), _ALIKE_WEIGHT * alike]) / _SPREADS


_PULLS = _pulls()


def as_constants(logs: Floats, digits: int = 12) -> Constants:
    return _constants([float(f"{value:.{digits}g}") for value in np.exp(logs)])


def _constants(values: Sequence[Any]) -> Constants:
    each = iter(values)
    kernels = KernelCosts(**{name: next(each) for name in KERNEL_PRIORS})
    runtimes = {engine: RuntimeCosts(**{name: next(each) for name in RUNTIME_PRIORS}) for engine in ENGINES}
    return Constants(kernels, runtimes)


@dataclass(frozen=True)
class _Block:
    """The pools of several points that have the same prices."""

    engine: str
    deployment: Deployment
    points: list[int]
    steps: Floats
    weights: Floats  # a row for each step, and two columns for each point
    graph_tokens: Floats  # for each step, since they follow from the scheduler's limits


class Fit:
    def __init__(self, points: Sequence[Point], mixes: Sequence[StepMix]) -> None:
        self.points = points
        members = defaultdict[tuple[str, Deployment], list[tuple[int, PoolMix]]](list)
        for index, (point, mix) in enumerate(zip(points, mixes, strict=True)):
            for pool in mix.pools:
                members[point.engine, replace(pool.deployment, token_budget=1, max_seqs=1)].append((index, pool))
        self._blocks = [_block(*key, pools) for key, pools in members.items()]
        self._prompts = np.array([point.prompts.mean() for point in points])
        self._transfer_gb = np.array([mix.transfer_gb for mix in mixes])
        self._engines = np.array([ENGINES.index(point.engine) for point in points])
        self.measured = np.array([[point.tpot_ms, point.ttft_ms or np.nan] for point in points])
        sizes = Counter((point.grade, point.group) for point in points)
        weights = [_GRADE_WEIGHTS[p.grade] * min(_GROUP_POINTS / sizes[p.grade, p.group], 1) for p in points]
        self._weights = np.outer(weights, [1, _TTFT_WEIGHT]) * np.isfinite(self.measured)

    def predict(self, trials: Floats) -> Floats:
        """Mean TPOT and TTFT of each point, for each row of logarithms of the constants."""
        constants = _constants(list(np.exp(trials).T[:, :, None]))
        predicted = np.zeros((len(trials), len(self.points), 2))
        for block in self._blocks:
            pool, points = block.deployment.pool, block.points
            terms = estimate_terms(block.deployment, constants.kernels, constants.runtimes[block.engine])
            times_ms = step_times_ms(
                terms | {"graph_tokens": block.graph_tokens}, block.steps, overlaps=pool != "prefill"
            )
            predicted[:, points] += (times_ms @ block.weights).reshape(len(trials), -1, 2)
            if pool != "prefill":
                predicted[:, points, 1] += terms["request_ms"] + terms["prompt_token_ms"] * self._prompts[points]
            if pool == "decode":
                predicted[:, points, 1] += terms["transfer_ms"] + terms["transfer_gb_ms"] * self._transfer_gb[points]
        return predicted

    def solve(self, kept: Mask | None = None, start: Floats = GUESS) -> Floats:
        """The logarithms of the constants that fit the kept points."""
        weights = self._weights if kept is None else self._weights * kept[:, None]
        weights = np.concatenate([weights.ravel(), np.zeros(len(_PULLS))])
        is_prior = np.arange(len(weights)) >= self._weights.size

        def loss(squares: Floats) -> Floats:
            """Cauchy loss and its derivatives, so that a stalled run cannot drag the fit. Priors are squared."""
            spread = 1 + squares / _OUTLIER_SCALE**2
            robust = weights * np.array([_OUTLIER_SCALE**2 * np.log(spread), 1 / spread, np.zeros_like(spread)])
            return np.where(is_prior, [squares, np.ones_like(spread), np.zeros_like(spread)], robust)

        return least_squares(self._residuals, start, self._jacobian, (_LOW, _HIGH), loss=loss, ftol=1e-4, max_nfev=40).x

    def undetermined(self, logs: Floats) -> list[str]:
        """The constants on a bound, and those whose variance the data do not halve once some one model is left out."""
        slopes, errors = self._slopes(logs), self._residuals(logs)[: self._weights.size].reshape(-1, 2)
        weights, prior = self._weights / (1 + (errors / _OUTLIER_SCALE) ** 2), _PULLS.T @ _PULLS
        is_assumed = np.minimum(logs - _LOW, _HIGH - logs) < _STEP
        for model in {point.model for point in self.points}:
            kept = np.array([point.model != model for point in self.points])
            information = np.einsum("pm,pmi,pmj->ij", weights[kept], slopes[kept], slopes[kept], optimize=True)
            is_assumed |= np.linalg.inv(prior + information).diagonal() > np.linalg.inv(prior).diagonal() / 2
        return list(compress(NAMES, is_assumed))

    def _residuals(self, logs: Floats) -> Floats:
        errors = np.nan_to_num(np.log(self.predict(logs[None])[0] / self.measured))
        return np.concatenate([errors.ravel(), _PULLS @ (logs - GUESS)])

    def _jacobian(self, logs: Floats) -> Floats:
        return np.vstack([self._slopes(logs).reshape(-1, len(logs)), _PULLS])

    def _slopes(self, logs: Floats) -> Floats:
        """Of each point's two logarithms. A point has one engine, so one trial moves a constant of all engines."""
        shared, own = len(KERNEL_PRIORS), len(RUNTIME_PRIORS)
        trial_of = np.array([*range(shared), *list(range(shared, shared + own)) * len(ENGINES)])
        moves = np.arange(-1, shared + own)[:, None] == trial_of
        predicted = np.log(self.predict(logs + _STEP * moves))
        slopes = (predicted[1:] - predicted[0]).transpose(1, 2, 0)[:, :, trial_of] / _STEP
        engine_of = np.arange(len(ENGINES)).repeat(own)
        slopes[:, :, shared:] *= (self._engines[:, None] == engine_of)[:, None]
        return slopes


def _block(engine: str, deployment: Deployment, members: list[tuple[int, PoolMix]]) -> _Block:
    pools = [pool for _, pool in members]
    graph_tokens = [np.full(len(pool.steps), pool.deployment.measured_graph_tokens) for pool in pools]
    steps, weights = np.concatenate([pool.steps for pool in pools]), block_diag(*(pool.weights for pool in pools))
    return _Block(engine, deployment, [index for index, _ in members], steps, weights, np.concatenate(graph_tokens))
