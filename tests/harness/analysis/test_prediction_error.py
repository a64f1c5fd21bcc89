import pytest

from cbench.engine.sim.cost.error_bands import held_out_errors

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
    assert "extrapolated" not in inside.warnings and "public measurements" in inside.out
    short = cbench.run("--simulate", "h200", *LLAMA_70B)
    other_gpu = cbench.run("--simulate", "l40s", *LLAMA_70B, **MEASURED_LOAD)
    assert "prompts of 16 tokens" in short.warnings["extrapolated"] and "L40S" in other_gpu.warnings["extrapolated"]
    for metric in ("tpot", "ttft"):
        low, high = inside.summary["prediction_error"][metric]
        for done in (short, other_gpu):
            wide_low, wide_high = done.summary["prediction_error"][metric]
            assert wide_low <= low < 1 < high < wide_high
            assert wide_high >= getattr(held_out_errors(), metric)[1]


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
