"""The paged KV cache: a block pool with prefix caching, and each request's blocks on the device and in swap space."""

from array import array

from cbench.engine.core.block_ids import BlockIds
from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.footprint import Footprint
from cbench.engine.core.limits import Limits
from cbench.engine.core.offload import HostTier
from cbench.engine.core.outputs import BlockCopy, BlockTableWrite, Plan
from cbench.engine.core.prefix_tree import Checkpoint, Ids, Match, Node, PrefixTree, blocks_through
from cbench.engine.core.request import Request


class BlockPool:
    """KV blocks. A free block is empty, or holds a cached prefix until it is evicted.

    Allocation has two halves, so that requests which advance together can reserve their blocks in one call.
    Room is counted in the footprint's pages, which are blocks unless the model is a hybrid.
    """

    def __init__(self, num_blocks: int, footprint: Footprint) -> None:
        self.block_pages, self.full_pages = footprint.block_pages, footprint.full_pages
        self.size = self.num_empty = num_blocks * footprint.block_pages
        self.tree = PrefixTree()
        self.evicted_pages = 0
        self.ids = BlockIds()  # of the blocks that are empty or reserved
        self.checkpoints: dict[int, Checkpoint] = {}  # of a hybrid model, by the last block of the prefix
        self.host_tier: HostTier | None = None  # where evicted blocks go

    @property
    def num_free(self) -> int:
        return self.num_empty + self.tree.num_evictable

    def reserve(self, pages: int) -> bool:
        """If so many are free."""
        missing = pages - self.num_empty
        if missing <= 0:
            self.num_empty = -missing
        elif missing <= self.tree.num_evictable:
            self.ids.give_back(self.host_tier.offload(missing) if self.host_tier else self.tree.evict(missing))
            self.evicted_pages += missing
            self.num_empty = 0
        else:
            return False
        return True

    def allocate(self, count: int, other_pages: int = 0) -> Ids:
        self.reserve(count * self.full_pages + other_pages)
        return self.ids.take(count)

    def free(self, blocks: Ids, other_pages: int = 0) -> None:
        """Blocks that are not in the prefix tree."""
        self.ids.give_back(blocks)
        self.num_empty += len(blocks) * self.full_pages + other_pages


class KVCacheManager:
    """Assigns blocks to requests. What the executor must do about it is written into the plan."""

    pool_type = BlockPool

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self._footprint = limits.footprint
        self.device = self.pool_type(limits.kv_blocks, limits.footprint)
        self.host = BlockPool(limits.swap_blocks, limits.footprint)
        self.tree = self.device.tree
        self.swapped: dict[int, Ids] = {}  # request id -> its host blocks
        self.prefix_caching = prefix_caching
        self.copies: list[BlockCopy] = []  # for the next plan, in order
        self._block_bytes, self._costs = limits.block_bytes, limits.costs
        if limits.offload_blocks:
            self.device.host_tier = HostTier(limits, self.tree, self.device.checkpoints, self.copies)

    def get_computed_blocks(self, request: Request) -> Match:
        """The request's prefix cache hits. They include host memory where loading is quicker than recomputing."""
        if request.is_private:
            return self.tree.no_match
        match = self._match(request)
        hits = self._resumable(match)
        if not (self.device.host_tier and (to_load := self.tokens_to_load(hits))):
            return hits
        local = self._resumable(self.tree.on_device(match), on_device=True)
        saved_s = (hits.num_blocks - local.num_blocks) * BLOCK_SIZE * self._costs.recompute_token_s
        return hits if request.id not in self.swapped and self._costs.load_s(to_load) <= saved_s else local

    def _match(self, request: Request) -> Match:
        """Its last token is left out, because that must run to give logits."""
        return self.tree.match(request.tokens, (len(request.tokens) - 1) // BLOCK_SIZE)

    def _resumable(self, match: Match, *, on_device: bool = False) -> Match:
        return match

    def tokens_to_load(self, hits: Match) -> float:
        """What the hits have in host memory, in the unit of `kv_tokens`."""
        blocks = hits.num_blocks - self.tree.on_device(hits).num_blocks
        return blocks * BLOCK_SIZE * self.device.full_pages / self.device.block_pages

    def resume_position(self, request: Request, hits: Match) -> int:
        """The first position that the request would have to compute if it were admitted now."""
        cached = hits.num_blocks * BLOCK_SIZE
        return max(cached, request.num_computed_tokens) if request.id in self.swapped else cached

    def num_pages(self, request: Request, num_blocks: int) -> int:
        """What a running request holds when it has so many blocks."""
        return num_blocks

    def num_missing_pages(self, request: Request, hits: Match, num_tokens: int) -> int:
        """Pages that must be freed before a sequence that starts with `hits` fits. Zero or less if it fits."""
        num_held = hits.num_blocks and hits.num_blocks - self.tree.num_evictable_in(hits)
        return blocks_for(num_tokens) - num_held - self.device.num_free

    def admit(self, request: Request, hits: Match, num_tokens: int, plan: Plan) -> None:
        num_hits = hits.num_blocks
        request.num_computed_tokens = self.resume_position(request, hits)
        request.num_written_tokens = num_hits * BLOCK_SIZE
        if num_hits:
            request.prefix = self._hold(request, hits)
            request.blocks = blocks_through(request.prefix)
        request.append_blocks(self.device.allocate(blocks_for(num_tokens) - num_hits))
        plan.table_writes.append(BlockTableWrite(request.slot, 0, request.blocks[:]))
        if saved := self.swapped.pop(request.id, None):
            other_pages = self._swapped_beside(len(saved))
            self._copy(plan, BlockCopy(False, request.blocks[num_hits : len(saved)], saved[num_hits:]), other_pages)
            self.host.free(saved, other_pages)

    def _hold(self, request: Request, hits: Match) -> Node:
        """Those in host memory are brought back first."""
        if not (hits.node.is_offloaded and (tier := self.device.host_tier)):
            return self.tree.hold(hits)
        local = self.tree.on_device(hits)
        self.tree.hold(local)
        nodes = tier.claim(hits)
        tier.restore(nodes, self.device.allocate(hits.num_blocks - local.num_blocks), copy=True)
        if not request.has_started:
            request.stats.offloaded_tokens = (hits.num_blocks - local.num_blocks) * BLOCK_SIZE
        return nodes[-1]

    def preload(self, request: Request, plan: Plan) -> None:
        """Cache a prompt without computing it, which only a simulator can."""
        hits, num_tokens = self.get_computed_blocks(request), len(request.tokens)
        if self.num_missing_pages(request, hits, num_tokens) <= 0:
            self.admit(request, hits, num_tokens, plan)
            request.num_computed_tokens = request.num_written_tokens = num_tokens
            self.free(request, plan)

    def allocate_slots(self, request: Request, num_tokens: int, plan: Plan) -> bool:
        """Give the request room for `num_tokens` in all, if there are enough free blocks."""
        missing = blocks_for(num_tokens) - len(request.blocks)
        if missing > self.device.num_free:
            return False
        if missing > 0:
            blocks = self.device.allocate(missing)
            plan.table_writes.append(BlockTableWrite(request.slot, len(request.blocks), blocks))
            request.append_blocks(blocks)
        return True

    def trim_windows(self, plan: Plan) -> bool:
        """Free what sliding windows will not need after this step. Returns whether there was anything to trim."""
        return False

    def cache_full_blocks(self, request: Request, plan: Plan) -> None:
        """Add the request's full blocks to the prefix cache. They are never written again."""
        held, end = request.prefix or self.tree.root, request.num_written_tokens // BLOCK_SIZE
        start = held.end
        if end <= start or request.is_private or not self.prefix_caching:
            return
        match = local = self.tree.match(request.tokens, end, held)
        if match.node.is_offloaded:
            local = self.tree.on_device(match)
        if local.num_blocks > start:  # another request computed them first, so this one gives up its copies
            held = self.tree.hold(local, held)
            self.device.free(request.blocks[start : local.num_blocks])
            request.blocks[: local.num_blocks] = blocks_through(held)
            plan.table_writes.append(BlockTableWrite(request.slot, start, request.blocks[start:]))
        if match is not local and (tier := self.device.host_tier):  # and host memory gives up its own
            nodes = tier.claim(match)
            tier.restore(nodes, request.blocks[local.num_blocks : match.num_blocks], copy=False)
            held = nodes[-1]
        request.prefix = self.tree.extend(held, request.tokens, request.blocks[match.num_blocks : end])

    def preempt(self, request: Request, plan: Plan, *, swap: bool) -> None:
        """Free the request's device blocks, after a swap-out if one is asked for and the swap space has room."""
        count = blocks_for(request.num_computed_tokens)
        if swap and count and self._footprint.decoding_pages(count * BLOCK_SIZE) <= self.host.num_free:
            other_pages = self._swapped_beside(count)
            self.swapped[request.id] = self.host.allocate(count, other_pages)
            self._copy(plan, BlockCopy(True, request.blocks[:count], self.swapped[request.id]), other_pages)
            plan.step.swaps += 1
        request.is_private = False  # it will look for its own blocks when it resumes
        self._free_device_blocks(request, plan)

    def free(self, request: Request, plan: Plan) -> None:
        if request.blocks:
            self._free_device_blocks(request, plan)
        elif saved := self.swapped.pop(request.id, None):
            self.host.free(saved, self._swapped_beside(len(saved)))

    def _free_device_blocks(self, request: Request, plan: Plan) -> None:
        num_cached = request.num_written_tokens // BLOCK_SIZE if self.prefix_caching else 0
        if request.is_private:
            self.tree.add_private(request.blocks[:num_cached])
        else:
            self.cache_full_blocks(request, plan)
            self.tree.release(request.prefix or self.tree.root)
        self.device.free(request.blocks[num_cached:])
        request.blocks, request.prefix, request.num_allocated_tokens = array("i"), None, 0

    def _swapped_beside(self, num_blocks: int) -> int:
        """The pages of a swapped sequence's windows and states."""
        return self._footprint.decoding_pages(num_blocks * BLOCK_SIZE) - num_blocks * self.host.full_pages

    def _copy(self, plan: Plan, copy: BlockCopy, other_pages: int) -> None:
        if copy.host_blocks:
            self.copies.append(copy)
            pages = len(copy.host_blocks) * self.host.full_pages + other_pages
            plan.step.swapped_bytes += pages * self._block_bytes // self.host.block_pages
