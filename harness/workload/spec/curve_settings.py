"""Shares a curve from the command line among a workload's classes."""

from contextlib import suppress
from typing import Any

from cbench.harness.workload.spec.units import Relative, parse_rate

_WEIGHTS = ("rate", "end_rate", "scale", "rates")


def class_shares(content: dict[str, Any]) -> dict[int, float]:
    """Each class's part of the arrivals, by its place in `classes`. Those with no rate have none."""
    classes, weights = content.get("classes"), {}
    for index, section in enumerate(classes if isinstance(classes, list) else ()):
        arrival = section.get("arrival", content.get("arrival")) if isinstance(section, dict) else None
        if isinstance(arrival, dict) and (key := next(filter(arrival.get, _WEIGHTS), None)):
            weights[index] = 1.0
            with suppress(ValueError):
                rate = parse_rate(arrival[key])
                weights[index] = rate.factor if isinstance(rate, Relative) else rate
    return {index: weight / sum(weights.values()) for index, weight in weights.items()}


def take_share(arrival: dict[str, Any], share: float) -> None:
    """Makes the whole workload's curve that of one class. A value that is wrong is left for validation to name."""
    with suppress(ValueError, TypeError):
        if arrival.get("rate") is None:
            arrival["scale"] = share * (arrival.get("scale") or 1)
        else:
            rate = parse_rate(arrival["rate"])
            arrival["rate"] = f"{100 * share * rate.factor:.6g}%" if isinstance(rate, Relative) else share * rate
