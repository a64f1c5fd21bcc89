"""The KV cache of a hybrid model: one with sliding-window, chunked or state-space layers.

Those layers keep only a sequence's last tokens, or a state. So a cached prefix can be resumed only where a copy of them
was saved, which is called a checkpoint. As in vLLM, one is saved at the end of each prompt, where a prompt is seen to
leave a cached prefix, and, for a model without windows, at the end of each output.
"""

from dataclasses import dataclass, field, replace

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.footprint import Footprint
from cbench.engine.core.kv_cache import BlockPool, KVCacheManager
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import Plan
from cbench.engine.core.prefix_tree import Checkpoint, Ids, Match, forget_checkpoints
from cbench.engine.core.request import NEVER, Request


class HybridPool(BlockPool):
    def __init__(self, num_blocks: int, footprint: Footprint) -> None:
        super().__init__(num_blocks, footprint)
        self._checkpoint_pages = 0  # of those that are evictable
        self._leftover_pages = 0  # of the last block or checkpoint to be evicted, which count as evictable until used

    @property
    def num_free(self) -> int:
        cached = self.tree.num_evictable * self.full_pages + self._checkpoint_pages + self._leftover_pages
        return self.num_empty + cached

    def reserve(self, pages: int) -> bool:
        missing = pages - self.num_empty
        if missing <= 0:
            self.num_empty = -missing
        elif pages <= self.num_free:
            while self._leftover_pages < missing:
                self._leftover_pages += self._evict_oldest(missing - self._leftover_pages)
            self._leftover_pages -= missing
            self.evicted_pages += missing
            self.num_empty = 0
        else:
            return False
        return True

    def free(self, blocks: Ids, other_pages: int = 0) -> None:
        forget_checkpoints(self.checkpoints, blocks)
        super().free(blocks, other_pages)

    def save(self, end: int, last_block: int, pages: int) -> None:
        """Unless the running requests leave no room for it."""
        evicted_pages = self.evicted_pages  # the step log counts only what running requests evict
        known = self.renew(last_block)
        if (known is None or known.is_offloaded) and self.reserve(pages):
            checkpoint = self.checkpoints[last_block] = Checkpoint(end, last_block, pages)
            self._add_evictable(checkpoint)
        self.evicted_pages = evicted_pages

    def renew(self, last_block: int) -> Checkpoint | None:
        checkpoint = self.checkpoints.get(last_block)
        if checkpoint and checkpoint.is_offloaded and self.host_tier:
            self.host_tier.evictable.move_to_end(checkpoint)
        elif checkpoint and not checkpoint.holders:
            self.tree.evictable.move_to_end(checkpoint)
        return checkpoint

    def hold(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.holders:
            self._remove_evictable(checkpoint)
        checkpoint.holders += 1

    def release(self, checkpoint: Checkpoint) -> None:
        checkpoint.holders -= 1
        if not checkpoint.holders:
            self._add_evictable(checkpoint)

    def _add_evictable(self, checkpoint: Checkpoint) -> None:
        self.tree.evictable[checkpoint] = None
        self._checkpoint_pages += checkpoint.pages

    def _remove_evictable(self, checkpoint: Checkpoint) -> None:
        del self.tree.evictable[checkpoint]
        self._checkpoint_pages -= checkpoint.pages

    def _evict_oldest(self, wanted_pages: int) -> int:
        """Returns the pages gained."""
        oldest = next(iter(self.tree.evictable))
        if isinstance(oldest, Checkpoint):
            self._remove_evictable(oldest)
            is_kept = self.host_tier and self.host_tier.offload_checkpoint(oldest)
            if not is_kept and self.checkpoints.get(oldest.last_block) is oldest:
                del self.checkpoints[oldest.last_block]
            return oldest.pages
        count = min(-(-wanted_pages // self.full_pages), len(oldest.blocks))
        blocks = self.host_tier.offload(count) if self.host_tier else self.tree.evict(count)
        forget_checkpoints(self.checkpoints, blocks)
        self.ids.give_back(blocks)
        return len(blocks) * self.full_pages


@dataclass
class _Holding:
    """What a running request holds beside its blocks in the full layers. Positions are in blocks."""

    request: Request
    fixed_pages: int
    current: int  # where it was when its windows were last trimmed
    is_prefill: bool = True
    shared: Checkpoint | None = None  # its windows begin in this one, which other requests may hold too
    unsaved: list[int] = field(default_factory=list)  # where it is still to save checkpoints


class HybridCacheManager(KVCacheManager):
    pool_type = HybridPool
    device: HybridPool

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        super().__init__(limits, prefix_caching=prefix_caching)
        self.holdings: dict[int, _Holding] = {}  # by request id
        self._outgrown: list[_Holding] = []  # whose windows are to be trimmed after the plan being made

    def _resumable(self, match: Match, *, on_device: bool = False) -> Match:
        """The longest part of it that has a checkpoint."""
        node, checkpoints = match.node, self.device.checkpoints
        while node.parent:
            for block in filter(checkpoints.__contains__, reversed(node.blocks[: match.num_blocks - node.start])):
                if not (on_device and checkpoints[block].is_offloaded):
                    return Match(node, checkpoints[block].end)
            node = node.parent
        return self.tree.no_match

    def tokens_to_load(self, hits: Match) -> float:
        checkpoint = self.device.checkpoints[self._last_block(hits)] if hits.num_blocks else None
        pages = checkpoint.pages if checkpoint and checkpoint.is_offloaded else 0
        return super().tokens_to_load(hits) + pages * BLOCK_SIZE / self.device.block_pages

    def num_pages(self, request: Request, num_blocks: int) -> int:
        return self._pages(self.holdings[request.id], num_blocks)

    def num_missing_pages(self, request: Request, hits: Match, num_tokens: int) -> int:
        return min(missing for missing, _ in self._ways_to_start(request, hits, num_tokens))

    def admit(self, request: Request, hits: Match, num_tokens: int, plan: Plan) -> None:
        holding = next(holding for missing, holding in self._ways_to_start(request, hits, num_tokens) if missing <= 0)
        if holding.shared:
            self.device.hold(holding.shared)
        elif hits.num_blocks:
            self.device.renew(self._last_block(hits))
            self.device.checkpoints[self._last_block(hits)].is_shared = True
        if self.prefix_caching:
            known = 0 if request.is_private else self._match(request).num_blocks
            junction = self._aligned(known)  # where it leaves a cached prefix
            holding.unsaved = sorted(end for end in {junction, self._prompt_end(request)} if end > holding.current)
        self.holdings[request.id], request.regular_until = holding, 0
        super().admit(request, hits, num_tokens, plan)
        self.device.reserve(self._other_pages(request))

    def allocate_slots(self, request: Request, num_tokens: int, plan: Plan) -> bool:
        num_blocks, before = max(blocks_for(num_tokens), len(request.blocks)), self._other_pages(request)
        if self.num_pages(request, num_blocks) - self.num_pages(request, len(request.blocks)) > self.device.num_free:
            return False
        super().allocate_slots(request, num_tokens, plan)
        self.device.reserve(self._other_pages(request) - before)
        if num_blocks * BLOCK_SIZE > request.regular_until and not self.holdings[request.id].is_prefill:
            self._outgrown.append(self.holdings[request.id])
        return True

    def trim_windows(self, plan: Plan) -> bool:
        sampled = [self.holdings.get(scheduled.request_id) for scheduled in plan.scheduled if scheduled.samples]
        trimmed = [holding for holding in sampled if holding and holding.is_prefill]
        if self._outgrown:
            outgrown = [holding for holding in self._outgrown if self.holdings.get(holding.request.id) is holding]
            trimmed += sorted(outgrown, key=lambda holding: holding.request.id)
            self._outgrown.clear()
        for holding in trimmed:
            self._trim(holding)
        return bool(trimmed)

    def cache_full_blocks(self, request: Request, plan: Plan) -> None:
        super().cache_full_blocks(request, plan)
        self._save_up_to(self.holdings[request.id], request.num_written_tokens // BLOCK_SIZE)

    def _free_device_blocks(self, request: Request, plan: Plan) -> None:
        holding, written = self.holdings[request.id], request.num_written_tokens // BLOCK_SIZE
        self.device.num_empty += self._other_pages(request)
        if holding.shared:
            self.device.release(holding.shared)
        if self.prefix_caching:
            self.cache_full_blocks(request, plan)
            if self._footprint.windows and 0 < self._prompt_end(request) <= written:
                self.device.renew(request.blocks[self._prompt_end(request) - 1])
            elif not self._footprint.windows and self._aligned(written) >= max(self._prompt_end(request), 1):
                self._save(holding, self._aligned(written))
        super()._free_device_blocks(request, plan)
        del self.holdings[request.id]

    def _ways_to_start(self, request: Request, hits: Match, num_tokens: int) -> list[tuple[int, _Holding]]:
        """With the pages missing for each: in a window that other requests share, if there is one, or in its own."""
        footprint, pool = self._footprint, self.device
        start, fixed = self.resume_position(request, hits), footprint.fixed_pages(request.max_total_tokens)
        available = pool.num_free + (hits.num_blocks - self.tree.num_evictable_in(hits)) * pool.full_pages
        alone = _Holding(request, fixed, start // BLOCK_SIZE)
        ways = [(self._pages(alone, blocks_for(num_tokens)) - available, alone)]
        if footprint.windows and hits.num_blocks and request.id not in self.swapped:
            checkpoint = pool.checkpoints[self._last_block(hits)]
            has_room = checkpoint.pages + footprint.peak_pages(request.max_total_tokens) <= pool.size
            if checkpoint.is_shared and has_room and not checkpoint.is_offloaded:
                sharing = replace(alone, shared=checkpoint)
                pages = self._pages(sharing, blocks_for(num_tokens)) + (0 if checkpoint.holders else checkpoint.pages)
                ways.insert(0, (pages - available, sharing))
        return ways

    def _pages(self, holding: _Holding, num_blocks: int) -> int:
        shared = holding.shared.end if holding.shared else 0
        windows = self._footprint.window_pages(num_blocks, holding.current, shared, is_prefill=holding.is_prefill)
        return num_blocks * self.device.full_pages + windows + holding.fixed_pages

    def _other_pages(self, request: Request) -> int:
        return self.num_pages(request, len(request.blocks)) - len(request.blocks) * self.device.full_pages

    def _trim(self, holding: _Holding) -> None:
        """Free what its windows have left behind, and work out for how long each new block will cost the same."""
        request, windows = holding.request, self._footprint.windows
        num_blocks, before = len(request.blocks), self._other_pages(request)
        holding.current, holding.is_prefill = request.num_computed_tokens // BLOCK_SIZE, False
        if holding.shared and all(window.oldest(holding.current) >= holding.shared.end for window in windows):
            self.device.release(holding.shared)
            holding.shared = None
        self.device.num_empty += before - self._other_pages(request)
        request.block_pages, request.regular_until = self.device.full_pages, NEVER
        for window in windows if request.num_allocated_tokens < request.max_total_tokens - 1 else ():
            oldest = window.oldest(holding.current)
            first = max(oldest, holding.shared.end) if holding.shared else oldest
            is_growing = num_blocks - first <= window.span
            request.block_pages += window.pages * is_growing
            if window.is_chunked or is_growing:
                full_at = (oldest if window.is_chunked else first) + window.span
                request.regular_until = min(request.regular_until, full_at * BLOCK_SIZE)
        if request.is_private:  # nobody will look for them, but they push others out, as they would in a real cache
            self._save_up_to(holding, holding.current)

    def _save_up_to(self, holding: _Holding, num_blocks: int) -> None:
        while holding.unsaved and holding.unsaved[0] <= num_blocks:
            self._save(holding, holding.unsaved.pop(0))

    def _save(self, holding: _Holding, end: int) -> None:
        self.device.save(end, holding.request.blocks[end - 1], self._footprint.checkpoint_pages(end))

    def _prompt_end(self, request: Request) -> int:
        """Where the same prompt could resume: its last token must run again to give logits."""
        return self._aligned((request.num_prompt_tokens - 1) // BLOCK_SIZE)

    def _aligned(self, num_blocks: int) -> int:
        return num_blocks - num_blocks % self._footprint.alignment

    @staticmethod
    def _last_block(match: Match) -> int:
        return match.node.blocks[match.num_blocks - match.node.start - 1]
