"""The paged KV cache: a block pool with prefix caching, and each request's blocks on the device and in swap space."""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

from cbench.engine.core.config import BLOCK_SIZE, Limits, blocks_for
from cbench.engine.core.outputs import BlockCopy, BlockTableWrite, Plan
from cbench.engine.core.request import Request


class BlockPool:
    """KV blocks. A freed block that is cached can be found by its hash until it is evicted, least recently used first.

    Only hashed blocks can be shared, so only they have reference counts.
    """

    def __init__(self, size: int) -> None:
        self.size = self.num_free = size
        self.evictions = 0
        self._num_touched = 0  # blocks from here on have never been allocated
        self._empty: list[int] = []  # a stack of free blocks that cache nothing
        # In order of eviction. A hashed block maps to None. A request's private blocks are one entry, a stack.
        self._evictable: OrderedDict[int, list[int] | None] = OrderedDict()
        self._ref_counts: dict[int, int] = {}
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    def allocate(self, count: int) -> list[int]:
        self.num_free -= count
        blocks = _pop(self._empty, count) if self._empty else []
        if len(blocks) < count and self._num_touched < self.size:
            first, self._num_touched = self._num_touched, min(self._num_touched + count - len(blocks), self.size)
            blocks += range(first, self._num_touched)
        self.evictions += count - len(blocks)
        evictable = self._evictable
        while len(blocks) < count:
            block = next(iter(evictable))
            private = evictable[block]
            if private is None:
                del self._block_by_hash[self._hash_by_block.pop(block)], self._ref_counts[block]
                blocks.append(block)
            else:
                blocks += _pop(private, count - len(blocks))
            if not private:
                del evictable[block]
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if not self._ref_counts[block]:
                del self._evictable[block]
                self.num_free -= 1
            self._ref_counts[block] += 1

    def num_free_after_sharing(self, blocks: Sequence[int]) -> int:
        return self.num_free - sum(map(self._evictable.__contains__, blocks))

    def free(self, blocks: list[int], num_shareable: int = 0, num_cached: int = 0) -> None:
        """Free a sequence's blocks from its tail, so that the tail is evicted before the prefix that it depends on.

        The first `num_shareable` may be hashed. The others up to `num_cached` are private: cached, but with no hash.
        """
        self.num_free += len(blocks)
        self._empty += reversed(blocks[num_cached:])
        if num_cached > num_shareable:
            self._evictable[blocks[num_shareable]] = blocks[num_shareable:num_cached]
        ref_counts = self._ref_counts
        for block in reversed(blocks[:num_shareable]):
            if block not in ref_counts:  # another block already had its hash
                self._empty.append(block)
                continue
            ref_counts[block] -= 1
            if ref_counts[block]:
                self.num_free -= 1
            else:
                self._evictable[block] = None

    def cache_block(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
            self._ref_counts[block] = 1

    def get_cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)


class KVCacheManager:
    """Assigns blocks to requests. What the executor must do about it is written into the plan."""

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.device = BlockPool(limits.kv_blocks)
        self.host = BlockPool(limits.swap_blocks)
        self.swapped: dict[int, list[int]] = {}  # request id -> its host blocks
        self._prefix_caching = prefix_caching
        self._block_bytes = limits.block_bytes

    def get_computed_blocks(self, request: Request) -> list[int]:
        """The request's prefix cache hits. Its last token is left out, because that must run to give logits."""
        hits: list[int] = []
        if self._prefix_caching and request.max_shared_tokens >= BLOCK_SIZE:
            for index in range(min(len(request.tokens) - 1, request.max_shared_tokens) // BLOCK_SIZE):
                block = self.device.get_cached_block(_block_hash(request, index))
                if block is None:
                    break
                hits.append(block)
        return hits

    def resume_position(self, request: Request, hits: list[int]) -> int:
        """The first position that the request would have to compute if it were admitted now."""
        cached = len(hits) * BLOCK_SIZE
        return max(cached, request.num_computed_tokens) if request.id in self.swapped else cached

    def num_missing_blocks(self, hits: list[int], num_tokens: int) -> int:
        """Blocks that must be freed before a sequence that starts with `hits` fits. Zero or less if it fits."""
        num_free = self.device.num_free_after_sharing(hits) if hits else self.device.num_free
        return blocks_for(num_tokens) - len(hits) - num_free

    def admit(self, request: Request, hits: list[int], num_tokens: int, plan: Plan) -> None:
        request.num_computed_tokens = self.resume_position(request, hits)
        request.num_hashed_tokens = len(hits) * BLOCK_SIZE
        self.device.share(hits)
        blocks = hits + self.device.allocate(blocks_for(num_tokens) - len(hits))
        plan.table_writes.append(BlockTableWrite(request.slot, 0, blocks))
        append_blocks(request, blocks)
        saved = self.swapped.pop(request.id, None)
        if saved:
            self._copy(plan, BlockCopy(False, request.blocks[len(hits) : len(saved)], saved[len(hits) :]))
            self.host.free(saved)

    def allocate_slots(self, request: Request, num_tokens: int, plan: Plan) -> bool:
        """Give the request room for `num_tokens` in all, if there are enough free blocks."""
        missing = blocks_for(num_tokens) - len(request.blocks)
        if missing > self.device.num_free:
            return False
        if missing > 0:
            blocks = self.device.allocate(missing)
            plan.table_writes.append(BlockTableWrite(request.slot, len(request.blocks), blocks))
            append_blocks(request, blocks)
        return True

    def cache_full_blocks(self, request: Request, num_computed_tokens: int) -> None:
        """Add the request's full blocks to the prefix cache. They are never written again."""
        start, request.num_hashed_tokens = request.num_hashed_tokens, num_computed_tokens // BLOCK_SIZE * BLOCK_SIZE
        if self._prefix_caching and start + BLOCK_SIZE <= request.max_shared_tokens:
            for index in range(start // BLOCK_SIZE, min(num_computed_tokens, request.max_shared_tokens) // BLOCK_SIZE):
                self.device.cache_block(request.blocks[index], _block_hash(request, index))

    def preempt(self, request: Request, plan: Plan, *, swap: bool) -> None:
        """Free the request's device blocks, after a swap-out if one is asked for and the swap space has room."""
        count = blocks_for(request.num_computed_tokens)
        if swap and 0 < count <= self.host.num_free:
            self.swapped[request.id] = self.host.allocate(count)
            self._copy(plan, BlockCopy(True, request.blocks[:count], self.swapped[request.id]))
            plan.step.swaps += 1
        # It will look for its own blocks when it resumes, so the private ones need hashes after all.
        num_full_tokens = request.num_hashed_tokens
        request.num_hashed_tokens = min(num_full_tokens, request.max_shared_tokens // BLOCK_SIZE * BLOCK_SIZE)
        request.max_shared_tokens = request.max_total_tokens
        self.cache_full_blocks(request, num_full_tokens)
        self._free_device_blocks(request)

    def free(self, request: Request) -> None:
        self._free_device_blocks(request)
        if request.id in self.swapped:
            self.host.free(self.swapped.pop(request.id))

    def _free_device_blocks(self, request: Request) -> None:
        if request.blocks:
            num_cached = request.num_hashed_tokens // BLOCK_SIZE if self._prefix_caching else 0
            self.device.free(request.blocks, min(num_cached, request.max_shared_tokens // BLOCK_SIZE), num_cached)
            request.blocks, request.num_allocated_tokens = [], 0

    def _copy(self, plan: Plan, copy: BlockCopy) -> None:
        if copy.host_blocks:
            plan.copies.append(copy)
            plan.step.swapped_bytes += len(copy.host_blocks) * self._block_bytes


def append_blocks(request: Request, blocks: list[int]) -> None:
    request.blocks += blocks
    capacity, needed = len(request.blocks) * BLOCK_SIZE, request.max_total_tokens - 1
    request.num_allocated_tokens = capacity if capacity < needed else needed


def _pop(stack: list[int], count: int) -> list[int]:
    taken = stack[: -count - 1 : -1]
    del stack[len(stack) - len(taken) :]
    return taken


def _block_hash(request: Request, index: int) -> bytes:
    """A hash of every token up to the block's end. Hashes are asked for in order, so each extends the chain."""
    hashes = request.block_hashes
    if index == len(hashes):
        block = request.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE].tobytes()
        hashes.append(blake2b(hashes[-1] + block if hashes else block, digest_size=16).digest())
    return hashes[index]
