"""Advice is checked by following it."""

import pytest

import cbench as api
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine
from cbench.harness.calibration.step_log import fit_profile
from cbench.harness.results.run import read_run
from cbench.harness.studies.advice import study as advice

COSTS = {"tokens_ms": [[1000, 100]], "sequence_ms": 0.05}
CHAT = {"arrival": {"rate": 6}, "prompt_tokens": 100, "output_tokens": 40, "slo": {"ttft": "300ms", "max_itl": "100ms"}}
BURSTS = {"name": "batch", "arrival": {"process": "gamma", "rate": 1, "cv": 3}, "prompt_tokens": 6000}


def follow(cbench, flags, **keys):
    before = cbench.simulate(*flags, terms=COSTS, **keys)
    first = before.summary["advice"][0]
    after = cbench.simulate(*flags, *first["options"], terms=COSTS, **keys)
    assert not before.summary["slo"]["met"] and after.summary["slo"]["met"] and after.summary["advice"] == []
    assert first["tested"] and first["meets_slo"] and first["attainment"] == after.summary["slo"]["attainment"]
    return before, first["options"]


def test_two_limits_at_once_are_both_lifted_and_the_advice_is_kept_with_the_run(cbench):
    before, options = follow(cbench, ["--max-seqs", 2, "--kv-tokens", 256, "--max-queue", 500], requests=80, **CHAT)
    assert sorted(options[::2]) == ["--kv-tokens", "--max-seqs"]
    assert " ".join(options) in " ".join(before.out.split())
    (before.folder / "summary.json").unlink()
    cbench("report", before.folder)
    assert api.load(before.folder).summary["advice"] == before.json("summary")["advice"] == before.summary["advice"]
    assert all(word in (before.folder / "report.html").read_text() for word in options)


@pytest.mark.parametrize("priority", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_a_class_beside_long_prompts_needs_a_policy_and_a_smaller_budget(cbench, priority):
    classes = [{"name": "chat", **CHAT}, BURSTS | ({"priority": priority} if priority else {})]
    _, options = follow(cbench, [], requests=120, classes=classes)
    assert {"--policy", "--token-budget"} <= set(options)


@pytest.mark.slow
def test_a_long_run_is_searched_on_its_worst_part_and_confirmed_whole(cbench, monkeypatch):
    monkeypatch.setattr(advice, "_BUDGET_REQUESTS", 3000)
    follow(cbench, ["--max-seqs", 2], requests=400, **CHAT | {"turns": 2, "prefix": 32})


def test_a_fleet_whose_router_scatters_prefixes_is_told_to_change_it(cbench):
    """Each replica's cache holds the prefixes of half the groups."""
    keys = {"arrival": {"rate": 10}, "prefix": {"tokens": 1024, "groups": 8}, "prompt_tokens": 16, "output_tokens": 2}
    keys |= {"slo": {"p80_ttft": "80ms"}, "terms": COSTS | {"source": {"kv_tokens": 5600}}}
    before = cbench.simulate("--replicas", 2, requests=150, **keys).summary
    assert not before["slo"]["met"] and before["advice"][0]["options"] == ["--router", "prefix"]
    assert cbench.simulate("--replicas", 2, "--router", "prefix", requests=150, **keys).summary["slo"]["met"]


def test_an_overload_that_the_replays_ran_out_on_is_given_as_a_range(cbench, monkeypatch):
    monkeypatch.setattr(advice, "_MAX_REPLAYS", 1)
    monkeypatch.setattr(advice, "_MIN_WHOLE_REPLAYS", 1)
    keys = {"arrival": {"process": "constant", "rate": 12}, "prompt_tokens": 1000, "output_tokens": 1}
    summary = cbench.simulate(terms=COSTS, requests=60, slo={"ttft": "300ms"}, **keys).summary
    assert summary["overload"] is None and "between 1.0× and 2.0×" in summary["advice_note"]


@pytest.mark.parametrize(("cache", "advised"), [((), "--kv-dtype fp8"), (("--kv-tokens", 8192), "--kv-tokens 16384")])
def test_a_full_cache_is_doubled_only_where_the_gpu_has_the_memory(cbench, cache, advised):
    flags = ("--simulate", "l4", "--model", "llama-3.1-8b", "--runtime", "vllm", "--max-context", 4096, *cache)
    load = {"requests": 80, "arrival": {"rate": 0.7}, "prompt_tokens": 2000, "output_tokens": 800}
    done = cbench.run(*flags, "--no-advice", **load, slo={"ttft": "5s"})
    assert " ".join(done.summary["advice"][0]["options"]) == advised


def test_no_advice_skips_the_search_and_leaves_a_rule_of_thumb(cbench):
    done = cbench.simulate("--max-seqs", 1, "--no-advice", requests=60, **CHAT)
    from_python = api.run(CHAT | {"requests": 60}, simulate=cbench.profile(), max_seqs=1, advice=False)
    assert "Testing other settings" not in done.err and not done.summary["slo"]["met"]
    assert [entry["tested"] for entry in done.summary["advice"] + from_python.summary["advice"]] == [False, False]


def test_an_overload_is_sized_by_a_stable_queue_and_not_by_what_the_limit_absorbs(cbench, monkeypatch):
    """The server takes 10 a second. Over 600 requests the limit absorbs 10.9, and over 50 it absorbs the whole load."""
    monkeypatch.setattr(advice, "_BUDGET_REQUESTS", 1200)
    monkeypatch.setattr(advice, "_MIN_REPLAYED_REQUESTS", 50)
    keys = {"arrival": {"process": "constant", "rate": 14}, "prompt_tokens": 1000, "output_tokens": 1}
    summary = cbench.simulate(terms=COSTS | {"step_ms": 0}, requests=600, slo={"p99_ttft": "5s"}, **keys).summary
    assert summary["overload"] == pytest.approx(14 / 10 * 1.05, rel=0.06)  # it is the bracket's safe end


def test_overload_is_named_with_its_size(cbench):
    # Prefill alone takes 0.1 s a request, so no setting serves more than 10 a second.
    keys = {"arrival": {"process": "constant", "rate": 20}, "prompt_tokens": 1000, "output_tokens": 1}
    done = cbench.simulate(terms=COSTS, requests=150, slo={"ttft": "300ms"}, **keys)
    assert done.summary["overload"] == pytest.approx(2.2, abs=0.25) and "overload" in done.out
    assert not any(found["meets_slo"] for found in done.summary["advice"])


def test_a_limit_that_no_load_meets_is_not_called_overload(cbench):
    summary = cbench.simulate(terms=COSTS, requests=20, **CHAT | {"slo": {"tpot": "5ms"}}).summary
    assert (summary["advice"], summary["overload"]) == ([], None) and "looser limit" in summary["advice_note"]


@pytest.mark.slow
def test_the_points_of_a_sweep_get_only_an_untested_rule_of_thumb(cbench):
    done = cbench.simulate("--max-seqs", "1,64", command="sweep", terms=COSTS, requests=40, **CHAT)
    found = [entry for path in done.folder.rglob("summary.json") for entry in api.load(path.parent).summary["advice"]]
    assert [(entry["tested"], entry["attainment"]) for entry in found] == [(False, None)]


def test_costs_fitted_to_a_step_log_give_the_runs_own_latencies(cbench, tmp_path):
    terms = COSTS | {"context_token_ms": 0.002, "host_ms": 1}
    keys = CHAT | {"requests": 60, "slo": None, "prompt_tokens": {"dist": "uniform", "min": 20, "max": 900}}
    measured, path = cbench.simulate(terms=terms, **keys), tmp_path / "fitted.json"
    path.write_text(fit_profile([read_run(measured.folder)]).model_dump_json())
    assert find_machine(str(path), EngineOptions()).profile.source.kind == "calibrated"
    replayed = cbench.run("--simulate", path, "--token-budget", 2048, **keys)
    for name in ("ttft", "tpot"):
        real = measured.summary["latency_ms"][name]["mean"]
        assert replayed.summary["latency_ms"][name]["mean"] == pytest.approx(real, rel=0.02)


def test_advice_that_starves_a_class_with_no_slo_says_so_and_so_does_the_run_that_follows_it(cbench):
    """Each class alone takes 70% of the server."""
    classes = [{"name": "chat", "slo": {"ttft": "3s"}}, {"name": "batch", "priority": 1}]
    keys = {"requests": 600, "arrival": {"rate": 7}, "prompt_tokens": 1000, "output_tokens": 1, "classes": classes}
    before, options = follow(cbench, [], **keys)
    assert "priority" in options and "class batch keeps growing" in before.summary["advice_note"]
    assert before.summary["advice"][0]["limiting"] == "queue_growth"
    assert "of the class batch grew" in cbench.simulate(*options, terms=COSTS, **keys).warnings["queue_growing"]


@pytest.mark.slow
def test_advice_for_vllm_lowers_max_seqs_with_the_budget_since_vllm_would_not(cbench):
    flags = ("--simulate", "h100", "--model", "llama-3.1-8b", "--runtime", "vllm", "--max-seqs", 1024)
    keys = CHAT | {"requests": 40, "prompt_tokens": 3000, "slo": {"max_itl": "25ms"}}
    options = cbench.run(*flags, **keys).summary["advice"][0]["options"]
    advised = dict(zip(options[::2], options[1::2], strict=True))
    assert advised["--max-seqs"] == advised["--token-budget"]
    after = cbench.run(*flags, *options, **keys)
    assert after.summary["slo"]["met"] and "limit_changed" not in after.warnings


@pytest.mark.parametrize(
    ("slo", "limiting", "detail"),
    [({"p99_ttft": "300ms", "tpot": "1s"}, "p99_ttft", "TTFT p99 is "), ({"ttft": "300ms"}, "ttft", "TTFT p90 is ")],
)
def test_an_overload_names_its_settings_and_the_limit_that_they_still_fail(cbench, slo, limiting, detail):
    keys = {"prompt_tokens": 1000, "output_tokens": 20, "terms": COSTS, "requests": 100, "slo": slo}
    flags = ("--max-queue", 1, "--max-seqs", 1)
    summary = cbench.simulate(*flags, arrival={"process": "constant", "rate": 14}, **keys).summary
    best = summary["advice"][0]
    assert (best["meets_slo"], best["limiting"]) == (False, limiting) and best["detail"].startswith(detail)
    assert f"With {' '.join(best['options'])}, it is met at" in summary["advice_note"]
    lower = {"process": "constant", "rate": 14 / summary["overload"]}
    assert cbench.simulate(*flags, *best["options"], arrival=lower, **keys).summary["slo"]["met"]


def test_requests_that_are_refused_as_too_long_are_given_a_longer_context(cbench):
    lengths = {"dist": "uniform", "min": 100, "max": 900}
    before, options = follow(cbench, ["--max-context", 300], requests=40, **CHAT | {"prompt_tokens": lengths})
    assert before.summary["causes"][0]["label"] == "refused as too long" and options[:2] == ["--max-context", "1024"]


def test_evicted_prefixes_get_the_memory_that_the_gpu_has_to_spare(cbench):
    flags = ("--simulate", "h100", "--model", "llama-3.1-8b", "--kv-tokens", 30_000, "--no-advice")
    keys = {"requests": 400, "arrival": {"rate": 1.5}, "prompt_tokens": 1500, "output_tokens": 20}
    keys |= {"turns": {"count": 6, "think": "3s"}, "slo": {"p95_ttft": "500ms"}}
    cause = cbench.run(*flags, **keys).summary["causes"][0]
    assert cause["cause"] == "evicted_prefix" and cause["try"].startswith("--kv-tokens")
    assert cbench.run(*flags, *cause["try"].split(), **keys).summary["slo"]["met"]


@pytest.mark.slow
def test_an_overload_is_sized_with_the_settings_that_take_the_most(cbench):
    fleet = ("--simulate", "h100", "--model", "llama-3.3-70b", "--quantization", "fp8", "--tp", 2, "--replicas", 4)
    fleet += ("--runtime", "vllm", "--token-budget", 512, "--input-len", 1000, "--output-len", 150)
    fleet += ("--requests", 3000, "--slo", "p99_ttft:2s,p95_tpot:50ms")
    found = cbench.into_folder("run", *fleet, "--rate", 40).summary
    options, rate = found["advice"][0]["options"] if found["advice"] else [], 40 / found["overload"]
    assert cbench.into_folder("run", *fleet, *options, "--rate", rate).summary["slo"]["met"]
    assert not cbench.into_folder("run", *fleet, "--rate", 1.2 * rate, "--no-advice").summary["slo"]["met"]
