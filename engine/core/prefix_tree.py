"""The prefix cache's index: a radix tree whose nodes are runs of full KV blocks, as in SGLang.

One comparison matches a whole run, so a sequence costs the nodes on its path, however long it is.
"""

from array import array
from collections import OrderedDict
from typing import TypeAlias

from msgspec import Struct

from cbench.engine.core.config import BLOCK_SIZE

Ids: TypeAlias = "array[int]"  # of tokens or of blocks
_BLOCK_BYTES = BLOCK_SIZE * array("i").itemsize
_MAX_GROWN_BLOCKS = 1024  # of a node that grows backwards, which moves all its tokens each time


class Node:
    """Whoever holds a node holds all of it, and all of its ancestors."""

    __slots__ = ("blocks", "end", "holders", "is_offloaded", "num_children", "parent", "start", "text")

    def __init__(self, parent: "Node | None", text: bytearray, blocks: Ids, holders: int) -> None:
        self.parent, self.text, self.blocks, self.holders = parent, text, blocks, holders  # the text is its tokens
        self.start: int = parent.end if parent else 0  # the number of blocks before it
        self.end: int = self.start + len(blocks)
        self.num_children = 0
        self.is_offloaded = False  # its blocks are then in host memory


class Checkpoint(Node):
    """A hybrid model's state after a prefix. It has no blocks, and waits for eviction among the tree's nodes."""

    __slots__ = ("is_shared", "last_block", "pages")

    def __init__(self, end: int, last_block: int, pages: int) -> None:
        super().__init__(None, bytearray(), array("i"), holders=0)
        self.end, self.last_block, self.pages = end, last_block, pages  # `end` is the prefix's number of blocks
        self.is_shared = False  # a request has resumed here, so the next one is not that session's next turn


class Match(Struct, gc=False):
    """The longest cached prefix of a sequence. It may end inside its last node, and holds until the tree changes."""

    node: Node
    num_blocks: int


class PrefixTree:
    def __init__(self, max_chunk: int = 1) -> None:
        """It matches and evicts whole chunks, which double in size along a sequence from one block to `max_chunk`."""
        self._max_chunk = max_chunk
        self.root = Node(None, bytearray(), array("i"), holders=1)
        self.no_match = Match(self.root, 0)
        self.num_evictable = 0  # blocks
        # By parent and first chunk. Kept in the nodes, it would form cycles, and hold a finished simulation's memory.
        self._nodes: dict[tuple[Node, bytes], Node] = {}
        # Nodes that nobody holds, least recently used first. A node comes before its parent, so the first is a leaf.
        self.evictable: OrderedDict[Node, None] = OrderedDict()

    def match(self, tokens: Ids, max_blocks: int, held: Node | None = None) -> Match:
        """`max_blocks` ends a chunk. `held` is a node that is known to be on the path."""
        node = held or self.root
        depth = node.end
        while depth == node.end < max_blocks and node.num_children:
            text = memoryview(tokens)[depth * BLOCK_SIZE : max_blocks * BLOCK_SIZE].cast("B")
            if (child := self._nodes.get(self._key(node, text))) is None:
                break
            node, wanted = child, text[: len(child.text)]
            if node.text.startswith(wanted):
                depth += len(wanted) // _BLOCK_BYTES
            else:
                depth = self.whole_chunks(depth + _common_blocks(node.text, wanted))
        return Match(node, depth)

    def on_device(self, match: Match) -> Match:
        """The part of a match that is not offloaded."""
        node = match.node
        while node.is_offloaded and node.parent:
            node = node.parent
        return match if node is match.node else Match(node, node.end)

    def num_evictable_in(self, match: Match) -> int:
        """Its blocks that nobody holds, with those in host memory."""
        node = match.node
        while not node.holders and node.parent:
            node = node.parent
        return max(match.num_blocks - node.end, 0)

    def hold(self, match: Match, held: Node | None = None) -> Node:
        """Keep the matched blocks from eviction. Returns the last node, which `release` takes."""
        last = node = self.whole_node(match)
        while node is not held and node.parent:
            if not node.holders:
                self.evictable.pop(node, None)
                self.num_evictable -= len(node.blocks)
            node.holders += 1
            node = node.parent
        return last

    def whole_node(self, match: Match) -> Node:
        """The node that ends where the match does."""
        return match.node if match.num_blocks == match.node.end else self._split(match.node, match.num_blocks)

    def extend(self, held: Node, tokens: Ids, blocks: Ids) -> Node:
        """Add the blocks that follow a held node, and hold them too. The tree must not have the first of them."""
        if not blocks:
            return held
        start = held.end * BLOCK_SIZE
        text = memoryview(tokens)[start : start + len(blocks) * BLOCK_SIZE]
        if held.num_children or held.holders > 1 or held is self.root:
            node = Node(held, bytearray(text), blocks, holders=1)
            self._nodes[self._key(held, node.text)] = node
            held.num_children += 1
            return node
        held.text += text  # so a session stays one node, however many turns it has
        held.blocks += blocks
        held.end += len(blocks)
        return held

    def release(self, node: Node) -> None:
        while node.parent:
            node.holders -= 1
            if not node.holders:
                self.evictable[node] = None
                self.num_evictable += len(node.blocks)
            node = node.parent

    def add_private(self, blocks: Ids) -> None:
        """Blocks that nobody will look for. They wait their turn to be evicted, as they would in a real cache."""
        if blocks:
            self.evictable[Node(None, bytearray(), blocks, holders=0)] = None
            self.num_evictable += len(blocks)

    def evict(self, count: int) -> Ids:
        """The least recently used blocks. A sequence loses its tail before the prefix that the tail depends on."""
        evicted = self.drop(self.evictable, count)
        self.num_evictable -= len(evicted)
        return evicted

    def drop(self, order: OrderedDict[Node, None], count: int) -> Ids:
        """Take so many blocks out of the tree, from the first nodes of one tier's order of eviction."""
        evicted = self.root.blocks[:]  # none yet
        while count > 0:
            node = next(iter(order))
            kept = len(node.blocks) - count
            if kept > 0 and self._max_chunk > 1:
                kept = self.whole_chunks(node.start + kept) - node.start
            if kept > 0:
                evicted += node.blocks[kept:]
                del node.blocks[kept:], node.text[kept * _BLOCK_BYTES :]
                node.end = node.start + kept
                break
            evicted += node.blocks
            count -= len(node.blocks)
            del order[node]
            if node.parent:
                del self._nodes[self._key(node.parent, node.text)]
                node.parent.num_children -= 1
        return evicted

    def hand_over(self, node: Node, host_blocks: Ids, latest: Node | None) -> tuple[Node, Ids]:
        """Put host blocks in place of the last ones of the oldest node. Returns the offloaded node, and the old blocks.

        A long node is evicted bit by bit. If the `latest` node to be offloaded is its tail, that grows backwards.
        """
        kept = len(node.blocks) - len(host_blocks)
        on_device = node.blocks[kept:]
        self.num_evictable -= len(host_blocks)
        can_grow = latest and latest.parent is node and len(latest.blocks) < _MAX_GROWN_BLOCKS
        if latest and can_grow and node.parent and node.num_children == 1:
            del self._nodes[self._key(node, latest.text)]
            latest.text[:0], latest.blocks[:0] = node.text[kept * _BLOCK_BYTES :], host_blocks
            latest.start = node.end = node.start + kept
            if kept:
                del node.blocks[kept:], node.text[kept * _BLOCK_BYTES :]
            else:
                del self.evictable[node]
                latest.parent = node.parent
            self._nodes[self._key(node if kept else node.parent, latest.text)] = latest
            return latest, on_device
        if not node.parent and kept:
            del node.blocks[kept:]
            node = Node(None, bytearray(), host_blocks, holders=0)
        else:
            del self.evictable[node]
            if kept:
                self.evictable[head := self._split(node, node.start + kept)] = None
                self.evictable.move_to_end(head, last=False)
        node.blocks, node.is_offloaded = host_blocks[:], True
        return node, on_device

    def whole_chunks(self, num_blocks: int) -> int:
        """How many of a sequence's first blocks make up whole chunks."""
        size = self._max_chunk
        return num_blocks // size * size if num_blocks >= size else 1 << num_blocks.bit_length() >> 1

    def _key(self, parent: Node, text: bytearray | memoryview) -> tuple[Node, bytes]:
        return parent, bytes(text[: _BLOCK_BYTES * min(parent.end or 1, self._max_chunk)])

    def _split(self, node: Node, num_blocks: int) -> Node:
        """Returns the new first part. The rest stays the node that its holders and the eviction order know."""
        count, parent = num_blocks - node.start, node.parent or self.root
        head = Node(parent, node.text[: count * _BLOCK_BYTES], node.blocks[:count], node.holders)
        del node.text[: count * _BLOCK_BYTES], node.blocks[:count]
        node.parent, node.start, head.num_children, head.is_offloaded = head, num_blocks, 1, node.is_offloaded
        self._nodes[self._key(parent, head.text)], self._nodes[self._key(head, node.text)] = head, node
        return head


def forget_checkpoints(checkpoints: dict[int, Checkpoint], blocks: Ids) -> Ids:
    """Of blocks that have left the tree, which it returns. A checkpoint keeps its room until its own eviction."""
    for block in filter(checkpoints.__contains__, blocks if checkpoints else ()):
        del checkpoints[block]
    return blocks


def blocks_through(node: Node) -> Ids:
    """The blocks from the root to the end of the node."""
    runs, blocks = [], array("i")
    while node.parent:
        runs.append(node.blocks)
        node = node.parent
    for run in reversed(runs):
        blocks += run
    return blocks


def _common_blocks(cached: bytearray, wanted: memoryview) -> int:
    """The first block is known to match, and some later one not to."""
    same, different = 1, len(wanted) // _BLOCK_BYTES
    while different - same > 1:
        middle = (same + different) // 2
        if cached.startswith(wanted[same * _BLOCK_BYTES : middle * _BLOCK_BYTES], same * _BLOCK_BYTES):
            same = middle
        else:
            different = middle
    return same
