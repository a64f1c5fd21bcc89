"""Reads the settings that a server prints as Python objects. The text is only split, and never evaluated."""

import re
from collections.abc import Iterator
from typing import Any

Fields = dict[str, Any]

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[(\[{<>}\]),]""")
_PAIR = re.compile(r"""\s*['"]?(\w+)['"]?\s*[=:]\s*(.*)""", re.DOTALL)
_CONTAINER = re.compile(r"(?:[\w.]*\(|\{|(\[))(.*)", re.DOTALL)
_WORDS = {"None": None, "null": None, "True": True, "true": True, "False": False, "false": False}
_MAX_DEPTH = 2  # no setting that matters lies deeper


def read_fields(text: str, depth: int = 0) -> Fields:
    """From `a=1, b='x')` or `'a': 1, 'b': 'x'}`, up to the bracket that closes them or the end of the line."""
    pairs = filter(None, map(_PAIR.match, _entries(text)))
    return {pair[1]: _value(pair[2].strip(), depth) for pair in pairs}


def is_closed(text: str) -> bool:
    """Whether the bracket that was opened before this text is closed in it."""
    return any(level < 0 for _, level in _levels(text))


def _levels(text: str) -> Iterator[tuple[re.Match[str], int]]:
    level = 0
    for token in _TOKEN.finditer(text):
        level += (token[0] in "([{<") - (token[0] in ")]}>")
        yield token, level


def _entries(text: str) -> Iterator[str]:
    start = 0
    for token, level in _levels(text):
        if level < 0 or (level == 0 and token[0] == ","):
            yield text[start : token.start()]
            start = token.end()
        if level < 0:
            return
    yield text[start:]


def _value(text: str, depth: int) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if re.fullmatch(r"-?\d{1,18}\.\d*", text):
        return float(text)
    if depth < _MAX_DEPTH and (inner := _CONTAINER.match(text)):
        if inner[1]:
            return [_value(entry.strip(), depth + 1) for entry in _entries(inner[2]) if entry.strip()]
        return read_fields(inner[2], depth + 1)
    return text.strip("'\"")
