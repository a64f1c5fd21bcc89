"""One run: a schedule is played against a target, and a run folder comes of it."""

import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

from cbench.harness.analysis.live import Live
from cbench.harness.errors import CbenchError
from cbench.harness.results import folder as files
from cbench.harness.results.journal import Journal
from cbench.harness.results.records import RecordBatch
from cbench.harness.studies.contract import RunOptions, contract, run_info
from cbench.harness.studies.interrupts import deferring_interrupts
from cbench.harness.studies.progress import Progress
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.files import dump_workload
from cbench.harness.workload.spec.workload import Workload


@dataclass(frozen=True)
class RunSpec:
    """All that a run needs but its target."""

    workload: Workload  # with no relative number left
    schedule: Schedule
    terms: RunOptions
    out: Path | None
    label: str = "Running"


@dataclass(frozen=True)
class RunResult:
    folder: Path
    summary: dict[str, Any]
    failure: str | None
    was_interrupted: bool = False
    target_failed: bool = False


def measure(
    target: Target, trial: RunSpec, progress: Progress, is_hopeless: Callable[[Live], bool] | None = None
) -> RunResult:
    workload, schedule = trial.workload, trial.schedule
    target.prepare(schedule)
    info = run_info(workload, schedule, target, trial.terms)
    folder = files.new_folder(trial.out, workload.name)
    files.write_text(folder / files.WORKLOAD, dump_workload(workload))
    files.write_json(folder / files.INFO, info)
    live, stop = Live(info.classes, schedule.num_requests, schedule.offered_s or workload.duration), Event()
    salt = f"seed{workload.seed}" if trial.terms.same_prompts else secrets.token_hex(4)
    target_failed, can_write = False, True

    def end_early(status: files.Status, reason: str) -> None:
        if info.status == "running":
            info.status, info.failure = status, reason
        stop.set()

    def on_batch(batch: RecordBatch) -> None:
        nonlocal can_write
        live.add(batch)
        if is_hopeless and is_hopeless(live):
            end_early("interrupted", "it was stopped once it could no longer keep the SLO")
        try:
            if can_write:
                journal.append(batch)
        except OSError as error:
            can_write = False
            end_early("failed", f"its records could not be written: {error.strerror}")

    with deferring_interrupts(stop) as interrupt:
        with closing(Journal(folder / files.JOURNAL)) as journal, progress.watching(trial.label, live):
            try:
                target.run(schedule, salt, on_batch, stop)
            except CbenchError as error:
                target_failed = True
                end_early("failed", str(error))
        if interrupt.is_set():
            end_early("interrupted", "it was interrupted")
        if not live.outcomes["ok"] and not live.outcomes["cancelled"]:
            end_early("failed", "no request succeeded")
        info.status = "complete" if info.status == "running" else info.status
        info.contract = contract(workload, schedule, target, trial.terms)
        info.notices += target.take_warnings()
        summary = _finish(folder, info, target.server_log())
    failure = info.failure
    if failure == "no request succeeded" and summary["errors"]:
        failure += f": {summary['errors'][0]['message']}"
    return RunResult(folder, summary, failure, interrupt.is_set(), target_failed or not can_write)


def _finish(folder: Path, info: files.RunInfo, log: str) -> dict[str, Any]:
    from cbench.harness.studies.results import rebuild_run  # pandas loads only now, after the timed part

    try:
        files.write_json(folder / files.INFO, info)
        if log:
            files.write_text(folder / files.ENGINE_LOG, log)
        return rebuild_run(folder)
    except CbenchError as error:
        raise CbenchError(
            f"{error}. The records so far are kept; free some space, then run: cbench report {folder}"
        ) from error
