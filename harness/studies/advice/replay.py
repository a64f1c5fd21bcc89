"""What a replay of a run needs: its machine under other options, and its schedule in part or at a lower load."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from cbench.engine.core.config import TIME_OPTIONS, EngineOptions
from cbench.engine.sim.machine import Machine, find_machine, profile_machine
from cbench.harness.analysis.blame import blame
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.calibration.step_log import fit_profile
from cbench.harness.results.config import Setting
from cbench.harness.results.run import Run
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.spec.workload import Workload

MachineFactory = Callable[[Mapping[str, Setting]], Machine]  # from changes to the run's engine options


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
    if choice.is_external:  # it has been resolved into tokens
        given.pop("offload_gb", None)
    given["swap_tokens"] = resolved.get("swap_tokens") or None
    return lambda changes: profile_machine(profile, engine_options({**given, **changes}), "fitted to the run")


def at_load(schedule: Schedule, fraction: float) -> Schedule:
    """The same requests, arriving more slowly or from fewer users."""
    if fraction == 1:
        return schedule

    def slowed(stream: RequestStream) -> RequestStream:
        if stream.arrivals is None:
            return replace(stream, concurrency=max(int(stream.concurrency * fraction), 1))
        times = stream.arrivals / fraction
        return replace(stream, arrivals=times, start_s=stream.start_s / fraction, until_s=stream.until_s / fraction)

    offered_s = schedule.offered_s and schedule.offered_s / fraction
    return replace(schedule, streams=[slowed(stream) for stream in schedule.streams], offered_s=offered_s)


def worst_part(schedule: Schedule, metrics: RequestMetrics, num_requests: int) -> Schedule:
    """About `num_requests` of the schedule: the first run of them that has nearly as many misses as any."""
    if schedule.offered_s is None or any(stream.arrivals is None for stream in schedule.streams):
        return replace(schedule, max_requests=num_requests)
    totals = np.concatenate([[0], np.cumsum(blame(metrics).missed)])
    misses = totals[num_requests:] - totals[:-num_requests]
    first = int(np.argmax(misses >= 0.9 * misses.max()))
    start_s, end_s = metrics["scheduled_s"][[first, first + num_requests - 1]]
    streams = [_between(stream, start_s, end_s) for stream in schedule.measured]
    return replace(schedule, streams=streams, offered_s=float(end_s - start_s) or None)


def _between(stream: RequestStream, start_s: float, end_s: float) -> RequestStream:
    assert stream.arrivals is not None
    first, end = np.searchsorted(stream.arrivals, start_s), np.searchsorted(stream.arrivals, end_s, side="right")
    part, _ = stream.take_sessions(np.arange(first, end))
    return replace(part, arrivals=stream.arrivals[first:end] - start_s, until_s=stream.until_s - start_s)
