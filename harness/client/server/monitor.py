"""Polls the server during a run, for its metrics and its step log.

They are kept only if they describe the replicas that served the run: each URL must be answered by one process
throughout, and those processes must have counted the run's requests.
"""

import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from cbench.harness.client.http.fetch import fetch
from cbench.harness.client.server.detect import Server
from cbench.harness.client.server.server_metrics import is_same_process, scrape
from cbench.harness.formatting import pluralize
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import RecordBatch, ServerStats

_INTERVAL_S = 0.5
_MIN_COUNTED_SHARE, _MAX_COUNTED_SHARE = 0.9, 1.2
_NAME_THE_REPLICAS = "Give --metrics-url for each replica."


class _StepPage(msgspec.Struct):
    cursor: int
    lost: int
    now_s: float
    steps: dict[str, Sequence[Any]]
    cancelled: dict[str, ServerStats]


class Monitor:
    def __init__(self, server: Server) -> None:
        """Takes the first samples, which are the baseline of the server's counters."""
        self.batches: queue.SimpleQueue[RecordBatch] = queue.SimpleQueue()
        self._server = server
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._origin = 0.0
        self._first: dict[int, dict[str, float]] = {}  # by replica
        self._latest: dict[int, dict[str, float]] = {}
        self._process_changed = False
        self._step_cursor: int | None = None
        self._clock_offset_s, self._lost_steps = 0.0, 0
        if server.engine_info and len(server.addresses) == 1:
            self._find_end_of_step_log()
        self._baseline = self.scrape_all()

    def start(self, origin: float) -> None:
        self._origin = origin
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def finish(self, completed: int, sent: int | None) -> list[RunWarning]:
        """Takes the last samples, and checks them against the run. `sent` is None if a warm-up makes it unknown."""
        self.stop()
        self._thread.join()
        self._read()
        if self._counted_too_few(completed):  # a counter may rise just after the response ends
            time.sleep(_INTERVAL_S)
            self._read()
        warnings = self._attribution_warnings(completed, sent)
        if self._server.metrics_error:
            message = f"The server's metrics could not be read: {self._server.metrics_error}."
            warnings.append(RunWarning("engine_metrics_unreadable", message))
        if self._lost_steps:
            message = f"The step log is missing {pluralize(self._lost_steps, 'step')}."
            warnings.append(RunWarning("steps_lost", message))
        return warnings

    def scrape_all(self) -> list[dict[str, float]]:
        samples = []
        for replica, url in enumerate(self._server.metrics_urls):
            try:
                metrics = scrape(url, self._server.model)
            except OSError:
                continue
            self._process_changed |= not is_same_process(self._latest.get(replica, metrics), metrics)
            self._first.setdefault(replica, metrics)
            self._latest[replica] = metrics
            stored = {name: value for name, value in metrics.items() if name not in ("process_start", "requests")}
            if stored:
                samples.append({"time_s": time.monotonic(), "replica": replica, **stored})
        return samples

    def _attribution_warnings(self, completed: int, sent: int | None) -> list[RunWarning]:
        server, counted = self._server, self._requests_counted()
        coverage = f"the metrics counted {counted:,} of the run's {pluralize(completed, 'request')}"
        if self._process_changed:
            reason = "the metrics came from more than one process, so the server restarted or is a load balancer"
        elif server.is_router and not server.metrics_urls:
            reason = "this URL is a router in front of several replicas"
        elif self._counted_too_few(completed):
            if any(url.address not in server.addresses for url in server.metrics_urls):
                message = f"Engine metrics cover only the replicas in --metrics-url: {coverage}."
                return [RunWarning("engine_metrics_partial", message)]
            reason = f"{coverage}, so other replicas served the rest"
        elif sent is not None and counted > _MAX_COUNTED_SHARE * sent + 2:
            message = (
                f"The server counted {counted:,} requests while this run sent {sent:,}. "
                "Its metrics and these latencies include the effect of other clients."
            )
            return [RunWarning("other_traffic", message)]
        else:
            return []
        self.batches.put(RecordBatch(0.0, discard_engine_data=True))
        return [
            RunWarning("engine_metrics_unattributed", f"Engine metrics are left out: {reason}. {_NAME_THE_REPLICAS}")
        ]

    def _requests_counted(self) -> int:
        return int(
            sum(self._latest[n].get("requests", 0) - first.get("requests", 0) for n, first in self._first.items())
        )

    def _counted_too_few(self, completed: int) -> bool:
        """A server whose counter never moves does not maintain it."""
        return 0 < self._requests_counted() < _MIN_COUNTED_SHARE * completed - 1

    def _poll(self) -> None:
        while not self._stopping.wait(_INTERVAL_S):
            self._read()

    def _read(self) -> None:
        samples, self._baseline = self._baseline + self.scrape_all(), []
        batch = RecordBatch(0.0, samples=[sample | {"time_s": sample["time_s"] - self._origin} for sample in samples])
        page = None if self._step_cursor is None else self._step_page(self._step_cursor)
        if page:
            self._step_cursor = page.cursor
            self._lost_steps += page.lost
            if page.steps:
                page.steps["start_s"] = [start - self._clock_offset_s - self._origin for start in page.steps["start_s"]]
            batch.steps, batch.abandoned = page.steps, page.cancelled
        batch.now_s = time.monotonic() - self._origin
        self.batches.put(batch)

    def _find_end_of_step_log(self) -> None:
        sent, page, received = time.monotonic(), self._step_page(10**18), time.monotonic()
        if page:
            self._step_cursor = page.cursor
            if not sent <= page.now_s <= received:  # the server is on another machine
                self._clock_offset_s = page.now_s - (sent + received) / 2

    def _step_page(self, after: int) -> _StepPage | None:
        address = self._server.addresses[0]
        with suppress(OSError, msgspec.DecodeError):
            body = fetch(address, f"{address.root_path}/cbench/steps?after={after}", timeout_s=2.0).body
            return msgspec.json.decode(body, type=_StepPage)
        return None
