"""A trace's requests, as arrays."""

from dataclasses import dataclass, replace

import numpy as np

from cbench.harness.arrays import Floats, Ints

Conversation = list[dict[str, object]]  # OpenAI chat messages. Each has a role, and content that is text


@dataclass(frozen=True)
class HashIds:
    """`hash_ids`: rows that have the same id at some place have the same tokens up to there."""

    ids: Ints
    starts: Ints  # where each row's ids begin
    counts: Ints
    tokens: int  # in each block

    def of(self, row: int) -> list[int]:
        return list(self.ids[self.starts[row] :][: self.counts[row]].tolist())

    def take(self, rows: Ints) -> "HashIds":
        return replace(self, starts=self.starts[rows], counts=self.counts[rows])


@dataclass(frozen=True)
class TraceRows:
    prompt_tokens: Ints
    output_tokens: Ints | None
    times: Floats | None = None
    texts: list[str] | None = None
    blocks: HashIds | None = None
    tick_s: float | None = None  # set when the clock is so coarse that many arrivals share a tick
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt_tokens)

    @property
    def num_sessions(self) -> int:
        return len(self)

    def session_times(self) -> Floats:
        assert self.times is not None
        return self.times

    def take(self, rows: Ints) -> "TraceRows":
        return replace(
            self,
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=None if self.output_tokens is None else self.output_tokens[rows],
            times=None if self.times is None else self.times[rows],
            texts=self.texts and [self.texts[row] for row in rows.tolist()],
            blocks=self.blocks and self.blocks.take(rows),
        )


def coarse_tick(times: Floats) -> float | None:
    """Many gaps of zero, and the others all multiples of one step, mean a coarse clock and not a burst."""
    gaps = np.diff(times)
    steps = gaps[gaps > 0]
    if len(steps) < 3 or len(steps) > 0.9 * len(gaps):
        return None
    tick = float(np.median(steps[steps < 1.5 * np.percentile(steps, 5)]))
    return tick if np.mean(np.abs(steps / tick - np.rint(steps / tick)) < 0.05) > 0.9 else None
