"""Plotly figures as plain data. The page's script gives them their theme."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np

from cbench.harness.formatting import milliseconds

# Okabe and Ito's colours. Each series also has its own dash and symbol, so none depends on colour.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8c8c8c")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "star")
BAD = COLOURS[3]

Trace = dict[str, Any]


@dataclass
class Chart:
    title: str
    x_title: str
    y_title: str
    traces: list[Trace]
    note: str = ""
    wide: bool = False
    layout: dict[str, Any] = field(default_factory=dict)

    def axis(self, name: str, **settings: Any) -> "Chart":
        self.layout.setdefault(f"{name}axis", {}).update(settings)
        return self

    def log(self, name: str) -> "Chart":
        """Only where the values span more than a decade or so."""
        values = np.array([value for trace in self.traces for value in trace[name] if value], float)
        values = values[values > 0]
        spread = values.max() / values.min() if len(values) else 1
        ticks = "D2" if spread < 500 else 1  # at 1, 2 and 5, or at each decade
        return self.axis(name, type="log", dtick=ticks, minorloglabels="complete") if spread > 20 else self

    def with_limit(self, name: str, limit_ms: float | None) -> "Chart":
        """Drawn as a trace, so that the axis makes room for it."""
        across = [value for trace in self.traces for value in trace["y" if name == "x" else "x"] if value is not None]
        if limit_ms and across:
            ends = [across[0], across[-1]] if isinstance(across[0], str) else [min(across), max(across)]
            x, y = ([limit_ms] * 2, ends) if name == "x" else (ends, [limit_ms] * 2)
            line = {"color": COLOURS[-1], "dash": "dot", "width": 1.5}
            self.traces.append(
                {"x": x, "y": y, "name": f"limit {milliseconds(limit_ms)}", "mode": "lines", "line": line}
            )
        return self

    def figure(self) -> dict[str, Any]:
        self.axis("x", title={"text": escape(self.x_title)}).axis("y", title={"text": escape(self.y_title)})
        return {"data": self.traces, "layout": {"showlegend": len(self.traces) > 1} | self.layout}


def values(numbers: Any) -> list[Any]:
    """Five significant digits keep a page small. NaN becomes a gap."""
    return [
        escape(n) if isinstance(n, str) else None if n is None or n != n else float(f"{n:.5g}") for n in list(numbers)
    ]


def series(index: int, name: str, x: Any, y: Any, mode: str = "lines", **more: Any) -> Trace:
    colour = COLOURS[index % len(COLOURS)]
    line = {"color": colour, "dash": DASHES[index % len(DASHES)], "width": 2} | more.pop("line", {})
    marker = {"color": colour, "symbol": SYMBOLS[index % len(SYMBOLS)], "size": 8} | more.pop("marker", {})
    return {"x": values(x), "y": values(y), "name": escape(name), "mode": mode, "line": line, "marker": marker, **more}
