"""One run: a schedule goes to a target, and its records go to a run folder or stay in memory."""

import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cbench.harness.analysis.live import LiveMetrics
from cbench.harness.errors import CbenchError
from cbench.harness.report.packing import packed_plotly
from cbench.harness.results import folder as files
from cbench.harness.results.journal import Journal
from cbench.harness.results.records import RecordBatch
from cbench.harness.results.summary import Summary
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions, describe_run, run_config, run_info
from cbench.harness.running.steady_start import PaceMeter, session_times_s, settle
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.files import dump_workload
from cbench.harness.workload.spec.workload import Workload

if TYPE_CHECKING:  # they import pyarrow, which a real run loads only after its timed part
    from cbench.harness.analysis.request_metrics import RequestMetrics
    from cbench.harness.results.run import RunBuilder

StopRule = Callable[[LiveMetrics], bool]
_NO_SUCCESS = "no request succeeded"


@dataclass(frozen=True)
class RunSpec:
    """All that a run needs but its target."""

    workload: Workload  # with no relative number left
    schedule: Schedule
    options: RunOptions = field(default_factory=RunOptions)
    out: Path | None = None
    label: str = "Running"
    study: files.StudyLink | None = None


@dataclass(frozen=True)
class RunResult:
    folder: Path
    summary: Summary
    failure: str | None
    was_interrupted: bool = False
    target_failed: bool = False


class _Recorder:
    """Runs a schedule, and keeps the run's status as its batches come in."""

    def __init__(self, target: Target, spec: RunSpec, should_stop: StopRule | None) -> None:
        target.prepare(spec.schedule)
        workload, schedule = spec.workload, settle(target, spec.workload, spec.schedule)
        self._target, self._spec, self._should_stop = target, replace(spec, schedule=schedule), should_stop
        self._meter, self._last_arrival_s = PaceMeter(), 0.0
        self.info = run_info(workload, schedule, target, spec.options)
        self.info.study = spec.study
        span_s, latency = (
            schedule.offered_s or workload.duration,
            "ttft" if self.info.config.target.generates else "e2e",
        )
        self.live = LiveMetrics(self.info.classes, schedule.num_requests, span_s, latency)
        self.live.planned_by_class = schedule.planned()
        self.stop = threading.Event()
        self.failed = False

    def run(self, *stores: Callable[[RecordBatch], None]) -> None:
        def on_batch(batch: RecordBatch) -> None:
            self.live.add(batch)
            if self.info.starts_steady:
                self._meter.add(batch.records)
                self._last_arrival_s = max([self._last_arrival_s, *(record.scheduled_s for record in batch.records)])
            if self._should_stop and self._should_stop(self.live):
                self.end_early("interrupted", "it was stopped once it could no longer meet the SLO")
            try:
                for store in () if self.failed else stores:
                    store(batch)
            except OSError as error:
                self.end_early("failed", f"its records could not be written: {error.strerror}")

        spec = self._spec
        salt = f"seed{spec.workload.seed}" if spec.options.same_prompts else secrets.token_hex(4)
        try:
            self._target.run(spec.schedule, salt, on_batch, self.stop)
        except CbenchError as error:
            self.end_early("failed", str(error))

    def end_early(self, status: files.Status, reason: str) -> None:
        self.failed |= status == "failed"
        if self.info.status == "running":
            self.info.status, self.info.failure = status, reason
        self.stop.set()

    def finish(self) -> files.RunInfo:
        info, spec = self.info, self._spec
        if info.status == "running":
            any_served = self.live.outcomes["ok"] or self.live.outcomes["cancelled"]
            info.status, info.failure = ("complete", None) if any_served else ("failed", _NO_SUCCESS)
        if info.starts_steady:
            for name, times_s in session_times_s(spec.workload, self._meter.paces()).items():
                info.classes[name].session_times_s = times_s
            if info.offered_s and self.live.outcomes.total() == spec.schedule.max_requests:  # the count ended it
                info.offered_s = self._last_arrival_s or info.offered_s
        # A target knows some facts, such as its number of workers, only once it has run.
        info.config = run_config(spec.workload, spec.schedule, self._target, spec.options)
        info.contract = describe_run(info.config, spec.workload, spec.schedule, spec.options.probe)
        info.warnings += self._target.take_warnings()
        return info


def measure(target: Target, spec: RunSpec, progress: Progress, should_stop: StopRule | None = None) -> RunResult:
    """Records are journaled as they come, so that a crash loses none. A simulation's need not be read back."""
    recorder = _Recorder(target, spec, should_stop)
    folder = _new_run_folder(spec, recorder.info)
    if target.simulated and not spec.study:  # beside a real run, the thread would disturb the timing
        packed_plotly()
    builder = _new_builder() if target.simulated else None
    with _deferring_interrupts(recorder.stop) as interrupt:
        with closing(Journal(folder / files.JOURNAL)) as journal, progress.watching(spec.label, recorder.live):
            recorder.run(journal.append, *([builder.add] if builder else []))
        if interrupt.is_set():
            recorder.end_early("interrupted", "it was interrupted")
        info = recorder.finish()
        summary = _finish_folder(folder, info, target.server_log(), builder)
    failure = info.failure
    if failure == _NO_SUCCESS and summary.errors:
        failure += f": {summary.errors[0].message}"
    return RunResult(folder, summary, failure, interrupt.is_set(), recorder.failed)


def simulate(target: Target, spec: RunSpec, should_stop: StopRule | None = None) -> "RequestMetrics":
    """A run that writes nothing, for searches. A simulation can be repeated, so it needs no journal."""
    from cbench.harness.analysis.request_metrics import request_metrics

    recorder, builder = _Recorder(target, spec, should_stop), _new_builder()
    recorder.run(builder.add)
    if recorder.failed:
        raise CbenchError(recorder.info.failure)
    return request_metrics(builder.finish(recorder.finish()))


def save(spec: RunSpec, metrics: "RequestMetrics") -> Summary:
    """Writes the run folder of a run that `simulate` made."""
    from cbench.harness.running.output import write_run

    return write_run(_new_run_folder(spec, metrics.run.info), metrics, with_records=True)


def _new_builder() -> "RunBuilder":
    from cbench.harness.results.run import RunBuilder

    return RunBuilder()


def _new_run_folder(spec: RunSpec, info: files.RunInfo) -> Path:
    folder = files.new_folder(spec.out, spec.workload.title)
    files.write_text(folder / files.WORKLOAD, dump_workload(spec.workload))
    files.write_json(folder / files.INFO, info)
    return folder


def _finish_folder(folder: Path, info: files.RunInfo, server_log: str, builder: "RunBuilder | None") -> Summary:
    from cbench.harness.analysis.request_metrics import request_metrics
    from cbench.harness.running.output import rebuild_run, write_run

    try:
        files.write_json(folder / files.INFO, info)
        if server_log:
            files.write_text(folder / files.ENGINE_LOG, server_log)
        if builder is None:
            return rebuild_run(folder)
        return write_run(folder, request_metrics(builder.finish(files.read_info(folder))), with_records=True)
    except CbenchError as error:
        raise CbenchError(
            f"{error}. The records so far are kept; free some space, then run: cbench report {folder}"
        ) from error


@contextmanager
def _deferring_interrupts(stop: threading.Event) -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM sets `stop` and the yielded event, so that the run ends in order. A second one raises."""
    interrupted = threading.Event()

    def on_signal(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        stop.set()

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
