"""A plan is safe to buy: its server starts, it serves every class, and each margin names its cheapest fleet."""

import shlex

import pytest

from cbench.harness.studies.plan import longest
from tests.harness.studies.test_plan import BAND, plan, profile, run_plan, short_runs  # noqa: F401 - a fixture

LLAMA_70B = ("--model", "llama-3.3-70b", "--quantization", "fp8")
LIGHT = {"arrival": {"rate": 0.2}, "prompt_tokens": 300, "output_tokens": 3, "slo": {"p90_ttft": "5s"}}


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr(longest, "_DRAWS", 100_000)


def flag_value(words, flag):
    return words[words.index(flag) + 1]


def codes(found):
    return [warning["code"] for warning in found["warnings"]]


@pytest.mark.parametrize(("rate", "replicas"), [(39.9, 1), (40.3, 2)])
def test_a_slight_overload_takes_another_replica(cbench, rate, replicas):
    keys = {"arrival": {"process": "constant", "rate": rate}, "output_tokens": 20, "slo": {"p99_ttft": "1s"}}
    _, found = plan(cbench, "--gpu", profile(cbench, "ten", 10), "--max-seqs", 8, **keys)
    assert found["best"]["replicas"] == replicas


@pytest.mark.slow
def test_a_large_fleet_is_not_overloaded_by_a_fraction_of_a_replica(cbench):
    keys = {"arrival": {"process": "constant", "rate": 5020}, "output_tokens": 20, "slo": {"p99_ttft": "1s"}}
    _, found = plan(cbench, "--gpu", profile(cbench, "ten", 10), "--max-seqs", 8, **keys)
    assert found["best"]["replicas"] == 126


@pytest.mark.slow
def test_smaller_limits_let_a_model_start_and_the_command_has_those_that_were_simulated(cbench):
    done, found = plan(cbench, "--gpu", "h100", "--tp", "1,2", *LLAMA_70B, **LIGHT)
    best, simulated = found["best"], found["config"]["target"]["engine_options"]
    assert best["gpus"] == 1 and "may_not_start" not in codes(found)
    for name, flag in [
        ("token_budget", "--max-num-batched-tokens"),
        ("max_seqs", "--max-num-seqs"),
        ("max_context", "--max-model-len"),
    ]:
        printed = flag_value(shlex.split(best["command"]), flag)
        assert printed == flag_value(best["options"], "--" + name.replace("_", "-"))
        assert int(printed) == best["settings"][name] == simulated[name]
    assert " ".join(best["options"]) in (done.folder / "report.html").read_text()
    assert not any("start" in warning["code"] for warning in run_plan(cbench, best, **LIGHT)["warnings"])


def test_a_tail_that_no_run_draws_still_needs_room(cbench):
    small, large = (profile(cbench, name, 10, source={"kv_tokens": size}) for name, size in (("s", 800), ("l", 8000)))
    prompts = {"dist": "empirical", "values": [4, 5000], "weights": [10_000, 1]}
    classes = [{"name": "chat"}, {"name": "batch", "slo": None, "prompt_tokens": prompts}]
    _, found = plan(cbench, "--price", f"{small}=1,{large}=2", classes=classes)
    assert found["best"]["gpu"] == large
    assert "at most 800 tokens, and the workload's reach 5,001" in found["candidates"][-1]["reason"]


@pytest.mark.parametrize(("weight", "has_plan"), [(1, True), (1000, False)])
def test_requests_beyond_every_context_are_named_and_a_class_of_them_has_no_plan(cbench, weight, has_plan):
    prompts = {"dist": "empirical", "values": [4, 5000], "weights": [1000, weight]}
    classes = [{"name": "chat"}, {"name": "batch", "slo": None, "prompt_tokens": prompts}]
    done, found = plan(cbench, "--gpu", profile(cbench, "short", 10, source={"max_context": 1000}), classes=classes)
    assert bool(found["best"]) == has_plan and "of the class batch are longer than the context" in done.out


@pytest.mark.slow
def test_a_class_with_no_slo_is_not_turned_away(cbench):
    """One replica could serve them all, but a burst of 6 overflows its queue."""
    batch = {"name": "batch", "slo": None, "arrival": {"rate": 3, "on": "0.05s", "off": "1.95s"}}
    chat = {"name": "chat", "arrival": {"process": "constant", "rate": 1}, "slo": {"ttft": "1m", "attainment": 0.5}}
    flags = ("--gpu", profile(cbench, "slow", 100), "--max-seqs", 1, "--max-queue", 2, "--policy", "fcfs")
    _, found = plan(cbench, *flags, classes=[chat, batch])
    assert found["best"]["replicas"] > 1
    assert any("it refuses requests of the class batch" in candidate["reason"] for candidate in found["candidates"])


def test_the_slow_end_names_the_type_that_is_cheapest_there(cbench):
    """Half as slow again, 35 a second take 6 slow replicas or 1 fast one."""
    slow, fast = (profile(cbench, name, ms, source={"error_band": BAND}) for name, ms in (("slow", 100), ("fast", 15)))
    done, found = plan(cbench, "--price", f"{slow}=1,{fast}=5", "--max-seqs", 1)
    margin = found["best"]["slow_end"]
    assert (found["best"]["cost_per_hour"], margin["replicas"], margin["cost_per_hour"]) == (4, 6, 6)
    assert (margin["cheapest"]["gpu"], margin["cheapest"]["cost_per_hour"]) == (fast, 5)
    assert "it takes 1 replica of fast.json" in " ".join(done.out.split())


@pytest.mark.slow
def test_the_slow_end_has_settings_of_its_own(cbench):
    """A step of n tokens takes 10 + n / 10 ms, so half as slow again, only a budget of 64 keeps ITL under 30 ms."""
    gpu = profile(cbench, "a", 10, tokens_ms=[[1000, 100]], source={"error_band": BAND | {"prompt_tokens": [1, 600]}})
    keys = {"arrival": {"rate": 4}, "prompt_tokens": 300, "output_tokens": 6, "slo": {"max_itl": "30ms"}}
    _, found = plan(cbench, "--gpu", gpu, "--token-budget", "64,128", "--max-seqs", 8, **keys)
    margin = found["best"]["slow_end"]
    assert (margin["replicas"], margin["fleet"]["settings"]["token_budget"]) == (1, 64)


def test_the_loss_of_a_replica_is_cheapest_with_small_replicas(cbench):
    slow, fast = profile(cbench, "slow", 100), profile(cbench, "fast", 25)
    _, found = plan(cbench, "--price", f"{slow}=1,{fast}=3", "--max-seqs", 1)
    lost = found["best"]["replica_lost"]
    assert (found["best"]["gpu"], lost["replicas"], lost["cost_per_hour"]) == (fast, 2, 6)
    assert (lost["cheapest"]["gpu"], lost["cheapest"]["replicas"], lost["cheapest"]["cost_per_hour"]) == (slow, 5, 5)


@pytest.mark.slow
def test_a_fleet_that_might_not_start_is_named_and_is_the_plan_only_if_there_is_no_other(cbench):
    flags = ("--gpu", "h100", *LLAMA_70B, "--token-budget", 2048, "--max-seqs", 32, "--gpu-memory-utilization", 0.88)
    done, found = plan(cbench, *flags, "--tp", "1,2", **LIGHT)
    assert found["best"]["tp"] == 2 and "would cost less, at 1 GPU, but might not start" in " ".join(done.out.split())
    assert [c["tp"] for c in found["candidates"] if c["outcome"] == "may_not_start"] == [1]
    done, found = plan(cbench, *flags, "--tp", 1, **LIGHT)
    assert found["best"]["tp"] == 1 and "this one might not start" in " ".join(done.out.split())


@pytest.mark.slow
def test_sessions_are_confirmed_from_a_steady_start_or_in_runs_of_several_ramp_ups(cbench):
    keys = {"arrival": {"process": "constant", "rate": 0.18}, "turns": {"count": 5, "think": "60s"}}
    flags, keys = ("--gpu", profile(cbench, "slow", 1000), "--max-seqs", 1), keys | {"slo": {"ttft": "9s"}}
    (empty, _), (steady, _) = (plan(cbench, *flags, **keys, start=start) for start in ("empty", None))
    assert empty.json("fleet/run")["offered_s"] >= 4 * 240 and steady.json("fleet/run")["starts_steady"]
    assert steady.json("plan")["best"]["replicas"] == empty.json("plan")["best"]["replicas"]


def test_a_fleet_of_cpu_servers_is_not_counted_in_gpus(cbench):
    done, found = plan(cbench, "--gpu", profile(cbench, "laptop", 100, source={"gpu": False}), "--max-seqs", 1)
    assert "4 machines" in done.out and "GPU" not in done.out and "--gpus" not in found["best"]["verify_command"]
