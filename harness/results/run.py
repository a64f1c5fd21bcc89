"""A run in memory, read from its Parquet files or from its journal."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from cbench.harness.arrays import Floats, Ints, Mask, encode_texts
from cbench.harness.arrow import from_arrow
from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.results import folder as files
from cbench.harness.results import parquet
from cbench.harness.results.columns import Columns, concatenate
from cbench.harness.results.folder import RunInfo, read_info
from cbench.harness.results.journal import JournalReader, is_being_written
from cbench.harness.results.records import FleetRecord, Record, RecordBatch, ServerStats
from cbench.harness.results.reuse import Use, analyse_reuse, uses_of

# Each column's kind in requests.parquet. `int | None` is a float in memory, so that NaN can stand for null.
_COUNT = int | None
_RECORD_COLUMNS: dict[str, Any] = {
    "outcome": str,
    "error": str,
    "scheduled_s": float,
    "sent_s": float,
    "prompt_tokens": _COUNT,
    "output_tokens": int,
    "reply_digest": str,
    "index": int,
    "turn": int,
    "due_s": float,
    "begun_s": float,
    "first_answer_s": float,
    "ended_s": float,
    "asked_prompt_tokens": _COUNT,
    "asked_output_tokens": int,
    "counted_by": str,
    "finish_reason": str,
    "code": str,
    "request_id": str,
    "replica": int,
    "buffered": bool,
    "resent": bool,
    "hidden_reasoning_tokens": int,
    "session": _COUNT,
    "session_turns": _COUNT,
    "agent": int,
    "model": str,
    "thinned_max_itl_s": float,
}
_SERVER_COLUMNS: dict[str, Any] = {
    name: list if name.endswith("_at_s") else float if name.endswith("_s") else _COUNT
    for name in ServerStats.__struct_fields__
}
_KINDS = {"class": str} | _RECORD_COLUMNS | _SERVER_COLUMNS
_DTYPES = {str: object, list: object, _COUNT: float}
_ADDED_AFTER_0_1: dict[str, Any] = {"buffered": False, "resent": False, "hidden_reasoning_tokens": 0, "agent": 0}
_ADDED_AFTER_0_1 |= dict.fromkeys(
    ("preempted_at_s", "resumed_at_s", "session", "session_turns", "reusable_tokens", "model", "thinned_max_itl_s")
)
_ADDED_AFTER_0_1 |= dict.fromkeys(
    ServerStats.__struct_fields__[ServerStats.__struct_fields__.index("offloaded_tokens") :]
)
_OUTPUT_COLUMNS = ("first_token_s", "output_tokens", "asked_output_tokens")
_EVENT_COLUMNS = ("event_times_s", "event_tokens")
_FIRST_COLUMNS = ("id", "class", "outcome", "good", "error", "scheduled_s", "sent_s", "first_token_s", "last_token_s")
_RECORDS_PER_TABLE = 2000  # bounds the memory that reading takes
_NO_STATS = ServerStats()
_KILLED = "the run was killed, and its records were recovered from the journal"
_RESULTS_NOT_WRITTEN = "the run ended without writing its results, as on a full disk; its records were recovered"


class Events(Struct, frozen=True, dict=True):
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

    def take(self, order: Ints) -> Events:
        """Empties the buffer."""
        starts = np.array(self._starts)
        spans = list(map(slice, starts[order].tolist(), starts[order + 1].tolist()))
        tokens, self._tokens = b"".join(map(memoryview(self._tokens).__getitem__, spans)), array("i")
        times, self._times = b"".join(map(memoryview(self._times).__getitem__, spans)), array("d")
        self._starts = [0]
        return Events(
            np.frombuffer(times), np.frombuffer(tokens, np.int32), np.append(0, np.diff(starts)[order].cumsum())
        )


class Run(Struct, frozen=True):
    info: RunInfo
    requests: Columns  # in order of arrival
    events: Events
    steps: Columns | None = None
    samples: Columns | None = None  # the server's scraped metrics
    keep_journal: bool = False  # it is damaged, and may hold more than could be read


def read_run(folder: Path) -> Run:
    info, path = read_info(folder), folder / files.JOURNAL
    if not path.exists():
        return _read_parquet(folder, info)
    if is_being_written(path):
        raise BadInput(f"the run in {folder} is still going; wait for it, or stop it with Ctrl-C")
    journal = JournalReader(path)
    run = run_from_batches(replace(info), journal)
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
        table = parquet.read_table(folder / files.REQUESTS)
        steps, samples = (
            parquet.as_columns(parquet.read_table(path)) if path.exists() else None
            for path in (folder / files.STEPS, folder / files.SAMPLES)
        )
        times, tokens = (table[name].combine_chunks() for name in _EVENT_COLUMNS)
        events = Events(from_arrow(times.values), from_arrow(tokens.values), from_arrow(times.offsets).astype(int))
        columns = {name: from_arrow(table[name]) for name in table.column_names if name not in _EVENT_COLUMNS}
        columns |= {name: np.full(len(table), value) for name, value in _ADDED_AFTER_0_1.items() if name not in columns}
        if not info.config.target.generates:
            columns |= dict.fromkeys(_OUTPUT_COLUMNS, np.zeros(len(table))) | {"first_token_s": columns["last_token_s"]}
        columns |= {name: columns[name].astype(_DTYPES.get(kind, kind), copy=False) for name, kind in _KINDS.items()}
        columns["reusable_tokens"] = columns["reusable_tokens"].astype(float, copy=False)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise BadInput(f"the records in {folder} are missing or damaged: {error}") from error
    return Run(info, Columns.of(columns), events, steps, samples)


class RunBuilder:
    """Gathers a run's batches into columns."""

    def __init__(self) -> None:
        self._tables: list[dict[str, NDArray[Any]]] = []
        self._steps: list[Columns] = []
        self._samples: list[dict[str, float]] = []
        self._loop_lags_s: list[float] = []
        self._in_flight: dict[tuple[str, int, int], Record] = {}
        self._abandoned: dict[str, ServerStats] = {}
        self._pending: list[Record] = []
        self._events = _EventBuffer()
        self._uses: list[Use] = []
        self._now_s, self._fleet = 0.0, FleetRecord()

    def add(self, batch: RecordBatch) -> None:
        for record in batch.begun:
            self._in_flight[record.traffic_class, record.index, record.turn] = record
        for record in batch.records if self._in_flight else ():
            self._in_flight.pop((record.traffic_class, record.index, record.turn), None)
        self._pending += batch.records
        self._uses += [*uses_of(batch.unmeasured, measured=False), *uses_of(batch.records, measured=True)]
        if len(self._pending) > _RECORDS_PER_TABLE:
            self._add_pending()
        self._steps += batch_steps(batch)
        self._samples += batch.samples
        if batch.discard_engine_data:
            self._steps, self._samples = [], []
        self._loop_lags_s += batch.loop_lag_s
        self._abandoned |= batch.abandoned
        self._now_s, self._fleet = max(self._now_s, batch.now_s), batch.fleet or self._fleet

    def finish(self, info: RunInfo) -> Run:
        """Also sets the end time, the fleet, the client's loop lag and the cache's curve in `info`."""
        info.ended_s, info.fleet = self._now_s, self._fleet
        if self._loop_lags_s:
            lags_ms = np.percentile(self._loop_lags_s, [50, 95, 99, 100]) * 1e3
            info.loop_lag_ms = dict(zip(("p50", "p95", "p99", "max"), lags_ms.tolist(), strict=True))
        self._pending += self._in_flight.values()
        self._add_pending()
        columns = {name: np.concatenate([table.pop(name) for table in self._tables]) for name in _KINDS}
        self._add_abandoned(columns)
        names, class_ids = encode_texts(columns["class"])
        order = np.lexsort([class_ids, columns["index"], columns["scheduled_s"]])
        is_declared = np.array([name in info.classes for name in names], bool)  # a damaged journal may garble a name
        order = order[is_declared[class_ids[order]]]
        events = self._events.take(order)
        columns = {name: columns.pop(name)[order] for name in _KINDS} | {
            "id": np.arange(len(order)),
            "first_token_s": events.at(events.times, events.starts[:-1]),
            "last_token_s": events.at(events.times, events.starts[1:] - 1),
        }
        columns["reusable_tokens"] = np.full(len(order), np.nan)
        if self._uses:
            reusable, info.cache_curve = analyse_reuse(self._uses, info.config.target)
            keys = zip(columns["class"].tolist(), columns["index"].tolist(), strict=True)
            columns["reusable_tokens"] = np.array(list(map(reusable.get, keys)), float)
        steps = _step_log(self._steps) if self._steps else None
        return Run(info, Columns.of(columns), events, steps, _sample_log(self._samples) if self._samples else None)

    def _add_pending(self) -> None:
        records, self._pending = self._pending, []
        self._events.add(records)
        fields = _by_field(Record, records)
        fields |= _by_field(ServerStats, [stats or _NO_STATS for stats in fields["server_stats"]])
        fields["class"] = fields["traffic_class"]
        self._tables.append({name: _column(fields[name], kind) for name, kind in _KINDS.items()})

    def _add_abandoned(self, columns: dict[str, NDArray[Any]]) -> None:
        ids = columns["request_id"].tolist() if self._abandoned else []
        rows = [row for row, request_id in enumerate(ids) if request_id in self._abandoned]
        for name, values in _by_field(ServerStats, [self._abandoned[ids[row]] for row in rows]).items():
            columns[name][rows] = _column(values, _KINDS[name])


def run_from_batches(info: RunInfo, batches: Iterable[RecordBatch]) -> Run:
    builder = RunBuilder()
    for batch in batches:
        builder.add(batch)
    return builder.finish(info)


def batch_steps(batch: RecordBatch) -> list[Columns]:
    """The steps of a batch, in whichever form it has them."""
    if batch.step_table:
        return [parquet.as_columns(part) for part in pa.ipc.open_stream(batch.step_table)]
    columns = {name: np.array(values, object if name == "blocked_by" else None) for name, values in batch.steps.items()}
    return [Columns.of(columns)] if columns else []


def _by_field(kind: type[Struct], structs: Sequence[Struct]) -> dict[str, Sequence[Any]]:
    columns = zip(*map(astuple, structs), strict=True) if structs else [()] * len(kind.__struct_fields__)
    return dict(zip(kind.__struct_fields__, columns, strict=True))


def _column(values: Sequence[Any], kind: Any) -> NDArray[Any]:
    if kind is list:
        return np.fromiter((np.array(times) if times else None for times in values), object, len(values))
    return np.array(values, _DTYPES.get(kind, kind))


def _step_log(parts: list[Columns]) -> Columns:
    names = mode(part.names for part in parts)  # a damaged journal may garble a name
    steps = concatenate([part for part in parts if part.names == names])
    if "replica" in steps:  # a simulated replica may hand in its steps late
        places = [steps[name] for name in ("rank", "replica") if name in steps]
        steps = steps.take(np.lexsort([*places, steps["start_s"]]))
    if len(steps) and steps["start_s"][0] < 0:  # leave out the warm-up
        steps = steps.take(steps["start_s"] + steps["duration_s"] > 0)
    return steps


def _sample_log(samples: Sequence[Mapping[str, float]]) -> Columns:
    names = dict.fromkeys(name for sample in samples for name in sample)
    return Columns.of({name: np.array([sample.get(name, np.nan) for sample in samples], float) for name in names})


def as_shown(requests: Columns, info: RunInfo) -> Columns:
    """The analysis takes an embedding for one event with no tokens. A user is shown no figure that does not exist."""
    absent = () if info.config.target.generates else _OUTPUT_COLUMNS
    return requests.assign(**dict.fromkeys(absent, np.full(len(requests), np.nan)))


def write_records(folder: Path, run: Run, good: Mask, has_slo: Mask) -> None:
    """Replaces the journal with Parquet files. `good` is null for a request with no SLO."""
    for name, log in ((files.STEPS, run.steps), (files.SAMPLES, run.samples)):
        if log is not None:
            parquet.write_log(folder / name, log)
    files.write_json(folder / files.INFO, run.info)
    requests = as_shown(run.requests, run.info).assign(good=np.where(has_slo, good, np.nan))
    kinds = {name: int if kind == _COUNT else kind for name, kind in _KINDS.items()} | {
        "good": bool,
        "reusable_tokens": int,
    }
    names = dict.fromkeys([*_FIRST_COLUMNS, *requests.names])
    table = pa.table({name: parquet.stored_array(requests[name], kinds.get(name, float)) for name in names})
    lists = dict(zip(_EVENT_COLUMNS, (run.events.times, run.events.tokens), strict=True))
    # Written last, so that where requests.parquet exists, the other files are whole.
    parquet.write_with_lists(folder / files.REQUESTS, table, run.events.starts, lists)
    if not run.keep_journal:
        (folder / files.JOURNAL).unlink(missing_ok=True)
