"""Writes a small workload that resembles a trace, and measures how well it does."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbench.harness.arrays import Ints
from cbench.harness.errors import BadInput
from cbench.harness.formatting import percent, seconds
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.source import load_rows
from cbench.harness.workload.schedule.stats import ScheduleStats, schedule_stats
from cbench.harness.workload.spec.files import workload_from
from cbench.harness.workload.spec.workload import Workload

_SHARES = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.94, 0.95, 0.96, 0.975)
_TAIL_SHARES = (0.985, 0.99, 0.995, 0.999, 1)
_POISSON_WITHIN = 0.05
_MAX_REQUESTS = 1_000_000


@dataclass(frozen=True)
class Fit:
    workload: Workload
    figures: dict[str, tuple[float, float]]  # in the trace, and in the workload's own schedule
    notes: list[str]


def fit_trace(source: Workload) -> Fit:
    if source.classes or not source.trace:
        raise BadInput(f"{source.name} is not a trace; give a trace file, or a workload that replays one")
    rows = load_rows(source, source.all_classes()[0])
    assert rows
    if rows.times is None and not (source.arrival or source.trace.rate):
        raise BadInput(f"{source.trace.path} has no times to fit; give a rate like --rate 4")
    # Arrivals that share a tick of a coarse clock would pass for bursts.
    schedule = build_schedule(source.model_copy(update={"trace": source.trace.model_copy(update={"spread": True})}))
    wanted, (prompts, outputs) = schedule_stats(schedule), schedule.lengths()
    if len(prompts) < 10 or not wanted.rate_per_s:
        raise BadInput(f"{source.trace.path} has too little to fit; it needs 10 rows or more, at different times")
    cv = round(min(wanted.gap_cv or 0, 30), 2)
    process = {"process": "poisson"} if abs(cv - 1) <= _POISSON_WITHIN else {"process": "gamma", "cv": cv}
    content = {
        "name": source.name,
        "seed": source.seed,
        "requests": min(len(prompts), _MAX_REQUESTS),
        "arrival": (process if cv else {"process": "constant"}) | {"rate": float(f"{wanted.rate_per_s:.4g}")},
        "prompt_tokens": _quantiles(prompts),
        "output_tokens": _quantiles(outputs),
    }
    workload = workload_from(content, "the fitted workload")
    got = schedule_stats(build_schedule(workload))
    figures = {
        "requests/s": (wanted.rate_per_s, got.rate_per_s or 0),
        "CV of gaps": (wanted.gap_cv or 0, got.gap_cv or 0),
    }
    for key in ("prompt_tokens", "output_tokens"):
        for stat in ("p50", "p95", "p99", "mean"):
            figures[f"{key.removesuffix('_tokens')} {stat}"] = (
                getattr(getattr(wanted, key), stat),
                getattr(getattr(got, key), stat),
            )
    return Fit(workload, figures, [*schedule.notes, *_left_out(schedule, wanted, rows.tick_s)])


def _quantiles(lengths: Ints) -> int | dict[str, Any]:
    """Real lengths have several peaks and pile up at caps, which no one named distribution follows."""
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) == 1:
        return int(values[0])
    if len(values) <= len(_SHARES):
        return {"dist": "empirical", "values": values.tolist(), "weights": counts.tolist()}
    shares = _SHARES + _TAIL_SHARES
    found = np.quantile(lengths, shares).round().astype(int).tolist()
    return {"dist": "empirical", "quantiles": dict(zip(shares, found, strict=True))}


def _left_out(schedule: Schedule, wanted: ScheduleStats, tick_s: float | None) -> list[str]:
    prompts, outputs = schedule.lengths()
    notes = []
    if tick_s:
        notes.append(f"bursts shorter than {seconds(tick_s)} cannot be seen on this clock, so the fit has none")
    if prompts.std() and outputs.std() and abs(tie := np.corrcoef(np.log(prompts), np.log(outputs))[0, 1]) > 0.2:
        notes.append(f"the two lengths are correlated ({tie:.2f}) and the fit draws them apart; `lengths:` keeps pairs")
    if wanted.prefix_reuse > 0.01:
        notes.append(f"{percent(wanted.prefix_reuse)} of prompt tokens repeat a prefix, which the fit leaves out")
    tenths = np.histogram(schedule.arrivals(), 10)[0]
    if tenths.std() > 3 * np.sqrt(tenths.mean()) * max(wanted.gap_cv or 0, 1):
        low, high = percent(tenths.min() / tenths.mean()), percent(tenths.max() / tenths.mean())
        notes.append(f"the rate drifts between {low} and {high} of its mean, and the fit holds it steady")
    return notes
