"""OpenAI's embeddings. A response comes whole, and is one event with no tokens."""

from typing import Any

import msgspec
from msgspec import Struct

from cbench.harness.client.protocol.apis.adapter import Adapter, Fields
from cbench.harness.client.protocol.decoding import MAX_COUNT
from cbench.harness.client.protocol.dialects import Dialect
from cbench.harness.client.protocol.response import Response
from cbench.harness.results.records import Record

_EMPTY = (b"[]", b'""', b"null")


class _Item(Struct, gc=False):
    embedding: msgspec.Raw  # its numbers are never parsed


class _Body(Struct, gc=False):
    data: list[_Item] | None = None
    usage: Any = None


_decode = msgspec.json.Decoder(_Body).decode


class Embedding(Response):
    is_streamed = False
    max_body_bytes = 1 << 28  # 2,048 inputs of 4,096 dimensions, as decimal numbers

    def add_body(self, body: bytes, time: float) -> None:
        try:
            found = _decode(body)
        except (ValueError, RecursionError):
            found = _Body()
        if not found.data or any(len(item.embedding) < 5 and bytes(item.embedding) in _EMPTY for item in found.data):
            self.set_error(body[: 1 << 16])
            self.error = f"the response has no embedding: {self.error}"
            return
        usage = found.usage if isinstance(found.usage, dict) else {}
        counts = (usage.get(name) for name in ("prompt_tokens", "total_tokens"))
        self._prompt_tokens = next((count for count in counts if type(count) is int and 0 < count <= MAX_COUNT), 0)
        self.add_tokens(time, None, 0)
        self.finish_reason = "stop"

    def fill(self, record: Record) -> None:
        record.counted_by = "server"
        self._fill_from_server(record)


class Embeddings(Adapter):
    response_type = Embedding
    has_roles = False

    def streaming(self, dialect: Dialect) -> Fields:
        return {}

    def settings(self, dialect: Dialect) -> Fields:
        return {}

    def length_field(self, dialect: Dialect) -> str | None:
        return None

    def full_length(self, dialect: Dialect, tokens: int) -> Fields:
        return {}
