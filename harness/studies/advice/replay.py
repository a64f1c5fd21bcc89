"""Replays a run's schedule in the simulator, under other engine options or at a lower load."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import Event

import msgspec
import numpy as np

from cbench.engine.core.config import TIME_OPTIONS, EngineOptions
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import fit_host_terms, fit_steps
from cbench.engine.sim.cost.profile import Profile, Source
from cbench.engine.sim.machine import Machine, find_machine, profile_machine
from cbench.harness.analysis.objectives import objectives
from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.analysis.steady_state import latency_growth, queue_growth, steady_window
from cbench.harness.arrays import known
from cbench.harness.results.columns import Columns
from cbench.harness.results.config import Setting
from cbench.harness.results.records import RecordBatch
from cbench.harness.results.run import Run, run_from_batches
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.targets.simulated import simulate
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.spec.workload import Workload

MachineFactory = Callable[[Mapping[str, Setting]], Machine]  # from changes to the run's engine options
_MAX_FITTED_STEPS = 20_000
_MAX_HTTP_S = 0.05
_SWAP_GB_MS = 100.0  # assumed: the step log does not time a swap by itself


@dataclass(frozen=True)
class Replay:
    met: bool
    attainment: float | None
    shortfall: float  # 0 if the SLO is met; it grows with the share of misses and with their size
    slo_scale: float  # the factor on all limits at which the SLO is just met
    exceeded: set[str]  # the latencies that some request was too slow in
    blockers: set[str]  # what kept requests in the queue
    peak_running: int
    peak_step_tokens: int
    peak_kv_tokens: int
    preemptions: int
    growing_class: str | None  # one whose queue kept growing


def machine_factory(choice: TargetChoice, workload: Workload, run: Run) -> MachineFactory:
    """A simulated run keeps its own cost model. A real run's costs are fitted to its step log."""
    if name := choice.simulate:
        return lambda changes: find_machine(name, choice.with_settings(changes).engine(workload))
    profile, resolved = fit_profile([run]), run.info.config.target.engine_options or {}
    if choice.is_external:
        given = {name: value for name, value in resolved.items() if name in EngineOptions.model_fields}
        given |= {name: f"{given[name]}s" for name in TIME_OPTIONS if given.get(name) is not None}
    else:
        given = {name.replace("-", "_"): value for name, value in workload.engine.items()} | choice.settings
    given = {name: value for name, value in given.items() if name not in ("model", "dtype")}
    given["swap_tokens"] = resolved.get("swap_tokens") or None
    return lambda changes: profile_machine(profile, engine_options({**given, **changes}), "fitted to the run")


def fit_profile(runs: Sequence[Run]) -> Profile:
    """A cost profile from the step logs of runs on one cbench engine."""
    target = runs[0].info.config.target
    assert target.engine
    steps = []
    for frame in (run.steps.to_pandas() for run in runs if run.steps is not None):
        frame = frame[frame["duration_s"] > 0].head(_MAX_FITTED_STEPS // len(runs))
        frame = frame.assign(prefill_tokens=frame["prefill_tokens"] + frame["padding_tokens"])
        steps += [Step(*row) for row in frame[list(Step.__struct_fields__)].itertuples(index=False)]
    runtime, drafts = target.runtime or {}, sum(step.draft_tokens for step in steps)
    source = Source(
        kind="calibrated",
        gpu=bool(runtime.get("gpu")),
        kv_tokens=target.engine.kv_tokens,
        kv_token_bytes=(target.kv_bytes or 0) // target.engine.kv_tokens,
    )
    terms = {
        "source": source,
        "overlap": bool(runtime.get("overlap")),
        "request_ms": 1e3 * _http_s(runs[0]),
        "swap_gb_ms": _SWAP_GB_MS,
        "draft_acceptance": sum(step.accepted_tokens for step in steps) / drafts if drafts else 0.5,
    }
    has_decodes = sum(1 for step in steps if step.decode_tokens) > 2
    return fit_steps(steps).model_copy(update=terms | (fit_host_terms(steps) if has_decodes else {}))


def _http_s(run: Run) -> float:
    """Twice the usual time from the end of a step until the client has its token."""
    assert run.steps is not None
    ends = run.steps["start_s"] + run.steps["duration_s"]
    times = known(run.requests["first_token_s"])
    lags = times - ends[np.searchsorted((ends[:-1] + ends[1:]) / 2, times)]  # from the nearest end
    return float(np.clip(2 * np.median(lags), 0, _MAX_HTTP_S)) if len(lags) else 0.0


def replay(run: Run, schedule: Schedule, machine: Machine, deadline: float) -> Replay | None:
    """None if the process's CPU time passes `deadline` first, or if nothing can be judged."""
    batches, stop = list[RecordBatch](), Event()

    def on_batch(batch: RecordBatch) -> None:
        batches.append(batch)
        if time.process_time() > deadline:
            stop.set()

    simulate(schedule, machine, on_batch, stop)
    if stop.is_set():
        return None
    return judge(request_metrics(run_from_batches(msgspec.structs.replace(run.info), batches)))


def judge(metrics: RequestMetrics) -> Replay | None:
    found, steps = objectives(metrics, metrics.all_rows), metrics.run.steps
    if not found:
        return None
    if steps is None or not len(steps):  # every request was rejected
        steps = Columns.of({name: np.array([value]) for name, value in msgspec.structs.asdict(Step()).items()})
    missed = [objective for objective in found if not objective.met]
    scales = [objective.slo_scale for objective in found]
    exceeded = {name for name, rows in metrics.verdicts.exceeded.items() if rows.any()}
    window = steady_window(metrics)
    growth = queue_growth(latency_growth(metrics, window)) if window else None
    return Replay(
        met=not missed,
        attainment=metrics.attainment(metrics.all_rows),
        shortfall=sum(
            max(o.exceeded.mean() - o.error_budget, 0) + 0.1 * math.log(np.clip(o.slo_scale, 1, 1e4)) for o in missed
        ),
        slo_scale=max(scales) if np.isfinite(scales).all() else math.inf,
        exceeded=exceeded | {o.percentile_limit.latency for o in missed if o.percentile_limit},
        blockers=set(steps["blocked_by"].tolist()),
        peak_running=int(steps["running"].max()),
        peak_step_tokens=int((steps["prefill_tokens"] + steps["decode_tokens"]).max()),
        peak_kv_tokens=int(steps["kv_used_tokens"].max()),
        preemptions=int(steps["preemptions"].sum()),
        growing_class=growth.traffic_class if growth else None,
    )


def at_load(schedule: Schedule, fraction: float) -> Schedule:
    """The same requests, arriving more slowly or from fewer users."""

    def slowed(stream: RequestStream) -> RequestStream:
        if stream.arrivals is None:
            return replace(stream, concurrency=max(int(stream.concurrency * fraction), 1))
        times = stream.arrivals / fraction
        return replace(stream, arrivals=times, start_s=stream.start_s / fraction, until_s=stream.until_s / fraction)

    return replace(schedule, streams=[slowed(stream) for stream in schedule.streams])


def worst_part(schedule: Schedule, metrics: RequestMetrics, num_requests: int) -> Schedule:
    """About `num_requests` of the schedule: the first run of them that has nearly as many misses as any."""
    if schedule.offered_s is None or any(stream.arrivals is None for stream in schedule.streams):
        return replace(schedule, max_requests=num_requests)
    totals = np.concatenate([[0], np.cumsum(metrics.verdicts.missed)])
    misses = totals[num_requests:] - totals[:-num_requests]
    first = int(np.argmax(misses >= 0.9 * misses.max()))
    start_s, end_s = metrics["scheduled_s"][[first, first + num_requests - 1]]
    return replace(schedule, streams=[_between(stream, start_s, end_s) for stream in schedule.measured])


def _between(stream: RequestStream, start_s: float, end_s: float) -> RequestStream:
    assert stream.arrivals is not None
    first, end = np.searchsorted(stream.arrivals, start_s), np.searchsorted(stream.arrivals, end_s, side="right")
    starts = stream.session_starts
    rows = np.arange(first, end) if starts is None else np.arange(starts[first], starts[end])
    return replace(
        stream,
        arrivals=stream.arrivals[first:end],
        prompt_tokens=stream.prompt_tokens[rows],
        output_tokens=stream.output_tokens[rows],
        session_starts=None if starts is None else starts[first : end + 1] - starts[first],
        think_s=None if stream.think_s is None else stream.think_s[rows],
        prefix_groups=None if stream.prefix_groups is None else stream.prefix_groups[first:end],
        cancels=None if stream.cancels is None else stream.cancels[rows],
        session_labels=stream.session_labels and stream.session_labels.take(rows),
        blocks=stream.blocks and stream.blocks.take(rows),
    )
