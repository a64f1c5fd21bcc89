"""Schedules worked out by hand, in steps of 10 ms."""

import subprocess
import sys

import numpy as np
import pytest

FOUR = [(0, 10, 50), (0, 10, 200), (0, 10, 800), (0, 10, 20)]


def column(done, name):
    return done.requests[name].round(6).tolist()


@pytest.mark.parametrize(("batching", "start"), [("continuous", 0.5), ("static", 8.0), ("padded", 8.0)])
def test_a_fourth_request_starts_when_a_sequence_or_the_batch_finishes(cbench, batching, start):
    done = cbench.simulate("--max-seqs", 3, "--batching", batching, **cbench.trace(*FOUR))
    assert column(done, "queue_s") == [0, 0, 0, start]
    assert column(done, "last_token_s") == ([8, 8, 8, 8.2] if batching == "padded" else [0.5, 2, 8, start + 0.2])
    assert column(done, "first_token_s")[0] == (8 if batching == "padded" else 0.01)
    steps = 800 if batching == "continuous" else 820
    assert done.summary["engine"]["slot_utilization"] == pytest.approx(1070 / 3 / steps)


def test_dynamic_batching_waits_for_a_full_batch_or_its_timer(cbench):
    rows = [(0, 10, 5), (0.1, 10, 5), (1, 10, 5)]
    done = cbench.simulate("--batching", "dynamic", "--max-seqs", 2, "--batch-wait", "300ms", **cbench.trace(*rows))
    assert column(done, "queue_s") == [0.1, 0, 0.3]


@pytest.mark.parametrize(
    ("flags", "prefills", "decodes"),
    [
        (("--prefill", "chunked"), [10, 0, 63, 37, 0], [0, 1, 1, 1, 2]),
        (("--prefill-chunk", 40), [10, 0, 40, 40, 20], [0, 1, 1, 1, 1]),
        (("--prefill", "whole", "--token-budget", 128), [10, 0, 100, 0, 0], [0, 1, 1, 2, 2]),
        (("--prefill", "first"), [10, 0, 64, 36, 0], [0, 1, 0, 0, 2]),
    ],
)
def test_each_prefill_mode_fills_steps_in_its_own_way(cbench, flags, prefills, decodes):
    steps = cbench.simulate("--token-budget", 64, *flags, **cbench.trace((0, 10, 20), (0.02, 100, 20))).steps[:5]
    assert (steps["prefill_tokens"].tolist(), steps["decode_tokens"].tolist()) == (prefills, decodes)


@pytest.mark.parametrize(
    ("on_full", "preemptions", "swaps", "rejected", "queue_s"),
    [("recompute", 1, 0, 0, 0), ("swap", 1, 1, 0, 0), ("wait", 0, 0, 0, 0.4), ("reject", 0, 0, 1, None)],
)
def test_each_answer_to_a_full_cache(cbench, on_full, preemptions, swaps, rejected, queue_s):
    done = cbench.simulate("--kv-tokens", 64, "--on-full", on_full, "--no-prefix-cache", requests=2, output_tokens=40)
    engine, second = done.summary["engine"], done.requests.iloc[1]
    assert (engine["preemptions"], engine["swaps"], engine["out_of_memory"]) == (preemptions, swaps, rejected)
    assert engine["recomputed_tokens"] == (32 if on_full == "recompute" else 0)
    assert np.isnan(second["queue_s"]) if queue_s is None else second["queue_s"] == pytest.approx(queue_s)
    if preemptions:  # both hold two blocks after 17 steps, and the first needs 23 more
        assert second["preempted_s"] == pytest.approx(0.23)


def test_a_request_that_can_never_fit_is_refused_while_the_others_go_on(cbench):
    done = cbench.simulate(
        "--model", "tiny", "--kv-tokens", 64, **cbench.trace((0, 10, 5), (0, 100, 5), (0, 20_000, 5))
    )
    assert (
        done.requests["outcome"].tolist() == ["ok", "rejected", "error"] and "--kv-tokens" in done.requests["error"][1]
    )


def test_a_full_queue_refuses_the_newest(cbench):
    outcomes = cbench.simulate("--max-seqs", 1, "--max-queue", 2, requests=5).requests["outcome"]
    assert outcomes.tolist() == ["ok"] * 3 + ["rejected"] * 2


def stream(name, rate, **keys):
    return {"name": name, "arrival": {"process": "constant", "rate": rate}, **keys}


def overload(*classes):
    return {
        "requests": None,
        "duration": "20s",
        "output_tokens": 50,
        "classes": list(classes),
    }  # 4 running sequences serve 8 a second


def test_a_flood_does_not_starve_a_light_tenant_under_fair(cbench):
    keys = overload(stream("flood", 24), stream("light", 1, slo={"ttft": "600ms"}))
    fcfs, fair = (cbench.simulate("--max-seqs", 4, "--policy", policy, **keys).summary for policy in ("fcfs", "fair"))
    assert fcfs["classes"]["light"]["slo"]["attainment"] < 0.2 and fair["classes"]["light"]["slo"]["attainment"] == 1
    assert fcfs["fairness"]["index"] < 0.85 and fair["fairness"]["index"] > 0.99


def test_weights_divide_the_service(cbench):
    done = cbench.simulate(
        "--max-seqs", 4, "--policy", "fair", "--tenant-weight", "a=3", **overload(stream("a", 20), stream("b", 20))
    )
    served = done.requests.query("last_token_s < 20")["class"].value_counts()
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.1)


def test_max_wait_bounds_the_wait_of_low_priority(cbench):
    keys = overload(stream("high", 9), stream("low", 0.5, priority=1))
    free, bounded = (
        cbench.simulate("--max-seqs", 4, "--policy", "priority", *flags, **keys) for flags in ((), ("--max-wait", "2s"))
    )
    assert free.requests.query("`class` == 'low'")["longest_wait_s"].max() > 15 and free.summary["engine"]["starved"]
    assert (
        bounded.requests.query("`class` == 'low'")["longest_wait_s"].max() < 4.5
        and not bounded.summary["engine"]["starved"]
    )


@pytest.mark.parametrize(("flags", "queue_s", "preemptions"), [((), 0, 1), (("--max-preemptions", 0), 0.9, 0)])
def test_priority_preempts_unless_the_victim_is_at_its_preemption_limit(cbench, flags, queue_s, preemptions):
    low, high = (
        {"name": "low", "priority": 1, "output_tokens": 100, "requests": 1},
        stream("high", 10, requests=2, output_tokens=1),
    )
    done = cbench.simulate("--max-seqs", 1, "--policy", "priority", *flags, classes=[high, low])
    assert done.requests["queue_s"].iloc[-1] == pytest.approx(queue_s, abs=0.011)
    assert done.summary["engine"]["preemptions"] == preemptions


def test_the_earliest_deadline_goes_first_and_one_past_its_deadline_is_dropped(cbench):
    classes = [
        {"name": name, "deadline": due} for name, due in (("late", "2s"), ("soon", "550ms"), ("doomed", "700ms"))
    ]
    done = cbench.simulate("--max-seqs", 1, "--policy", "deadline", requests=3, output_tokens=50, classes=classes)
    requests = done.requests.set_index("class")
    assert requests["outcome"].to_dict() == {"late": "ok", "soon": "ok", "doomed": "rejected"}
    assert requests["last_token_s"][["soon", "late"]].tolist() == [0.5, 1.0]


def test_later_turns_carry_the_earlier_ones_and_hit_the_cache(cbench):
    keys = {"requests": 3, "prompt_tokens": 32, "output_tokens": 17, "turns": {"count": 3, "think": "1s"}}
    done = cbench.simulate(**keys)
    assert (column(done, "prompt_tokens"), column(done, "cached_tokens")) == ([32, 81, 130], [0, 48, 96])
    assert column(done, "scheduled_s") == [0, 1.17, 2.34]
    assert cbench.simulate("--no-prefix-cache", **keys).summary["engine"]["prefix_hit_rate"] == 0


def test_a_small_cache_evicts_prefixes(cbench):
    keys = {"requests": 60, "arrival": {"concurrency": 1}, "prefix": {"tokens": 160, "groups": 6}}
    ample, small = (cbench.simulate("--kv-tokens", tokens, **keys).summary["engine"] for tokens in (8192, 400))
    assert ample["prefix_hit_rate"] == pytest.approx(54 * 160 / (60 * 176)) and not ample["evictions"]
    assert small["evictions"] and small["prefix_hit_rate"] < 0.5


@pytest.mark.parametrize("acceptance", [0, 1])
def test_drafts_that_are_right_save_steps(cbench, acceptance):
    done = cbench.simulate("--speculate", 3, terms={"draft_acceptance": acceptance}, requests=1, output_tokens=200)
    assert done.requests["output_tokens"][0] == 200 and done.requests["event_tokens"][0].max() == 1 + 3 * acceptance
    assert len(done.steps) == pytest.approx(200 / (1 + 3 * acceptance), abs=4) and "assumed_acceptance" in done.warnings


def test_a_cancel_frees_its_sequence_after_the_step_in_flight(cbench):
    done = cbench.simulate("--max-seqs", 1, requests=2, output_tokens=100, cancel={"after": "255ms"})
    assert (column(done, "output_tokens"), done.summary["requests"]["cancelled"]) == ([25, 0], 2)
    assert done.summary["latency_ms"]["cancel_to_release"]["max"] == pytest.approx(5)


def test_overlap_hides_the_hosts_time(cbench):
    for overlap, tpot_ms in ((False, 14), (True, 10)):
        done = cbench.simulate(terms={"host_ms": 4, "overlap": overlap}, requests=1, output_tokens=50)
        assert done.summary["latency_ms"]["tpot"]["p50"] == pytest.approx(tpot_ms)


def test_queue_times_agree_with_the_md1_formula(cbench):
    done = cbench.simulate("--max-seqs", 1, requests=30_000, arrival={"rate": 30}, output_tokens=2)
    load, service_ms = 30 * 0.02, 20
    assert done.summary["latency_ms"]["queue"]["mean"] == pytest.approx(load * service_ms / (2 * (1 - load)), rel=0.05)


def test_a_simulation_loads_no_torch_and_says_what_it_is(cbench):
    words = ["run", "--simulate", "h100", "--model", "llama-3.1-8b", "--requests", "20"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cbench", *words], capture_output=True, text=True, check=True
    )
    assert "torch" not in done.stderr and "(simulated)" in done.stdout and "uncalibrated" in done.stdout
