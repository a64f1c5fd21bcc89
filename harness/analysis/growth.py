"""Whether the queue kept growing. If it did, a longer run would have done worse."""

import numpy as np

from cbench.harness.analysis.intervals import half_width
from cbench.harness.analysis.judged import RequestMetrics

_STRETCHES = 8
_SETTLING_SHARE = 0.2  # a batch takes a while to fill, which is no growth of the queue
_MIN_SLOPE = 0.015  # seconds of delay gained each second, which is also the share by which load exceeds service


def queue_growth(judged: RequestMetrics) -> float | None:
    """The slope of the wait, where it is clearly above zero; else 0. None where arrivals are not offered steadily."""
    if judged.run.info.offered_s is None or judged["ok"].sum() < 3 * _STRETCHES:
        return None
    rows = np.flatnonzero(judged["ok"])
    stretches = np.array_split(rows[int(len(rows) * _SETTLING_SHARE) :], _STRETCHES)
    times = np.array([judged["scheduled_s"][stretch].mean() for stretch in stretches])
    if not np.ptp(times):
        return None
    slopes = [0.0]
    for column in ("ttft_s", "e2e_s"):  # a server that admits everyone slows down and never queues
        waits = np.array([judged[column][stretch].mean() for stretch in stretches])
        (slope, _), covariance = np.polyfit(times, waits, 1, cov=True)
        if slope > max(_MIN_SLOPE, half_width(covariance[0, 0], _STRETCHES - 2)):
            slopes.append(float(slope))
    return max(slopes)
