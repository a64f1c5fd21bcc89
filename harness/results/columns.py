"""The table that holds a run's requests or steps. pandas takes longer to import than a short run takes to analyse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cbench.harness.arrays import Ints, Mask

if TYPE_CHECKING:
    import pandas as pd


class Columns:
    """NumPy arrays of one length, by name. Each is made when it is first read, since a search reads few of them.

    An unknown number is NaN. Texts are objects, and an unknown one is None.
    """

    def __init__(self, names: Iterable[str], length: int, make: Callable[[str], NDArray[Any]]) -> None:
        self.names, self._length, self._make = tuple(names), length, make
        self._made: dict[str, NDArray[Any]] = {}

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> "Columns":
        return cls(arrays, len(next(iter(arrays.values()))), arrays.__getitem__)

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def take(self, rows: Mask | Ints) -> "Columns":
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Columns(self.names, len(indices), lambda name: self._peek(name)[indices])

    def assign(self, **arrays: NDArray[Any]) -> "Columns":
        names = dict.fromkeys([*self.names, *arrays])
        return Columns(names, len(self), lambda name: arrays[name] if name in arrays else self[name])

    def to_pandas(self, names: Iterable[str] | None = None) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame({name: self[name] for name in names or self.names})

    def _peek(self, name: str) -> NDArray[Any]:
        """A column that is made only to be copied is not kept."""
        return self._made[name] if name in self._made else self._make(name)


def concatenate(parts: Sequence[Columns]) -> Columns:
    """They have the same names."""
    length = sum(map(len, parts))
    return Columns(parts[0].names, length, lambda name: np.concatenate([part._peek(name) for part in parts]))
