"""The one place that decides whether a request met its SLO. It serves the live totals and the final analysis alike."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from cbench.harness.arrays import Floats, Ints, Mask
from cbench.harness.metrics import LATENCIES, REQUEST_LIMITS, Timings
from cbench.harness.results.folder import ClassInfo

TOLERANCE_S = 1e-9  # a latency that equals its limit meets it, whatever the rounding


class Outcomes(Struct, frozen=True, dict=True):
    """How each request ended. The rest failed: error, timeout or rejected."""

    ok: Mask
    cancelled: Mask
    unfinished: Mask
    client_fault: Mask

    @cached_property
    def cut_short(self) -> Mask:
        return self.cancelled | self.unfinished

    @cached_property
    def failed(self) -> Mask:
        return ~(self.ok | self.cut_short | self.client_fault)


class Verdicts(Struct, frozen=True, dict=True):
    """For each request. One whose class has no SLO is neither counted nor good."""

    has_slo: Mask
    limits_s: dict[str, Floats]  # infinite where there is none
    exceeded: dict[str, Mask]
    counted: Mask  # the denominator of attainment
    attained: Mask  # its numerator: good, or cancelled within its limits
    good: Mask  # the numerator of goodput
    slo_scale: Floats  # the highest latency / limit; infinite for a failure

    @cached_property
    def missed(self) -> Mask:
        return self.counted & ~self.attained


def latency_so_far(name: str, timings: Timings, outcomes: Outcomes) -> Floats:
    """A request that was cut short has exceeded a limit if it had already waited past it."""
    latency = LATENCIES[name]
    values = latency.formula(timings)
    if latency.needs_streaming:
        values = np.where(timings.buffered, np.inf, values)
    if latency.is_owed:
        values = np.where(outcomes.ok & np.isnan(values), np.inf, values)
    if latency.lower_bound and outcomes.cut_short.any():
        return np.where(outcomes.cut_short, latency.lower_bound(timings), values)
    return values


def check_requests(timings: Timings, outcomes: Outcomes, classes: list[ClassInfo], class_ids: Ints) -> Verdicts:
    """`class_ids` holds each request's place in `classes`."""
    has_slo = np.array([info.has_slo for info in classes], bool)[class_ids]
    class_limits = [info.goodput_limits_s for info in classes]
    limits_s, exceeded, slo_scale = {}, {}, np.where(outcomes.failed, np.inf, 0.0)
    for name in REQUEST_LIMITS:
        limits_s[name] = np.array([limits.get(name, np.inf) for limits in class_limits])[class_ids]
        if not np.isfinite(limits_s[name]).any():
            exceeded[name] = np.zeros(len(class_ids), bool)
            continue
        values = latency_so_far(name, timings, outcomes)
        exceeded[name] = values > limits_s[name] + TOLERANCE_S
        slo_scale = np.fmax(slo_scale, np.where(np.isfinite(limits_s[name]), values, 0) / limits_s[name])
    exceeded_any = np.any(list(exceeded.values()), axis=0)
    within_limits = has_slo & ~exceeded_any
    return Verdicts(
        has_slo=has_slo,
        limits_s=limits_s,
        exceeded=exceeded,
        counted=has_slo & (~outcomes.unfinished | exceeded_any) & ~outcomes.client_fault,
        attained=within_limits & (outcomes.ok | outcomes.cancelled),
        good=within_limits & outcomes.ok,
        slo_scale=slo_scale,
    )
