"""How near a run came to capacity, from its step log. A slight overload shows here long before it does in latency."""

from typing import Any

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.profile import Profile
from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.steady_state import Window

_OF_EVERY_STEP = (
    "sequences",
    "samples",
    "decode_tokens",
    "draft_tokens",
    "padding_tokens",
    "context_tokens",
    "swapped_bytes",
)
_OF_PREFILL_STEPS = ("prefill_tokens", "attention_pairs")
_TOKENS = ("prefill_tokens", "decode_tokens", "draft_tokens", "padding_tokens")
TRANSFER = "transfer"


def utilization(metrics: RequestMetrics, window: Window) -> dict[str, float]:
    """The time that a simulated run's work would take in full steps, over the time in which it was offered.

    It is given by the name of each pool, and for the links between two pools. Above 1, an open loop's queue grows.
    """
    info, pools = metrics.run.info, pool_logs(metrics)
    if not (info.config.target.simulated and pools and (span_s := info.offered_s or metrics.busy_s)):
        return {}
    work_s = {pool.name: _work_s(pool, metrics) / pool.mean_schedulers for pool in pools}
    if len(pools) > 1:  # each rank has a link, and a prompt takes that of its sender and that of its receiver
        gigabytes = 1e-9 * float(np.nansum(metrics["transferred_bytes"]))
        work_s[TRANSFER] = max(gigabytes * 1e-3 * _profile(p).transfer_gb_ms / p.mean_schedulers for p in pools)
    # Later turns are missing from the ramp-up, so the window has the rate that goes on.
    if metrics["turn"].any() and not info.starts_steady:
        span_s /= max(window.arrivals(metrics).mean() * span_s / (window.end_s - window.start_s), 1)
    return {name: float(seconds / span_s) for name, seconds in work_s.items()}


def _work_s(pool: PoolLog, metrics: RequestMetrics) -> float:
    """A replica is busy all the time at almost any load, in steps that are partly empty.

    So the work that the pool did is packed into the fewest steps that its limits allow, and the cost profile prices
    those. Data-parallel ranks are taken to have equal steps, which is the best that they can do.
    """
    if not (steps := pool.steps):
        return 0.0
    engine, profile, overlaps = pool.engine, _profile(pool), (pool.target.runtime or {})["overlap"]
    totals = {name: pool.total(name) for name in (*_OF_EVERY_STEP, *_OF_PREFILL_STEPS, "kv_used_tokens")}
    fewest = max(
        totals["sequences"] / engine.max_seqs,
        sum(totals[name] for name in _TOKENS) / engine.token_budget,
        totals["kv_used_tokens"] / engine.kv_tokens,
    )
    with_prefill = min(float(pool.weighted(steps, steps["prefill_tokens"] > 0).sum()), fewest)

    # A step of mean counts can be a little over the budget, and must not leave a CUDA graph that no real step leaves.
    price = profile.prices().work_s if engine.token_budget <= profile.graph_tokens else profile.device_s

    def step_s(means: dict[str, Any]) -> float:
        device_s, host_s = price(step := Step(**means)), profile.host_s(step)
        return max(device_s, host_s) if overlaps else device_s + host_s

    plain = {name: totals[name] / fewest for name in _OF_EVERY_STEP}
    work_s = (fewest - with_prefill) * step_s(plain)
    if with_prefill:
        work_s += with_prefill * step_s(plain | {name: totals[name] / with_prefill for name in _OF_PREFILL_STEPS})
    busy_s = float(pool.weighted(pool.replica_steps, pool.replica_steps["duration_s"]).sum())
    work_s = min(work_s, engine.dp * busy_s)  # idle ranks run experts too
    # The log also has what was left of the warm-up's requests.
    sampled = totals["samples"] - totals["draft_tokens"] + pool.total("accepted_tokens")
    output_tokens = metrics["output_tokens"]
    first_tokens = np.count_nonzero(output_tokens)
    measured = {"": output_tokens.sum(), "prefill": first_tokens, "decode": output_tokens.sum() - first_tokens}
    return work_s * min(float(measured[pool.name]) / max(sampled, 1), 1)


def _profile(pool: PoolLog) -> Profile:
    return Profile.model_validate((pool.target.runtime or {})["profile"])


def has_standing_queue(metrics: RequestMetrics, window: Window) -> bool:
    """Whether every step of some pool in the second half of the window left a request waiting."""
    for steps in (pool.replica_steps for pool in pool_logs(metrics)):
        is_late = (steps["start_s"] >= (window.start_s + window.end_s) / 2) & (steps["start_s"] <= window.end_s)
        if is_late.any() and steps["waiting"][is_late].all():
            return True
    return False
