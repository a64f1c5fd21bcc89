"""Reads a trace's columns from Parquet, Arrow or SQLite."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.columns import CHUNK_ROWS, TraceTable, check_rows, from_arrow_table, read_objects
from cbench.harness.workload.traces.conversations import NESTING_KEYS
from cbench.harness.workload.traces.encoding import BinaryFormat, binary_format, open_bytes
from cbench.harness.workload.traces.formats import recognise


def read_binary(kind: BinaryFormat, path: Path, trace: TraceConfig) -> TraceTable:
    match kind:
        case "Parquet":
            with open_bytes(path) as file:
                return _read_parquet(file, trace)
        case "Arrow file" | "Arrow stream":
            return read_arrow([path], trace)
        case "SQLite":
            with _sqlite_rows(path) as rows:
                return _read_sparse(rows, trace)
    raise _unreadable(kind, path)


def read_plain_rows(kind: BinaryFormat, path: Path, limit: int) -> list[dict[str, object]]:
    """The first rows of a table, whatever its columns are."""
    match kind:
        case "Parquet":
            with open_bytes(path) as file:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(CHUNK_ROWS)
                return list(islice((row for batch in batches for row in batch.to_pylist()), limit))
        case "Arrow file" | "Arrow stream":
            return list(_arrow_table([path]).slice(0, limit).to_pylist())
        case "SQLite":
            with _sqlite_rows(path) as rows:
                return list(islice(rows, limit))
    raise _unreadable(kind, path)


def _unreadable(kind: BinaryFormat, path: Path) -> BadInput:
    if kind == "zip":
        return BadInput(f"{path} is a zip archive or a spreadsheet; unpack it, or save it as CSV")
    what = "an HDF5 file" if kind == "HDF5" else "a tar archive, such as a WebDataset"
    return BadInput(f"{path} is {what}; save its rows as Parquet, JSON Lines or CSV")


def read_arrow(files: list[Path], trace: TraceConfig) -> TraceTable:
    """The files are the shards of one table."""
    table = _arrow_table(files)
    check_rows(len(table), trace)
    return _read_columns(table.schema, table.select, table.to_batches(CHUNK_ROWS), trace)


def _arrow_table(files: list[Path]) -> pa.Table:
    shards = []
    for path in files:
        open_reader = pa.ipc.open_file if binary_format(path) == "Arrow file" else pa.ipc.open_stream
        with open_bytes(path) as file:
            shards.append(open_reader(file).read_all())
    table = pa.concat_tables(shards)
    table.validate(full=True)  # Arrow's reader trusts the offsets in a file, and a damaged one would crash the process
    return table


def _read_parquet(file: IO[bytes], trace: TraceConfig) -> TraceTable:
    parquet = pyarrow.parquet.ParquetFile(file)
    check_rows(parquet.metadata.num_rows, trace)
    return _read_columns(parquet.schema_arrow, parquet.read, parquet.iter_batches(CHUNK_ROWS), trace)


def _read_columns(
    schema: pa.Schema, select: Callable[[list[str]], pa.Table], batches: Iterable[pa.RecordBatch], trace: TraceConfig
) -> TraceTable:
    layout = recognise(schema.names, trace.columns)
    nested = {column.name for column in schema if pa.types.is_struct(column.type)}
    is_flat = layout and not (nested & {"usage", "text"} if "prompt" in layout.columns else nested)
    if layout and is_flat and NESTING_KEYS.isdisjoint(schema.names) and not trace.verbatim:
        return from_arrow_table(select(list(layout.columns.values())), layout, lambda row: f"row {row + 1}", trace)
    return _read_sparse((row for batch in batches for row in batch.to_pylist()), trace)


@contextmanager
def _sqlite_rows(path: Path) -> Iterator[Iterator[dict[str, object]]]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
            tables = [name for (name,) in database.execute(listing)]
            if len(tables) != 1:
                raise BadInput(
                    f"{path} is an SQLite database with {len(tables)} tables ({', '.join(tables)[:200]}); "
                    "save the rows to replay as CSV, or in a database with one table"
                )
            cursor = database.execute('SELECT * FROM "{}"'.format(tables[0].replace('"', '""')))
            names = [column[0] for column in cursor.description]
            yield (dict(zip(names, cells, strict=True)) for cells in cursor)
    except sqlite3.Error as error:
        raise BadInput(f"{path} cannot be read as an SQLite database: {error}") from error


def _read_sparse(rows: Iterator[dict[str, object]], trace: TraceConfig) -> TraceTable:
    if trace.verbatim:  # pandas writes a column of whole numbers with gaps as floats, which a server may refuse
        rows = ({k: int(v) if type(v) is float and v.is_integer() else v for k, v in row.items()} for row in rows)
    return read_objects(enumerate(map(_without_nulls, rows), 1), trace, lambda number: f"row {number}")


def _without_nulls(value: object) -> object:
    """In a table every row has the keys of all."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
