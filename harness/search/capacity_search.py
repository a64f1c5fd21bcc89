"""The search for the highest load that a target sustains: bisection, with a sequential test at each level."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import asdict

from cbench.harness.analysis.intervals import MIN_EFFECTIVE_SAMPLES
from cbench.harness.analysis.live import LiveMetrics
from cbench.harness.analysis.load_verdict import LoadVerdict, judge_load
from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.errors import CbenchError
from cbench.harness.formatting import number, pluralize
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import Bounds, CapacityProbe, PointMetrics
from cbench.harness.results.summary import Summary
from cbench.harness.running.measure import RunSpec, StopRule, measure, save, simulate
from cbench.harness.running.output import link_to_study
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.points import point_metrics
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.units import MAX_RATE
from cbench.harness.workload.spec.workload import Workload

MAX_LEVELS = 24
_LEVEL_ERROR = 0.045  # a probe is long enough once its noise is worth this fraction of the load
_MIN_SLOPE, _DEFAULT_SLOPE, _MAX_SLOPE = 1.0, 5.0, 20.0  # of the log odds of a miss against the log of the load
_BOUND_STEPS = (1.1, 1.15, 1.3, 1.8)  # how far from the bracket a significant verdict is looked for
_SIZE_GROWTH, _BOUND_SIZE_FACTOR = 1.25, 2
_IDLE_REQUESTS, _IDLE_SIMULATED_REQUESTS = 20, 400


@dataclass(frozen=True)
class SearchOptions:
    min_size: int
    max_size: int
    precision: float = 0.03
    max_level: float = MAX_RATE
    # All probes share the workload's seed and one size, and no interval is sought. Settings that are searched so get
    # the same luck (common random numbers), which tells them apart at a fraction of the cost.
    paired: bool = False
    deadline: float = math.inf  # on the monotonic clock; no probe starts after it


@dataclass(frozen=True)
class Level:
    """The last probe at one level of load."""

    level: float
    verdict: LoadVerdict
    probe: CapacityProbe
    size: int = 0  # the requests behind its verdict


class CapacitySearch:
    """With no folder, which only a simulation allows, nothing is written."""

    def __init__(
        self,
        target: Target,
        levels: LoadLevels,
        options: SearchOptions,
        run_options: RunOptions,
        folder: Path | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._target, self._levels, self._options, self._run_options = target, levels, options, run_options
        self._folder, self._progress = folder, progress or Progress()
        self.tested: list[Level] = []
        self.probes: list[CapacityProbe] = []
        self.notes: list[str] = []
        self.summary: Summary | None = None  # of the last probe that was written
        self._bracketing: list[Level] = []  # without the tests that only bound the interval
        self.study = (folder or Path(), "capacity search")  # the study that the probes link back to
        self.runs = 0
        self.on_probe: Callable[[], None] = lambda: None

    @property
    def high(self) -> Level | None:
        """The lowest level that failed."""
        return min((end for end in self._bracketing if not end.verdict.passed), key=_by_level, default=None)

    @property
    def low(self) -> Level | None:
        """The highest level below that which passed."""
        ceiling = self.high.level if self.high else math.inf
        return max((end for end in self._bracketing if end.level < ceiling), key=_by_level, default=None)

    @property
    def interval(self) -> Bounds:
        """Between the nearest levels whose verdicts are significant."""
        if not (low := self.low):
            return Bounds()
        passes, failures = [], []
        for tested in self.tested:
            if not tested.verdict.significant or self._is_too_short(tested):
                continue
            if tested.verdict.passed and tested.level <= low.level:
                # A queue that may still grow slowly means that the load may be too high by as much.
                passes.append(self._step(tested.level, 1 / (1 + tested.verdict.growth_bound)))
            elif not tested.verdict.passed and tested.level > low.level:
                failures.append(tested.level)
        return Bounds(_rounded(max(passes)) if passes else None, min(failures, default=None))

    def assume(self, level: float, verdict: LoadVerdict) -> None:
        """Takes the verdict of a run that has already been made."""
        probe = CapacityProbe(rate_per_s=level, folder="")
        self._bracketing.append(Level(_rounded(level), verdict, probe))

    def run(self, level: float, stride: float) -> None:
        self._bracket(level, stride)
        if self._options.paired:
            return
        self._find_bounds()
        if overruling := self._reopen():
            self._bracket(self._step(overruling.level, 1.05 if overruling.verdict.passed else 1 / 1.05), 1.1)
            self._find_bounds()

    def _bracket(self, level: float, stride: float) -> None:
        """Strides out until a pass and a failure bracket the capacity, then halves the bracket."""
        options = self._options
        while time.monotonic() < options.deadline:
            if len(self.tested) >= MAX_LEVELS:
                self.notes.append(f"The search ended after {MAX_LEVELS} levels of load.")
                break
            tested = self.test(min(level, options.max_level))
            self._bracketing.append(tested)
            low, high = self.low, self.high
            if low and high and not self._is_narrow(low.level, high.level):
                level = math.sqrt(low.level * high.level)
            elif low and high:
                if not (doubtful := next(filter(self._is_too_short, (low, high)), None)):
                    break
                self._bracketing.remove(doubtful)
                level, stride = doubtful.level, 1.1
            elif low:
                if level >= options.max_level or _outran_the_client(tested.probe):
                    limit = "its upper limit" if level >= options.max_level else "what this client can measure"
                    self.notes.append(f"The search ended at {limit} with no failure, so the capacity may be higher.")
                    break
                level, stride = self._step(low.level, stride), min(stride**3, 2.0)
            elif self._is_lowest(tested):
                break
            else:
                level, stride = self._step(tested.level, 1 / stride), min(stride**3, 3.0)

    def _reopen(self) -> Level | None:
        """A significant verdict on the wrong side of the bracket overrules the verdicts that it contradicts."""
        for tested in self.tested:
            if tested.verdict.significant and not self._is_too_short(tested):
                wrong = [end for end in self._bracketing if _contradict(end, tested)]
                if wrong and not any(end.verdict.significant for end in wrong):
                    self._bracketing = [end for end in self._bracketing if not _contradict(end, tested)] + [tested]
                    return tested
        return None

    def _is_too_short(self, tested: Level) -> bool:
        """A short run can be lucky and not show it. The long tests near it tell how slowly this system converges."""
        return self._levels.is_stationary and 2 * tested.size < self._size_of_neighbours(tested.level)

    def _find_bounds(self) -> None:
        """Probes outwards from the bracket until each side has a significant verdict."""
        if not self.low or not self.high:
            return
        low, high = self.low.level, self.high.level
        for step in _BOUND_STEPS:
            if (self.interval.low or 0) >= low / step / 1.04 or self._is_at_one_user(low / step):
                break
            self.test(self._step(low, 1 / step), for_bound=True)
        for step in _BOUND_STEPS:
            if (self.interval.high or math.inf) <= high * step * 1.02 or high * step > self._options.max_level:
                break
            self.test(self._step(high, step), for_bound=True)

    def _step(self, level: float, factor: float) -> float:
        if self._levels.search == "rate":
            return level * factor
        return math.ceil(level * factor) if factor > 1 else max(math.floor(level * factor), 1)

    def _is_at_one_user(self, level: float) -> bool:
        return self._levels.search == "concurrency" and level < 1

    def _is_narrow(self, low: float, high: float) -> bool:
        is_adjacent = self._levels.search == "concurrency" and high - low <= 1
        return is_adjacent or high <= low * (1 + self._options.precision)

    def test(self, level: float, *, for_bound: bool = False) -> Level:
        """Longer and longer runs at one level, until their verdict is significant or as precise as is needed."""
        levels, options = self._levels, self._options
        level = _rounded(level) if levels.search == "rate" else round(level)
        size, max_size = max(options.min_size, self._size_of_neighbours(level)), options.max_size
        if for_bound:  # a level that needs far more is too close to the capacity, and the next one is further out
            max_size = min(max_size, _BOUND_SIZE_FACTOR * max(tested.size for tested in self.tested))
        replications, total = list[RequestMetrics](), 0
        while True:
            spec = self._spec(level, size)
            metrics, summary = self._run(spec, _stop_rule(spec.schedule))
            verdict = judge_load([*replications, metrics], steady_only=levels.is_stationary)
            was_too_short = verdict.passed and not verdict.covers_ramp_up and levels.underestimates(verdict.ramp_up_s)
            # Paired probes keep their length unless it was too short, so that they keep their schedule.
            if verdict.passed and not (options.paired and verdict.covers_ramp_up):
                levels.ramp_up_s = max(1.1 * verdict.ramp_up_s, levels.ramp_up_s / 2)
            if verdict.covers_ramp_up:
                replications.append(metrics)
            total += levels.judged_size(spec.schedule)
            can_go_on = 1.3 * total < max_size and (levels.is_stationary or levels.can_replicate)
            is_enough = verdict.significant or (not for_bound and self._is_precise(level, verdict))
            is_final = (is_enough or not can_go_on or options.paired) and not was_too_short
            if is_final or summary:
                probe = self._record(spec, metrics, summary, level, verdict if is_final else None, total)
            if is_final:
                self.tested.append(Level(probe.rate_per_s if levels.search == "rate" else level, verdict, probe, total))
                return self.tested[-1]
            size = max(min(round(_SIZE_GROWTH * total), max_size - total), options.min_size)

    def _size_of_neighbours(self, level: float) -> int:
        """A level close to one that needed a long test will not be settled by a much shorter run."""
        nearby = [tested.size // 4 for tested in self.tested if abs(math.log(tested.level / level)) < 0.1]
        return 0 if self._options.paired else max(nearby, default=0)

    def _is_precise(self, level: float, verdict: LoadVerdict) -> bool:
        if not verdict.covers_ramp_up and verdict.passed:
            return False
        if verdict.effective_samples < MIN_EFFECTIVE_SAMPLES:  # only close to saturation does a long run stay so
            return _LEVEL_ERROR / 50 <= verdict.growth_error <= _LEVEL_ERROR / 5
        return verdict.log_odds_error / self._slope(level, verdict) <= _LEVEL_ERROR

    def _slope(self, level: float, verdict: LoadVerdict) -> float:
        """How fast misses rise with the load, between the nearest significant verdicts on either side."""
        known = sorted((t.level, t.verdict.log_odds) for t in self.tested if t.verdict.significant)
        below = next((point for point in reversed(known) if point[0] < level), (level, verdict.log_odds))
        above = next((point for point in known if point[0] > level), (level, verdict.log_odds))
        if below[0] == above[0]:
            return _DEFAULT_SLOPE
        return min(max((above[1] - below[1]) / math.log(above[0] / below[0]), _MIN_SLOPE), _MAX_SLOPE)

    def _spec(self, level: float, size: int) -> RunSpec:
        seed = self._levels.workload.seed
        if not self._options.paired:
            seed = (seed + 1) * 1000 + self.runs
        workload = self._levels.at(level, size, seed)
        name = f"{len(self.probes) + 1:02}-{self._levels.search}={level:g}"
        return self._spec_for(workload, name, self._describe(level))

    def _spec_for(self, workload: Workload, folder_name: str, label: str) -> RunSpec:
        spec = RunSpec(workload, build_schedule(workload), self._run_options, label=label)
        if not self._folder:
            return spec
        out = self._folder / folder_name
        return replace(spec, out=out, study=link_to_study(*self.study, out, label))

    def _describe(self, level: float) -> str:
        if self._levels.search == "concurrency":
            return pluralize(round(level), "user")
        return f"{number(level)} {'sessions' if self._levels.turns > 1 else 'requests'}/s"

    def _run(self, spec: RunSpec, should_stop: StopRule | None) -> tuple[RequestMetrics, Summary | None]:
        """A simulated run has no summary or folder yet, since most are replaced by a longer one."""
        self.runs += 1
        if self._target.simulated:
            return simulate(self._target, spec, should_stop), None
        if self.summary:
            self._target.wait_until_idle()
        result = measure(self._target, spec, self._progress, should_stop)
        self.summary = result.summary
        if result.was_interrupted:
            raise KeyboardInterrupt
        if result.target_failed:
            raise CbenchError(result.failure)
        return request_metrics(read_run(result.folder)), result.summary

    def _record(
        self,
        spec: RunSpec,
        metrics: RequestMetrics,
        summary: Summary | None,
        level: float,
        verdict: LoadVerdict | None,
        size: int,
    ) -> CapacityProbe:
        if spec.out and not summary:
            summary = self.summary = save(spec, metrics)
        point, schedule = point_metrics([summary]) if summary else PointMetrics(), spec.schedule
        stopped_early = metrics.run.info.status == "interrupted"
        reason = verdict.reason if verdict else "too short to judge"
        if schedule.offered_s:
            rate = len(schedule.arrivals()) / schedule.offered_s
        else:
            rate = (point.steady_state.requests_per_s if point.steady_state else 0.0) / self._levels.turns
        probe = CapacityProbe(
            **asdict(point),
            rate_per_s=_rounded(rate),
            concurrency=round(level) if self._levels.search == "concurrency" else None,
            folder=spec.out.name if spec.out else "",
            passed=verdict.passed if verdict else None,
            reason=f"stopped early: {reason}" if stopped_early and verdict and reason else reason,
            significant=bool(verdict and verdict.significant),
            stopped_early=stopped_early,
            requests=size,
        )
        self.probes.append(probe)
        doubt = ", within noise" if verdict and not verdict.significant and not self._options.paired else ""
        outcome = "too short to judge" if not verdict else "PASS" if verdict.passed else f"FAIL, {probe.reason}"
        self._progress.log(f"{spec.label}, {pluralize(probe.requests or 0, 'request')}: {outcome}{doubt}")
        self.on_probe()
        return probe

    def _is_lowest(self, failed: Level) -> bool:
        """Whether no lower load could pass. After two failures, the failing class is tried one request at a time."""
        if self._levels.search == "concurrency":
            return failed.level <= 1
        if len(self.tested) != 2:
            return len(self.tested) >= MAX_LEVELS // 3
        workload = self._levels.workload
        classes = {traffic.name: traffic for traffic in workload.all_classes() if traffic.slo}
        traffic = classes.get(failed.verdict.traffic_class or "") or next(iter(classes.values()))
        count = _IDLE_SIMULATED_REQUESTS if self._target.simulated else _IDLE_REQUESTS
        idle = self._levels.one_at_a_time(traffic, count)
        spec = self._spec_for(idle, f"{len(self.probes) + 1:02}-idle", "One request at a time")
        verdict = judge_load([self._run(spec, None)[0]], steady_only=False)
        if verdict.passed or not verdict.significant:
            return False
        self.notes.append(f"Even one request at a time misses the SLO, with {verdict.reason}; loosen the limits.")
        return True


def _outran_the_client(probe: CapacityProbe) -> bool:
    """A client that is late and still sends at the full rate only makes a pass harder."""
    return "client_behind" in probe.warnings and (probe.offered_per_s or 0) < 0.8 * probe.rate_per_s


def _contradict(one: Level, other: Level) -> bool:
    lower, higher = sorted((one, other), key=_by_level)
    return higher.verdict.passed and not lower.verdict.passed


def _by_level(tested: Level) -> float:
    return tested.level


def _rounded(level: float) -> float:
    return float(f"{level:.4g}")


def _stop_rule(schedule: Schedule) -> StopRule | None:
    """Stops an open loop once a class has missed several times its error budget for the whole run."""
    planned = {stream.name: len(stream.prompt_tokens) for stream in schedule.measured}

    def has_failed(live: LiveMetrics) -> bool:
        for name, misses in live.misses.items():
            budget = live.classes[name].error_budget
            if misses > min(3 * budget, (1 + budget) / 2) * planned[name] + 3:
                return True
        return False

    return has_failed if schedule.offered_s else None
