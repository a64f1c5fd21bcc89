"""What the terminal shows. Progress goes to standard error, and results to standard output."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rich.live
import rich.table
from rich import box
from rich.console import Console, Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from cbench.harness.analysis.live import LiveMetrics
from cbench.harness.formatting import milliseconds, plain, seconds
from cbench.harness.report.content import Overview, Table
from cbench.harness.studies.progress import Progress

_STYLES = {"good": "green", "bad": "red", "plain": ""}
_LOG_EVERY_S, _SILENCE_S, _MAX_ROWS = 15.0, 10.0, 40

out = Console(highlight=False, width=None if sys.stdout.isatty() else 120)
err = Console(highlight=False, stderr=True)


def tell(text: str, style: str = "", console: Console = out) -> None:
    console.print(Text(plain(text), style), soft_wrap=True)


class TerminalProgress(Progress):
    def log(self, text: str) -> None:
        tell(text, "dim", err)

    @contextmanager
    def watching(self, label: str, live: LiveMetrics) -> Iterator[None]:
        if err.is_terminal:
            with rich.live.Live(
                console=err, transient=True, refresh_per_second=2, get_renderable=lambda: _status(label, live)
            ):
                yield
            return
        told = time.monotonic()

        def log_now() -> None:
            nonlocal told
            if time.monotonic() - told > _LOG_EVERY_S:
                told = time.monotonic()
                self.log(f"{label}: {_counts(live)}")

        live.on_change = log_now
        yield


def _counts(live: LiveMetrics) -> str:
    ended = live.outcomes.total()
    parts = [
        "warming up" if live.now_s <= 0 else seconds(round(live.now_s)).replace("0 ms", "0 s"),
        f"{ended:,}{f' of {live.planned:,}' if live.planned else ''} ended",
        f"{live.in_flight:,} in flight",
        f"{live.misses.total():,} missed",
        f"TTFT p95 {milliseconds(live.ttft_ms(95))}",
    ]
    is_silent = live.in_flight and live.now_s - live.heard_s > _SILENCE_S
    return " · ".join(parts + ([f"no byte for {seconds(round(live.now_s - live.heard_s))}"] if is_silent else []))


def _status(label: str, live: LiveMetrics) -> Group:
    done = live.outcomes.total() / live.planned if live.planned else live.now_s / (live.span_s or 1)
    row = rich.table.Table.grid(padding=(0, 1))
    row.add_row(Text(plain(label), "bold"), ProgressBar(1, min(done, 1), width=30))
    return Group(row, Text(_counts(live)))


def show_table(table: Table) -> None:
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD, show_header=bool(table.header), show_edge=False, pad_edge=False, collapse_padding=True
    )
    rows = table.cells()
    for index, name in enumerate(table.header or [""] * len(rows[0])):
        drawn.add_column(Text(plain(name)), justify="right" if index and table.numeric else "left", overflow="fold")
    for row in rows[:_MAX_ROWS]:
        drawn.add_row(*(Text(plain(cell.text), _STYLES[cell.tone]) for cell in row))
    out.print()
    out.print(drawn)
    if note := table.note + (f" The report has {len(rows) - _MAX_ROWS} more rows." if len(rows) > _MAX_ROWS else ""):
        tell(note, "dim")


def show(overview: Overview, report: Path) -> None:
    out.print()
    tell(f"{overview.title}{' (simulated)' * overview.simulated} · {overview.subtitle}", "dim")
    tell(overview.verdict, f"bold {_STYLES[overview.tone]}")
    if overview.explanation:
        tell(overview.explanation)
    if overview.tiles:
        tell(" · ".join(f"{label} {cell.text}" for label, cell in overview.tiles))
    for table in overview.tables:
        if table.rows:
            show_table(table)
    out.print()
    for warning in overview.warnings:
        tell(f"! {warning}", "yellow")
    tell(f"Report: {report}", "bold")
