"""A run's charts. Each holds a bounded number of points, however long the run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats
from cbench.harness.report.charts import BAD, COLOURS, Chart, Trace, series
from cbench.harness.report.run_tables import LABELS

_BINS, _RATE_BINS, _MAX_DOTS, _TIMELINE_ROWS, _MAX_CLASSES = 240, 60, 2000, 60, 6
_QUANTILES = np.concatenate([np.linspace(0, 0.9, 46), np.linspace(0.905, 1, 39)])


def distributions(judged: RequestMetrics, summary: dict[str, Any]) -> Iterator[Chart]:
    classes = dict(list(summary["classes"].items())[:_MAX_CLASSES])
    for name in ("ttft", "itl", "tpot", "e2e", "queue"):
        traces = []
        for index, own in enumerate(classes):
            if len(seconds := judged.latencies(name, judged.where("class", own))):
                found = np.quantile(seconds, _QUANTILES, overwrite_input=True) * 1e3
                traces.append(series(index, own if len(classes) > 1 else LABELS[name], found, _QUANTILES * 100))
        if traces:
            chart = Chart(LABELS[name], "ms", "% at or below", traces)
            limits = {own["slo"]["limits_ms"].get("max_itl" if name == "itl" else name) for own in classes.values()}
            for limit in sorted(filter(None, limits)):
                chart.with_limit("x", limit)
            yield chart.log("x")


def over_time(judged: RequestMetrics, summary: dict[str, Any]) -> Iterator[Chart]:
    table, run = judged.table, judged.run
    end_s = float(np.nanmax([table["ended_s"].max(), table["scheduled_s"].max(), 1e-3]))
    if judged["ok"].any():
        yield _ttft_dots(judged, summary)
        edges = np.linspace(0, end_s, _RATE_BINS + 1)
        made = np.histogram(run.events.times, edges, weights=run.events.tokens)[0] / edges[1]
        yield Chart("Output tokens", "s", "tokens/s", [series(0, "output", _middles(edges), made)]).axis(
            "y", rangemode="tozero"
        )
    edges = np.linspace(0, end_s, _BINS + 1)
    options, times = summary["contract"].get("engine_options"), _middles(edges)
    counts = {"in flight": _mean_level(table["sent_s"], table["ended_s"], 1, edges)}
    kv: list[Trace] = []
    if (steps := run.steps) is not None and len(steps):
        start, end = steps["start_s"], steps["start_s"] + steps["duration_s"]
        counts = {"in the batch": _mean_level(start, end, steps["sequences"], edges)}
        counts |= {
            name: _mean_level(start, end, steps[name], edges) for name in ("waiting", "swapped") if steps[name].any()
        }
        used = _mean_level(start, end, steps["kv_used_tokens"] * 100 / options["kv_tokens"], edges)
        kv = [series(0, "KV cache in use", times, used)]
        if (hit := np.histogram(start, edges, weights=steps["preemptions"])[0] > 0).any():
            kv.append(series(3, "preemptions", times[hit], used[hit], "markers", marker={"symbol": "x"}))
    traces = [series(index, name, times, level) for index, (name, level) in enumerate(counts.items())]
    if steps is None and run.samples is not None:
        second = run.samples.groupby(
            [run.samples["time_s"] // max(edges[1], 1.0) * max(edges[1], 1.0), "replica"]
        ).mean()
        for index, name in enumerate(("running", "waiting"), 1):
            if name in second:
                total = second[name].groupby(level=0).sum()
                traces.append(series(index, f"{name}, by the server", total.index, total))
        if "kv_usage" in second:
            share = second["kv_usage"].groupby(level=0).mean()
            kv = [series(0, "KV cache in use", share.index, share * 100)]
    yield Chart("Batch and queue", "s", "requests", traces).axis("y", rangemode="tozero")
    if kv:
        yield Chart("KV occupancy", "s", "% of the cache", kv).axis("y", rangemode="tozero")


def _ttft_dots(judged: RequestMetrics, summary: dict[str, Any]) -> Chart:
    ok = judged.table[judged["ok"]]
    shown = ok.iloc[:: -(-len(ok) // _MAX_DOTS)]
    traces = [
        series(index, name, own["scheduled_s"], own["ttft_s"] * 1e3, "markers", marker={"size": 5, "symbol": symbol})
        for index, name, symbol, own in (
            (0, "good" if judged.has_slo else "ok", "circle", shown[~shown["missed"]]),
            (3, "missed", "x", shown[shown["missed"]]),
        )
        if len(own)
    ]
    chart = Chart(
        "TTFT by arrival",
        "s",
        "ms",
        traces,
        f"Shows {len(shown):,} of {len(ok):,} requests." if len(shown) < len(ok) else "",
    )
    limits = {own["slo"]["limits_ms"].get("ttft") for own in summary["classes"].values()}
    return chart.with_limit("y", limits.pop() if len(limits) == 1 else None).log("y")


def _middles(edges: Floats) -> Floats:
    return np.asarray((edges[1:] + edges[:-1]) / 2)


def _mean_level(start: pd.Series, end: pd.Series, height: Any, edges: Floats) -> Floats:
    """The mean height in each bin, of a stack of intervals."""
    spans = pd.DataFrame({"start": start, "end": end, "height": height}).dropna()
    times, changes = np.concatenate([spans["start"], spans["end"]]), np.concatenate([spans["height"], -spans["height"]])
    if not len(times):
        return np.zeros(len(edges) - 1)
    order = np.argsort(times, kind="stable")
    area = np.concatenate([[0], np.cumsum(np.cumsum(changes[order])[:-1] * np.diff(times[order]))])
    return np.asarray(np.diff(np.interp(edges, times[order], area)) / np.diff(edges)).round(6)


def phases(judged: RequestMetrics, row: int) -> list[tuple[str, float, float]]:
    """The engine counts a request's preemptions and their time; they are placed in its longest gaps."""
    own, events = {name: judged[name][row] for name in _PHASE_COLUMNS}, judged.run.events
    first = own["ended_s"] if np.isnan(own["first_token_s"]) else own["first_token_s"]
    sent = first if np.isnan(own["sent_s"]) else own["sent_s"]
    found = [("in the client", own["scheduled_s"], sent)]
    if np.isnan(own["queue_s"]):
        found.append(
            (
                "queued" if judged.run.steps is not None and np.isnan(own["first_token_s"]) else "queued or prefill",
                sent,
                first,
            )
        )
    else:
        found += [("queued", sent, started := min(sent + own["queue_s"], first)), ("prefill", started, first)]
    times, cursor = events.times[events.starts[row] : events.starts[row + 1]], first
    if own["preemptions"] > 0:
        gaps = np.diff(times)
        for gap in np.sort(np.argsort(-gaps)[: int(own["preemptions"])]):
            if gaps[gap] > 2 * np.median(gaps) or len(gaps) < 3:
                found += [("decode", cursor, times[gap]), ("preempted", times[gap], cursor := times[gap + 1])]
    found.append(("decode", cursor, own["last_token_s"]))
    return [(name, float(start), float(end)) for name, start, end in found if end > start]


_PHASE_COLUMNS = ("scheduled_s", "sent_s", "queue_s", "first_token_s", "last_token_s", "ended_s", "preemptions")
_PHASE_STYLES = {
    "in the client": (COLOURS[4], "."),
    "queued": (COLOURS[1], "/"),
    "queued or prefill": (COLOURS[1], "/"),
    "prefill": (COLOURS[2], "|"),
    "decode": (COLOURS[0], ""),
    "preempted": (BAD, "x"),
}


def timeline(judged: RequestMetrics) -> Chart | None:
    """Of a long run, the stretch in which most went wrong."""
    count = len(judged.table)
    trouble = (judged["missed"]) + 0.5 * (judged["preemptions"] > 0)
    trouble = trouble + 1e-3 * judged.table["ttft_s"].rank(pct=True).fillna(0).to_numpy()
    first = int(np.convolve(trouble, np.ones(_TIMELINE_ROWS), "valid").argmax()) if count > _TIMELINE_ROWS else 0
    rows = range(first, min(first + _TIMELINE_ROWS, count))
    bars = [(row, *phase) for row in rows for phase in phases(judged, row)]
    traces: list[Trace] = []
    for name, (colour, pattern) in _PHASE_STYLES.items():
        if own := [(row, round(start, 5), round(end - start, 5)) for row, phase, start, end in bars if phase == name]:
            y, base, x = zip(*own, strict=True)
            marker = {
                "color": colour,
                "pattern": {"shape": pattern, "size": 5, "solidity": 0.25, "fillmode": "overlay"},
            }
            hover = f"request %{{y}}: {name} from %{{base:.3f}} s to %{{x:.3f}} s<extra></extra>"
            traces.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": name,
                    "y": y,
                    "base": base,
                    "x": x,
                    "marker": marker,
                    "hovertemplate": hover,
                }
            )
    if missed := [row for row in rows if judged.has_slo and judged["missed"][row]]:
        traces.append(
            series(
                3,
                "missed",
                judged["scheduled_s"][missed],
                missed,
                "markers",
                marker={"symbol": "triangle-right", "size": 7},
            )
            | {"y": missed}
        )
    if not bars:
        return None
    note = f"Requests {rows[0]:,} to {rows[-1]:,} of {count:,}: the worst stretch." if count > len(rows) else ""
    layout = {"barmode": "overlay", "bargap": 0.15, "height": 200 + 7 * len(rows), "showlegend": True}
    return Chart("Timeline of requests", "s", "request", traces, note, wide=True, layout=layout).axis(
        "y", autorange="reversed"
    )
