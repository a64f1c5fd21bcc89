"""Finds a target's pace, which decides how many sessions a steady start has under way."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from struct import unpack_from

import numpy as np

from cbench.harness.results.records import Record
from cbench.harness.targets.base import Target
from cbench.harness.targets.bursts import run_burst
from cbench.harness.workload.schedule.schedule import Pace, Schedule
from cbench.harness.workload.schedule.source import RequestSource
from cbench.harness.workload.schedule.steady_start import (
    USUAL_PACE,
    lives,
    session_rate,
    session_sources,
    steady_schedule,
)
from cbench.harness.workload.spec.workload import TrafficClass, Workload

_PILOT_REQUESTS, _MIN_PILOT_S, _MAX_REAL_PILOT_S = 300, 10.0, 60.0
_PILOT_SEED = 1 << 30  # added to the workload's, so that a pilot leaves no prompt of the run in a cache
_MAX_DRAIN = 4  # times a pilot's span: responses that take longer show an overload well enough
# A second pilot follows one that changed a session's time by a factor in this range; a larger one shows an overload.
_SETTLED, _OVERLOADED = 1.15, 2.0
_NO_SESSIONS = "start: steady needs turns, or an agents' trace with --duration or --requests, so this run starts empty"


class PaceMeter:
    """A response that was cut short counts as far as it got."""

    def __init__(self) -> None:
        self._totals: dict[str, np.ndarray] = {}  # requests, their TTFTs, their later tokens, and the time of those

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if times := record.event_times:
                (first_s,), (last_s,) = unpack_from("d", times), unpack_from("d", times, len(times) - 8)
            elif record.outcome == "unfinished":
                first_s = last_s = record.ended_s or record.scheduled_s
            else:
                continue
            amounts = 1, first_s - record.scheduled_s, max(record.output_tokens - 1, 0), last_s - first_s
            self._totals[record.traffic_class] = self._totals.get(record.traffic_class, 0) + np.array(amounts)

    def paces(self) -> dict[str, Pace]:
        return {
            name: Pace(float(waiting_s / count), float(decoding_s / max(tokens, 1)))
            for name, (count, waiting_s, tokens, decoding_s) in self._totals.items()
        }


def settle(target: Target, workload: Workload, schedule: Schedule) -> Schedule:
    """The schedule to run. For an open loop that starts steady, a short pilot run first measures the pace."""
    if workload.start != "steady":
        return schedule
    if not (sources := session_sources(workload)):
        return replace(schedule, notes=(*schedule.notes, _NO_SESSIONS))
    paces = {source.traffic.name: USUAL_PACE for source in sources}
    open_loops = [source for source in sources if not source.is_closed_loop]
    for _ in range(2 if open_loops else 0):
        assumed, paces = paces, paces | _pilot(target, workload, open_loops, paces)
        changes = [_mean_s(source, paces) / _mean_s(source, assumed) for source in open_loops]
        if max(changes) > _OVERLOADED or all(1 / _SETTLED < change < _SETTLED for change in changes):
            break
    return steady_schedule(workload, paces)


def _mean_s(source: RequestSource, paces: Mapping[str, Pace]) -> float:
    return float(lives(source, paces[source.traffic.name]).session_s.mean()) or 1e-9


def _pilot(target: Target, workload: Workload, sources: list[RequestSource], paces: dict[str, Pace]) -> dict[str, Pace]:
    """Its sessions keep to the assumed pace, so it offers the right rate of requests even if that pace is wrong."""
    rate = sum(session_rate(source) * lives(source, paces[source.traffic.name]).turns for source in sources)
    span_s = max(_PILOT_REQUESTS / rate, _MIN_PILOT_S)
    span_s = span_s if target.simulated else min(span_s, _MAX_REAL_PILOT_S, workload.duration or span_s)
    brief = {"duration": span_s, "requests": None, "min_requests": None, "seed": workload.seed + _PILOT_SEED}
    schedule = steady_schedule(workload.model_copy(update=brief).with_classes(_at_start), paces)
    held = {source.traffic.name: paces[source.traffic.name] for source in sources}
    meter, max_s = PaceMeter(), _MAX_DRAIN * (span_s - schedule.start_s)
    meter.add(run_burst(target, replace(schedule, held_paces=held), max_s).records)
    return meter.paces()


def _at_start(traffic: TrafficClass) -> dict[str, object]:
    return {"arrival": traffic.arrival and traffic.arrival.at_start()}


def session_times_s(workload: Workload, paces: Mapping[str, Pace]) -> dict[str, list[float]]:
    """For each class, the mean, p50, p95, p99 and maximum of a whole session's time at its measured pace."""
    sources = (source for source in session_sources(workload) if source.traffic.name in paces)
    times = {source.traffic.name: lives(source, paces[source.traffic.name]).session_s for source in sources}
    return {name: [float(s.mean()), *np.percentile(s, [50, 95, 99, 100]).tolist()] for name, s in times.items()}
