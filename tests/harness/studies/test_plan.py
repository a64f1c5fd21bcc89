"""A plan is checked by running it. Most replicas here take one request at a time, so arithmetic gives the answer."""

import json
import shlex
from itertools import product

import pytest

import cbench as api
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine
from cbench.harness.options.serve_command import serve_command
from cbench.harness.search.evaluator import Evaluator, Trial, evaluate
from cbench.harness.studies.plan import fleets, margins, one_replica
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.spec.files import workload_from

LOAD = {"requests": 600, "arrival": {"process": "constant", "rate": 35}, "prompt_tokens": 4, "output_tokens": 1}
LOAD |= {"slo": {"p99_ttft": "500ms"}}
BAND = {"tpot": [0.9, 1.5], "ttft": [0.9, 1.5], "basis": "a test", "max_running": 8}
BAND |= {"prompt_tokens": [1, 8], "output_tokens": [1, 8]}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(fleets, "_MIN_REQUESTS", 400)
    monkeypatch.setattr(fleets, "_IDLE_REQUESTS", 50)
    monkeypatch.setattr(one_replica, "_MAX_VERIFY_REQUESTS", 100)
    monkeypatch.setattr(fleets, "_MIN_TAIL_SAMPLES", 4)


def profile(cbench, name, step_ms, **terms):
    (cbench.home / f"{name}.json").write_text(json.dumps({"step_ms": step_ms} | terms))
    return f"{name}.json"


def plan(cbench, *flags, code=0, **keys):
    done = cbench.run("--workers", 1, *flags, command="plan", code=code, **LOAD | keys)
    return done, done.json("plan") if code in (0, 3) else None


def passes(gpu, keys, **settings):
    workload = workload_from(keys, "the test")
    target = TargetChoice(simulate=gpu, settings=settings).simulator(workload)
    return Evaluator().run(evaluate(Trial(target, workload))).passed


def run_plan(cbench, best, *flags, **keys):
    deployment = ("--simulate", best["gpu"], "--tp", best["tp"], "--replicas", best["replicas"], *best["options"])
    return cbench.run(*deployment, *flags, **LOAD | keys).summary


@pytest.mark.parametrize(("fast_price", "winner", "replicas"), [(2.5, "slow.json", 4), (1.9, "fast.json", 2)])
def test_prices_decide_between_replicas_of_10_and_20_requests_a_second(cbench, fast_price, winner, replicas):
    gpus = f"{profile(cbench, 'slow', 100)},{profile(cbench, 'fast', 50)}"
    done, found = plan(cbench, "--gpu", gpus, "--price", f"slow=1,FAST.json=${fast_price}", "--max-seqs", 1)
    best = found["best"]
    assert (best["gpu"], best["replicas"], best["cost_per_hour"]) == (winner, replicas, min(4, 2 * fast_price))
    assert best["cost_per_million_output_tokens"] == pytest.approx(best["cost_per_hour"] / (35 * 3600) * 1e6, rel=0.01)
    assert best["headroom"]["load"] == pytest.approx(40, rel=0.035) and best["slow_end"] is None
    assert (best["replica_lost"]["met"], best["replica_lost"]["replicas"]) == (False, replicas + 1)
    assert all(candidate["reason"] for candidate in found["candidates"][1:]) and "an hour more" in done.out
    assert run_plan(cbench, best)["slo"]["met"]
    assert done.err.startswith(f"First estimate, by arithmetic alone: {replicas} replicas of {winner}")
    assert f"{winner} with --router least-loaded --token-budget" in done.err.split("\n", 2)[2]


@pytest.mark.slow
def test_a_plan_says_that_it_cut_the_context_and_its_printed_options_simulate_it_again(cbench):
    keys = {"arrival": {"rate": 0.2}, "prompt_tokens": 500, "output_tokens": 20, "slo": {"p95_ttft": "3s"}}
    done, found = plan(cbench, "--gpu", "l4", "--model", "llama-3.1-8b", "--tp", 1, **keys)
    [warning] = [warning for warning in found["warnings"] if warning["code"] == "short_context"]
    [printed] = [shlex.split(line) for line in done.out.splitlines() if line.lstrip().startswith("cbench run --like")]
    assert f"to {int(printed[printed.index('--max-context') + 1]):,} tokens" in warning["message"]
    assert cbench.into_folder(*printed[1:]).summary["slo"]["met"]


def test_the_plan_is_the_cheapest_of_an_enumerated_space_and_needs_another_budget(cbench):
    """A step of n tokens takes 10 + n / 10 ms on the slow GPU, so only a budget of 128 keeps ITL under 30 ms."""
    prices = {
        profile(cbench, "a", 10, tokens_ms=[[1000, 100]]): 1,
        profile(cbench, "b", 5, tokens_ms=[[1000, 50]]): 2.7,
    }
    keys = {"arrival": {"rate": 14}, "prompt_tokens": 600, "output_tokens": 6, "slo": {"ttft": "1s", "max_itl": "30ms"}}
    space = ("--token-budget", "2048,128", "--router", "least-loaded", "--max-seqs", 64)
    _, found = plan(cbench, "--price", ",".join(f"{gpu}={price}" for gpu, price in prices.items()), *space, **keys)
    passing = []
    for gpu, budget, replicas in product(prices, (128, 2048), (1, 2, 3)):
        if passes(gpu, LOAD | keys | {"seed": 7}, token_budget=budget, replicas=replicas, router="least-loaded"):
            passing.append((replicas * prices[gpu], gpu, budget))
    best = found["best"]
    assert (best["cost_per_hour"], best["gpu"], best["settings"]["token_budget"]) == min(passing) == (2, "a.json", 128)


def test_a_fleet_that_passes_by_luck_is_not_the_plan(cbench):
    """In M/D/1 at half load, half of the arrivals wait. So a limit at the median is met on every second seed."""
    keys = {"arrival": {"rate": 5}, "slo": {"p50_ttft": "101ms"}}
    flags = ("--gpu", profile(cbench, "slow", 100), "--max-seqs", 1)
    plans = [plan(cbench, *flags, seed=seed, **keys)[1] for seed in range(4)]
    assert {found["best"]["replicas"] for found in plans} == {2}
    assert any("on fresh seed" in candidate["reason"] for found in plans for candidate in found["candidates"])


def test_the_slow_end_of_the_band_takes_more_replicas_and_without_prices_gpus_rank(cbench):
    gpu = profile(cbench, "slow", 100, source={"error_band": BAND})
    done, found = plan(cbench, "--gpu", gpu, "--max-seqs", 1)
    assert (found["best"]["replicas"], found["best"]["slow_end"]["replicas"]) == (4, 6)  # 35 × 0.15 s = 5.25
    assert found["best"]["cost_per_hour"] is None and "ranked by GPUs" in done.out


def test_a_closed_loop_and_a_trace_are_planned_too(cbench):
    flags = ("--gpu", profile(cbench, "slow", 100), "--max-seqs", 1)
    _, users = plan(cbench, *flags, arrival={"concurrency": 14}, slo={"p95_ttft": "550ms"})
    assert (users["best"]["replicas"], users["best"]["headroom"]["load"]) == (3, 15)
    trace = cbench.trace(*((n / 25, 4, 1) for n in range(500)))
    done, replayed = plan(cbench, *flags, **trace)
    assert (replayed["best"]["replicas"], replayed["best"]["fresh_seeds"]) == (3, 0) and "whole trace" in done.out


def test_a_limit_that_nothing_meets_is_named_with_the_best_that_can_be_had(cbench):
    gpus = f"{profile(cbench, 'slow', 100)},{profile(cbench, 'fast', 50)}"
    keys = {"output_tokens": 3, "slo": {"p99_ttft": "1s", "p95_tpot": "20ms"}}
    done, found = plan(cbench, "--gpu", gpus, "--check", code=3, **keys)
    assert found["best"] is None and "TPOT p95 of 20 ms is out of reach: the best is 50 ms, on fast.json" in done.out
    assert "TTFT p99 of" not in done.out
    assert "--max-gpus" in plan(cbench, "--gpu", "slow.json", "--max-seqs", 1, "--max-gpus", 3)[0].out


def test_a_model_that_fits_nowhere_is_told_its_nearest_size_and_a_remedy(cbench):
    out = " ".join(plan(cbench, "--gpu", "l4", "--model", "llama-3.1-405b")[0].out.split())
    assert "The nearest is 8 × L4" in out and "--quantization" in out


def test_a_plan_that_is_stopped_before_its_margins_is_kept(cbench, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(margins.Margins, "slow_end", interrupt)
    source = {"model": "tiny", "options": {"runtime": "cbench"}}
    with pytest.raises(KeyboardInterrupt):
        api.plan(LOAD, gpu=profile(cbench, "slow", 100, source=source), max_seqs=1, workers=1, out="stopped")
    kept = api.load("stopped")
    assert (kept.status, kept.best["replicas"], kept.best["headroom"]) == ("interrupted", 4, None)
    assert kept.summary["runs"] > 0
    assert "stopped before its margins" in (kept.folder / "report.html").read_text()
    assert kept.best["command"].startswith("cbench serve --model tiny") and "--random-weights" in kept.best["command"]


def test_a_plan_that_is_stopped_in_its_search_keeps_what_it_had_learned(cbench, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("cbench.harness.studies.plan.search.PlanSearch._confirm", interrupt)
    done, _ = plan(cbench, "--gpu", profile(cbench, "slow", 100), "--max-seqs", 1, code=130)
    kept = done.json("plan")
    assert (kept["status"], kept["best"]) == ("interrupted", None) and str(done.folder) in done.err
    assert [c["replicas"] for c in kept["candidates"] if c["outcome"] == "unconfirmed"] == [4]
    assert "had passed a run is 4 replicas of slow.json" in (done.folder / "report.html").read_text()


def test_a_named_gpu_gets_a_tp_that_fits_a_command_and_a_check_on_a_real_server(cbench, mock):
    keys = {"arrival": {"rate": 30}, "prompt_tokens": 64, "output_tokens": 4, "slo": {"ttft": "1s"}}
    done, found = plan(cbench, "--gpu", "H100", "--price", 2, "--model", "llama-3.3-70b", **keys)
    best, outcomes = found["best"], {c["tp"]: c["outcome"] for c in found["candidates"] if not c["prefill"]}
    assert outcomes == {1: "does_not_fit", 2: "best", 4: "costlier", 8: "pruned"} and best["cost_per_hour"] == 4
    assert best["command"].startswith("vllm serve meta-llama/Llama-3.3-70B-Instruct")
    assert "--tensor-parallel-size 2" in best["command"] and best["command"] in done.out
    assert run_plan(cbench, best, "--seed", 5, **keys)["slo"]["met"]

    words = [mock().url if "://" in word else word for word in shlex.split(best["verify_command"])[1:]]
    checked, predicted = cbench.into_folder(*words, "--requests", 30), api.load(done.folder / "one-replica").summary
    assert checked.summary["prediction"]["latency_ms"]["tpot"]["p95"] == predicted["latency_ms"]["tpot"]["p95"]
    assert "Predicted beside measured" in (checked.folder / "report.html").read_text()
    assert "not simulated" in cbench("run", "--verify", checked.folder, "--simulate", "h100", code=2).err


@pytest.mark.parametrize(("step_ms", "verdict"), [(110, "within its error band"), (200, "slower than its error band")])
def test_a_check_says_whether_the_server_is_within_the_band(cbench, step_ms, verdict):
    light = LOAD | {"requests": 50, "arrival": {"process": "constant", "rate": 1}, "output_tokens": 2}
    predicted = cbench.run("--simulate", profile(cbench, "slow", 100, source={"error_band": BAND}), **light)
    flags = ("run", "--verify", predicted.folder, "--simulate", profile(cbench, "real", step_ms))
    out = cbench.into_folder(*flags).out
    assert f"mean TPOT is {step_ms / 100:.2f}×" in out and verdict in out
    assert "does not test the prediction" in cbench.into_folder(*flags, "--rate", 2).out


@pytest.mark.parametrize(
    ("runtime", "words", "note"),
    [
        ("vllm", ["--kv-cache-dtype fp8", "--max-model-len"], "checkpoint whose quantization is int4"),
        ("sglang", ["sglang.launch_server", "--tp-size 2", "--kv-cache-dtype fp8_e4m3"], "int4"),
        ("trtllm", ["trtllm-serve", "--tp_size 2", "--kv_cache_dtype fp8"], "int4"),
    ],
)
def test_each_runtime_gets_its_own_command_and_what_it_cannot_say(runtime, words, note):
    options = {"model": "llama-3.3-70b", "tp": 2, "quantization": "int4", "kv_dtype": "fp8", "max_seqs": 16}
    command, notes = serve_command(
        runtime,
        find_machine(
            "l4", EngineOptions(runtime=runtime, **options, token_budget=None if runtime == "trtllm" else 256)
        ),
    )
    assert all(word in command for word in words) and note in " ".join(notes)


def test_workers_and_python_give_the_same_plan_as_one_process(cbench):
    gpus, keys = [profile(cbench, "slow", 100), profile(cbench, "fast", 50)], LOAD | {"arrival": {"rate": 30}}
    _, alone = plan(cbench, "--gpu", ",".join(gpus), "--price", "slow=1", "--price", "fast=3", "--max-seqs", 1, **keys)
    result = api.plan(keys, gpu=gpus, price={"slow": 1, "fast": 3}, max_seqs=1, workers=2)
    assert result.candidates == alone["candidates"] and api.load(result.folder).best == result.best
    assert result.best["command"] in result._repr_html_() and len(result.points) == len(result.candidates)


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        ([], {}, "plan needs GPUs"),
        (["--gpu", "h101"], {}, "--gpu h101 is neither"),
        (["--gpu", "h100"], {}, "needs the model"),
        (["--gpu", "h100", "--model", "Llama 3.3 70B"], {}, "did you mean llama-3.3-70b?"),
        (["--gpu", "h100,h200", "--price", "h100=2"], {}, "h200 has no price"),
        (["--gpu", "h100", "--price", "h100=2,5"], {}, "with a point before any cents"),
        (["--gpu", "h100", "--price", "h100=-1"], {}, "write the dollars"),
        (["--gpu", "h100", "--model", "tiny", "--tp", "1,x"], {}, "--tp"),
        (["--gpu", "h100", "--rate", "50%"], {}, "like --rate 40"),
        (["--gpu", "h100"], {"slo": {"ttft": "5x"}}, "plan for times"),
        (["--gpu", "h100"], {"slo": None}, "needs an SLO"),
        (["--gpu", "h100", "--rate", "inf"], {}, "a load that goes on"),
    ],
)
def test_what_cannot_be_planned_is_refused_before_anything_is_written(cbench, flags, keys, message):
    done, _ = plan(cbench, *flags, code=2, **keys)
    assert message in done.err and not done.folder.exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"prompt_tokens": 1000, "output_tokens": 40, "slo": {"p95_tpot": "25ms"}},
        {"arrival": {"process": "constant", "rate": 150}, "output_tokens": 60, "slo": {"tpot": "13ms"}},
        {"prompt_tokens": {"dist": "uniform", "min": 100, "max": 3000}, "output_tokens": 2, "slo": {"ttft": "20s"}},
    ],
)
def test_a_fleet_that_arithmetic_rules_out_fails_under_even_arrivals_with_any_budget(cbench, keys):
    gpu = profile(cbench, "a", 10, tokens_ms=[[100, 2], [1000, 100]], context_token_ms=0.0005, prefill_step_ms=2)
    keys = LOAD | keys | {"requests": 400}
    [pruned] = plan(cbench, "--gpu", gpu, "--max-gpus", 1, **keys)[1]["candidates"]
    assert pruned["outcome"] == "pruned"
    assert not any(passes(gpu, keys, replicas=pruned["replicas"] - 1, token_budget=n) for n in (64, 256, 2048))
