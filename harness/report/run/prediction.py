"""A simulation's prediction beside the run that checks it."""

from cbench.harness.formatting import UNKNOWN, milliseconds, number, percent
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.content import Cell, Row, Table, sentences, verdict_cell
from cbench.harness.results.folder import Prediction
from cbench.harness.results.summary import Summary

_ROWS = {
    "ttft": ("mean", "p50", "p95", "p99"),
    "first_answer": ("mean", "p95"),
    "tpot": ("mean", "p50", "p95", "p99"),
    "itl": ("p99",),
    "e2e": ("p95",),
}
_LOAD_TOLERANCE, _FAILURE_TOLERANCE = 0.1, 0.05


def _ratio(measured: float | None, predicted: float | None) -> float | None:
    return measured / predicted if measured and predicted else None


def _times(ratio: float | None) -> str:
    return f"{ratio:,.2f}×" if ratio else UNKNOWN


def _mean_ratio(summary: Summary, prediction: Prediction, latency: str) -> float | None:
    return _ratio(summary.latency_ms[latency].mean, prediction.latency_ms.get(latency, {}).get("mean"))


def _has_reasoning(summary: Summary, prediction: Prediction) -> bool:
    """On either side. A prediction from an earlier release has no first answer."""
    predicted, measured = prediction.latency_ms, summary.latency_ms
    differs = predicted.get("first_answer") != predicted["ttft"] or measured["first_answer"] != measured["ttft"]
    return "first_answer" in predicted and differs


def _other_load(summary: Summary, prediction: Prediction) -> str | None:
    """How the work that the server did differs from what was simulated."""
    if prediction.failed_share is not None and summary.failed_share - prediction.failed_share > _FAILURE_TOLERANCE:
        return f"{summary.requests.failed:,} of this run's {summary.requests.scheduled:,} requests failed"
    tokens = summary.mean_output_tokens, prediction.output_tokens
    if abs((_ratio(*tokens) or 1) - 1) > _LOAD_TOLERANCE:
        return f"this run's responses had {number(tokens[0])} tokens on average, and not {number(tokens[1])}"
    rate_ratio = _ratio(summary.client.achieved_rate_per_s, prediction.sent_per_s) or 1.0
    if abs(rate_ratio - 1) > _LOAD_TOLERANCE and not prediction.is_closed_loop:
        return f"this run sent {_times(rate_ratio)} the predicted run's rate"
    return None


def describe_prediction(summary: Summary) -> str | None:
    """The error band is for means, so they decide."""
    if (prediction := summary.prediction) is None:
        return None
    ratios = {name: ratio for name in ("tpot", "ttft") if (ratio := _mean_ratio(summary, prediction, name))}
    if not ratios:
        return None
    measured = " and ".join(f"mean {LATENCIES[name].label} is {_times(ratio)}" for name, ratio in ratios.items())
    bands = [(ratio, *prediction.error_band[name]) for name, ratio in ratios.items() if name in prediction.error_band]
    answer_ratio = _mean_ratio(summary, prediction, "first_answer") or 1.0
    verdict = "The prediction had no error band."
    if why := _other_load(summary, prediction):
        verdict = f"But {why}, so it does not test the prediction."
    elif any(ratio > high for ratio, _, high in bands):
        verdict = "That is slower than its error band: run cbench calibrate --url, and plan again with that profile."
    elif any(ratio < low for ratio, low, _ in bands):
        verdict = "That is faster than its error band: a plan on a fresh cbench calibrate --url may need fewer GPUs."
    elif bands and _has_reasoning(summary, prediction) and answer_ratio > max(high for _, _, high in bands):
        verdict = (
            f"That is within its error band, but the mean first answer is {_times(answer_ratio)} the prediction: "
            "the model reasons for longer than the workload's `reasoning` says."
        )
    elif bands:
        verdict = "That is within its error band."
    return sentences(f"Measured {measured} the prediction.", verdict)


def prediction_tables(summary: Summary) -> list[Table]:
    if (prediction := summary.prediction) is None:
        return []
    rows: list[Row] = []
    for name, statistics in _ROWS.items():
        for statistic in statistics if name != "first_answer" or _has_reasoning(summary, prediction) else ():
            predicted, measured = prediction.latency_ms[name][statistic], summary.latency_ms[name].at(statistic)
            band = prediction.error_band.get(name) if statistic == "mean" else None
            ratio = _ratio(measured, predicted)
            is_slower = bool(band and ratio and ratio > band[1])
            cells = [milliseconds(predicted), milliseconds(measured)]
            rows.append(
                [f"{LATENCIES[name].label} {statistic}", *cells, Cell(_times(ratio), "bad" if is_slower else "plain")]
            )
            rows[-1].append(f"{band[0]:.2f} to {band[1]:.2f}×" if band else "")
    tokens_per_s = prediction.output_tokens_per_s, summary.throughput.output_tokens_per_s
    rows.append(["Output tokens/s", *map(number, tokens_per_s), _times(_ratio(*reversed(tokens_per_s))), ""])
    if prediction.met is not None:
        rows.append(["Attainment", percent(prediction.attainment), percent(summary.slo.attainment), "", ""])
        rows.append(["SLO", verdict_cell(prediction.met), verdict_cell(summary.slo.met), "", ""])
    header = ["", "predicted", "measured", "measured / predicted", "error band"]
    return [Table("Predicted beside measured", header, rows, f"The prediction is the run {prediction.folder}.")]
