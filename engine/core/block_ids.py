"""The numbers of the KV blocks in one kind of memory."""

from array import array

from cbench.engine.core.prefix_tree import Ids


class BlockIds:
    """It hands out the numbers that came back before any new one, so memory that is not needed is never touched."""

    def __init__(self, first: int = 0) -> None:
        self.unused = array("i")  # a stack
        self.next_new = first

    def take(self, count: int) -> Ids:
        kept = len(self.unused) - count
        if kept < 0:
            self.unused.extend(range(self.next_new, self.next_new - kept))
            self.next_new, kept = self.next_new - kept, 0
        blocks = self.unused[kept:]
        del self.unused[kept:]
        return blocks

    def give_back(self, blocks: Ids) -> None:
        self.unused += blocks
