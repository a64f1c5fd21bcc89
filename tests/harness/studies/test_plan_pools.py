"""Plans with a prefill pool or data-parallel ranks. On the cost profiles, arithmetic gives the answer."""

import pytest

from cbench.engine.sim.model.built_in import BUILT_IN_MODELS
from cbench.engine.sim.model.hardware import GPUS
from cbench.harness.studies.plan import pool_estimate, space
from cbench.harness.studies.plan.layouts import layouts
from tests.harness.studies.test_plan import plan, profile, run_plan, short_runs  # noqa: F401

# A prompt takes a step of 100 ms, and a response one of 4 slots for 100 ms. So a prefill replica serves 10 requests a
# second, and a decode replica 40.
COSTS = {"tokens_ms": [[8, 0], [100, 90]]}
LIMITS = ("--prefill-token-budget", 100, "--token-budget", 100, "--max-seqs", 4)
LOAD = {"arrival": {"process": "constant", "rate": 55}, "prompt_tokens": 100, "output_tokens": 11}
SMOOTH = {"slo": {"p99_ttft": "1s", "p99_itl": "20ms"}}


def pools(best):
    return best["prefill"] and best["prefill"]["replicas"], best["replicas"]


def test_the_pools_are_matched_and_each_gets_a_spare(cbench):
    flags = ("--gpu", profile(cbench, "gpu", 10, **COSTS), *LIMITS)
    done, found = plan(cbench, *flags, **LOAD | SMOOTH)
    best = found["best"]
    assert pools(best) == (6, 2) and best["gpus"] == 8 and best["headroom"]["load"] == pytest.approx(60, rel=0.04)
    assert pools(best["replica_lost"]["fleet"]) == (7, 3) and not best["replica_lost"]["met"]
    assert len(best["commands"]) == len(best["hosts"]) == 9 and best["commands"][-1] in done.out
    assert best["command"] in best["commands"] and "kv_consumer" in best["command"]
    assert run_plan(cbench, best, "--seed", 9, **LOAD | SMOOTH)["slo"]["met"]


def test_a_pool_that_arithmetic_made_too_large_is_trimmed(cbench, monkeypatch):
    true_need = pool_estimate.decode_need
    monkeypatch.setattr(pool_estimate, "decode_need", lambda *given: true_need(*given)._replace(replicas=4.5))
    _, found = plan(cbench, "--gpu", profile(cbench, "gpu", 10, **COSTS), *LIMITS, **LOAD | SMOOTH)
    assert pools(found["best"]) == (6, 2)


def test_a_pool_that_arithmetic_made_too_small_is_grown_alone(cbench, monkeypatch):
    """Arithmetic now asks for a second decode replica only beside 20 for prefill."""
    true_need = pool_estimate.decode_need
    monkeypatch.setattr(pool_estimate, "decode_need", lambda *given: true_need(*given)._replace(full=0.3, replicas=0.3))
    _, found = plan(cbench, "--gpu", profile(cbench, "gpu", 10, **COSTS), *LIMITS, **LOAD | SMOOTH)
    assert pools(found["best"]) == (6, 2)


def test_the_plan_says_by_how_much_it_beats_the_other_kind(cbench):
    """Where decodes may wait for prompts, they ride along in their steps for nothing."""
    flags = ("--gpu", profile(cbench, "gpu", 10, **COSTS), *LIMITS[:2], "--prefill-replicas", "0,2,4,6,8")
    done, found = plan(cbench, *flags, "--max-seqs", 4, "--token-budget", 8, **LOAD | {"slo": {"p99_ttft": "1s"}})
    best, other = found["best"], found["best"]["other_kind"]
    assert (best["prefill"] is None) != (other["fleet"]["prefill"] is None)
    assert other["extra_cost"] == pytest.approx(other["fleet"]["gpus"] / best["gpus"] - 1, abs=1e-4)
    assert "a prefill pool costs" in " ".join(done.out.split())


def test_a_cost_profile_gets_no_pool_unasked(cbench):
    best = plan(cbench, "--gpu", profile(cbench, "gpu", 100), "--max-seqs", 1)[1]["best"]
    assert (best["prefill"], best["other_kind"], best["dp"], best["ep"]) == (None, None, 1, 1)


@pytest.mark.slow
def test_a_pool_that_saves_too_little_is_chosen_only_when_asked_for(cbench, monkeypatch):
    monkeypatch.setattr(space, "POOL_SAVING", 0.7)
    flags = ("--gpu", "h100", "--model", "llama-3.1-8b", "--tp", 1)
    load = {"arrival": {"rate": 30}, "prompt_tokens": 4000, "output_tokens": 30}
    load |= {"slo": {"p95_ttft": "2s", "p95_tpot": "10ms"}}
    done, found = plan(cbench, *flags, **load)
    assert found["best"]["prefill"] is None and found["best"]["other_kind"]["extra_cost"] < 0
    assert "too little to count on" in " ".join(done.out.split())
    asked = plan(cbench, *flags, "--prefill-tp", 1, **load)[1]["best"]
    assert asked["prefill"] and asked["gpus"] < found["best"]["gpus"]


def test_ranks_count_as_gpus(cbench):
    """35 requests a second take four slots of 100 ms: two replicas of two ranks, or two of three."""
    best = plan(cbench, "--gpu", profile(cbench, "gpu", 100), "--max-seqs", 1, "--dp", "2,3")[1]["best"]
    assert (best["dp"], best["replicas"], best["gpus"]) == (2, 2, 4) and "--dp" in best["options"]
    assert run_plan(cbench, best)["slo"]["met"]


@pytest.mark.parametrize(
    ("gpu", "model", "given", "has", "lacks"),
    [
        ("h100", "llama-3.3-70b", {}, ["TP 2", "TP 8"], ["TP 16", "DP 2, EP 2"]),
        ("h100", "deepseek-r1", {}, ["TP 16", "DP 16, EP 16", "DP 64, EP 64"], ["DP 4, EP 4"]),
        ("gb200", "deepseek-r1", {}, ["TP 8", "TP 4, EP 4", "DP 32, EP 32"], ["TP 16"]),
        ("h200", "deepseek-r1", {"tp": 8}, ["TP 8", "TP 8, EP 8"], ["TP 4", "DP 8, EP 8"]),
        ("h200", "deepseek-r1", {"ep": 1}, ["TP 8"], ["TP 8, EP 8"]),
        ("h200", "deepseek-r1", {"ep": 16}, ["DP 16, EP 16"], ["TP 8"]),
    ],
)
def test_only_what_the_user_leaves_open_of_a_layout_is_searched(gpu, model, given, has, lacks):
    found = set(map(str, layouts(GPUS[gpu], BUILT_IN_MODELS[model], {"runtime": "vllm"} | given)))
    assert found.issuperset(has) and found.isdisjoint(lacks)


@pytest.mark.slow
def test_a_large_moe_model_gets_pools_on_several_nodes_that_hold_on_a_fresh_seed(cbench):
    load = {"arrival": {"rate": 12}, "prompt_tokens": 8000, "output_tokens": 100, "requests": 1500}
    load |= {"slo": {"p95_ttft": "5s", "p99_itl": "60ms"}}
    best = plan(cbench, "--gpu", "b200", "--model", "deepseek-r1", "--runtime", "sglang", **load)[1]["best"]
    again = run_plan(cbench, best, "--seed", 77, **load)
    assert best["prefill"] and len(set(best["hosts"])) > 1 and "--pd-disaggregation" in best["commands"][-1]
    assert again["slo"]["met"] and "would_not_start" not in {warning["code"] for warning in again["warnings"]}
