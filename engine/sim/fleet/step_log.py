"""A simulation's step log. Plain decode steps come in bulk, and never become one object each."""

from itertools import chain, starmap
from operator import attrgetter
from struct import Struct
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict
from numpy.typing import NDArray

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.multi_step import DecodeSteps
from cbench.engine.core.outputs import Step

_NUMBERS = {name: type(value) for name, value in asdict(Step()).items() if value != ""}
_ROW = np.dtype(list(_NUMBERS.items()))
_pack_row = Struct("=" + "".join("d" if kind is float else "q" for kind in _NUMBERS.values())).pack
_VARYING = ("start_s", "duration_s", "context_tokens", "oldest_wait_s", "kv_used_tokens", "evictions")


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
        if not steps.count:  # its only step is still in flight
            return
        self._bulk[len(self._rows)] = steps
        self._rows.append(steps.first)
        self._replicas.append(self.replica)
        self.num_steps += steps.count

    def take_arrow_stream(self) -> bytes:
        """The steps added since the last call. Columns that stay the same over bulk steps are run-end encoded."""
        if not self.num_steps:
            return b""
        table, sink = pa.table(self._columns()), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        self.num_steps, self._rows, self._replicas, self._bulk = 0, [], [], {}
        return bytes(sink.getvalue())

    def _columns(self) -> dict[str, NDArray[Any] | pa.Array]:
        numbers = np.frombuffer(b"".join(starmap(_pack_row, map(attrgetter(*_NUMBERS), self._rows))), _ROW)
        rows = {name: numbers[name] for name in _NUMBERS}
        rows["blocked_by"] = pa.array([step.blocked_by for step in self._rows], pa.string())
        if self._with_replicas:
            rows["replica"] = np.array(self._replicas)
        bulk = list(self._bulk.values())
        repeats, is_bulk = np.ones(len(numbers), int), np.zeros(len(numbers), bool)
        repeats[list(self._bulk)], is_bulk[list(self._bulk)] = [steps.count for steps in bulk], True
        run_ends, is_bulk = pa.array(repeats.cumsum()), is_bulk.repeat(repeats)
        columns = {}
        for name in dict.fromkeys([*Step.__struct_fields__, *rows]):
            if name in _VARYING:
                columns[name] = rows[name].repeat(repeats)
            else:
                columns[name] = pa.RunEndEncodedArray.from_arrays(run_ends, pa.array(rows[name]))
        for name, values in (_varying_columns(bulk) if bulk else {}).items():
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
