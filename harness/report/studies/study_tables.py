"""What the reports of all studies share: the metrics of their points, as tables and as curves."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cbench.harness.formatting import milliseconds, number, percent
from cbench.harness.metrics import LATENCIES, METRICS, PERCENTILES
from cbench.harness.report.charts import Axis, Chart, Series, Value, limit_lines, rounded
from cbench.harness.report.configuration import configuration_tables, describe_target
from cbench.harness.report.content import Cell, Row, Table, sentences
from cbench.harness.report.labels import column_latencies, limit_label, tail_label, tail_percentile
from cbench.harness.report.page import Section
from cbench.harness.results.config import token_rate
from cbench.harness.results.studies import LoadStudy, PointMetrics


class Curve(NamedTuple):
    name: str
    x: list[Value]
    points: Sequence[PointMetrics]


def subtitle(study: LoadStudy) -> str:
    return describe_target(study.config.target) if study.config else ""


def configuration_section(study: LoadStudy, whose: str) -> Section:
    return Section(
        f"Run configuration of {whose}", small_tables=configuration_tables(study.contract or {}), folded=True
    )


def generates(study: LoadStudy) -> bool:
    return study.config is None or study.config.target.generates


def token_label(study: LoadStudy) -> str:
    return METRICS[token_rate(study.config)].label


def has_slo(study: LoadStudy) -> bool:
    return any(study.limits_ms.values())


def describe_limits(study: LoadStudy) -> str:
    by_class = {
        name: ", ".join(f"{limit_label(key)} {milliseconds(value)}" for key, value in limits.items())
        for name, limits in study.limits_ms.items()
        if limits
    }
    if len(study.limits_ms) > 1:
        text = "; ".join(f"{name}: {limits}" for name, limits in by_class.items())
        return f"Limits: {text}. Attainment and latencies are those of the worst class." if text else ""
    return "".join(f"Limits: {limits}." for limits in by_class.values())


def attainment(point: PointMetrics) -> float | None:
    """Of the worst class."""
    worst = point.classes.get(point.worst_class or "")
    return worst.attainment if worst else point.attainment


def tail_latency(point: PointMetrics, latency: str, percentile: str | None = None) -> float | None:
    """Of the worst class."""
    worst = point.classes.get(point.worst_class or "")
    latency_ms = worst.latency_ms if worst and worst.latency_ms else point.latency_ms
    return latency_ms.get(latency, {}).get(percentile or tail_percentile(latency))


def _latency_columns(study: LoadStudy) -> list[tuple[str, str]]:
    """Those with a limit first, so that a narrow terminal keeps them, and at the percentiles that the SLO limits."""
    limits = dict.fromkeys(key for limits in study.limits_ms.values() for key in limits)
    parts = [key.partition("_") for key in limits if key not in LATENCIES]
    stored = [(name, p) for p, _, name in parts if p in PERCENTILES or _is_stored(study, name, p)]
    columns = [
        column
        for name in column_latencies(limits, generates=generates(study))
        for column in [column for column in stored if column[0] == name] or [(name, tail_percentile(name))]
    ]
    return sorted(columns, key=lambda column: column not in stored and column[0] not in limits)


def _is_stored(study: LoadStudy, latency: str, percentile: str) -> bool:
    return any(tail_latency(point, latency, percentile) for point in study.measured)


def metric_header(study: LoadStudy) -> list[str]:
    latencies = [f"{LATENCIES[name].label} {percentile}" for name, percentile in _latency_columns(study)]
    rates = ["tokens/s"] if generates(study) else ["requests/s", "tokens/s"]
    return [*(["goodput/s", "attainment"] if has_slo(study) else []), *rates, *latencies]


def metric_cells(study: LoadStudy, point: PointMetrics) -> Row:
    slo = [number(point.goodput_per_s), percent(attainment(point))] if has_slo(study) else []
    latencies = [milliseconds(tail_latency(point, *column)) for column in _latency_columns(study)]
    return [*slo, *[number(point.requests_per_s)] * (not generates(study)), number(point.tokens_per_s), *latencies]


def point_anchor(index: int) -> str:
    return f"point-{index + 1}"


def point_details(title: str, labelled: Sequence[tuple[str, PointMetrics]]) -> Section:
    """Where a point's link leads when the page was sent without its folder."""
    statistics, tables = [*PERCENTILES, "max"], {}
    for index, (label, point) in enumerate(labelled):
        rows: list[Row] = [
            [LATENCIES[name].label, *(milliseconds(values.get(statistic)) for statistic in statistics)]
            for name, values in point.latency_ms.items()
            if name in LATENCIES and any(value is not None for value in values.values())
        ]
        note = sentences(
            f"{number(point.requests_per_s)} requests/s.",
            None if point.preemptions is None else f"Preemptions: {number(point.preemptions)}.",
            point.top_cause and f"Main cause of misses: {point.top_cause}.",
        )
        if rows:
            tables[point_anchor(index)] = Table(label, ["", *statistics], rows, note)
    return Section(title, folded_tables=tables, folded=True)


def curve_series(curves: Sequence[Curve], y: Callable[[PointMetrics], float | None]) -> list[Series]:
    return [
        Series(curve.name, rounded(curve.x), rounded(map(y, curve.points)), style, "lines+markers")
        for style, curve in enumerate(curves)
    ]


def curve_charts(study: LoadStudy, curves: Sequence[Curve], x: Axis) -> Iterator[Chart]:
    if has_slo(study):
        yield Chart("Goodput", x, Axis("good requests/s"), curve_series(curves, lambda point: point.goodput_per_s))
        in_percent = curve_series(curves, lambda point: 100 * (attainment(point) or 0))
        yield Chart("Attainment", x, Axis("attainment", "percent"), in_percent)
    tokens = Axis(token_label(study))
    yield Chart("Throughput", x, tokens, curve_series(curves, lambda point: point.tokens_per_s))
    for name, percentile in _latency_columns(study):
        title = f"{LATENCIES[name].label} {percentile}"
        limits = [limits.get(f"{percentile}_{name}", limits.get(name)) for limits in study.limits_ms.values()]
        series = curve_series(curves, lambda point, column=(name, percentile): tail_latency(point, *column))  # type: ignore[misc]
        yield Chart(title, x, Axis(title, "ms", "log"), series, limit_lines("y", limits))
    frontier = curve_series(curves, lambda point: tail_latency(point, "e2e"))
    for series_, curve in zip(frontier, curves, strict=True):
        series_.notes = [f"{x.title}: {value if isinstance(value, str) else number(value)}" for value in curve.x]
        series_.x = rounded(point.tokens_per_s for point in curve.points)
    axes = tokens, Axis(tail_label("e2e"), "ms", "log")
    yield Chart("Throughput against latency", *axes, frontier, note="Lower and further right is better.")


def has_limit(chart: Chart) -> bool:
    return any(line.axis == "y" for line in chart.lines)


def by_relevance(charts: list[Chart], limiting: str | None) -> tuple[list[Chart], list[Chart], list[Chart]]:
    """Of `curve_charts`: the one for the limit that decides, those of the other limits, and those with no limit."""
    limited = list(filter(has_limit, charts))
    name = limit_label(limiting or "").removesuffix(f" {(limiting or '').partition('_')[0]}")
    deciding = [chart for chart in limited if chart.title.startswith(f"{name} ")]
    lead = (deciding or limited or charts)[:1]
    for chart in lead:
        chart.wide = True
    return lead, [c for c in limited if c not in lead], [c for c in charts if c not in (*limited, *lead)]


def link_cell(text: str, folder: str | None, index: int) -> Cell:
    return Cell(text, link=f"{folder}/report.html" if folder else "", anchor=point_anchor(index))
