"""How an engine is set up, as plain data for a result's contract."""

from typing import Any

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions, Limits


def describe_engine(options: EngineOptions, limits: Limits, vocab: int, runtime: dict[str, Any]) -> dict[str, Any]:
    """The options with every default that depends on the device filled in."""
    resolved = {
        "token_budget": limits.token_budget,
        "max_seqs": limits.max_seqs,
        "kv_tokens": limits.kv_tokens,
        "swap_tokens": limits.swap_blocks * BLOCK_SIZE,
    }
    return {
        "options": options.model_dump() | resolved,
        "vocab": vocab,
        "max_context": limits.max_context,
        "kv_bytes": limits.kv_blocks * limits.block_bytes,
        "swap_token_s": limits.costs.swap_token_s,
        "runtime": runtime,
    }
