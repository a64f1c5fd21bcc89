"""Recorded lengths and pauses, as a workload file gives their distributions."""

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.workload.spec.units import format_duration

# The quantiles that are kept.
_BODY = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.94, 0.95, 0.96, 0.975)
_TAIL = (0.985, 0.99, 0.995, 0.999, 1)


def length_quantiles(lengths: Ints) -> int | dict[str, object]:
    """Real lengths have several peaks and pile up at caps, which no one named distribution follows."""
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) == 1:
        return int(values[0])
    if len(values) <= len(_BODY):
        return {"dist": "empirical", "values": values.tolist(), "weights": counts.tolist()}
    quantiles = _BODY + _TAIL
    found = np.quantile(lengths, quantiles).round().astype(int).tolist()
    return {"dist": "empirical", "quantiles": dict(zip(quantiles, found, strict=True))}


def pause_quantiles(pauses_s: Floats) -> str | dict[float, str]:
    shares = _BODY + _TAIL
    found = [format_duration(float(f"{pause:.3g}")) for pause in np.quantile(pauses_s, shares)]
    return found[0] if found[0] == found[-1] else dict(zip(shares, found, strict=True))
