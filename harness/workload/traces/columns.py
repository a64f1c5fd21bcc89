"""A trace's cells by role, and how they are gathered from rows whose keys may differ."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby, islice, repeat, tee
from typing import Any

import msgspec
import pyarrow as pa

from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.workload.requests import VerbatimRequest
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.conversations import NESTING_KEYS, Omissions, Skipped, dotted, flatten, read_prompt
from cbench.harness.workload.traces.formats import TraceLayout, loose_prompt, missing_columns, recognise
from cbench.harness.workload.traces.records import rows_within, speed_bench_rows
from cbench.harness.workload.traces.rows import Conversation
from cbench.harness.workload.traces.spans import NO_CALL, is_other_span
from cbench.harness.workload.traces.verbatim import NO_REQUEST, is_request, token_ids_in, verbatim_request

MAX_ROWS = 50_000_000
CHUNK_ROWS = 10_000
_TEXT_ROLES = ("prompt", "context", "system", "history", "response")


@dataclass(frozen=True)
class TraceTable:
    layout: TraceLayout
    columns: dict[str, pa.ChunkedArray]  # by role
    locate: Callable[[int], str]  # where a row is in the file, like "line 7"
    omitted: Omissions
    malformed: str | None = None  # a note on the rows that could not be parsed, or are no requests
    messages: list[Conversation | None] = field(default_factory=list)
    verbatim: list[VerbatimRequest | str] = field(default_factory=list)  # a text says why the row is no request
    delimiter: str = ","
    is_text_file: bool = True
    is_plain_text: bool = False  # with a prompt on each line


class NoColumns(BadInput):
    """The file has no prompt and no length under a usual name."""

    loose_prompt: str | None = None  # a column of text that could be the prompt


def unknown_columns(names: Iterable[str], trace: TraceConfig, texts: Iterable[str]) -> BadInput:
    """`texts` are the names that may be those of columns of text."""
    names = list(names)
    listed = ", ".join(names)[:200]
    if not listed:
        return BadInput(f"{trace.path} has no rows; a trace has the columns timestamp, input_length and output_length")
    if missing := missing_columns(names, trace.columns):
        return BadInput(f"{trace.path} has no column {missing[0]}, which trace.columns names; it has {listed}")
    error = NoColumns(
        f"{trace.path}: its columns ({listed}) match no trace format; name them timestamp, input_length and "
        "output_length, or prompt, or map each like --set trace.columns.input_length=NAME"
    )
    error.loose_prompt = loose_prompt(texts)
    return error


def check_rows(count: int, trace: TraceConfig) -> None:
    if count > MAX_ROWS:
        raise BadInput(f"{trace.path} has more than {MAX_ROWS:,} rows; split it")


def malformed_note(count: int, first: str) -> str:
    return f"skipped {pluralize(count, 'malformed row')}; the first is {first}"


def from_arrow_table(
    table: pa.Table, layout: TraceLayout, locate: Callable[[int], str], trace: TraceConfig
) -> TraceTable:
    """`table` has the layout's columns under the file's names."""
    omitted = Omissions(dict.fromkeys(layout.unused))
    if "prompt" not in layout.columns:
        return TraceTable(layout, {role: table[name] for role, name in layout.columns.items()}, locate, omitted)
    rows = (row for batch in table.to_batches(CHUNK_ROWS) for row in batch.to_pylist())
    filled = ((number, row) for number, row in enumerate(rows) if any(row.values()))
    return read_objects(filled, trace, locate, omitted)


def read_objects(
    items: Iterable[tuple[int, object]],
    trace: TraceConfig,
    place: Callable[[int], str],
    omitted: Omissions | None = None,
) -> TraceTable:
    builder = ColumnBuilder(trace, omitted)
    builder.add(items)
    return builder.finish(place)


class ColumnBuilder:
    """Gathers rows, whose keys may differ, into one column for each role."""

    def __init__(self, trace: TraceConfig, omitted: Omissions | None = None) -> None:
        self._trace, self._omitted = trace, omitted or Omissions()
        self._chunks: list[dict[str, pa.Array]] = []
        self._sizes: list[int] = []
        self._layouts: dict[tuple[str, ...], TraceLayout | None] = {}  # by a row's keys
        self._used: dict[tuple[str, ...], TraceLayout | None] = {}  # those of the rows that were added
        self._numbers, self._malformed = array("q"), array("q")
        self._skipped: dict[Skipped, list[int]] = {}
        self._other_texts: dict[str, None] = {}  # the keys that hold text in rows with no layout
        self._sessions = map("session {}".format, count())
        self._messages: list[Conversation | None] = []
        self._verbatim: list[VerbatimRequest | str] = []

    def add(self, items: Iterable[tuple[int, object]]) -> None:
        """Each item comes with its number in the file."""
        rows = self._opened(self._flat_rows(items))
        for chunk in iter(lambda: list(islice(rows, CHUNK_ROWS)), []):
            self._add_chunk(chunk)
            if len(self._malformed) >= CHUNK_ROWS and not self._numbers:
                raise self._unknown_columns()

    def _flat_rows(self, items: Iterable[tuple[int, object]]) -> Iterator[tuple[int, object]]:
        for number, item in items:
            if type(item) is Skipped or (type(item) is dict and NESTING_KEYS.isdisjoint(item)):
                yield number, item
            else:
                yield from ((number, row) for row in flatten(item, next(self._sessions)))

    def _opened(self, rows: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """In a row with no prompt, nested keys are columns. An object that is no row may hold a list of them."""
        for number, row in rows:
            if type(row) is not dict:
                yield number, row
            elif (within := self._rows_within(row)) is not None:
                yield from self._flat_rows((number, each) for each in within)
            elif self._has_prompt(row):
                yield number, row
            else:
                flat = dotted(row) if dict in map(type, row.values()) else row
                if self._layout(tuple(flat)):
                    yield number, flat
                else:
                    yield from self._listed_rows(number, flat)

    def _rows_within(self, row: dict[str, object]) -> list[object] | None:
        if "question_id" in row and "messages" in row and not self._trace.verbatim:
            return speed_bench_rows(row)
        return None if self._layout(_keys(row)) else rows_within(row, next(self._sessions), self._omitted)

    def _listed_rows(self, number: int, item: dict[str, object]) -> Iterator[tuple[int, Any]]:
        """Those of its first list that begins with a row. An item with no such list stands for itself."""
        for cells in item.values():
            if type(cells) is list and dict in map(type, cells):
                items = ((number, cell if type(cell) is dict else None) for cell in cells)
                probe, inner = tee(self._opened(self._flat_rows(items)))
                first = next((row for _, row in probe if type(row) is dict), None)
                del probe  # it would keep every row that the other yields
                if first and self._layout(_keys(first)):
                    yield from inner
                    return
        yield number, item

    def _has_prompt(self, row: dict[str, object]) -> bool:
        """A logged response may have settings under such a name, as the Responses API has under `text`."""
        layout = self._layout(_keys(row))
        if not layout or "prompt" not in layout.columns:
            return False
        return type(row.get("usage")) is not dict or type(row[layout.columns["prompt"]]) in (str, list)

    def _layout(self, keys: tuple[str, ...]) -> TraceLayout | None:
        if keys not in self._layouts:
            self._layouts[keys] = recognise(keys, self._trace.columns)
        return self._layouts[keys]

    def add_numbers(self, table: pa.Table, first: int) -> bool:
        """A faster way to add consecutive rows. It takes them only if they all hold the same fields, and no prompt."""
        keys = tuple(table.column_names)
        layout = recognise(keys, self._trace.columns)
        if not layout or "prompt" in layout.columns or not NESTING_KEYS.isdisjoint(keys):
            return False
        if self._trace.verbatim or any(cells.null_count for cells in table.columns):
            return False
        self._used[keys] = layout
        self._omitted.fields |= dict.fromkeys(layout.unused)
        self._numbers.extend(range(first, first + len(table)))
        self._append({role: table[name].combine_chunks() for role, name in layout.columns.items()}, len(table))
        return True

    def _append(self, chunk: dict[str, pa.Array], size: int) -> None:
        check_rows(len(self._numbers), self._trace)
        self._chunks.append(chunk)
        self._sizes.append(size)

    def _unknown_columns(self, place: Callable[[int], str] | None = None) -> BadInput:
        names = dict.fromkeys(key for keys in self._used for key in keys)
        if not names and (self._skipped or self._malformed) and place:
            return BadInput(f"{self._trace.path} has no rows that can be read: {self._skipped_note(place)}")
        return unknown_columns(names, self._trace, self._other_texts)

    def _skipped_note(self, place: Callable[[int], str]) -> str | None:
        notes = [malformed_note(len(self._malformed), place(self._malformed[0]))] if self._malformed else []
        for (noun, reason), numbers in self._skipped.items():
            notes.append(f"skipped {pluralize(len(numbers), noun)} {reason}; the first is {place(numbers[0])}")
        return "; ".join(notes) or None

    def _skip(self, keys: tuple[str, ...], numbers: tuple[int, ...], objects: tuple[Any, ...]) -> None:
        self._other_texts |= dict.fromkeys(key for key in keys if type(objects[0].get(key)) is str)
        otherwise = self._skipped.setdefault(NO_CALL, []) if is_other_span(keys) else self._malformed
        for number, row in zip(numbers, objects, strict=True):
            (self._skipped.setdefault(row, []) if type(row) is Skipped else otherwise).append(number)

    def _add_chunk(self, rows: list[tuple[int, Any]]) -> None:
        cells: dict[str, list[object]] = {}
        size = 0
        for keys, group in groupby(rows, lambda row: _keys(row[1]) if type(row[1]) is dict else ()):
            numbers, objects = zip(*group, strict=True)
            layout = self._used[keys] = self._layout(keys)
            if not layout:
                self._skip(keys, numbers, objects)
                continue
            for role, values in self._cells(objects, layout).items():
                column = cells.setdefault(role, [])
                column += [None] * (size - len(column)) + values
            self._numbers.extend(numbers)
            size += len(objects)
        self._append({role: _as_array(column + [None] * (size - len(column))) for role, column in cells.items()}, size)

    def _cells(self, objects: tuple[Any, ...], layout: TraceLayout) -> dict[str, list[object]]:
        plain = {role: name for role, name in layout.columns.items() if role not in _TEXT_ROLES}
        cells: dict[str, list[object]] = {role: [row[name] for row in objects] for role, name in plain.items()}
        if self._trace.verbatim:
            return cells | self._verbatim_cells(objects, layout, cells.get("input_length"))
        self._omitted.fields |= dict.fromkeys(layout.unused)
        self._omitted.has_requests |= is_request(layout)
        if "prompt" in layout.columns:
            whole = self._trace.conversation == "whole" if self._trace.conversation else not layout.is_sharegpt
            prompts = [read_prompt(row, layout, whole, self._omitted) for row in objects]
            self._messages += [None] * (len(self._numbers) - len(self._messages)) + [p.messages for p in prompts]
            cells |= {"prompt": [p.text for p in prompts], "response": [p.response for p in prompts]}
        return cells

    def _verbatim_cells(
        self, objects: tuple[Any, ...], layout: TraceLayout, lengths: list[object] | None
    ) -> dict[str, list[object]]:
        """The texts only give the lengths, so a prompt that has none, such as an image, gets a space."""
        if not is_request(layout):
            self._verbatim += [NO_REQUEST] * len(objects)
            return {"prompt": [None] * len(objects)}
        self._verbatim += [verbatim_request(row, layout) for row in objects]
        prompts = [read_prompt(row, layout, True, Omissions()) for row in objects]
        tools = [msgspec.json.encode(row["tools"]).decode() if row.get("tools") else "" for row in objects]
        ids = [token_ids_in(row[layout.columns["prompt"]]) for row in objects]
        return {
            "prompt": [text + (prompt.text or " ") for text, prompt in zip(tools, prompts, strict=True)],
            "response": [prompt.response for prompt in prompts],
            "input_length": [own or given for own, given in zip(ids, lengths or repeat(None), strict=False)],
        }

    def finish(self, place: Callable[[int], str]) -> TraceTable:
        """`place` turns an item's number into its place in the file."""
        layouts = [layout for layout in self._used.values() if layout]
        if not layouts:
            raise self._unknown_columns(place)
        merged = TraceLayout(
            next((layout.format for layout in layouts if layout.format.time_unit), layouts[0].format),
            {role: name for layout in layouts for role, name in layout.columns.items()},
            {role: unit for layout in layouts for role, unit in layout.units.items()},
            [],
        )
        roles = dict.fromkeys(role for chunk in self._chunks for role in chunk)
        chunks, numbers = list(zip(self._chunks, self._sizes, strict=True)), self._numbers
        return TraceTable(
            merged,
            {role: _concatenate([chunk.get(role, pa.nulls(size)) for chunk, size in chunks]) for role in roles},
            lambda row: place(numbers[row]),
            self._omitted,
            self._skipped_note(place),
            self._messages + [None] * (len(numbers) - len(self._messages)) if any(self._messages) else [],
            self._verbatim,
        )


def _keys(row: dict[str, object]) -> tuple[str, ...]:
    """Beside `input`, the Responses API has settings under two names that elsewhere hold the prompt."""
    if "input" not in row:
        return tuple(row)
    return tuple(f"{key} settings" if key in ("text", "prompt") and type(row[key]) is dict else key for key in row)


def _as_array(values: list[object]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # mixed types are read from their text, like the cells of a CSV
        return pa.array([None if value is None else str(value) for value in values], pa.string())


def _concatenate(arrays: list[pa.Array]) -> pa.ChunkedArray:
    try:
        return pa.concat_tables([pa.table({"cells": part}) for part in arrays], promote_options="permissive")["cells"]
    except pa.ArrowException:
        texts = [[None if value is None else str(value) for value in part.to_pylist()] for part in arrays]
        return pa.chunked_array(texts, pa.string())
