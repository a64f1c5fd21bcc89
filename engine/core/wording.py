"""Wording that the engine's messages and the harness's share."""

from collections.abc import Iterable
from difflib import get_close_matches


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """For a word that is none of the choices. Neither case nor a dash for an underscore counts as a difference."""

    def plain(text: str) -> str:
        return text.lower().replace("-", "_")

    by_plain = {plain(choice): choice for choice in choices}
    close = get_close_matches(plain(word), by_plain, n=1)
    return f"did you mean {by_plain[close[0]]}?" if close else f"use one of {', '.join(by_plain.values())}"
