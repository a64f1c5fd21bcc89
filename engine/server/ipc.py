"""Messages between the HTTP process and the engine's process: length-prefixed MessagePack, one message a step."""

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import Output, Step

Message = TypeVar("Message")
_HEADER_BYTES = 4


class Launch(Struct):
    options: dict[str, object]  # EngineOptions, dumped
    checkpoint: Checkpoint
    fallback: str | None = None  # why the CUDA path failed, for the process that starts in its place


class Ready(Struct, tag=True):
    limits: Limits
    runtime: dict[str, Any]


class Listening(Struct, tag=True):
    port: int


class Failed(Struct, tag=True):
    message: str
    bad_input: bool = False

    def as_error(self) -> EngineError:
        return (OptionError if self.bad_input else EngineError)(self.message)


class Update(Struct, tag=True):
    outputs: list[Output]
    step: Step | None


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


class FrameDecoder(Generic[Message]):
    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER_BYTES:
            end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES])
            if len(buffer) < end:
                break
            messages.append(self._decoder.decode(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages
