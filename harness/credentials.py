"""Finds the keys and passwords that a request's body may hold."""

import re
from collections.abc import Iterator

_CREDENTIAL = re.compile(
    r"(api|access)[-_]?key|secret|passw(or)?d|credential|authorization|(access|auth)[-_]?token", re.I
)
_SCHEMAS = ("parameters", "input_schema", "schema")  # these describe a key, and never hold one


def credentials_in(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text, at any depth, whose name says that it is one. It comes with that name."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from () if key in _SCHEMAS else credentials_in(inner, str(key))
    elif isinstance(value, list):
        for inner in value:
            yield from credentials_in(inner, name)
    elif isinstance(value, str) and _CREDENTIAL.search(name):
        yield name, value
