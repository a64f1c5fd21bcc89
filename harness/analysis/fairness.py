"""How evenly tenants were served."""

from typing import Any

import numpy as np

from cbench.harness.analysis.judged import RequestMetrics
from cbench.harness.arrays import Floats


def fairness(judged: RequestMetrics) -> dict[str, Any] | None:
    """Jain's index of output tokens served over each tenant's max-min fair share, while the load was being offered."""
    info, events = judged.run.info, judged.run.events
    tenant_of = {name: own.tenant or name for name, own in info.classes.items()}
    if len(tenant_of) < 2:
        return None
    until_s = info.offered_s or (judged.busy_s or 0) / 2
    early = np.concatenate([[0], np.cumsum(events.tokens * (events.times <= until_s))])
    table = judged.table.assign(served=np.diff(early[events.starts]), tenant=judged.table["class"].map(tenant_of))
    table["wanted"] = table["output_tokens"].where(
        table["outcome"].isin(["ok", "cancelled"]), table["asked_output_tokens"]
    )
    totals = table[table["scheduled_s"] <= until_s].groupby("tenant")[["served", "wanted"]].sum().query("wanted > 0")
    if len(totals) < 2 or not totals["served"].sum():
        return None
    given = (info.contract.get("engine_options") or {}).get("tenant_weights", {})
    weights = np.array([given.get(tenant, 1.0) for tenant in totals.index])
    got = totals["served"] / _fair_shares(totals["wanted"].to_numpy(float), weights, totals["served"].sum())
    return {"index": float(got.sum() ** 2 / (len(got) * (got**2).sum())), "served_over_fair_share": got.to_dict()}


def _fair_shares(wanted: Floats, weights: Floats, supply: float) -> Floats:
    """Small demands are met whole, and the others share what is left."""
    shares, weight_left = np.zeros(len(wanted)), weights.sum()
    for tenant in np.argsort(wanted / weights):
        shares[tenant] = min(wanted[tenant], supply * weights[tenant] / weight_left)
        supply, weight_left = supply - shares[tenant], weight_left - weights[tenant]
    return shares
