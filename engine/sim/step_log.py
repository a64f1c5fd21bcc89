"""A simulation's step log. Plain decode steps come in bulk, and never become one object each."""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, astuple
from numpy.typing import NDArray

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.multi_step import DecodeSteps
from cbench.engine.core.outputs import Step

_ROW = np.dtype([(name, object if value == "" else type(value)) for name, value in asdict(Step()).items()])
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class StepLog:
    def __init__(self, *, with_replicas: bool) -> None:
        self.num_steps = 0
        self.replica = 0  # whose steps are being added
        self._with_replicas = with_replicas
        self._replicas: list[int] = []
        self._rows: list[Step] = []
        self._bulk: dict[int, DecodeSteps] = {}  # by the index of the row that stands for them

    def append(self, step: Step) -> None:
        self._rows.append(step)
        self._replicas.append(self.replica)
        self.num_steps += 1

    def extend(self, steps: DecodeSteps) -> None:
        self._bulk[len(self._rows)] = steps
        self._rows.append(steps.first)
        self._replicas.append(self.replica)
        self.num_steps += steps.count

    def take_arrow_stream(self) -> bytes:
        """The steps added since the last call."""
        if not self.num_steps:
            return b""
        table, sink = pa.table(self._columns()), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as stream:
            stream.write_table(table)
        self.num_steps, self._rows, self._replicas, self._bulk = 0, [], [], {}
        return bytes(sink.getvalue())

    def _columns(self) -> dict[str, NDArray[Any] | pa.Array]:
        rows, bulk = np.array(list(map(astuple, self._rows)), _ROW), list(self._bulk.values())
        repeats, is_bulk = np.ones(len(rows), int), np.zeros(len(rows), bool)
        repeats[list(self._bulk)], is_bulk[list(self._bulk)] = [steps.count for steps in bulk], True
        columns = {name: rows[name].repeat(repeats) for name in Step.__struct_fields__}
        columns["blocked_by"] = pa.array(rows["blocked_by"], pa.string()).take(np.arange(len(rows)).repeat(repeats))
        if self._with_replicas:
            columns["replica"] = np.repeat(self._replicas, repeats)
        if bulk:
            is_bulk = is_bulk.repeat(repeats)
            for name, values in _varying_columns(bulk).items():
                columns[name][is_bulk] = values
        return columns


def _varying_columns(bulk: list[DecodeSteps]) -> dict[str, NDArray[Any]]:
    """Worked out for every step scheduled, and then cut to those that have ended."""
    counts = np.array([len(steps.end_times) for steps in bulk])
    firsts, total = counts.cumsum() - counts, int(counts.sum())

    def spread(values: list[Any]) -> NDArray[Any]:
        return np.repeat(values, counts)

    def count_by_step(step_lists: list[list[int]]) -> NDArray[Any]:
        steps = np.fromiter(chain.from_iterable(step_lists), int)
        return np.bincount(steps + firsts.repeat(list(map(len, step_lists))), minlength=total)

    place, overlap = np.arange(total) - firsts.repeat(counts), spread([steps.overlap for steps in bulk])
    end_s = np.fromiter(chain.from_iterable(steps.end_times for steps in bulk), float, total)
    scheduled_s = np.roll(end_s, 1)
    scheduled_s[firsts] = [steps.scheduled_s for steps in bulk]
    start_s = np.where(overlap, end_s, scheduled_s)
    allocated = count_by_step([steps.allocations for steps in bulk])
    blocks = allocated.cumsum() - (allocated.cumsum() - allocated)[firsts].repeat(counts)
    oldest_since = spread([steps.oldest_since for steps in bulk])
    columns = {
        "start_s": start_s,
        "duration_s": np.where(overlap, np.roll(end_s, -1), end_s) - start_s,
        "context_tokens": spread([steps.first.context_tokens for steps in bulk])
        + place * spread([steps.first.sequences for steps in bulk]),
        "oldest_wait_s": np.where(oldest_since < np.inf, scheduled_s - oldest_since, 0.0),
        "kv_used_tokens": spread([steps.first.kv_used_tokens for steps in bulk]) + blocks * BLOCK_SIZE,
        "evictions": count_by_step([steps.evictions for steps in bulk]),
    }
    has_ended = place < counts.repeat(counts) - overlap
    return {name: values[has_ended] for name, values in columns.items()}
