"""Any server that is reached over HTTP, including the bundled one."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from threading import Event
from typing import Any

import msgspec

from cbench.engine.core.description import EngineDescription
from cbench.harness.client.http.address import is_loopback
from cbench.harness.client.load.driver import Job
from cbench.harness.client.load.ray_worker import RayWorker, ray_nodes
from cbench.harness.client.load.worker import LocalWorker
from cbench.harness.client.load.worker_pool import WorkerPool, max_workers, spare_cores, workers_needed
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.apis import ADAPTERS
from cbench.harness.client.protocol.bodies import RequestFormat
from cbench.harness.client.protocol.response import is_buffered
from cbench.harness.client.server.detect import check_cache_reset, detect_server, refuses_connections, reset_cache
from cbench.harness.client.server.monitor import Monitor
from cbench.harness.client.server.trial import Negotiated, negotiate, send_trial
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import listed, pluralize, seconds
from cbench.harness.results.config import ClientConfig, TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import BROKEN, UNREACHABLE, RecordBatch
from cbench.harness.targets.base import Log, TargetWords
from cbench.harness.targets.engine_options import engine_config
from cbench.harness.targets.host import CpuUsage, busy_gpu_warnings, hardware
from cbench.harness.tokenizer import count_tokens, load_tokenizer
from cbench.harness.workload.schedule.schedule import Schedule

_MIN_SILENCE_S = 30.0
_MAX_DRAIN_S = 120.0


class Endpoint:
    simulated = False
    words: TargetWords | None = None

    def __init__(self, urls: Sequence[str], options: ClientOptions, log: Log) -> None:
        self._options, self._log = options, log
        self.server = detect_server(options.addresses(urls), options)
        if options.reset_cache:
            check_cache_reset(self.server)
        self.engine: EngineDescription | None = None  # only a cbench server describes itself
        with suppress(msgspec.DecodeError):
            self.engine = msgspec.json.decode(self.server.engine_info or b"", type=EngineDescription)
        self.max_workers = options.workers or (ray_nodes(options.ray) if options.ray else spare_cores())
        self._negotiated: Negotiated | None = None
        self._warnings: list[RunWarning] = []
        self._asks_lengths = True  # some request is to be given its full length
        self._models: str | None = None  # those that the workload names, if every request names one
        self._num_workers: int | None = None
        self._clock_offsets_ms: list[float] | None = None

    def prepare(self, schedule: Schedule) -> None:
        max_context, prompts = self.server.max_context, schedule.input_tokens()
        outputs = schedule.lengths()[1] * (self.server.addresses[0].api != "embeddings")
        too_long = int((prompts + outputs > max_context).sum()) if max_context else 0
        if too_long:
            self._log(
                f"{too_long:,} of {pluralize(len(prompts), 'request')} exceed the context of {max_context:,} tokens."
            )
        if self._negotiated is None:
            self._negotiated = self._negotiate(schedule)
        is_asked = self._format.always_ignores_eos or not all(stream.ends_itself for stream in schedule.streams)
        self._asks_lengths = is_asked and self._format.api != "embeddings"
        names = list(dict.fromkeys(model for stream in schedule.measured for model in stream.models))
        is_named = all(s.extras.models or (s.verbatim and all(r.model for r in s.verbatim)) for s in schedule.measured)
        self._models = None
        if is_named and "model" not in self._options.extra_body:
            self._models = names[0] if len(names) == 1 else pluralize(len(names), "model")
        workers, limit = self._options.workers, max_workers(schedule)
        if workers and limit and workers > limit:
            raise BadInput(f"--workers {workers} is more than the workload's concurrency; use {limit} or fewer")

    def run(self, schedule: Schedule, salt: str, on_batch: Callable[[RecordBatch], None], stop: Event) -> None:
        if self._options.reset_cache:
            reset_cache(self.server)
        self._warnings += self._request_warnings(schedule)
        self._prime(schedule, salt, on_batch, stop)
        completed = sent = 0
        is_bundled = self.config().kind == "bundled"

        def count_and_deliver(batch: RecordBatch) -> None:
            nonlocal completed, sent
            completed += sum(record.outcome == "ok" for record in batch.records)
            sent += sum(1 + record.resent for record in batch.records)
            if is_bundled:  # nothing stands between it and the client, so a burst is the engine's own
                for record in batch.records:
                    record.buffered = False
            on_batch(batch)

        pool = self._start_workers(schedule, salt)
        try:
            monitor = Monitor(self.server)
            addresses = [*self.server.addresses, *(url.address for url in self.server.metrics_urls)]
            cpu_usage = CpuUsage({address.port for address in addresses if is_loopback(address.host)})
            monitor.start(pool.start())
            try:
                failure = self._follow(pool, monitor, count_and_deliver, stop)
            finally:
                monitor.stop()
            if failure is None:
                self._warnings += monitor.finish(completed, None if schedule.start_s < 0 or pool.failure else sent)
            while not monitor.batches.empty():
                on_batch(monitor.batches.get())
        finally:
            pool.close()
        self._warnings += [*cpu_usage.warnings(), *self._engine_warnings()]
        if failure or pool.failure:
            raise CbenchError(failure or pool.failure)

    def _prime(self, schedule: Schedule, salt: str, on_batch: Callable[[RecordBatch], None], stop: Event) -> None:
        """Sends the contexts of the sessions that are under way at a steady start, so that the server caches them."""
        sizes = [tokens for stream in schedule.streams if stream.under_way for tokens in stream.under_way.primed_tokens]
        if not sizes:
            return
        self._log(
            f"Warming the server's cache with {pluralize(len(sizes), 'context')} of {sum(sizes):,} tokens in all."
        )

        def deliver(batch: RecordBatch) -> None:
            for record in batch.unmeasured:
                record.sent_s = record.ended_s = schedule.start_s
            on_batch(RecordBatch(schedule.start_s, unmeasured=batch.unmeasured))

        pool = self._start_workers(replace(schedule, only_primes=True), salt)
        try:
            pool.start()
            failure = self._follow(pool, Monitor(self.server), deliver, stop)
        finally:
            pool.close()
        if failure or pool.failure:
            raise CbenchError(failure or pool.failure)

    def wait_until_idle(self) -> None:
        """A small request finishes only after the queue ahead of it has been served."""
        assert self._negotiated
        monitor, deadline = Monitor(self.server), time.monotonic() + _MAX_DRAIN_S
        output_tokens = self._negotiated.trial.record.asked_output_tokens or 1
        for address in self.server.addresses:
            send_trial(address, replace(self._format, timeout_s=_MAX_DRAIN_S), 8, output_tokens)
        while any(sample.get("running") or sample.get("waiting") for sample in monitor.scrape_all()):
            if time.monotonic() > deadline:
                self._warnings.append(RunWarning("server_not_idle", "The server was still busy when this run began."))
                break
            time.sleep(0.2)

    def config(self) -> TargetConfig:
        assert self._negotiated
        server, request_format, options = self.server, self._format, self._options
        redact = server.addresses[0].redact
        model = self._models or options.model or (server.model and redact(server.model))
        config = TargetConfig(model=model, runtime={"server": server.dialect.name})
        if self.engine:
            config = engine_config(self.engine)
        config.urls = list(map(str, server.addresses))
        config.client = ClientConfig(
            api=request_format.api,
            dialect=request_format.dialect.name,
            prompts="token ids" if request_format.token_ids else "text",
            ignore_eos=bool(options.extra_body.get("ignore_eos", request_format.ignore_eos and self._asks_lengths)),
            timeout_s=request_format.timeout_s,
            extra_body={  # a string may be a secret
                name: value if isinstance(value, int | float | None) else "…"
                for name, value in options.extra_body.items()
            },
            cache_reset=options.reset_cache,
            hardware=hardware(),
            workers=self._num_workers,
            clock_offsets_ms=self._clock_offsets_ms,
            proxy=server.addresses[0].proxy_name,
            metrics_urls=list(map(str, server.metrics_urls)) if options.metrics_urls else None,
            has_tokenizer=not request_format.token_ids and bool(self._tokenizer),
            template_tokens=self._negotiated.template_tokens,
        )
        return config

    def take_warnings(self) -> list[RunWarning]:
        warnings, self._warnings = self._warnings, []
        return list(dict.fromkeys(warnings))

    def server_log(self) -> str:
        return ""

    def failure(self) -> str | None:
        """For a server that we started: why it has exited, if it has."""
        return None

    @property
    def _format(self) -> RequestFormat:
        assert self._negotiated, "prepare() comes first"
        return self._negotiated.request_format

    @cached_property
    def _tokenizer(self) -> Any:
        name = self._options.tokenizer or self.server.model
        return load_tokenizer(name, download=bool(self._options.tokenizer)) if name else None

    def _negotiate(self, schedule: Schedule) -> Negotiated:
        negotiated = negotiate(self.server, self._options, schedule, lambda: self._tokenizer)
        chosen, preferred = negotiated.request_format, negotiated.preferred
        if negotiated.trial.record.outcome != "ok":
            self._log(f"The trial request failed, and the run goes on: {negotiated.trial.message}")
        if chosen.dialect != preferred.dialect or chosen.ignore_eos != preferred.ignore_eos:
            ignore_eos = "" if chosen.ignore_eos else ", without ignore_eos"
            self._log(f"The server refused some fields, so requests use the {chosen.dialect.name} dialect{ignore_eos}.")
        return negotiated

    def _start_workers(self, schedule: Schedule, salt: str) -> WorkerPool:
        ray, job = self._options.ray, Job(schedule, self.server.addresses, self._format, salt)
        size = self.max_workers if self._options.workers or ray else workers_needed(schedule)
        self._num_workers = size = min(size, max_workers(schedule) or size)
        if not ray:
            return WorkerPool(job, size, LocalWorker, lead_s=0.02)
        pool = WorkerPool(job, size, partial(RayWorker, ray), lead_s=0.5)
        self._clock_offsets_ms = [round(worker.clock_offset_s * 1e3, 3) for worker in pool.workers]
        return pool

    def _follow(
        self, pool: WorkerPool, monitor: Monitor, on_batch: Callable[[RecordBatch], None], stop: Event
    ) -> str | None:
        """Delivers batches until the workers end. Returns the server's failure, if it failed."""
        max_silence_s = max(self._format.timeout_s * 0.99, _MIN_SILENCE_S)
        failure, is_stopping = None, False
        silent_since_s = -math.inf  # silence counts only while a request is in flight
        connection_failed, last_check = False, -math.inf
        for batch in pool.batches():
            while not monitor.batches.empty():
                on_batch(monitor.batches.get())
            if batch:
                self._count_with_tokenizer(batch)
                on_batch(batch)
                connection_failed |= any(record.code in (UNREACHABLE, BROKEN) for record in batch.records)
                silent_since_s = max(silent_since_s, (batch.heard_s or 0) if batch.in_flight else batch.now_s)
                if batch.now_s - silent_since_s > max_silence_s:
                    failure = failure or f"the server has sent nothing for {seconds(max_silence_s)}, and seems to hang"
            failure = failure or self.failure()
            if connection_failed and not failure and time.monotonic() - last_check > 1:
                failure, connection_failed, last_check = self._death(), False, time.monotonic()
            if (failure or stop.is_set()) and not is_stopping:
                pool.stop()
                is_stopping = True
        failure = failure or self.failure()
        if not failure and (connection_failed or last_check > 0):
            return self._death()
        return failure

    def _death(self) -> str | None:
        if all(map(refuses_connections, self.server.addresses)):
            return self.failure() or f"the server at {self.server.addresses[0]} has died: it refuses connections"
        return None

    def _count_with_tokenizer(self, batch: RecordBatch) -> None:
        uncounted = [record for record in batch.records if record.text is not None]
        if not uncounted:
            return
        counts = count_tokens(self._tokenizer, [record.text or "" for record in uncounted])
        for record, count in zip(uncounted, counts, strict=True):
            record.text = None
            if count:
                record.output_tokens, record.counted_by = count, "tokenizer"
                record.buffered |= record.outcome == "ok" and is_buffered(record)

    def _request_warnings(self, schedule: Schedule) -> Iterator[RunWarning]:
        """For the parts of the workload that may not reach the server, or have no effect there."""
        dialect, adapter = self._format.dialect, ADAPTERS[self._format.api]
        has_priorities = any(stream.priority for stream in schedule.streams)
        sends_priority = dialect.priority and adapter.takes_priority and "priority" not in self._format.extra_body
        unsent = {
            "priority": has_priorities and not sends_priority,
            "deadline": any(stream.deadline_s for stream in schedule.streams) and dialect.name != "cbench",
        }
        names = " or ".join(name for name, is_unsent in unsent.items() if is_unsent)
        if names:
            yield RunWarning("field_not_sent", f"This server takes no {names}, so the workload's was not sent.")
        if has_priorities and sends_priority and dialect.priority_flag:
            message = f"Priorities were sent, but have no effect unless the server runs with {dialect.priority_flag}."
            yield RunWarning("priority_needs_flag", message)
        if self._negotiated and (ignored := self._negotiated.ignored):
            message = (
                f"In a trial request, the server ignored {' and '.join(ignored)}, so these results may lack that cost. "
                "Check its chat template and its flags, or try another --api."
            )
            yield RunWarning("field_ignored", message)
        if self._negotiated and (unlisted := self._negotiated.unlisted):
            message = (
                f"The server does not list {listed(unlisted)}, but accepts the name. "
                "It may be serving its default model instead."
            )
            yield RunWarning("model_not_listed", message)
        rows = (row for stream in schedule.measured for row in stream.verbatim or ())
        if other := next((row.apis[0] for row in rows if self._format.api not in row.apis), None):
            message = f"Rows that are written for the {other} API were sent to the {self._format.api} API; check --api."
            yield RunWarning("other_api", message)
        if schedule.has_conversations and not adapter.has_roles:
            message = f"Conversations were sent to the {self._format.api} API as plain text, without their roles."
            yield RunWarning("conversations_flattened", message)

    def _engine_warnings(self) -> Iterator[RunWarning]:
        runtime = self.engine.runtime if self.engine else {}
        if runtime.get("gpu_uuid"):
            yield from busy_gpu_warnings(runtime["gpu_uuid"])
        if runtime.get("fallback"):
            message = f"The engine's fast path was not available, so it ran slowly in torch: {runtime['fallback']}"
            yield RunWarning("eager_fallback", message)
