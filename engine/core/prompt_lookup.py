"""Guesses at a request's next tokens, from its own text."""

from array import array
from itertools import cycle, islice

NGRAM_SIZES = (4, 3, 2)


def draft(tokens: "array[int]", count: int) -> list[int]:
    """What followed the last time the text ended as it does now; nothing if it never did."""
    text, width = tokens.tobytes(), tokens.itemsize
    for size in NGRAM_SIZES:
        ending = text[-size * width :]
        found = text.rfind(ending, 0, len(text) - width)
        while found > 0 and found % width:  # a match that straddles tokens
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found >= 0:
            after = found // width + size
            return list(islice(cycle(tokens[after : after + count]), count))
    return []
