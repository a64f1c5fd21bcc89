"""Polls the server beside a run, for its metrics and its step log."""

import queue
import threading
import time
from contextlib import suppress
from typing import Any

import msgspec

from cbench.harness.client.address import Address
from cbench.harness.client.detect import Server
from cbench.harness.client.fetch import fetch
from cbench.harness.client.server_metrics import parse_metrics
from cbench.harness.results.records import RecordBatch, ServerStats

_EVERY_S = 0.5


class _StepPage(msgspec.Struct):
    cursor: int
    lost: int
    now_s: float
    steps: dict[str, list[Any]]
    cancelled: dict[str, ServerStats]


class Monitor:
    def __init__(self, server: Server) -> None:
        """Takes the first readings, from which the server's counters are counted."""
        self.batches: queue.SimpleQueue[RecordBatch] = queue.SimpleQueue()
        self.lost_steps = 0
        self._server, self._pools = server, server.addresses
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._origin = 0.0
        self._silent: set[int] = set()  # replicas that have no metrics
        self._cursor, self._clock_offset_s = -1, 0.0
        if server.engine and len(self._pools) == 1:
            self._find_end_of_log()
        self._first_samples = self.read_samples()

    def start(self, origin: float) -> None:
        self._origin = origin
        self._thread.start()

    def finish(self, *, last_reading: bool) -> None:
        self._stopping.set()
        if last_reading:
            self._thread.join()
            self._read()

    def read_samples(self) -> list[dict[str, float]]:
        samples = []
        for replica, pool in enumerate(self._pools):
            if replica not in self._silent and (answer := self._get(pool, self._server.dialect.metrics_path)):
                figures = parse_metrics(answer[1].decode(errors="replace")) if answer[0] == 200 else {}
                samples += [{"time_s": time.monotonic(), "replica": replica, **figures}] if figures else []
                self._silent |= {replica} if answer[0] in (401, 403, 404, 405, 501) else set()
        return samples

    def _poll(self) -> None:
        while not self._stopping.wait(_EVERY_S):
            self._read()

    def _read(self) -> None:
        samples, self._first_samples = self._first_samples + self.read_samples(), []
        batch = RecordBatch(0.0, samples=[sample | {"time_s": sample["time_s"] - self._origin} for sample in samples])
        if self._cursor >= 0 and (page := self._page(self._cursor)):
            self._cursor, self.lost_steps = page.cursor, self.lost_steps + page.lost
            if page.steps:
                page.steps["start_s"] = [start - self._clock_offset_s - self._origin for start in page.steps["start_s"]]
            batch.steps, batch.abandoned = page.steps, page.cancelled
        batch.now_s = time.monotonic() - self._origin
        self.batches.put(batch)

    def _find_end_of_log(self) -> None:
        asked, page, answered = time.monotonic(), self._page(10**18), time.monotonic()
        if page:
            self._cursor = page.cursor
            if not asked <= page.now_s <= answered:  # it is on another machine
                self._clock_offset_s = page.now_s - (asked + answered) / 2

    def _page(self, after: int) -> _StepPage | None:
        with suppress(msgspec.DecodeError):
            if answer := self._get(self._pools[0], f"/cbench/steps?after={after}"):
                return msgspec.json.decode(answer[1], type=_StepPage)
        return None

    def _get(self, pool: Address, path: str) -> tuple[int, bytes] | None:
        with suppress(OSError):
            return fetch(pool, pool.root_path + path, timeout_s=2.0)
        return None
