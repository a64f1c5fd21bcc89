"""Divides a step's attention evenly among the programs of a persistent kernel, as FlashInfer's plan does.

The loop iterations of all tiles are laid end to end and cut into equal shares (Stream-K). So a long context is split
over many programs, as in Flash-Decoding, while short ones share a program and are not split.
"""

from typing import NamedTuple

import numpy as np

from cbench.engine.runtime.batch import ForwardBatch, Ints, concat_ranges

ITEM_FIELDS = 7  # query_start, query_len, position, slot, kv_start, kv_end, and the partial result's index or -1
MERGE_FIELDS = 4  # query_start, query_len, and the start and end of the tile's partial results
# In loop iterations: what starting a tile costs, and the smallest share that is worth a merge.
TILE_COST = 1
MIN_SHARE = 2


class AttentionConfig(NamedTuple):
    """How the attention kernel is launched for one phase, prefill or decode."""

    block_m: int  # rows in a tile: query tokens × the query heads of one KV head
    block_n: int  # keys in a loop iteration
    tile_tokens: int
    num_workers: int  # programs for each KV head
    num_warps: int
    num_stages: int

    @property
    def max_partials(self) -> int:
        """Only a worker's first and last items can be parts of a split tile."""
        return 2 * self.num_workers


class WorkList(NamedTuple):
    indptr: Ints  # worker w runs items[indptr[w] : indptr[w + 1]]
    items: Ints  # [items, ITEM_FIELDS]
    merges: Ints  # [split tiles, MERGE_FIELDS]; there are fewer split tiles than workers


def plan_attention(batch: ForwardBatch, query_starts: Ints, query_lens: Ints, config: AttentionConfig) -> WorkList:
    """The work list for the sequences of `batch` that have these starts and lengths on its token axis."""
    if not len(query_starts):
        nothing = np.zeros(0, np.int64)
        indptr = np.zeros(config.num_workers + 1, np.int64)
        return WorkList(indptr, nothing.reshape(0, ITEM_FIELDS), nothing.reshape(0, MERGE_FIELDS))
    tile_starts, tile_lens = _cut_into_tiles(query_starts, query_lens, config.tile_tokens)
    positions = batch.positions[tile_starts]
    kv_lens = positions + tile_lens
    iterations = -(-kv_lens // config.block_n)
    ends = iterations.cumsum()
    starts = ends - iterations

    # An item begins wherever a tile or a worker's share begins.
    cuts = _equal_cuts(starts, ends, config.num_workers)
    bounds = np.sort(np.concatenate([starts, cuts]))
    bounds = np.append(bounds[:-1][bounds[:-1] != bounds[1:]], bounds[-1])  # np.unique, but several times faster
    tile = ends.searchsorted(bounds[:-1], side="right")
    num_splits = np.bincount(tile)
    is_partial = num_splits[tile] > 1
    items = np.empty((ITEM_FIELDS, len(tile)), np.int64)
    items[0], items[1], items[2] = tile_starts[tile], tile_lens[tile], positions[tile]
    items[3] = batch.slots[items[0]]
    items[4] = (bounds[:-1] - starts[tile]) * config.block_n
    items[5] = np.minimum((bounds[1:] - starts[tile]) * config.block_n, kv_lens[tile])
    items[6] = np.where(is_partial, is_partial.cumsum() - 1, -1)

    split = np.flatnonzero(num_splits > 1)
    partial_ends = num_splits[split].cumsum()
    merges = np.array([tile_starts[split], tile_lens[split], partial_ends - num_splits[split], partial_ends])
    return WorkList(bounds.searchsorted(cuts), items.T, merges.T)


def _cut_into_tiles(query_starts: Ints, query_lens: Ints, tile_tokens: int) -> tuple[Ints, Ints]:
    if query_lens.max() <= tile_tokens:
        return query_starts, query_lens
    num_tiles = -(-query_lens // tile_tokens)
    tile_starts = concat_ranges(query_starts, num_tiles, step=tile_tokens)
    return tile_starts, np.minimum((query_starts + query_lens).repeat(num_tiles) - tile_starts, tile_tokens)


def _equal_cuts(starts: Ints, ends: Ints, num_workers: int) -> Ints:
    """The iteration at which each worker begins, and then the total. Tile i has iterations [starts[i], ends[i])."""
    cost_ends = ends + TILE_COST * np.arange(1, len(ends) + 1)
    total = int(cost_ends[-1])
    # The offset gives the first worker a whole share of iterations beside the cost of its first tile.
    share = max((total - TILE_COST) / num_workers, MIN_SHARE)
    costs = np.minimum(TILE_COST + np.rint(np.arange(num_workers + 1) * share).astype(np.int64), total)
    tile = cost_ends.searchsorted(costs)
    return np.maximum(ends[tile] - (cost_ends[tile] - costs), starts[tile])
