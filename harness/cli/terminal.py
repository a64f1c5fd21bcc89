"""What the terminal shows. Progress goes to standard error, and results to standard output."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from textwrap import fill, indent

import rich.live
import rich.table
from rich import box
from rich.console import Console, Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from cbench.harness.analysis.live import LiveMetrics
from cbench.harness.formatting import milliseconds, plain, pluralize, seconds
from cbench.harness.report.commands import cbench, wrapped
from cbench.harness.report.content import Cell, Overview, Table, sentences
from cbench.harness.report.run.overview import overview as run_overview
from cbench.harness.results.folder import REPORT
from cbench.harness.results.studies import Study
from cbench.harness.results.summary import Summary
from cbench.harness.running.progress import Progress

_STYLES = {"good": "green", "bad": "red", "plain": ""}
_LOG_EVERY_S, _SILENCE_S, _MAX_ROWS, _MIN_LABEL_WIDTH = 15.0, 10.0, 40, 18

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
        logged_at = time.monotonic()

        def log_now() -> None:
            nonlocal logged_at
            if time.monotonic() - logged_at > _LOG_EVERY_S:
                logged_at = time.monotonic()
                self.log(f"{label}: {_counts(live)}")

        live.on_change = log_now
        yield


def _counts(live: LiveMetrics) -> str:
    ended = live.outcomes.total()
    parts = [
        "warming up" if live.now_s <= 0 else seconds(max(round(live.now_s), 1)),
        f"{ended:,}{f' of {live.planned:,}' if live.planned else ''} finished",
        f"{live.in_flight:,} in flight",
        f"{live.misses.total():,} missed",
        f"{live.latency.label} p95 {milliseconds(live.latency_ms(95))}",
    ]
    is_silent = live.in_flight and live.now_s - live.heard_s > _SILENCE_S
    return " · ".join(parts + ([f"no response for {seconds(round(live.now_s - live.heard_s))}"] if is_silent else []))


def _status(label: str, live: LiveMetrics) -> Group:
    done = live.outcomes.total() / live.planned if live.planned else live.now_s / (live.span_s or 1)
    row = rich.table.Table.grid(padding=(0, 1))
    row.add_row(Text(plain(label), "bold"), ProgressBar(1, min(done, 1), width=30))
    return Group(row, Text(_counts(live)))


def show_table(table: Table) -> None:
    rows = table.cells()[:_MAX_ROWS]
    header = table.header or [""] * len(rows[0])
    widths = _column_widths(header, rows) if table.numeric else [None] * len(header)
    rich_table = rich.table.Table(
        box=box.SIMPLE_HEAD, show_header=bool(table.header), show_edge=False, pad_edge=False, collapse_padding=True
    )
    for name, width in zip(header, widths, strict=False):
        rich_table.add_column(Text(plain(name)), justify="right" if width else "left", overflow="fold", width=width)
    for row in rows:
        rich_table.add_row(*(Text(plain(cell.text), _STYLES[cell.tone]) for cell in row[: len(widths)]))
    _say(f"\n{table.title}", "dim")
    out.print(rich_table)
    left_out = {"more row": len(table.rows) - len(rows), "more column": len(header) - len(widths)}
    more = " and ".join(pluralize(count, noun) for noun, count in left_out.items() if count)
    if note := sentences(table.note, f"The report has {more}." if more else None):
        _say(note, "dim")


def _column_widths(header: list[str], rows: list[list[Cell]]) -> list[int | None]:
    """Numbers never wrap. Where room is short, labels and headings do, and then the last columns are left out."""
    cell_widths = [max(len(cell.text) or 1 for cell in column) for column in zip(*rows, strict=True)]
    widths = [max(width, len(name)) for width, name in zip(cell_widths, header, strict=True)]
    if sum(widths) + 2 * len(widths) > out.width:
        widths = [max([width, *map(len, name.split())]) for width, name in zip(cell_widths, header, strict=True)]
        widths[0] = min(widths[0], _MIN_LABEL_WIDTH)
    num_columns = sum(total <= out.width for total in accumulate(width + 2 for width in widths))
    return [None, *widths[1 : max(num_columns, 2)]]


def show_run(summary: Summary, folder: Path, *, caveats: bool = False) -> None:
    show(run_overview(summary, folder), folder, caveats=caveats)


def show_study(study: Study, folder: Path, *, caveats: bool = False) -> None:
    from cbench.harness.report.studies.study_pages import study_page  # it imports Jinja, which --help can do without

    show(study_page(study, folder).overview, folder, caveats=caveats)


def show(overview: Overview, folder: Path, *, caveats: bool) -> None:
    """With `caveats`, each is printed in full."""
    headline = overview.headline
    out.print()
    _say(overview.result_line, f"bold {_STYLES[headline.tone]}")
    _say(sentences(headline.reason, headline.action.lead))
    if headline.action.command:
        _show_command(headline.action.command, "cyan")
    for warning in overview.warnings:
        _say(f"! {warning}", "yellow")
    out.print()
    _say(" · ".join(filter(None, [overview.title, overview.subtitle])), "dim")
    if overview.tiles:
        tiles = rich.table.Table.grid(padding=(0, 2))
        for label, cell in overview.tiles:
            value = Text(plain(cell.text), f"bold {_STYLES[cell.tone]}")
            tiles.add_row(Text(plain(label)), value, Text(plain(cell.detail), "dim"))
        out.print(tiles)
    if overview.facts:
        _say(f"\n{overview.facts}")
    for table in overview.tables:
        if table.rows:
            show_table(table)
    for label, command in overview.commands:
        _say(f"\n{label}:", "dim")
        _show_command(command, margin="  ")
    out.print()
    if caveats:
        for message in overview.folded_caveats:
            _say(f"- {message}")
    elif overview.caveat_line:
        _say(f"{overview.caveat_line} In full: {cbench('report', folder, '--caveats')}", "dim")
    tell(f"Report: {folder / REPORT}", "bold")


def _say(text: str, style: str = "") -> None:
    """A terminal would break a line within a word, such as a flag. A pipe gets whole lines."""
    if out.is_terminal:
        text = "\n".join(
            fill(line, out.width, break_long_words=False, break_on_hyphens=False) for line in text.split("\n")
        )
    tell(text, style)


def _show_command(command: str, style: str = "", margin: str = "") -> None:
    tell(indent(wrapped(command, out.width - len(margin)) if out.is_terminal else command, margin), style)
