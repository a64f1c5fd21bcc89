import json
import random

import pytest

from cbench.engine.core.request import Submit
from cbench.engine.sim.fleet import pool
from cbench.engine.sim.fleet.replica import Replica
from cbench.engine.sim.fleet.routers import ROUTERS, ReplicaSnapshot
from tests.support.commands import TINY, serving
from tests.support.simulations import random_case, run_in_memory


def in_order(records, steps):
    return sorted(records, key=lambda r: (r.traffic_class, r.index)), sorted(zip(*steps.values(), strict=True))


def test_a_replica_in_a_fleet_gives_the_same_records_as_one_that_is_alone(tmp_path, monkeypatch):
    path = tmp_path / "profile.json"
    for seed in range(20):
        workload, options, profile = random_case(random.Random(seed))
        path.write_text(json.dumps(profile))
        # The client of a replica that is alone acts only between steps, which changes what these two do within one.
        workload.pop("max_concurrency", None)
        for traffic in workload["classes"]:
            traffic.pop("cancel", None)
        alone = run_in_memory(workload, options, path)
        with monkeypatch.context() as patch:
            patch.setattr(pool, "Replica", lambda site, number, _: Replica(site, number))
            assert run_in_memory(workload, options, path) == alone, seed


def test_replicas_that_sleep_through_decode_steps_give_the_same_records_as_step_by_step(tmp_path):
    path = tmp_path / "profile.json"
    for seed in range(20):
        rng = random.Random(seed)
        workload, options, profile = random_case(rng)
        path.write_text(json.dumps(profile))
        options |= {"replicas": rng.choice([2, 3]), "router": rng.choice(list(ROUTERS))}
        step_by_step = in_order(*run_in_memory(workload, options, path, bulk=False))
        assert in_order(*run_in_memory(workload, options, path)) == step_by_step, seed


@pytest.mark.parametrize(
    ("router", "replicas", "queue_s"), [("round-robin", [0, 1, 0], 0.8), ("least-loaded", [0, 1, 1], 0)]
)
def test_least_loaded_avoids_the_replica_that_is_busy(cbench, router, replicas, queue_s):
    rows = [(0, 10, 100), (0, 10, 5), (0.2, 10, 5)]
    done = cbench.simulate("--replicas", 2, "--router", router, "--max-seqs", 1, **cbench.trace(*rows))
    assert done.requests["replica"].tolist() == replicas and done.requests["queue_s"][2] == pytest.approx(queue_s)
    assert done.summary["imbalance"] == pytest.approx((125 if queue_s else 110) / 70)
    assert [row["requests"]["ok"] for row in done.summary["replicas"]] == [replicas.count(0), replicas.count(1)]
    assert "replica 1" in (done.folder / "report.html").read_text()


def test_the_prefix_router_keeps_a_session_with_its_cache(cbench):
    keys = {"requests": 120, "arrival": {"rate": 5}, "prompt_tokens": 200, "turns": {"count": 4, "think": "1s"}}
    alone, spread, routed = (
        cbench.simulate(*flags, **keys).summary
        for flags in ([], ["--replicas", 4], ["--replicas", 4, "--router", "prefix"])
    )
    assert routed["engine"]["prefix_hit_rate"] == alone["engine"]["prefix_hit_rate"] and routed["imbalance"] < 1.3
    assert spread["engine"]["prefix_hit_rate"] < 0.7 * alone["engine"]["prefix_hit_rate"]


@pytest.mark.parametrize(("shared", "own", "load"), [(512, 4000, 2), (4000, 100, 8), (18_000, 1000, 6)])
def test_a_system_prompt_does_not_keep_a_replica_idle(shared, own, load):
    router, in_flight, chosen = ROUTERS["prefix"](62_500), [], []
    for number in range(200):
        loads = [ReplicaSnapshot(replica, in_flight.count(replica)) for replica in range(4)]
        chosen.append(router.choose(Submit(number, [0] * shared + [number + 1] * own, 1), loads))
        in_flight = chosen[-4 * load :]
    assert min(map(chosen.count, range(4))) > 40


def test_a_sweep_of_routers_shows_each_hit_rate_and_imbalance(cbench):
    keys = {"requests": 120, "arrival": {"rate": 5}, "prompt_tokens": 200, "turns": {"count": 4, "think": "1s"}}
    flags = ("--replicas", 4, "--router", "round-robin,prefix")
    done = cbench.simulate(*flags, command="sweep", **keys)
    spread, routed = done.json("sweep")["points"]
    assert routed["prefix_hit_rate"] > spread["prefix_hit_rate"] and routed["imbalance"] >= 1
    assert "prefix hit rate" in (done.folder / "report.html").read_text()


def test_a_miss_is_explained_by_its_own_replica_and_gets_advice(cbench):
    done = cbench.simulate("--replicas", 2, "--max-seqs", 1, requests=8, output_tokens=20, slo={"ttft": "100ms"})
    assert done.summary["causes"][0]["cause"] == "slot" and done.summary["causes"][0]["share"] > 0.9
    assert done.summary["advice"][0]["options"][0] == "--max-seqs"


def test_real_replicas_are_not_pretended(cbench):
    assert "need --simulate" in cbench.run("--model", "tiny", "--random-weights", "--replicas", 2, code=2).err


@pytest.mark.slow
def test_a_simulated_fleet_of_two_has_the_hit_rate_of_two_real_servers(cbench):
    """Each turn repeats its session's blocks. Rows are sent round-robin, unless a column names their session."""
    rng, rows = random.Random(0), []
    for session in range(24):
        start_s, first_blocks = rng.uniform(0, 6), rng.randint(2, 6)
        for turn in range(rng.randint(2, 5)):
            blocks = [100 * session + block for block in range(first_blocks + turn)]
            lengths = {"input_length": 32 * len(blocks), "output_length": 2, "hash_ids": blocks}
            rows.append({"timestamp": round(1e3 * (start_s + 1.5 * turn)), "agent": session, **lengths})
    (path := cbench.home / "agents.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys, rates = cbench.trace() | {"trace": {"path": str(path), "time_unit": "ms"}}, {}
    with serving(*TINY, "--kv-tokens", 32_768) as first, serving(*TINY, "--kv-tokens", 32_768) as second:
        for router, flags in {"round-robin": (), "prefix": ("--set", "trace.columns.session=agent")}.items():
            real = cbench.run("--url", first.url, "--url", second.url, *flags, **keys).summary
            simulated_fleet = cbench.simulate("--replicas", 2, "--router", router, **keys).summary
            rates[router] = [summary["engine"]["prefix_hit_rate"] for summary in (real, simulated_fleet)]
    assert all(real == pytest.approx(predicted, abs=0.01) for real, predicted in rates.values())
    assert rates["prefix"][0] > rates["round-robin"][0] + 0.1
