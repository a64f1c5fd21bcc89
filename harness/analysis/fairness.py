"""How evenly tenants were served."""

from itertools import compress

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, encode_texts
from cbench.harness.results.summary import Fairness


def fairness(metrics: RequestMetrics) -> Fairness | None:
    """Jain's index of output tokens served over each tenant's max-min fair share, while the load was being offered."""
    info, events = metrics.run.info, metrics.run.events
    tenant_of = {name: traffic.tenant or name for name, traffic in info.classes.items()}
    if len(tenant_of) < 2:
        return None
    until_s = info.offered_s or (metrics.busy_s or 0) / 2
    tenants, tenant_ids = encode_texts(np.array(list(tenant_of.values()), object))
    offered = metrics["scheduled_s"] <= until_s
    was_served = metrics.outcomes.ok | metrics.outcomes.cancelled
    served, demand = (
        np.bincount(tenant_ids[metrics.class_ids], tokens * offered, len(tenants))
        for tokens in (
            metrics.timings.sum_by_request(events.tokens * (events.times <= until_s)),
            np.where(was_served, metrics["output_tokens"], metrics["asked_output_tokens"]),
        )
    )
    tenants, served, demand = list(compress(tenants, demand)), served[demand > 0], demand[demand > 0]
    if len(tenants) < 2 or not served.sum():
        return None
    engine = info.config.target.engine
    weights = np.array([engine.tenant_weights.get(tenant, 1.0) if engine else 1.0 for tenant in tenants])
    ratios = served / _max_min_shares(demand.astype(float), weights, served.sum())
    index = float(ratios.sum() ** 2 / (len(ratios) * (ratios**2).sum()))
    return Fairness(index, dict(zip(tenants, ratios.tolist(), strict=True)))


def _max_min_shares(demands: Floats, weights: Floats, supply: float) -> Floats:
    """Progressive filling: small demands are met whole, and the others share what is left."""
    shares, weight_left = np.zeros(len(demands)), weights.sum()
    for tenant in np.argsort(demands / weights):
        shares[tenant] = min(demands[tenant], supply * weights[tenant] / weight_left)
        supply, weight_left = supply - shares[tenant], weight_left - weights[tenant]
    return shares
