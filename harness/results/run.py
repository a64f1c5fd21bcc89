"""A run in memory, read from its Parquet files or from its journal."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cbench.harness.arrays import Floats, Ints
from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.results import folder as files
from cbench.harness.results.folder import RunInfo, read_info, replacing
from cbench.harness.results.journal import JournalReader, is_being_written
from cbench.harness.results.records import Record, RecordBatch, ServerStats

_TEXT, _INT, _TIME = pa.string(), pa.int64(), pa.float64()
_RECORD_COLUMNS = {
    "outcome": _TEXT,
    "error": _TEXT,
    "scheduled_s": _TIME,
    "sent_s": _TIME,
    "prompt_tokens": _INT,
    "output_tokens": _INT,
    "reply_digest": _TEXT,
    "index": _INT,
    "turn": _INT,
    "due_s": _TIME,
    "begun_s": _TIME,
    "first_answer_s": _TIME,
    "ended_s": _TIME,
    "asked_prompt_tokens": _INT,
    "asked_output_tokens": _INT,
    "counted_by": _TEXT,
    "finish_reason": _TEXT,
    "code": _TEXT,
    "request_id": _TEXT,
    "replica": _INT,
    "buffered": pa.bool_(),
    "resent": pa.bool_(),
    "hidden_reasoning_tokens": _INT,
    "session": _INT,
    "session_turns": _INT,
}
_DEFAULTS_FOR_0_1 = {"buffered": False, "resent": False, "hidden_reasoning_tokens": 0}
_SESSION_COLUMNS = ("session", "session_turns")
_PREEMPTION_COLUMNS = dict.fromkeys(("preempted_at_s", "resumed_at_s"), pa.list_(_TIME))
_SERVER_COLUMNS = {
    name: _TIME if name.endswith("_s") else _INT
    for name in ServerStats.__struct_fields__
    if name not in _PREEMPTION_COLUMNS
}
_EVENT_COLUMNS = ("event_times_s", "event_tokens")
_FIRST_COLUMNS = ("id", "class", "outcome", "good", "error", "scheduled_s", "sent_s", "first_token_s", "last_token_s")
_ROW_GROUP_SIZE = 1 << 16  # events or steps; it bounds the memory that writing takes
_RECORDS_PER_TABLE = 2000  # bounds the memory that reading takes
_ENCODINGS = {_TIME: "BYTE_STREAM_SPLIT", _INT: "DELTA_BINARY_PACKED"}  # these compress better than dictionaries
_KILLED = "the run was killed, and its records were recovered from the journal"
_RESULTS_NOT_WRITTEN = "the run ended without writing its results, as on a full disk; its records were recovered"


@dataclass(frozen=True)
class Events:
    """Every request's token-bearing events, end to end. Request i has those from starts[i] to starts[i + 1]."""

    times: Floats
    tokens: Any
    starts: Ints

    @cached_property
    def counts(self) -> Ints:
        return np.diff(self.starts)

    def at(self, values: Any, indices: Ints) -> Floats:
        """`values[indices]`, one for each request; NaN for a request with no events."""
        selected = np.full(len(indices), np.nan)
        selected[self.counts > 0] = values[indices[self.counts > 0]]
        return selected


class _EventBuffer:
    """Events in the order of their records. Unlike many small objects, it returns its memory to the system."""

    def __init__(self) -> None:
        self._times, self._tokens, self._starts = array("d"), array("i"), [0]

    def add(self, records: list[Record]) -> None:
        for record in records:
            self._times.frombytes(record.event_times)
            self._tokens.frombytes(record.event_tokens)
            self._starts.append(len(self._times))

    def take(self, order: list[int]) -> Events:
        """Empties the buffer."""
        spans = [slice(*self._starts[row : row + 2]) for row in order]
        times, tokens = (b"".join(map(memoryview(part).__getitem__, spans)) for part in (self._times, self._tokens))
        self._times, self._tokens, self._starts = array("d"), array("i"), [0]
        starts = np.cumsum([0, *(span.stop - span.start for span in spans)])
        return Events(np.frombuffer(times), np.frombuffer(tokens, np.int32), starts)


@dataclass(frozen=True)
class Run:
    info: RunInfo
    requests: pd.DataFrame  # in order of arrival
    events: Events
    steps: pd.DataFrame | None = None
    samples: pd.DataFrame | None = None  # the server's scraped metrics
    keep_journal: bool = False  # it is damaged, and may hold more than could be read


def read_run(folder: Path) -> Run:
    info, path = read_info(folder), folder / files.JOURNAL
    if not path.exists():
        return _read_parquet(folder, info)
    if is_being_written(path):
        raise BadInput(f"the run in {folder} is still going; wait for it, or stop it with Ctrl-C")
    journal = JournalReader(path)
    run = run_from_batches(msgspec.structs.replace(info), journal)
    damage = _describe_damage(journal, info, len(run.requests))
    if damage and (folder / files.REQUESTS).exists():  # written from this journal earlier, so it has no less
        return replace(_read_parquet(folder, info), keep_journal=True)
    if journal.write_error and info.status == "running":
        run.info.status, run.info.failure = "failed", f"its records could not be written: {journal.write_error}"
    elif info.status == "running":
        run.info.status = "interrupted"
        run.info.failure = (_RESULTS_NOT_WRITTEN if journal.closed_size else _KILLED) + (
            f"; {damage}" if damage else ""
        )
    elif damage and info.status == "complete":
        run.info.status, run.info.failure = "interrupted", damage
    return replace(run, keep_journal=bool(damage))


def _describe_damage(journal: JournalReader, info: RunInfo, num_records: int) -> str | None:
    if journal.is_truncated:
        return f"{files.JOURNAL} is truncated: it has {journal.size:,} of its {journal.closed_size:,} bytes"
    if journal.unread_bytes:
        return f"{files.JOURNAL} is truncated or damaged: {pluralize(journal.unread_bytes, 'byte')} cannot be read"
    if info.status == "complete" and not journal.closed_size and num_records < (info.planned_requests or 1):
        return f"{files.JOURNAL} is truncated: it has only {pluralize(num_records, 'record')}"
    return None


def _read_parquet(folder: Path, info: RunInfo) -> Run:
    try:
        table = pq.read_table(folder / files.REQUESTS)
        steps, samples = (
            pd.read_parquet(path) if path.exists() else None for path in (folder / files.STEPS, folder / files.SAMPLES)
        )
        times, tokens = (table[name].combine_chunks() for name in _EVENT_COLUMNS)
        starts = np.concatenate([[0], pc.list_value_length(times).to_numpy().cumsum()]).astype(np.int64)
        events = Events(times.flatten().to_numpy(), tokens.flatten().to_numpy(), starts)
        return Run(info, _frame(table.drop_columns(list(_EVENT_COLUMNS))), events, steps, samples)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise BadInput(f"the records in {folder} are missing or damaged: {error}") from error


def run_from_batches(info: RunInfo, batches: Iterable[RecordBatch]) -> Run:
    """Also sets the end time and the client's loop lag in `info`."""
    tables, steps, samples, loop_lags = [], [], list[dict[str, float]](), list[float]()
    in_flight: dict[tuple[str, int, int], Record] = {}
    abandoned: dict[str, ServerStats] = {}
    pending: list[Record] = []
    events = _EventBuffer()
    now_s = 0.0
    for batch in batches:
        for record in batch.begun:
            in_flight[record.traffic_class, record.index, record.turn] = record
        for record in batch.records:
            in_flight.pop((record.traffic_class, record.index, record.turn), None)
        pending += batch.records
        if len(pending) > _RECORDS_PER_TABLE:
            tables.append(_table(pending, events))
            pending = []
        if batch.steps:
            steps.append(pa.table(batch.steps))
        if batch.step_table:
            steps.append(pa.ipc.open_stream(batch.step_table).read_all())
        samples += batch.samples
        if batch.discard_engine_data:
            steps, samples = [], []
        loop_lags += batch.loop_lag_s
        abandoned |= batch.abandoned
        now_s = max(now_s, batch.now_s)
    requests = _frame(pa.concat_tables([*tables, _table([*pending, *in_flight.values()], events)]))
    for row, request_id in requests["request_id"][requests["request_id"].isin(abandoned)].items():
        stats = abandoned[request_id]
        requests.loc[row, list(_SERVER_COLUMNS)] = np.array([getattr(stats, name) for name in _SERVER_COLUMNS], float)
        for name in _PREEMPTION_COLUMNS:
            requests.at[row, name] = list(getattr(stats, name)) or None
    requests = requests[requests["class"].isin(info.classes)]  # a journal with no checksums may garble a name
    requests = requests.sort_values(["scheduled_s", "index", "class"])
    ordered = events.take(requests.index.tolist())
    requests = requests.reset_index(drop=True)
    requests["id"] = np.arange(len(requests))
    requests["first_token_s"] = ordered.at(ordered.times, ordered.starts[:-1])
    requests["last_token_s"] = ordered.at(ordered.times, ordered.starts[1:] - 1)

    info.ended_s = now_s
    if loop_lags:
        lags_ms = np.percentile(loop_lags, [50, 95, 99, 100]) * 1e3
        info.loop_lag_ms = dict(zip(("p50", "p95", "p99", "max"), lags_ms.tolist(), strict=True))
    step_frame = _step_frame(steps) if steps else None
    return Run(info, requests, ordered, step_frame, pd.DataFrame(samples) if samples else None)


def _step_frame(tables: list[pa.Table]) -> pd.DataFrame:
    """It empties `tables`, so that the steps are not held twice."""
    table = pa.concat_tables(tables, promote_options="permissive")
    tables.clear()
    for index, field in enumerate(table.schema):
        if pa.types.is_run_end_encoded(field.type):
            table = table.set_column(index, field.name, pc.run_end_decode(table[index].combine_chunks()))
    steps = table.to_pandas(split_blocks=True, self_destruct=True)
    pa.default_memory_pool().release_unused()
    if "replica" in steps:  # a simulated replica may hand in its steps late
        steps = steps.sort_values(["start_s", "replica"], ignore_index=True)
    if steps["start_s"].iloc[0] < 0:  # leave out the warm-up
        steps = steps[steps["start_s"] + steps["duration_s"] > 0].reset_index(drop=True)
    return steps


def _table(records: list[Record], events: _EventBuffer) -> pa.Table:
    events.add(records)
    columns = {"class": pa.array([record.traffic_class for record in records], _TEXT)}
    for name, kind in _RECORD_COLUMNS.items():
        columns[name] = pa.array([getattr(record, name) for record in records], kind)
    for name, kind in _SERVER_COLUMNS.items():
        columns[name] = pa.array(
            [record.server_stats and getattr(record.server_stats, name) for record in records], kind
        )
    for name, kind in _PREEMPTION_COLUMNS.items():
        columns[name] = pa.array([getattr(record.server_stats, name, None) or None for record in records], kind)
    return pa.table(columns)


def _frame(table: pa.Table) -> pd.DataFrame:
    """Counts that may be unknown are floats here, so that NaN can stand for null."""
    frame = table.to_pandas()
    for name, default in (dict.fromkeys((*_PREEMPTION_COLUMNS, *_SESSION_COLUMNS)) | _DEFAULTS_FOR_0_1).items():
        if name not in frame:  # cbench 0.1 did not record them
            frame[name] = default
    return frame.astype(
        dict.fromkeys([*_SERVER_COLUMNS, *_SESSION_COLUMNS, "prompt_tokens", "asked_prompt_tokens"], float)
    )


def write_records(folder: Path, run: Run, good: pd.Series) -> None:
    """Replaces the journal with Parquet files."""
    frame, events = run.requests.assign(good=good), run.events
    names = [*_FIRST_COLUMNS, *(name for name in frame if name not in _FIRST_COLUMNS)]
    kinds = _RECORD_COLUMNS | _SERVER_COLUMNS | _PREEMPTION_COLUMNS | {"id": _INT, "class": _TEXT, "good": pa.bool_()}
    scalars = pa.table({name: pa.array(frame[name], kinds.get(name, _TIME), from_pandas=True) for name in names})

    def row_group(first: int, end: int) -> pa.Table:
        table, starts = scalars[first:end], events.starts[first : end + 1]
        for name, values in zip(_EVENT_COLUMNS, (events.times, events.tokens), strict=True):
            lists = pa.ListArray.from_arrays((starts - starts[0]).astype(np.int32), values[starts[0] : starts[-1]])
            table = table.append_column(name, lists)
        return table

    edges = sorted(
        {0, *np.searchsorted(events.starts, range(0, events.starts[-1], _ROW_GROUP_SIZE)).tolist(), len(frame)}
    )
    for name, extra in ((files.STEPS, run.steps), (files.SAMPLES, run.samples)):
        if extra is not None:
            table = pa.Table.from_pandas(extra, preserve_index=False, nthreads=1)
            with replacing(folder / name) as path, _parquet_writer(path, table.schema) as out:
                out.write_table(table, _ROW_GROUP_SIZE)
    files.write_json(folder / files.INFO, run.info)
    # Written last, so that where requests.parquet exists, the other files are whole.
    with replacing(folder / files.REQUESTS) as path, _parquet_writer(path, row_group(0, 0).schema) as out:
        for first, end in pairwise(edges):
            out.write_table(row_group(first, end))
    if not run.keep_journal:
        (folder / files.JOURNAL).unlink(missing_ok=True)


def _parquet_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    types = {f.name: f.type for f in schema} | {"event_times_s.list.element": _TIME}
    encodings = {name: _ENCODINGS[kind] for name, kind in types.items() if kind in _ENCODINGS}
    return pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False, column_encoding=encodings)
