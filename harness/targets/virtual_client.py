"""The client of a simulation: it turns a schedule into the engine's commands, and the engine's outputs into records."""

import heapq
import math
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec.structs import astuple, replace

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.multi_step import DecodeSteps
from cbench.engine.core.outputs import Finished, Output, Step, TokenOutput
from cbench.engine.core.request import Cancel, Request, Submit
from cbench.engine.sim.fleet.executor import VirtualClock
from cbench.engine.sim.fleet.step_log import StepLog
from cbench.engine.sim.machine import VOCAB, Machine
from cbench.harness.results.records import Outcome, Record, RecordBatch, ServerStats, record_for
from cbench.harness.workload.schedule.dispatch import Dispatcher, WorkloadRequest
from cbench.harness.workload.schedule.prompts import PromptGenerator, ordinary_ids
from cbench.harness.workload.schedule.schedule import Schedule

_RECORDS_PER_BATCH, _STEPS_PER_BATCH = 250, 10_000
_OUTCOMES: dict[str, Outcome] = {"stop": "ok", "length": "ok", "too_long": "error"}
_MIN_RETRY_S = 1e-3  # a rejection takes no virtual time, so a closed loop would repeat it for ever
_ONE_TOKEN = array("i", [1]).tobytes()


class _InFlight:
    """A request that the engine has not finished. Its client may have left already."""

    def __init__(self, request: WorkloadRequest, record: Record, delay_s: float) -> None:
        self.request, self.record = request, record
        self.delay_s = delay_s  # from the end of a step until the client has its tokens
        self.history: array[int] | None = None  # the prompt and the output so far, if a later turn needs them
        self.cancel_s = self.cancel_after_tokens = math.inf
        self.step_ends = array("d")
        self.counts = array("i")  # tokens in each output, if that can be more than one
        self.is_plain = True  # its tokens need only to be timed

    @property
    def num_tokens(self) -> int:
        return sum(self.counts) if self.counts else len(self.step_ends)


class VirtualClient:
    def __init__(
        self, schedule: Schedule, machine: Machine, clock: VirtualClock, on_batch: Callable[[RecordBatch], None]
    ) -> None:
        self._clock, self._on_batch = clock, on_batch
        self._profile, self._speculates = machine.profile, bool(machine.options.speculate)
        self._counts_tokens = self._speculates or machine.options.batching == "padded"  # an output may have several
        self._dispatcher = Dispatcher(schedule)
        self._cancels_by_tokens = any(stream.cancel_after_tokens for stream in schedule.streams)
        self._cancels: list[tuple[float, int]] = []  # a heap of (time, request id)
        self._in_flight: dict[int, _InFlight] = {}
        self._num_submitted = 0
        self._records: list[Record] = []
        self._steps = StepLog(with_replicas=machine.options.replicas > 1)

    def next_due(self) -> float:
        """When the next command is due, as far as is known now."""
        arrival = self._dispatcher.next_due
        return self._cancels[0][0] if self._cancels and self._cancels[0][0] < arrival else arrival

    def is_done(self) -> bool:
        return not self._in_flight and self._dispatcher.next_due == math.inf

    def pop_cancels(self, now: float) -> list[Cancel]:
        cancels = []
        while self._cancels and self._cancels[0][0] <= now:
            time, request_id = heapq.heappop(self._cancels)
            flight = self._in_flight.get(request_id)
            if flight and flight.record.ended_s is None:
                self._end(flight, "cancelled", time)
                cancels.append(Cancel(request_id, time))
        return cancels

    def pop_arrivals(self, now: float) -> list[Submit]:
        return [self._submit(request) for request in self._dispatcher.pop_due(now)]

    def routed(self, request_id: int, replica: int) -> None:
        self._in_flight[request_id].record.replica = replica

    def steps_are_from(self, replica: int) -> None:
        self._steps.replica = replica

    def now(self) -> float:
        return self._clock.now

    def send(self, outputs: list[Output], step: Step | None) -> None:
        now, in_flight = self._clock.now, self._in_flight
        for output in outputs:
            if not isinstance(output, TokenOutput):
                self._finish(output, now)
            elif (flight := in_flight[output.id]).is_plain:
                flight.step_ends.append(now)
            elif now + flight.delay_s <= flight.cancel_s:
                self._add_tokens(flight, output, now)
        if step is not None:
            self._steps.append(step)
        if len(self._records) >= _RECORDS_PER_BATCH or self._steps.num_steps >= _STEPS_PER_BATCH:
            self._flush()

    def tokens_before_cancel(self, requests: list[Request]) -> float:
        if not self._cancels_by_tokens:
            return math.inf
        flights = (self._in_flight[request.id] for request in requests)
        return min(flight.cancel_after_tokens - flight.num_tokens for flight in flights) - 1

    def send_decodes(self, requests: list[Request], times: list[float], first: Step | None, rest: DecodeSteps) -> None:
        step_ends = array("d", times)
        for request in requests:
            flight = self._in_flight[request.id]
            if flight.is_plain:
                flight.step_ends += step_ends
                continue
            count = bisect_right(times, flight.cancel_s, key=flight.delay_s.__add__)
            flight.step_ends += step_ends[:count]
            if flight.history is not None:
                flight.history.fromlist([0] * count)
        if first is not None:
            self._steps.append(first)
        self._steps.extend(rest)

    def close(self) -> None:
        now = self._clock.now
        unsent = [request for request in self._dispatcher.unsent(now) if request.measured]
        self._records += [replace(record_for(request), ended_s=now) for request in unsent]
        for flight in self._in_flight.values():
            flight.record.ended_s = flight.record.ended_s or now
            self._add_record(flight)
        self._flush()

    def _submit(self, request: WorkloadRequest) -> Submit:
        self._num_submitted += 1
        stream, request_id, sent_s = request.stream, self._num_submitted, request.due_s
        record = record_for(request, len(request.history or ()))
        prompt, max_shared_tokens = self._prompt(request, request_id)
        record.begun_s = record.sent_s = sent_s
        record.prompt_tokens, record.counted_by = len(prompt), "server"
        flight = self._in_flight[request_id] = _InFlight(request, record, self._profile.delay_s(len(prompt)))
        if request.has_next_turn:
            flight.history, flight.is_plain = prompt[:], False
        if self._counts_tokens:
            flight.is_plain = False
        if request.cancels:
            flight.cancel_after_tokens, flight.is_plain = stream.cancel_after_tokens or math.inf, False
            if stream.cancel_after_s:
                flight.cancel_s = round(sent_s + stream.cancel_after_s, 9)
                heapq.heappush(self._cancels, (flight.cancel_s, request_id))
        return Submit(
            request_id,
            prompt,
            record.asked_output_tokens,
            sent_s,
            tenant=stream.tenant or stream.name,
            priority=stream.priority or 0,
            deadline=stream.deadline_s and sent_s + stream.deadline_s,
            max_shared_tokens=max_shared_tokens,
        )

    def _prompt(self, request: WorkloadRequest, request_id: int) -> tuple["array[int]", int | None]:
        """The token ids, and how many of them another request could have in common."""
        stream, num_new_tokens = request.stream, request.prompt_tokens
        is_alone = request.turns == 1 and stream.prefix_groups is None and not stream.blocks
        if is_alone and not self._speculates:  # nothing reads its tokens, except to tell it from other requests
            return array("i", [-request_id]) * max(num_new_tokens, 1), 0
        prompt = request.history or array("i")
        prompt.frombytes(_prompt_generator().new_tokens(request))
        if request.has_next_turn or stream.blocks or num_new_tokens < BLOCK_SIZE:
            return prompt, None
        return prompt, len(prompt) - num_new_tokens + BLOCK_SIZE - 1  # a block of random tokens is unique

    def _add_tokens(self, flight: _InFlight, output: TokenOutput, now: float) -> None:
        flight.step_ends.append(now)
        if self._counts_tokens:
            flight.counts.append(len(output.tokens))
        if flight.history is not None:
            flight.history.fromlist(output.tokens)
        if flight.cancel_after_tokens < math.inf and flight.num_tokens >= flight.cancel_after_tokens:
            flight.cancel_s, flight.cancel_after_tokens = now + flight.delay_s, math.inf
            heapq.heappush(self._cancels, (flight.cancel_s, output.id))

    def _finish(self, finished: Finished, now: float) -> None:
        flight = self._in_flight.pop(finished.id)
        record, time = flight.record, now + flight.delay_s
        record.server_stats = ServerStats(*astuple(finished.stats))
        if record.ended_s is None and time > flight.cancel_s:  # its client left during the last step
            self._end(flight, "cancelled", flight.cancel_s)
        elif record.ended_s is None:
            self._end(flight, _OUTCOMES.get(finished.reason, "rejected"), time)
            if record.outcome == "ok":
                record.finish_reason = finished.reason
            else:
                record.code, record.error = finished.reason, finished.detail
        self._add_record(flight)

    def _end(self, flight: _InFlight, outcome: Outcome, time: float) -> None:
        flight.record.outcome, flight.record.ended_s = outcome, time
        if flight.request.stream.concurrency:
            time = max(time, flight.request.due_s + _MIN_RETRY_S)
        self._dispatcher.finish(flight.request, time, flight.history)

    def _add_record(self, flight: _InFlight) -> None:
        if not flight.request.measured:
            return
        record, step_ends = flight.record, flight.step_ends
        if step_ends:
            times = np.frombuffer(step_ends) + flight.delay_s if flight.delay_s else step_ends
            record.event_times = times.tobytes()
            record.event_tokens = flight.counts.tobytes() or _ONE_TOKEN * len(step_ends)
            record.output_tokens, record.first_answer_s = flight.num_tokens, step_ends[0] + flight.delay_s
        self._records.append(record)

    def _flush(self) -> None:
        now, steps = self._clock.now, self._steps.take_arrow_stream()
        self._on_batch(RecordBatch(now, self._records, in_flight=len(self._in_flight), heard_s=now, step_table=steps))
        self._records = []


@cache
def _prompt_generator() -> PromptGenerator:
    return PromptGenerator([array("i", [token]).tobytes() for token in ordinary_ids(VOCAB)], "simulated")
