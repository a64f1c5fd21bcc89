"""The hit rate at every size of cache, from one pass over a run's reuse distances (Mattson's stack algorithm).

An LRU cache has a token if less than its size has been used since. A request uses its tokens until it ends, so requests
are ranked by their ends, and each token belongs to the last request that used it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cbench.harness.results.config import CacheLayout, TargetConfig
from cbench.harness.results.folder import CacheCurve
from cbench.harness.results.records import Record, ServerStats

_SIZES, _SMALLEST_SHARE = 60, 1 / 1000  # of the largest size that gains anything
_BLOCK_TOKENS = 16
_NO_STATS = ServerStats()

Key = tuple[str, int]  # a request's class and index


class Use(NamedTuple):
    """One request's stay in a cache."""

    start_s: float
    end_s: float
    cache: tuple[int, int]  # its replica and rank
    prompt_tokens: int
    output_tokens: int
    pieces: bytes
    key: Key | None  # None if it is not measured


def uses_of(records: Iterable[Record], *, measured: bool) -> Iterator[Use]:
    """With a prefill pool, they are of that pool's caches."""
    for record in records:
        stats, prompt = record.server_stats or _NO_STATS, record.prompt_tokens or record.asked_prompt_tokens
        if not (record.pieces and prompt) or len(record.pieces) % 16 or record.sent_s is None or record.ended_s is None:
            continue
        if record.output_tokens or record.outcome == "ok":
            cache, end_s, output = (record.replica, stats.rank or 0), record.ended_s, record.output_tokens
            if stats.prefill_replica is not None:
                held_s = sum(filter(None, (stats.prefilled_s, stats.decode_queue_s, stats.transfer_s)))
                cache, end_s, output = (stats.prefill_replica, stats.prefill_rank or 0), record.sent_s + held_s, 0
            start_s = record.sent_s + (stats.queue_s or 0) - (stats.load_s or 0)
            key = (record.traffic_class, record.index) if measured else None
            yield Use(min(start_s, end_s), end_s, cache, prompt, output, record.pieces, key)


class _Totals:
    """The tokens that each request owns, and their sums, in a Fenwick tree."""

    def __init__(self, size: int) -> None:
        self._sums = [0.0] * (size + 1)

    def add(self, rank: int, tokens: float) -> None:
        sums, rank = self._sums, rank + 1
        while rank:
            sums[rank] += tokens
            rank &= rank - 1

    def after(self, rank: int) -> float:
        sums, rank, total = self._sums, rank + 2, 0.0
        while rank < len(sums):
            total += sums[rank]
            rank += rank & -rank
        return total


def _lengths(use: Use, layout: CacheLayout) -> list[tuple[int, int, int]]:
    """Each piece's id, its tokens in the prompt, and those that it leaves in the cache."""
    numbers = memoryview(use.pieces).cast("q").tolist()
    total = use.prompt_tokens + use.output_tokens * layout.keeps_outputs
    pieces = zip(numbers[::2], numbers[1::2], [*numbers[3::2], total], strict=True)
    return [
        (piece, max(min(end, use.prompt_tokens) - start, 0), min(end, total) - start)
        for piece, start, end in pieces
        if start < min(end, total)
    ]


def _distances(uses: list[Use], layout: CacheLayout) -> Iterator[tuple[float, int]]:
    """For each run of tokens that a measured request repeats in this cache: what lay above it, and its length."""
    ends = np.array([use.end_s for use in uses])
    by_end = np.argsort(ends, kind="stable")
    ranks, ended = by_end.argsort().tolist(), np.searchsorted(ends[by_end], [use.start_s for use in uses], "right")
    totals, share = _Totals(len(uses)), layout.token_share
    owners = defaultdict[int, list[tuple[int, int]]](list)  # by piece: up to which length each rank has it
    for use, rank, num_ended in zip(uses, ranks, ended.tolist(), strict=True):
        found, taken, is_whole = defaultdict[int, int](int), defaultdict[int, int](int), True
        for piece, wanted, length in _lengths(use, layout):
            start, later, rest = 0, [], []
            for end, owner in owners[piece]:
                if is_whole and start < wanted:
                    found[owner] += min(end, wanted) - start
                if owner < rank and start < length:
                    taken[owner] += min(end, length) - start
                if owner > rank:
                    later.append((end, owner))
                elif end > length:
                    rest.append((end, owner))
                start = end
            is_whole, first = is_whole and start >= wanted, later[-1][0] if later else 0
            owners[piece] = [*later, *[(length, rank)] * (first < length), *rest]
            taken[rank] -= max(length - first, 0)
        for owner, tokens in found.items() if use.key else ():
            if owner >= num_ended:  # a running request holds them
                yield -tokens, tokens
            elif layout.checkpoint_tokens:  # a prefix is of no use without the checkpoint at its end
                yield totals.after(owner) + tokens * share + layout.checkpoint_tokens + layout.prefill_tokens, tokens
            else:
                yield totals.after(owner), tokens
        for owner, tokens in taken.items():
            totals.add(owner, -tokens * share)
        totals.add(rank, layout.checkpoint_tokens)


def _reusable_tokens(uses: list[Use], layout: CacheLayout) -> dict[Key, int]:
    """What one unlimited cache, shared by all replicas, would have had of each prompt."""
    seen, found = defaultdict[int, int](int), {}
    for use in uses:
        tokens, is_whole = 0, True
        for piece, wanted, length in _lengths(use, layout):
            tokens += min(seen[piece], wanted) * is_whole
            is_whole, seen[piece] = is_whole and seen[piece] >= wanted, max(seen[piece], length)
        if use.key:
            found[use.key] = min(tokens, use.prompt_tokens - 1) // _BLOCK_TOKENS * _BLOCK_TOKENS
    return found


def analyse_reuse(uses: list[Use], target: TargetConfig) -> tuple[dict[Key, int], CacheCurve | None]:
    """Each request's reusable tokens, and the curve for caches that get the requests as this run's did."""
    uses, pool = sorted(uses, key=lambda use: use.start_s), target.prefill or target
    layout, by_cache = pool.cache_layout or CacheLayout(), defaultdict(list)
    for use in uses:
        by_cache[use.cache].append(use)
    reusable = _reusable_tokens(uses, layout)
    if not any(reusable.values()):
        return reusable, None
    runs = [run for own in by_cache.values() for run in _distances(own, layout)]
    distances, lengths = np.array(runs or [(0, 0)], float).T
    largest = max(float((distances + lengths).max()), _BLOCK_TOKENS)
    own_sizes = [pool.engine.kv_tokens, pool.engine.cache_tokens] if pool.engine else []
    sizes = np.unique(np.ceil([*np.geomspace(_SMALLEST_SHARE * largest, largest, _SIZES), *own_sizes]))
    total = sum(use.prompt_tokens for use in uses if use.key)

    def hits(size: float) -> float:
        held = lengths * (distances <= size) if layout.checkpoint_tokens else np.clip(size - distances, 0, lengths)
        return round(min(float(held.sum()), sum_reusable) / total, 5)

    sum_reusable = sum(reusable.values())
    return reusable, CacheCurve(sizes.astype(int).tolist(), list(map(hits, sizes)), round(sum_reusable / total, 5))
