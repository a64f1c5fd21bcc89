"""The paged KV cache: a block pool with prefix caching, and each request's blocks on the device and in swap space."""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

from cbench.engine.core.config import BLOCK_SIZE, Limits, blocks_for
from cbench.engine.core.outputs import BlockCopy, BlockTableWrite, Plan
from cbench.engine.core.request import Request


class BlockPool:
    """A free block keeps its content, and can be found by its key, until it is handed out again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.evictions = 0
        self._references = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # next to be handed out first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def free_beside(self, blocks: Sequence[int]) -> int:
        """How many would be free after sharing `blocks`."""
        return len(self._free) - sum(block in self._free for block in blocks)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
            if (key := self._key_of.pop(block, None)) is not None:
                del self._block_of[key]
                self.evictions += 1
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._free.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a sequence's tail is evicted before the prefix that it depends on.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                self._free[block] = None
                if block not in self._key_of:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)


class KVCache:
    """Keeps the books. Whatever the executor has to do about them is written into the plan."""

    def __init__(self, limits: Limits, *, share_prefixes: bool) -> None:
        self.device = BlockPool(limits.kv_blocks)
        self.host = BlockPool(limits.swap_blocks)
        self.swapped: dict[int, list[int]] = {}  # request id -> its host blocks
        self._share_prefixes = share_prefixes
        self._block_bytes = limits.block_bytes

    def find_prefix(self, request: Request) -> list[int]:
        """Cached blocks that the request starts with. Its last token is left out: that must run, to give logits."""
        hits: list[int] = []
        if self._share_prefixes:
            for index in range((len(request.tokens) - 1) // BLOCK_SIZE):
                if (block := self.device.find(_block_key(request, index))) is None:
                    break
                hits.append(block)
        return hits

    def resume_point(self, request: Request, hits: list[int]) -> int:
        """The first position that the request would have to compute if it were admitted now."""
        return max(len(hits) * BLOCK_SIZE, request.planned if request.id in self.swapped else 0)

    def shortfall(self, hits: list[int], tokens: int) -> int:
        """Blocks that must be freed before a sequence of `tokens` that starts with `hits` fits."""
        return max(blocks_for(tokens) - len(hits) - self.device.free_beside(hits), 0)

    def admit(self, request: Request, hits: list[int], tokens: int, plan: Plan) -> None:
        request.planned = self.resume_point(request, hits)
        request.sealed = len(hits) * BLOCK_SIZE
        self.device.share(hits)
        self._extend(request, hits + self.device.allocate(blocks_for(tokens) - len(hits)), plan)
        if saved := self.swapped.pop(request.id, None):
            self._copy(plan, BlockCopy(False, request.blocks[len(hits) : len(saved)], saved[len(hits) :]))
            self.host.release(saved)

    def grow(self, request: Request, tokens: int, plan: Plan) -> bool:
        """Give the request room for `tokens` in all, if free blocks suffice."""
        missing = blocks_for(tokens) - len(request.blocks)
        if missing > self.device.free:
            return False
        if missing > 0:
            self._extend(request, self.device.allocate(missing), plan)
        return True

    def seal(self, request: Request, computed: int) -> None:
        """Offer the request's full blocks to later requests. They are never written again."""
        full = computed // BLOCK_SIZE
        if self._share_prefixes:
            for index in range(request.sealed // BLOCK_SIZE, full):
                self.device.publish(request.blocks[index], _block_key(request, index))
        request.sealed = full * BLOCK_SIZE

    def swap_out(self, request: Request, plan: Plan) -> bool:
        count = blocks_for(request.planned)
        if not 0 < count <= self.host.free:
            return False
        self.swapped[request.id] = self.host.allocate(count)
        self._copy(plan, BlockCopy(True, request.blocks[:count], self.swapped[request.id]))
        return True

    def release(self, request: Request, *, keep_swapped: bool = False) -> None:
        self.device.release(request.blocks)
        request.blocks, request.writable = [], 0
        if not keep_swapped:
            self.host.release(self.swapped.pop(request.id, ()))

    def _extend(self, request: Request, blocks: list[int], plan: Plan) -> None:
        plan.table_writes.append(BlockTableWrite(request.slot, len(request.blocks), blocks))
        request.blocks += blocks
        request.writable = min(len(request.blocks) * BLOCK_SIZE, request.final_len - 1)

    def _copy(self, plan: Plan, copy: BlockCopy) -> None:
        if copy.host_blocks:
            plan.copies.append(copy)
            plan.step.swapped_bytes += len(copy.host_blocks) * self._block_bytes


def _block_key(request: Request, index: int) -> bytes:
    """A digest of every token up to the block's end. Keys are asked for in order, so each extends the chain."""
    keys = request.block_keys
    if index == len(keys):
        block = request.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE].tobytes()
        keys.append(blake2b(keys[-1] + block if keys else block, digest_size=16).digest())
    return keys[index]
