"""Anthropic's Messages API."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from cbench.harness.client.protocol.apis.adapter import Adapter, Fields, tool_calls
from cbench.harness.client.protocol.decoding import Count, printable
from cbench.harness.client.protocol.dialects import Dialect
from cbench.harness.client.protocol.response import Response
from cbench.harness.workload.traces.rows import Conversation

_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")


class _OutputDetails(Struct, gc=False):
    thinking_tokens: Count | None = None


class _Usage(Struct, gc=False):
    input_tokens: Count | None = None  # only those that were neither read from the cache nor written to it
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None


class _Block(Struct, gc=False):
    """A block of content, or a delta to one or to the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None

    @property
    def answer(self) -> str:
        if self.type in _CALLS:
            return (self.name or "") + (printable(self.input) if self.input else "")
        return self.text or ""


class _Event(Struct, gc=False):
    type: str | None = None
    delta: _Block | None = None
    content_block: _Block | None = None
    message: "_Event | None" = None
    usage: _Usage | None = None
    error: Any = None
    # Of a whole message.
    content: list[_Block] | None = None
    stop_reason: str | None = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


class Message(Response):
    _input = _Usage()

    def add_event(self, kind: bytes, data: bytes, time: float) -> None:
        if kind == b"error":
            return self.set_error(data)
        try:
            event = _decode(data)
        except (ValueError, RecursionError):
            event = self._decode_leniently(kind, data, _Event, "delta")
        if block := event.delta or event.content_block:
            if answer := block.text or block.partial_json:
                self.add_tokens(time, answer)
            elif block.name:
                self.add_call(time, block.answer)
            elif block.thinking:
                self.add_reasoning(time)
            elif block.stop_reason:
                self.finish_reason = block.stop_reason
        elif event.error or event.type == "error":
            self.set_error(data)
        elif event.message and event.message.usage:  # its count of output tokens is a placeholder
            self._read_input(event.message.usage)
        elif event.content is not None:
            self.finish_reason = event.stop_reason
            if answer := "".join(block.answer for block in event.content):
                self.add_tokens(time, answer)
        elif (event.type or kind.decode(errors="replace")) == "message_stop":
            self.is_done = True
        if usage := event.usage:
            self._read_input(usage)
            self._output_tokens = usage.output_tokens or self._output_tokens
            if usage.output_tokens_details:
                self._reasoning_tokens = usage.output_tokens_details.thinking_tokens or 0
        return None

    def _read_input(self, usage: _Usage) -> None:
        """A later event may correct an earlier one. Gateways write zeros in the one that does not know."""
        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        given = {name: count for name in names if (count := getattr(usage, name)) is not None}
        if any(given.values()):
            self._input = known = msgspec.structs.replace(self._input, **given)
            self._prompt_tokens = sum(getattr(known, name) or 0 for name in names)
            if known.cache_read_input_tokens is not None:
                self._server_stats().cached_tokens = known.cache_read_input_tokens

    def _is_own_event(self, kind: bytes) -> bool:
        return kind.startswith((b"message", b"content_block")) or not kind


class Messages(Adapter):
    response_type = Message
    takes_priority = False
    text_part = b'{"type":"text","text":"%b"}'
    image_part = b',{"type":"image","source":{"type":"base64","media_type":"image/jpeg","data":"', b'"}}'

    def full_length(self, dialect: Dialect, tokens: int) -> Fields:
        """On this route vLLM drops ignore_eos."""
        return {"min_tokens": tokens} if dialect.name == "vllm" else super().full_length(dialect, tokens)

    def tools(self, tools: list[Fields], choice: str | None) -> Fields:
        def renamed(tool: Fields) -> Fields:
            kept = {key: value for key, value in tool.items() if key not in ("type", "parameters")}
            return kept | {"input_schema": tool["parameters"]}

        chosen = {"type": _TOOL_CHOICES[choice]} if choice in _TOOL_CHOICES else {"type": "tool", "name": choice}
        return {
            "tools": [renamed(tool) if tool["type"] == "function" else tool for tool in tools],
            "tool_choice": choice and chosen,
        }

    def schema(self, schema: Fields) -> Fields:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema["schema"]}}}

    def assistant(self, text: bytes) -> bytes:
        """An empty turn is refused, and a response may have been all reasoning."""
        return super().assistant(text if text.strip() else b".")

    def conversation(self, messages: Conversation) -> tuple[str, list[Fields]]:
        """A tool's result is the user's, and consecutive messages of one side are one turn."""
        system, turns = [], list[Fields]()
        for message in messages:
            role, text = message["role"], str(message["content"])
            if role in ("system", "developer"):
                system.append(text)
                continue
            blocks: list[Fields] = [{"type": "text", "text": text}] if text else []
            if role == "tool":
                blocks = [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": text}]
            for call_id, name, arguments in tool_calls(message):
                blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": _as_object(arguments)})
            side = "assistant" if role == "assistant" else "user"
            if turns and turns[-1]["role"] == side:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": side, "content": blocks})
        return "\n\n".join(system), turns


def _as_object(arguments: object) -> object:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(printable(arguments), type=dict)
    return {"arguments": arguments}
