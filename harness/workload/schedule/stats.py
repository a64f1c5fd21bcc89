"""What a schedule contains."""

from typing import Any

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.workload.schedule.schedule import Schedule, Stream


def describe_schedule(schedule: Schedule) -> dict[str, Any]:
    prompts, outputs = schedule.lengths()
    classes = {
        stream.name: {"requests": stream.most_requests if stream.users else len(stream.prompt_tokens)}
        | _arrival_stats(np.empty(0) if stream.arrivals is None else stream.arrivals)
        | {"prompt_tokens": length_stats(stream.whole_prompts()), "output_tokens": length_stats(stream.output_tokens)}
        for stream in schedule.measured
    }
    return {
        "requests": schedule.planned,
        **_arrival_stats(schedule.arrivals()),
        "prompt_tokens": length_stats(prompts),
        "output_tokens": length_stats(outputs),
        "prefix_reuse": sum(map(_reused_tokens, schedule.measured)) / int(prompts.sum()),
        "classes": classes,
        "notes": list(schedule.notes),
    }


def length_stats(lengths: Ints) -> dict[str, float] | None:
    if not len(lengths):
        return None
    p50, p95, p99 = np.percentile(lengths, [50, 95, 99]).round(6).tolist()
    low, high, total = int(lengths.min()), int(lengths.max()), int(lengths.sum())
    return {"min": low, "p50": p50, "p95": p95, "p99": p99, "max": high, "mean": total / len(lengths), "sum": total}


def _arrival_stats(times: Floats) -> dict[str, float | None]:
    span = float(np.ptp(times)) if len(times) else None
    if not span:
        return {"span_s": span, "rate_per_s": None, "gap_cv": None}
    gaps = np.diff(times)
    return {"span_s": span, "rate_per_s": len(gaps) / span, "gap_cv": round(float(gaps.std() / gaps.mean()), 6)}


def _reused_tokens(stream: Stream) -> int:
    """Prompt tokens that an unlimited prefix cache would already hold."""
    reused = int((stream.whole_prompts() - stream.prompt_tokens).sum())
    if stream.prefix_groups is not None:
        reused -= stream.prefix_tokens * len(np.unique(stream.prefix_groups))
    if blocks := stream.blocks:
        before = blocks.counts.cumsum() - blocks.counts
        ids = blocks.ids[np.repeat(blocks.starts - before, blocks.counts) + np.arange(blocks.counts.sum())]
        firsts = np.unique(ids, return_index=True)[1]
        rows = np.searchsorted(before, firsts, side="right") - 1
        new = (stream.prompt_tokens[rows] - (firsts - before[rows]) * blocks.tokens).clip(0, blocks.tokens)
        reused += int(np.minimum(stream.prompt_tokens, blocks.counts * blocks.tokens).sum() - new.sum())
    return reused
