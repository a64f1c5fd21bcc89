"""The templates' filters. They mark what a browser must not break over lines, and escape everything else."""

import re
from collections.abc import Iterable

from markupsafe import Markup, escape

from cbench.harness.report.commands import pieces

_FLAG = re.compile(r"(?<![\w-])(--[a-z][a-z0-9-]{0,39}(?: \d{1,12})?)")  # with its number
_FLAG_AND_START_OF_VALUE = re.compile(r"^(--[a-z][a-z0-9-]{0,39}(?:[ =]\S)?)")


def prose(text: str) -> Markup:
    return _kept_whole(_FLAG, text)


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
        html += Markup('{}<span class="piece">{}</span>').format(gap, _kept_whole(_FLAG_AND_START_OF_VALUE, piece))
    indent = len(line) - len(line.lstrip()) + 2
    return Markup('<span class="line" style="--indent: {}ch">{}{}</span>').format(indent, html, rest)


def _kept_whole(pattern: re.Pattern[str], text: str) -> Markup:
    parts = enumerate(pattern.split(text))
    return Markup().join(Markup('<span class="flag">{}</span>').format(p) if i % 2 else escape(p) for i, p in parts)
