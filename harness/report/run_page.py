"""A run's report."""

from base64 import b64encode
from typing import Any

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.metrics import REQUEST_LIMITS
from cbench.harness.report import run_charts, run_tables
from cbench.harness.report.page import Section, render

_MAX_EMBEDDED = 100_000


def run_page(judged: RequestMetrics, summary: dict[str, Any]) -> str:
    causes, timeline = run_tables.cause_table(summary), run_charts.timeline(judged)
    sections = [
        Section("Why requests missed", tables=[causes] if causes else [], points=summary["evidence"]),
        Section("Try other limits", what_if=_what_if(judged, summary) if judged["ok"].any() else None),
        Section(
            "Counts", small_tables=list(run_tables.detail_tables(summary)), tables=list(run_tables.wide_tables(summary))
        ),
        Section("Latency distributions", list(run_charts.distributions(judged, summary))),
        Section("Over time", [*run_charts.over_time(judged, summary), *([timeline] if timeline else [])]),
        Section("Benchmark contract", tables=[run_tables.contract_table(summary["contract"])]),
    ]
    return render(run_tables.overview(summary), sections)


def _what_if(judged: RequestMetrics, summary: dict[str, Any]) -> dict[str, Any]:
    """Each request's latencies, for the page to judge again. A failure is infinitely late."""
    table = judged.table.assign(attained=judged.verdicts.attained)[judged.verdicts.counted | ~judged.verdicts.has_slo]
    shown = table.iloc[:: -(-len(table) // _MAX_EMBEDDED)]
    classes = []
    for name, own in shown.groupby("class", sort=False):
        is_ok, limits = own["ok"].to_numpy(), summary["classes"][name]["slo"]["limits_ms"]
        latencies = np.nan_to_num(own[[f"{limit}_s" for limit in REQUEST_LIMITS]].to_numpy()[is_ok] * 1e3).astype("<f4")
        classes.append(
            {
                "name": name,
                "limits": [limits.get(limit) for limit in REQUEST_LIMITS],
                "counted": len(own),
                "cancelledInTime": int((own["attained"] & ~own["ok"]).sum()),
                "latencies": b64encode(latencies.tobytes()).decode(),
            }
        )
    span_s = (judged.goodput_span_s or 1) * len(shown) / len(table)
    labels = [run_tables.LABELS[limit] for limit in REQUEST_LIMITS]
    return {
        "classes": classes,
        "spanS": span_s,
        "labels": labels,
        "sampled": len(shown) if len(shown) < len(table) else 0,
    }
