"""What a report says, apart from how it is drawn: the page, the terminal and Markdown all show these."""

from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["good", "bad", "plain"]


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = "plain"
    detail: str = ""  # smaller, and left out where there is no room
    link: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell | str]]
    note: str = ""
    numeric: bool = True  # all columns but the first are set to the right

    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]


@dataclass(frozen=True)
class Overview:
    """A report's first screen."""

    title: str
    subtitle: str
    verdict: str
    tone: Tone
    simulated: bool
    explanation: str = ""
    tiles: list[tuple[str, Cell]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
