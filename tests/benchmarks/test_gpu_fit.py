from dataclasses import replace

import numpy as np
import pytest

from benchmarks.accuracy import with_unfitted_runtimes
from benchmarks.gpu_fit.fit import GUESS, NAMES, Fit, as_constants
from benchmarks.gpu_fit.measurements import Point
from benchmarks.gpu_fit.predictions import predict
from benchmarks.gpu_fit.ranking import along_curves, at_measured_loads
from benchmarks.gpu_fit.settings import frontier_settings
from benchmarks.gpu_fit.step_mix import record_mix
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.constants import Constants, fitted_constants

GUESSED = as_constants(GUESS)
MOE = {"model": "qwen3-30b-a3b", "dp": 4, "ep": 4}


def point(users=0, rate=None, series="one", **settings):
    """With the latencies that the guessed constants give it."""
    random, count = np.random.default_rng(0), 80
    options = EngineOptions(**{"model": "llama-3.1-8b", "runtime": "vllm", "prefix_cache": False} | settings)
    lengths = random.integers(500, 1500, count), random.integers(50, 150, count)
    load = (users, rate and np.arange(count) / rate, 10.0, None)
    unknown = Point(0, "test", "A", options.runtime, series, "h100", options.model, options, None, *lengths, *load)
    found = predict(unknown, GUESSED)
    return replace(unknown, tpot_ms=found.tpot_ms, ttft_ms=found.ttft_ms) if found else unknown


@pytest.mark.parametrize(
    "case",
    [
        {"users": 1},
        {"users": 16},
        {"users": 16, "runtime": "sglang"},
        {"users": 16, "kv_tokens": 8000},
        {"users": 16, "replicas": 3},
        {"users": 16, "model": "gemma-3-27b", "tp": 2},
        {"rate": 10},
        {"users": 16, **MOE},
        {"users": 16, "speculate": 3, "drafter": "mtp", **MOE},
        {"users": 16, "prefill_replicas": 2, "max_seqs": 8},
        {"users": 32, "prefill_replicas": 1, "prefill_tp": 2, "replicas": 2, **MOE},
    ],
    ids=str,
)
def test_a_priced_mix_of_steps_gives_the_simulators_mean_latencies(case):
    measured = point(**case)
    [[priced]] = Fit([measured], [record_mix(measured, GUESSED)]).predict(GUESS[None])
    assert priced == pytest.approx([measured.tpot_ms, measured.ttft_ms], rel=0.03)


def test_a_point_whose_requests_are_refused_has_no_mix():
    assert record_mix(point(rate=10, max_context=600), GUESSED) is None


def test_the_fit_moves_only_what_its_points_show_and_calls_the_rest_assumed():
    points = [point(users, model=model) for users in (1, 4, 16) for model in ("llama-3.1-8b", "qwen3-0.6b")] * 6
    mixes, slower = [record_mix(each, GUESSED) for each in points[:6]] * 6, GUESS.copy()
    slower[NAMES.index("vllm.layer_us")] += 0.2
    truth = Fit(points, mixes).predict(slower[None])[0]
    fit = Fit([replace(p, tpot_ms=tpot, ttft_ms=ttft) for p, (tpot, ttft) in zip(points, truth, strict=True)], mixes)
    logs = fit.solve()
    moved = dict(zip(NAMES, logs - GUESS, strict=True))
    assert max(moved, key=moved.get) == "vllm.layer_us" and moved["network_us"] == pytest.approx(0, abs=1e-6)
    assert fit.predict(logs[None])[0] == pytest.approx(truth, rel=0.03)
    assert "network_us" in fit.undetermined(logs) and "vllm.layer_us" not in fit.undetermined(logs)


def test_layouts_are_ranked_wrongly_when_the_simulator_mistakes_one():
    runs = [predict(point(users, series=f"tp{tp}", tp=tp), GUESSED) for tp in (1, 4) for users in (1, 4, 16, 40)]
    mistaken = [replace(run, ttft_ms=run.ttft_ms + 1e4 * (run.gpus == 1)) for run in runs]
    flattered = [replace(run, ttft_ms=run.ttft_ms + 1e4 * (run.gpus == 4)) for run in runs]
    for check in (at_measured_loads, along_curves):
        assert check(runs) and all(check(runs))
        assert not all(check(mistaken) + check(flattered))


def test_sglangs_limits_are_shared_out_among_its_ranks():
    pool = {"workers": "2", "tp": "8", "ep": "8", "dp_attention": "yes", "token_budget": "65536", "max_seqs": "-1"}
    row = {"mode": "aggregated", "weights_dtype": "fp8", "kv_dtype": "", "speculation": "none", **pool}
    sglang, vllm = (frontier_settings(row | {"engine": engine}) for engine in ("sglang", "vllm"))
    assert (sglang["tp"], sglang["dp"], sglang["token_budget"], vllm["token_budget"]) == (1, 8, 8192, 65_536)
    assert "max_seqs" not in sglang


def test_a_refit_keeps_the_costs_of_a_runtime_that_it_does_not_fit():
    shipped = fitted_constants()
    refitted = Constants(shipped.kernels, {"vllm": shipped.runtimes["sglang"]})
    assert with_unfitted_runtimes(refitted).runtimes == shipped.runtimes | {"vllm": shipped.runtimes["sglang"]}
