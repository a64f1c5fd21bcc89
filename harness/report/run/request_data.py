"""The requests of a run, packed for the page's table and timeline (templates/requests.js)."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cbench.harness.analysis.blame import blame
from cbench.harness.analysis.causes import cause_labels, split_misses
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.slo import TOLERANCE_S, latency_so_far
from cbench.harness.arrays import Mask, encode_texts, fill_unknown, is_given, known
from cbench.harness.metrics import LATENCIES, REQUEST_LATENCIES, REQUEST_LIMITS
from cbench.harness.report.labels import limit_label
from cbench.harness.report.packing import PackedArray, pack_array, pack_counts
from cbench.harness.report.run.charts import limits_on, on_each_request
from cbench.harness.report.run.phases import PHASES, request_phases
from cbench.harness.results.summary import Summary

_MAX_ERROR_TEXTS, _MAX_ERROR_LENGTH = 1000, 300


class RequestData(Struct):
    columns: dict[str, PackedArray]
    dictionaries: dict[str, list[str]]  # the texts for which a column holds codes
    latencies: dict[str, PackedArray]  # in milliseconds, by label
    phases: dict[str, PackedArray]
    sort_by: str


def missed_requests(metrics: RequestMetrics) -> Mask:
    """Also those that are within their own limits, but beyond a limit on a percentile that the run failed."""
    return metrics.verdicts.missed | blame(metrics).missed


def charted_latencies(metrics: RequestMetrics, summary: Summary) -> list[str]:
    """The one that decides the verdict, and then the others that have a limit."""
    limited = [name for name in REQUEST_LIMITS if limits_on(summary, name, by_request=True)]
    limited.sort(key=lambda name: name != _limiting_latency(summary))
    usual = "e2e" if not metrics.timings.generates else "first_answer" if metrics.has_own("first_answer") else "ttft"
    return [name for name in limited or [usual] if metrics.has_own(name) and len(known(metrics[f"{name}_s"]))]


def request_data(metrics: RequestMetrics, summary: Summary, max_requests: int) -> RequestData:
    table, charted = metrics.table, charted_latencies(metrics, summary)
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
    columns |= {
        name: pack_array(table[name][shown], "float32")
        for name in ("replica", "prefill_replica")
        if (table[name] > 0).any()
    }
    dictionaries = {"phase": list(PHASES)}
    for name, values in texts.items():
        unique, codes = encode_texts(values[shown])
        columns[name], dictionaries[name] = pack_counts(codes), unique
    is_shown = shown[phases.row]
    limiting = _limiting_latency(summary)
    return RequestData(
        columns=columns,
        dictionaries=dictionaries,
        latencies={LATENCIES[name].label: pack_array(metrics[f"{name}_s"][shown] * 1e3, "float32") for name in names},
        phases={
            "phase": pack_array(phases.phase[is_shown], "uint8"),
            "end_s": pack_array((phases.end_s - metrics["scheduled_s"][phases.row])[is_shown], "float32"),
        },
        sort_by=LATENCIES[limiting if limiting in charted else "e2e"].label,
    )


def _limiting_latency(summary: Summary) -> str:
    limiting = summary.slo.limiting or ""
    return on_each_request(limiting if limiting in LATENCIES else limiting.partition("_")[2])


def _sample(metrics: RequestMetrics, latencies: list[str], size: int) -> Mask:
    """The slowest by each latency, overall and at each time; preempted ones up to half of it; and an even spread."""
    if len(metrics.table) <= size:
        return metrics.all_rows
    shown = np.zeros(len(metrics.table), bool)
    for name in latencies:
        slowest_first = np.argsort(-metrics[f"{name}_s"], kind="stable")
        stretches = slowest_first * (size // 25) // len(shown)
        shown[slowest_first[: size // 100]] = True
        shown[slowest_first[np.unique(stretches, return_index=True)[1]]] = True
    for candidates, total in ((metrics.timings.preemptions > 0, size // 2), (metrics.all_rows, size)):
        rows = np.flatnonzero(candidates & ~shown)
        count = min(max(total - int(shown.sum()), 0), len(rows))
        shown[rows[np.linspace(0, len(rows) - 1, count).astype(int)]] = True
    return shown


def _error_texts(metrics: RequestMetrics) -> NDArray[np.object_]:
    errors = [(error or "")[:_MAX_ERROR_LENGTH] for error in metrics["error"].tolist()]
    kept = {"", *list(dict.fromkeys(errors))[:_MAX_ERROR_TEXTS]}
    return np.array([error if error in kept else "see requests.parquet" for error in errors], object)


def _slo_texts(metrics: RequestMetrics) -> NDArray[np.object_]:
    verdicts, blamed, missed = metrics.verdicts, blame(metrics), missed_requests(metrics)
    texts = np.array(["", "PASS", "FAIL"], object)[(verdicts.counted | missed).astype(int) + missed]
    for class_name, info in metrics.run.info.classes.items():
        misses = missed & metrics.where("class", class_name)
        for name in filter(info.limits_s.get, verdicts.exceeded):
            texts[misses & verdicts.exceeded[name]] += f", over the {LATENCIES[name].label} limit"
        for limit in info.percentile_limits:
            name = on_each_request(limit.latency)
            is_over = latency_so_far(name, metrics.timings, metrics.outcomes) > limit.limit_s + TOLERANCE_S
            rows = misses & is_over & (blamed.exceeded[name] | verdicts.exceeded[name])
            texts[rows] += f", over the {limit_label(limit.name)} limit"
    return texts


def _main_causes(metrics: RequestMetrics, summary: Summary) -> NDArray[np.object_]:
    causes = np.full(len(metrics.table), "", object)
    if summary.causes:
        labels = np.array(list(cause_labels(metrics).values()), object)
        causes[blame(metrics).missed] = labels[split_misses(metrics).argmax(axis=1)]
    return causes
