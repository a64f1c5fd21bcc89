"""`cbench capacity`: the highest rate that keeps the SLO without a growing queue."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cbench.harness.analysis.intervals import wilson
from cbench.harness.analysis.live import Live
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import milliseconds, number, percent
from cbench.harness.results.folder import check_unused, new_folder
from cbench.harness.studies.contract import RunOptions
from cbench.harness.studies.measure import RunResult, RunSpec, measure
from cbench.harness.studies.points import Point, point_figures
from cbench.harness.studies.probe import check_consent, resolve, run_probe
from cbench.harness.studies.progress import Progress
from cbench.harness.studies.results import write_study
from cbench.harness.studies.run import need_slo
from cbench.harness.targets.base import Target
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import build_schedule, sample_schedule
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.units import MAX_RATE
from cbench.harness.workload.spec.workload import Workload

_MAX_PROBES = 20
_MIN_REQUESTS, _MIN_SIMULATED_REQUESTS, _MAX_REQUESTS = 40, 4000, 200_000
_MIN_SPAN_IN_REPLIES = 8  # a probe that lasts only a few replies is a burst, which a queue can absorb
_IDLE_REQUESTS = 20
_START_SHARE = 0.8


@dataclass(frozen=True)
class CapacityOptions:
    precision: float = 0.03
    max_rate: float = MAX_RATE
    probe: bool = False
    keeps_rate: bool = False  # the user gave one, so the search starts there


def find_capacity(
    workload: Workload,
    choice: TargetChoice,
    out: Path | None,
    options: CapacityOptions,
    terms: RunOptions,
    progress: Progress,
) -> tuple[Path, dict[str, Any]]:
    need_slo(workload, "capacity")
    check_unused(out)
    check_consent(workload, choice, probe=options.probe)
    choice.check(workload)
    if sample_schedule(workload).offered_s is None:
        raise BadInput(f"capacity is a rate, and {workload.name} is closed or offline; give a first rate like --rate 2")
    workload.at_rate(1.0)
    with choice.open(workload, progress.log) as target:
        saturate = not options.keeps_rate and (options.probe or not choice.urls)
        probe = run_probe(target, workload, progress.log, saturate=saturate)
        workload, used = resolve(workload, probe, simulated=target.simulated)
        used.rates.clear()
        search = _Search(
            target, workload, new_folder(out, f"{workload.name}-capacity"), replace(terms, probe=used), progress
        )
        try:
            if saturate and probe.saturated_rate_per_s:
                search.run(_START_SHARE * probe.saturated_rate_per_s, 1.25, options)
            else:
                search.run(
                    workload.total_rate or schedule_stats(build_schedule(workload)).rate_per_s or 1.0, 2.0, options
                )
        except BaseException as error:
            search.write("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            progress.log(f"The probes so far are in {search.folder}")
            raise
    return search.folder, search.write("complete")


class _Search:
    def __init__(self, target: Target, workload: Workload, folder: Path, terms: RunOptions, progress: Progress) -> None:
        self._target, self._workload, self.folder, self._terms, self._progress = (
            target,
            workload,
            folder,
            terms,
            progress,
        )
        self._probes: list[Point] = []
        self._notes = [notice.message for notice in terms.probe.notices()] if terms.probe else []
        self._summary: dict[str, Any] | None = None
        self._reply_s = 0.0  # the mean E2E of the last probe that passed
        self._low: float | None = None
        self._high: float | None = None

    def run(self, rate: float, stride: float, options: CapacityOptions) -> None:
        """Strides out until a pass and a failure bracket the capacity, then halves the bracket."""
        while len(self._probes) < _MAX_PROBES:
            rate = float(f"{min(rate, options.max_rate):.4g}")
            self._low, self._high = (rate, self._high) if self._passes(rate) else (self._low, rate)
            if self._low and self._high:
                if self._high <= self._low * (1 + options.precision):
                    return
                rate = math.sqrt(self._low * self._high)
            elif self._low:
                if rate >= options.max_rate or "client_behind" in self._probes[-1]["warnings"]:
                    limit = "--max-rate" if rate >= options.max_rate else "what this client can measure"
                    self._notes.append(f"The search ended at {limit} with no failure, so the capacity may be higher.")
                    return
                rate, stride = rate * stride, min(stride**2, 2.0)
            else:
                if len(self._probes) == 2 and self._fails_when_idle():
                    return
                rate, stride = rate / stride, min(stride**2, 3.0)
        self._notes.append(f"The search ended after {_MAX_PROBES} probes.")

    def write(self, status: str) -> dict[str, Any]:
        failures = [probe for probe in self._probes if probe["rate_per_s"] == self._high]
        behind = failures and "client_behind" in failures[-1]["warnings"]
        doubt = (
            ["The client fell behind in the probe that failed, so the limit found may be the client's."]
            if behind
            else []
        )
        classes = self._summary["classes"] if self._summary else {}
        content = {
            "name": self._workload.name,
            "status": status,
            "simulated": self._target.simulated,
            "rate_per_s": self._low,
            "low": self._low,
            "high": self._high,
            "probes": self._probes,
            "notes": self._notes + doubt,
            "contract": self._summary and self._summary["contract"],
            "limits_ms": {name: own["slo"]["limits_ms"] for name, own in classes.items()},
        }
        return write_study(self.folder, "capacity", content)

    def _passes(self, rate: float) -> bool:
        while True:
            workload, schedule = self._at(rate)
            measured = self._measure(workload, schedule, f"{number(rate)} requests/s", f"rate={rate:g}")
            slo, figures = measured.summary["slo"], point_figures([measured.summary])
            if measured.failure or not slo["met"]:
                reason = (
                    "stopped early: too many misses"
                    if measured.summary["status"] == "interrupted"
                    else measured.failure
                )
                reason = reason or f"attainment {percent(slo['attainment'])}"
            else:
                reason = slo["queue_growth"] and f"waits grew by {milliseconds(slo['queue_growth'] * 1e3)} each second"
            if not reason:
                self._reply_s = (measured.summary["latency_ms"]["e2e"]["mean"] or 0) / 1e3
            is_too_short = (
                not reason and self._requests(rate) > 1.5 * (schedule.num_requests or math.inf) and not self._is_trace
            )
            place = {"rate_per_s": rate, "folder": measured.folder.name, "passed": None if is_too_short else not reason}
            self._probes.append(
                place | {"reason": reason or ("too short to judge" if is_too_short else None)} | figures
            )
            self._progress.log(f"{number(rate)} requests/s: {self._probes[-1]['reason'] or 'passes'}")
            if not is_too_short or len(self._probes) >= _MAX_PROBES:
                return not reason

    @property
    def _is_trace(self) -> bool:
        return any(traffic.trace or traffic.requests for traffic in self._workload.all_classes())

    def _requests(self, rate: float) -> int:
        workload = self._workload
        own = min(workload.requests or math.inf, rate * (workload.duration or math.inf))
        least = _MIN_SIMULATED_REQUESTS if self._target.simulated else _MIN_REQUESTS
        wanted = max(own, workload.min_requests or 0, least, rate * self._reply_s * _MIN_SPAN_IN_REPLIES)
        return round(min(wanted, max(_MAX_REQUESTS, workload.requests or 0)))

    def _at(self, rate: float) -> tuple[Workload, Schedule]:
        """A random schedule misses its rate by chance, so its clock is rescaled until it offers that rate exactly."""
        workload = self._workload.at_rate(rate)
        if not self._is_trace:
            workload = workload.model_copy(
                update={"requests": self._requests(rate), "duration": None, "min_requests": None}
            )
            drawn = build_schedule(workload)
            workload = workload.at_rate(rate * rate * (drawn.offered_s or 0) / len(drawn.arrivals()) or rate)
        return workload, build_schedule(workload)

    def _measure(self, workload: Workload, schedule: Schedule, label: str, name: str) -> RunResult:
        planned = {stream.name: len(stream.prompt_tokens) for stream in schedule.measured}

        def is_hopeless(live: Live) -> bool:
            targets = ((name, own.attainment) for name, own in live.classes.items() if own.attainment is not None)
            return any(live.misses[name] > (1 - target) * planned[name] + 1e-9 for name, target in targets)

        if self._summary:
            self._target.wait_until_idle()
        trial = RunSpec(workload, schedule, self._terms, self.folder / f"{len(self._probes) + 1:02}-{name}", label)
        measured = measure(self._target, trial, self._progress, is_hopeless if schedule.offered_s else None)
        self._summary = measured.summary
        if measured.was_interrupted:
            raise KeyboardInterrupt
        if measured.target_failed:
            raise CbenchError(measured.failure)
        return measured

    def _fails_when_idle(self) -> bool:
        """One request at a time. If that clearly misses the SLO, no rate can keep it."""
        count = 400 if self._target.simulated else _IDLE_REQUESTS
        alone = self._workload.with_classes(lambda _: {"arrival": Arrival(concurrency=1)})
        alone = alone.model_copy(
            update={"requests": count, "duration": None, "min_requests": None, "max_concurrency": None}
        )
        if len(alone.all_classes()) > 1:  # their users would meet
            return False
        [own] = self._measure(alone, build_schedule(alone), "One request at a time", "idle").summary["classes"].values()
        attained = own["slo"]["attainment"] or 0
        if wilson(attained, own["requests"]["scheduled"])[1] >= own["slo"]["target"]:
            return False
        self._notes.append(f"Even one at a time, only {percent(attained)} of requests keep the limits; loosen them.")
        return True
