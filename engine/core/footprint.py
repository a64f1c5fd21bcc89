"""What a sequence holds of the KV cache, in a model whose layers do not all keep every token."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from cbench.engine.core.config import BLOCK_SIZE, blocks_for


@dataclass(frozen=True)
class CacheSpec:
    """What a group of like layers stores for one sequence. The bytes are those of one layer."""

    layers: int
    token_bytes: float = 0.0  # for each token that it keeps
    span: int = 0  # it keeps only a sliding window of so many tokens; 0 keeps all
    is_chunked: bool = False  # the window does not slide, and is emptied at each multiple of `span`
    state_bytes: int = 0  # whatever the sequence's length, as in Mamba and linear attention


def token_bytes(specs: Sequence[CacheSpec]) -> float:
    """Of a token that every layer keeps. A cache's size in tokens is its bytes over this."""
    return sum(spec.layers * spec.token_bytes for spec in specs)


def sequence_bytes(specs: Sequence[CacheSpec], tokens: int, token_budget: int) -> float:
    """The most that a sequence of this length ever holds. A window also holds the tokens of the step in progress."""

    def kept(spec: CacheSpec) -> int:
        return BLOCK_SIZE * blocks_for(min(tokens, spec.span + token_budget + BLOCK_SIZE) if spec.span else tokens)

    return sum(spec.layers * (spec.token_bytes * kept(spec) + spec.state_bytes) for spec in specs)


def longest_sequence(specs: Sequence[CacheSpec], cache_bytes: float, token_budget: int, max_context: int) -> int:
    """The longest that fits alone in such a cache; 0 if none does."""
    lengths = range(1, max_context + 1)
    return bisect_right(lengths, cache_bytes, key=lambda tokens: sequence_bytes(specs, tokens, token_budget))
