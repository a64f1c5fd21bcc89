"""Speculative decoding by prompt lookup: draft tokens come from the n-grams of the request's own text."""

from array import array
from collections.abc import Sequence
from itertools import cycle, islice

NGRAM_SIZES = (4, 3, 2)


def propose(tokens: "array[int]", count: int) -> list[int]:
    """The tokens that followed the latest earlier occurrence of the text's last n-gram, if there is one."""
    text, width = tokens.tobytes(), tokens.itemsize
    for size in NGRAM_SIZES:
        ngram = text[-size * width :]
        found = text.rfind(ngram, 0, len(text) - width)
        while found > 0 and found % width:  # a match that straddles tokens
            found = text.rfind(ngram, 0, found + len(ngram) - 1)
        if found >= 0:
            after = found // width + size
            return list(islice(cycle(tokens[after : after + count]), count))
    return []


def accept(draft: Sequence[int], sampled: list[int], stop_ids: frozenset[int]) -> list[int]:
    """The sampled tokens up to the first that differs from the draft.

    Sampling noise depends only on the position, so these are the tokens of a run without speculation.
    """
    for index, token in enumerate(draft):
        if sampled[index] != token or token in stop_ids:
            return sampled[: index + 1]
    return sampled
