import random
from array import array
from collections import OrderedDict
from itertools import count

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.prefix_tree import PrefixTree, blocks_through
from tests.support.checking import nodes_of


def tokens_of(letters):
    """A block for each letter. Two blocks differ only in their last token."""
    return array("i", [token for letter in letters for token in [0] * (BLOCK_SIZE - 1) + [ord(letter)]])


def add(tree, letters, new_blocks):
    match = tree.match(tokens_of(letters), len(letters))
    blocks = array("i", [next(new_blocks) for _ in letters[match.num_blocks :]])
    return match.num_blocks, tree.extend(tree.hold(match), tokens_of(letters), blocks)


def test_it_finds_and_evicts_what_a_table_of_single_blocks_would():
    for seed in range(30):
        rng, tree, new_blocks, held = random.Random(seed), PrefixTree(), count(), []
        table, evictable = {}, OrderedDict()  # by the text up to the end of each block
        for _ in range(200):
            if rng.random() < 0.5:
                letters = rng.choice([*table, ""]) + "".join(rng.choices("ab", k=rng.randint(1, 6)))
                prefixes = [letters[: end + 1] for end in range(len(letters))]
                num_hits, node = add(tree, letters, new_blocks)
                assert num_hits == sum(prefix in table for prefix in prefixes)
                for prefix, block in zip(prefixes, blocks_through(node), strict=True):
                    assert table.setdefault(prefix, block) == block
                    evictable.pop(prefix, None)
                held.append((node, prefixes))
            elif held and rng.random() < 0.8:
                node, prefixes = held.pop(rng.randrange(len(held)))
                tree.release(node)
                evictable.update((p, None) for p in reversed(prefixes) if all(p not in other for _, other in held))
            else:
                oldest = [evictable.popitem(last=False)[0] for _ in range(rng.randint(0, len(evictable)))]
                assert sorted(tree.evict(len(oldest))) == sorted(map(table.pop, oldest))
            assert tree.num_evictable == len(evictable)


def test_a_session_stays_one_node_beside_its_shared_prefix():
    tree, new_blocks = PrefixTree(), count()
    for turn in range(1, 40):
        for session in "ab":
            tree.release(add(tree, "system" + session * turn, new_blocks)[1])
    assert sorted(len(node.blocks) for node in nodes_of(tree)) == [6, 39, 39]


def test_a_tree_of_chunks_matches_and_evicts_only_whole_ones():
    tree, new_blocks = PrefixTree(max_chunk=4), count()
    assert list(map(tree.whole_chunks, range(10))) == [0, 1, 2, 2, 4, 4, 4, 4, 8, 8]
    tree.release(add(tree, "abcdefghijkl", new_blocks)[1])
    num_hits, node = add(tree, "abcdefgX", new_blocks)
    tree.release(node)
    assert (num_hits, tree.num_evictable, sorted(tree.evict(1))) == (4, 16, [8, 9, 10, 11])
    assert [tree.match(tokens_of(text), len(text)).num_blocks for text in ("abcdefghijkl", "abcdefgX", "abcX")] == [
        8,
        8,
        2,
    ]
