"""How near a run came to capacity, from its step log. A slight overload shows here long before it does in latency."""

from typing import Any

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.profile import Profile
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


def utilization(metrics: RequestMetrics, window: Window) -> float | None:
    """The time that a simulated open loop's work would take in full steps, over the time in which it was offered.

    A replica is busy all the time at almost any load, in steps that are partly empty. So the work that the run did is
    packed into the fewest steps that its limits allow, and the cost profile prices those. Above 1, the queue grows.
    """
    info, steps = metrics.run.info, metrics.run.steps
    target = info.config.target
    if not (target.simulated and target.engine and target.runtime and steps and info.offered_s):
        return None
    engine, profile = target.engine, Profile.model_validate(target.runtime["profile"])
    totals = {name: float(steps[name].sum()) for name in (*_OF_EVERY_STEP, *_OF_PREFILL_STEPS, "kv_used_tokens")}
    fewest = max(
        totals["sequences"] / engine.max_seqs,
        sum(totals[name] for name in _TOKENS) / engine.token_budget,
        totals["kv_used_tokens"] / engine.kv_tokens,
    )
    with_prefill = min(float((steps["prefill_tokens"] > 0).sum()), fewest)

    def step_s(means: dict[str, Any]) -> float:
        device_s, host_s = profile.device_s(step := Step(**means)), profile.host_s(step)
        return max(device_s, host_s) if target.runtime and target.runtime["overlap"] else device_s + host_s

    plain = {name: totals[name] / fewest for name in _OF_EVERY_STEP}
    work_s = (fewest - with_prefill) * step_s(plain)
    if with_prefill:
        work_s += with_prefill * step_s(plain | {name: totals[name] / with_prefill for name in _OF_PREFILL_STEPS})
    work_s = min(work_s, float(steps["duration_s"].sum()))
    # The log also has what was left of the warm-up's requests.
    sampled = totals["samples"] - totals["draft_tokens"] + float(steps["accepted_tokens"].sum())
    work_s *= min(float(metrics["output_tokens"].sum()) / max(sampled, 1), 1)
    if metrics["turn"].any():  # later turns are missing from the ramp-up, so the window has the rate that goes on
        work_s *= max(window.arrivals(metrics).mean() * info.offered_s / (window.end_s - window.start_s), 1)
    return work_s / engine.replicas / info.offered_s


def has_standing_queue(metrics: RequestMetrics, window: Window) -> bool:
    """Whether every step in the second half of the window left a request waiting."""
    if not (steps := metrics.run.steps):
        return False
    is_late = (steps["start_s"] >= (window.start_s + window.end_s) / 2) & (steps["start_s"] <= window.end_s)
    return bool(is_late.any() and steps["waiting"][is_late].all())
