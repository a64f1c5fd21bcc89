"""Results for other tools: a spreadsheet, a pull request, Perfetto."""

import heapq
import html
import re
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec import Struct

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.formatting import plain
from cbench.harness.metrics import REQUEST_LATENCIES
from cbench.harness.report.content import Cell, Overview, Table, sentences
from cbench.harness.report.run.phases import PHASES, request_phases
from cbench.harness.results.columns import Columns
from cbench.harness.results.folder import replacing, write_text
from cbench.harness.results.run import as_shown

# Columns keep their places; a latency that is not listed here follows them.
_CSV_COLUMNS = ["id", "class", "outcome", "good", "error", "scheduled_s", "sent_s", "prompt_tokens", "output_tokens"]
_CSV_COLUMNS += ["queue_s", "ttft_s", "ttft_from_send_s", "tpot_s", "max_itl_s", "e2e_s", "preempted_s", "preemptions"]
_STEP_COUNTERS = {"requests": ["running", "waiting", "swapped"], "KV tokens": ["kv_used_tokens"]}
_ENGINE, _REQUESTS = 1, 2  # Perfetto's process ids


def write_csv(metrics: RequestMetrics, path: Path) -> None:
    columns = list(dict.fromkeys([*_CSV_COLUMNS, *(f"{name}_s" for name in REQUEST_LATENCIES)]))
    columns += ["model"] * metrics.has_models
    table = (
        as_shown(metrics.table, metrics.run.info)
        .to_pandas(columns)
        .astype({"prompt_tokens": "Int64", "preemptions": "Int64"})
    )
    table["good"] = table["good"].astype("boolean").where(metrics.verdicts.has_slo)
    for column in {"class", "error", "model"}.intersection(
        columns
    ):  # a spreadsheet would read these as formulas, numbers or dates
        table[column] = table[column].str.replace(r"^(?=[\s=+\-@.\d])", "'", regex=True)
    with replacing(path) as partial:
        table.to_csv(partial, index=False, encoding="utf-8-sig", float_format="%.6f")


def write_markdown(overview: Overview, more: list[Table], folded: list[Table], path: Path) -> None:
    """The tables in `folded` go behind one disclosure, to keep a pull request's comment short."""
    headline = overview.headline
    lines = [f"**{_escape(overview.result_line)}**", "", _escape(sentences(headline.reason, headline.action.lead))]
    lines += _code(headline.action.command)
    lines += [line for warning in overview.warnings for line in ("", f"⚠ {_escape(warning)}")]
    lines += ["", f"## {_escape(overview.title)}", "", _escape(overview.subtitle), ""]
    lines += [f"- {_escape(label)}: {_cell(cell)}" for label, cell in overview.tiles]
    lines += ["", _escape(overview.facts)] if overview.facts else []
    lines += [line for table in (*overview.tables, *more) if not table.folded for line in _table(table)]
    lines += [line for label, command in overview.commands for line in ("", f"{_escape(label)}:", *_code(command))]
    lines += _disclosure(overview.caveat_line, ["", *(f"- {_escape(message)}" for message in overview.folded_caveats)])
    folded = [*(table for table in overview.tables if table.folded), *folded]
    lines += _disclosure("Details" if folded else "", [line for table in folded for line in _table(table)])
    write_text(path, "\n".join(lines) + "\n")


def _code(command: str) -> list[str]:
    return ["", *(f"    {line}" for line in plain(command).splitlines())] if command else []


def _disclosure(summary: str, lines: list[str]) -> list[str]:
    return ["", f"<details><summary>{html.escape(summary)}</summary>", *lines, "", "</details>"] if summary else []


def _table(table: Table) -> list[str]:
    rows = [[_cell(cell) for cell in row] for row in table.cells()]
    if not rows:
        return []
    header = [_escape(name) for name in table.header] or [""] * len(rows[0])
    rule = ["---", *["---:" if table.numeric else "---"] * (len(header) - 1)]
    lines = ["", f"### {_escape(table.title)}", "", *(f"| {' | '.join(row)} |" for row in (header, rule, *rows))]
    note = sentences(table.note, table.detail_note)
    return [*lines, "", _escape(note)] if note else lines


def _cell(cell: Cell) -> str:
    return _escape(f"{cell.text} ({cell.detail})" if cell.text and cell.detail else cell.text or cell.detail)


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#!@$])", r"\\\1", plain(text).replace("\n", " "))


class TraceEvent(Struct, omit_defaults=True):
    """In Chrome's trace event format. Times are microseconds."""

    ph: str
    pid: int
    name: str
    args: dict[str, object]
    tid: int | None = None
    ts: int | None = None
    dur: int | None = None


def write_perfetto(metrics: RequestMetrics, path: Path) -> None:
    """The engine's steps, and requests on as few tracks as hold them without overlap."""
    steps = metrics.run.steps
    origin_s = float(steps["start_s"].min(initial=0)) if steps is not None else 0.0
    names = {_ENGINE: "engine", _REQUESTS: "requests"}
    groups = (
        (TraceEvent("M", process, "process_name", {"name": name}) for process, name in names.items()),
        () if steps is None else _step_events(steps, origin_s),
        _request_events(metrics, origin_s),
    )
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
        for index, event in enumerate(event for group in groups for event in group):
            file.write((b",\n" if index else b"") + msgspec.json.encode(event))
        file.write(b"\n]}\n")


def _span(process: int, track: int, name: str, start_s: float, end_s: float, args: dict[str, object]) -> TraceEvent:
    start_us = round(start_s * 1e6)
    return TraceEvent("X", process, name, args, track, start_us, round(end_s * 1e6) - start_us)


def _step_events(steps: Columns, origin_s: float) -> Iterator[TraceEvent]:
    """Each scheduler has a track."""
    frame = steps.to_pandas()
    places = [name for name in ("pool", "replica", "rank") if name in steps]
    names = {
        place: "".join(f", {name} {value}" for name, value in zip(places, place, strict=True))
        for place in sorted(set(zip(*(steps[name].tolist() for name in places), strict=True)) or {()})
    }
    tracks = {place: track for track, place in enumerate(names, 1)}
    for place, track in tracks.items() if places else ():
        yield TraceEvent("M", _ENGINE, "thread_name", {"name": names[place].removeprefix(", ")}, track)
    for step in (row._asdict() for row in frame.itertuples(index=False)):
        place = tuple(step[name] for name in places)
        kind = "decode" if not step["prefill_tokens"] else "mixed" if step["decode_tokens"] else "prefill"
        start_s, args = step["start_s"] - origin_s, {name: value for name, value in step.items() if value}
        event = _span(_ENGINE, tracks[place], kind, start_s, start_s + step["duration_s"], args)
        yield event
        for name, fields in _STEP_COUNTERS.items():
            yield TraceEvent("C", _ENGINE, name + names[place], {field: step[field] for field in fields}, ts=event.ts)


def _request_events(metrics: RequestMetrics, origin_s: float) -> Iterator[TraceEvent]:
    args = metrics.table.to_pandas(["id", "class", "outcome", "output_tokens"]).to_dict("records")
    arrivals, phases = (metrics["scheduled_s"] - origin_s).tolist(), request_phases(metrics)
    all_phases = zip(phases.row.tolist(), phases.phase.tolist(), (phases.end_s - origin_s).tolist(), strict=True)
    busy_until: list[tuple[float, int]] = []
    for row, its_phases in groupby(all_phases, itemgetter(0)):
        start_s = arrivals[row]
        track = heapq.heappop(busy_until)[1] if busy_until and busy_until[0][0] <= start_s else len(busy_until) + 1
        for _, phase, end_s in its_phases:
            yield _span(_REQUESTS, track, PHASES[phase], start_s, end_s, args[row])
            start_s = end_s
        heapq.heappush(busy_until, (start_s, track))
