"""A run for other tools: a spreadsheet, a pull request, Perfetto."""

import heapq
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.formatting import plain
from cbench.harness.report.content import Overview, Table
from cbench.harness.report.run_charts import phases
from cbench.harness.results.folder import replacing, write_text

_CSV_COLUMNS = ["id", "class", "outcome", "good", "error", "scheduled_s", "sent_s", "prompt_tokens", "output_tokens"]
_CSV_LATENCIES = ["queue_s", "ttft_s", "ttft_from_send_s", "tpot_s", "max_itl_s", "e2e_s", "preempted_s"]
_STEP_COUNTERS = {"requests": ["running", "waiting", "swapped"], "KV tokens": ["kv_used_tokens"]}


def write_csv(judged: RequestMetrics, path: Path) -> None:
    table = judged.table[[*_CSV_COLUMNS, *_CSV_LATENCIES, "preemptions"]].astype(
        {"prompt_tokens": "Int64", "preemptions": "Int64"}
    )
    for column in ("class", "error"):  # a spreadsheet would read these as formulas, numbers or dates
        table[column] = table[column].str.replace(r"^(?=[\s=+\-@.\d])", "'", regex=True)
    with replacing(path) as partial:
        table.assign(good=judged.good).to_csv(partial, index=False, encoding="utf-8-sig", float_format="%.6f")


def write_markdown(overview: Overview, more: list[Table], path: Path) -> None:
    lines = [f"# {_text(overview.title)}{' (simulated)' * overview.simulated}", "", _text(overview.subtitle), ""]
    lines += [f"**{_text(overview.verdict)}** {_text(overview.explanation)}".rstrip(), ""]
    lines += [
        f"- {label}: {_text(cell.text)}" + (f" ({_text(cell.detail)})" if cell.detail else "")
        for label, cell in overview.tiles
    ]
    lines += [f"- ⚠ {_text(warning)}" for warning in overview.warnings]
    for table in (*overview.tables, *more):
        rows = [[_text(cell.text) for cell in row] for row in table.cells()]
        header = [_text(name) for name in table.header] or [""] * len(rows[0])
        rule = ["---", *["---:" if table.numeric else "---"] * (len(header) - 1)]
        lines += ["", f"## {_text(table.title)}", "", *(f"| {' | '.join(row)} |" for row in (header, rule, *rows))]
        lines += ["", _text(table.note)] if table.note else []
    write_text(path, "\n".join(lines) + "\n")


def _text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#!@$])", r"\\\1", plain(text).replace("\n", " "))


def write_perfetto(judged: RequestMetrics, path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        for index, event in enumerate(_trace_events(judged)):
            file.write((b",\n" if index else b'{"displayTimeUnit":"ms","traceEvents":[\n') + msgspec.json.encode(event))
        file.write(b"\n]}\n")


def _trace_events(judged: RequestMetrics) -> Iterator[dict[str, Any]]:
    """The engine's steps on one track, and requests on as few tracks as hold them without overlap."""
    origin = min(0.0, judged.run.steps["start_s"].min() if judged.run.steps is not None else 0)

    def span(process: int, track: int, name: str, start: float, end: float, args: dict[str, Any]) -> dict[str, Any]:
        begin = round((start - origin) * 1e6)
        return {
            "ph": "X",
            "pid": process,
            "tid": track,
            "name": name,
            "ts": begin,
            "dur": round((end - origin) * 1e6) - begin,
            "args": args,
        }

    for process, name in enumerate(("engine", "requests"), 1):
        yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
    for step in () if judged.run.steps is None else (row._asdict() for row in judged.run.steps.itertuples(index=False)):
        kind = (
            "mixed"
            if step["prefill_tokens"] and step["decode_tokens"]
            else "prefill"
            if step["prefill_tokens"]
            else "decode"
        )
        event = span(
            1, 1, kind, step["start_s"], step["start_s"] + step["duration_s"], {k: v for k, v in step.items() if v}
        )
        yield event
        for name, fields in _STEP_COUNTERS.items():
            yield {
                "ph": "C",
                "pid": 1,
                "name": name,
                "ts": event["ts"],
                "args": {field: step[field] for field in fields},
            }
    busy: list[tuple[float, int]] = []
    for row, about in enumerate(judged.table[["id", "class", "outcome", "output_tokens"]].to_dict("records")):
        if own := phases(judged, row):
            track = heapq.heappop(busy)[1] if busy and busy[0][0] <= own[0][1] else len(busy) + 1
            heapq.heappush(busy, (own[-1][2], track))
            yield from (span(2, track, name, start, end, about) for name, start, end in own)
