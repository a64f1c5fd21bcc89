"""A simulation's step log. Plain decode steps come in bulk, and never become one object each."""

from itertools import chain, starmap
from operator import attrgetter
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.multi_step import DecodeSteps
from cbench.engine.core.outputs import Step

_NUMBERS = {name: type(value) for name, value in asdict(Step()).items() if value != ""}
_ROW = np.dtype(list(_NUMBERS.items()))
_pack_row = Struct("=" + "".join("d" if kind is float else "q" for kind in _NUMBERS.values())).pack
VARYING = ("start_s", "duration_s", "context_tokens", "oldest_wait_s", "kv_used_tokens", "evictions")


class StepColumns(NamedTuple):
    """A column has a value for each step, or for each run of steps if it stays the same over bulk steps."""

    run_ends: NDArray[Any]
    columns: dict[str, NDArray[Any]]


class StepLog:
    def __init__(self, *, with_replicas: bool, is_kept: bool = True) -> None:
        self.num_steps = 0
        self._with_replicas, self._is_kept = with_replicas, is_kept
        self._replicas: list[int] = []
        self._rows: list[Step] = []
        self._bulk: dict[int, DecodeSteps] = {}  # by the index of the row that stands for them

    def append(self, step: Step, replica: int) -> None:
        self._rows.append(step)
        self._replicas.append(replica)
        self.num_steps += 1

    def extend(self, steps: DecodeSteps, replica: int) -> None:
        if count := steps.count:  # or else its only step is still in flight
            self._bulk[len(self._rows)] = steps
            self._rows.append(steps.plan.first)
            self._replicas.append(replica)
            self.num_steps += count

    def take(self) -> StepColumns | None:
        """The steps added since the last call."""
        columns = self._columns() if self.num_steps and self._is_kept else None
        self.num_steps, self._rows, self._replicas, self._bulk = 0, [], [], {}
        return columns

    def _columns(self) -> StepColumns:
        numbers = np.frombuffer(b"".join(starmap(_pack_row, map(attrgetter(*_NUMBERS), self._rows))), _ROW)
        blockers = np.array([step.blocked_by for step in self._rows], object)
        columns = {name: numbers[name] if name in _NUMBERS else blockers for name in Step.__struct_fields__}
        if self._with_replicas:
            columns["replica"] = np.array(self._replicas)
        bulk = list(self._bulk.values())
        repeats, is_bulk = np.ones(len(numbers), int), np.zeros(len(numbers), bool)
        repeats[list(self._bulk)], is_bulk[list(self._bulk)] = [steps.count for steps in bulk], True
        is_bulk = is_bulk.repeat(repeats)
        columns |= {name: columns[name].repeat(repeats) for name in VARYING}
        for name, values in (_varying_columns(bulk) if bulk else {}).items():
            columns[name][is_bulk] = values
        return StepColumns(repeats.cumsum(), columns)


def _varying_columns(bulk: list[DecodeSteps]) -> dict[str, NDArray[Any]]:
    """Worked out for every step scheduled, and then cut to those that have ended."""
    counts = np.array([len(steps.end_times) for steps in bulk])
    firsts, total = counts.cumsum() - counts, int(counts.sum())

    def spread(values: list[Any]) -> NDArray[Any]:
        return np.repeat(values, counts)

    place, overlap = np.arange(total) - firsts.repeat(counts), spread([steps.overlap for steps in bulk])
    first_steps = [steps.plan.first for steps in bulk]
    end_s = np.fromiter(chain.from_iterable(steps.end_times for steps in bulk), float, total)
    scheduled_s = np.roll(end_s, 1)
    scheduled_s[firsts] = [step.start_s for step in first_steps]
    start_s = np.where(overlap, end_s, scheduled_s)

    patterns = np.fromiter(chain.from_iterable(steps.plan.new_pages for steps in bulk), int)
    pattern_starts = np.arange(0, len(patterns), BLOCK_SIZE + 1).repeat(counts)
    rounds, phase = np.divmod(place, BLOCK_SIZE)
    earlier_rounds = rounds * patterns[pattern_starts + BLOCK_SIZE]
    pages_before, pages = (earlier_rounds + patterns[pattern_starts + phase + later] for later in (0, 1))
    block_pages = bulk[0].block_pages
    evicted = np.clip(pages - spread([steps.empty_pages for steps in bulk]), 0, pages - pages_before)
    oldest_since = spread([steps.oldest_since for steps in bulk])
    columns = {
        "start_s": start_s,
        "duration_s": np.where(overlap, np.roll(end_s, -1), end_s) - start_s,
        "context_tokens": spread([step.context_tokens for step in first_steps])
        + place * spread([step.sequences for step in first_steps]),
        "oldest_wait_s": np.where(oldest_since < np.inf, scheduled_s - oldest_since, 0.0),
        "kv_used_tokens": (spread([steps.used_pages for steps in bulk]) + pages) * BLOCK_SIZE // block_pages,
        "evictions": -(-evicted // block_pages),
    }
    has_ended = place < counts.repeat(counts) - overlap
    return {name: values[has_ended] for name, values in columns.items()}
