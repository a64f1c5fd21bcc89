"""What passes between the HTTP process and the model's process: length-prefixed MessagePack, one message a step."""

import os
import threading
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import Limits
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.outputs import Output, Step

Message = TypeVar("Message")
_HEADER = 4


class Launch(Struct):
    options: dict[str, Any]
    checkpoint: Checkpoint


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
    return len(body).to_bytes(_HEADER) + body


class Unframer(Generic[Message]):
    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER])):
            messages.append(self._decoder.decode(buffer[_HEADER:end]))
            del buffer[:end]
        return messages


def exit_with_parent() -> None:
    """The parent holds our standard input open, so its end means that the parent is gone, even by `kill -9`."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
