"""Arrival times. Each process draws events at rate 1 and rescales their times, so a new rate keeps the pattern."""

import numpy as np

from cbench.harness.arrays import Floats
from cbench.harness.workload.curve import Curve
from cbench.harness.workload.schedule.sampling import gamma_times
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.spec.distributions import Arrival


def conditioned_arrivals(arrival: Arrival, seed: Seed, count: int) -> Floats:
    """`count` arrivals within `count / rate` seconds, so that the declared rate is offered exactly.

    The gaps are scaled by one factor until their mean is exact, which leaves their coefficient of variation as drawn.
    For Poisson this is the process conditioned on its count: uniform order statistics between the first and last.
    """
    if not count:
        return np.empty(0)
    events = _unit_rate_events(arrival, seed, count)
    if events[-1]:  # at a very high cv, every gap can underflow to 0
        events /= events[-1]
    events[-1] = 1.0
    events *= count - 1
    span_s = count / arrival.mean_rate
    if arrival.on is None or arrival.off is None:
        return _event_times(arrival, events, span_s)
    cycles, rest_s = divmod(span_s, arrival.on + arrival.off)
    busy_s = cycles * arrival.on + min(rest_s, arrival.on)
    return _with_silences(events / count * busy_s, arrival.on, arrival.off)


def independent_arrivals(arrival: Arrival, seed: Seed, count: int, ramp_s: float) -> Floats:
    """The first `count` arrivals of a process whose gaps are independent, so that its mean rate varies by chance."""
    if arrival.process == "offline":
        return np.zeros(count)
    return _event_times(arrival, _unit_rate_events(arrival, seed, count), ramp_s)


def curve_arrivals(curve: Curve, cv: float, seed: Seed, limit: int) -> Floats:
    """Arrivals with independent gaps until the curve ends, or the first `limit` of them."""
    count = min(int(1.1 * curve.total) + 100, limit)
    while True:
        events = np.concatenate([[0.0], gamma_times(seed, 1.0, cv, count - 1).cumsum()])
        if count == limit or events[-1] >= curve.total:
            return curve.times(events[: np.searchsorted(events, curve.total)])
        count = min(2 * count, limit)


def _unit_rate_events(arrival: Arrival, seed: Seed, count: int) -> Floats:
    return np.concatenate([[0.0], gamma_times(seed, 1.0, arrival.gap_cv, count - 1).cumsum()])


def _event_times(arrival: Arrival, events: Floats, ramp_s: float) -> Floats:
    """Inverts the process's cumulative rate. A ramp holds its end rate after `ramp_s`."""
    if curve := arrival.curve:
        return curve.times(events)
    match arrival:
        case Arrival(on=float(on), off=float(off)):
            return _with_silences(events / arrival.mean_rate * on / (on + off), on, off)
        case Arrival(start_rate=float(start), end_rate=float(end)):
            within = np.minimum(events, arrival.mean_rate * ramp_s)
            rate_then = np.sqrt(np.maximum(start**2 + 2 * within * (end - start) / ramp_s, 0))
            return np.asarray(2 * within / (start + rate_then) + (events - within) / end)
    return events / arrival.mean_rate


def _with_silences(busy_times: Floats, on_s: float, off_s: float) -> Floats:
    return busy_times + busy_times // on_s * off_s
