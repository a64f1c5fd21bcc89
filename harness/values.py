"""An option's value, which is text from the command line or an object from Python. Only text is ever parsed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag

Scalar = bool | int | float | str
Assignment = str | tuple[str, Any]  # KEY=VALUE, or an item of a mapping


def is_list(value: object) -> bool:
    """Text such as min=1,max=16 is one value."""
    if isinstance(value, str):
        return "," in value and not re.match(r"\s*[\w.-]+\s*=", value)
    return isinstance(value, list | tuple | range)


def split_list(option: str, value: Any) -> list[Scalar]:
    """The distinct entries of a list, or of text with commas. An entry such as a path or a mapping becomes text."""
    if isinstance(value, str):
        value = [entry.strip() for entry in value.split(",")]
    entries = [
        entry if isinstance(entry, Scalar) else as_text(entry) for entry in (value if is_list(value) else [value])
    ]
    if "" in entries or not entries:
        raise BadInput(f"{flag(option)} has an empty entry in its list; remove the spare comma")
    return list(dict.fromkeys(entries))


def split_assignment(entry: Assignment, problem: str) -> tuple[str, Any]:
    """`problem` is the message for text that is not KEY=VALUE."""
    key, equals, value = entry.partition("=") if isinstance(entry, str) else (entry[0], "=", entry[1])
    if not (equals and key.strip("-. ")):
        raise BadInput(problem)
    return key.strip(), value


def as_text(value: object) -> str:
    """As the command line would spell it, for a label or a command."""
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    if isinstance(value, tuple):
        return f"{value[0]}={as_text(value[1])}"
    return json.dumps(value, default=str) if isinstance(value, bool | Mapping) else str(value)
