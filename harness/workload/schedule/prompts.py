"""Synthetic prompts of exact length, generated as the run goes.

A prompt is a few slices of one pool of random tokens. The pool is encoded once, so making a prompt only copies bytes.
"""

import struct
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from cbench.harness.workload.schedule.request import WorkloadRequest
from cbench.harness.workload.schedule.seed import Seed

_POOL_TOKENS = 1 << 16
_LEADING_TOKENS = 7  # drawn one by one, so that no two prompts share a prefix by chance
_POSITIONS = struct.Struct(f"<{_LEADING_TOKENS + 1}H")


def ordinary_ids(vocab: int) -> range:
    """Token ids clear of the special tokens, which vocabularies keep at their ends."""
    return range(min(300, vocab // 8), min(vocab * 7 // 8, 10_000))


class PromptGenerator:
    """`alphabet` holds the bytes of each token: a word, a number and a comma, or a packed id."""

    def __init__(self, alphabet: Sequence[bytes], salt: str, response_token: bytes = b"") -> None:
        """`response_token` is given for a target whose responses have only that one."""
        self._salt, self._response_token = salt, response_token
        self._responses: dict[object, tuple[int, bytes] | None] = {}  # that later prompts repeat, with their tokens
        tokens = [alphabet[n] for n in Seed((salt,)).generator().integers(len(alphabet), size=_POOL_TOKENS).tolist()]
        self._pool = b"".join(tokens)
        self._offsets: list[int] = np.cumsum([0, *map(len, tokens)]).tolist()

    def new_tokens(self, request: WorkloadRequest, template_tokens: int = 0) -> bytes:
        """The request's prompt, less the earlier turns and the tokens that the server will add."""
        tokens = request.prompt_tokens - (0 if request.stream.add_chat_template else template_tokens)
        return self.prefix(request) + self._after_prefix(request, max(tokens, 1))

    def batch(self, request: WorkloadRequest, template_tokens: int) -> list[bytes]:
        """The equal inputs of an embeddings request."""
        size = request.stream.extras.batch_size
        tokens = max(request.prompt_tokens // size - (0 if request.stream.add_chat_template else template_tokens), 1)
        return [self.text((request_key(request), place), tokens) for place in range(size)]

    def prefix(self, request: WorkloadRequest) -> bytes:
        if not (request.begins_context and request.prefix_tokens):
            return b""
        return self.text(prefix_key(request), request.prefix_tokens)

    def keep_response(self, request: WorkloadRequest, response: bytes) -> None:
        """For a log's later prompts. One that was needed before it came has been made up, and stays so."""
        if segments := request.stream.segments:
            key = segment_key(request, int(segments.own[request.row]) + 1)
            self._responses.setdefault(key, (request.output_tokens, response))

    def cache_buster(self, request: WorkloadRequest) -> str:
        """Text to put before a real prompt, which a server may have cached in an earlier run or pass. May be empty."""
        if not request.stream.has_cache_buster:
            return ""
        name, is_warmup, index = request_key(request)
        key = (self._salt, name, is_warmup, index // request.stream.distinct_texts)
        return blake2b(repr(key).encode(), digest_size=3).hexdigest()

    def text(self, key: object, tokens: int) -> bytes:
        """A shorter text of the same key is a prefix of a longer one."""
        digest = blake2b(repr((self._salt, key)).encode(), digest_size=_POSITIONS.size).digest()
        *leading, start = _POSITIONS.unpack(digest)
        pool, offsets = self._pool, self._offsets
        parts = [pool[offsets[position] : offsets[position + 1]] for position in leading[:tokens]]
        tokens -= len(parts)
        while tokens:
            end = min(start + tokens, _POOL_TOKENS)
            parts.append(pool[offsets[start] : offsets[end]])
            tokens, start = tokens - (end - start), 0
        return b"".join(parts)

    def _after_prefix(self, request: WorkloadRequest, tokens: int) -> bytes:
        blocks, segments, parts = request.stream.blocks, request.stream.segments, []
        if segments:
            path = [(segment, start) for segment, start in segments.path(request.row) if start < tokens]
            ends = [start for _, start in path[1:]] + [tokens]
            return b"".join(
                [self._segment(request, s, end - start) for (s, start), end in zip(path, ends, strict=True)]
            )
        if blocks:
            for block in blocks.of(request.row)[: -(-tokens // blocks.tokens)]:
                parts.append(self.text(("block", request.stream.name, block), min(tokens, blocks.tokens)))
                tokens = max(tokens - blocks.tokens, 0)
        return b"".join([*parts, self.text(request_key(request), tokens)])

    def _segment(self, request: WorkloadRequest, segment: int, tokens: int) -> bytes:
        if segment % 2 and self._response_token:
            return self._response_token * tokens
        key = segment_key(request, segment)
        if segment % 2 and (response := self._responses.setdefault(key, None)) and response[0] == tokens:
            return response[1]
        return self.text(key, tokens)


def prefix_key(request: WorkloadRequest) -> tuple[object, ...]:
    stream = request.stream
    if request.agent and stream.subagent_prefix_tokens is not None:
        return "sub-agents' prefix", stream.name
    assert stream.prefix_groups is not None
    group = int(stream.prefix_groups[request.session % stream.sessions])
    return ("shared prefix", stream.prefix_name, group) if stream.prefix_name else ("prefix", stream.name, group)


def segment_key(request: WorkloadRequest, segment: int) -> tuple[object, ...]:
    """A session that is replayed twice has new text the second time, but for what it shares with other sessions."""
    stream = request.stream
    assert stream.segments
    if stream.session_starts is None:
        return "segment", stream.name, segment, request.index // len(stream.prompt_tokens)
    copy = None if stream.segments.is_shared[segment] else (stream.is_warmup, request.session)
    return "segment", stream.name, segment, copy


def request_key(request: WorkloadRequest) -> tuple[str, bool, int]:
    return request.stream.name, request.stream.is_warmup, request.index
