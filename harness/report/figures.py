"""The figures that an SLO names, each beside its limit."""

from collections.abc import Sequence

from cbench.harness.formatting import beside_limit, milliseconds, percent
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.content import Cell
from cbench.harness.report.labels import limit_label
from cbench.harness.results.summary import LimitValue

MAX_LIMIT_TILES = 4


def limit_name(limit: LimitValue, limits: Sequence[LimitValue]) -> str:
    whose = f" of {limit.traffic_class}" if len({other.traffic_class for other in limits}) > 1 else ""
    return limit_label(limit.name) + whose


def limit_value(limit: LimitValue) -> str:
    return "infinite" if limit.value_ms is None else beside_limit(limit.value_ms, limit.limit_ms)


def describe_limit(limit: LimitValue) -> str:
    is_owed = LATENCIES[limit.name.partition("_")[2]].is_owed
    why = f", from {'responses that failed or never answered' if is_owed else 'failures'}" * (limit.value_ms is None)
    return f"{limit_label(limit.name)} {limit_value(limit)}{why} (limit {milliseconds(limit.limit_ms)})"


def nearest(limits: Sequence[LimitValue]) -> list[LimitValue]:
    """The one furthest beyond its limit, or else nearest to it, comes first."""
    return sorted(limits, key=lambda limit: -limit.ratio)


def limit_tiles(limits: Sequence[LimitValue], where: str = "") -> list[tuple[str, Cell]]:
    return [
        (
            limit_name(limit, limits),
            Cell(
                limit_value(limit), "bad" if limit.is_over else "good", f"limit {milliseconds(limit.limit_ms)}{where}"
            ),
        )
        for limit in nearest(limits)[:MAX_LIMIT_TILES]
    ]


def describe_margin(limits: Sequence[LimitValue]) -> str:
    """Of an SLO that is met."""
    if not limits:
        return ""
    first = nearest(limits)[0]
    spare = percent(round(max(1 - first.ratio, 0), 2))
    return f"The nearest limit is {limit_name(first, limits)}, with {spare} of it to spare."
