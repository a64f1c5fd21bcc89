"""A trace's cells by role, and how they are gathered from rows whose keys may differ."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice, repeat
from typing import Any

import msgspec
import pyarrow as pa

from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.workload.requests import VerbatimRequest
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.conversations import BODY, NESTING_KEYS, Omissions, flatten, read_prompt
from cbench.harness.workload.traces.formats import TraceLayout, missing_columns, recognise
from cbench.harness.workload.traces.rows import Conversation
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
    malformed: str | None = None  # a note on the rows that could not be parsed
    messages: list[Conversation | None] = field(default_factory=list)
    verbatim: list[VerbatimRequest | str] = field(default_factory=list)  # a text says why the row is no request
    delimiter: str = ","
    is_text_file: bool = True
    is_plain_text: bool = False  # with a prompt on each line


def unknown_columns(names: Iterable[str], trace: TraceConfig) -> BadInput:
    names = list(names)
    listed = ", ".join(names)[:200]
    if not listed:
        return BadInput(f"{trace.path} has no rows; a trace has the columns timestamp, input_length and output_length")
    if missing := missing_columns(names, trace.columns):
        return BadInput(f"{trace.path} has no column {missing[0]}, which trace.columns names; it has {listed}")
    return BadInput(
        f"{trace.path}: its columns ({listed}) match no trace format; name them timestamp, input_length and "
        "output_length, or prompt, or map each like --set trace.columns.input_length=NAME"
    )


def check_rows(count: int, trace: TraceConfig) -> None:
    if count > MAX_ROWS:
        raise BadInput(f"{trace.path} has more than {MAX_ROWS:,} rows; split it")


def malformed_note(count: int, first: str) -> str:
    return f"skipped {pluralize(count, 'malformed row')}; the first is {first}"


class ColumnBuilder:
    """Gathers rows, whose keys may differ, into one column for each role."""

    def __init__(self, trace: TraceConfig, omitted: Omissions | None = None) -> None:
        self._trace, self._omitted = trace, omitted or Omissions()
        self._chunks: list[dict[str, pa.Array]] = []
        self._sizes: list[int] = []
        self._layouts: dict[tuple[str, ...], TraceLayout | None] = {}  # by a row's keys
        self._used: dict[tuple[str, ...], TraceLayout | None] = {}  # those of the rows that were added
        self._numbers, self._malformed = array("q"), array("q")
        self._messages: list[Conversation | None] = []
        self._verbatim: list[VerbatimRequest | str] = []

    def add(self, items: Iterable[tuple[int, object]]) -> None:
        """Each item comes with its number in the file."""
        rows = self._opened(_flat_rows(items))
        for chunk in iter(lambda: list(islice(rows, CHUNK_ROWS)), []):
            self._add_chunk(chunk)
            if len(self._malformed) >= CHUNK_ROWS and not self._numbers:
                raise self._unknown_columns()

    def _opened(self, rows: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """In a row with no prompt, nested keys are columns. An object that is no row may hold a list of them."""
        for number, row in rows:
            if type(row) is not dict or self._has_prompt(row):
                yield number, row
                continue
            flat = _dotted(row) if dict in map(type, row.values()) else row
            lists = () if self._layout(tuple(flat)) else (cell for cell in flat.values() if type(cell) is list and cell)
            for cells in lists:
                inner = self._opened(_flat_rows((number, cell) for cell in cells if type(cell) is dict))
                if (first := next(inner, None)) and type(first[1]) is dict and self._layout(_keys(first[1])):
                    yield first
                    yield from inner
                    break
            else:
                yield number, flat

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

    def _unknown_columns(self) -> BadInput:
        return unknown_columns(dict.fromkeys(key for keys in self._used for key in keys), self._trace)

    def _add_chunk(self, rows: list[tuple[int, Any]]) -> None:
        cells: dict[str, list[object]] = {}
        size = 0
        for keys, group in groupby(rows, lambda row: _keys(row[1]) if type(row[1]) is dict else ()):
            numbers, objects = zip(*group, strict=True)
            layout = self._used[keys] = self._layout(keys)
            if not layout:
                self._malformed.extend(numbers)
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
            "input_length": [count or given for count, given in zip(ids, lengths or repeat(None), strict=False)],
        }

    def finish(self, place: Callable[[int], str]) -> TraceTable:
        """`place` turns an item's number into its place in the file."""
        layouts = [layout for layout in self._used.values() if layout]
        if not layouts:
            raise self._unknown_columns()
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
            malformed_note(len(self._malformed), place(self._malformed[0])) if self._malformed else None,
            self._messages + [None] * (len(numbers) - len(self._messages)) if any(self._messages) else [],
            self._verbatim,
        )


def _flat_rows(items: Iterable[tuple[int, object]]) -> Iterator[tuple[int, object]]:
    for number, item in items:
        if type(item) is dict and NESTING_KEYS.isdisjoint(item):
            yield number, item
        else:
            yield from ((number, row) for row in flatten(item, number))


def _keys(row: dict[str, object]) -> tuple[str, ...]:
    """Beside `input`, the Responses API has settings under two names that elsewhere hold the prompt."""
    if "input" not in row:
        return tuple(row)
    return tuple(f"{key} settings" if key in ("text", "prompt") and type(row[key]) is dict else key for key in row)


def _dotted(row: dict[str, Any], path: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in row.items():
        if type(value) is dict:
            flat |= _dotted(value, f"{path}{key}.") if key != BODY else {}
        elif value is not None:
            flat[path + key] = value
    return flat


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
