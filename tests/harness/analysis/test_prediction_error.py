from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.error_bands import AGGREGATED, DISAGGREGATED, SPECULATION, find_band, held_out_errors
from cbench.engine.sim.machine import find_deployment
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS
from cbench.engine.sim.model.hardware import GPUS
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.analysis.prediction_error import prediction_error

LLAMA_70B = ("--model", "llama-3.3-70b", "--tp", 4, "--quantization", "fp8", "--runtime", "vllm")
MEASURED_LOAD = {"prompt_tokens": 1000, "output_tokens": 900}
BAND = {
    "tpot": [0.9, 1.2],
    "ttft": [0.5, 2],
    "basis": "a test",
    "prompt_tokens": [1, 100],
    "output_tokens": [1, 100],
    "max_running": 8,
}


def test_the_band_widens_outside_the_measured_range(cbench):
    inside = cbench.run("--simulate", "h200", *LLAMA_70B, **MEASURED_LOAD)
    assert "extrapolated" not in inside.warnings and inside.summary["config"]["target"]["error_band"]["basis"]
    short = cbench.run("--simulate", "h200", *LLAMA_70B)
    other_gpu = cbench.run("--simulate", "l40s", *LLAMA_70B, **MEASURED_LOAD)
    assert "prompts of 16 tokens" in short.warnings["extrapolated"] and "L40S" in other_gpu.warnings["extrapolated"]
    for metric in ("tpot", "ttft"):
        low, high = inside.summary["prediction_error"][metric]
        for done in (short, other_gpu):
            wide_low, wide_high = done.summary["prediction_error"][metric]
            assert wide_low <= low < 1 < high < wide_high
            assert wide_high >= getattr(held_out_errors(), metric)[1]


HUGE = "llama-3.3-70b with 14 times the layers"
CHOICES = {
    "model": [*BUILT_IN_MODELS, HUGE],
    "gpu": list(GPUS),
    "runtime": list(RUNTIMES),
    "mode": [AGGREGATED, DISAGGREGATED, SPECULATION],
}


@cache
def deployment_of(model):
    found = find_deployment(GPUS["h200"], EngineOptions(model=model.split()[0]))
    return replace(found, model=replace(found.model, groups=found.model.groups * 14)) if model == HUGE else found


@cache
def band_of(model, gpu, runtime, mode, *, is_load_measured=True):
    """With the ways in which the case is unmeasured."""
    band = find_band(replace(deployment_of(model), gpu=GPUS[gpu], runtime=runtime), mode, held_out_errors())
    return prediction_error(band, is_extrapolated=bool(band.extrapolated) or not is_load_measured), band.extrapolated


def contains(wide, narrow):
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in ((wide.tpot, narrow.tpot), (wide.ttft, narrow.ttft)))


def test_less_evidence_never_gives_a_narrower_band():
    """Each case is held against those in which one unmeasured thing is replaced by a measured one."""
    measured = [model for model in BUILT_IN_MODELS if not band_of(model, "h200", "vllm", AGGREGATED)[1]]
    replacements, compared = CHOICES | {"model": measured, "mode": [AGGREGATED]}, set()
    for values in product(*CHOICES.values()):
        case = dict(zip(CHOICES, values, strict=True))
        band, unmeasured = band_of(**case)
        assert contains(band_of(**case, is_load_measured=False)[0], band), case
        signs = {
            "model": ["a model of", *set(deployment_of(case["model"]).model.features)],
            "gpu": [GPUS[case["gpu"]].name],
            "runtime": ["the runtime"],
            "mode": [f"{case['mode']} with"],
        }
        for name in (name for name in CHOICES if any(sign in text for sign in signs[name] for text in unmeasured)):
            for value in replacements[name]:
                other, others_unmeasured = band_of(**case | {name: value})
                if set(others_unmeasured) < set(unmeasured):
                    assert contains(band, other), (case, value)
                    compared.add(name)
    assert compared == set(CHOICES)


def test_a_model_far_outside_the_measurements_spans_the_band_of_every_measured_model():
    band, unmeasured = band_of(HUGE, "h200", "vllm", AGGREGATED)
    assert "parameters" in unmeasured[0]
    assert all(contains(band, band_of(model, "h200", "vllm", AGGREGATED)[0]) for model in BUILT_IN_MODELS)


@pytest.mark.parametrize(
    ("slo", "met", "too_close"),
    [
        ("tpot:13ms", True, False),
        ("tpot:11ms", True, True),
        ("tpot:9.5ms", False, True),
        ("tpot:8ms", False, False),
        ("p99_ttft:15ms", True, True),
        ("e2e:50ms", True, True),  # 2 × 10 ms, and 3 × 1.2 × 10 ms
        ("e2e:60ms", True, False),
    ],
)
def test_a_verdict_that_flips_within_the_band_is_too_close_to_call(cbench, slo, met, too_close):
    done = cbench.simulate("--slo", slo, terms={"source": {"error_band": BAND}})
    assert (done.summary["slo"]["met"], done.summary["slo"]["too_close_to_call"]) == (met, too_close)
    assert ("too close to call" in done.out.lower()) == too_close


def test_a_hand_written_profile_has_no_band(cbench):
    assert cbench.simulate().summary["prediction_error"] is None
