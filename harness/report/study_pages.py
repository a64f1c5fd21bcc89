"""The reports of a sweep, a capacity search and a comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from cbench.harness.formatting import as_flags, number
from cbench.harness.report import study_tables as tables
from cbench.harness.report.charts import Chart, Trace, series, values
from cbench.harness.report.page import Section, render
from cbench.harness.report.run_tables import LABELS, contract_table, spelt
from cbench.harness.report.study_tables import Point, Study, metric_label

Curves = dict[str, list[tuple[Any, Point]]]  # for each line, its points and where they lie along x


def sweep_page(study: Study) -> str:
    done = [point for point in study["points"] if point["status"] == "complete"]
    simulated = [point for point in study["simulated_points"] if point["status"] == "complete"]
    sections = [Section("Across the grid", list(_grid_charts(study, done)) if done else [])]
    if simulated:
        table = tables.point_table("Simulated points", study["simulated_points"], None, "These figures are simulated.")
        sections.append(Section("The whole grid, simulated", list(_heat_map(study, simulated)), [table]))
    return render(tables.sweep_overview(study), [*sections, _contract(study, "the first point")])


def capacity_page(study: Study) -> str:
    probes = sorted(study["probes"], key=lambda probe: probe["rate_per_s"])
    curves: Curves = {"probes": [(probe["rate_per_s"], probe) for probe in probes]}
    charts = list(_curve_charts(study, curves, "offered requests/s")) if probes else []
    note = ["A probe that was stopped early covers only its start, so its latencies are too low."]
    section = Section(
        "Against load", charts, points=note if any("early" in (p["reason"] or "") for p in probes) else []
    )
    return render(tables.capacity_overview(study), [section, _contract(study, "the last probe")])


def compare_page(study: Study) -> str:
    return render(tables.compare_overview(study), [Section("Changes", list(map(_changes, study["comparisons"])))])


STUDY_PAGES: dict[str, Callable[[Study], str]] = {
    "sweep": sweep_page,
    "capacity": capacity_page,
    "compare": compare_page,
}


def _contract(study: Study, whose: str) -> Section:
    title = f"Benchmark contract of {whose}"
    return Section(title, tables=[contract_table(study["contract"], title)] if study["contract"] else [])


def _label(value: Any) -> str:
    return number(value) if isinstance(value, float) else spelt(value)


def _grid_charts(study: Study, points: list[Point]) -> Iterator[Chart]:
    levels = {name: {spelt(point["settings"][name]) for point in points} for name in points[0]["settings"]}
    along = "rate" if "rate" in levels else max(levels, key=lambda name: len(levels[name]))
    is_rate = along == "rate" and all(isinstance(point["settings"]["rate"], int | float) for point in points)
    curves: Curves = defaultdict(list)
    for point in points:
        x, others = point["settings"][along], {k: v for k, v in point["settings"].items() if k != along}
        curves[as_flags(others) or "points"].append((x if is_rate else _label(x), point))
    for own in curves.values() if is_rate else ():
        own.sort(key=lambda pair: pair[0])
    yield from _heat_map(study, points)
    for chart in _curve_charts(study, curves, "offered requests/s" if is_rate else along.replace("_", " ")):
        yield chart if is_rate or chart.title.startswith("Throughput") else chart.axis("x", type="category")


def _curve_charts(study: Study, curves: Curves, x_title: str) -> Iterator[Chart]:
    def lines(y: Callable[[Point], Any], x: Callable[[Point], Any] | None = None) -> list[Trace]:
        traces = []
        for index, (name, own) in enumerate(curves.items()):
            xs, points = zip(*own, strict=True)
            text = [escape(f"{x_title} {_label(place)}") for place in xs]
            traces.append(series(index, name, map(x, points) if x else xs, map(y, points), "lines+markers", text=text))
        return traces

    if any(study["limits_ms"].values()):
        yield Chart("Goodput", x_title, "good requests/s", lines(lambda p: p["goodput_per_s"])).axis(
            "y", rangemode="tozero"
        )
        yield Chart("Attainment", x_title, "%", lines(lambda p: 100 * (p["attainment"] or 0))).axis("y", range=[0, 104])
    else:
        yield Chart("Output", x_title, "tokens/s", lines(lambda p: p["output_tokens_per_s"])).axis(
            "y", rangemode="tozero"
        )
    for name, percentile in (("ttft", "p95"), ("tpot", "p95"), ("itl", "p99")):
        limits = {own.get("max_itl" if name == "itl" else name) for own in study["limits_ms"].values()}
        traces = lines(lambda point, name=name, p=percentile: point["latency_ms"][name][p])  # type: ignore[misc]
        chart = Chart(f"{LABELS[name]} {percentile}", x_title, "ms", traces)
        yield chart.with_limit("y", limits.pop() if len(limits) == 1 else None).axis("y", rangemode="tozero").log("y")
    frontier = lines(lambda point: point["latency_ms"]["e2e"]["p95"], lambda point: point["output_tokens_per_s"])
    yield Chart(
        "Throughput against latency", "output tokens/s", "E2E p95, ms", frontier, "Lower and further right is better."
    ).log("y")


def _heat_map(study: Study, points: list[Point]) -> Iterator[Chart]:
    """Of the two options with the most values. Each square shows its best over any others."""
    levels = {
        name: list(dict.fromkeys(_label(point["settings"][name]) for point in points)) for name in points[0]["settings"]
    }
    if len(levels) < 2:
        return
    x, y = sorted(levels, key=lambda name: -len(levels[name]))[:2]
    key = "goodput_per_s" if study["ranked_by"] == "goodput" else "output_tokens_per_s"
    squares = {
        (_label(p["settings"][x]), _label(p["settings"][y])): p for p in sorted(points, key=lambda p: p[key] or 0)
    }
    grid = [[squares.get((column, row)) for column in levels[x]] for row in levels[y]]
    trace = {
        "type": "heatmap",
        "x": values(levels[x]),
        "y": values(levels[y]),
        "z": [values(point and point[key] for point in row) for row in grid],
        "text": [["✗ " * (p["met"] is False) + number(p[key]) if p else "" for p in row] for row in grid],
        "texttemplate": "%{text}",
        "colorscale": "Cividis",
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
        "hovertemplate": "%{x}, %{y}: %{text}<extra></extra>",
    }
    note = "✗ misses the SLO." * (key == "goodput_per_s") + " Each square is the best over the other options." * (
        len(levels) > 2
    )
    chart = Chart(metric_label(key).capitalize(), x.replace("_", " "), y.replace("_", " "), [trace], note, wide=True)
    yield chart.axis("x", type="category", showgrid=False).axis("y", type="category", showgrid=False)


def _changes(comparison: dict[str, Any]) -> Chart:
    known = {
        name: own
        for name, own in comparison["metrics"].items()
        if own["change"] is not None and None not in (own["low"], own["high"])
    }
    traces = []
    for index, verdict in ((2, "better"), (3, "worse"), (6, "unclear")):
        if shown := {name: own for name, own in known.items() if own["verdict"] == verdict}:
            bars = {
                "array": values(100 * (own["high"] - own["difference"]) / own["a"] for own in shown.values()),
                "thickness": 1.5,
            }
            changes = [100 * own["change"] for own in shown.values()]
            traces.append(series(index, verdict, changes, map(metric_label, shown), "markers", error_x=bars))
    layout = {"height": 160 + 22 * len(known), "showlegend": True}
    chart = Chart(comparison["b"], f"% change from {comparison['a']}", "", traces, wide=True, layout=layout)
    order = [metric_label(name) for name in reversed(known)]
    return chart.axis("y", type="category", categoryorder="array", categoryarray=order).axis(
        "x", zeroline=True, zerolinewidth=2
    )
