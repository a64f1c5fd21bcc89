"""Which scheduling policies a workload gives something to go on."""

import math

from cbench.harness.metrics import LATENCIES
from cbench.harness.results.config import Setting
from cbench.harness.workload.spec.slo import limit_metric
from cbench.harness.workload.spec.workload import TrafficClass, Workload


def useful_policies(workload: Workload) -> list[str]:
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


def priority_settings(workload: Workload) -> dict[str, Setting]:
    """The workload keys that give its classes their implied priorities."""
    priorities = implied_priorities(workload).values()
    return {f"classes.{index}.priority": rank for index, rank in enumerate(priorities) if rank > min(priorities)}


def describe_priorities(workload: Workload) -> str:
    ranks = ", ".join(f"{c.name} {c.priority or 0}" for c in with_implied_priorities(workload).all_classes())
    return f"The priority policy needs each request to carry its class's priority, lowest first: {ranks}."
