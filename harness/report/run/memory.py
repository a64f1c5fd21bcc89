"""Where a simulated GPU's memory went."""

from cbench.harness.formatting import percent
from cbench.harness.report.content import Row, Table
from cbench.harness.results.config import TargetConfig
from cbench.harness.results.summary import Summary

_RESERVE_PARTS = {
    "driver": "driver and CUDA context",
    "nccl": "NCCL",
    "workspaces": "kernels' workspaces",
    "activations": "a step's activations and sampling",
    "graphs": "CUDA graphs",
    "margin": "left free as a margin",
}


def memory_tables(summary: Summary) -> list[Table]:
    target = summary.config.target
    if target.prefill:
        return _pool_tables(target.prefill, " of the prefill pool") + _pool_tables(target, " of the decode pool")
    return _pool_tables(target, "")


def _pool_tables(target: TargetConfig, whose: str) -> list[Table]:
    memory = target.gpu_memory
    if memory is None or target.engine is None:
        return []

    def row(label: str, size: int) -> Row:
        return [label, f"{size / 2**30:.1f}", percent(size / memory.total_bytes)]

    parts = {
        "weights": memory.weights_bytes,
        "reserve": memory.reserve_bytes,
        "KV cache": memory.cache_bytes,
        "unused": memory.unused_bytes,
        "total": memory.total_bytes,
    }
    header = ["", "GiB", "share"]
    owner = "rank" if target.engine.dp > 1 else "replica"
    note = f"An estimate. The cache of one {owner} holds {target.engine.kv_tokens:,} tokens."
    reserve = [row(_RESERVE_PARTS.get(name, name), size) for name, size in memory.reserve.items()]
    shown = [row(*part) for part in parts.items() if part[1] >= memory.total_bytes / 1000]
    return [Table(f"Each GPU{whose}", header, shown, note), Table(f"The reserve{whose}", header, reserve)]
