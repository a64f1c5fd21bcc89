"""The prefill pool and the decode pool of a run, and the KV transfer between them."""

from cbench.harness.formatting import capitalize, milliseconds, number, percent
from cbench.harness.report.content import Row, Table, sentences
from cbench.harness.results.summary import Summary

_PARTS = {"prefill": "the prefill pool", "transfer": "the KV transfer", "decode": "the decode pool"}


def pool_tables(summary: Summary) -> list[Table]:
    """The rows are in the order in which a request passes through them."""
    if not (found := summary.disaggregation):
        return []
    waits = {"prefill": summary.latency_ms["queue"], "decode": summary.latency_ms["decode_queue"]}
    rows: list[Row] = [
        [
            capitalize(f"{pool.name} pool"),
            percent(pool.utilization),
            *map(milliseconds, (waits[pool.name].p50, waits[pool.name].p95)),
            number(pool.gpus),
            number(pool.peak_running),
            percent(pool.peak_kv_usage),
        ]
        for pool in found.pools
    ]
    transfer = summary.latency_ms["transfer"]
    times = map(milliseconds, (transfer.p50, transfer.p95))
    rows.insert(1, ["KV transfer", percent(found.transfer_utilization), *times, "", "", ""])
    note = sentences(
        f"As the load rises, the bottleneck is {_PARTS[found.bottleneck]}." if found.bottleneck else None,
        "Utilization is the share of the work that it could do in full steps, whatever the SLO.",
    )
    header = ["", "utilization", "wait p50", "wait p95", "GPUs", "peak batch", "peak KV usage"]
    return [Table("Pools", header, rows, note)]
