"""The numbers of the KV blocks in one kind of memory."""

from array import array

from cbench.engine.core.prefix_tree import Ids

_MAX_KEPT_NUMBERS = 1 << 22
_NUMBERS = array("i")  # each at its own index. Copying them is far quicker than counting them for each simulation


def _numbers(start: int, end: int) -> Ids:
    if end > _MAX_KEPT_NUMBERS:
        return array("i", range(start, end))
    _NUMBERS.extend(range(len(_NUMBERS), end))
    return _NUMBERS[start:end]


class BlockIds:
    """It hands out the numbers that came back before any new one, so memory that is not needed is never touched."""

    def __init__(self, first: int = 0) -> None:
        self.unused = array("i")  # a stack
        self.next_new = first

    def take(self, count: int) -> Ids:
        kept = len(self.unused) - count
        if kept < 0:
            self.unused += _numbers(self.next_new, self.next_new - kept)
            self.next_new, kept = self.next_new - kept, 0
        blocks = self.unused[kept:]
        del self.unused[kept:]
        return blocks

    def give_back(self, blocks: Ids) -> None:
        self.unused += blocks
