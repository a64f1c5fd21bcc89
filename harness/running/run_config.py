"""What is recorded of a run before it starts: its configuration as data, and the same facts described for readers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
import numpy as np

from cbench.harness.errors import BadInput
from cbench.harness.formatting import percent, pluralize, seconds
from cbench.harness.metrics import COMPARED_LATENCIES, PERCENTILES
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.workload import parsed
from cbench.harness.results.config import Contract, RunConfig, TargetConfig
from cbench.harness.results.folder import (
    FLEET_RUN,
    INFO,
    REPLICA_RUN,
    SUMMARY,
    ClassInfo,
    PercentileLimit,
    Prediction,
    RunInfo,
    RunWarning,
    read_info,
    read_json,
)
from cbench.harness.results.studies import ProbeResult
from cbench.harness.results.summary import Summary
from cbench.harness.running.digests import data_digest
from cbench.harness.running.probe import probe_warnings
from cbench.harness.targets.base import Target
from cbench.harness.targets.engine_options import ignored_options
from cbench.harness.targets.support import unrepresented
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.spec.units import format_duration, parse_duration
from cbench.harness.workload.spec.workload import TrafficClass, Workload

_MAX_MODELS = 20


@dataclass(frozen=True)
class RunOptions:
    same_prompts: bool = False
    starved_after_s: float | None = None
    gpus: int | None = None  # behind a URL
    probe: ProbeResult | None = None
    tags: dict[str, str] = field(default_factory=dict)
    prediction: Prediction | None = None


def run_options(options: StudyOptions) -> RunOptions:
    starved_after = options.source.starved_after
    starved_after_s = parsed("--starved-after", starved_after, parse_duration) if starved_after else None
    source = options.source
    prediction = _read_prediction(source.verify) if source.verify else None
    return RunOptions(source.same_prompts, starved_after_s, options.target.gpus, None, source.tags(), prediction)


def _read_prediction(folder: Path) -> Prediction:
    if not read_info(folder).config.target.simulated:
        raise BadInput(f"--verify {folder} was measured, not simulated; repeat it with --like, and use cbench compare")
    try:
        summary = msgspec.convert(read_json(folder / SUMMARY), Summary)
    except msgspec.ValidationError as error:
        raise BadInput(f"--verify {folder} has an old or damaged summary; run cbench report {folder}") from error
    statistics, band = ("mean", *PERCENTILES), summary.prediction_error
    fleet = folder.parent / FLEET_RUN
    is_of_a_fleet = folder.name == REPLICA_RUN and (fleet / INFO).is_file() and _replicas(fleet) > _replicas(folder)
    return Prediction(
        folder=str(folder),
        met=summary.slo.met,
        attainment=summary.slo.attainment,
        sent_per_s=summary.client.achieved_rate_per_s,
        output_tokens_per_s=summary.throughput.output_tokens_per_s,
        latency_ms={name: {s: summary.latency_ms[name].at(s) for s in statistics} for name in COMPARED_LATENCIES},
        error_band=msgspec.structs.asdict(band) if band else {},
        is_closed_loop=read_info(folder).offered_s is None,
        model=summary.config.target.model,
        fleet=str(fleet) if is_of_a_fleet else None,
        failed_share=summary.failed_share,
        output_tokens=summary.mean_output_tokens,
    )


def _replicas(folder: Path) -> int:
    return sum(engine.replicas for engine in read_info(folder).config.target.engines.values())


def cbench_version() -> str:
    try:
        return version("cbench-llm")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"


def run_info(workload: Workload, schedule: Schedule, target: Target, options: RunOptions) -> RunInfo:
    streams = {stream.name: stream for stream in schedule.measured}
    warnings = [RunWarning("trace", f"{note}.") for note in schedule.notes]
    config = run_config(workload, schedule, target, options)
    warnings += [*ignored_options(config.target, schedule), *unrepresented(config.target, workload, schedule)]
    return RunInfo(
        name=workload.name,
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        config=config,
        contract=describe_run(config, workload, schedule, options.probe),
        classes={
            c.name: _class_info(c, workload, streams.get(c.name), schedule.offered_s) for c in workload.all_classes()
        },
        data_digest=data_digest(workload),
        planned_requests=schedule.num_requests,
        offered_s=schedule.offered_s,
        concurrency=sum(stream.concurrency for stream in schedule.measured) or None,
        starts_steady=schedule.is_steady,
        starved_after_s=options.starved_after_s,
        tags=options.tags,
        prediction=options.prediction,
        warnings=warnings + (probe_warnings(options.probe) if options.probe else []),
    )


def run_config(workload: Workload, schedule: Schedule, target: Target, options: RunOptions) -> RunConfig:
    target_config = target.config()
    target_config.gpus = options.gpus or target_config.gpus
    urls = [word for url in target_config.urls or () for word in ("--url", url)] * (target_config.kind == "endpoint")
    return RunConfig(
        target=target_config,
        seed=workload.seed,
        same_prompts=options.same_prompts,
        shared_prefixes=schedule.shares_prefixes or any(stream.extras.tools for stream in schedule.streams),
        cbench_version=cbench_version(),
        workload_title=workload.title if workload.title != workload.name else None,
        target_options=[*urls, *target.words.options] if target.words else None,
        withheld_options=target.words.withheld if target.words else [],
    )


def session_think_s(stream: RequestStream) -> float:
    """The think time within a long session: the 95th percentile."""
    if stream.think_s is None or stream.session_starts is None or not stream.sessions:
        return 0.0
    firsts = stream.session_starts[:-1]
    if stream.tree:  # sub-agents pause at the same time
        sent_s = stream.tree.timeline(stream.session_starts, stream.think_s, np.zeros(len(stream.think_s)))
        return float(np.percentile(np.maximum.reduceat(sent_s, firsts), 95))
    return float(np.percentile(np.add.reduceat(stream.think_s, firsts) - stream.think_s[firsts], 95))


def period_s(traffic: TrafficClass) -> float | None:
    """One cycle of an on/off process."""
    arrival = traffic.arrival
    return arrival.on + arrival.off if arrival and arrival.on and arrival.off else None


def _class_info(
    traffic: TrafficClass, workload: Workload, stream: RequestStream | None, offered_s: float | None
) -> ClassInfo:
    slo, arrival = traffic.slo, traffic.arrival
    info = ClassInfo(tenant=traffic.tenant, process=arrival.process if arrival else "trace", period_s=period_s(traffic))
    if slo:
        info.limits_s = {name: limit for name, limit in slo.limits.items() if isinstance(limit, float)}
        info.attainment = slo.attainment if info.limits_s else None
        info.percentile_limits = [
            PercentileLimit(limit.metric, limit.percentile, limit.limit)
            for limit in slo.percentile_limits
            if isinstance(limit.limit, float)
        ]
    if arrival and not traffic.requests and not (arrival.process == "ramp" and workload.requests):
        is_curve = arrival.rates is not None  # the run may cover only a part of it
        info.declared_rate_per_s = (
            arrival.expected(offered_s) / offered_s if is_curve and offered_s else arrival.mean_rate
        )
    if stream:
        info.session_think_s, info.ends_itself = session_think_s(stream), stream.ends_itself
    return info


def describe_run(config: RunConfig, workload: Workload, schedule: Schedule, probe: ProbeResult | None) -> Contract:
    def each_class(describe: Callable[[TrafficClass], object]) -> object:
        descriptions = {traffic.name: describe(traffic) for traffic in workload.all_classes()}
        return descriptions if workload.classes else next(iter(descriptions.values()))

    gaps, classes = np.diff(schedule.arrivals()), workload.all_classes()
    contract = {
        "target": config.target.kind,
        "simulated": config.target.simulated,
        "arrival_process": each_class(_describe_arrival),
        "burstiness": round(float(gaps.std() / gaps.mean()), 3) if gaps.any() else None,
        "concurrency": each_class(lambda traffic: _describe_concurrency(traffic, workload)),
        "length_distributions": each_class(lambda traffic: _describe_lengths(traffic, config.target)),
        **({"requests": each_class(_describe_requests)} if any(map(_describe_requests, classes)) else {}),
        "slo": each_class(lambda traffic: traffic.slo and traffic.slo.model_dump(exclude_none=True)),
        "cache_state": _describe_cache(config),
        **_describe_target(config.target),
        "seed": config.seed,
        "warmup": format_duration(workload.warmup) if workload.warmup else None,
        **({"start": "steady: sessions are under way, with warm caches"} if schedule.is_steady else {}),
        "same_prompts": config.same_prompts,
        "shared_prefixes": config.shared_prefixes,
        "relative": probe if probe and (probe.rates or probe.limits) else None,
        "cbench": config.cbench_version,
    }
    return msgspec.to_builtins(contract)


def _describe_target(target: TargetConfig) -> Contract:
    engine, client = target.engine, msgspec.to_builtins(target.client)
    if client:
        client["timeout"] = seconds(client.pop("timeout_s"))
    return {
        "model": target.model,
        "runtime": target.runtime,
        "hardware": target.hardware,
        "gpus": target.gpus,
        "cost_profile": target.cost_profile,
        "scheduler_policy": engine and f"{engine.policy}, {engine.batching} batching, {engine.prefill} prefill",
        "token_budget": engine and engine.token_budget,
        "memory_limit": engine and {"kv_tokens": engine.kv_tokens, "kv_bytes": target.kv_bytes},
        "engine_options": target.engine_options,
        "urls": target.urls,
        "client": client,
    }


def _describe_cache(config: RunConfig) -> str:
    cache = "the server's prefix cache is unknown"
    if engine := config.target.engine:
        cache = "prefix cache on" if engine.prefix_cache else "prefix cache off"
    prompts = "prompts depend on the seed alone" if config.same_prompts else "prompts are new to this run"
    return f"{cache}; {prompts}; {'requests share prefixes' if config.shared_prefixes else 'no shared prefixes'}"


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


def _describe_lengths(traffic: TrafficClass, target: TargetConfig) -> dict[str, str]:
    source = f"from {Path(traffic.rows.path).name}" if traffic.rows else ""
    lengths = {"prompt": traffic.prompt_tokens, **({"output": traffic.output_tokens} if target.generates else {})}
    described = {name: length.describe() if length else source for name, length in lengths.items()}
    if traffic.prefix:
        described["prefix"] = f"{traffic.prefix.tokens} tokens, in {pluralize(traffic.prefix.groups, 'group')}"
    if traffic.turns:
        described["turns"] = traffic.turns.count.describe()
        if subagents := traffic.turns.subagents:
            described["sub-agents"] = (
                f"{percent(subagents.share)} of turns start {subagents.count.describe()}, "
                f"of {subagents.turns.describe()} turns"
            )
        if traffic.turns.compact_at:
            described["compacted at"] = f"{traffic.turns.compact_at:,} tokens"
    return described


def _describe_requests(traffic: TrafficClass) -> dict[str, object]:
    """What they hold beside a prompt. The stored workload has the rest."""

    def source(given: object, inline: str) -> str:
        return f"from {Path(given).name}" if isinstance(given, str) else inline

    described = {
        "verbatim": traffic.is_verbatim,
        "model": traffic.model and ", ".join(traffic.model[:_MAX_MODELS]) + ", …" * (len(traffic.model) > _MAX_MODELS),
        "tools": traffic.tools and source(traffic.tools, str(len(traffic.tools))),
        "tool_choice": traffic.tool_choice,
        "json_schema": traffic.json_schema and source(traffic.json_schema, "yes"),
        "images": traffic.images and traffic.images.describe(),
        "batch_size": traffic.batch_size,
        "reasoning": traffic.reasoning and percent(traffic.reasoning),
        "extra_body": ", ".join(traffic.extra_body or ()),
    }
    return {name: value for name, value in described.items() if value}
