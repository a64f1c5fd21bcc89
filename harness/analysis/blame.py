"""Which requests stand for a missed SLO, and which of their latencies."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from cbench.harness.analysis.objectives import objectives
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.slo import TOLERANCE_S, latency_so_far
from cbench.harness.arrays import Floats, Mask
from cbench.harness.metrics import REQUEST_LIMITS


class Blame(Struct, frozen=True, dict=True):
    """For each request, by latency."""

    limits_s: dict[str, Floats]  # infinite where there is none
    exceeded: dict[str, Mask]
    failed: Mask

    @cached_property
    def missed(self) -> Mask:
        return np.any([self.failed, *self.exceeded.values()], axis=0)


def blame(metrics: RequestMetrics) -> Blame:
    """The requests beyond the limits that the run failed. If it failed none, those that are not good."""
    return metrics.once("blame", lambda: _blame(metrics))


def _blame(metrics: RequestMetrics) -> Blame:
    verdicts, size = metrics.verdicts, len(metrics.table)
    failing = [objective for objective in objectives(metrics, metrics.all_rows) if not objective.met]
    if not failing:
        exceeded = {name: rows & verdicts.missed for name, rows in verdicts.exceeded.items()}
        return Blame(verdicts.limits_s, exceeded, verdicts.missed & metrics.outcomes.failed)
    limits_s, counted = {name: np.full(size, np.inf) for name in REQUEST_LIMITS}, np.zeros(size, bool)
    for objective in failing:
        rows = metrics.where("class", objective.traffic_class) & ~metrics.outcomes.client_fault
        counted |= rows
        own = metrics.run.info.classes[objective.traffic_class].limits_s
        if limit := objective.percentile_limit:  # a gap beyond a limit on ITL makes its request's longest one so too
            own = {"max_itl" if limit.latency == "itl" else limit.latency: limit.limit_s}
        for name, limit_s in own.items():
            limits_s[name][rows] = np.minimum(limits_s[name][rows], limit_s)
    exceeded = {
        name: np.isfinite(limits) & (latency_so_far(name, metrics.timings, metrics.outcomes) > limits + TOLERANCE_S)
        for name, limits in limits_s.items()
    }
    return Blame(limits_s, exceeded, counted & metrics.outcomes.failed)
