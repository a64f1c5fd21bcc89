"""A simulation's prediction beside the run that checks it."""

from cbench.harness.formatting import UNKNOWN, milliseconds, number, percent
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.content import Cell, Row, Table, verdict_cell
from cbench.harness.results.folder import Prediction
from cbench.harness.results.summary import Summary

_AS_PREDICTED = 1.05  # a mean that is within this factor of the prediction
_ROWS = {
    "ttft": ("mean", "p50", "p95", "p99"),
    "first_answer": ("mean", "p95"),
    "tpot": ("mean", "p50", "p95", "p99"),
    "itl": ("p99",),
    "e2e": ("p95",),
}


def ratio_of(measured: float | None, predicted: float | None) -> float | None:
    return measured / predicted if measured and predicted else None


def times(ratio: float | None) -> str:
    return f"{ratio:,.2f}×" if ratio else UNKNOWN


def band_of(prediction: Prediction, latency: str) -> tuple[float, float] | None:
    """A server that does just what was predicted passes, even where real ones have mostly done better or worse."""
    band = prediction.error_band.get(latency)
    return band and (min(band[0], 1 / _AS_PREDICTED), max(band[1], _AS_PREDICTED))


def has_reasoning(summary: Summary, prediction: Prediction) -> bool:
    """On either side. A prediction from an earlier release has no first answer."""
    predicted, measured = prediction.latency_ms, summary.latency_ms
    differs = predicted.get("first_answer") != predicted["ttft"] or measured["first_answer"] != measured["ttft"]
    return "first_answer" in predicted and differs


def prediction_tables(summary: Summary) -> list[Table]:
    if (prediction := summary.prediction) is None:
        return []
    rows: list[Row] = []
    for name, statistics in _ROWS.items():
        for statistic in statistics if name != "first_answer" or has_reasoning(summary, prediction) else ():
            predicted, measured = prediction.latency_ms[name][statistic], summary.latency_ms[name].at(statistic)
            band = band_of(prediction, name) if statistic == "mean" else None
            ratio = ratio_of(measured, predicted)
            is_slower = bool(band and ratio and ratio > band[1])
            cells = [milliseconds(predicted), milliseconds(measured)]
            rows.append(
                [f"{LATENCIES[name].label} {statistic}", *cells, Cell(times(ratio), "bad" if is_slower else "plain")]
            )
            rows[-1].append(f"{band[0]:.2f} to {band[1]:.2f}×" if band else "")
    tokens_per_s = prediction.output_tokens_per_s, summary.throughput.output_tokens_per_s
    rows.append(["Output tokens/s", *map(number, tokens_per_s), times(ratio_of(*reversed(tokens_per_s))), ""])
    if prediction.met is not None:
        rows.append(["Attainment", percent(prediction.attainment), percent(summary.slo.attainment), "", ""])
        rows.append(["SLO", verdict_cell(prediction.met), verdict_cell(summary.slo.met), "", ""])
    header = ["", "predicted", "measured", "measured / predicted", "error band"]
    return [Table("Predicted beside measured", header, rows, f"The prediction is the run {prediction.folder}.")]
