"""Routers choose a replica for each request. They see what a real one could: prompts, and the requests in flight."""

from array import array
from collections import OrderedDict, defaultdict

from msgspec import Struct

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.limits import Limits
from cbench.engine.core.prefix_tree import Match, PrefixTree
from cbench.engine.core.request import Submit, token_ids

_MAX_LOAD_FACTOR, LOAD_SLACK = 1.25, 4  # how far above the least load the prefix router lets a replica go
LONG_PREFIX_TOKENS, LONG_PREFIX_SLACK = 8192, 32  # and how far for a prefix that would take seconds to compute again
_MIN_MATCH = 0.25  # of the prompt; a shorter prefix, such as a system prompt, is not worth a longer queue
_COMMON_BRANCHES = 3
_MAX_CHUNK = 16  # blocks; matches that differ by less tie, and the load decides
_MIN_TABLE_TOKENS = 1 << 22  # for each replica: real routers do not know a cache's size, and remember more
_MAX_SESSIONS = 100_000  # that the session router remembers
_NO_BLOCK = array("i", [0])  # a router counts blocks, and does not know which ones a replica uses


class ReplicaSnapshot(Struct):
    """What a router knows of a replica. The replica keeps it up to date."""

    number: int
    unfinished: int = 0  # requests


class Router:
    """Round-robin."""

    def __init__(self, kv_blocks: int) -> None:
        self._previous = -1

    def choose(self, request: Submit, replicas: list[ReplicaSnapshot]) -> int:
        """The chosen replica's place in the list."""
        self._previous = (self._previous + 1) % len(replicas)
        return self._previous

    def forget(self, number: int) -> None:
        """That replica has been removed."""


class LeastLoadedRouter(Router):
    """Least outstanding requests. Replicas that tie take turns."""

    def choose(self, request: Submit, replicas: list[ReplicaSnapshot]) -> int:
        return self._next_with_least([replica.unfinished for replica in replicas])

    def _next_with_least(self, loads: list[int]) -> int:
        start = (self._previous + 1) % len(loads)
        self._previous = (start + (loads[start:] + loads[:start]).index(min(loads))) % len(loads)
        return self._previous


class PrefixRouter(LeastLoadedRouter):
    """The replica that was sent the longest prefix of the prompt, among those that are not overloaded.

    It cannot see the caches, so it keeps a table of the prompts that it sent last, of a bounded size for each replica.
    """

    def __init__(self, kv_blocks: int) -> None:
        super().__init__(kv_blocks)
        self._kv_blocks = kv_blocks
        self._sent = defaultdict[int, PrefixTree](lambda: PrefixTree(_MAX_CHUNK))  # by replica

    def choose(self, request: Submit, replicas: list[ReplicaSnapshot]) -> int:
        prompt, loads = token_ids(request.prompt), [replica.unfinished for replica in replicas]
        num_blocks = self._sent[replicas[0].number].whole_chunks(len(prompt) // BLOCK_SIZE)
        if request.is_private:
            chosen = self._next_with_least(loads)
            sent = self._sent[replicas[chosen].number]
            sent.add_private(_NO_BLOCK * num_blocks)
        else:
            max_load, is_long = _MAX_LOAD_FACTOR * min(loads), len(prompt) >= LONG_PREFIX_TOKENS
            matches = {
                place: self._sent[replica.number].match(prompt, num_blocks)
                for place, replica in enumerate(replicas)
                if replica.unfinished <= max_load + (LONG_PREFIX_SLACK if is_long else LOAD_SLACK)
            }
            if is_long:  # only what a less busy replica lacks is worth the longer queue
                has_room = {place for place in matches if loads[place] <= max_load + LOAD_SLACK}
                worth = max(matches[place].num_blocks for place in has_room) + LONG_PREFIX_TOKENS // BLOCK_SIZE
                matches = {
                    place: match
                    for place, match in matches.items()
                    if place in has_room or (match.num_blocks >= worth and not _is_common(match))
                }
            longest = max(match.num_blocks for match in matches.values())
            if longest >= _MIN_MATCH * num_blocks:  # all the others then look busier than any
                best, busiest = {place for place in matches if matches[place].num_blocks == longest}, max(loads) + 1
                loads = [load if place in best else busiest for place, load in enumerate(loads)]
            chosen = self._next_with_least(loads)
            sent, match = self._sent[replicas[chosen].number], matches[chosen]
            sent.release(sent.extend(sent.hold(match), prompt, _NO_BLOCK * (num_blocks - match.num_blocks)))
        sent.evict(sent.num_evictable - self._kv_blocks)
        return chosen

    def forget(self, number: int) -> None:
        self._sent.pop(number, None)


def _is_common(match: Match) -> bool:
    """Several prompts go on from this prefix, as from tool definitions, so it is worth computing on every replica."""
    return match.num_blocks == match.node.end and match.node.num_children >= _COMMON_BRANCHES


class SessionRouter(Router):
    """A session stays on one replica, whatever the load.

    A new one goes to the replica with the fewest. Nobody tells a router that a session has ended, so they take turns.
    """

    def __init__(self, kv_blocks: int) -> None:
        super().__init__(kv_blocks)
        self._numbers: OrderedDict[int, int] = OrderedDict()  # each session's replica, the least recently seen first

    def choose(self, request: Submit, replicas: list[ReplicaSnapshot]) -> int:
        if request.session is None:
            return super().choose(request, replicas)
        number, numbers = self._numbers.pop(request.session, None), [replica.number for replica in replicas]
        place = super().choose(request, replicas) if number is None else numbers.index(number)
        self._numbers[request.session] = numbers[place]
        if len(self._numbers) > _MAX_SESSIONS:
            self._numbers.popitem(last=False)
        return place

    def forget(self, number: int) -> None:
        self._numbers = OrderedDict((session, own) for session, own in self._numbers.items() if own != number)


ROUTERS: dict[str, type[Router]] = {
    "round-robin": Router,
    "least-loaded": LeastLoadedRouter,
    "prefix": PrefixRouter,
    "session": SessionRouter,
}


def make_router(name: str, limits: Limits, caches: int = 1) -> Router:
    """Over engines with these limits, of which each choice has so many."""
    stretch = max(limits.max_context / limits.held_tokens(limits.max_context), 1)  # windows hold less of a prompt
    cache_blocks = int(limits.cache_tokens // BLOCK_SIZE * stretch) * caches
    return ROUTERS[name](max(cache_blocks, _MIN_TABLE_TOKENS // BLOCK_SIZE))
