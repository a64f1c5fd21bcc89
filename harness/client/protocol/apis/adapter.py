"""What each API must say of its requests."""

from typing import Any

from cbench.harness.client.protocol.dialects import Dialect
from cbench.harness.client.protocol.response import Response
from cbench.harness.workload.traces.rows import Conversation

Fields = dict[str, Any]  # one whose value is None is not sent
Parts = list[bytes]  # JSON in pieces, so that a large image is never copied


class Adapter:
    """The prompt of an API with roles is a list of turns, and that of the others is one text."""

    response_type: type[Response]
    has_roles = True
    takes_priority = True
    text_part: bytes
    image_part: tuple[bytes, bytes]  # before and after the base64 of a JPEG
    assistant_turn = b'{"role":"assistant","content":"%b"},'

    def streaming(self, dialect: Dialect) -> Fields:
        """All that a verbatim row is given."""
        return {"stream": True}

    def settings(self, dialect: Dialect) -> Fields:
        return {"temperature": dialect.fields.get("temperature")}

    def length_field(self, dialect: Dialect) -> str | None:
        return "max_tokens"

    def full_length(self, dialect: Dialect, tokens: int) -> Fields:
        """Asks the server not to end the response early."""
        return {"ignore_eos": True}

    def tools(self, tools: list[Fields], choice: str | None) -> Fields:
        raise NotImplementedError

    def schema(self, schema: Fields) -> Fields:
        raise NotImplementedError

    def conversation(self, messages: Conversation) -> tuple[str, list[Fields]]:
        """Chat messages as this API's turns, after any system prompt that it keeps apart from them."""
        return "", messages

    def user(self, text: bytes, images: list[Parts]) -> Parts:
        """`text` is escaped for JSON. A turn ends in a comma."""
        if not self.has_roles:
            return [text]
        if not images:
            return [b'{"role":"user","content":"%b"},' % text]
        before, after = self.image_part
        parts = [part for image in images for part in (before, *image, after)]
        return [b'{"role":"user","content":[' + self.text_part % text, *parts, b"]},"]

    def assistant(self, text: bytes) -> bytes:
        return self.assistant_turn % text if self.has_roles else text


def tool_calls(message: Fields) -> list[tuple[Any, Any, Any]]:
    """Of a chat message: each call's id, name and arguments."""
    calls = message.get("tool_calls")
    found = [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    functions = [call["function"] if isinstance(call.get("function"), dict) else call for call in found]
    return [(c.get("id"), f.get("name"), f.get("arguments") or {}) for c, f in zip(found, functions, strict=True)]
