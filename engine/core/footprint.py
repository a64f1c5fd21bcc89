"""What a sequence holds of the KV cache, in a model whose layers do not all keep every token."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cbench.engine.core.config import BLOCK_SIZE, blocks_for


@dataclass(frozen=True)
class CacheSpec:
    """What a group of like layers stores for one sequence. The bytes are those of one layer."""

    layers: int
    token_bytes: float = 0.0  # for each token that it keeps
    span: int = 0  # it keeps only a sliding window of so many tokens; 0 keeps all
    is_chunked: bool = False  # the window does not slide, and is emptied at each multiple of `span`
    state_bytes: int = 0  # whatever the sequence's length, as in Mamba and linear attention
    # These two are the server's choice.
    block_tokens: int = BLOCK_SIZE  # it allocates, and can resume a cached prefix, only at multiples of this
    num_states: int = 1  # that a sequence holds once it has filled such a block: its own, and copies to resume from


def token_bytes(specs: Sequence[CacheSpec]) -> float:
    """Of a token that every layer keeps. A cache's size in tokens is its bytes over this."""
    return sum(spec.layers * spec.token_bytes for spec in specs)


def sequence_bytes(specs: Sequence[CacheSpec], tokens: int, token_budget: int) -> float:
    """The most that a sequence of this length ever holds."""
    footprint = Footprint(specs, token_budget)
    return footprint.peak_pages(tokens) / footprint.block_pages * BLOCK_SIZE * token_bytes(specs)


def longest_sequence(specs: Sequence[CacheSpec], cache_bytes: float, token_budget: int, max_context: int) -> int:
    """The longest that fits alone in such a cache; 0 if none does."""
    kv_blocks = int(cache_bytes / token_bytes(specs)) // BLOCK_SIZE
    return Footprint(specs, token_budget).longest_sequence(kv_blocks, max_context)


class Window(NamedTuple):
    pages: int  # for each block that it keeps
    span: int  # in blocks
    is_chunked: bool

    def oldest(self, block: int) -> int:
        """The first block that a token in this one attends to."""
        return block // self.span * self.span if self.is_chunked else max(block - self.span, 0)


class Footprint:
    """It counts memory in pages. A page is a block if every layer keeps every token, and otherwise a byte."""

    def __init__(self, specs: Sequence[CacheSpec], token_budget: int) -> None:
        self.is_uniform = not token_bytes(specs) or not any(spec.span or spec.state_bytes for spec in specs)
        specs = () if self.is_uniform else specs

        def pages(layers: Sequence[CacheSpec]) -> int:
            return round(BLOCK_SIZE * token_bytes(layers))

        self.windows = [Window(pages([spec]), blocks_for(spec.span), spec.is_chunked) for spec in specs if spec.span]
        self.full_pages = max(pages([spec for spec in specs if not spec.span]), 1)  # of a block, in the other layers
        self.block_pages = max(pages(specs), self.full_pages + sum(window.pages for window in self.windows))
        self.alignment = blocks_for(max((spec.block_tokens for spec in specs), default=1))
        self.step_blocks = blocks_for(token_budget)
        self._state_pages = sum(spec.layers * spec.state_bytes for spec in specs)
        self._all_states_pages = sum(spec.layers * spec.state_bytes * spec.num_states for spec in specs)

    def fixed_pages(self, max_tokens: int) -> int:
        """What a sequence holds from the start: its states, and the unused end of the server's last block."""
        num_blocks = blocks_for(max_tokens)
        states = self._all_states_pages if num_blocks > self.alignment else self._state_pages
        return states + -num_blocks % self.alignment * self.full_pages

    def window_pages(self, num_blocks: int, current: int, shared: int = 0, *, is_prefill: bool = False) -> int:
        """For the blocks that are still needed from the `current` one on, but for the first `shared`.

        A window can begin and end within a block. In a prefill it also holds the tokens of the step in progress.
        """
        beyond = 1 + is_prefill * self.step_blocks
        return sum(w.pages * min(num_blocks - max(w.oldest(current), shared), w.span + beyond) for w in self.windows)

    def checkpoint_pages(self, num_blocks: int) -> int:
        """What it takes, beside the full layers' blocks, to resume after so many."""
        return self._state_pages + sum(w.pages * (num_blocks - w.oldest(num_blocks)) for w in self.windows)

    def decoding_pages(self, tokens: int) -> int:
        """Where a window is chunked, the most that a sequence of about this length holds as it decodes."""
        num_blocks = blocks_for(tokens)
        return num_blocks * self.full_pages + self.window_pages(num_blocks, 0) + self.fixed_pages(tokens)

    def peak_pages(self, tokens: int) -> int:
        num_blocks = blocks_for(tokens)
        windows = self.window_pages(num_blocks, 0, is_prefill=True)
        return num_blocks * self.full_pages + windows + self.fixed_pages(tokens)

    def longest_sequence(self, kv_blocks: int, max_context: int) -> int:
        return bisect_right(range(1, max_context + 1), kv_blocks * self.block_pages, key=self.peak_pages)
