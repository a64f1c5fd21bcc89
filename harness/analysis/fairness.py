"""How evenly tenants were served."""

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats
from cbench.harness.results.summary import Fairness


def fairness(metrics: RequestMetrics) -> Fairness | None:
    """Jain's index of output tokens served over each tenant's max-min fair share, while the load was being offered."""
    info, events = metrics.run.info, metrics.run.events
    tenant_of = {name: traffic.tenant or name for name, traffic in info.classes.items()}
    if len(tenant_of) < 2:
        return None
    until_s = info.offered_s or (metrics.busy_s or 0) / 2
    served = np.concatenate([[0], np.cumsum(events.tokens * (events.times <= until_s))])
    table = metrics.table.assign(served=np.diff(served[events.starts]), tenant=metrics.table["class"].map(tenant_of))
    table["demand"] = table["output_tokens"].where(
        table["outcome"].isin(["ok", "cancelled"]), table["asked_output_tokens"]
    )
    totals = table[table["scheduled_s"] <= until_s].groupby("tenant")[["served", "demand"]].sum().query("demand > 0")
    if len(totals) < 2 or not totals["served"].sum():
        return None
    engine = info.config.target.engine
    weights = np.array([engine.tenant_weights.get(tenant, 1.0) if engine else 1.0 for tenant in totals.index])
    ratios = totals["served"] / _max_min_shares(totals["demand"].to_numpy(float), weights, totals["served"].sum())
    return Fairness(float(ratios.sum() ** 2 / (len(ratios) * (ratios**2).sum())), ratios.to_dict())


def _max_min_shares(demands: Floats, weights: Floats, supply: float) -> Floats:
    """Progressive filling: small demands are met whole, and the others share what is left."""
    shares, weight_left = np.zeros(len(demands)), weights.sum()
    for tenant in np.argsort(demands / weights):
        shares[tenant] = min(demands[tenant], supply * weights[tenant] / weight_left)
        supply, weight_left = supply - shares[tenant], weight_left - weights[tenant]
    return shares
