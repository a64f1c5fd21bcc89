"""`cbench sweep`: one schedule at every point of a grid of settings and rates."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from hashlib import blake2b
from itertools import count, groupby
from pathlib import Path
from typing import Any

from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import flag, number, percent, pluralize, seconds
from cbench.harness.results import folder as files
from cbench.harness.studies.contract import RunOptions
from cbench.harness.studies.grid import LADDER, Cell, budget_ladder, cells
from cbench.harness.studies.measure import RunResult, RunSpec, measure
from cbench.harness.studies.parallel import Outcome, run_tasks
from cbench.harness.studies.points import Point, mark_best, point_figures, ranked
from cbench.harness.studies.probe import Probe, check_consent, resolve, run_probe
from cbench.harness.studies.progress import Progress
from cbench.harness.studies.results import write_study
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import build_schedule, sample_schedule
from cbench.harness.workload.spec.files import dump_workload
from cbench.harness.workload.spec.overrides import with_rate
from cbench.harness.workload.spec.workload import Workload

_BUDGET_SWEEP_RATE = "90%"
_START_S = 10.0  # a guess at a server's start and a run's drain, for the estimate
_CALIBRATION_S = 120.0
_NEEDED_TO_START = ("model", "random_weights", "device")


@dataclass(frozen=True)
class SweepOptions:
    axes: dict[str, list[Any]]
    repeats: int = 1
    shortlist: int | None = None
    resume: bool = False
    probe: bool = False
    keeps_rate: bool = False  # the user gave one


@dataclass
class _Site:
    """A cell on one target."""

    cell: Cell
    folders: list[Path]
    summaries: dict[Path, dict[str, Any]] = field(default_factory=dict)
    error: str | None = None
    predicted: Point | None = None


class Sweep:
    def __init__(
        self, workload: Workload, choice: TargetChoice, options: SweepOptions, terms: RunOptions, progress: Progress
    ) -> None:
        """Checks every point. Nothing is started or written."""
        self._choice, self._options, self._terms, self._progress = choice, options, terms, progress
        self._axes, self._notes = dict(options.axes), list[str]()
        if self._axes.get("token_budget") == [LADDER]:
            self._axes["token_budget"] = budget_ladder(workload)
        if (
            "token_budget" in self._axes
            and "rate" not in self._axes
            and workload.has_relative_rate
            and not options.keeps_rate
        ):
            workload = with_rate(workload, _BUDGET_SWEEP_RATE)
            self._notes.append(
                f"The relative rate is set to {_BUDGET_SWEEP_RATE} of saturation, where token budgets matter."
            )
        if not workload.has_slo:
            self._notes.append("No SLO was declared, so points are ranked by throughput.")
        if options.shortlist and choice.is_external:
            raise BadInput("--shortlist simulates the bundled engine, so it cannot go with --url or --serve-cmd")
        self._workload, self._cells = workload, cells(self._axes)
        self._by_rate = {
            rate: with_rate(workload, rate) if rate else workload for rate in self._axes.get("rate", [None])
        }
        for own in self._by_rate.values():
            check_consent(own, choice, probe=options.probe)
            sample_schedule(own)
        for cell in self._cells:
            self._at(cell, choice).check(workload)
        self._real = replace(choice, simulate=None) if options.shortlist else choice
        self._probe = Probe()
        self._sites: list[_Site] = []
        self._simulated: list[_Site] = []
        self._trials: dict[str | None, RunSpec] = {}
        self.folder = Path()

    def run(self, out: Path | None) -> dict[str, Any]:
        """An interrupted sweep writes what it has, and then raises KeyboardInterrupt."""
        if self._options.resume:
            self._reopen(out)
        else:
            files.check_unused(out)
            self._run_probe()
            self.folder = files.new_folder(out, f"{self._workload.name}-sweep")
        for rate, workload in self._by_rate.items():
            absolute, used = resolve(workload, self._probe, simulated=bool(self._real.simulate))
            self._trials[rate] = RunSpec(absolute, build_schedule(absolute), replace(self._terms, probe=used), None)
        for note in self._notes:
            self._progress.log(note)
        try:
            self._write("interrupted")
            chosen = self._shortlist() if self._options.shortlist else dict.fromkeys(range(len(self._cells)))
            repeats = 1 if self._real.simulate else self._options.repeats  # a simulation repeats itself exactly
            self._sites = [
                self._site(self._cells[index], self.folder, repeats, chosen[index]) for index in sorted(chosen)
            ]
            self._run_sites(self._sites, self._real)
        except KeyboardInterrupt:
            self._write("interrupted")
            self._progress.log(f"To go on, repeat the command with --out {self.folder} --resume")
            raise
        return self._write("complete")

    def _at(self, cell: Cell, choice: TargetChoice) -> TargetChoice:
        return replace(choice, settings=choice.settings | cell.settings)

    def _run_probe(self) -> None:
        workloads = sorted(self._by_rate.values(), key=lambda workload: workload.has_relative_rate)
        if workloads[-1].has_relative_rate or self._workload.has_relative_limits:
            first = self._cells[0]
            needed = {
                name: value
                for name, value in first.settings.items()
                if self._real.serve_cmd or name in _NEEDED_TO_START
            }
            with self._at(replace(first, settings=needed), self._real).open(
                self._workload, self._progress.log
            ) as target:
                self._probe = run_probe(target, workloads[-1], self._progress.log)

    def _fingerprint(self) -> str:
        choice, options = self._choice, self._options
        plan = (
            dump_workload(self._workload),
            self._axes,
            choice.settings,
            choice.simulate,
            choice.is_external,
            options.shortlist,
        )
        return blake2b(repr((*plan, options.repeats > 1)).encode(), digest_size=8).hexdigest()

    def _reopen(self, out: Path | None) -> None:
        if not out or not (out / "sweep.json").is_file():
            raise BadInput("--resume needs the --out of an earlier sweep, with the rest of the command as it was")
        earlier = files.read_json(out / "sweep.json")
        if earlier.get("fingerprint") != self._fingerprint():
            raise BadInput(
                f"{out} holds a sweep of another workload, grid or target; repeat its command, or name a new --out"
            )
        self.folder, self._probe = out, Probe(**earlier["probe"])

    def _shortlist(self) -> dict[int, Point | None]:
        """The best simulated cells, each with its prediction."""
        profile = self._choice.simulate or str(self.folder / "profile.json")
        if not self._choice.simulate and not Path(profile).exists():
            from cbench.harness.studies.calibrate import calibrate

            files.write_json(
                Path(profile), calibrate(self._choice.engine(self._workload), _CALIBRATION_S, self._progress.log)
            )
        self._simulated = [self._site(cell, self.folder / "simulated", 1) for cell in self._cells]
        self._run_sites(self._simulated, replace(self._choice, simulate=profile))
        points = [self._point(site) for site in self._simulated]
        return {points.index(point): point for point in ranked(points)[: self._options.shortlist]}

    def _site(self, cell: Cell, parent: Path, repeats: int, predicted: Point | None = None) -> _Site:
        home = parent / cell.name
        site = _Site(
            cell, [home / f"repeat-{n + 1}" for n in range(repeats)] if repeats > 1 else [home], predicted=predicted
        )
        for folder in filter(Path.exists, site.folders):
            if (folder / files.REPORT).exists() and files.read_info(folder).status == "complete":
                site.summaries[folder] = files.read_json(folder / files.SUMMARY)
            else:  # its records are kept beside the new try
                names = (folder.with_name(f"{folder.name}.partial-{n}") for n in count(1))
                folder.rename(next(name for name in names if not name.exists()))
        return site

    def _run_sites(self, sites: list[_Site], choice: TargetChoice) -> None:
        # Round by round, so that a slow spell of the machine does not fall on all the repeats of one point.
        rounds = zip(*([(site, folder) for folder in site.folders] for site in sites), strict=True)
        todo = [(site, folder) for own in rounds for site, folder in own if folder not in site.summaries]
        trials = [
            replace(self._trials[site.cell.rate], out=folder, label=f"{n}/{len(todo)} {self._label(site.cell)}")
            for n, (site, folder) in enumerate(todo, 1)
        ]
        self._progress.log(self._estimate(trials, choice))
        play = self._simulate if choice.simulate else self._measure
        for done, (index, outcome) in enumerate(play([site.cell for site, _ in todo], trials, choice), 1):
            site, folder = todo[index]
            if isinstance(outcome, RunResult) and outcome.was_interrupted:
                raise KeyboardInterrupt
            if isinstance(outcome, RunResult) and not outcome.failure:
                site.summaries[folder], told = outcome.summary, _in_brief(outcome.summary)
            else:
                site.error = outcome.failure if isinstance(outcome, RunResult) else str(outcome)
                told = f"failed: {site.error}"
            self._progress.log(f"{done}/{len(todo)} {self._label(site.cell)}: {told}")
            if not choice.simulate:
                self._write("interrupted")

    def _simulate(self, todo: list[Cell], trials: list[RunSpec], choice: TargetChoice) -> Iterator[tuple[int, Outcome]]:
        with ExitStack() as stack:
            targets = [
                stack.enter_context(self._at(cell, choice).open(self._workload, self._progress.log)) for cell in todo
            ]
            yield from run_tasks(list(zip(targets, trials, strict=True)), choice.client.workers, choice.client.ray)

    def _measure(self, todo: list[Cell], trials: list[RunSpec], choice: TargetChoice) -> Iterator[tuple[int, Outcome]]:
        for _, group in groupby(range(len(todo)), key=lambda index: todo[index].settings):
            left = list(group)
            while left:  # a server that fails takes one point with it, and is started again
                try:
                    with self._at(todo[left[0]], choice).open(self._workload, self._progress.log) as target:
                        while left:
                            measured = measure(target, trials[left[0]], self._progress)
                            yield left.pop(0), measured
                            if measured.target_failed:
                                break
                            target.wait_until_idle()
                except CbenchError as error:
                    if left:
                        yield left.pop(0), error

    def _estimate(self, trials: list[RunSpec], choice: TargetChoice) -> str:
        runs = pluralize(len(trials), "run")
        if choice.simulate:
            return f"Simulating {runs}."
        spans = [trial.schedule.offered_s or trial.workload.duration for trial in trials]
        if not all(spans):
            return f"Making {runs}; each lasts until the target has served {trials[0].schedule.num_requests} requests."
        total_s = sum(filter(None, spans)) + len(trials) * (_START_S + (self._workload.warmup or 0))
        return f"Making {runs}, in about {seconds(total_s)}."

    def _label(self, cell: Cell) -> str:
        given = cell.settings | ({"rate": cell.rate} if cell.rate else {})
        return " ".join(f"{flag(name)} {value}" for name, value in given.items())

    def _point(self, site: _Site) -> Point:
        cell, trial = site.cell, self._trials[site.cell.rate]
        settings = dict(cell.settings)
        if not self._choice.is_external:  # as the engine reads them: 128, not "128"
            options = self._at(cell, self._choice).engine(self._workload)
            settings = {
                name: text if name.endswith("_wait") else getattr(options, name) for name, text in settings.items()
            }
        if cell.rate:
            settings["rate"] = trial.workload.total_rate or cell.rate
        home = site.folders[0].parent if len(site.folders) > 1 else site.folders[0]
        point = {
            "settings": settings,
            "folder": str(home.relative_to(self.folder)),
            "goodput_per_s": None,
            "attainment": None,
        }
        point |= point_figures(list(site.summaries.values())) if site.summaries else {}
        status = "failed" if site.error else "complete" if len(site.summaries) == len(site.folders) else "pending"
        runs = [str(folder.relative_to(self.folder)) for folder in site.folders if (folder / files.REPORT).exists()]
        return point | {"status": status, "error": site.error, "runs": runs, "predicted": site.predicted}

    def _write(self, status: str) -> dict[str, Any]:
        points = [self._point(site) for site in self._sites]
        summaries = [summary for site in self._sites for summary in site.summaries.values()]
        used = next(iter(self._trials.values())).terms.probe
        content = {
            "name": self._workload.name,
            "status": status,
            "simulated": bool(self._real.simulate),
            "ranked_by": "goodput" if self._workload.has_slo else "throughput",
            "best": mark_best(points),
            "points": points,
            "simulated_points": [self._point(site) for site in self._simulated],
            "notes": self._notes + [notice.message for notice in (used.notices() if used else ())],
            "contract": summaries[0]["contract"] if summaries else None,
            "limits_ms": {name: own["slo"]["limits_ms"] for name, own in summaries[0]["classes"].items()}
            if summaries
            else {},
            "probe": asdict(self._probe),
            "fingerprint": self._fingerprint(),
        }
        return write_study(self.folder, "sweep", content)


def _in_brief(summary: dict[str, Any]) -> str:
    slo, speed = summary["slo"], f"{number(summary['throughput']['output_tokens_per_s'])} output tokens/s"
    if slo["attainment"] is None:
        return speed
    return f"goodput {number(slo['goodput_per_s'])}/s, attainment {percent(slo['attainment'])}, {speed}"
