"""A simulation's step log. Plain decode steps come in bulk, and never become one object each."""

from itertools import chain, starmap
from operator import attrgetter
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.decode_group import PACE_STEPS
from cbench.engine.core.multi_step import DecodeSteps
from cbench.engine.core.outputs import Step

_NUMBERS = {name: type(value) for name, value in asdict(Step()).items() if value != ""}
_ROW = np.dtype(list(_NUMBERS.items()))
_pack_row = Struct("=" + "".join("d" if kind is float else "q" for kind in _NUMBERS.values())).pack
_VARYING = ("start_s", "duration_s", "context_tokens", "oldest_wait_s", "kv_used_tokens", "evictions")
_PLACES = {"pool": object, "replica": int, "rank": int}


class StepColumns(NamedTuple):
    """A column has a value for each step, or for each run of steps if it stays the same over bulk steps."""

    run_ends: NDArray[Any]
    columns: dict[str, NDArray[Any]]
    varying: tuple[str, ...]  # those that have a value for each step


class StepLog:
    """Each row is a step of one scheduler. Where there are several, further columns say of which."""

    def __init__(
        self, *, has_drafts: bool = False, is_kept: bool = True, is_scaled: bool = False, sample_s: float = 0.0
    ) -> None:
        """With `sample_s`, it keeps only the steps that are under way at each multiple of that time."""
        self.num_steps, self._is_kept, self._is_scaled, self._sample_s = 0, is_kept, is_scaled, sample_s
        self._varying = (*_VARYING, "accepted_tokens") if has_drafts else _VARYING
        self._engines: list[tuple[str, int, int]] = []
        self._keys: list[int] = []  # each row's engine
        self._rows: list[Step] = []
        self._bulk: dict[int, DecodeSteps] = {}  # by the index of the row that stands for them

    def add_engine(self, pool: str, replica: int, rank: int) -> int:
        """Returns the key under which it logs its steps."""
        self._engines.append((pool, replica, rank))
        return len(self._engines) - 1

    def append(self, step: Step, key: int) -> None:
        self._rows.append(step)
        self._keys.append(key)
        self.num_steps += 1

    def extend(self, steps: DecodeSteps, key: int) -> None:
        if count := steps.count:  # or else its only step is still in flight
            self._bulk[len(self._rows)] = steps
            self._rows.append(steps.plan.first)
            self._keys.append(key)
            self.num_steps += count

    def take(self) -> StepColumns | None:
        """The steps added since the last call."""
        columns = self._columns() if self.num_steps and self._is_kept else None
        self.num_steps, self._rows, self._keys, self._bulk = 0, [], [], {}
        return columns

    def _columns(self) -> StepColumns:
        numbers = np.frombuffer(b"".join(starmap(_pack_row, map(attrgetter(*_NUMBERS), self._rows))), _ROW)
        blockers = np.array([step.blocked_by for step in self._rows], object)
        columns = {name: numbers[name] if name in _NUMBERS else blockers for name in Step.__struct_fields__}
        for (name, kind), places in zip(_PLACES.items(), zip(*self._engines, strict=True), strict=True):
            if len(set(places)) > 1 or (name == "replica" and (len(places) > 1 or self._is_scaled)):
                columns[name] = np.array(places, kind)[self._keys]
        bulk = list(self._bulk.values())
        repeats, is_bulk = np.ones(len(numbers), int), np.zeros(len(numbers), bool)
        repeats[list(self._bulk)], is_bulk[list(self._bulk)] = [steps.count for steps in bulk], True
        is_bulk = is_bulk.repeat(repeats)
        columns |= {name: columns[name].repeat(repeats) for name in self._varying}
        for name, values in (_varying_columns(bulk, "accepted_tokens" in self._varying) if bulk else {}).items():
            columns[name][is_bulk] = values
        if not self._sample_s:
            return StepColumns(repeats.cumsum(), columns, self._varying)
        kept = np.flatnonzero(samples_within(columns["start_s"], columns["duration_s"], self._sample_s))
        runs = repeats.cumsum().searchsorted(kept, "right")
        columns = {name: values[kept if name in self._varying else runs] for name, values in columns.items()}
        return StepColumns(np.arange(1, len(kept) + 1), columns, self._varying)


def samples_within(start_s: NDArray[Any], duration_s: NDArray[Any], sample_s: float) -> NDArray[Any]:
    return np.floor((start_s + duration_s) / sample_s) - np.floor(start_s / sample_s)


def _varying_columns(bulk: list[DecodeSteps], has_drafts: bool) -> dict[str, NDArray[Any]]:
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
    tokens_before, tokens, first_gain = place, place + 1, np.array(1)  # that each sequence has gained
    if has_drafts:
        pace, left_over = bulk[0].plan.pace, spread([steps.plan.phase for steps in bulk])
        tokens_before, tokens, first_gain = ((left_over + n * pace) // PACE_STEPS for n in (place, place + 1, 1))

    def pages_for(tokens: NDArray[Any]) -> NDArray[Any]:
        rounds, phase = np.divmod(tokens, BLOCK_SIZE)
        return rounds * patterns[pattern_starts + BLOCK_SIZE] + patterns[pattern_starts + phase]

    pages_before, pages, sizes = pages_for(tokens_before), pages_for(tokens), spread([s.sequences for s in first_steps])
    block_pages = bulk[0].block_pages
    evicted = np.clip(pages - spread([steps.empty_pages for steps in bulk]), 0, pages - pages_before)
    oldest_since = spread([steps.oldest_since for steps in bulk])
    columns = {
        "start_s": start_s,
        "duration_s": np.where(overlap, np.roll(end_s, -1), end_s) - start_s,
        "context_tokens": spread([step.context_tokens for step in first_steps]) + (tokens - first_gain) * sizes,
        "oldest_wait_s": np.where(oldest_since < np.inf, scheduled_s - oldest_since, 0.0),
        "kv_used_tokens": (spread([steps.used_pages for steps in bulk]) + pages) * BLOCK_SIZE // block_pages,
        "evictions": -(-evicted // block_pages),
    }
    if has_drafts:
        columns["accepted_tokens"] = (tokens - tokens_before - 1) * sizes
    has_ended = place < counts.repeat(counts) - overlap
    return {name: values[has_ended] for name, values in columns.items()}
