"""Writes a small workload that resembles a trace, and measures how well it does."""

from dataclasses import dataclass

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

# The quantiles that are kept.
_BODY = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.94, 0.95, 0.96, 0.975)
_TAIL = (0.985, 0.99, 0.995, 0.999, 1)
_POISSON_WITHIN = 0.05
_MAX_REQUESTS = 1_000_000


@dataclass(frozen=True)
class Fit:
    workload: Workload
    statistics: dict[str, tuple[float, float]]  # each statistic of the trace, and of the fitted workload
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
    traced, (prompts, outputs) = schedule_stats(schedule), schedule.lengths()
    if len(prompts) < 10 or not traced.rate_per_s:
        raise BadInput(f"{source.trace.path} has too little to fit; it needs 10 rows or more, at different times")
    cv = round(min(traced.gap_cv or 0, 30), 2)
    process = {"process": "poisson"} if abs(cv - 1) <= _POISSON_WITHIN else {"process": "gamma", "cv": cv}
    content: dict[str, object] = {
        "name": source.name,
        "seed": source.seed,
        "requests": min(len(prompts), _MAX_REQUESTS),
        "arrival": (process if cv else {"process": "constant"}) | {"rate": float(f"{traced.rate_per_s:.4g}")},
        "prompt_tokens": _quantiles(prompts),
        "output_tokens": _quantiles(outputs),
    }
    workload = workload_from(content, "the fitted workload")
    fitted = _statistics(schedule_stats(build_schedule(workload)))
    statistics = {name: (value, fitted[name]) for name, value in _statistics(traced).items()}
    return Fit(workload, statistics, [*schedule.notes, *_left_out(schedule, traced, rows.tick_s)])


def _statistics(stats: ScheduleStats) -> dict[str, float]:
    lengths = {"prompt": stats.prompt_tokens, "output": stats.output_tokens}
    return {"requests/s": stats.rate_per_s or 0, "CV of gaps": stats.gap_cv or 0} | {
        f"{side} {name}": getattr(lengths[side], name) for side in lengths for name in ("p50", "p95", "p99", "mean")
    }


def _quantiles(lengths: Ints) -> int | dict[str, object]:
    """Real lengths have several peaks and pile up at caps, which no one named distribution follows."""
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) == 1:
        return int(values[0])
    if len(values) <= len(_BODY):
        return {"dist": "empirical", "values": values.tolist(), "weights": counts.tolist()}
    quantiles = _BODY + _TAIL
    found = np.quantile(lengths, quantiles).round().astype(int).tolist()
    return {"dist": "empirical", "quantiles": dict(zip(quantiles, found, strict=True))}


def _left_out(schedule: Schedule, traced: ScheduleStats, tick_s: float | None) -> list[str]:
    prompts, outputs = schedule.lengths()
    notes = []
    if tick_s:
        notes.append(f"bursts shorter than {seconds(tick_s)} cannot be seen on this clock, so the fit has none")
    correlation = np.corrcoef(np.log(prompts), np.log(outputs))[0, 1] if prompts.std() and outputs.std() else 0
    if abs(correlation) > 0.2:
        notes.append(f"the lengths are correlated ({correlation:.2f}), which the fit ignores; `lengths:` keeps pairs")
    if traced.prefix_reuse > 0.01:
        notes.append(f"{percent(traced.prefix_reuse)} of prompt tokens repeat a prefix, which the fit leaves out")
    tenths = np.histogram(schedule.arrivals(), 10)[0]
    if tenths.std() > 3 * np.sqrt(tenths.mean()) * max(traced.gap_cv or 0, 1):
        low, high = percent(tenths.min() / tenths.mean()), percent(tenths.max() / tenths.mean())
        notes.append(f"the rate drifts between {low} and {high} of its mean, and the fit holds it steady")
    return notes
