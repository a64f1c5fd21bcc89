"""Work above capacity never passes. Each replica's capacity here is arithmetic."""

import json

import pytest

from cbench.harness.search.evaluator import Evaluator, Trial, evaluate
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.spec.files import workload_from

TEN_MS = {"step_ms": 10}
SLOW_LINK = TEN_MS | {"transfer_gb_ms": 1000, "source": {"kv_token_bytes": 1_000_000}}  # a token takes 1 ms
EXPERTS = TEN_MS | {"replica_tokens_ms": [[100, 100]]}
GRAPHS = TEN_MS | {"graph_tokens": 100, "launch_ms": 70}
CAPACITIES = {  # the costs, the settings and the lengths, and the requests a second that they allow
    "slots": (TEN_MS, {"max_seqs": 8}, (4, 20), 40),
    "a costly batch": ({"step_ms": 10, "sequence_ms": 1}, {"max_seqs": 40}, (4, 10), 80),
    "the token budget": ({"step_ms": 10, "tokens_ms": [[1000, 100]]}, {"token_budget": 100}, (49, 2), 100),
    "the KV cache": (TEN_MS, {"kv_tokens": 640, "on_full": "wait"}, (150, 10), 40),
    "a fleet": (TEN_MS, {"max_seqs": 8, "replicas": 10}, (4, 5), 1600),
    "ranks": (TEN_MS, {"max_seqs": 8, "dp": 3}, (4, 20), 120),
    "ranks that share their experts": (EXPERTS, {"token_budget": 100, "dp": 4}, (100, 1), 4 / 0.41),
    "a budget that just fits a graph": (GRAPHS, {"token_budget": 100}, (20, 181), 50),
    "speculation": (TEN_MS, {"max_seqs": 8, "speculate": 3, "accepted_length": 2}, (4, 19), 80),
    "a prefill pool": (TEN_MS, {"prefill_replicas": 2, "prefill_token_budget": 100}, (400, 5), 50),
    "a decode pool": (TEN_MS, {"prefill_replicas": 1, "max_seqs": 8}, (4, 21), 40),
    "the link": (SLOW_LINK, {"prefill_replicas": 2}, (32, 5), 1 / 0.032),
}


def judge(tmp_path, costs, settings, lengths, rate, **keys):
    (path := tmp_path / "costs.json").write_text(json.dumps(costs))
    load = {"requests": 300, "arrival": {"process": "constant", "rate": rate}, "slo": {"ttft": "1h"}}
    workload = workload_from(load | {"prompt_tokens": lengths[0], "output_tokens": lengths[1]} | keys, "the test")
    target = TargetChoice(simulate=str(path), settings=settings).simulator(workload)
    return Evaluator().run(evaluate(Trial(target, workload, steady_only=True, logs_steps=True))).verdict


@pytest.mark.parametrize("limit", CAPACITIES)
def test_a_short_run_gives_the_share_of_capacity_and_fails_just_above_it(tmp_path, limit):
    *server, capacity = CAPACITIES[limit]
    assert judge(tmp_path, *server, 0.5 * capacity).utilization == pytest.approx(0.5, rel=0.02)
    over = judge(tmp_path, *server, 1.002 * capacity)
    assert not over.passed and over.limiting == "queue_growth" and "capacity, so the queue grows" in over.reason
    assert over.bottleneck == {"a prefill pool": "prefill", "a decode pool": "decode", "the link": "transfer"}.get(
        limit, ""
    )


@pytest.mark.parametrize("keys", [{}, {"warmup": "1s"}])
def test_even_arrivals_just_within_capacity_pass(tmp_path, keys):
    assert judge(tmp_path, *CAPACITIES["slots"][:3], 39.95, **keys).passed


def test_a_queue_that_never_empties_may_not_grow_at_all(tmp_path):
    """Prompts run alone here, which the arithmetic does not count: 8 requests take 8 + 19 steps at the most."""
    server = TEN_MS, {"max_seqs": 8, "token_budget": 64, "prefill": "first"}, (64, 20)
    over = judge(tmp_path, *server, 1.005 * 8 / 0.27, requests=1500)
    assert over.utilization < 1 and not over.passed and over.limiting == "queue_growth"
    assert judge(tmp_path, *server, 0.97 * 8 / 0.27, requests=1500).passed


def test_the_miss_that_is_named_is_the_furthest_beyond_its_limit(tmp_path):
    verdict = judge(tmp_path, *CAPACITIES["slots"][:3], 1, slo={"p99_ttft": "9ms", "p50_tpot": "2ms"})
    assert (verdict.limiting, verdict.reason) == ("p50_tpot", "TPOT p50 10 ms (limit 2 ms)")
