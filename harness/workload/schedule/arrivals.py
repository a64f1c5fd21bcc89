"""Arrival times. Each process draws a stream of rate 1 and rescales its time, so a new rate keeps the pattern."""

import numpy as np

from cbench.harness.arrays import Floats
from cbench.harness.workload.schedule.sampling import Seed, gamma_times
from cbench.harness.workload.spec.distributions import Arrival


def arrival_times(arrival: Arrival, seed: Seed, count: int, ramp_s: float) -> Floats:
    """The first `count` arrivals, of which the first is at 0. A ramp holds its end rate after `ramp_s`."""
    if arrival.process == "offline":
        return np.zeros(count)
    events = np.concatenate([[0.0], gamma_times(seed, 1.0, arrival.gap_cv, count - 1).cumsum()])
    match arrival:
        case Arrival(on=float(on), off=float(off)):
            busy = events / arrival.mean_rate * on / (on + off)
            return busy + busy // on * off
        case Arrival(start_rate=float(start), end_rate=float(end)):
            within = np.minimum(events, arrival.mean_rate * ramp_s)
            rate_then = np.sqrt(np.maximum(start**2 + 2 * within * (end - start) / ramp_s, 0))
            return np.asarray(2 * within / (start + rate_then) + (events - within) / end)
    return events / arrival.mean_rate
