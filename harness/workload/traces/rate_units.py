"""Reads the unit of a rate, from a cell like `1.2K req/s` or from a name like `requests_per_min`."""

import re
from contextlib import suppress
from functools import lru_cache

from cbench.harness.workload.spec.units import UNIT_SECONDS, parse_duration, unit_named

_MULTIPLES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6}
_COUNTED = r"(?:req(?:uest)?|r|q|quer(?:y|ie)|op|o|c|count|call|evt|event|e|msg|session|arrival|hit)s?"
_PER = r"\s*(?:/|per\b|p(?=[smh]\b))\s*([a-z]+)"


@lru_cache(maxsize=64)
def cell_unit(suffix: str) -> tuple[float, float | None] | None:
    """What the number is multiplied by, and the seconds that it is counted over. None for a unit of something else."""
    for multiple, factor in _MULTIPLES.items():
        if suffix.startswith(multiple):
            rest = suffix.removeprefix(multiple).strip().lower()
            match = re.fullmatch(f"(?:{_COUNTED})?{_PER}", rest)
            if match and (unit := unit_named(match[1])):
                return factor, UNIT_SECONDS[unit]
            if not rest or re.fullmatch(r"req(uest)?s?", rest):
                return factor, None
    return None


def named_period_s(name: str) -> float | None:
    """The seconds that a series' values are counted over, if its name says so. The name may be its query."""
    name = name.lower()
    if window := re.search(r"\bincrease\s*\(.*?\[(\w+)\]", name):
        with suppress(ValueError):
            return parse_duration(window[1])
    if re.search(r"\bi?rate\s*\(.*\[", name):
        factor = re.search(r"\*\s*(60|3600)\b|\b(60|3600)\s*\*", name)
        return float(factor[1] or factor[2]) if factor else 1.0
    for match in re.finditer(rf"(?:\b{_COUNTED}|\b(?=per\b)|(?<=[( ])(?=/)){_PER}\b", name.replace("_", " ")):
        if unit := unit_named(match[1]):
            return UNIT_SECONDS[unit]
    return None
