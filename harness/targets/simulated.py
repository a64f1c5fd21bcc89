"""The real scheduler and loop in virtual time. The schedule stands where the network would."""

import heapq
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import msgspec

from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.outputs import Finished, Output, Step, TokenOutput, as_columns
from cbench.engine.core.request import Cancel, Command, Submit
from cbench.engine.sim.executor import SimulatedExecutor, VirtualClock
from cbench.engine.sim.machine import VOCAB, Machine
from cbench.harness.formatting import percent
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import Outcome, Record, RecordBatch, ServerStats, record_for
from cbench.harness.targets.engine_options import engine_contract
from cbench.harness.workload.schedule.dispatch import Dispatcher, WorkloadRequest
from cbench.harness.workload.schedule.prompts import PromptGenerator, ordinary_ids
from cbench.harness.workload.schedule.schedule import Schedule

_BATCH_ENTRIES = 2000
_OUTCOMES: dict[str, Outcome] = {"stop": "ok", "length": "ok", "too_long": "error"}
_MIN_RETRY_S = 1e-3  # a refusal takes no virtual time, and a closed loop would repeat it for ever


class Simulated:
    simulated = True
    max_workers = 1

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def prepare(self, schedule: Schedule) -> None:
        pass

    def run(self, schedule: Schedule, salt: str, on_batch: Callable[[RecordBatch], None], stop: Event) -> None:
        machine, clock = self._machine, VirtualClock(schedule.start_s)
        executor = SimulatedExecutor(machine.profile, machine.limits, clock, drafts=bool(machine.options.speculate))
        port = _SchedulePort(schedule, clock, machine.profile.request_ms / 1e3, on_batch, stop)
        run_loop(make_scheduler(machine.options, executor), executor, port)
        port.close()

    def wait_until_idle(self) -> None:
        pass

    def contract(self) -> dict[str, Any]:
        source = self._machine.profile.source
        facts = {"target": "simulator", "simulated": True, "hardware": source.hardware, "cost_profile": source.kind}
        return engine_contract(self._machine.describe()) | facts

    def take_warnings(self) -> list[RunWarning]:
        profile, notices = self._machine.profile, []
        if profile.source.kind == "data sheet":
            text = f"Uncalibrated: costs come from the {profile.source.hardware}'s data sheet, not from a measurement."
            notices.append(RunWarning("uncalibrated", text))
        if self._machine.options.speculate:
            share = percent(profile.draft_acceptance)
            text = f"The simulator assumes that {share} of drafts are right; real text decides that."
            notices.append(RunWarning("assumed_acceptance", text))
        return notices

    def server_log(self) -> str:
        return ""


@dataclass(slots=True)
class _Flight:
    request: WorkloadRequest
    record: Record
    text: "array[int] | None"  # the prompt and the reply so far, if a later turn needs them
    cancel_at_tokens: float
    cancel_s: float
    times: "array[float]" = field(default_factory=lambda: array("d"))
    counts: "array[int]" = field(default_factory=lambda: array("i"))
    total: int = 0


class _SchedulePort:
    def __init__(
        self,
        schedule: Schedule,
        clock: VirtualClock,
        delay_s: float,
        on_batch: Callable[[RecordBatch], None],
        stop: Event,
    ) -> None:
        self._clock, self._delay_s, self._on_batch, self._stop = clock, delay_s, on_batch, stop
        self._dispatcher = Dispatcher(schedule)
        self._prompts = PromptGenerator([array("i", [token]).tobytes() for token in ordinary_ids(VOCAB)], "simulated")
        self._flights: dict[int, _Flight] = {}
        self._cancels: list[tuple[float, int]] = []
        self._records: list[Record] = []
        self._steps: list[Step] = []
        self._submitted = 0

    def now(self) -> float:
        return self._clock.now

    def receive(self, until: float) -> list[Command] | None:
        clock, cancels = self._clock, self._cancels
        if self._stop.is_set() or not (self._flights or self._dispatcher.next_due < math.inf):
            return None
        due = min(self._dispatcher.next_due, cancels[0][0] if cancels else math.inf)
        if until > clock.now:
            clock.now = max(clock.now, min(until, due))
        now = clock.now + 1e-10
        if due > now:
            return []
        commands: list[Command] = []
        while cancels and cancels[0][0] <= now:
            time, request_id = heapq.heappop(cancels)
            if (flight := self._flights.get(request_id)) and flight.record.ended_s is None:
                self._end(flight, "cancelled", time)
                commands.append(Cancel(request_id, time))
        return [*commands, *map(self._submit, self._dispatcher.pop_due(now))]

    def send(self, outputs: list[Output], step: Step | None) -> None:
        time, flights = self._clock.now + self._delay_s, self._flights
        for output in outputs:
            if not isinstance(output, TokenOutput):
                self._finish(output, time)
            elif time <= (flight := flights[output.id]).cancel_s:
                flight.times.append(time)
                flight.counts.append(count := len(output.tokens))
                flight.total += count
                if flight.text is not None:
                    flight.text.fromlist(output.tokens)
                if flight.total >= flight.cancel_at_tokens:
                    flight.cancel_s, flight.cancel_at_tokens = time, math.inf
                    heapq.heappush(self._cancels, (time, output.id))
        if step:
            self._steps.append(step)
        if len(self._steps) + 20 * len(self._records) >= _BATCH_ENTRIES:
            self._flush()

    def close(self) -> None:
        now = self._clock.now
        unsent = [request for request in self._dispatcher.unsent(now) if request.measured]
        self._records += [msgspec.structs.replace(record_for(request), ended_s=now) for request in unsent]
        for flight in self._flights.values():
            flight.record.ended_s = flight.record.ended_s or now
            self._keep(flight)
        self._flush()

    def _submit(self, request: WorkloadRequest) -> Submit:
        stream, prompt = request.stream, request.history or array("i")
        record = record_for(request, len(prompt))
        prompt.frombytes(self._prompts.new_tokens(request))
        record.begun_s = record.sent_s = sent = request.due_s
        record.prompt_tokens, record.counted_by = len(prompt), "server"
        after_tokens, after_s = (stream.cancel_after_tokens, stream.cancel_after_s) if request.cancels else (None, None)
        text = prompt[:] if request.has_next_turn else None
        flight = _Flight(request, record, text, after_tokens or math.inf, round(sent + (after_s or math.inf), 9))
        self._submitted += 1
        self._flights[self._submitted] = flight
        if after_s:
            heapq.heappush(self._cancels, (flight.cancel_s, self._submitted))
        deadline = stream.deadline_s and sent + stream.deadline_s
        how: dict[str, Any] = {
            "tenant": stream.tenant or stream.name,
            "priority": stream.priority or 0,
            "deadline": deadline,
        }
        return Submit(self._submitted, prompt, request.output_tokens, sent, **how)

    def _finish(self, finished: Finished, time: float) -> None:
        flight = self._flights.pop(finished.id)
        record = flight.record
        record.figures = ServerStats(**msgspec.structs.asdict(finished.stats))
        if record.ended_s is None and time > flight.cancel_s:  # its user left during the last step
            self._end(flight, "cancelled", flight.cancel_s)
        elif record.ended_s is None:
            self._end(flight, outcome := _OUTCOMES.get(finished.reason, "rejected"), time)
            if outcome == "ok":
                record.finish_reason = finished.reason
            else:
                record.code, record.error = finished.reason, finished.detail
        self._keep(flight)

    def _end(self, flight: _Flight, outcome: Outcome, time: float) -> None:
        flight.record.outcome, flight.record.ended_s = outcome, time
        if flight.request.stream.concurrency:
            time = max(time, flight.request.due_s + _MIN_RETRY_S)
        self._dispatcher.finish(flight.request, time, flight.text)

    def _keep(self, flight: _Flight) -> None:
        record = flight.record
        record.event_times, record.event_tokens = flight.times.tobytes(), flight.counts.tobytes()
        record.output_tokens, record.first_answer_s = flight.total, flight.times[0] if flight.times else None
        if flight.request.measured:
            self._records.append(record)

    def _flush(self) -> None:
        now = self._clock.now
        self._on_batch(
            RecordBatch(now, self._records, steps=as_columns(self._steps), in_flight=len(self._flights), heard_s=now)
        )
        self._records, self._steps = [], []
