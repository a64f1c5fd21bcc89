"""Turns OpenTelemetry's GenAI spans into rows."""

from collections.abc import Iterator
from typing import Any

import msgspec

from cbench.harness.workload.traces.conversations import Omissions, Skipped, dotted

NO_CALL = Skipped("span", "with no request for a chat or a completion")
_FAILED = Skipped("span", "that failed")
_OTHER_OPERATIONS = ("invoke_agent", "create_agent", "invoke_workflow", "execute_tool", "embeddings", "retrieval")
_ERROR_CODES = (2, "2", "ERROR", "STATUS_CODE_ERROR")
_SPAN_KEYS = frozenset(("span_id", "spans", "parent_id", "context.span_id"))


def is_genai_span(item: object) -> bool:
    attributes = item.get("attributes") if isinstance(item, dict) else None
    return isinstance(attributes, dict) and any(key.startswith("gen_ai.") for key in attributes)


def is_other_span(keys: tuple[str, ...]) -> bool:
    """For the flat keys of a row that has no prompt and no length."""
    return not _SPAN_KEYS.isdisjoint(keys) or {"trace_id", "start_time"} <= set(keys)


def span_row(span: Any, session: object, omitted: Omissions) -> object:
    """Its attributes stay columns, which are found by their last parts. Its messages become a request's body."""
    if not is_genai_span(span):
        return dotted(span) if isinstance(span, dict) else None
    attributes = dict(span["attributes"])
    if attributes.pop("gen_ai.operation.name", None) in _OTHER_OPERATIONS:
        return NO_CALL
    try:
        body = _body(attributes, omitted)
    except (msgspec.DecodeError, TypeError):
        return None
    row = dotted(span | {"attributes": attributes})
    if row.pop("status.code", row.pop("status.status_code", None)) in _ERROR_CODES:
        return _FAILED
    session = session or row.get("trace_id") or row.get("context.trace_id")
    return ({"session_id": session} if session else {}) | row | ({"payload": body} if body else {})


def _body(attributes: dict[str, Any], omitted: Omissions) -> dict[str, object] | None:
    """Takes what it uses out of the attributes."""
    given = _objects(attributes.pop("gen_ai.input.messages", None))
    if not given:
        return None
    if system := attributes.pop("gen_ai.system_instructions", None):
        is_text = isinstance(system, str) and not system.startswith("[{")
        given = [{"role": "system"} | ({"content": system} if is_text else {"parts": _objects(system)}), *given]
    body = {
        "messages": [message for each in given for message in _chat_messages(each, omitted)],
        "tools": [_chat_tool(tool) for tool in _objects(attributes.pop("gen_ai.tool.definitions", None))] or None,
        **{
            key: attributes.pop(f"gen_ai.request.{key}", None)
            for key in ("model", "max_tokens", "temperature", "top_p")
        },
    }
    return {key: value for key, value in body.items() if value is not None}


def _objects(value: object) -> list[dict[str, Any]]:
    """An attribute cannot be nested in every exporter, so a list may be written as JSON."""
    if value and isinstance(value, str):
        value = msgspec.json.decode(value)
    return msgspec.convert(value or [], list[dict[str, Any]])


def _chat_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function} if "name" in tool else tool


def _chat_messages(message: dict[str, Any], omitted: Omissions) -> Iterator[dict[str, Any]]:
    """A tool's result is a part of a message in a span, and a message of its own in the chat API."""
    if message.get("parts") is None:
        yield message
        return
    texts, calls = [], []
    for part in _objects(message["parts"]):
        match part.get("type"):
            case "text":
                texts.append(_as_text(part.get("content", part.get("text"))))
            case "tool_call":
                function = part["function"] if isinstance(part.get("function"), dict) else part
                call = {"name": function.get("name"), "arguments": _as_text(function.get("arguments") or {})}
                calls.append({"id": part.get("id"), "type": "function", "function": call})
            case "tool_call_response":
                result = _as_text(part.get("response", part.get("result", part.get("content"))))
                yield {"role": "tool", "tool_call_id": part.get("id"), "content": result}
            case _:
                omitted.counts["parts"] += 1
    if texts or calls:
        own = {"role": message.get("role") or "user", "content": "".join(texts)}
        yield own | ({"tool_calls": calls} if calls else {})


def _as_text(value: object) -> str:
    return value or "" if isinstance(value, str | None) else msgspec.json.encode(value).decode()
