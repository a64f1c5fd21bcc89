"""Small fixed schedules, for probing and calibrating."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Event

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.errors import CbenchError
from cbench.harness.results.records import Record, RecordBatch
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule


@dataclass(frozen=True)
class BurstResult:
    records: list[Record]
    batches: list[RecordBatch]

    def succeeded(self, purpose: str) -> list[Record]:
        ok = [record for record in self.records if record.outcome == "ok"]
        if ok:
            return ok
        error = next((record.error for record in self.records if record.error), "none ended in time")
        raise CbenchError(f"no request of {purpose} succeeded: {error}")


def burst(
    prompts: Sequence[int] | Ints,
    outputs: Sequence[int] | Ints,
    times: Floats | None = None,
    users: int = 0,
    like: RequestStream | None = None,
) -> Schedule:
    """All at once, at the given times, or in a closed loop of `users`. They have the tools and images of `like`."""
    arrivals = times
    if times is None and not users:
        arrivals = np.zeros(len(prompts))
    stream = RequestStream(
        "probe", np.array(prompts), np.array(outputs), arrivals, concurrency=users, max_requests=len(prompts)
    )
    if like:
        stream = replace(stream, extras=replace(like.extras, models=tuple(like.models)))
    return Schedule([stream], None)


def run_burst(target: Target, schedule: Schedule, max_s: float) -> BurstResult:
    batches, stop = list[RecordBatch](), Event()

    def on_batch(batch: RecordBatch) -> None:
        batches.append(batch)
        if batch.now_s > max_s:
            stop.set()

    target.prepare(schedule)
    target.run(schedule, secrets.token_hex(4), on_batch, stop)
    if stop.is_set():
        target.wait_until_idle()
    target.take_warnings()
    return BurstResult([record for batch in batches for record in batch.records], batches)
