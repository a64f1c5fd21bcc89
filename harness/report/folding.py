"""What a page folds beyond the parts that are always folded, to stay within three screens of a desktop.

The heights are rough, and in pixels.
"""

import math

from msgspec.structs import replace

from cbench.harness.report.content import Overview, Table, sentences

ROOM = 1150  # what is left of 2,400 beside the headline, the tiles, one chart, and the titles of the folds
CHART_ROW = 340
_ROW, _TALL_ROW, _HEADING, _COMMAND_LINE = 32, 52, 95, 18
_MIN_ROWS, _MAX_ROWS = 4, 16
_LINE_CHARS = 110


def table_height(table: Table) -> int:
    """A row takes a second line for its details, or for a long text."""
    rows = table.cells()
    is_tall = (any(c.detail for c in row) or sum(len(c.text) for c in row) > _LINE_CHARS for row in rows)
    return _HEADING + sum(_TALL_ROW if tall else _ROW for tall in is_tall)


def commands_height(overview: Overview) -> int:
    lines = (line for _, command in overview.commands for line in command.splitlines())
    wrapped = sum(math.ceil((len(line) or 1) / _LINE_CHARS) for line in lines)
    return _COMMAND_LINE * (wrapped + 3 * len(overview.commands))


def open_and_folded(tables: list[Table], room: int) -> tuple[list[Table], list[Table]]:
    """A table that is too long shows its first rows, and is folded whole. The first always has some."""
    shown, folded = list[Table](), list[Table]()
    for table in tables:
        fewest = min(len(table.rows), _MIN_ROWS)
        counts = range(min(len(table.rows), _MAX_ROWS), fewest - 1, -1)
        fitting = (count for count in counts if table_height(replace(table, rows=table.rows[:count])) <= room)
        count = next(fitting, None if shown else fewest)
        if table.folded or count is None:
            folded.append(table)
            continue
        if count < len(table.rows):
            folded.append(replace(table, title=f"{table.title}: all {len(table.rows):,} rows"))
            note = sentences(f"These are the first {count} of {len(table.rows):,} rows.", table.note)
            table = replace(table, rows=table.rows[:count], note=note)
        shown.append(table)
        room -= table_height(table)
    return shown, folded
