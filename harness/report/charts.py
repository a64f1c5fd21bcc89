"""Charts as data. templates/figures.js draws them, and labels each axis by its unit."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from cbench.harness.formatting import milliseconds
from cbench.harness.report.tracks import Track

# Places in the palette of figures.js.
BLUE, GREEN, RED, GREY = 0, 2, 3, 6
MAX_LINES = 4

Value = float | str | None


class Axis(Struct, frozen=True):
    title: str
    unit: Literal["number", "ms", "time", "percent", "dollars", "category"] = "number"  # time is seconds into the run
    scale: Literal["from_zero", "fit", "log"] = "from_zero"  # log applies only to values that span over a decade
    categories: list[str] = []


TIME = Axis("time", "time")


class Series(Struct):
    name: str
    x: list[Value]
    y: list[Value]
    style: int = BLUE  # selects the colour, dash and symbol
    mode: Literal["lines", "markers", "lines+markers"] = "lines"
    symbol: Literal["x", "circle-open", "star"] | None = None
    size: int | None = None
    labels: list[str] = []  # drawn beside the points
    notes: list[str] = []  # shown on hover
    x_low: list[Value] = []  # error bars
    x_high: list[Value] = []


class Line(Struct):
    axis: Literal["x", "y"]
    value: float
    label: str


class Region(Struct):
    """A shaded range of x."""

    low: float
    high: float
    label: str


class HeatMap(Struct):
    values: list[list[Value]]
    labels: list[list[str]]
    notes: list[list[str]]


class Chart(Struct):
    title: str
    x: Axis
    y: Axis
    series: list[Series] = []
    lines: list[Line] = []
    regions: list[Region] = []
    heat_map: HeatMap | None = None
    note: str = ""
    wide: bool = False  # a chart over time always is, so that they line up
    small: bool = False  # four fit in a row
    height: int | None = None  # in pixels, where the usual one does not suit
    tracks: list[Track] = []  # in place of series that are too long to draw whole
    of_requests: Literal["", "latency", "timeline"] = ""  # drawn from the page's requests; y names the latency


def of_pool(title: str, pool: str) -> str:
    return f"{title}, {pool} pool" if pool else title


def rounded(values: Iterable[Value]) -> list[Value]:
    """Five significant digits keep a page small. NaN is written as null, which is drawn as a gap."""
    return [value if value is None or isinstance(value, str) else float(f"{value:.5g}") for value in values]


def stairs(edges: Iterable[float], values: Iterable[float]) -> tuple[list[Value], list[Value]]:
    """The points of a line that holds each value from one edge to the next."""
    times: list[Value] = [round(float(edge), 3) for edge in edges for _ in range(2)]
    return times[1:-1], rounded(value for value in values for _ in range(2))


def limit_lines(axis: Literal["x", "y"], limits_ms: Iterable[float | None]) -> list[Line]:
    limits = sorted(set(filter(None, limits_ms)))[:MAX_LINES]
    return [Line(axis, limit, f"limit {milliseconds(limit)}") for limit in limits]
