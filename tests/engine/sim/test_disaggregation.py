"""A prefill pool, the KV transfer and a decode pool, against arithmetic on cost profiles."""

import json
import math
import random

import pytest

from cbench.engine.sim.fleet import loop
from cbench.engine.sim.fleet.events import Agenda
from cbench.engine.sim.fleet.replica import Site
from cbench.harness.targets.virtual_client import VirtualClient
from tests.support.machines import machine
from tests.support.simulations import random_agents, random_deployment, run_in_memory

PROMPTS = {"tokens_ms": [[8, 0], [1000, 90]]}  # a prompt of 1,000 tokens takes 100 ms
LINK = {"transfer_ms": 5, "transfer_gb_ms": 1000, "source": {"kv_token_bytes": 100_000}}  # and 105 ms to move
POOL = ("--prefill-replicas", 1)


def first_cause(done):
    return done.summary["causes"][0]["cause"]


def test_a_prefill_pool_keeps_prompts_out_of_itl(cbench):
    load = {"requests": 20, "arrival": {"process": "constant", "rate": 4}, "prompt_tokens": 1000, "output_tokens": 50}
    mixed, apart = (cbench.simulate(*flags, terms=PROMPTS, **load).summary["latency_ms"] for flags in ((), POOL))
    assert mixed["itl"]["max"] == pytest.approx(100, abs=1) and apart["itl"]["max"] == pytest.approx(10)
    assert 100 <= apart["ttft"]["p50"] <= apart["ttft"]["max"] <= 110


def test_a_slow_link_delays_the_first_token_and_no_other(cbench):
    done = cbench.simulate(*POOL, "--slo", "ttft:150ms", terms=PROMPTS | LINK, **cbench.trace((0, 1000, 5)))
    latency = done.summary["latency_ms"]
    assert [latency[name]["mean"] for name in ("ttft", "transfer", "tpot")] == pytest.approx([205, 105, 10])
    assert done.requests["transferred_bytes"].tolist() == [10**8] and first_cause(done) == "kv_transfer"


def test_prompts_take_turns_on_a_link(cbench):
    done = cbench.simulate(*POOL, terms=LINK, **cbench.trace((0, 1000, 2), (0, 1000, 2)))
    assert (1e3 * done.requests["transfer_s"]).tolist() == pytest.approx([105, 205])


def test_the_first_token_waits_for_room_in_the_decode_pool(cbench):
    flags = (*POOL, "--max-seqs", 1, "--slo", "ttft:100ms")
    done = cbench.simulate(*flags, **cbench.trace((0, 10, 51), (0, 10, 5)))
    assert done.summary["latency_ms"]["ttft"]["max"] == pytest.approx(10 + 50 * 10)
    assert done.requests["decode_queue_s"].tolist() == pytest.approx([0, 0.5])
    assert first_cause(done) == "queued_for_decode" and "queued for the decode pool" in done.out


@pytest.mark.parametrize(
    ("flags", "terms", "bottleneck"),
    [((), PROMPTS, "prefill"), (("--max-seqs", 1), {}, "decode"), ((), LINK, "transfer")],
)
def test_the_report_names_the_bottleneck(cbench, flags, terms, bottleneck):
    load = {"requests": 60, "arrival": {"process": "constant", "rate": 5}, "prompt_tokens": 1000, "output_tokens": 11}
    done = cbench.simulate(*POOL, *flags, terms=terms, **load)
    found = done.summary["disaggregation"]
    used = {pool["name"]: pool["utilization"] for pool in found["pools"]} | {"transfer": found["transfer_utilization"]}
    assert found["bottleneck"] == bottleneck and used[bottleneck] == pytest.approx(0.5, rel=0.06)
    assert "the bottleneck is" in " ".join(done.out.split()) and set(done.steps["pool"]) == {"prefill", "decode"}


def test_an_overloaded_pool_is_advised_the_replicas_that_its_work_takes(cbench):
    """A prefill replica computes 10 of these prompts a second."""
    load = {"requests": 200, "arrival": {"process": "constant", "rate": 33}, "prompt_tokens": 1000, "output_tokens": 2}
    load |= {"terms": PROMPTS, "slo": {"ttft": "500ms"}}
    [advice] = cbench.simulate(*POOL, "--prefill-token-budget", 1000, "--no-advice", **load).summary["advice"]
    assert advice["options"] == ["--prefill-replicas", "4"]
    assert cbench.simulate(*advice["options"], "--prefill-token-budget", 1000, **load).summary["slo"]["met"]


def test_pools_on_the_gpus_of_two_vendors_are_doubted():
    assert not machine("h200", prefill_replicas=1, prefill_gpu="h100").doubts
    assert "between NVIDIA's GPUs and AMD's" in machine("h200", prefill_replicas=1, prefill_gpu="mi300x").doubts[0]


@pytest.mark.parametrize(
    ("given", "layout"),
    [({}, (2, 2, 4)), ({"prefill_tp": 2}, (2, 1, 1)), ({"prefill_dp": 2, "prefill_ep": 2}, (1, 2, 2))],
)
def test_each_pool_has_its_own_gpu_layout_and_limits(given, layout):
    decode = {"model": "qwen3-30b-a3b", "tp": 2, "dp": 2, "ep": 4, "token_budget": 256, "max_seqs": 32}
    found = machine("h200", **decode, prefill_replicas=3, prefill_gpu="h100", **given)
    prefill = found.prefill
    assert (prefill.layout.tp, prefill.layout.dp, prefill.layout.ep) == layout
    assert (prefill.limits.token_budget, prefill.limits.max_seqs) == (8192, 1024)
    assert "H100" in prefill.profile.source.hardware and found.gpus == 4 + 3 * layout[0] * layout[1]


@pytest.mark.parametrize("draw", [random_deployment, random_agents])
def test_every_request_ends_once_and_leaves_no_block_behind(tmp_path, monkeypatch, draw):
    schedulers, make = [], Site.make_scheduler
    monkeypatch.setattr(Site, "make_scheduler", lambda site: schedulers.append(make(site)) or schedulers[-1])
    # A run ends with its last response. This one goes on until the fleet has nothing left to do.
    agendas = []
    monkeypatch.setattr(loop, "Agenda", lambda: agendas.append(Agenda()) or agendas[-1])
    monkeypatch.setattr(VirtualClient, "is_waiting", lambda _: agendas[-1].events[0][0] < math.inf)
    for seed in range(60):
        workload, options, profile = draw(random.Random(seed))
        (path := tmp_path / "profile.json").write_text(json.dumps(profile))
        schedulers.clear()
        records, _ = run_in_memory(workload, options, path)
        assert len({(record.traffic_class, record.index) for record in records}) == len(records), seed
        assert all(record.outcome != "unfinished" for record in records), seed
        for scheduler in schedulers:
            assert not (scheduler.requests or getattr(scheduler, "unsent", None)), seed
            assert scheduler.cache.device.num_free == scheduler.cache.device.size, seed
