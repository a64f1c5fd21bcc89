"""The templates' filters. They mark where a browser may break a command, and name a page's parts."""

import re
from collections.abc import Iterable

from markupsafe import Markup

from cbench.harness.report.commands import pieces


def command_lines(command: str) -> Markup:
    """Its text is exactly the command, so that a selection can be pasted."""
    return Markup("\n").join(map(_line, command.split("\n")))


def anchors(titles: Iterable[str]) -> list[str]:
    """A different id for each title."""
    found: list[str] = []
    for title in titles:
        anchor = "-".join(["part", *re.findall("[a-z0-9]+", title.lower())])
        while anchor in found:
            anchor += "-"
        found.append(anchor)
    return found


def _line(line: str) -> Markup:
    html, rest = Markup(), line
    for piece in pieces(line):
        gap, _, rest = rest.partition(piece)
        html += Markup('{}<span class="piece">{}</span>').format(gap, piece)
    indent = len(line) - len(line.lstrip()) + 2
    return Markup('<span class="line" style="--indent: {}ch">{}{}</span>').format(indent, html, rest)
