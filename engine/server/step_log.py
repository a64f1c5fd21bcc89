"""The latest steps, for a client that polls with a cursor."""

import time
from collections import deque
from itertools import islice
from typing import Any

from cbench.engine.core.outputs import Step, as_columns
from cbench.engine.core.request import RequestStats

KEPT = 100_000


class StepLog:
    """It also holds the figures of requests whose client left, since no reply can carry those."""

    def __init__(self) -> None:
        self._entries: deque[Step | tuple[str, RequestStats]] = deque(maxlen=KEPT)
        self._cursor = 0

    def add_step(self, step: Step) -> None:
        self._entries.append(step)
        self._cursor += 1

    def add_abandoned(self, name: str, stats: RequestStats) -> None:
        self._entries.append((name, stats))
        self._cursor += 1

    def after(self, cursor: int) -> dict[str, Any]:
        wanted = max(self._cursor - cursor, 0)
        entries = list(islice(reversed(self._entries), wanted))[::-1]
        return {
            "cursor": self._cursor,
            "lost": wanted - len(entries),
            "now_s": time.monotonic(),
            "steps": as_columns([entry for entry in entries if isinstance(entry, Step)]),
            "cancelled": dict(entry for entry in entries if isinstance(entry, tuple)),
        }
