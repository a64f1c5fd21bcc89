import numpy as np
import pytest

from benchmarks.accuracy import simulate, with_unfitted_runtimes
from benchmarks.gpu_fit.fit import Fit, mix_at_measured_tpot
from benchmarks.gpu_fit.measurements import Point
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.constants import Constants, fitted_constants
from cbench.engine.sim.machine import find_deployment, gpu_machine
from cbench.engine.sim.model.hardware import GPUS


def point(users=0, rate=None, tpot_ms=10.0, **settings):
    gpu, random, count = GPUS["h100"], np.random.default_rng(0), 80
    given = EngineOptions(**{"model": "llama-3.1-8b", "runtime": "vllm", "prefix_cache": False} | settings)
    options = gpu_machine(gpu, given, fitted_constants()).options
    lengths = random.integers(500, 1500, count), random.integers(50, 150, count)
    load = (users, rate and np.arange(count) / rate, tpot_ms, None)
    return Point(0, "test", "A", "one", "h100", options.model, options, find_deployment(gpu, options), *lengths, *load)


@pytest.mark.parametrize(
    "case",
    [{"users": 1}, {"users": 16}, {"users": 16, "runtime": "sglang"}, {"users": 16, "kv_tokens": 8000}, {"rate": 10}],
    ids=str,
)
def test_a_priced_mix_of_steps_gives_the_simulators_mean_latencies(case):
    constants = fitted_constants()
    simulated = simulate(point(**case), constants)
    measured = point(**case, tpot_ms=simulated.tpot_ms)
    [priced] = Fit([measured], [mix_at_measured_tpot(measured, constants)]).predict(constants)
    assert priced == pytest.approx([simulated.tpot_ms, simulated.ttft_ms], rel=0.03)


def test_a_point_whose_requests_are_refused_has_no_mix():
    assert mix_at_measured_tpot(point(rate=10, max_context=600)) is None


def test_a_refit_keeps_the_costs_of_a_runtime_that_it_does_not_fit():
    shipped = fitted_constants()
    refitted = Constants(shipped.kernels, {"vllm": shipped.runtimes["sglang"]})
    assert with_unfitted_runtimes(refitted).runtimes == shipped.runtimes | {"vllm": shipped.runtimes["sglang"]}
