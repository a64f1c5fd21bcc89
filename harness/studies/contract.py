"""The terms under which a run was made: what a reader needs in order to repeat it or to compare it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from cbench.harness.formatting import pluralize
from cbench.harness.results.folder import ClassInfo, RunInfo, RunWarning
from cbench.harness.studies.probe import Probe
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.units import format_duration
from cbench.harness.workload.spec.workload import TrafficClass, Workload

_FROM_THE_TARGET = (
    "model",
    "runtime",
    "hardware",
    "scheduler_policy",
    "token_budget",
    "memory_limit",
    "engine_options",
)


@dataclass(frozen=True)
class RunOptions:
    same_prompts: bool = False
    starved_after_s: float | None = None
    probe: Probe | None = None


def cbench_version() -> str:
    try:
        return version("cbench-llm")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"


def run_info(workload: Workload, schedule: Schedule, target: Target, terms: RunOptions) -> RunInfo:
    notices = [RunWarning("trace", f"{note}.") for note in schedule.notes] + (
        terms.probe.notices() if terms.probe else []
    )
    return RunInfo(
        name=workload.name,
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        contract=contract(workload, schedule, target, terms),
        classes={traffic.name: _class_info(traffic, workload) for traffic in workload.all_classes()},
        planned_requests=schedule.num_requests,
        offered_s=schedule.offered_s,
        starved_after_s=terms.starved_after_s,
        notices=notices,
    )


def contract(workload: Workload, schedule: Schedule, target: Target, terms: RunOptions) -> dict[str, Any]:
    def each(fact: Callable[[TrafficClass], Any]) -> Any:
        facts = {traffic.name: fact(traffic) for traffic in workload.all_classes()}
        return facts if workload.classes else next(iter(facts.values()))

    gaps, probe = np.diff(schedule.arrivals()), terms.probe
    facts = dict.fromkeys(_FROM_THE_TARGET) | target.contract()
    cache = {True: "prefix cache on", False: "prefix cache off", None: "the server's prefix cache is unknown"}
    state = [
        cache[(facts["engine_options"] or {}).get("prefix_cache")],
        "prompts depend on the seed alone" if terms.same_prompts else "prompts are new to this run",
        "requests share prefixes" if schedule.shares_prefixes else "no shared prefixes",
    ]
    return {
        "target": facts["target"],
        "simulated": target.simulated,
        "arrival_process": each(_describe_arrival),
        "burstiness": round(float(gaps.std() / gaps.mean()), 3) if gaps.any() else None,
        "concurrency": each(lambda traffic: _describe_concurrency(traffic, workload)),
        "length_distributions": each(_describe_lengths),
        "slo": each(lambda traffic: traffic.slo and traffic.slo.model_dump(exclude_none=True)),
        "cache_state": "; ".join(state),
        **facts,
        "seed": workload.seed,
        "warmup": format_duration(workload.warmup) if workload.warmup else None,
        "same_prompts": terms.same_prompts,
        "shared_prefixes": schedule.shares_prefixes,
        "relative": asdict(probe) if probe and (probe.rates or probe.limits) else None,
        "cbench": cbench_version(),
    }


def _class_info(traffic: TrafficClass, workload: Workload) -> ClassInfo:
    slo, arrival = traffic.slo, traffic.arrival
    limits = {name: limit for name, limit in slo.limits.items() if isinstance(limit, float)} if slo else {}
    has_steady_rate = arrival and not traffic.requests and not (arrival.process == "ramp" and workload.requests)
    rate = arrival.mean_rate if arrival and has_steady_rate else None
    return ClassInfo(limits, slo.attainment if slo else None, traffic.tenant, rate)


def _describe_arrival(traffic: TrafficClass) -> str:
    if traffic.arrival:
        return traffic.arrival.describe()
    assert traffic.trace
    how = traffic.trace.model_dump(include={"speed", "rate", "start", "end", "spread"}, exclude_defaults=True)
    return ", ".join([f"trace {Path(traffic.trace.path).name}", *(f"{key} {value}" for key, value in how.items())])


def _describe_concurrency(traffic: TrafficClass, workload: Workload) -> str:
    arrival = traffic.arrival
    if arrival and arrival.concurrency:
        return f"closed loop of {arrival.concurrency}"
    cap = (arrival and arrival.max_concurrency) or workload.max_concurrency
    return f"open loop, at most {cap} in flight" if cap else "open loop"


def _describe_lengths(traffic: TrafficClass) -> dict[str, str]:
    source = f"from {Path(traffic.rows.path).name}" if traffic.rows else ""
    lengths = {"prompt": traffic.prompt_tokens, "output": traffic.output_tokens}
    described = {name: length.describe() if length else source for name, length in lengths.items()}
    if traffic.prefix:
        described["prefix"] = f"{traffic.prefix.tokens} tokens, in {pluralize(traffic.prefix.groups, 'group')}"
    return described | ({"turns": traffic.turns.count.describe()} if traffic.turns else {})
