"""The NumPy array types, and a few operations on columns."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def fill_unknown(values: Floats, others: Floats) -> Floats:
    return np.where(np.isnan(values), others, values)


def is_given(objects: NDArray[np.object_]) -> Mask:
    return np.array([value is not None for value in objects.tolist()], bool)


def is_among(texts: NDArray[np.object_], *wanted: str) -> Mask:
    return np.logical_or.reduce([texts == text for text in wanted])


def encode_texts(texts: NDArray[np.object_]) -> tuple[list[str], Ints]:
    """The distinct texts in sorted order, and each row's place among them. Long runs of one text cost little."""
    starts = np.flatnonzero(np.append(True, texts[1:] != texts[:-1])[: len(texts)])
    firsts = texts[starts].tolist()
    places = {text: place for place, text in enumerate(sorted(set(firsts)))}
    return list(places), np.array([places[text] for text in firsts], int).repeat(np.diff(starts, append=len(texts)))


def rows_by_key(keys: Ints) -> dict[int, Ints]:
    """The keys are counts. They come in rising order, and so do the rows of each."""
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")  # a radix sort
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return dict(zip(keys[order[starts]].tolist(), np.split(order, starts)[1:], strict=True))


def group_medians(keys: Ints, values: Floats) -> tuple[Ints, Floats]:
    """The distinct keys, which are counts, in rising order, and the median of each one's values."""
    groups = rows_by_key(keys)
    return np.array(list(groups), int), np.array([np.median(values[rows]) for rows in groups.values()])
