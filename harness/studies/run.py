"""`cbench run`."""

from dataclasses import replace
from pathlib import Path

from cbench.harness.errors import BadInput
from cbench.harness.results.folder import check_unused, new_folder
from cbench.harness.studies.contract import RunOptions
from cbench.harness.studies.measure import RunResult, RunSpec, measure
from cbench.harness.studies.probe import check_consent, resolve, run_probe
from cbench.harness.studies.progress import Progress
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import build_schedule, sample_schedule
from cbench.harness.workload.spec.workload import Workload


def need_slo(workload: Workload, purpose: str) -> None:
    if not workload.has_slo:
        raise BadInput(
            f"{purpose} needs an SLO, and {workload.name} declares none; add one like --slo ttft:500ms,tpot:50ms"
        )


def run(
    workload: Workload,
    choice: TargetChoice,
    out: Path | None,
    terms: RunOptions,
    progress: Progress,
    *,
    probe: bool = False,
    repeats: int = 1,
) -> list[RunResult]:
    """Repeats go into folders of their own within `out`, and end at the first that does not complete."""
    check_unused(out)
    check_consent(workload, choice, probe=probe)
    choice.check(workload)
    schedule = sample_schedule(workload)
    with choice.open(workload, progress.log) as target:
        if workload.has_relative_rate or workload.has_relative_limits:
            workload, used = resolve(workload, run_probe(target, workload, progress.log), simulated=target.simulated)
            terms, schedule = replace(terms, probe=used), build_schedule(workload)
            progress.log(f"Using {'; '.join(used.rates + used.limits)}.")
        if repeats == 1:
            return [measure(target, RunSpec(workload, schedule, terms, out), progress)]
        target.prepare(schedule)
        folder, results = new_folder(out, workload.name), list[RunResult]()
        while len(results) < repeats and not (results and results[-1].failure):
            number = len(results) + 1
            trial = RunSpec(workload, schedule, terms, folder / f"repeat-{number}", f"Repeat {number}/{repeats}")
            results.append(measure(target, trial, progress))
        return results
