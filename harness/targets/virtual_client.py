"""The client of a simulation: it turns a schedule into the engine's commands, and the engine's outputs into records."""

import heapq
import math
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, astuple, replace

from cbench.engine.core.outputs import Finished, Output, TokenOutput
from cbench.engine.core.prefix_tree import Ids
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.sim.fleet.events import Handover, Place
from cbench.engine.sim.fleet.executor import Times, VirtualClock
from cbench.engine.sim.fleet.step_log import StepColumns, StepLog
from cbench.engine.sim.machine import VOCAB, Machine
from cbench.harness.arrow import to_arrow, to_arrow_runs
from cbench.harness.results.records import FleetRecord, Outcome, Record, RecordBatch, ServerStats, record_for
from cbench.harness.targets.thinning import Thinning
from cbench.harness.workload.schedule.dispatch import Dispatcher, Shard, priming_requests
from cbench.harness.workload.schedule.pieces import pieces
from cbench.harness.workload.schedule.prompts import PromptGenerator, ordinary_ids
from cbench.harness.workload.schedule.request import WorkloadRequest
from cbench.harness.workload.schedule.schedule import Schedule

_RECORDS_PER_BATCH, _STEPS_PER_BATCH = 250, 10_000
_OUTCOMES: dict[str, Outcome] = {"stop": "ok", "length": "ok", "too_long": "error"}
_MIN_RETRY_S = 1e-3  # a rejection takes no virtual time, so a closed loop would repeat it for ever
_ONE_TOKEN = array("i", [1]).tobytes()


class _InFlight:
    """A request that the engine has not finished. Its client may have left already."""

    def __init__(self, request: WorkloadRequest, record: Record, tokens: Ids, delay_s: float) -> None:
        self.request, self.record = request, record
        self.tokens, self.prompt_tokens = tokens, len(tokens)  # the engine appends the output to the prompt
        self.delay_s = delay_s  # from the end of a step until the client has its tokens
        self.cancel_s = self.cancel_after_tokens = math.inf
        self.step_ends = array("d")
        self.counts = array("i")  # tokens in each output, if that can be more than one
        self.route: dict[str, Any] = {}  # its rank and its way through a prefill pool, for its record
        self.is_plain = True  # its tokens need only to be timed

    @property
    def num_tokens(self) -> int:
        return sum(self.counts) if self.counts else len(self.step_ends)

    def history(self) -> Ids:
        """What the next turn begins with. After a cancel, the engine may hold tokens that the client never got."""
        if (extras := self.request.stream.extras).reasoning:  # the answer alone, which no cache has in that place
            answer = max(self.num_tokens - extras.reasoning_tokens(self.record.asked_output_tokens), 0)
            return self.tokens[: self.prompt_tokens] + array("i", [1]) * answer
        needs_copy = self.record.outcome == "cancelled" or self.request.tree  # several forks may go on from it
        return self.tokens[: self.prompt_tokens + self.num_tokens] if needs_copy else self.tokens


class VirtualClient:
    def __init__(
        self,
        schedule: Schedule,
        machine: Machine,
        clock: VirtualClock,
        steps: StepLog,
        on_batch: Callable[[RecordBatch], None],
        thinning: Thinning,
        *,
        bulk: bool,
        traces_prefixes: bool,
    ) -> None:
        self._clock, self._steps, self._on_batch, self._thinning = clock, steps, on_batch, thinning
        options, is_padded = machine.options, machine.options.batching == "padded"
        self._profile, self._looks_up_drafts = machine.profile, options.speculate > options.assumed_drafts
        self._counts_tokens = bool(options.speculate) or is_padded  # an output may have several
        self._watches_tokens = self._looks_up_drafts or is_padded or not bulk
        self._dispatcher = Dispatcher(schedule)
        self._unprimed, self._start_s = priming_requests(schedule, Shard()), schedule.start_s
        self._traces_prefixes = traces_prefixes and thinning.traces_prefixes and schedule.shares_prefixes
        self._class_numbers = {stream.name: number for number, stream in enumerate(schedule.measured)}
        self._unmeasured: list[Record] = []
        self._cancels: list[tuple[float, int]] = []  # a heap of (time, request id)
        self._in_flight: dict[int, _InFlight] = {}
        self._num_submitted = 0
        self._records: list[Record] = []

    def next_due(self) -> float:
        """When the next command is due, as far as is known now."""
        arrival = self._start_s if self._unprimed else self._dispatcher.next_due
        return min(self._cancels[0][0], arrival) if self._cancels and self._in_flight else arrival

    def is_waiting(self) -> bool:
        return bool(self._in_flight)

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
        priming, self._unprimed = self._unprimed, []
        return list(map(self._submit, priming + self._dispatcher.pop_due(now)))

    def routed(self, request_id: int, place: Place) -> None:
        flight = self._in_flight[request_id]
        flight.record.replica, flight.route["rank"] = place

    def place_of(self, request_id: int) -> Place:
        flight = self._in_flight[request_id]
        return flight.record.replica, flight.route.get("rank")

    def handed_over(self, request_id: int, handover: Handover) -> None:
        self._in_flight[request_id].route |= asdict(handover)

    def receive(self, outputs: list[Output], now: float) -> None:
        in_flight = self._in_flight
        for output in outputs:
            if not isinstance(output, TokenOutput):
                self._finish(output, now)
            elif (flight := in_flight[output.id]).is_plain:
                flight.step_ends.append(now)
            elif now + flight.delay_s <= flight.cancel_s:
                self._add_tokens(flight, output, now)
        if len(self._records) >= _RECORDS_PER_BATCH or self._steps.num_steps >= _STEPS_PER_BATCH:
            self._flush()

    def receive_unwatched(self, request_id: int, times: Times, counts: list[int]) -> None:
        flight = self._in_flight[request_id]
        if not flight.is_plain:
            times = times[: bisect_right(times, flight.cancel_s, key=flight.delay_s.__add__)]
        flight.step_ends += times
        if self._counts_tokens:
            flight.counts.fromlist(counts[: len(times)] or [1] * len(times))

    def close(self, fleet: FleetRecord) -> None:
        now = self._clock.now
        unsent = [request for request in self._dispatcher.unsent(now) if request.measured]
        self._records += [replace(record_for(request), ended_s=now) for request in unsent]
        for flight in self._in_flight.values():
            flight.record.ended_s = flight.record.ended_s or now
            received = bisect_right(flight.step_ends, now)  # a replica may be a step ahead of the fleet
            del flight.step_ends[received:], flight.counts[received:]
            self._add_record(flight)
        self._flush(fleet)

    def _submit(self, request: WorkloadRequest) -> Submit:
        self._num_submitted += 1
        stream, request_id, sent_s = request.stream, self._num_submitted, request.due_s
        earlier: _InFlight | None = request.history
        request.history = None  # or a session would keep all its turns
        prompt = earlier.history() if earlier else array("i")
        record = record_for(request, len(prompt))
        is_private = request.turns == 1 and not (
            stream.prefix_tokens or stream.blocks or stream.segments or self._looks_up_drafts
        )
        if is_private:  # nothing reads its tokens, except to tell it from other requests
            prompt = array("i", [-request_id]) * max(request.prompt_tokens, 1)
        else:
            prompt.frombytes(_prompt_generator().new_tokens(request))
        record.begun_s = record.sent_s = sent_s
        record.prompt_tokens, record.counted_by = len(prompt), "server"
        if self._traces_prefixes:
            record.pieces = pieces(request, len(prompt))
        flight = self._in_flight[request_id] = _InFlight(request, record, prompt, self._profile.delay_s(len(prompt)))
        flight.is_plain, unwatched = not self._counts_tokens, record.asked_output_tokens
        if request.cancels:
            flight.cancel_after_tokens, flight.is_plain = stream.cancel_after_tokens or math.inf, False
            unwatched = int(min(unwatched, flight.cancel_after_tokens - 1))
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
            is_private=is_private,
            unwatched_tokens=0 if self._watches_tokens else unwatched,
            session=None if record.session is None else record.session << 10 | self._class_numbers[stream.name],
            is_preload=bool(request.primed_tokens),
        )

    def _add_tokens(self, flight: _InFlight, output: TokenOutput, now: float) -> None:
        flight.step_ends.append(now)
        if self._counts_tokens:
            flight.counts.append(len(output.tokens))
        if flight.cancel_after_tokens < math.inf and flight.num_tokens >= flight.cancel_after_tokens:
            flight.cancel_s, flight.cancel_after_tokens = now + flight.delay_s, math.inf
            heapq.heappush(self._cancels, (flight.cancel_s, output.id))

    def _finish(self, finished: Finished, now: float) -> None:
        flight = self._in_flight.pop(finished.id)
        record, time = flight.record, now + flight.delay_s
        record.server_stats = ServerStats(*astuple(finished.stats), **flight.route)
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
        if flight.request.primed_tokens:  # the dispatcher knows nothing of it
            return
        if flight.request.stream.concurrency:
            time = max(time, flight.request.due_s + _MIN_RETRY_S)
        self._dispatcher.finish(flight.request, time, flight)

    def _add_record(self, flight: _InFlight) -> None:
        record, step_ends = flight.record, flight.step_ends
        if not flight.request.measured:
            record.output_tokens = flight.num_tokens
            self._unmeasured += [record] if record.pieces else []
            return
        if step_ends:
            times = np.frombuffer(step_ends) + flight.delay_s if flight.delay_s else step_ends
            record.event_times = times.tobytes()
            record.event_tokens = flight.counts.tobytes() or _ONE_TOKEN * len(step_ends)
            record.output_tokens, event = flight.num_tokens, 0
            if (extras := flight.request.stream.extras).reasoning:
                tokens = extras.reasoning_tokens(record.asked_output_tokens)
                event = int(np.cumsum(flight.counts).searchsorted(tokens, "right")) if flight.counts else tokens
            record.first_answer_s = step_ends[event] + flight.delay_s if event < len(step_ends) else None
            if self._thinning.whole_share < 1:
                self._thinning.apply(record)
        self._records.append(record)

    def _flush(self, fleet: FleetRecord | None = None) -> None:
        now, steps = self._clock.now, _as_arrow_stream(self._steps.take())
        batch = RecordBatch(now, self._records, in_flight=len(self._in_flight), heard_s=now, step_table=steps)
        batch.fleet = fleet
        batch.unmeasured, self._records, self._unmeasured = self._unmeasured, [], []
        self._on_batch(batch)


def _as_arrow_stream(steps: StepColumns | None) -> bytes:
    if steps is None or not len(steps.run_ends):
        return b""
    run_ends, columns, varying = steps
    arrays = [
        to_arrow(values) if name in varying else to_arrow_runs(run_ends, values) for name, values in columns.items()
    ]
    table, sink = pa.RecordBatch.from_arrays(arrays, list(columns)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_batch(table)
    return sink.getvalue().to_pybytes()


@cache
def _prompt_generator() -> PromptGenerator:
    return PromptGenerator(
        [array("i", [token]).tobytes() for token in ordinary_ids(VOCAB)], "simulated", array("i", [0]).tobytes()
    )
