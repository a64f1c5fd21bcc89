"""The limits that the engine's options resolve to on a device."""

from dataclasses import dataclass
from functools import cached_property

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.footprint import CacheSpec, Footprint


@dataclass(frozen=True)
class PreemptionCosts:
    """What `--on-full auto` and offload weigh. A swap's times cover the swap-out and the swap-in."""

    swap_s: float = 0.0
    swap_token_s: float = 0.0
    recompute_token_s: float = 0.0

    def favour_swap(self, tokens: int, held_tokens: float) -> bool:
        return self.swap_s + held_tokens * self.swap_token_s < tokens * self.recompute_token_s

    def load_s(self, held_tokens: float) -> float:
        """From host memory to the device."""
        return (self.swap_s + held_tokens * self.swap_token_s) / 2


@dataclass(frozen=True)
class Limits:
    """What an executor can hold. This is all that the scheduler knows of the device."""

    token_budget: int
    max_seqs: int
    max_context: int
    kv_blocks: int  # as if every attention layer kept each one
    swap_blocks: int = 0
    block_bytes: int = 0
    depth: int = 1  # steps in flight: with 2, the host plans while the device runs
    costs: PreemptionCosts = PreemptionCosts()
    cache: tuple[CacheSpec, ...] = ()  # without it, every layer keeps every token
    offload_blocks: int = 0
    loads_in_background: bool = False  # steps go on while a prefix comes from host memory; otherwise its step copies it

    @property
    def host_blocks(self) -> int:
        return self.swap_blocks + self.offload_blocks

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * BLOCK_SIZE

    @property
    def cache_tokens(self) -> int:
        """What can hold prefixes, on the device and in host memory."""
        return (self.kv_blocks + self.offload_blocks) * BLOCK_SIZE

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.cache, self.token_budget)

    @cached_property
    def max_request_tokens(self) -> int:
        return self.footprint.longest_sequence(self.kv_blocks, self.max_context)

    def held_tokens(self, tokens: float) -> float:
        """What a sequence of this length holds as it decodes, in the unit of `kv_tokens`."""
        footprint = self.footprint
        if footprint.is_uniform:
            return tokens
        return footprint.decoding_pages(round(tokens)) * BLOCK_SIZE / footprint.block_pages
