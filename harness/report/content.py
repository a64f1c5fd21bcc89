"""What a report says, apart from how it is drawn: the page, the terminal and Markdown all show these."""

from typing import Literal

from msgspec import Struct

from cbench.harness.formatting import pluralize

Tone = Literal["good", "bad", "plain"]
_MAX_BRIEFS = 4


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
    folded: bool = False  # on a page; the terminal shows it
    detail_note: str = ""  # about the cells' details, which the terminal leaves out

    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]


class Action(Struct, frozen=True):
    """What to do next."""

    label: str  # a sentence without its end, since a colon and the command follow it
    command: str = ""

    @property
    def lead(self) -> str:
        return self.label and self.label + (":" if self.command else ".")


class Headline(Struct, frozen=True):
    """The three lines that lead every report. The package `headlines` decides them."""

    result: str
    tone: Tone
    reason: str
    action: Action


class Caveat(Struct, frozen=True):
    message: str
    brief: str  # a few words, for the line that stands for all of them
    changes_verdict: bool = False  # then it stands beside the verdict, and is not folded


class Overview(Struct, frozen=True, kw_only=True):
    """A report's first screen."""

    title: str
    subtitle: str
    simulated: bool
    headline: Headline
    tiles: list[tuple[str, Cell]] = []  # first the figures that the SLO names, each with its limit
    facts: str = ""  # what else a reader needs to act on the result
    caveats: list[Caveat] = []
    tables: list[Table] = []
    commands: list[tuple[str, str]] = []  # each with its label

    @property
    def result_line(self) -> str:
        """For where no badge stands beside the result."""
        return self.headline.result + " (simulated)" * self.simulated

    @property
    def warnings(self) -> list[str]:
        """Those of one kind share a line."""
        by_brief: dict[str, list[str]] = {}
        for caveat in (caveat for caveat in self.caveats if caveat.changes_verdict):
            by_brief.setdefault(caveat.brief, []).append(caveat.message)
        return [" ".join(messages) for messages in by_brief.values()]

    @property
    def folded_caveats(self) -> list[str]:
        return [caveat.message for caveat in self.caveats if not caveat.changes_verdict]

    @property
    def caveat_line(self) -> str:
        """It stands for the folded caveats."""
        briefs = list(dict.fromkeys(caveat.brief for caveat in self.caveats if not caveat.changes_verdict))
        named = ", ".join(briefs[:_MAX_BRIEFS]) + " and more" * (len(briefs) > _MAX_BRIEFS)
        return f"{pluralize(len(self.folded_caveats), 'caveat')}: {named}." if briefs else ""


def verdict_cell(met: bool | None, detail: str = "") -> Cell:
    if met is None:
        return Cell("", detail=detail)
    return Cell("PASS", "good", detail) if met else Cell("FAIL", "bad", detail)


def sentences(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
