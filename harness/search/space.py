"""The one space of settings that every search draws from."""

import math

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.sim.machine import Machine
from cbench.harness.metrics import LATENCIES
from cbench.harness.results.config import Setting
from cbench.harness.results.folder import RunWarning
from cbench.harness.workload.spec.slo import limit_metric
from cbench.harness.workload.spec.workload import TrafficClass, Workload

Settings = dict[str, Setting]

RANGES = {"token_budget": (16, 32_768), "max_seqs": (1, 4096)}
MODES = {"prefill": ["chunked", "whole", "first"], "on_full": ["recompute", "swap", "wait"]}
DECODE_LATENCIES = frozenset({"tpot", "itl", "max_itl"})  # smaller steps and batches shorten them
# The host memory that a search assumes for each GPU: twice its own, and at most 1.6 TB of an 8-GPU node's usual 2 TB.
_HOST_SHARE, _MAX_HOST_BYTES = 2, 200e9
_MAX_OFFLOAD_CACHES, _CPU_HOST_BYTES = 16, 4e9  # for a cost profile, which does not say how much its host has


def ladder(name: str) -> list[int]:
    """Round values over a setting's range: powers of two, and for the batch also the values halfway between."""
    lowest, highest = RANGES[name]
    values = {int(factor * 2**power) for power in range(16) for factor in ((1, 1.5) if name == "max_seqs" else (1,))}
    return sorted(value for value in values if lowest <= value <= highest)


def useful_routers(*, shares_prefixes: bool, has_sessions: bool) -> list[str]:
    """The one that usually does best comes first."""
    return ["prefix"] * shares_prefixes + ["session"] * has_sessions + ["least-loaded", "round-robin"]


def useful_offload(machine: Machine) -> Settings:
    """As much host memory as such a replica usually has to spare, in the unit that its options use. It may be none."""
    pool = machine.pools[0]
    limits, layout, source = pool.limits, pool.layout, pool.profile.source
    token_bytes, tokens = source.kv_token_bytes, float(_MAX_OFFLOAD_CACHES * limits.kv_tokens * layout.dp)
    if pool.server:  # vLLM and SGLang also keep a copy of the device's cache there
        memory = pool.server.memory
        spare = min(_HOST_SHARE * memory.total_bytes, _MAX_HOST_BYTES) - memory.cache_bytes
        tokens = layout.replica_gpus * spare / token_bytes
    elif token_bytes:
        tokens = min(tokens, (layout.replica_gpus * _MAX_HOST_BYTES if source.gpu else _CPU_HOST_BYTES) / token_bytes)
    is_unlimited = not (pool.server or source.kv_tokens or pool.options.kv_tokens)
    if is_unlimited or not pool.options.prefix_cache or tokens <= limits.offload_blocks * BLOCK_SIZE * layout.dp:
        return {}
    if pool.options.offload_gb or (pool.server and not pool.options.offload_tokens):
        return {"offload_gb": max(int(tokens * token_bytes / 1e9), 1)}
    return {"offload_tokens": int(tokens)}


def useful_policies(workload: Workload) -> list[str]:
    """Those that the workload gives something to go on."""
    classes = workload.all_classes()
    is_useful = {
        "fcfs": True,
        "priority": len({traffic.priority or 0 for traffic in classes}) > 1 or bool(implied_priorities(workload)),
        "fair": len({traffic.tenant or traffic.name for traffic in classes}) > 1,
        "deadline": any(traffic.deadline for traffic in classes),
    }
    return [policy for policy, applies in is_useful.items() if applies]


def implied_priorities(workload: Workload) -> dict[str, int]:
    """Where all classes have the same priority, the one with the tightest limit on its wait goes first."""

    def wait_limit_s(traffic: TrafficClass) -> float:
        limits = traffic.slo.all_limits if traffic.slo else {}
        waits = (limit for key, limit in limits.items() if LATENCIES[limit_metric(key)].includes_queue)
        return min((limit for limit in waits if isinstance(limit, float)), default=math.inf)

    classes = workload.all_classes()
    ranked = sorted({wait_limit_s(traffic) for traffic in classes})
    if len(ranked) < 2 or len({traffic.priority or 0 for traffic in classes}) > 1:
        return {}
    return {traffic.name: (traffic.priority or 0) + ranked.index(wait_limit_s(traffic)) for traffic in classes}


def with_implied_priorities(workload: Workload) -> Workload:
    priorities = implied_priorities(workload)
    return workload.with_classes(lambda traffic: {"priority": priorities[traffic.name]}) if priorities else workload


def priority_settings(workload: Workload) -> Settings:
    """The workload keys that give its classes their implied priorities."""
    priorities = implied_priorities(workload).values()
    return {f"classes.{index}.priority": rank for index, rank in enumerate(priorities) if rank > min(priorities)}


def priorities_warning(workload: Workload) -> RunWarning:
    ranks = ", ".join(f"{c.name} {c.priority or 0}" for c in with_implied_priorities(workload).all_classes())
    message = f"The priority policy needs each request to carry its class's priority, lowest first: {ranks}."
    return RunWarning("priorities", message)
