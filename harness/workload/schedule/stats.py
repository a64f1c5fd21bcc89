"""Statistics of a schedule, which `cbench workload show` prints."""

import numpy as np
from msgspec import Struct, structs

from cbench.harness.arrays import Floats, Ints
from cbench.harness.formatting import number
from cbench.harness.workload.call_tree import first_rows
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.source import load_rows
from cbench.harness.workload.spec.overrides import with_rate
from cbench.harness.workload.spec.units import MAX_REQUESTS
from cbench.harness.workload.spec.workload import Workload

_LONG_CURVE_SAMPLE = 100_000


class LengthStats(Struct, frozen=True):
    min: int
    p50: float
    p95: float
    p99: float
    max: int
    mean: float
    sum: int


class CurveStats(Struct, frozen=True):
    span_s: float
    steps: int
    mean_per_s: float
    peak_per_s: float
    peak_at_s: float
    trough_per_s: float


class ClassStats(Struct, frozen=True):
    requests: int | None  # None for a closed loop that ends by time
    span_s: float | None
    rate_per_s: float | None
    gap_cv: float | None
    prompt_tokens: LengthStats | None  # None if no request of the class arrives
    output_tokens: LengthStats | None


class ScheduleStats(ClassStats, frozen=True):
    prompt_tokens: LengthStats
    output_tokens: LengthStats
    prefix_reuse: float  # the fraction of prompt tokens that an unlimited prefix cache would hit
    classes: dict[str, ClassStats]
    notes: list[str]
    sessions: int | None = None  # None where no class has any
    subagents: int = 0
    subagent_requests: int = 0
    curves: dict[str, CurveStats] = {}  # by class, where the rates are absolute


def schedule_stats(schedule: Schedule) -> ScheduleStats:
    prompts, outputs = schedule.lengths()
    return ScheduleStats(
        schedule.num_requests,
        *arrival_stats(schedule.arrivals()),
        prompt_tokens=length_stats(prompts),
        output_tokens=length_stats(outputs),
        prefix_reuse=(sum(map(_reused_tokens, schedule.measured)) - _prefix_tokens(schedule)) / int(prompts.sum()),
        classes={stream.name: _class_stats(stream) for stream in schedule.measured},
        notes=list(schedule.notes),
        sessions=sum(map(_num_sessions, schedule.measured)) or None,
        subagents=sum(map(_num_subagents, schedule.measured)),
        subagent_requests=sum(int(np.count_nonzero(s.tree.agents)) for s in schedule.measured if s.tree),
    )


def _num_sessions(stream: RequestStream) -> int:
    if stream.session_labels:
        return len(np.unique(stream.session_labels.ids))
    return 0 if stream.session_starts is None else stream.sessions


def _num_subagents(stream: RequestStream) -> int:
    if not (stream.tree and stream.sessions) or stream.session_starts is None:
        return 0
    return int(np.maximum.reduceat(stream.tree.agents, stream.session_starts[:-1]).sum())


def preview(workload: Workload) -> tuple[Schedule, ScheduleStats]:
    """What can be known about a workload without a target. Statistics that depend on the target are None."""
    unknown: dict[str, None] = {}
    notes = []
    if workload.trace and not (workload.classes or workload.arrival or workload.trace.rate):
        rows = load_rows(workload, workload.all_classes()[0])
        if rows and rows.times is None:
            workload, unknown = with_rate(workload, "inf"), {"span_s": None}
            notes.append(f"it has no times; run it with --rate{' or --concurrency' * rows.is_agents}")
    if workload.has_relative_rate:
        unknown = {"span_s": None, "rate_per_s": None}
        notes.append("its rate is relative, so the count and the times depend on the target; --rate shows them")
    if workload.start == "steady":
        notes.append("these are the sessions that arrive in the run; it also starts with others under way")
    curves = _curve_stats(workload)
    expected = sum(curve.mean_per_s * curve.span_s for curve in curves.values())
    if curves and expected > MAX_REQUESTS and not (workload.duration or workload.requests):  # a plan can still use it
        workload = workload.model_copy(update={"requests": _LONG_CURVE_SAMPLE})
        notes.append(
            f"the curve has about {number(expected)} arrivals, and a run holds {MAX_REQUESTS:,}; "
            f"these are its first {_LONG_CURVE_SAMPLE:,} requests"
        )
    schedule = sample_schedule(workload)
    stats = structs.replace(schedule_stats(schedule), curves=curves)
    if workload.has_relative_rate and not workload.requests and not workload.trace:
        notes.append(f"lengths are from a sample of {stats.requests:,} requests")
    classes = {name: structs.replace(class_stats, **unknown) for name, class_stats in stats.classes.items()}
    return schedule, structs.replace(stats, classes=classes, notes=stats.notes + notes, **unknown)


def _curve_stats(workload: Workload) -> dict[str, CurveStats]:
    curves = {c.name: c.arrival.curve for c in workload.all_classes() if c.arrival and not c.arrival.is_relative}
    return {
        name: CurveStats(each.span_s, len(each.rates), each.mean, each.peak, each.peak_at_s, each.trough)
        for name, each in curves.items()
        if each
    }


def length_stats(lengths: Ints) -> LengthStats:
    p50, p95, p99 = np.percentile(lengths, [50, 95, 99]).round(6).tolist()
    total = int(lengths.sum())
    return LengthStats(int(lengths.min()), p50, p95, p99, int(lengths.max()), total / len(lengths), total)


def _class_stats(stream: RequestStream) -> ClassStats:
    count = len(stream.prompt_tokens)
    return ClassStats(
        stream.max_requests if stream.concurrency else count,
        *arrival_stats(np.empty(0) if stream.arrivals is None else stream.arrivals),
        prompt_tokens=length_stats(stream.total_prompt_tokens()) if count else None,
        output_tokens=length_stats(stream.output_tokens) if count else None,
    )


def arrival_stats(times: Floats) -> tuple[float | None, float | None, float | None]:
    """The span from the first arrival to the last, the rate, and the coefficient of variation of the gaps."""
    span = float(np.ptp(times)) if len(times) else None
    if not span:
        return span, None, None
    gaps = np.diff(times)
    return span, len(gaps) / span, round(float(gaps.std() / gaps.mean()), 6)


def _prefix_tokens(schedule: Schedule) -> int:
    """Tokens of the shared prefixes, each of which misses the cache once."""
    longest: dict[tuple[str | None, str | None, int], int] = {}
    for stream in schedule.measured:
        if stream.prefix_groups is not None:
            for group in np.unique(stream.prefix_groups).tolist():
                key = (stream.prefix_name, None if stream.prefix_name else stream.name, group)
                longest[key] = max(longest.get(key, 0), stream.prefix_tokens)
    of_subagents = (s.subagent_prefix_tokens or 0 for s in schedule.measured if s.tree and s.tree.agents.any())
    return sum(longest.values()) + sum(of_subagents)


def new_tokens(stream: RequestStream) -> Ints:
    """Of each row's prompt, those that are in no shared prefix and no earlier turn."""
    return stream.prompt_tokens - np.minimum(
        stream.segments.repeated_tokens if stream.segments else 0, stream.prompt_tokens
    )


def _reused_tokens(stream: RequestStream) -> int:
    """Prompt tokens in a shared prefix, in an earlier turn, or in a block that an earlier row had."""
    reused = int((stream.total_prompt_tokens() - new_tokens(stream)).sum())
    blocks = stream.blocks
    if blocks:
        before = blocks.counts.cumsum() - blocks.counts
        ids = blocks.ids[first_rows(blocks.starts, blocks.counts)]
        firsts = np.unique(ids, return_index=True)[1]
        rows = np.searchsorted(before, firsts, side="right") - 1
        new = (stream.prompt_tokens[rows] - (firsts - before[rows]) * blocks.tokens).clip(0, blocks.tokens)
        reused += int(np.minimum(stream.prompt_tokens, blocks.counts * blocks.tokens).sum() - new.sum())
    return reused
