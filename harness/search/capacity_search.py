"""The search for the highest load that a target sustains: bisection, with a sequential test at each level."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import asdict

from cbench.harness.analysis.intervals import MIN_EFFECTIVE_SAMPLES
from cbench.harness.analysis.load_verdict import LoadVerdict, judge_load
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.formatting import pluralize
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import Bounds, CapacityProbe, PointMetrics
from cbench.harness.results.summary import LimitValue, Summary
from cbench.harness.running.measure import RunSpec, save
from cbench.harness.running.output import link_to_study
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.bisection import Bracket, rounded
from cbench.harness.search.evaluator import CLEAR_FAILURE, Trial, run_trial
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.points import point_metrics
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.units import MAX_RATE
from cbench.harness.workload.spec.workload import Workload

MAX_LEVELS = 24
_LEVEL_ERROR = 0.045  # a probe is long enough once its noise is worth this fraction of the load
_MIN_SLOPE, _DEFAULT_SLOPE, _MAX_SLOPE = 1.0, 5.0, 20.0  # of the log odds of a miss against the log of the load
_BOUND_STEPS = (1.1, 1.15, 1.3, 1.8)  # how far from the bracket a significant verdict is looked for
_SIZE_GROWTH, _BOUND_SIZE_FACTOR = 1.25, 2
_STEADY_SIZE_FACTOR = 4  # it can take hours for a busy spell to tip a cache
_TIPPED_HITS, _TIPPING_TESTS, _TIPPING_STEP = 0.9, 5, 1.1  # the first is of the hit rate at the highest pass
_IDLE_REQUESTS, _IDLE_SIMULATED_REQUESTS = 20, 400


@dataclass(frozen=True)
class SearchOptions:
    min_size: int
    max_size: int
    precision: float = 0.03
    max_level: float = MAX_RATE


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
        self.warnings: list[RunWarning] = []
        self.summary: Summary | None = None  # of the last probe that was written
        self._bracketing: list[Level] = []  # without the tests that only bound the interval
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
        return Bounds(rounded(max(passes)) if passes else None, min(failures, default=None))

    def run(self, level: float, stride: float) -> None:
        self._bracket(level, stride)
        if self.cache_tips and self._target.simulated:
            self._back_off()
        self._find_bounds()
        if overruling := self._reopen():
            self._bracket(self._step(overruling.level, 1.05 if overruling.verdict.passed else 1 / 1.05), 1.1)
            self._find_bounds()

    @property
    def cache_tips(self) -> bool:
        """Whether sessions fail just above the capacity because the prefix cache tips into thrashing."""
        if not (self._levels.starts_steady and self.low and self.high):
            return False
        return (self.high.probe.prefix_hit_rate or 1) < _TIPPED_HITS * (self.low.probe.prefix_hit_rate or 0)

    def _back_off(self) -> None:
        """Only a rare busy spell tips a cache, so one pass proves little. The load falls until it passes many tests."""
        assert self.low
        level, passes = self.low.level, 1
        while passes < _TIPPING_TESTS and len(self.tested) < 2 * MAX_LEVELS and not self._is_at_one_user(level):
            self._bracketing.append(tested := self.test(level))
            passes += 1
            if not tested.verdict.passed:
                level, passes = self._step(level, 1 / _TIPPING_STEP), 0
                self._bracketing = [end for end in self._bracketing if not end.verdict.passed or end.level < level]

    def _bracket(self, start: float, stride: float) -> None:
        """Bisects until a pass and a failure bracket the capacity, and neither was too short to trust."""
        options = self._options
        users = range(1, int(options.max_level) + 1) if self._levels.search == "concurrency" else None
        bracket = Bracket(start, stride, options.precision, highest=options.max_level, choices=users)
        level = bracket.next()
        while level:
            if len(self.tested) >= MAX_LEVELS:
                return self._warn("search_limit", f"The search ended after {MAX_LEVELS} levels of load.")
            self._bracketing.append(tested := self.test(level))
            low, high = self.low, self.high
            bracket.low, bracket.high = (end.level if end else None for end in (low, high))
            if not high and (level >= rounded(options.max_level) or _outran_the_client(tested.probe)):
                limit = "what this client can measure" if _outran_the_client(tested.probe) else "its upper limit"
                message = f"The search ended at {limit} with no failure, so the capacity may be higher."
                return self._warn("search_limit", message)
            if not low and self._is_lowest(tested):
                return None
            level = bracket.next()
            if not level and low and high and (doubtful := next(filter(self._is_too_short, (low, high)), None)):
                self._bracketing.remove(doubtful)
                level, bracket.stride = doubtful.level, 1.1
        return None

    def _warn(self, code: str, message: str) -> None:
        self.warnings.append(RunWarning(code, message))

    def _reopen(self) -> Level | None:
        """A significant verdict on the wrong side of the bracket overrules the verdicts that it contradicts.

        With long sessions, so does any failure: a cache that has tipped into thrashing does not recover.
        """
        for tested in self.tested:
            has_tipped = self._levels.starts_steady and not tested.verdict.passed
            if has_tipped or (tested.verdict.significant and not self._is_too_short(tested)):
                wrong = [end for end in self._bracketing if _contradict(end, tested)]
                if wrong and (has_tipped or not any(end.verdict.significant for end in wrong)):
                    self._bracketing = [end for end in self._bracketing if not _contradict(end, tested)] + [tested]
                    return tested
        return None

    def _is_too_short(self, tested: Level) -> bool:
        """A short run can be lucky and not show it. The long tests near it tell how slowly this system converges."""
        if self._levels.starts_steady and not tested.verdict.passed:
            return False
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

    def test(self, level: float, *, for_bound: bool = False) -> Level:
        """Longer and longer runs at one level, until their verdict is significant or as precise as is needed."""
        levels, options = self._levels, self._options
        level = rounded(level) if levels.search == "rate" else round(level)
        size, max_size = max(options.min_size, self._size_of_neighbours(level)), options.max_size
        if for_bound:  # a level that needs far more is too close to the capacity, and the next one is further out
            max_size = min(max_size, _BOUND_SIZE_FACTOR * max(tested.size for tested in self.tested))
        replications, total = list[RequestMetrics](), 0
        while True:
            trial = self._trial(level, size)
            spec, (metrics, summary) = trial.spec(), self._run(trial)
            verdict = judge_load([*replications, metrics], steady_only=levels.is_stationary)
            was_too_short = verdict.passed and not verdict.covers_ramp_up and levels.underestimates(verdict.ramp_up_s)
            if verdict.passed:
                levels.ramp_up_s = max(1.1 * verdict.ramp_up_s, levels.ramp_up_s / 2)
            if verdict.covers_ramp_up:
                replications.append(metrics)
            total += levels.judged_size(spec.schedule)
            can_go_on = 1.3 * total < max_size and (levels.is_stationary or levels.can_replicate)
            is_enough = verdict.significant or (not for_bound and self._is_precise(level, verdict))
            is_final = (is_enough or not can_go_on) and not was_too_short
            if is_final or summary:
                probe = self._record(spec, metrics, summary, level, verdict if is_final else None, total)
            if is_final:
                self.tested.append(Level(probe.rate_per_s if levels.search == "rate" else level, verdict, probe, total))
                return self.tested[-1]
            size = max(min(round(_SIZE_GROWTH * total), max_size - total), options.min_size)

    def _size_of_neighbours(self, level: float) -> int:
        """A level close to one that needed a long test will not be settled by a much shorter run."""
        nearby = [tested.size // 4 for tested in self.tested if abs(math.log(tested.level / level)) < 0.1]
        return max(nearby, default=0) * (_STEADY_SIZE_FACTOR if self._levels.starts_steady else 1)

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

    def _trial(self, level: float, size: int) -> Trial:
        """Each has a fresh seed."""
        workload = self._levels.at(level, size, (self._levels.workload.seed + 1) * 1000 + self.runs)
        trial = self._trial_of(workload, f"{self._levels.search}={level:g}", self._levels.describe(level))
        return replace(trial, patience=CLEAR_FAILURE)

    def _trial_of(self, workload: Workload, name: str, label: str) -> Trial:
        trial = Trial(self._target, workload, self._run_options, build_schedule(workload), label=label)
        if not self._folder:
            return trial
        out = self._folder / f"{len(self.probes) + 1:02}-{name}"
        return replace(
            trial, logs_steps=True, out=out, study=link_to_study(self._folder, "capacity search", out, label)
        )

    def _run(self, trial: Trial) -> tuple[RequestMetrics, Summary | None]:
        """A simulated run has no summary or folder yet, since most are replaced by a longer one."""
        self.runs += 1
        metrics, summary = run_trial(trial, self._progress)
        self.summary = summary or self.summary
        return metrics, summary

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
            rate_per_s=rounded(rate),
            concurrency=round(level) if self._levels.search == "concurrency" else None,
            folder=spec.out.name if spec.out else "",
            passed=verdict.passed if verdict else None,
            reason=f"stopped early: {reason}" if stopped_early and verdict and reason else reason,
            significant=bool(verdict and verdict.significant),
            stopped_early=stopped_early,
            requests=size,
            limits=[_as_judged(limit, verdict) for limit in summary.limits] if summary and verdict else [],
            judged_attainment=verdict.attainments if verdict else {},
        )
        self.probes.append(probe)
        doubt = ", within noise" if verdict and not verdict.significant else ""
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
        metrics, _ = self._run(self._trial_of(idle, "idle", "One request at a time"))
        verdict = judge_load([metrics], steady_only=False)
        if verdict.passed or not verdict.significant:
            return False
        self._warn("too_slow", f"Even one request at a time misses the SLO, with {verdict.reason}; loosen the limits.")
        return True


def _as_judged(limit: LimitValue, verdict: LoadVerdict) -> LimitValue:
    value_ms = verdict.percentiles_ms.get((limit.traffic_class, limit.name), limit.value_ms)
    return LimitValue(limit.traffic_class, limit.name, limit.limit_ms, None if value_ms == math.inf else value_ms)


def _outran_the_client(probe: CapacityProbe) -> bool:
    """A client that is late and still sends at the full rate only makes a pass harder."""
    return "client_behind" in probe.warnings and (probe.offered_per_s or 0) < 0.8 * probe.rate_per_s


def _contradict(one: Level, other: Level) -> bool:
    lower, higher = sorted((one, other), key=_by_level)
    return higher.verdict.passed and not lower.verdict.passed


def _by_level(tested: Level) -> float:
    return tested.level
