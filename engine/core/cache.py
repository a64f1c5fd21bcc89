"""Which request holds which KV blocks, on the device and in swap space."""

from hashlib import blake2b

from cbench.engine.core.blocks import BlockPool
from cbench.engine.core.options import BLOCK_TOKENS, Limits, blocks_for
from cbench.engine.core.plan import Copy, Plan, TableWrite
from cbench.engine.core.request import Request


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
            for index in range((len(request.tokens) - 1) // BLOCK_TOKENS):
                if (block := self.device.find(_block_key(request, index))) is None:
                    break
                hits.append(block)
        return hits

    def resume_point(self, request: Request, hits: list[int]) -> int:
        """The first position that the request would have to compute if it were admitted now."""
        return max(len(hits) * BLOCK_TOKENS, request.planned if request.id in self.swapped else 0)

    def shortfall(self, hits: list[int], tokens: int) -> int:
        """Blocks that must be freed before a sequence of `tokens` that starts with `hits` fits."""
        return max(blocks_for(tokens) - len(hits) - self.device.free_beside(hits), 0)

    def admit(self, request: Request, hits: list[int], tokens: int, plan: Plan) -> None:
        request.planned = self.resume_point(request, hits)
        request.sealed = len(hits) * BLOCK_TOKENS
        self.device.share(hits)
        self._extend(request, hits + self.device.allocate(blocks_for(tokens) - len(hits)), plan)
        if saved := self.swapped.pop(request.id, None):
            self._copy(plan, Copy(False, request.blocks[len(hits) : len(saved)], saved[len(hits) :]))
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
        full = computed // BLOCK_TOKENS
        if self._share_prefixes:
            for index in range(request.sealed // BLOCK_TOKENS, full):
                self.device.publish(request.blocks[index], _block_key(request, index))
        request.sealed = full * BLOCK_TOKENS

    def swap_out(self, request: Request, plan: Plan) -> bool:
        count = blocks_for(request.planned)
        if not 0 < count <= self.host.free:
            return False
        self.swapped[request.id] = self.host.allocate(count)
        self._copy(plan, Copy(True, request.blocks[:count], self.swapped[request.id]))
        return True

    def release(self, request: Request, *, keep_swapped: bool = False) -> None:
        self.device.release(request.blocks)
        request.blocks, request.writable = [], 0
        if not keep_swapped:
            self.host.release(self.swapped.pop(request.id, ()))

    def _extend(self, request: Request, blocks: list[int], plan: Plan) -> None:
        plan.table_writes.append(TableWrite(request.slot, len(request.blocks), blocks))
        request.blocks += blocks
        request.writable = min(len(request.blocks) * BLOCK_TOKENS, request.final_len - 1)

    def _copy(self, plan: Plan, copy: Copy) -> None:
        if copy.host_blocks:
            plan.copies.append(copy)
            plan.step.swapped_bytes += len(copy.host_blocks) * self._block_bytes


def _block_key(request: Request, index: int) -> bytes:
    """A digest of every token up to the block's end. Keys are asked for in order, so each extends the chain."""
    keys = request.block_keys
    if index == len(keys):
        block = request.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS].tobytes()
        keys.append(blake2b(keys[-1] + block if keys else block, digest_size=16).digest())
    return keys[index]
