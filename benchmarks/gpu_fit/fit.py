"""Fits the cost model's constants to measured points, by robust least squares on the logarithms."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from benchmarks.gpu_fit.measurements import Point
from benchmarks.gpu_fit.step_mix import StepMix, record_mix, step_times_ms
from cbench.engine.sim.cost.constants import Constants, KernelCosts, RuntimeCosts
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.cost.roofline import estimate_profile
from cbench.engine.sim.model.deployment import Deployment
from cbench.harness.arrays import Floats

RUNTIME_NAMES = ("vllm", "sglang", "trtllm")

# Each constant's starting guess and physical bounds. The guess also pulls weakly, where the data say little.
_KERNEL_PRIORS = {
    "bandwidth_share": (0.88, 0.6, 0.97),
    "flops_share": (0.7, 0.4, 0.9),
    "b200_flops_factor": (0.9, 0.5, 1.2),
    "fp4_flops_factor": (0.85, 0.4, 1.0),
    "fp4_bandwidth_factor": (0.85, 0.4, 1.0),
    "quantize_layer_us": (8, 0.5, 40),
    "roofline_sharpness": (2.0, 1.0, 6.0),
    "dequantize_rows": (30, 1, 200),
    "activation_passes": (12, 2, 60),
    "attention_flops_share": (0.55, 0.2, 0.8),
    "fp8_attention_factor": (1.3, 1.0, 2.0),
    "decode_query_rows": (32, 1, 128),
    "expert_flops_factor": (0.6, 0.2, 1.0),
    "weight_only_expert_factor": (0.7, 0.3, 1.0),
    "expert_read_width": (100, 5, 2000),
    "routing_spread": (0.85, 0.4, 1.0),
    "moe_layer_us": (20, 1, 100),
    "moe_launch_factor": (1.5, 1.0, 4.0),
    "nvlink_share": (0.7, 0.3, 1.0),
    "pcie_share": (0.5, 0.1, 0.9),
    "one_shot_share": (0.6, 0.1, 1.0),
    "amd_flops_factor": (0.7, 0.3, 1.2),
    "amd_bandwidth_factor": (0.85, 0.4, 1.1),
    "amd_latency_factor": (1.3, 0.5, 4),
    "latent_layer_us": (15, 1, 100),
    "expert_skew": (0.5, 0.05, 3),
    "expert_row_passes": (2, 0.3, 12),
    "exchange_share": (0.5, 0.1, 1.0),
    "network_share": (0.7, 0.2, 1.0),
    "network_us": (30, 5, 200),
    "network_exchange_us": (100, 10, 500),
}
_RUNTIME_PRIORS = {
    "matmul_factor": (1.0, 0.7, 1.3),
    "kv_bandwidth_share": (0.85, 0.4, 0.97),
    "fp8_kv_factor": (0.8, 0.5, 1.0),
    "layer_us": (35, 5, 150),
    "all_reduce_us": (4, 0.5, 30),
    "launch_layer_us": (500, 50, 2000),
    "sequence_us": (8, 0.5, 100),
    "host_sequence_us": (30, 1, 200),
    "request_ms": (10, 1, 60),
    "exchange_us": (25, 3, 200),
    "draft_pass_us": (200, 20, 3000),
    "handover_ms": (30, 3, 300),
    "prompt_token_us": (2, 0.2, 20),
}
_GUESS, _LOW, _HIGH = np.log([*_KERNEL_PRIORS.values(), *list(_RUNTIME_PRIORS.values()) * len(RUNTIME_NAMES)]).T
_PRIOR_WEIGHT = 0.15
_GRADE_WEIGHTS = {"A": 1.0, "B": 0.25}
_TTFT_WEIGHT = 0.5  # it is about twice as noisy as TPOT
_SERIES_POINTS = 20  # a longer series counts as this many points
_OUTLIER_SCALE = 0.08


def as_constants(logs: Floats, digits: int = 12) -> Constants:
    values = iter(float(f"{value:.{digits}g}") for value in np.exp(logs))
    kernels = KernelCosts(**{name: next(values) for name in _KERNEL_PRIORS})
    runtimes = {runtime: RuntimeCosts(**{name: next(values) for name in _RUNTIME_PRIORS}) for runtime in RUNTIME_NAMES}
    return Constants(kernels, runtimes)


def _profile(deployment: Deployment, constants: Constants) -> Profile:
    return estimate_profile(deployment, constants.kernels, constants.runtimes[deployment.runtime])


def mix_at_measured_tpot(point: Point, constants: Constants | None = None) -> StepMix | None:
    """An open loop's batch follows from its rate and TPOT, so its profile is first scaled to the measured TPOT."""
    machine = point.machine(constants or as_constants(_GUESS))
    if point.arrivals is not None and point.arrivals[-1]:
        mix = record_mix(point, replace(machine, profile=Profile(step_ms=point.tpot_ms)))
        if mix is None:
            return None
        tpot_ms = float(step_times_ms(machine.profile, mix.steps) @ mix.weights[:, 0])
        machine = replace(machine, profile=machine.profile.slowed(point.tpot_ms / tpot_ms))
    return record_mix(point, machine)


class Fit:
    def __init__(self, points: Sequence[Point], mixes: Sequence[StepMix]) -> None:
        self._points = points
        members = defaultdict(list)
        for index, point in enumerate(points):  # the scheduler's limits do not change a step's cost
            members[replace(point.deployment, token_budget=1 << 20, max_seqs=1)].append(index)
        self._blocks = [
            (
                deployment,
                indices,
                np.concatenate([mixes[index].steps for index in indices]),
                np.concatenate([mixes[index].weights for index in indices]),
                np.cumsum([0] + [len(mixes[index].steps) for index in indices[:-1]]),
            )
            for deployment, indices in members.items()
        ]
        self._prompts = np.array([point.prompts.mean() for point in points])
        self.measured = np.array([[point.tpot_ms, point.ttft_ms or np.nan] for point in points])
        sizes = Counter(point.series for point in points)
        weights = [_GRADE_WEIGHTS[point.grade] * min(_SERIES_POINTS / sizes[point.series], 1) for point in points]
        self._weights = np.outer(weights, [1, _TTFT_WEIGHT]) * np.isfinite(self.measured)

    def predict(self, constants: Constants, runtime: str | None = None) -> Floats:
        """Mean TPOT and TTFT of each point, or only of one runtime's."""
        predicted = np.ones((len(self._points), 2))
        for deployment, indices, steps, weights, starts in self._blocks:
            if runtime in (None, deployment.runtime):
                profile = _profile(deployment, constants)
                predicted[indices] = np.add.reduceat(step_times_ms(profile, steps)[:, None] * weights, starts)
                predicted[indices, 1] += profile.request_ms + profile.prompt_token_ms * self._prompts[indices]
        return predicted

    def solve(self, held_out: str | None = None) -> Floats:
        """The logarithms of the constants that fit every series but `held_out`."""
        kept = np.array([point.series != held_out for point in self._points])
        weights = np.concatenate([(self._weights * kept[:, None]).ravel(), np.zeros(len(_GUESS))])
        is_prior = np.arange(len(weights)) >= self._weights.size

        def loss(squares: Floats) -> Floats:
            """Cauchy loss and its derivatives, so that a stalled run cannot drag the fit. Priors are squared."""
            spread = 1 + squares / _OUTLIER_SCALE**2
            robust = weights * np.array([_OUTLIER_SCALE**2 * np.log(spread), 1 / spread, np.zeros_like(spread)])
            return np.where(is_prior, [squares, np.ones_like(spread), np.zeros_like(spread)], robust)

        bounds = (_LOW, _HIGH)
        return least_squares(self._residuals, _GUESS, self._jacobian, bounds, loss=loss, ftol=1e-4, max_nfev=30).x

    def _residuals(self, logs: Floats) -> Floats:
        errors = np.nan_to_num(np.log(self.predict(as_constants(logs)) / self.measured))
        return np.concatenate([errors.ravel(), _PRIOR_WEIGHT * (logs - _GUESS)])

    def _jacobian(self, logs: Floats) -> Floats:
        """By finite differences. A runtime's constant moves only that runtime's points."""
        owners = [None] * len(_KERNEL_PRIORS) + [runtime for runtime in RUNTIME_NAMES for _ in _RUNTIME_PRIORS]
        base = {owner: self.predict(as_constants(logs), owner) for owner in set(owners)}
        step = 0.01
        columns = [
            np.log(self.predict(as_constants(logs + step * unit), owner) / base[owner]).ravel() / step
            for owner, unit in zip(owners, np.eye(len(logs)), strict=True)
        ]
        return np.vstack([np.column_stack(columns), _PRIOR_WEIGHT * np.eye(len(logs))])
