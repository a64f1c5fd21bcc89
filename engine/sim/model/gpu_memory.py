"""Where a simulated GPU's memory went, as a run stores it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuMemory:
    """For each GPU. The four parts add up to the total."""

    total_bytes: int
    weights_bytes: int
    reserve_bytes: int
    cache_bytes: int
    unused_bytes: int  # outside the server's share, or left by --kv-tokens
    reserve: dict[str, int]  # its parts
