"""An engine's description of itself, as `GET /cbench/info` returns it and a run stores it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.limits import Limits

OptionValue = bool | int | float | str | dict[str, float] | None


class EngineDescription(Struct):
    options: dict[str, OptionValue]  # a mapping, since an engine of another version has other options
    vocab: int
    max_context: int
    kv_bytes: int
    swap_token_s: float
    runtime: dict[str, Any]  # device, dtype and kernels, or the simulator's cost profile


class ReplicaLife(Struct):
    """One replica of a simulated pool that is scaled. It costs from when it is asked for until it is gone."""

    number: int
    asked_s: float
    ready_s: float
    is_prefill: bool = False
    removed_s: float | None = None  # from then on it gets no requests
    gone_s: float | None = None


def describe_engine(
    options: EngineOptions, limits: Limits, vocab: int, runtime: Mapping[str, object]
) -> EngineDescription:
    """The options with every device-dependent default filled in."""
    resolved = {
        "token_budget": limits.token_budget,
        "max_seqs": limits.max_seqs,
        "kv_tokens": limits.kv_tokens,
        "swap_tokens": limits.swap_blocks * BLOCK_SIZE,
        "offload_tokens": limits.offload_blocks * BLOCK_SIZE * options.dp or options.offload_tokens,
    }
    return EngineDescription(
        options=options.model_dump() | resolved,
        vocab=vocab,
        max_context=limits.max_context,
        kv_bytes=limits.kv_blocks * limits.block_bytes,
        swap_token_s=limits.costs.swap_token_s,
        runtime=dict(runtime),
    )
