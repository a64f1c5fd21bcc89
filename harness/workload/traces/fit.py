"""Writes a small workload that resembles a trace, and measures how well it does."""

from dataclasses import dataclass, replace

import numpy as np

from cbench.harness.arrays import Floats
from cbench.harness.errors import BadInput
from cbench.harness.formatting import percent, seconds
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.source import load_rows
from cbench.harness.workload.schedule.stats import ScheduleStats, arrival_stats, new_tokens, schedule_stats
from cbench.harness.workload.spec.distributions import MAX_CV, MIN_CV
from cbench.harness.workload.spec.files import workload_from
from cbench.harness.workload.spec.workload import Workload
from cbench.harness.workload.traces.fit_curve import find_curve, leftover_cv
from cbench.harness.workload.traces.fit_sessions import fit_turns, recorded_sessions, session_statistics
from cbench.harness.workload.traces.quantiles import length_quantiles

_POISSON_WITHIN = 0.05
_MAX_REQUESTS, _JUDGED_REQUESTS = 1_000_000, 50_000
_MIN_SESSION_RATE = 1 / 86_400  # fewer are a sample of sessions, and not a service's load
_MIN_ARRIVALS = 10  # fewer say nothing of their burstiness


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
        if not rows.is_agents:
            raise BadInput(f"{source.trace.path} has no times to fit; give a rate like --rate 4")
        source = source.at_concurrency(rows.num_sessions)
    assert source.trace
    # Arrivals that share a tick of a coarse clock would pass for bursts.
    schedule = build_schedule(source.model_copy(update={"trace": source.trace.model_copy(update={"spread": True})}))
    traced, prompts = schedule_stats(schedule), schedule.lengths()[0]
    stream, sessions = schedule.measured[0], recorded_sessions(schedule.measured[0])
    if len(prompts) < 10 or not (traced.rate_per_s or (sessions and stream.concurrency)):
        raise BadInput(f"{source.trace.path} has too little to fit; it needs 10 rows or more, at different times")
    content: dict[str, object] = {"name": source.name, "seed": source.seed, "arrival": _arrival(stream, sessions)}
    times = (sessions or stream).arrivals
    curve = find_curve(times) if times is not None else None
    if times is None or curve is None:
        content["requests"] = min(len(prompts), _MAX_REQUESTS)
    else:
        cv = leftover_cv(times, curve)
        burstiness = {} if abs(cv - 1) <= _POISSON_WITHIN else {"cv": round(min(max(cv, MIN_CV), MAX_CV), 2)}
        content["arrival"] = {"process": "curve", **burstiness, "rates": curve}
    fit = (
        _fit_sessions(content, sessions, schedule)
        if sessions
        else _fit_requests(content, schedule, traced, rows.tick_s)
    )
    return fit if times is None or curve is None else _with_curve(fit, times, "sessions" if sessions else "requests")


def _with_curve(fit: Fit, times: Floats, noun: str) -> Fit:
    arrival = fit.workload.arrival
    curve = arrival and arrival.curve
    assert arrival and curve
    counted = np.histogram(times - times[0], curve.edges_s)[0] / np.diff(curve.edges_s)
    statistics = {
        f"peak {noun}/s": (float(counted[np.argmax(curve.rates)]), curve.peak),
        f"trough {noun}/s": (float(counted[np.argmin(curve.rates)]), curve.trough),
        "CV left by the curve": (leftover_cv(times, curve), arrival.gap_cv),
    }
    note = (
        f"the rate changes, so the fit is a curve of {len(curve.rates):,} steps over {seconds(curve.span_s)}, "
        f"with its peak from {seconds(curve.peak_at_s)}"
    )
    return Fit(fit.workload, statistics | fit.statistics, [note, *fit.notes])


def _fit_requests(content: dict[str, object], schedule: Schedule, traced: ScheduleStats, tick_s: float | None) -> Fit:
    stream, (prompts, outputs) = schedule.measured[0], schedule.lengths()
    repeated = prompts - new_tokens(stream)
    if prefix := int(np.median(repeated)):
        content["prefix"] = prefix
    content |= {
        "prompt_tokens": length_quantiles((prompts - prefix).clip(1)),
        "output_tokens": length_quantiles(outputs),
    }
    workload = workload_from(content, "the fitted workload")
    stats = schedule_stats(build_schedule(workload))
    fitted = _statistics(stats)
    statistics = {name: (value, fitted[name]) for name, value in _statistics(traced).items()}
    notes = _left_out(schedule, tick_s, traced.prefix_reuse - stats.prefix_reuse)
    notes += [] if workload.has_curve else _drift(schedule, traced)
    return Fit(workload, statistics, [*schedule.notes, *notes])


def _arrival(stream: RequestStream, sessions: RequestStream | None) -> dict[str, object]:
    if stream.concurrency:
        return {"process": "closed", "concurrency": stream.concurrency}
    times = (sessions or stream).arrivals
    assert times is not None
    _, rate, gap_cv = arrival_stats(times)
    if not rate:
        raise BadInput("all the trace's sessions start at one time, so it has no rate; give one like --concurrency 16")
    if sessions and rate < _MIN_SESSION_RATE:
        return {"process": "closed", "concurrency": sessions.sessions}
    cv = round(min(gap_cv or 0, MAX_CV), 2) if len(times) >= _MIN_ARRIVALS else 1.0
    process = {"process": "poisson"} if abs(cv - 1) <= _POISSON_WITHIN else {"process": "gamma", "cv": cv}
    return (process if cv else {"process": "constant"}) | {"rate": float(f"{rate:.4g}")}


def _fit_sessions(content: dict[str, object], sessions: RequestStream, schedule: Schedule) -> Fit:
    """Sessions vary so much that the fit is judged on many more than the trace has."""

    def drawn(keys: dict[str, object]) -> Schedule:
        many = {"requests": _JUDGED_REQUESTS, "arrival": {"process": "offline"}}
        return build_schedule(workload_from(content | keys | many, "the fitted workload"))

    keys = fit_turns(sessions, drawn)
    traced, fitted = (session_statistics(each) for each in (replace(schedule, streams=[sessions]), drawn(keys)))
    workload, notes = workload_from(content | keys, "the fitted workload"), list(schedule.notes)
    if users := workload.arrival and workload.arrival.concurrency:
        why = "it has no times" if sessions.concurrency else "its sessions start days apart"
        notes.insert(0, f"{why}, so the fit keeps {users:,} sessions open; --rate starts them at a rate")
    if sessions is not schedule.measured[0]:
        notes.append("it has no response times, so each pause is the whole time from one turn to the next")
    limit = (workload.turns and workload.turns.compact_at) or 0
    if longer := float((sessions.total_prompt_tokens() + sessions.output_tokens > limit).mean()):
        notes.append(f"the fit compacts a context at {limit:,} tokens, and {percent(longer)} of the trace's are longer")
    statistics = {name: (value, fitted[name]) for name, value in traced.items() if value or fitted[name]}
    return Fit(workload, statistics, notes)


def _statistics(stats: ScheduleStats) -> dict[str, float]:
    lengths = {"prompt": stats.prompt_tokens, "output": stats.output_tokens}
    return {"requests/s": stats.rate_per_s or 0, "CV of gaps": stats.gap_cv or 0} | {
        f"{side} {name}": getattr(lengths[side], name) for side in lengths for name in ("p50", "p95", "p99", "mean")
    }


def _left_out(schedule: Schedule, tick_s: float | None, lost_reuse: float) -> list[str]:
    prompts, outputs = schedule.lengths()
    notes = []
    if tick_s:
        notes.append(f"bursts shorter than {seconds(tick_s)} cannot be seen on this clock, so the fit has none")
    correlation = np.corrcoef(np.log(prompts), np.log(outputs))[0, 1] if prompts.std() and outputs.std() else 0
    if abs(correlation) > 0.2:
        notes.append(f"the lengths are correlated ({correlation:.2f}), which the fit ignores; `lengths:` keeps pairs")
    if lost_reuse > 0.01:
        notes.append(f"{percent(lost_reuse)} of prompt tokens repeat a prefix, which the fit leaves out")
    return notes


def _drift(schedule: Schedule, traced: ScheduleStats) -> list[str]:
    """For a log that is too short for a curve, or whose rate changes too little."""
    tenths = np.histogram(schedule.arrivals(), 10)[0]
    if tenths.std() > 3 * np.sqrt(tenths.mean()) * max(traced.gap_cv or 0, 1):
        low, high = percent(tenths.min() / tenths.mean()), percent(tenths.max() / tenths.mean())
        return [f"the rate drifts between {low} and {high} of its mean, and the fit holds it steady"]
    return []
