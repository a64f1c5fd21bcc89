"""From a trace or a dataset to the rows that a workload replays.

A request carries all that its row says, or a note says what was left out. Notes also count the rows that were skipped,
clipped or reordered, and state every unit that was assumed.
"""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbench.harness.arrays import Floats, Ints, Mask
from cbench.harness.arrow import from_arrow
from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize, seconds
from cbench.harness.tokenizer import count_tokens, load_tokenizer
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.segments import Segments
from cbench.harness.workload.spec.units import MAX_TOKENS
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.agents import agent_format, json_items, tracelab_rows
from cbench.harness.workload.traces.cached_tokens import read_cached_tokens, whole_prompts, with_repeats
from cbench.harness.workload.traces.cells import is_text, read_delays, read_lengths, read_times
from cbench.harness.workload.traces.columns import TraceTable, malformed_note
from cbench.harness.workload.traces.conversations import Omissions
from cbench.harness.workload.traces.dag import read_dag
from cbench.harness.workload.traces.encoding import first_undecodable_line
from cbench.harness.workload.traces.folders import NOT_A_TRACE, open_folder
from cbench.harness.workload.traces.hash_ids import read_hash_ids
from cbench.harness.workload.traces.rows import SessionLabels, TraceRows
from cbench.harness.workload.traces.tables import read_rows, read_table
from cbench.harness.workload.traces.verbatim import NO_REQUEST, check_one_api
from cbench.harness.workload.traces.weka import read_weka

CHARACTERS_PER_TOKEN = 4
ESTIMATE_NOTE = f"lengths are estimated at {CHARACTERS_PER_TOKEN} characters a token; --tokenizer counts them exactly"
_UNLIMITED_OUTPUT_TOKENS = 256  # stands for a verbatim row's unknown length, where nothing is sent to find it
_MAX_LISTED_FIELDS = 12
_LONG_PAUSE_S = 600.0


def read_trace(trace: TraceConfig, *, needs_outputs: bool = True) -> TraceRows:
    """Times are from the first row kept, at the trace's recorded speed."""
    return _read(trace.model_copy(update={"speed": None, "rate": None}), needs_outputs, file_version(trace))


def file_version(trace: TraceConfig) -> tuple[int, int]:
    """A cache key that changes with the file."""
    path = Path(trace.path)
    folder = open_folder(path)
    if not (folder or path.is_file()):
        problem = NOT_A_TRACE if path.is_dir() else "does not exist"
        raise BadInput(f"the trace {path} {problem}; its path is relative to the workload file")
    stats = [file.stat() for file in (folder.files if folder else [path])]
    return max(stat.st_mtime_ns for stat in stats), sum(stat.st_size for stat in stats)


@lru_cache(maxsize=2)  # a study replays one trace many times
def _read(trace: TraceConfig, needs_outputs: bool, _version: object) -> TraceRows:
    notes: list[str] = []
    rows = _any_format(trace, needs_outputs, notes)
    pa.default_memory_pool().release_unused()
    if rows.times is not None:
        rows = _in_order(rows, rows.times, trace, notes)
    elif trace.start or trace.end:
        raise BadInput(f"{trace.path} has no times, so trace.start and trace.end cannot choose a window; use requests")
    if rows.cached_tokens is not None:
        rows = with_repeats(rows, rows.cached_tokens, notes)
    if rows.segments and trace.scale_prompt:
        rows = replace(rows, segments=rows.segments.scaled(trace.scale_prompt))
    rows = _with_pauses_capped(rows, trace.max_think, notes)
    if rows.verbatim and (trace.scale_output or trace.max_output):
        notes.append("verbatim rows keep their own limits; scale_output and max_output change only a simulation")
    if rows.texts and (trace.scale_prompt or trace.max_prompt):
        notes.append("real prompts are sent whole; scale_prompt and max_prompt change only a simulation")
    rows = replace(
        rows, prompt_tokens=_resized(rows.prompt_tokens, trace.scale_prompt, trace.max_prompt, "prompt", notes)
    )
    if rows.blocks and trace.scale_prompt:
        rows = replace(rows, blocks=replace(rows.blocks, tokens=max(round(rows.blocks.tokens * trace.scale_prompt), 1)))
    if rows.output_tokens is not None:
        outputs = _resized(rows.output_tokens, trace.scale_output, trace.max_output, "output", notes)
        rows = replace(rows, output_tokens=outputs)
    return replace(rows, notes=tuple(f"{Path(trace.path).name}: {note}" for note in notes))


def _any_format(trace: TraceConfig, needs_outputs: bool, notes: list[str]) -> TraceRows:
    path, skipped, omitted = Path(trace.path), list[str](), Omissions()

    def lengths(texts: list[str]) -> list[int]:
        if trace.tokenizer:
            return count_tokens(load_tokenizer(trace.tokenizer, download=True), texts)
        notes.append(ESTIMATE_NOTE)
        return [-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts]

    name = agent_format(path)
    if name and trace.verbatim:
        raise BadInput(f"{path} is in {name}'s format, whose rows are not whole requests; leave out --verbatim")
    try:
        match name:
            case "Weka":
                rows = read_weka(json_items(path, skipped), trace.block_tokens, notes)
            case "aiperf":
                rows = read_dag(json_items(path, skipped), lengths, omitted)
                notes += _omission_notes(omitted, trace, has_prompts=True)
            case "TraceLab":
                table = read_rows(tracelab_rows(json_items(path, skipped)), trace)
                rows = _usable_rows(table, trace, needs_outputs, notes)
            case _:
                return _usable_rows(read_table(trace, notes), trace, needs_outputs, notes)
    except RecursionError as error:
        raise BadInput(f"{path}: its agents are nested too deeply") from error
    notes += [malformed_note(len(skipped), skipped[0])] if skipped else []
    if not len(rows):
        raise BadInput(f"{path} has no requests that can be read{''.join(f'; {note}' for note in notes[-1:])}")
    return rows


def _with_pauses_capped(rows: TraceRows, max_s: float | None, notes: list[str]) -> TraceRows:
    if rows.think_s is None:
        notes += ["it has no pauses between turns, so max_think does nothing"] * (max_s is not None)
        return rows
    if max_s is None:
        if (longest_s := rows.think_s.max()) > _LONG_PAUSE_S:
            notes.append(f"its longest pause is {seconds(longest_s)}; --set trace.max_think=60s caps the pauses")
        return rows
    if count := int((rows.think_s > max_s).sum()):
        notes.append(f"cut {pluralize(count, 'pause')} to {seconds(max_s)}")
    return replace(rows, think_s=rows.think_s.clip(max=max_s))


def _usable_rows(table: TraceTable, trace: TraceConfig, needs_outputs: bool, notes: list[str]) -> TraceRows:
    columns = table.columns
    if not len(next(iter(columns.values()))):
        raise BadInput(f"{trace.path} has no rows that can be read")
    if table.verbatim and all(request is NO_REQUEST for request in table.verbatim):
        raise BadInput(
            f"{trace.path} has only rows {NO_REQUEST}, so they are not requests to an API; leave out --verbatim"
        )
    texts = columns["prompt"] if "prompt" in columns and is_text(columns["prompt"]) else None
    prompts = _lengths(table, "input_length", "prompt", trace, notes)
    if prompts is None:
        also = f" ({table.malformed})" if table.malformed else ""
        raise BadInput(f"{trace.path}: no row has the text of a prompt or of a user's message{also}")
    if "input_length" not in columns and pc.all(pc.match_substring_regex(texts, r"^[\d.,\s]+$")).as_py():
        name = table.layout.columns["prompt"]
        raise BadInput(
            f"{trace.path}: the column {name} holds only numbers; if they are lengths, "
            f"say so with --set trace.columns.input_length={name}"
        )
    outputs = _lengths(table, "output_length", "response" if needs_outputs else "", trace, notes)
    if table.verbatim:
        outputs = _verbatim_outputs(table, outputs)
    times, sessions, think_s = _timing(table, trace, notes)
    cached = read_cached_tokens(table, trace, notes)
    prompts = whole_prompts(table, prompts, cached, trace, notes)

    segments = None
    if "prefix_group" in columns and cached is None and "hash_ids" not in columns:
        groups = _group_numbers(columns["prefix_group"])
        prefixes = np.nan_to_num(read_lengths(table, "prefix_length", trace)).clip(0, MAX_TOKENS) * (groups >= 0)
        prompts = prompts + prefixes
        segments = Segments.of_prefixes(groups, prefixes.astype(np.int64), _whole(prompts))
        notes += ["a row's prefix_length comes before its own tokens, as in BLIS's traces"] * bool(prefixes.any())
    notes += ["each line is read as one prompt"] * table.is_plain_text

    missing = ~np.isfinite(prompts)
    for values in (times, outputs if needs_outputs else None):
        missing |= False if values is None else ~np.isfinite(values)
    keep = _without_faults(table, missing, [prompts] if outputs is None else [prompts, outputs], trace, notes)
    check_one_api(table.verbatim, keep & bool(table.verbatim), trace.path, table.locate)
    labels = None
    if sessions is not None:
        turns = np.bincount(sessions, keep).astype(np.int64)
        note = f"its rows are the turns of {pluralize(int(np.count_nonzero(turns)), 'session')}"
        if think_s is None:
            labels = SessionLabels(sessions, turns[sessions])
            note += ", and each is sent at its own time"
            if cached is None and not segments and "hash_ids" not in columns:
                note += "; it has no cached_tokens, so no prompt is assumed to repeat an earlier one"
        notes.append(note)
    notes += _omission_notes(table.omitted, trace, has_prompts="prompt" in columns)
    if "prompt" in columns and table.is_text_file and (line := first_undecodable_line(Path(trace.path))):
        notes.append(f"bytes that are not UTF-8 are read as Windows-1252; the first is on line {line}")
    rows = TraceRows(
        prompt_tokens=_whole(prompts),
        output_tokens=_whole(outputs) if outputs is not None and np.isfinite(outputs[keep]).all() else None,
        times=times,
        texts=None if texts is None else texts.fill_null("").to_pylist(),
        messages=table.messages or None,
        verbatim=cast(Any, table.verbatim) or None,  # the rows that are none are not kept
        blocks=read_hash_ids(table, prompts, trace, notes) if "hash_ids" in columns else None,
        segments=segments,
        think_s=think_s,
        session_labels=labels,
        cached_tokens=None if cached is None else _whole(cached),
    )
    if sessions is None or think_s is None:
        return rows if keep.all() else rows.take(np.flatnonzero(keep))
    order = np.flatnonzero(keep)[np.argsort(sessions[keep], kind="stable")]
    return replace(rows.take(order), is_first_turn=np.diff(sessions[order], prepend=-1) != 0)


def _verbatim_outputs(table: TraceTable, recorded: Floats | None) -> Floats:
    """A row needs no length to be sent."""
    limits = np.array([getattr(request, "max_tokens", None) for request in table.verbatim], float)
    outputs = limits if recorded is None else np.where(recorded > 0, recorded, limits)
    return np.nan_to_num(outputs, nan=_UNLIMITED_OUTPUT_TOKENS)


def _lengths(table: TraceTable, count_role: str, text_role: str, trace: TraceConfig, notes: list[str]) -> Floats | None:
    """A row's stated count or, where it has none, the length of its text."""
    counts = read_lengths(table, count_role, trace) if count_role in table.columns else None
    texts = table.columns.get(text_role)
    if texts is None or not is_text(texts):
        return counts
    lengths = np.full(len(texts), np.nan) if counts is None else counts.copy()
    uncounted = np.isnan(lengths) & np.asarray(pc.is_valid(texts))
    if trace.tokenizer and uncounted.any():
        tokenizer = load_tokenizer(trace.tokenizer, download=True)
        lengths[uncounted] = count_tokens(tokenizer, texts.filter(uncounted).to_pylist())
    elif uncounted.any():
        lengths[uncounted] = np.ceil(np.asarray(pc.utf8_length(texts.filter(uncounted))) / CHARACTERS_PER_TOKEN)
        notes += [] if ESTIMATE_NOTE in notes else [ESTIMATE_NOTE]
    return lengths


def _timing(
    table: TraceTable, trace: TraceConfig, notes: list[str]
) -> tuple[Floats | None, Ints | None, Floats | None]:
    """Each row's arrival time and, for a file of sessions, its session's number.

    Unless every turn has its own time, there is also the pause before each.
    """
    columns = table.columns
    times = read_times(table, trace, notes) if "timestamp" in columns else None
    sessions = _session_numbers(columns["session"]) if "session" in columns else None
    is_named = bool(trace.columns and trace.columns.session)
    has_turns = "delay" in columns or "prompt" in columns or "cached_tokens" in columns or is_named
    if times is not None and _every_row_is_timed(table, times, sessions):
        unused = ["delay"] if sessions is not None else ["session", "delay"]
        table.omitted.fields |= {table.layout.columns[role]: None for role in unused if role in columns}
        return times, sessions, None
    delays = np.nan_to_num(read_delays(table, trace, notes), posinf=0).clip(0) if "delay" in columns else None
    if sessions is not None and has_turns:
        first_rows = np.unique(sessions, return_index=True)[1][sessions]
        return (
            None if times is None else times[first_rows],
            sessions,
            np.zeros(len(sessions)) if delays is None else delays,
        )
    if "session" in columns:
        table.omitted.fields[table.layout.columns["session"]] = None
    if delays is None:
        return times, None, None
    notes.append("a row with no timestamp and no earlier turn arrives its delay after the row before it")
    stated = np.full(len(delays), np.nan) if times is None else times
    elapsed = np.where(np.isfinite(stated), 0, delays).cumsum()
    last_stated = np.maximum.accumulate(np.where(np.isfinite(stated), np.arange(len(stated)), 0))
    return np.nan_to_num(stated)[last_stated] + elapsed - elapsed[last_stated], None, None


def _every_row_is_timed(table: TraceTable, times: Floats, sessions: Ints | None) -> bool:
    """With no delays and several times in a session, a row with no time is a fault and not a later turn."""
    is_timed = np.isfinite(times)
    if is_timed.all():
        return True
    if sessions is None or {"delay", "prompt"} & table.columns.keys():
        return False
    return bool(np.bincount(sessions, is_timed).max() > 1)


def _group_numbers(cells: pa.ChunkedArray) -> Ints:
    """The same for equal names, and below 0 for a row with none."""
    if pa.types.is_nested(cells.type):
        cells = pa.chunked_array([[str(cell or "") for cell in cells.to_pylist()]])
    names = pc.utf8_trim_whitespace(cells.cast(pa.string())).combine_chunks()
    is_named = from_arrow(pc.utf8_length(names)) > 0
    codes = from_arrow(names.dictionary_encode().indices)
    return np.where(is_named, codes, -1 - np.arange(len(names))).astype(np.int64)


def _session_numbers(cells: pa.ChunkedArray) -> Ints | None:
    """In order of first appearance. A row with no name is a session of its own. None if no session has two rows."""
    codes = _group_numbers(cells)
    _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return first_rows.argsort().argsort()[inverse] if len(first_rows) < len(codes) else None


def _without_faults(
    table: TraceTable, missing: Mask, lengths: list[Floats], trace: TraceConfig, notes: list[str]
) -> Mask:
    reasons = np.array([request if isinstance(request, str) else "" for request in table.verbatim] or "", object)
    is_no_request = reasons != ""
    for values in lengths:
        absurd = ((values < 0) | (values > MAX_TOKENS)) & ~is_no_request
        if absurd.any():
            row = int(absurd.argmax())
            raise BadInput(
                f"{trace.path}: {table.locate(row)} has a length of {values[row]:,.0f}; "
                f"a length lies between 0 and {MAX_TOKENS:,}, so correct or remove the row"
            )
    keep = ~_blank_rows(table) if missing.any() else ~missing
    faults = {
        **{reason: reasons == reason for reason in dict.fromkeys(reasons[is_no_request].tolist())},
        "with a missing or unreadable value": missing,
        "with a length of 0, as failed requests have": np.logical_or.reduce([values < 0.5 for values in lengths]),
    }
    skipped = [table.malformed] if table.malformed else []
    for reason, is_faulty in faults.items():
        found = is_faulty & keep
        if found.any():
            first = table.locate(int(found.argmax()))
            skipped.append(f"skipped {pluralize(int(found.sum()), 'row')} {reason}; the first is {first}")
        keep &= ~is_faulty
    if not keep.any():
        raise BadInput(f"{trace.path} has no usable rows: {'; '.join(skipped) or 'all are empty'}")
    notes += skipped
    return keep


def _blank_rows(table: TraceTable) -> Mask:
    """A spreadsheet's empty rows, which are no fault."""
    blank = [
        np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(False)) if is_text(cells) else False
        for cells in table.columns.values()
    ]
    size = len(next(iter(table.columns.values())))
    return np.logical_and.reduce([np.broadcast_to(column, size) for column in blank])


def _omission_notes(omitted: Omissions, trace: TraceConfig, *, has_prompts: bool) -> list[str]:
    fields, counts, notes = list(omitted.fields), omitted.counts, []
    verbatim = "; --verbatim sends each row as it is written" * omitted.has_requests
    if fields:
        more = f" and {len(fields) - _MAX_LISTED_FIELDS:,} more" if len(fields) > _MAX_LISTED_FIELDS else ""
        fix = verbatim or "; --extra-body adds fields to every request" * has_prompts
        if session := next((name for name in fields if re.search("session|thread", name.lower())), None):
            fix += f"; --set trace.columns.session={session[:40]} makes its rows the turns of a session"
        notes.append(f"not used: {', '.join(name[:40] for name in fields[:_MAX_LISTED_FIELDS])}{more}{fix}")
    if counts["messages"]:
        fix = "" if trace.conversation == "whole" else "; `conversation: whole` beside its path sends them"
        notes.append(f"left out {pluralize(counts['messages'], 'message')} beyond each row's prompt and response{fix}")
    if counts["parts"]:
        notes.append(f"left out {pluralize(counts['parts'], 'content part')} with no text, such as images{verbatim}")
    return notes


def _whole(values: Floats) -> Ints:
    return np.rint(np.nan_to_num(values, posinf=0, neginf=0).clip(-1e18, 1e18)).astype(np.int64)


def _in_order(rows: TraceRows, times: Floats, trace: TraceConfig, notes: list[str]) -> TraceRows:
    late = int((times < np.maximum.accumulate(times)).sum())
    if late:
        notes.append(f"sorted {pluralize(late, 'row')} that came after a later time")
    order = np.argsort(times, kind="stable")
    times = (times[order] - times[order[0]]).round(9)
    first, last = np.searchsorted(times, [trace.start or 0, trace.end or np.inf])
    if first == last:
        raise BadInput(f"{trace.path}: no rows lie between trace.start and trace.end; it spans {seconds(times[-1])}")
    left_out = int(len(times) - (last - first))
    if left_out:
        notes.append(f"left out {pluralize(left_out, 'row')} outside the window")
    if late or left_out:
        rows = rows.take(order[first:last])
    times = times[first:last]
    tick = _coarse_tick(times if rows.is_first_turn is None else times[rows.is_first_turn])
    if tick and trace.spread:
        times = np.sort(times + Seed(("spread",)).generator().uniform(0, tick, len(times)))
        notes.append(f"spread arrivals over its clock's tick of {seconds(tick)}")
    elif tick:
        notes.append(f"its clock ticks every {seconds(tick)}, so arrivals bunch; --set trace.spread=true spreads them")
    return replace(rows, times=times - times[0], tick_s=tick)


def _coarse_tick(times: Floats) -> float | None:
    """Many gaps of zero, and the others all multiples of one step, mean a coarse clock and not a burst."""
    gaps = np.diff(times)
    steps = gaps[gaps > 0]
    if len(steps) < 3 or len(steps) > 0.9 * len(gaps):
        return None
    tick = float(np.median(steps[steps < 1.5 * np.percentile(steps, 5)]))
    return tick if np.mean(np.abs(steps / tick - np.rint(steps / tick)) < 0.05) > 0.9 else None


def _resized(lengths: Ints, scale: float | None, limit: int | None, noun: str, notes: list[str]) -> Ints:
    if scale:
        lengths = np.rint(lengths * scale).clip(1, MAX_TOKENS).astype(np.int64)
    if limit and (lengths > limit).any():
        notes.append(f"clipped {pluralize(int((lengths > limit).sum()), noun)} to {limit:,} tokens")
        lengths = lengths.clip(max=limit)
    return lengths
