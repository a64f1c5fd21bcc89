"""From a trace file to the rows that a workload replays. Whatever is skipped, clipped or reordered is counted."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbench.harness.arrays import Floats, Ints
from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize, seconds
from cbench.harness.workload.schedule.sampling import Seed
from cbench.harness.workload.spec.units import MAX_TOKENS
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.cells import read_lengths, read_times
from cbench.harness.workload.traces.rows import HashIds, TraceRows, coarse_tick
from cbench.harness.workload.traces.tables import TraceTable, read_table

_CHARACTERS_PER_TOKEN = 4


def read_trace(trace: TraceConfig) -> TraceRows:
    """Times are from the first row kept, at the trace's own speed."""
    path = Path(trace.path)
    if not path.is_file():
        raise BadInput(f"the trace {path} does not exist; its path is relative to the workload file")
    return _read(trace.model_copy(update={"speed": None, "rate": None}), path.stat().st_mtime_ns)


@lru_cache(maxsize=2)  # a study replays one trace many times
def _read(trace: TraceConfig, _modified: int) -> TraceRows:
    notes: list[str] = []
    rows = _usable_rows(read_table(trace), trace, notes)
    pa.default_memory_pool().release_unused()
    if rows.times is not None:
        rows = _in_order(rows, rows.times, trace, notes)
    elif trace.start or trace.end:
        raise BadInput(f"{trace.path} has no times, so trace.start and trace.end cannot choose a window; use requests")
    rows = replace(
        rows,
        prompt_tokens=_resized(rows.prompt_tokens, trace.scale_prompt, trace.max_prompt, "prompt", notes),
        blocks=rows.blocks
        and replace(rows.blocks, tokens=max(round(rows.blocks.tokens * (trace.scale_prompt or 1)), 1)),
    )
    if rows.output_tokens is not None:
        outputs = _resized(rows.output_tokens, trace.scale_output, trace.max_output, "output", notes)
        rows = replace(rows, output_tokens=outputs)
    return replace(rows, notes=tuple(f"{Path(trace.path).name}: {note}" for note in notes))


def _usable_rows(table: TraceTable, trace: TraceConfig, notes: list[str]) -> TraceRows:
    columns = table.columns
    if not (total := len(next(iter(columns.values())))):
        raise BadInput(f"{trace.path} has no rows that can be read")
    has_text = "prompt" in columns and _holds_text(columns["prompt"])
    prompts, outputs = _lengths(table, "input_length", "prompt"), _lengths(table, "output_length", "reply")
    if prompts is None:
        raise BadInput(f"{trace.path}: the column {table.layout.columns['prompt']} holds no text")
    if "input_length" not in columns:
        notes.append(f"lengths are estimated at {_CHARACTERS_PER_TOKEN} characters a token until a server counts them")
    times, assumed = read_times(table, trace) if "timestamp" in columns else (None, [])
    notes += assumed

    lengths = [values for values in (prompts, outputs) if values is not None]
    missing = [~np.isfinite(values) for values in (*lengths, times) if values is not None]
    if has_text:
        missing.append(~np.asarray(pc.is_valid(columns["prompt"])))
    keep = ~np.logical_and.reduce(missing) if len(missing) > 1 else np.ones(total, bool)  # empty rows are no fault
    for values in lengths:
        if (absurd := (values < 0) | (values > MAX_TOKENS)).any():
            row = int(absurd.argmax())
            raise BadInput(
                f"{trace.path}: row {row + 1} has a length of {values[row]:,.0f}; "
                f"a length lies between 0 and {MAX_TOKENS:,}, so correct or remove the row"
            )
    faults = {
        "with a missing or unreadable value": np.logical_or.reduce(missing),
        "with a length of 0, as failed requests have": np.logical_or.reduce([values < 0.5 for values in lengths]),
    }
    if table.broken_rows:
        notes.append(f"skipped {pluralize(table.broken_rows, 'malformed row')}")
    for reason, found in faults.items():
        if count := int((found & keep).sum()):
            notes.append(f"skipped {pluralize(count, 'row')} {reason}; the first is row {(found & keep).argmax() + 1}")
        keep &= ~found
    if not keep.any():
        raise BadInput(f"{trace.path} has no usable rows: {'; '.join(notes) or 'all are empty'}")
    rows = TraceRows(
        prompt_tokens=_whole(prompts),
        output_tokens=None if outputs is None else _whole(outputs),
        times=times,
        texts=columns["prompt"].to_pylist() if has_text else None,
        blocks=_blocks(table, trace) if "hash_ids" in columns else None,
    )
    return rows if keep.all() else rows.take(np.flatnonzero(keep))


def _holds_text(cells: pa.ChunkedArray) -> bool:
    return cells.type in (pa.string(), pa.large_string()) and cells.null_count < len(cells)


def _lengths(table: TraceTable, counts: str, texts: str) -> Floats | None:
    if counts in table.columns:
        return read_lengths(table.columns[counts])
    if texts in table.columns and _holds_text(table.columns[texts]):
        return np.ceil(read_lengths(pc.utf8_length(table.columns[texts])) / _CHARACTERS_PER_TOKEN)
    return None


def _whole(values: Floats) -> Ints:
    return np.rint(np.nan_to_num(values, posinf=0, neginf=0)).astype(np.int64)


def _blocks(table: TraceTable, trace: TraceConfig) -> HashIds:
    lists = table.columns["hash_ids"]
    if not pa.types.is_nested(lists.type):
        found = [[int(n) % 2**63 for n in re.findall(r"\d{1,30}", str(text or ""))] for text in lists.to_pylist()]
        lists = pa.chunked_array([found], pa.list_(pa.int64()))
    try:
        counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
        ids = pc.list_flatten(lists).cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
    except pa.ArrowException as error:
        raise BadInput(f"{trace.path}: hash_ids must hold lists of whole numbers") from error
    return HashIds(ids, counts.cumsum() - counts, counts, trace.block_tokens or table.layout.format.block_tokens)


def _in_order(rows: TraceRows, times: Floats, trace: TraceConfig, notes: list[str]) -> TraceRows:
    if late := int((times < np.maximum.accumulate(times)).sum()):
        notes.append(f"sorted {pluralize(late, 'row')} that came after a later time")
    order = np.argsort(times, kind="stable")
    times = (times[order] - times[order[0]]).round(9)
    first, last = np.searchsorted(times, [trace.start or 0, trace.end or np.inf])
    if first == last:
        raise BadInput(f"{trace.path}: no rows lie between trace.start and trace.end; it spans {seconds(times[-1])}")
    if left_out := len(times) - (last - first):
        notes.append(f"left out {pluralize(int(left_out), 'row')} outside the window")
    rows, times = rows.take(order[first:last]) if late or left_out else rows, times[first:last]
    if (tick := coarse_tick(times)) and trace.spread:
        times = np.sort(times + Seed(("spread",)).generator().uniform(0, tick, len(times)))
        notes.append(f"spread arrivals over its clock's tick of {seconds(tick)}")
    elif tick:
        notes.append(f"its clock ticks every {seconds(tick)}, so arrivals bunch; --set trace.spread=true spreads them")
    return replace(rows, times=times - times[0], tick_s=tick)


def _resized(lengths: Ints, scale: float | None, most: int | None, what: str, notes: list[str]) -> Ints:
    if scale:
        lengths = np.rint(lengths * scale).clip(1, MAX_TOKENS).astype(np.int64)
    if most and (clipped := int((lengths > most).sum())):
        notes.append(f"clipped {pluralize(clipped, what)} to {most:,} tokens")
        lengths = lengths.clip(max=most)
    return lengths
