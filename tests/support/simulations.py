"""Small random simulations that reach every option of the scheduler."""

from threading import Event

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.fleet.routers import ROUTERS
from cbench.engine.sim.machine import find_machine
from cbench.harness.results.columns import concatenate
from cbench.harness.results.records import RecordBatch
from cbench.harness.results.run import batch_steps
from cbench.harness.targets.simulated import simulate
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.workload import Workload

HYBRIDS = [  # what the layers store, for a profile's source
    [{"layers": 1, "token_bytes": 3}, {"layers": 5, "token_bytes": 2.5, "span": 32}],
    [{"layers": 1, "token_bytes": 4}, {"layers": 3, "token_bytes": 4, "span": 48, "is_chunked": True}],
    [{"layers": 2, "token_bytes": 4, "span": 20}],
    [{"layers": 1, "token_bytes": 8}, {"layers": 3, "state_bytes": 90, "block_tokens": 32, "num_states": 2}],
    [
        {"layers": 1, "token_bytes": 2},
        {"layers": 1, "token_bytes": 7, "span": 16},
        {"layers": 2, "token_bytes": 3, "span": 64, "is_chunked": True},
        {"layers": 1, "state_bytes": 50},
    ],
]


def sometimes(rng, chance, **keys):
    return keys if rng.random() < chance else {}


def random_class(rng, name):
    closed = {"concurrency": rng.randint(1, 4)}
    return {
        "name": name,
        "arrival": rng.choice([closed, {"rate": 2}, {"rate": 15}, {"process": "constant", "rate": 5}]),
        "prompt_tokens": rng.choice([3, 32, {"dist": "uniform", "min": 8, "max": 120}]),
        "output_tokens": rng.choice([33, 90, {"dist": "uniform", "min": 1, "max": 120}]),
        "priority": rng.randrange(2),
        **sometimes(rng, 0.4, prefix={"tokens": rng.choice([16, 40]), "groups": 2}),
        **sometimes(rng, 0.3, turns={"count": 2, "think": rng.choice(["0s", "300ms"])}),
        **sometimes(rng, 0.2, deadline="1500ms"),
        **sometimes(rng, 0.3, cancel={"share": 0.5} | rng.choice([{"after": "333ms"}, {"after_tokens": 20}])),
    }


def random_case(rng):
    """A workload, engine options and a cost profile, each as a dictionary."""
    classes = [random_class(rng, name) for name in "abc"[: rng.randint(1, 3)]]
    workload = {"requests": 24, "seed": rng.randrange(99), "classes": classes, **sometimes(rng, 0.2, max_concurrency=4)}
    options = {
        "batching": rng.choice(["continuous"] * 9 + ["static", "dynamic", "padded"]),
        "prefill": rng.choice(["chunked", "chunked", "whole", "first"]),
        "policy": rng.choice(["fcfs", "priority", "deadline", "fair"]),
        "on_full": rng.choice(["recompute", "recompute", "swap", "auto", "wait", "reject"]),
        "max_seqs": rng.choice([1, 3, 16]),
        "token_budget": rng.choice([16, 64, 512]),
        "kv_tokens": rng.choice([256, 512, 1024, 8192]),
        "tenant_weights": {"a": 3},
        **sometimes(rng, 0.2, max_wait=0.4),
        **sometimes(rng, 0.2, max_preemptions=1),
        **sometimes(rng, 0.1, max_queue=3),
        **sometimes(rng, 0.2, prefix_cache=False),
        **sometimes(rng, 0.05, speculate=2),
    }
    profile = {
        "step_ms": 10,
        "overlap": rng.random() < 0.5,
        **sometimes(rng, 0.7, context_token_ms=0.0013, tokens_ms=[[64, 3.1]], request_ms=rng.choice([1.7, 25])),
        **sometimes(rng, 0.7, host_ms=rng.choice([0.3, 10.2, 14]), host_sequence_ms=0.07),
    }
    profile |= sometimes(rng, 0.4, source={"cache": rng.choice(HYBRIDS), "kv_token_bytes": 16}, swap_gb_ms=1e6)
    return workload, options, profile


def random_deployment(rng):
    """Such a case with data-parallel ranks, a prefill pool, speculation, or several of them."""
    workload, options, profile = random_case(rng)
    drafts = rng.randint(1, 4)
    options |= sometimes(rng, 0.5, dp=rng.choice([2, 3])) | sometimes(rng, 0.3, replicas=2)
    options |= sometimes(rng, 0.5, speculate=drafts, drafter="mtp", accepted_length=rng.uniform(1, drafts + 1))
    options |= sometimes(
        rng, 0.5, prefill_replicas=rng.randint(1, 2), prefill_dp=rng.randint(1, 2), batching="continuous"
    )
    options["router"] = rng.choice(["round-robin", "least-loaded", "prefix"])
    profile["source"] = {"kv_token_bytes": 16, "kv_tokens": 512} | profile.get("source", {})
    profile |= sometimes(rng, 0.6, transfer_ms=rng.choice([0, 3.3]), transfer_gb_ms=rng.choice([1e6, 3e7]))
    return workload, options, profile | sometimes(rng, 0.5, replica_tokens_ms=[[8, 0.7]], draft_pass_ms=0.37)


def random_agents(rng):
    """Such a deployment with host memory, under sessions that start sub-agents and compact their contexts."""
    workload, options, profile = random_deployment(rng)
    for traffic in workload["classes"]:
        subagents = {"share": 0.4, "count": rng.randint(1, 3), "turns": 2}
        traffic["turns"] = {"count": 4, "think": rng.choice(["70ms", "900ms"]), "compact_at": 400}
        traffic["turns"] |= sometimes(rng, 0.6, subagents=subagents) | sometimes(rng, 0.3, edited=0.3)
    workload |= {"requests": 48, **sometimes(rng, 0.3, start="steady")}
    options |= {"router": rng.choice(list(ROUTERS)), "kv_tokens": rng.choice([512, 1024]), "prefix_cache": True}
    options["offload_tokens"] = rng.choice([128, 4096])
    return workload, options, profile | {"tokens_ms": [[64, 3.1]], "swap_gb_ms": rng.choice([0, 1e6])}


def run_in_memory(workload, options, profile_path, **how):
    """The records, and the step log by column."""
    batches: list[RecordBatch] = []
    machine = find_machine(str(profile_path), EngineOptions(**options))
    simulate(build_schedule(Workload.model_validate(workload)), machine, batches.append, Event(), **how)
    parts = [part for batch in batches for part in batch_steps(batch)]
    steps = {name: concatenate(parts)[name].tolist() for name in parts[0].names} if parts else {}
    return [record for batch in batches for record in batch.records], steps
