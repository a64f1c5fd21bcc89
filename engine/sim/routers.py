"""Routers choose a replica for each request. They see what a real one could: prompts, and the requests in flight."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

from cbench.engine.core.config import BLOCK_SIZE

_MAX_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4  # how far above the mean load the prefix router lets a replica go
_MAX_CHUNK_TOKENS = 256


class Router:
    """Round-robin."""

    def __init__(self, num_replicas: int, kv_tokens: int) -> None:
        self._previous = -1

    def choose(self, prompt: Sequence[int], loads: list[int]) -> int:
        """`loads` has each replica's unfinished requests."""
        self._previous = (self._previous + 1) % len(loads)
        return self._previous


class LeastLoadedRouter(Router):
    """Least outstanding requests. Replicas that tie take turns."""

    def choose(self, prompt: Sequence[int], loads: list[int]) -> int:
        start = self._previous + 1
        self._previous = (start + (loads[start:] + loads[:start]).index(min(loads))) % len(loads)
        return self._previous


class PrefixRouter(LeastLoadedRouter):
    """The replica that was sent the longest prefix of the prompt, among those that are not overloaded.

    It cannot see the caches, so it remembers as many of each replica's latest prompt tokens as a cache holds.
    """

    def __init__(self, num_replicas: int, kv_tokens: int) -> None:
        super().__init__(num_replicas, kv_tokens)
        self._sent = [
            OrderedDict[bytes, int]() for _ in range(num_replicas)
        ]  # a prefix's hash -> its last chunk's size
        self._room = [kv_tokens] * num_replicas

    def choose(self, prompt: Sequence[int], loads: list[int]) -> int:
        chunks, max_load = _chunks(prompt), _MAX_LOAD_FACTOR * sum(loads) / len(loads) + _LOAD_SLACK
        candidates = [index for index, load in enumerate(loads) if load <= max_load]
        for digest in chunks:
            matching = [index for index in candidates if digest in self._sent[index]]
            if not matching:
                break
            candidates = matching
        eligible_loads = [max(loads) + 1] * len(loads)
        for index in candidates:
            eligible_loads[index] = loads[index]
        chosen = super().choose(prompt, eligible_loads)
        self._remember(chosen, chunks)
        return chosen

    def _remember(self, index: int, chunks: dict[bytes, int]) -> None:
        sent = self._sent[index]
        for digest, size in reversed(chunks.items()):  # the tail is forgotten first, as in the cache
            self._room[index] += sent.pop(digest, 0) - size
            sent[digest] = size
        while self._room[index] < 0:
            self._room[index] += sent.popitem(last=False)[1]


def _chunks(prompt: Sequence[int]) -> dict[bytes, int]:
    """Chained hashes of chunks that double in size up to a limit, so that short prefixes are found too."""
    chunks, digest, start, size = {}, b"", 0, BLOCK_SIZE
    while start + size <= len(prompt):
        digest = blake2b(digest + array("i", prompt[start : start + size]).tobytes(), digest_size=8).digest()
        chunks[digest] = size
        start += size
        size = min(start, _MAX_CHUNK_TOKENS)
    return chunks


ROUTERS: dict[str, type[Router]] = {"round-robin": Router, "least-loaded": LeastLoadedRouter, "prefix": PrefixRouter}
