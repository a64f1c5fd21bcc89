"""Decodes what a server sent. A field whose value is impossible is left unknown, and the rest is kept."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

MAX_COUNT = 2**30
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Event = TypeVar("Event")


def loads(text: str) -> Any:
    """Unlike msgspec, it takes half a character, NaN, and a number of any length."""
    return json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 20 else None)


def convert_valid_fields(fields: dict[str, object], kind: type[Event]) -> Event:
    return msgspec.convert(_valid_fields(fields, (), kind), kind, strict=False)


def printable(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="replace").decode()


def _valid_fields(fields: dict[str, object], path: tuple[str, ...], kind: type) -> dict[str, object]:
    valid = {}
    for key, value in fields.items():
        if is_valid((*path, key), value, kind):
            valid[key] = value
        elif isinstance(value, dict) and is_valid((*path, key), {}, kind):
            valid[key] = _valid_fields(value, (*path, key), kind)
    return valid


def is_valid(path: tuple[str, ...], value: object, kind: type) -> bool:
    for key in reversed(path):
        value = {key: value}
    try:
        msgspec.convert(value, kind, strict=False)
    except ValueError:
        return False
    return True
