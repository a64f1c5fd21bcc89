"""The one space of settings that every search draws from."""

import math

from cbench.harness.metrics import LATENCIES
from cbench.harness.results.config import Setting
from cbench.harness.results.folder import RunWarning
from cbench.harness.workload.spec.slo import limit_metric
from cbench.harness.workload.spec.workload import TrafficClass, Workload

Settings = dict[str, Setting]

RANGES = {"token_budget": (16, 32_768), "max_seqs": (1, 4096)}
MODES = {"prefill": ["chunked", "whole", "first"], "on_full": ["recompute", "swap", "wait"]}
DECODE_LATENCIES = frozenset({"tpot", "itl", "max_itl"})  # smaller steps and batches shorten them


def ladder(name: str) -> list[int]:
    """Round values over a setting's range: powers of two, and for the batch also the values halfway between."""
    lowest, highest = RANGES[name]
    values = {int(factor * 2**power) for power in range(16) for factor in ((1, 1.5) if name == "max_seqs" else (1,))}
    return sorted(value for value in values if lowest <= value <= highest)


def useful_routers(*, shares_prefixes: bool) -> list[str]:
    """The one that usually does best comes first."""
    return ["prefix"] * shares_prefixes + ["least-loaded", "round-robin"]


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
