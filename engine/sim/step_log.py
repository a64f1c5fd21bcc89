"""A simulation's step log. Plain decode steps come in bulk, and never become one object each."""

from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import astuple
from numpy.typing import NDArray

from cbench.engine.core.multi_step import DecodeSteps
from cbench.engine.core.outputs import Step

_DTYPES = {name: type(value) for name, value in zip(Step.__struct_fields__, astuple(Step()), strict=True)}
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_VARYING = DecodeSteps.__struct_fields__[1:]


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
        self.num_steps += len(steps.start_s)

    def take_arrow_stream(self) -> bytes:
        """The steps added since the last call."""
        if not self.num_steps:
            return b""
        table, sink = pa.table(self._columns()), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as stream:
            stream.write_table(table)
        self.num_steps, self._rows, self._replicas, self._bulk = 0, [], [], {}
        return bytes(sink.getvalue())

    def _columns(self) -> dict[str, NDArray[Any]]:
        columns = {
            name: np.array(values, object if dtype is str else dtype)
            for (name, dtype), values in zip(_DTYPES.items(), zip(*map(astuple, self._rows), strict=True), strict=True)
        }
        if self._with_replicas:
            columns["replica"] = np.array(self._replicas)
        if not self._bulk:
            return columns
        repeats, is_bulk = np.ones(len(self._rows), int), np.zeros(len(self._rows), bool)
        repeats[list(self._bulk)] = [len(steps.start_s) for steps in self._bulk.values()]
        is_bulk[list(self._bulk)] = True
        is_bulk = is_bulk.repeat(repeats)
        columns = {name: column.repeat(repeats) for name, column in columns.items()}
        for name in _VARYING:
            values: list[float] = []
            for steps in self._bulk.values():
                values += getattr(steps, name)
            columns[name][is_bulk] = values
        return columns
