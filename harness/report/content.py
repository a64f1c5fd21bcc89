"""What a report says, apart from how it is drawn: the page, the terminal and Markdown all show these."""

from typing import Literal

from msgspec import Struct

Tone = Literal["good", "bad", "plain"]


class Cell(Struct, frozen=True):
    text: str
    tone: Tone = "plain"
    detail: str = ""  # in smaller type, and left out of the terminal's tables
    link: str = ""  # the relative path of another report
    anchor: str = ""  # where the link leads within this page, if that report is missing


Row = list[Cell | str]


class Table(Struct, frozen=True):
    title: str
    header: list[str]
    rows: list[Row]
    note: str = ""
    numeric: bool = True  # all columns but the first are right-aligned

    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]


class Overview(Struct, frozen=True, kw_only=True):
    """A report's first screen."""

    title: str
    subtitle: str
    verdict: str
    tone: Tone
    simulated: bool
    explanation: str = ""
    tiles: list[tuple[str, Cell]] = []
    warnings: list[str] = []
    tables: list[Table] = []
    commands: list[tuple[str, str]] = []  # each with its label; never wrapped, to be pasted


def verdict_cell(met: bool | None, detail: str = "") -> Cell:
    if met is None:
        return Cell("", detail=detail)
    return Cell("PASS", "good", detail) if met else Cell("FAIL", "bad", detail)


def sentences(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
