"""The data behind the page's sliders (templates/limits.js).

A slider has a fixed list of stops, its declared limit among them. Each request is checked against every stop here, with
the rules of analysis/slo.py, so that the page only has to count.
"""

import math

import numpy as np
from msgspec import Struct

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.slo import TOLERANCE_S, check_requests, latency_so_far
from cbench.harness.arrays import Floats
from cbench.harness.formatting import milliseconds
from cbench.harness.metrics import LATENCIES, REQUEST_LIMITS
from cbench.harness.report.labels import limit_label
from cbench.harness.report.packing import PackedArray, pack_array
from cbench.harness.results.columns import Columns
from cbench.harness.results.folder import ClassInfo
from cbench.harness.results.summary import ClassSlo, Summary

MAX_CLASSES = 50
_DEFAULT_TARGET = 0.9
_ROUND_LIMITS_S = np.outer(10.0 ** np.arange(-4, 5), [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel().round(9)


class Slider(Struct):
    label: str
    latency: str
    stops: list[str]  # the last is no limit
    declared: int
    passes_from: int | None = None  # the first stop at which a limit on a percentile is met


class ClassData(Struct):
    """Requests that pass at the same stops share a row."""

    name: str
    target: float
    sliders: list[Slider]
    passes_from: dict[str, PackedArray]  # by latency: the first stop that the row's requests meet
    counts: dict[str, PackedArray]  # how many of them are counted, attained and good, within or over their limits


class WhatIf(Struct):
    classes: list[ClassData]
    span_s: float


def what_if(metrics: RequestMetrics, summary: Summary) -> WhatIf:
    def verdicts_at(limit_s: float) -> Columns:
        slo = ClassInfo(limits_s=dict.fromkeys(filter(metrics.has_own, REQUEST_LIMITS), limit_s))
        verdicts = check_requests(metrics.timings, metrics.outcomes, [slo], np.zeros(len(metrics.table), np.int64))
        return Columns.of({"counted": verdicts.counted, "attained": verdicts.attained, "good": verdicts.good})

    counts = verdicts_at(math.inf).assign(counted_if_over=verdicts_at(-1.0)["counted"])
    latencies = {
        name: latency_so_far(name, metrics.timings, metrics.outcomes)
        for name in REQUEST_LIMITS
        if metrics.has_own(name)
    }
    classes = []
    for name, info in metrics.run.info.classes.items():
        rows = metrics.where("class", name)
        if rows.any():
            in_class = {latency: values[rows] for latency, values in latencies.items()}
            classes.append(_class_data(name, info, summary.classes[name].slo, in_class, counts.take(rows)))
    return WhatIf(classes, metrics.goodput_span_s or math.inf)


def _class_data(name: str, info: ClassInfo, slo: ClassSlo, latencies: dict[str, Floats], counts: Columns) -> ClassData:
    sliders, passes_from = [], {}
    for latency in LATENCIES:
        on_percentiles = [limit for limit in info.percentile_limits if limit.latency == latency]
        declared = [limit.limit_s for limit in on_percentiles] + list(filter(None, [info.limits_s.get(latency)]))
        measured = [(slo.percentiles[limit.name].value_ms or 0) / 1e3 for limit in on_percentiles]
        stops = _stops(np.concatenate([latencies.get(latency, []), measured]), declared)
        labels = [*(milliseconds(stop * 1e3) for stop in stops[:-1]), "no limit"]
        if latency in latencies and len(stops) > 1:
            passes_from[latency] = np.searchsorted(stops + TOLERANCE_S, np.nan_to_num(latencies[latency]))
            place = int(np.searchsorted(stops, info.limits_s.get(latency, np.inf)))
            sliders.append(Slider(LATENCIES[latency].label, latency, labels, place))
        for limit, value_s in zip(on_percentiles, measured, strict=True):
            result, place = slo.percentiles[limit.name], int(np.searchsorted(stops, limit.limit_s))
            is_infinite = result.value_ms is None and not result.met
            first = len(stops) - 1 if is_infinite else int(np.searchsorted(stops + TOLERANCE_S, value_s))
            first = min(first, place) if result.met else max(first, place + 1)  # value_ms is rounded
            sliders.append(Slider(limit_label(limit.name), latency, labels, place, first))
    keys = np.zeros(len(counts), int)
    for places in passes_from.values():
        keys = keys * (places.max() + 1) + places
    _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
    return ClassData(
        name=name,
        target=info.attainment or _DEFAULT_TARGET,
        sliders=sliders,
        passes_from={key: pack_array(places[firsts], "uint8") for key, places in passes_from.items()},
        counts={key: pack_array(np.bincount(rows, counts[key]), "uint32") for key in counts.names},
    )


def _stops(values_s: Floats, declared_s: list[float]) -> Floats:
    """Round limits from below the lowest value to above the highest, the declared ones, and infinity."""
    known = np.concatenate([values_s[(values_s > 0) & np.isfinite(values_s)], declared_s])
    if not len(known):
        return np.array([np.inf])
    in_range = (known.min() / 1.5 <= _ROUND_LIMITS_S) & (known.max() * 3 >= _ROUND_LIMITS_S)
    is_declared = np.isclose(_ROUND_LIMITS_S[:, None], declared_s).any(axis=1)
    return np.array(sorted({*_ROUND_LIMITS_S[in_range & ~is_declared], *declared_s, np.inf}))
