"""`cbench sweep`: one schedule at every point of a grid of settings and loads."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import asdict

from cbench.engine.core.config import SCALING_OPTIONS, TIME_OPTIONS
from cbench.harness.calibration.calibrate import calibrated_choice
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import number, percent, pluralize, seconds
from cbench.harness.metrics import METRICS
from cbench.harness.options.study import StudyOptions
from cbench.harness.report.headlines.sweep import describe_best
from cbench.harness.results import folder as files
from cbench.harness.results.config import Setting, token_rate
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import (
    PointMetrics,
    ProbeResult,
    RankedBy,
    StudyStatus,
    SweepPoint,
    SweepResult,
)
from cbench.harness.results.summary import Summary
from cbench.harness.running.digests import digest
from cbench.harness.running.measure import RunResult, RunSpec, measure
from cbench.harness.running.output import checkpoint_study, link_to_study, write_study
from cbench.harness.running.probe import (
    check_consent,
    probe_warnings,
    require_fixed_fleet,
    require_slo,
    resolve,
    run_probe,
)
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import run_options
from cbench.harness.running.workers import measure_all
from cbench.harness.search.points import limits_ms, mean_limits, point_metrics
from cbench.harness.studies.compare.overlay import parse_prices
from cbench.harness.studies.sweep.capacities import CapacityTask, find_capacities
from cbench.harness.studies.sweep.grid import (
    LADDER,
    GridPoint,
    WorkloadKeys,
    budget_ladder,
    grid_points,
    split_axes,
    workload_at,
)
from cbench.harness.studies.sweep.noise import score_batches
from cbench.harness.studies.sweep.ranking import choose_best, contenders, ranked
from cbench.harness.studies.sweep.resume import input_digests, locked, read_for_resume
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.targets.scaling_options import autoscale_text
from cbench.harness.values import Assignment, Scalar
from cbench.harness.workload.schedule.build import build_schedule, sample_schedule
from cbench.harness.workload.spec.overrides import with_rate

_BUDGET_SWEEP_RATE = "90%"
_START_S = 10.0  # a guess at a server's start and a run's drain, for the estimate
_NEEDED_TO_START = ("model", "random_weights", "device")


@dataclass(frozen=True)
class SweepOptions:
    vary: Sequence[Assignment] = ()  # NAME=A,B
    by: Literal["goodput", "capacity"] = "goodput"
    capacity_time_s: float | None = None  # for telling points apart on a real server; 0 leaves that out
    repeats: int = 1
    shortlist: int | None = None
    resume: bool = False
    check: bool = False
    price: str | float | None = None  # dollars for a GPU-hour


def sweep(options: StudyOptions, how: SweepOptions, progress: Progress) -> tuple[Path, SweepResult]:
    """An interrupted sweep writes what it has, and then raises KeyboardInterrupt."""
    study = _Sweep(options, how, progress)
    return study.run()


@dataclass
class _PointRuns:
    """The runs of one grid point on one target."""

    grid_point: GridPoint
    folders: list[Path]  # one for each repeat
    point: SweepPoint
    summaries: dict[Path, Summary] = field(default_factory=dict)


class _Sweep:
    def __init__(self, options: StudyOptions, how: SweepOptions, progress: Progress) -> None:
        """Checks every point. Nothing is started or written."""
        may_saturate = options.may_saturate
        options, axes = split_axes(options, how.vary)
        self._how, self._progress, self._out = how, progress, options.out
        self._choice, self._run_options, self._warnings = options.choice(), run_options(options), list[RunWarning]()
        self._prices = parse_prices(how.price)
        if len(self._prices) > 1:
            raise BadInput("--price takes one price in a sweep, like --price 2.5")
        if self._prices and self._choice.is_external and not self._run_options.gpus:
            raise BadInput("--price is for one GPU, so it needs --gpus: how many stand behind the server")
        if how.shortlist and self._choice.is_external:
            raise BadInput("--shortlist simulates the bundled engine, so it cannot go with --url or --serve-cmd")
        if axes.get("token_budget") == [LADDER]:
            first = grid_points(axes, options.serve_cmd)[0]
            axes["token_budget"] = budget_ladder(workload_at(options, first.workload_keys))
        self._grid = grid_points(axes, options.serve_cmd)
        all_keys = dict.fromkeys(point.workload_keys for point in self._grid)
        self._workloads = {keys: workload_at(options, keys) for keys in all_keys}
        if "token_budget" in axes and "rate" not in axes and options.overrides.rate is None:
            self._raise_relative_rates()
        self._workload = self._workloads[self._grid[0].workload_keys]
        if how.by == "capacity":
            require_fixed_fleet(self._workload, self._choice, "--by capacity")
        if how.check or how.by == "capacity":
            require_slo(self._workload, "--check" if how.check else "--by capacity")
        if not self._workload.has_slo:
            self._warnings.append(RunWarning("no_slo", "No SLO was declared, so points are ranked by throughput."))
        for workload in self._workloads.values():
            check_consent(workload, self._choice, may_saturate=may_saturate or "rate" in axes)
            if sample_schedule(workload).offered_s is None and how.by == "capacity":
                raise BadInput(f"--by capacity ranks by rate, and {workload.title} is closed or offline; give a --rate")
        for point in self._grid:
            self._choice.with_settings(point.settings).check(self._workloads[point.workload_keys])
        plan = how.shortlist, how.repeats > 1
        self._inputs = input_digests(list(self._workloads.values()), axes, self._choice, self._run_options, plan)
        self._measured_choice = replace(self._choice, simulate=None) if how.shortlist else self._choice
        self._probe = ProbeResult()
        self._specs: dict[WorkloadKeys, RunSpec] = {}
        self._points: list[_PointRuns] = []
        self._simulated_points: list[_PointRuns] = []
        self._folder = Path()

    def run(self) -> tuple[Path, SweepResult]:
        if self._how.resume:
            self._probe = read_for_resume(self._out, self._inputs).probe
            self._folder = self._out or Path()
        else:
            files.check_unused(self._out)
            self._run_probe()
            titles = {workload.title for workload in self._workloads.values()}
            self._folder = files.new_folder(self._out, f"{titles.pop() if len(titles) == 1 else 'lengths'}-sweep")
        with locked(self._folder):
            self._make_specs()
            for warning in self._warnings:
                self._progress.log(warning.message)
            try:
                self._run_grid()
            except KeyboardInterrupt:
                write_study(self._folder, self._result("interrupted"))
                self._progress.log(f"To go on, repeat the command with --out {self._folder} --resume")
                raise
            result = self._result("complete")
            write_study(self._folder, result)
        return self._folder, result

    def _raise_relative_rates(self) -> None:
        relative = [keys for keys, workload in self._workloads.items() if workload.has_relative_rate]
        for keys in relative:
            self._workloads[keys] = with_rate(self._workloads[keys], _BUDGET_SWEEP_RATE)
        if relative:
            message = f"The relative rate is set to {_BUDGET_SWEEP_RATE} of saturation, where token budgets matter."
            self._warnings.append(RunWarning("rate_raised", message))

    def _run_probe(self) -> None:
        """All points share one probe, made at the default settings."""
        workload = max(self._workloads.values(), key=lambda w: (w.has_relative_rate, w.has_relative_limits))
        if workload.has_relative_rate or workload.has_relative_limits:
            choice, settings = self._measured_choice, self._grid[0].settings
            needed = {name: value for name, value in settings.items() if choice.serve_cmd or name in _NEEDED_TO_START}
            with choice.with_settings(needed).open(workload, self._progress.log) as target:
                self._probe = run_probe(target, workload, self._progress.log)

    def _make_specs(self) -> None:
        for keys, workload in self._workloads.items():
            absolute, probe = resolve(workload, self._probe, simulated=bool(self._measured_choice.simulate))
            self._specs[keys] = RunSpec(absolute, build_schedule(absolute), replace(self._run_options, probe=probe))

    def _run_grid(self) -> None:
        choice = self._measured_choice
        predictions = self._shortlist() if self._how.shortlist else dict.fromkeys(range(len(self._grid)))
        repeats = 1 if choice.simulate else self._how.repeats  # a simulation repeats itself exactly
        for index in sorted(predictions):
            self._points.append(self._point_runs(self._grid[index], self._folder, repeats))
            self._points[-1].point.predicted = predictions[index]
        self._run_points(self._points, choice)
        self._find_capacities()

    def _shortlist(self) -> dict[int, SweepPoint | None]:
        """The best simulated points by their place in the grid, each with its prediction."""
        self._checkpoint()
        choice = self._choice
        if not choice.simulate:
            choice = calibrated_choice(choice, self._workload, self._folder, self._progress)
        self._simulated_points = [self._point_runs(point, self._folder / "simulated", 1) for point in self._grid]
        self._run_points(self._simulated_points, choice)
        points = [runs.point for runs in self._simulated_points]
        return {points.index(point): point for point in ranked(points)[: self._how.shortlist]}

    def _point_runs(self, grid_point: GridPoint, parent: Path, repeats: int) -> _PointRuns:
        """With the runs that an earlier attempt completed."""
        home = parent / grid_point.name
        folders = [home / f"repeat-{number + 1}" for number in range(repeats)] if repeats > 1 else [home]
        folder = str(home.relative_to(self._folder))
        runs = _PointRuns(grid_point, folders, SweepPoint(settings=self._settings(grid_point), folder=folder))
        runs.point.server_settings = dict(grid_point.settings) if self._choice.serve_cmd else {}
        for path in filter(Path.exists, folders):
            if (path / files.REPORT).exists() and files.read_info(path).status == "complete":
                runs.summaries[path] = msgspec.convert(files.read_json(path / files.SUMMARY), Summary)
            else:  # its records are kept beside the new attempt
                names = (path.with_name(f"{path.name}.partial-{number}") for number in count(1))
                path.rename(next(name for name in names if not name.exists()))
        self._update(runs)
        return runs

    def _settings(self, grid_point: GridPoint) -> dict[str, Setting]:
        """As they are read: 128, not "128"."""
        workload = self._specs[grid_point.workload_keys].workload
        settings: dict[str, Setting] = dict(grid_point.settings)
        if not self._choice.is_external:
            engine = self._choice.with_settings(grid_point.settings).engine(workload)
            for name in [name for name in settings if "." in name]:  # one key of an autoscaler, which is shown whole
                del settings[name]
                whole = name.partition(".")[0]
                settings[whole] = autoscale_text(getattr(engine, whole))
            settings |= {name: getattr(engine, name) for name in settings if name not in TIME_OPTIONS + SCALING_OPTIONS}
        for name, text in grid_point.workload_keys:
            settings[name] = (name == "rate" and workload.total_rate) or _as_number(text)
        return settings

    def _update(self, runs: _PointRuns, error: str | None = None) -> None:
        point = runs.point
        metrics = point_metrics(list(runs.summaries.values())) if runs.summaries else PointMetrics()
        for name, value in asdict(metrics).items():
            setattr(point, name, value)
        point.error = error or point.error
        is_complete = len(runs.summaries) == len(runs.folders)
        point.status = "failed" if point.error else "complete" if is_complete else "pending"
        point.limits = mean_limits(list(runs.summaries.values()))
        point.scaled_by = next((summary.scaled_by for summary in runs.summaries.values()), None)
        point.batches = score_batches(runs.folders) if point.is_eligible else []
        point.runs = [str(path.relative_to(self._folder)) for path in runs.folders if (path / files.REPORT).exists()]

    def _run_points(self, points: list[_PointRuns], choice: TargetChoice) -> None:
        # Round by round, so that a slow spell of the machine does not fall on all the repeats of one point.
        rounds = zip(*([(runs, folder) for folder in runs.folders] for runs in points), strict=True)
        todo = [(runs, folder) for one_round in rounds for runs, folder in one_round if folder not in runs.summaries]
        jobs = []
        for place, (runs, folder) in enumerate(todo, 1):
            point = runs.grid_point
            spec = replace(self._specs[point.workload_keys], out=folder, label=f"{place}/{len(todo)} {point.label}")
            link = link_to_study(self._folder, "sweep", folder, point.label)
            jobs.append((choice.with_settings(point.settings), replace(spec, study=link)))
        self._checkpoint()
        self._progress.log(_estimate([spec for _, spec in jobs], choice))
        outcomes = self._simulate(jobs) if choice.simulate else self._measure(jobs)
        for done, (index, outcome) in enumerate(outcomes, 1):
            runs, folder = todo[index]
            if isinstance(outcome, RunResult) and outcome.was_interrupted:
                raise KeyboardInterrupt
            error = outcome.failure if isinstance(outcome, RunResult) else str(outcome)
            if isinstance(outcome, RunResult) and not error:
                runs.summaries[folder] = outcome.summary
            self._update(runs, error)
            self._checkpoint()
            brief = f"failed: {error}" if error else _in_brief(runs.summaries[folder])
            self._progress.log(f"{done}/{len(todo)} {runs.grid_point.label}: {brief}")

    def _simulate(self, jobs: list[tuple[TargetChoice, RunSpec]]) -> Iterator[tuple[int, RunResult | CbenchError]]:
        with ExitStack() as stack:
            runs = [
                (stack.enter_context(choice.open(spec.workload, self._progress.log)), spec) for choice, spec in jobs
            ]
            yield from measure_all(runs, self._choice.client.workers, self._choice.client.ray)

    def _measure(self, jobs: list[tuple[TargetChoice, RunSpec]]) -> Iterator[tuple[int, RunResult | CbenchError]]:
        by_server = groupby(range(len(jobs)), key=lambda index: (jobs[index][0], jobs[index][1].workload.engine))
        groups = [list(group) for _, group in by_server]
        for place, left in enumerate(groups):
            while left:  # a server that fails takes one point with it, and is started again
                (choice, spec), began = jobs[left[0]], time.monotonic()
                try:
                    with choice.open(spec.workload, self._progress.log) as target:
                        if place == 0:
                            self._log_start_time(time.monotonic() - began, len(groups) - 1)
                        while left:
                            result = measure(target, jobs[left[0]][1], self._progress)
                            yield left.pop(0), result
                            if result.target_failed:
                                break
                            target.wait_until_idle()
                except CbenchError as error:
                    if left:
                        yield left.pop(0), error

    def _log_start_time(self, start_s: float, starts_left: int) -> None:
        if starts_left and start_s > _START_S:
            added = f"{pluralize(starts_left, 'more start')} will add about {seconds(starts_left * start_s)}"
            self._progress.log(f"The server took {seconds(start_s)} to start, so {added}.")

    def _find_capacities(self) -> None:
        """Of every point under --by capacity, and otherwise of those that goodput cannot tell apart."""
        chosen = [runs for runs in self._points if runs.point.status == "complete"]
        if self._how.by == "goodput":
            tied = {point.folder: None for point in contenders([runs.point for runs in chosen])}
            by_folder = {runs.point.folder: runs for runs in chosen}
            chosen = [by_folder[folder] for folder in tied]
            chosen = [runs for runs in chosen if runs.grid_point.workload_keys == chosen[0].grid_point.workload_keys]
            is_open_loop = chosen and self._specs[chosen[0].grid_point.workload_keys].schedule.offered_s
            chosen = [runs for runs in chosen if not runs.point.gpu_hours]  # a scaled fleet has no one capacity
            if len(chosen) < 2 or not is_open_loop or not self._workload.has_slo or self._how.capacity_time_s == 0:
                return
        tasks = [
            CapacityTask(
                runs.grid_point.label,
                self._measured_choice.with_settings(runs.grid_point.settings),
                self._specs[runs.grid_point.workload_keys],
                runs.folders,
                bool(runs.point.met),
            )
            for runs in chosen
        ]
        capacities, warnings = find_capacities(tasks, self._folder, self._how.capacity_time_s, self._progress)
        self._warnings += warnings
        for runs, capacity in zip(chosen, capacities, strict=True):
            runs.point.capacity = capacity

    def _checkpoint(self) -> None:
        checkpoint_study(self._folder, self._result("interrupted"))

    def _result(self, status: StudyStatus) -> SweepResult:
        points = [runs.point for runs in self._points]
        first = next((summary for runs in self._points for summary in runs.summaries.values()), None)
        ranked_by: RankedBy = self._how.by if self._workload.has_slo else "throughput"
        best, decided_by = choose_best(points, ranked_by)
        probe = next(iter(self._specs.values())).options.probe or ProbeResult()
        result = SweepResult(
            name=self._workload.name,
            status=status,
            simulated=bool(self._measured_choice.simulate),
            ranked_by=ranked_by,
            best=best,
            decided_by=decided_by,
            points=points,
            simulated_points=[runs.point for runs in self._simulated_points],
            warnings=self._warnings + probe_warnings(probe),
            config=first.config if first else None,
            contract=first.contract if first else None,
            limits_ms=limits_ms(first) if first else {},
            price_per_gpu_hour=next(iter(self._prices), None),
            probe=self._probe,
            fingerprint=digest(self._inputs),
            inputs=self._inputs,
        )
        leader = result.leader
        configs = (
            summary.config for runs in self._points if runs.point is leader for summary in runs.summaries.values()
        )
        result.reason, result.leader_config = describe_best(result), next(configs, None)
        return result


def _as_number(text: Scalar) -> Setting:
    try:
        return msgspec.convert(text, int | float, strict=False) if str(text)[-1].isdigit() else text
    except msgspec.ValidationError:
        return text


def _estimate(specs: list[RunSpec], choice: TargetChoice) -> str:
    runs = pluralize(len(specs), "run")
    if choice.simulate:
        return f"Simulating {runs}."
    spans = [spec.schedule.offered_s or spec.workload.duration for spec in specs]
    if not all(spans):
        return f"Making {runs}; each lasts until the target has served its requests."
    total_s = sum(filter(None, spans)) + sum(_START_S + (spec.workload.warmup or 0) for spec in specs)
    return f"Making {runs}, in about {seconds(total_s)}."


def _in_brief(summary: Summary) -> str:
    slo, rate = summary.slo, METRICS[token_rate(summary.config)]
    speed = f"{number(getattr(summary.throughput, rate.name))} {rate.label}"
    if slo.attainment is None:
        return speed
    return f"goodput {number(slo.goodput_per_s)}/s, attainment {percent(slo.attainment)}, {speed}"
