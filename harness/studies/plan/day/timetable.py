"""From capacities to the replicas for each part of the day."""

import math
from collections import Counter
from itertools import accumulate

import numpy as np

from cbench.harness.arrays import Floats
from cbench.harness.workload.curve import Curve

_MIN_DIP_S, _MIN_DIP_SHARE = 600.0, 1 / 24  # of the curve; replicas are kept through a dip shorter than both


def timetable_for(shares: Curve, capacities: Floats, startup_s: float) -> dict[float, int]:
    """Replicas are asked for a start-up time before they are needed."""
    edges_s, needs = np.array(shares.edges_s), needed(capacities, np.array(shares.rates))
    dip_s = min(_MIN_DIP_S, _MIN_DIP_SHARE * shares.span_s)
    changes = Counter[float]()
    for fewer, count in zip([0, *np.unique(needs)[:-1]], np.unique(needs), strict=True):
        turns = np.flatnonzero(np.diff(needs >= count, prepend=False, append=False))
        starts_s, ends_s = edges_s[turns[::2]] - startup_s, edges_s[turns[1::2]]
        is_gap = starts_s[1:] - ends_s[:-1] >= dip_s
        for start_s, end_s in zip(starts_s[np.append(True, is_gap)], ends_s[np.append(is_gap, True)], strict=True):
            changes[max(math.floor(start_s), 0)] += round(count - fewer)
            changes[math.ceil(end_s)] -= round(count - fewer)
    times_s = sorted(time_s for time_s in changes if time_s < shares.span_s)
    return dict(zip(map(float, times_s), accumulate(changes[time_s] for time_s in times_s), strict=True))


def needed(capacities: Floats, shares: Floats) -> Floats:
    """Even with no load, the smallest fleet that meets the SLO stays."""
    return np.searchsorted(capacities, np.maximum(shares - 1e-9, 1e-12)).astype(float)
