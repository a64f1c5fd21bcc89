"""Routers choose a replica for each request. They see what a real one could: prompts, and the requests in flight."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from cbench.engine.core.config import BLOCK_SIZE

_MAX_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4  # how far above the least load the prefix router lets a replica go
_MIN_MATCH = 0.25  # of the prompt; a shorter prefix, such as a system prompt, is not worth a longer queue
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
        # For each replica, from a prefix's hash to the size of its last chunk.
        self._sent = [OrderedDict[int, int]() for _ in range(num_replicas)]
        self._room = [kv_tokens] * num_replicas
        self._first_chunks: set[int] = set()  # spares a look at every replica for a prompt that begins as none did

    def choose(self, prompt: Sequence[int], loads: list[int]) -> int:
        chunks = _chunks(prompt)
        first_chunk = next(iter(chunks), 0)
        is_known = first_chunk in self._first_chunks
        self._first_chunks.add(first_chunk)
        chosen = super().choose(prompt, self._eligible_loads(chunks, loads) if is_known else loads)
        self._remember(chosen, chunks)
        return chosen

    def _eligible_loads(self, chunks: dict[int, int], loads: list[int]) -> list[int]:
        """All but the replicas with the longest match look busier than any."""
        max_load, matched_tokens = _MAX_LOAD_FACTOR * min(loads) + _LOAD_SLACK, 0
        candidates = [index for index, load in enumerate(loads) if load <= max_load]
        for digest, size in chunks.items():
            matching = [index for index in candidates if digest in self._sent[index]]
            if not matching:
                break
            candidates, matched_tokens = matching, matched_tokens + size
        if matched_tokens < _MIN_MATCH * sum(chunks.values()):
            return loads
        eligible_loads = [max(loads) + 1] * len(loads)
        for index in candidates:
            eligible_loads[index] = loads[index]
        return eligible_loads

    def _remember(self, index: int, chunks: dict[int, int]) -> None:
        sent, room = self._sent[index], self._room[index]
        for digest, size in reversed(chunks.items()):  # the tail is forgotten first, as in the cache
            room += sent.pop(digest, 0) - size
            sent[digest] = size
        while room < 0:
            room += sent.popitem(last=False)[1]
        self._room[index] = room


def _chunks(prompt: Sequence[int]) -> dict[int, int]:
    """Chained hashes of chunks that double in size up to a limit, so that short prefixes are found too."""
    tokens = array("i", prompt)
    data, chunks, digest, start, size = tokens.tobytes(), {}, 0, 0, BLOCK_SIZE
    while start + size <= len(tokens):
        digest = hash((digest, data[start * tokens.itemsize : (start + size) * tokens.itemsize]))
        chunks[digest] = size
        start += size
        size = min(start, _MAX_CHUNK_TOKENS)
    return chunks


ROUTERS: dict[str, type[Router]] = {"round-robin": Router, "least-loaded": LeastLoadedRouter, "prefix": PrefixRouter}
