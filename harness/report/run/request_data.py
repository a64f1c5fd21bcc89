"""The requests of a run, packed for the page's table and timeline (templates/requests.js)."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cbench.harness.analysis.blame import blame
from cbench.harness.analysis.causes import cause_labels, split_misses
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Mask, encode_texts, fill_unknown, is_given, known
from cbench.harness.metrics import LATENCIES, REQUEST_LATENCIES
from cbench.harness.report.charts import Line, limit_lines
from cbench.harness.report.packing import PackedArray, pack_array
from cbench.harness.report.run.phases import PHASES, request_phases
from cbench.harness.results.summary import Summary

_MAX_ERROR_TEXTS, _MAX_ERROR_LENGTH = 1000, 300


class RequestData(Struct):
    columns: dict[str, PackedArray]
    dictionaries: dict[str, list[str]]  # the texts for which a column holds codes
    latencies: dict[str, PackedArray]  # in milliseconds, by label
    phases: dict[str, PackedArray]
    sort_by: str
    charted: str  # the latency that is drawn by arrival
    limits: list[Line]  # on it


def request_data(metrics: RequestMetrics, summary: Summary, max_requests: int) -> RequestData:
    table, slos = metrics.table, [group.slo for group in summary.classes.values()]
    names = [
        name
        for name in filter(metrics.has_own, REQUEST_LATENCIES)
        if (LATENCIES[name].headline and len(known(table[f"{name}_s"]))) or LATENCIES[name].min_limit_s
    ]
    shown, phases = _sample(metrics, names, max_requests), request_phases(metrics)
    texts = {
        "class": table["class"],
        **({"model": np.where(is_given(table["model"]), table["model"], "")} if metrics.has_models else {}),
        "outcome": table["outcome"],
        "error": _error_texts(metrics),
        "slo": _slo_texts(metrics),
        "cause": _main_causes(metrics, summary),
    }
    columns = {
        "id": pack_array(np.flatnonzero(shown), "uint32"),
        "arrival_s": pack_array(metrics["scheduled_s"][shown], "float64"),
        "prompt_tokens": pack_array(
            fill_unknown(table["prompt_tokens"], table["asked_prompt_tokens"])[shown], "float32"
        ),
        "output_tokens": pack_array(metrics["output_tokens"][shown], "float32"),
        "preemptions": pack_array(metrics["preemptions"][shown], "float32"),
        "num_phases": pack_array(np.bincount(phases.row, minlength=len(table))[shown], "uint32"),
    }
    if not metrics.timings.generates:
        del columns["output_tokens"]
    dictionaries = {"phase": list(PHASES)}
    for name, values in texts.items():
        unique, codes = encode_texts(values[shown])
        columns[name], dictionaries[name] = pack_array(codes, "uint8" if len(unique) < 256 else "uint32"), unique
    is_shown = shown[phases.row]
    limiting = (summary.slo.limiting or "") if summary.slo.met is False else ""
    charted = "e2e" if not metrics.timings.generates else "first_answer" if "first_answer" in names else "ttft"
    return RequestData(
        columns=columns,
        dictionaries=dictionaries,
        latencies={LATENCIES[name].label: pack_array(metrics[f"{name}_s"][shown] * 1e3, "float32") for name in names},
        phases={
            "phase": pack_array(phases.phase[is_shown], "uint8"),
            "end_s": pack_array((phases.end_s - metrics["scheduled_s"][phases.row])[is_shown], "float32"),
        },
        sort_by=LATENCIES[limiting if limiting in names else "e2e"].label,
        charted=LATENCIES[charted].label,
        limits=limit_lines("y", [slo.limits_ms.get(charted) for slo in slos]),
    )


def _sample(metrics: RequestMetrics, latencies: list[str], size: int) -> Mask:
    """The slowest requests by each latency, preempted ones up to half the sample, and an even spread of the rest."""
    if len(metrics.table) <= size:
        return metrics.all_rows
    shown = np.zeros(len(metrics.table), bool)
    for name in latencies:
        shown[np.argsort(-metrics[f"{name}_s"], kind="stable")[: size // 100]] = True
    for candidates, total in ((metrics.timings.preemptions > 0, size // 2), (metrics.all_rows, size)):
        rows = np.flatnonzero(candidates & ~shown)
        count = min(total - int(shown.sum()), len(rows))
        shown[rows[np.linspace(0, len(rows) - 1, count).astype(int)]] = True
    return shown


def _error_texts(metrics: RequestMetrics) -> NDArray[np.object_]:
    errors = [(error or "")[:_MAX_ERROR_LENGTH] for error in metrics["error"].tolist()]
    kept = {"", *list(dict.fromkeys(errors))[:_MAX_ERROR_TEXTS]}
    return np.array([error if error in kept else "see requests.parquet" for error in errors], object)


def _slo_texts(metrics: RequestMetrics) -> NDArray[np.object_]:
    verdicts = metrics.verdicts
    texts = np.array(["", "PASS", "FAIL"], object)[verdicts.counted.astype(int) + verdicts.missed]
    for name, rows in verdicts.exceeded.items():
        texts[rows & verdicts.missed] += f", over the {LATENCIES[name].label} limit"
    return texts


def _main_causes(metrics: RequestMetrics, summary: Summary) -> NDArray[np.object_]:
    causes = np.full(len(metrics.table), "", object)
    if summary.causes:
        labels = np.array(list(cause_labels(metrics).values()), object)
        causes[blame(metrics).missed] = labels[split_misses(metrics).argmax(axis=1)]
    return causes
