"""A run's tables as Parquet files."""

from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cbench.harness.arrays import Ints, encode_texts, is_given
from cbench.harness.arrow import from_arrow, to_arrow, to_arrow_lists
from cbench.harness.results.columns import Columns
from cbench.harness.results.folder import replacing

_ROW_GROUP_SIZE = 1 << 18  # rows, or items of lists; it bounds the memory that writing takes
_ENCODINGS = {pa.float64(): "BYTE_STREAM_SPLIT", pa.int64(): "DELTA_BINARY_PACKED"}  # smaller than dictionaries


def read_table(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:  # pyarrow.parquet.read_table would import pandas
        return file.read()


def as_columns(table: pa.Table | pa.RecordBatch) -> Columns:
    return Columns(table.column_names, len(table), lambda name: from_arrow(table[name]))


def stored_array(values: NDArray[Any], kind: type) -> pa.Array:
    """A column as a file holds it: of its own kind, with null for NaN and None."""
    if kind is list:
        lists = [() if items is None else items for items in values.tolist()]
        starts, items = np.cumsum([0, *map(len, lists)]), np.fromiter(chain.from_iterable(lists), float)
        return to_arrow_lists(starts, items, ~is_given(values))
    if values.dtype != float:
        return to_arrow(values)
    return to_arrow(values if kind is float else np.nan_to_num(values).astype(kind), np.isnan(values))


def write_log(path: Path, log: Columns) -> None:
    """Steps or samples: many rows, whose texts are few and never unknown."""

    def stored(values: NDArray[Any]) -> pa.Array:
        if values.dtype != object:
            return stored_array(values, float)
        texts, places = encode_texts(values)
        return pa.DictionaryArray.from_arrays(to_arrow(places.astype(np.int32)), to_arrow(np.array(texts, object)))

    table = pa.table({name: stored(log[name]) for name in log.names})
    _write(path, table.schema, [table])


def write_with_lists(path: Path, table: pa.Table, starts: Ints, lists: Mapping[str, NDArray[Any]]) -> None:
    """Adds columns of lists, in which row i has the values from starts[i] to starts[i + 1]."""

    def row_group(first: int, end: int) -> pa.Table:
        rows = table[first:end]
        for name, values in lists.items():
            rows = rows.append_column(name, to_arrow_lists(starts[first : end + 1], values))
        return rows

    edges = sorted({0, *np.searchsorted(starts, range(0, starts[-1], _ROW_GROUP_SIZE)).tolist(), len(table)})
    _write(path, row_group(0, 0).schema, (row_group(first, end) for first, end in pairwise(edges)))


def _write(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    leaves = {
        f"{field.name}.list.element" if is_list else field.name: field.type.value_type if is_list else field.type
        for field in schema
        for is_list in [pa.types.is_list(field.type)]
    }
    settings = {
        "compression": "zstd",
        "column_encoding": {name: _ENCODINGS[kind] for name, kind in leaves.items() if kind in _ENCODINGS},
        "use_dictionary": [name for name, kind in leaves.items() if pa.types.is_dictionary(kind)],
        "write_statistics": False,
        "store_schema": False,  # so that a dictionary is read back as plain text
    }
    with replacing(path) as partial, pq.ParquetWriter(partial, schema, **settings) as out:
        for table in tables:
            out.write_table(table, _ROW_GROUP_SIZE)
