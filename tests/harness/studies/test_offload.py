"""A cache that is too small for its sessions: what offload and the routers do, and what the answers say."""

import shlex

import numpy as np
import pytest

from cbench.harness.options.fleet_commands import fleet_commands
from tests.support.machines import machine

# A token takes 0.1 ms to compute, and 1 ms for each 1,000 to load.
COSTS = {"tokens_ms": [[1000, 100]], "swap_gb_ms": 10, "source": {"kv_token_bytes": 100_000, "kv_tokens": 32_000}}
TURNS = {"count": 10, "think": "8s", "think_cv": 0.5, "first_prompt_tokens": 8000}
CONTEXT = 10_200  # of the last turn
AGENTS = {"turns": TURNS, "prompt_tokens": 200, "output_tokens": 20, "arrival": {"rate": 0.1}, "start": "steady"}
AGENTS |= {"requests": None, "duration": "5m", "slo": {"p75_ttft": "300ms"}}


def run(cbench, *flags, costs=COSTS, **keys):
    return cbench.simulate(*flags, terms=costs, **AGENTS | keys)


def two_sessions(cbench, *flags, **terms):
    """The second turn of the first session, whose context the other session has evicted."""
    keys = {
        "turns": {"count": 2, "think": "10s", "first_prompt_tokens": 3000},
        "arrival": {"process": "constant", "rate": 0.2},
        "duration": "16s",
        "requests": 4,
        "prompt_tokens": 7,
        "output_tokens": 1,
    }
    flags = ("--kv-tokens", 3216, "--token-budget", 4096, *flags)
    return cbench.simulate(*flags, terms=COSTS | terms, **keys).requests.iloc[2]


def test_an_evicted_prefix_comes_back_at_the_links_speed_unless_computing_it_is_quicker(cbench):
    cached, loaded, slow_link = (
        two_sessions(cbench, *flags, **terms)
        for flags, terms in (((), {}), (("--offload-gb", 1), {}), (("--offload-gb", 1), {"swap_gb_ms": 2000}))
    )
    assert cached["cached_tokens"] == slow_link["cached_tokens"] == 208 and not slow_link["offloaded_tokens"]
    assert (loaded["cached_tokens"], loaded["offloaded_tokens"]) == (2992, 2784)
    assert loaded["first_token_s"] - loaded["sent_s"] == pytest.approx((2.784 + 10 + 1.6) / 1e3)


def test_the_two_tiers_hit_as_often_as_one_cache_of_their_sum_and_as_the_curve_says(cbench):
    free = {"source": COSTS["source"]}  # so that the timing does not depend on the hits
    curve = run(cbench, costs=free).summary["cache_curve"]
    for tokens in (64_000, 96_000, 200_000):
        tiers = run(cbench, "--offload-tokens", tokens - 32_000, costs=free).summary["engine"]
        whole = run(cbench, "--kv-tokens", tokens, costs=free).summary["engine"]
        assert tiers["offload_hit_rate"] > 0.1 and whole["offload_hit_rate"] == 0
        # While a context is loaded, it has room in both tiers.
        least, most = np.interp([tokens - CONTEXT, tokens], curve["tokens"], curve["hit_rates"])
        assert least - 0.02 < tiers["prefix_hit_rate"] < most + 0.02
        assert whole["prefix_hit_rate"] == pytest.approx(most, abs=0.02)


def test_replays_correct_the_curve_where_misses_slow_the_sessions_down(cbench):
    load = {"arrival": {"concurrency": 14}, "slo": "none"}
    sizes = (50_000, 100_000, 170_000)
    rates = [run(cbench, "--kv-tokens", n, **load).summary["engine"]["prefix_hit_rate"] for n in sizes]
    errors = {}
    for cbench.advises in (True, False):
        curve = run(cbench, "--kv-tokens", 300_000, **load).summary["cache_curve"]
        errors[bool(curve["replayed"])] = np.abs(np.interp(sizes, curve["tokens"], curve["hit_rates"]) - rates).max()
    assert errors[True] < 0.03 < errors[False] and rates[0] < 0.3 < 0.8 < rates[-1]


@pytest.mark.parametrize("flags", [(), ("--replicas", 3), ("--dp", 2), ("--prefill-replicas", 1)])
def test_following_the_advice_on_a_thrashing_run_meets_its_slo(cbench, flags):
    before = run(cbench, *flags)
    summary = before.summary
    assert not summary["slo"]["met"] and summary["causes"][0]["cause"] == "evicted_prefix"
    assert (
        "Prefix cache hits" in before.out
        and "Hit rate against cache size" in (before.folder / "report.html").read_text()
    )
    for options in (summary["advice"][0]["options"], summary["causes"][0]["try"].split()):
        assert run(cbench, *flags, *options).summary["slo"]["met"], options


@pytest.mark.parametrize("router", ["prefix", "session"])
def test_a_cache_router_keeps_a_session_on_its_replica(cbench, router):
    keys = {"arrival": {"concurrency": 40}, "turns": TURNS | {"first_prompt_tokens": 20_000}, "prefix": 2000}
    done = run(cbench, "--kv-tokens", 2_000_000, "--replicas", 4, "--router", router, **keys)
    assert done.requests.groupby("session")["replica"].nunique().max() == 1 and done.summary["imbalance"] < 1.5


def test_swap_is_not_taken_for_offload(cbench):
    assert "--offload-gb" in run(cbench, "--on-full", "swap").warnings["swap_is_not_offload"]
    assert "swap_is_not_offload" not in run(cbench, "--on-full", "swap", "--kv-tokens", 1_000_000).warnings


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--offload-gb", 1), "give --model"), (("--offload-gb", 1, "--offload-tokens", 16), "keep one")],
)
def test_an_offload_that_cannot_be_sized_is_refused(cbench, flags, message):
    assert message in cbench.simulate(*flags, code=2).err


@pytest.mark.slow
def test_a_plan_takes_host_memory_only_where_it_adds_hits(cbench):
    def plan(kv_tokens):
        profile = cbench.profile(**COSTS | {"source": COSTS["source"] | {"kv_tokens": kv_tokens}})
        return cbench.run("--gpu", profile, "--workers", 1, command="plan", **AGENTS).json("plan")["best"]

    small, ample = plan(32_000), plan(4_000_000)
    assert small["replicas"] == ample["replicas"] == 1
    assert "--offload-tokens" in small["options"] and "--kv-offloading-size" in small["command"]
    assert "offload" not in " ".join(ample["options"]) + ample["command"]


@pytest.mark.slow
def test_a_capacity_holds_in_long_runs_although_a_busy_spell_can_tip_the_cache(cbench):
    costs = COSTS | {"tokens_ms": [[1000, 300]]}
    flags, keys = ("--kv-tokens", 150_000), {"slo": {"p75_ttft": "2s"}}
    found = cbench.run("--simulate", cbench.profile(**costs), *flags, command="capacity", **AGENTS | keys).json(
        "capacity"
    )
    assert "cache_can_tip" in [warning["code"] for warning in found["warnings"]]
    keys |= {"arrival": {"rate": found["rate_per_s"]}, "duration": "1h"}
    assert sum(run(cbench, *flags, costs=costs, seed=seed, **keys).summary["slo"]["met"] for seed in range(5)) >= 4


def test_sessions_that_outgrow_the_context_are_told_of_compaction(cbench):
    assert "turns.compact_at" in run(cbench, "--max-context", 9000).warnings["failures"]
    assert run(cbench, "--max-context", 9000, "--set", "turns.compact_at=9000").summary["requests"]["rejected"] == 0


@pytest.mark.slow
def test_tune_finds_offload_and_a_router(cbench):
    flags = ("--simulate", cbench.profile(**COSTS), "--replicas", 2)
    found = cbench.run(*flags, command="tune", **AGENTS).json("tune")
    assert {"offload_tokens", "router"} <= set(found["best"]["settings"])
    assert found["best"]["rate_per_s"] > 2 * (found["baseline"]["rate_per_s"] or 0)


def commands(runtime, **options):
    found = fleet_commands(runtime, simulated := machine("h200", runtime=runtime, offload_gb=200, **options))
    assert "no flag" not in " ".join(found.notes)
    return [process.command for process in found.processes], simulated.pools[0].describe().kv_bytes


def number_after(command, flag):
    words = shlex.split(command)
    return float(words[words.index(flag) + 1])


def test_each_server_is_given_room_for_what_was_simulated():
    (vllm,), cache = commands("vllm", tp=2)
    assert number_after(vllm, "--kv-offloading-size") * 2**30 == pytest.approx(200e9 + cache, rel=0.01)
    (sglang,), cache = commands("sglang", tp=2)
    assert number_after(sglang, "--hicache-size") * 2e9 == pytest.approx(200e9 + cache, rel=0.01)
    assert '"host_cache_size":9999' in commands("trtllm", tp=2)[0][0]


def test_only_the_prefill_pool_offloads_and_it_keeps_its_connector():
    (prefill, decode, _), _ = commands("vllm", prefill_replicas=1)
    assert all(name in prefill for name in ("MultiConnector", "NixlConnector", "OffloadingConnector"))
    assert "ffload" not in decode


def test_one_replica_gets_a_router_if_that_is_to_choose_its_ranks():
    (_, router), _ = commands("vllm", model="qwen3-30b-a3b", dp=4, ep=4, router="session")
    assert "sticky_least_loaded" in router and number_after(router, "--intra-node-data-parallel-size") == 4
