"""A pool of reference-counted KV blocks, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence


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
