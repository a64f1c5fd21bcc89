"""OpenAI's Responses API."""

from typing import Any

import msgspec
from msgspec import Struct

from cbench.harness.client.protocol.apis.adapter import Adapter, Fields, tool_calls
from cbench.harness.client.protocol.decoding import Count, printable
from cbench.harness.client.protocol.dialects import Dialect
from cbench.harness.client.protocol.response import Response
from cbench.harness.workload.requests import TOOL_CHOICES
from cbench.harness.workload.traces.rows import Conversation

_ANSWERS = frozenset(
    f"response.{name}.delta"
    for name in (
        *("output_text", "refusal", "function_call_arguments", "custom_tool_call_input", "mcp_call_arguments"),
        *("code_interpreter_call_code", "shell_call_command"),
    )
)
_REASONING = frozenset(f"response.{name}.delta" for name in ("reasoning_text", "reasoning_summary_text", "reasoning"))
_ENDS = frozenset(("response.completed", "response.incomplete"))
_CALLS = ("function_call", "custom_tool_call")


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    reason: str | None = None


class _Usage(Struct, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Content(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct, gc=False):
    type: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[_Content] | None = None

    @property
    def answer(self) -> str:
        if self.type in _CALLS:
            return f"{self.name or ''}{self.arguments or ''}"
        return "".join(part.text or part.refusal or "" for part in self.content or () if self.type == "message")


class _Result(Struct, gc=False):
    status: str | None = None
    error: Any = None
    incomplete_details: _Details | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None


class _Event(Struct, gc=False):
    type: str | None = None
    delta: Any = None
    item: _Item | None = None
    response: _Result | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


class ModelResponse(Response):
    def add_event(self, kind: bytes, data: bytes, time: float) -> None:
        if kind == b"error":
            return self.set_error(data)
        try:
            event = _decode(data)
        except (ValueError, RecursionError):
            event = self._decode_leniently(kind, data, _Event, "delta")
        name, delta = event.type or kind.decode(errors="replace"), event.delta
        if name in _ANSWERS:
            if delta:
                self.add_tokens(time, delta if type(delta) is str else printable(delta))
        elif name in _REASONING:
            if delta:
                self.add_reasoning(time)
        elif event.error or name in ("error", "response.failed") or (event.response and event.response.error):
            self.set_error(data)
        elif name == "response.output_item.added" and event.item and event.item.type in _CALLS and event.item.name:
            self.add_call(time, event.item.answer)
        elif name in _ENDS and event.response:
            self._end(event.response, time)
        return None

    def add_body(self, body: bytes, time: float) -> None:
        self.add_event(b"", b'{"type":"response.completed","response":%b}' % body, time)

    def _end(self, result: _Result, time: float) -> None:
        """The last event repeats the output, which counts only if none of it was streamed."""
        items, usage = result.output or [], result.usage or _Usage()
        if not self.text and (answer := "".join(item.answer for item in items)):
            self.add_tokens(time, answer)
        self._prompt_tokens, self._output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
        if usage.input_tokens_details:
            self._server_stats().cached_tokens = usage.input_tokens_details.cached_tokens
        if usage.output_tokens_details:
            self._reasoning_tokens = usage.output_tokens_details.reasoning_tokens or 0
        if result.status in (None, "completed"):
            self.finish_reason = "tool_calls" if any(item.type in _CALLS for item in items) else "stop"
        elif result.status == "incomplete":
            reason = result.incomplete_details and result.incomplete_details.reason
            self.finish_reason = "length" if reason in (None, "max_output_tokens", "max_tokens") else str(reason)
        else:
            self.finish_reason = result.status
        self.is_done = True

    def _is_own_event(self, kind: bytes) -> bool:
        return kind.startswith(b"response.") or super()._is_own_event(kind)


class Responses(Adapter):
    response_type = ModelResponse
    text_part = b'{"type":"input_text","text":"%b"}'
    image_part = b',{"type":"input_image","detail":"auto","image_url":"data:image/jpeg;base64,', b'"}'
    assistant_turn = b'{"type":"message","role":"assistant","content":"%b"},'

    def length_field(self, dialect: Dialect) -> str | None:
        return "max_output_tokens"

    def tools(self, tools: list[Fields], choice: str | None) -> Fields:
        """This API is strict unless it is told otherwise, and chat is not."""
        return {
            "tools": [{"strict": False} | tool if tool["type"] == "function" else tool for tool in tools],
            "tool_choice": choice if choice in (None, *TOOL_CHOICES) else {"type": "function", "name": choice},
        }

    def schema(self, schema: Fields) -> Fields:
        return {"text": {"format": {"type": "json_schema", "strict": False, **schema}}}

    def conversation(self, messages: Conversation) -> tuple[str, list[Fields]]:
        items: list[Fields] = []
        for message in messages:
            role, text = message["role"], message["content"]
            if role == "tool":
                items.append({"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": text})
            elif text:
                items.append({"type": "message", "role": role, "content": text})
            for call_id, name, arguments in tool_calls(message):
                call = {"call_id": call_id, "name": name, "arguments": printable(arguments)}
                items.append({"type": "function_call", **call})
        return "", items
