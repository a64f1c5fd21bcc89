"""Prompts that repeat the beginnings of earlier ones, as a log's cached tokens or an agent's block ids say."""

from dataclasses import dataclass, replace

import numpy as np

from cbench.harness.arrays import Ints, Mask

NONE = -1


@dataclass(frozen=True)
class Segments:
    """Each recorded request brings two segments of text: 2n is what its prompt adds, and 2n + 1 is its response.

    A segment begins at a position of the prompt, and all before that is its parent's. So they form a tree.
    """

    parents: Ints
    starts: Ints
    is_shared: Mask  # several sessions have it. The others are new each time that their session is replayed
    own: Ints  # for each row, its prompt's last segment

    @classmethod
    def of_prefixes(cls, groups: Ints, prefix_tokens: Ints, prompt_tokens: Ints) -> "Segments":
        """Each row begins with so many tokens of its group's text, whose segment comes after those of the rows."""
        own, size = 2 * np.arange(len(groups)), 2 * (len(groups) + max(int(groups.max()), 0) + 1)
        parents, starts = np.full(size, NONE), np.zeros(size, np.int64)
        parents[own], starts[own] = np.where(prefix_tokens > 0, 2 * (len(groups) + groups), NONE), prefix_tokens
        parents[own + 1], starts[own + 1] = own, prompt_tokens
        return cls(parents, starts, np.arange(size) >= 2 * len(groups), own)

    def path(self, row: int) -> list[tuple[int, int]]:
        """The segments of a row's prompt, with their positions, from the first on."""
        segment, path = int(self.own[row]), []
        while segment != NONE:
            path.append((segment, int(self.starts[segment])))
            segment = int(self.parents[segment])
        return path[::-1]

    @property
    def repeated_tokens(self) -> Ints:
        return self.starts[self.own]

    @property
    def repeats_responses(self) -> bool:
        return bool((self.parents[self.parents != NONE] % 2).any())

    def take(self, rows: Ints) -> "Segments":
        return replace(self, own=self.own[rows])

    def scaled(self, factor: float) -> "Segments":
        return replace(self, starts=np.rint(self.starts * factor).astype(np.int64))


class SegmentBuilder:
    def __init__(self) -> None:
        self._parents: list[int] = []
        self._starts: list[int] = []
        self._is_shared: list[bool] = []

    def add(self, prompt_tokens: int, source: int | None = None, repeated: int = 0, *, is_shared: bool = False) -> int:
        """A request that repeats so many tokens of an earlier one's prompt and response. Returns its number."""
        parent = NONE if source is None or not repeated else 2 * source + 1
        while parent != NONE and self._starts[parent] >= repeated:
            parent = self._parents[parent]
        ancestor = parent
        while is_shared and ancestor != NONE and not self._is_shared[ancestor]:
            self._is_shared[ancestor], ancestor = True, self._parents[ancestor]
        number = len(self._parents) // 2
        self._parents += [parent, 2 * number]
        self._starts += [0 if parent == NONE else repeated, prompt_tokens]
        self._is_shared += [False, False]
        return number

    def finish(self) -> Segments:
        """Its rows are the requests in the order in which they were added."""
        own = np.arange(0, len(self._parents), 2)
        return Segments(np.array(self._parents), np.array(self._starts), np.array(self._is_shared), own)
