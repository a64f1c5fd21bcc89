"""Sends one shard of a schedule at its absolute times, on one event loop."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from msgspec.structs import replace

from cbench.harness.client.http.address import Address
from cbench.harness.client.http.connection import ConnectionPool
from cbench.harness.client.load.exchange import Exchange, ExchangeContext
from cbench.harness.client.protocol.apis import ADAPTERS
from cbench.harness.client.protocol.bodies import BodyBuilder, History, Prompt, RequestFormat
from cbench.harness.results.records import Record, RecordBatch, record_for
from cbench.harness.workload.requests import ROUTES
from cbench.harness.workload.schedule.dispatch import Dispatcher, Shard
from cbench.harness.workload.schedule.pieces import pieces
from cbench.harness.workload.schedule.request import WorkloadRequest
from cbench.harness.workload.schedule.schedule import Schedule

_TICK_S = 0.02  # how often the lag of the event loop and of its reads is sampled
_TICKS_PER_BATCH = 5
_MAX_SENDS_PER_TURN = 32  # then the event loop gets to read
_SESSION_HEADERS = ("X-Session-ID", "X-SMG-Routing-Key")  # by which vLLM's router and SGLang's keep a session together


@dataclass(frozen=True)
class Job:
    schedule: Schedule
    addresses: list[Address]
    request_format: RequestFormat
    salt: str
    shard: Shard = field(default_factory=Shard)


class Driver:
    def __init__(self, job: Job, emit: Callable[[RecordBatch], None]) -> None:
        self._job, self._emit = job, emit
        self._dispatcher = Dispatcher(job.schedule, job.shard)
        self._bodies = BodyBuilder(job.request_format, job.schedule, job.salt)
        self._pools = [ConnectionPool(address) for address in job.addresses]
        self._heads = [
            address.post_head(address.api_path + ROUTES[job.request_format.api]) for address in job.addresses
        ]
        self._stream_numbers = {id(stream): number for number, stream in enumerate(job.schedule.streams)}
        self._shares_prefixes, streams = job.schedule.shares_prefixes, job.schedule.streams
        # A log's turns are shared among the workers one by one, and a worker has only its own responses.
        self._repeats_responses = {
            stream.name
            for stream in streams
            if stream.segments
            and stream.segments.repeats_responses
            and (job.shard.total == 1 or not stream.session_labels)
        }
        self._loop = asyncio.get_running_loop()
        response_type = ADAPTERS[job.request_format.api].response_type
        self._context = ExchangeContext(self._loop, 0.0, job.request_format.timeout_s, response_type, self._on_end)
        self._in_flight: dict[Exchange, Prompt | None] = {}  # with its prompt, if a later turn needs that
        self._unreported: set[Exchange] = set()
        self._batch = RecordBatch(0.0)
        self._timer: asyncio.Handle | None = None
        self._timer_due = math.inf
        self._stopped = asyncio.Event()
        self.last_exchange: Exchange | None = None
        for address in job.addresses:
            address.redact("")  # compiles the pattern, which would otherwise stall the loop at the first error

    async def run(self, origin: float) -> None:
        self._context.origin = origin
        self._context.last_received = monotonic()
        ticker = asyncio.create_task(self._tick())
        try:
            self._send_due()
            await self._stopped.wait()
            unsent = self._dispatcher.unsent(self._now())
            for exchange in list(self._in_flight):
                exchange.end("unfinished")
            self._batch.records += [replace(record_for(r), ended_s=self._now()) for r in unsent if r.measured]
            self._flush()
        finally:
            ticker.cancel()
            for pool in self._pools:
                pool.close()

    def stop(self) -> None:
        self._stopped.set()

    def _now(self) -> float:
        return monotonic() - self._context.origin

    def _send_due(self) -> None:
        self._timer_due = math.inf
        if not self._stopped.is_set():
            for request in self._dispatcher.pop_due(self._now(), _MAX_SENDS_PER_TURN):
                self._send(request)
            self._schedule_next_send()

    def _schedule_next_send(self) -> None:
        due = self._dispatcher.next_due
        if self._dispatcher.done:
            self._stopped.set()
        elif due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            # uvloop rounds timers to whole milliseconds, so the last half millisecond is a busy wait.
            self._timer, self._timer_due = self._loop.call_later(max(due - self._now(), 0), self._send_due), due

    def _send(self, request: WorkloadRequest) -> None:
        record = self._record_for(request)
        record.begun_s = self._now()
        number = self._stream_numbers[id(request.stream)]
        session = request.session if record.session is None else record.session
        record.replica = replica = (session + number) % len(self._pools)
        record.request_id = f"{self._job.salt}-{number}-{request.index}"
        prompt = self._bodies.prompt(request)
        body = self._bodies.body(request, prompt)
        fields = f"X-Request-Id: {record.request_id}\r\nContent-Length: {sum(map(len, body))}\r\n"
        if record.session is not None:
            fields += "".join(f"{name}: {self._job.salt}-{number}-{session}\r\n" for name in _SESSION_HEADERS)
        parts = [self._heads[replica], f"{fields}\r\n".encode(), *body]
        exchange = Exchange(self._context, self._pools[replica], request, record, parts)
        self._in_flight[exchange] = prompt if request.has_heir else None
        self._unreported.add(exchange)
        exchange.begin()

    def _record_for(self, request: WorkloadRequest) -> Record:
        stream, request_format = request.stream, self._job.request_format
        record = record_for(request, request.history.tokens if request.history else 0)
        if stream.extras.tools or stream.extras.image_sizes:  # only the server knows how many tokens they add
            record.asked_prompt_tokens = None
        if stream.add_chat_template and record.asked_prompt_tokens and request.begins_context:
            record.asked_prompt_tokens += request_format.template_tokens * stream.extras.batch_size
        if stream.verbatim:
            record.asked_output_tokens = request.max_tokens or 0
        if request_format.api == "embeddings":
            record.asked_output_tokens = 0
        if "model" in request_format.extra_body:
            record.model = None
        return record

    def _on_end(self, exchange: Exchange) -> None:
        request, record, request_format = exchange.request, exchange.record, self._job.request_format
        prompt = self._in_flight.pop(exchange)
        self._unreported.discard(exchange)
        self.last_exchange = exchange
        if request_format.keep_text and record.counted_by == "events":
            record.text = exchange.response.text.decode(errors="replace")
        if request_format.token_ids and record.prompt_tokens is None:
            record.prompt_tokens = record.asked_prompt_tokens
        if self._shares_prefixes:
            record.pieces = pieces(request, request.prefix_tokens + request.prompt_tokens)
        if request.measured:
            self._batch.records.append(record)
        elif record.pieces:
            self._batch.unmeasured.append(record)
        if request.stream.name in self._repeats_responses and record.output_tokens == request.output_tokens:
            self._bodies.keep_response(request, exchange.response)
        history = None
        if prompt is not None:
            tokens = (record.asked_prompt_tokens or 0) + exchange.response.answer_tokens(record)
            history = History(self._bodies.with_response(prompt, exchange.response), tokens)
        assert record.ended_s is not None
        self._dispatcher.finish(request, record.ended_s, history)
        self._schedule_next_send()

    async def _tick(self) -> None:
        while True:
            for _ in range(_TICKS_PER_BATCH):
                due = monotonic() + _TICK_S
                await asyncio.sleep(_TICK_S)
                read_lags = [pool.reader.take_lag_s() for pool in self._pools if pool.reader]
                self._batch.loop_lag_s.append(max(monotonic() - due, 0, *read_lags))
            for pool in self._pools:
                pool.close_idle(monotonic())
            self._flush()

    def _flush(self) -> None:
        batch, self._batch = self._batch, RecordBatch(0.0)
        batch.begun = [replace(exchange.record) for exchange in self._unreported if exchange.request.measured]
        self._unreported.clear()
        batch.now_s, batch.in_flight = self._now(), len(self._in_flight)
        batch.heard_s = self._context.last_received - self._context.origin
        self._emit(batch)
