"""NumPy arrays as Arrow arrays, and back. pyarrow's own conversions import pandas, which is slow."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def to_arrow(values: NDArray[Any], is_null: NDArray[np.bool_] | None = None) -> pa.Array:
    """Numbers, flags, or texts in an array of objects, where None is null."""
    if values.dtype == object:
        encoded = [b"" if text is None else text.encode() for text in values.tolist()]
        kind, is_null = pa.string(), np.equal(values, np.array(None))
        data = [np.cumsum([0, *map(len, encoded)], dtype=np.int32), b"".join(encoded)]
    else:
        kind = pa.from_numpy_dtype(values.dtype)
        data = [np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)]
    return pa.Array.from_buffers(kind, len(values), [_validity(is_null), *map(pa.py_buffer, data)])


def to_arrow_lists(starts: NDArray[Any], values: NDArray[Any], is_null: NDArray[np.bool_] | None = None) -> pa.Array:
    """List i has the values from starts[i] to starts[i + 1]."""
    items, offsets = to_arrow(values[starts[0] : starts[-1]]), (starts - starts[0]).astype(np.int32)
    buffers = [_validity(is_null), pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.list_(items.type), len(starts) - 1, buffers, children=[items])


def to_arrow_runs(run_ends: NDArray[Any], values: NDArray[Any]) -> pa.Array:
    """Run-end encoded: values[i] repeats up to the row run_ends[i]."""
    is_last = np.append(values[1:] != values[:-1], True)  # most columns seldom change
    children = [to_arrow(run_ends[is_last]), to_arrow(values[is_last])]
    kind = pa.run_end_encoded(*(child.type for child in children))
    return pa.Array.from_buffers(kind, int(run_ends[-1]), [None], children=children)


def from_arrow(array: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Integers with a null among them become floats, with NaN for it. Texts and lists become objects."""
    if isinstance(array, pa.RunEndEncodedArray):
        is_text = pa.types.is_string(array.values.type)
        values = np.array(array.values.to_pylist(), object) if is_text else from_arrow(array.values)
        return values.repeat(np.diff(from_arrow(array.run_ends), prepend=0))
    if isinstance(array, pa.NumericArray) and not array.null_count:
        return np.from_dlpack(array)
    return array.to_numpy(zero_copy_only=False)  # only a stored file has such a column


def _validity(is_null: NDArray[np.bool_] | None) -> pa.Buffer | None:
    return pa.py_buffer(np.packbits(~is_null, bitorder="little")) if is_null is not None and is_null.any() else None
