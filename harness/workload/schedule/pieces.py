"""What a request's prompt and response are made of. Requests that begin with the same pieces share a prefix."""

from array import array
from functools import lru_cache
from hashlib import blake2b

from cbench.harness.workload.schedule.prompts import prefix_key, request_key, segment_key
from cbench.harness.workload.schedule.request import WorkloadRequest


def pieces(request: WorkloadRequest, prompt_tokens: int) -> bytes:
    """Pairs of 64-bit numbers: a piece's id, and the position at which it begins. The last runs to the end."""
    stream, prefix, own = request.stream, request.prefix_tokens, request_key(request)
    found: list[tuple[object, int]] = [(prefix_key(request), 0)] if prefix else []
    if stream.segments:
        path = [(segment, prefix + start) for segment, start in stream.segments.path(request.row)]
        path = [*(piece for piece in path if piece[1] < prompt_tokens), (path[-1][0] + 1, prompt_tokens)]
        found += [(segment_key(request, segment), start) for segment, start in path]
    elif stream.blocks and not request.turn:
        starts = range(prefix, prompt_tokens, stream.blocks.tokens)
        blocks = [
            ((stream.name, block), start) for block, start in zip(stream.blocks.of(request.row), starts, strict=False)
        ]
        found += [*blocks, (own, min(prefix + len(blocks) * stream.blocks.tokens, prompt_tokens))]
    else:
        found += [((*own[:2], request.index - back), start or prefix) for back, start in _contexts(request)]
        if stream.extras.reasoning:  # no later prompt repeats the reasoning, so none repeats the response
            found.append(((*own, "reasoning"), prompt_tokens))
    return array("q", [number for key, start in found for number in (_id(key), start)]).tobytes()


def _contexts(request: WorkloadRequest) -> list[tuple[int, int]]:
    """Where the request's context began, in rows back, and each fork on the way, with its position."""
    stream, tree = request.stream, request.stream.tree
    if tree is None or not stream.adds_history:
        return [(request.turn * stream.adds_history, 0)]
    row, forks = request.row, []
    while back := int(tree.continues[row]):
        if tree.agents[row - back] != tree.agents[row]:
            forks.append((request.row - row, int(stream.total_prompt_tokens()[row] - stream.prompt_tokens[row])))
        row -= back
    return [(request.row - row, 0), *reversed(forks)]


@lru_cache(maxsize=1 << 14)
def _id(key: object) -> int:
    """The same in every load worker."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest(), signed=True)
