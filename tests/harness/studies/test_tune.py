import pytest

import cbench as api

COSTS = {"tokens_ms": [[1000, 100]]}
LOAD = {"requests": 100, "arrival": {"rate": 1}, "output_tokens": 4}


@pytest.mark.slow
def test_the_tuned_options_hold_their_capacity_where_the_defaults_do_not(cbench):
    classes = [
        {"name": "chat", "arrival": {"rate": 4}, "slo": {"ttft": "80ms"}},
        {"name": "batch", "prompt_tokens": 2000},
    ]
    done = cbench.simulate(command="tune", terms=COSTS, classes=classes, **LOAD)
    found = done.json("tune")
    best = found["best"]
    assert best["settings"]["policy"] == "priority" and best["rate_per_s"] > 2 * found["baseline"]["rate_per_s"]
    assert " ".join(best["options"]) in done.out and "--scheduling-policy priority" in " ".join(best["vllm_options"])
    at_capacity = ("--rate", best["interval"]["low"], "--requests", 5000, "--check")
    cbench.simulate(*at_capacity, *best["options"], terms=COSTS, classes=classes, **LOAD)
    cbench.simulate(*at_capacity, terms=COSTS, classes=classes, code=3, **LOAD)


@pytest.mark.slow
def test_given_options_stay_fixed_and_a_stall_limit_bounds_the_budget(cbench):
    """A step of n tokens takes 10 + n / 10 ms, so above a budget of 200 any overlap exceeds the limit."""
    workload = LOAD | {"prompt_tokens": 600, "slo": {"max_itl": "30ms"}}
    fixed = {"max_seqs": 8, "prefill": "chunked", "on_full": "recompute"}
    result = api.tune(workload, simulate=cbench.profile(**COSTS), workers=1, **fixed)
    assert list(result.best["settings"]) == ["token_budget"] and 140 < result.best["settings"]["token_budget"] <= 200
    assert "--max-seqs 8" in " ".join(result.best["options"])
    assert "--max-num-seqs 8" in " ".join(result.best["vllm_options"])
    assert {"--max-running-requests", "--enable-mixed-chunk"} <= set(result.best["sglang_options"])
    assert api.load(result.folder).best == result.best and len(result.points) == len(result.candidates)


def test_what_cannot_be_tuned_is_refused(cbench):
    assert "needs an SLO" in cbench.simulate(command="tune", code=2, **LOAD).err
    refused = cbench.run("--url", "http://127.0.0.1:1", command="tune", slo={"ttft": "1s"}, code=2, **LOAD)
    assert "calibrate --url" in refused.err
