"""The KV cache's second tier: host memory, which keeps the prefixes that the device evicts.

Both tiers share one prefix tree, and a block is in one tier at a time. A sequence loses its tail first, so on any path
from the root the device's nodes come before the host's.
"""

from collections import OrderedDict

from cbench.engine.core.block_ids import BlockIds
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import BlockCopy
from cbench.engine.core.prefix_tree import Checkpoint, Ids, Match, Node, PrefixTree, forget_checkpoints


class HostTier:
    """Room is counted in the footprint's pages, as on the device."""

    def __init__(
        self, limits: Limits, tree: PrefixTree, checkpoints: dict[int, Checkpoint], copies: list[BlockCopy]
    ) -> None:
        footprint = limits.footprint
        self.size = self.num_empty = limits.offload_blocks * footprint.block_pages
        self.evictable: OrderedDict[Node, None] = OrderedDict()  # the oldest first, and a node before its parent
        # Its blocks follow the swap space's. Checkpoints are found by their last block, so those must not share an id.
        taken = limits.swap_blocks + (0 if footprint.is_uniform else limits.kv_blocks)
        self.ids = BlockIds(first=taken * footprint.block_pages // footprint.full_pages)
        self._tree, self._checkpoints, self._copies, self._full_pages = tree, checkpoints, copies, footprint.full_pages

    def offload(self, count: int) -> Ids:
        """Move so many of the device's least recently used blocks here. Returns the blocks that the device gains."""
        tree, freed = self._tree, self._tree.root.blocks[:]
        while len(freed) < count:
            node = next(iter(tree.evictable))
            wanted = min(count - len(freed), len(node.blocks))
            self._make_room(wanted * self._full_pages)
            if lost := max(wanted - self.num_empty // self._full_pages, 0):  # it is larger than the whole tier
                freed += forget_checkpoints(self._checkpoints, tree.evict(lost))
            if wanted > lost:
                freed += self._store(node, wanted - lost)
        return freed

    def offload_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """If there is room for it."""
        self._make_room(checkpoint.pages if checkpoint.pages <= self.size else 0)
        if checkpoint.pages > self.num_empty or self._checkpoints.get(checkpoint.last_block) is not checkpoint:
            return False
        self.num_empty -= checkpoint.pages
        self.evictable[checkpoint], checkpoint.is_offloaded = None, True
        return True

    def claim(self, match: Match) -> list[Node]:
        """The match's offloaded nodes, from the root down. Nothing evicts them until `restore` has had them."""
        nodes, node = [], self._tree.whole_node(match)
        while node.is_offloaded and node.parent:
            self.evictable.pop(node, None)
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def restore(self, nodes: list[Node], blocks: Ids, *, copy: bool) -> None:
        """Give claimed nodes these device blocks and one holder. Without `copy`, the blocks have been recomputed."""
        first = nodes[0].start
        for node in nodes:
            on_host, node.blocks = node.blocks, blocks[node.start - first : node.end - first]
            node.is_offloaded, node.holders = False, 1
            self._rename(on_host, node.blocks)
            self._free(on_host)
            if copy:
                self._copies.append(BlockCopy(False, node.blocks[:], on_host))

    def _store(self, node: Node, count: int) -> Ids:
        """The last blocks of the device's oldest node."""
        tree, on_host = self._tree, self.ids.take(count)
        self.num_empty -= count * self._full_pages
        tail, on_device = tree.hand_over(node, on_host, next(reversed(self.evictable), None))
        self.evictable[tail] = None
        self._rename(on_device, on_host)
        self._copies.append(BlockCopy(True, on_device, on_host[:]))
        return on_device

    def _make_room(self, pages: int) -> None:
        while self.num_empty < pages and self.evictable:
            oldest = next(iter(self.evictable))
            if isinstance(oldest, Checkpoint):
                del self.evictable[oldest]
                self.num_empty += oldest.pages
                if self._checkpoints.get(oldest.last_block) is oldest:
                    del self._checkpoints[oldest.last_block]
            else:
                count = min(-((self.num_empty - pages) // self._full_pages), len(oldest.blocks))
                self._free(forget_checkpoints(self._checkpoints, self._tree.drop(self.evictable, count)))

    def _free(self, blocks: Ids) -> None:
        self.ids.give_back(blocks)
        self.num_empty += len(blocks) * self._full_pages

    def _rename(self, old: Ids, new: Ids) -> None:
        """A checkpoint follows its prefix's last block to the other tier."""
        for block in filter(self._checkpoints.__contains__, old if self._checkpoints else ()):
            checkpoint = self._checkpoints.pop(block)
            checkpoint.last_block = new[old.index(block)]
            self._checkpoints[checkpoint.last_block] = checkpoint
