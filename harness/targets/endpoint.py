"""Any server that is reached over HTTP, the bundled one included."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from threading import Event
from typing import Any

from cbench.harness.client.address import is_loopback
from cbench.harness.client.bodies import RequestForm
from cbench.harness.client.detect import detect_server, dialect_named, refuses_connections, reset_cache
from cbench.harness.client.driver import Job
from cbench.harness.client.monitor import Monitor
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.ray_worker import RayWorker, ray_nodes
from cbench.harness.client.tokenizer import count_tokens, load_tokenizer
from cbench.harness.client.trial import choose_form, send_one
from cbench.harness.client.worker import LocalWorker
from cbench.harness.client.worker_pool import WorkerPool, max_workers, spare_cores, workers_needed
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import pluralize, seconds
from cbench.harness.results.config import ClientConfig, TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import BROKEN, UNREACHABLE, RecordBatch
from cbench.harness.targets.base import Log
from cbench.harness.targets.engine_options import engine_config
from cbench.harness.targets.forms import candidate_forms
from cbench.harness.targets.host import Neighbours, gpu_neighbours, hardware
from cbench.harness.workload.schedule.schedule import Schedule

_MIN_SILENCE_S = 30.0
_MAX_SETTLE_S = 120.0


class Endpoint:
    simulated = False

    def __init__(self, urls: Sequence[str], options: ClientOptions, log: Log) -> None:
        self._options, self._log = options, log
        dialect = dialect_named(options.dialect) if options.dialect else None
        self.server = detect_server(options.addresses(urls), options.model, dialect)
        self.max_workers = options.workers or (ray_nodes(options.ray) if options.ray else spare_cores())
        self._form: RequestForm | None = None
        self._notices: list[RunWarning] = []
        self._worker_facts: dict[str, Any] = {}

    def prepare(self, schedule: Schedule) -> None:
        server, (prompts, outputs) = self.server, schedule.lengths()
        if server.max_context and (too_long := int((prompts + outputs > server.max_context).sum())):
            share = f"{too_long:,} of {pluralize(len(prompts), 'request')}"
            self._log(f"{share} exceed the context of {server.max_context:,} tokens.")
        if self._form is None:
            self._form = self._choose_form(schedule, int(prompts.min()))
        if self._options.workers and self._options.workers > (most := max_workers(schedule)):
            raise BadInput(
                f"--workers {self._options.workers} is more than the workload's concurrency; use {most} or fewer"
            )

    def run(self, schedule: Schedule, salt: str, on_batch: Callable[[RecordBatch], None], stop: Event) -> None:
        options, addresses = self._options, self.server.addresses
        assert self._form
        if options.reset_cache:
            reset_cache(self.server)
        self._note_unsent_fields(schedule)
        size = int(
            min(
                self.max_workers if options.workers or options.ray else workers_needed(schedule),
                max_workers(schedule),
            )
        )
        hire = partial(RayWorker, options.ray) if options.ray else LocalWorker
        pool = WorkerPool(Job(schedule, addresses, self._form, salt), size, hire, 0.5 if options.ray else 0.02)
        try:
            offsets = [round(worker.clock_offset_s * 1e3, 3) for worker in pool.workers] if options.ray else None
            self._worker_facts = {"workers": size, "clock_offsets_ms": offsets}
            monitor, neighbours = Monitor(self.server), Neighbours({a.port for a in addresses if is_loopback(a.host)})
            monitor.start(pool.start())
            failure = None
            try:
                failure = self._follow(pool, monitor, on_batch, stop)
            finally:
                monitor.finish(last_reading=failure is None)
            while not monitor.batches.empty():
                on_batch(monitor.batches.get())
        finally:
            pool.close()
        self._notices += neighbours.notices() + self._engine_notices(monitor)
        if failure := failure or next(iter(pool.lost), None):
            raise CbenchError(failure)

    def wait_until_idle(self) -> None:
        """A small request gets through once the queue before it has."""
        assert self._form
        monitor, deadline = Monitor(self.server), time.monotonic() + _MAX_SETTLE_S
        for address in self.server.addresses:
            send_one(address, replace(self._form, timeout_s=_MAX_SETTLE_S), 8, 1)
        while any(sample.get("running") or sample.get("waiting") for sample in monitor.read_samples()):
            if time.monotonic() > deadline:
                self._notices.append(RunWarning("server_not_idle", "The server was still busy when this run began."))
                break
            time.sleep(0.2)

    def config(self) -> TargetConfig:
        server, form = self.server, self._form
        assert form
        config = TargetConfig(model=server.model, runtime={"server": server.dialect.name})
        if server.engine:
            config = engine_config(server.engine)
        config.urls = list(map(str, server.addresses))
        config.client = ClientConfig(
            api=form.api,
            dialect=form.dialect.name,
            prompts="token ids" if form.token_ids else "text",
            ignore_eos=form.ignore_eos,
            timeout_s=form.timeout_s,
            # Names alone, and numbers: a text may be a secret.
            extra_body={k: v if isinstance(v, int | float | None) else "…" for k, v in form.extra_body.items()},
            cache_reset=self._options.reset_cache,
            hardware=hardware(),
            **self._worker_facts,
        )
        return config

    def take_warnings(self) -> list[RunWarning]:
        notices, self._notices = self._notices, []
        return list(dict.fromkeys(notices))

    def server_log(self) -> str:
        return ""

    def failure(self) -> str | None:
        """For a server that we started: why it has ended, if it has."""
        return None

    def _follow(
        self, pool: WorkerPool, monitor: Monitor, on_batch: Callable[[RecordBatch], None], stop: Event
    ) -> str | None:
        """Passes batches on until the workers end. Gives the server's failure, if there was one."""
        assert self._form
        failure, heard_s, checked = None, -math.inf, -math.inf
        most_silence_s, is_stopping, is_suspect = max(self._form.timeout_s * 0.99, _MIN_SILENCE_S), False, False
        idle_s = -math.inf  # silence counts only while something is in flight
        for batch in pool.batches():
            while not monitor.batches.empty():
                on_batch(monitor.batches.get())
            if batch:
                self._count_texts(batch)
                on_batch(batch)
                is_suspect |= any(record.code in (UNREACHABLE, BROKEN) for record in batch.records)
                heard_s, idle_s = max(heard_s, batch.heard_s or 0), idle_s if batch.in_flight else batch.now_s
                if batch.now_s - max(heard_s, idle_s) > most_silence_s:
                    failure = failure or f"the server has sent nothing for {seconds(most_silence_s)}, and seems to hang"
            failure = failure or self.failure()
            if is_suspect and not failure and time.monotonic() - checked > 1:
                failure, is_suspect, checked = self._death(), False, time.monotonic()
            if (failure or stop.is_set()) and not is_stopping:
                pool.stop()
                is_stopping = True
        return failure or self.failure() or (self._death() if is_suspect or checked > 0 else None)

    def _death(self) -> str | None:
        if all(map(refuses_connections, self.server.addresses)):
            return self.failure() or f"the server at {self.server.addresses[0]} has died: it refuses connections"
        return None

    def _count_texts(self, batch: RecordBatch) -> None:
        if uncounted := [record for record in batch.records if record.text is not None]:
            counts = count_tokens(self._tokenizer, [record.text or "" for record in uncounted])
            for record, count in zip(uncounted, counts, strict=True):
                record.text = None
                if count:
                    record.output_tokens, record.counted_by = count, "tokenizer"

    @cached_property
    def _tokenizer(self) -> Any:
        name = self._options.tokenizer or self.server.model
        return name and load_tokenizer(name, download=bool(self._options.tokenizer))

    def _choose_form(self, schedule: Schedule, prompt_tokens: int) -> RequestForm:
        candidates = partial(candidate_forms, self.server, self._options, schedule, lambda: self._tokenizer)
        wanted = next(candidates())
        form, trial = choose_form(self.server, candidates(), prompt_tokens)
        if trial.outcome != "ok":
            self._log(f"The trial request failed, and the run goes on: {trial.error}")
        if form.dialect != wanted.dialect or form.ignore_eos != wanted.ignore_eos:
            self._log(
                f"The server refused some fields, so requests take the {form.dialect.name} form, without ignore_eos."
            )
        return replace(form, keep_text=trial.counted_by == "events" and bool(self._tokenizer))

    def _note_unsent_fields(self, schedule: Schedule) -> None:
        assert self._form
        unsent = {
            "priority": any(s.priority for s in schedule.streams) and not self._form.dialect.priority,
            "deadline": any(s.deadline_s for s in schedule.streams) and not self.server.engine,
        }
        if names := " or ".join(name for name, applies in unsent.items() if applies):
            self._notices.append(
                RunWarning("field_not_sent", f"This server takes no {names}, so the workload's was not sent.")
            )

    def _engine_notices(self, monitor: Monitor) -> list[RunWarning]:
        runtime = self.server.engine["runtime"] if self.server.engine else {}
        notices = gpu_neighbours(runtime["gpu_uuid"]) if runtime.get("gpu_uuid") else []
        if runtime.get("fallback"):
            notices.append(
                RunWarning(
                    "eager_fallback", f"The CUDA fast path failed, so the engine ran slowly: {runtime['fallback']}"
                )
            )
        if monitor.lost_steps:
            notices.append(
                RunWarning("steps_lost", f"{pluralize(monitor.lost_steps, 'step')} are missing from the step log.")
            )
        return notices
