"""Turns a row of a chat, instruction or batch dataset into the messages of one request."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from cbench.harness.workload.traces.formats import TraceLayout
from cbench.harness.workload.traces.rows import Conversation

Row = dict[str, object]

_REQUEST_KEYS = ("body", "params", "modelInput", "request", "payload")  # OpenAI, Anthropic, Bedrock, Gemini, aiperf
NESTING_KEYS = frozenset((*_REQUEST_KEYS, "turns"))
BODY = "_"  # the key under which a flat row keeps the request that it wrapped
_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "parts", "text")
_LIST_COLUMNS = ("messages", "chat_messages", "conversation")
_FORWARDED_KEYS = ("name", "tool_calls", "tool_call_id")


class Prompt(NamedTuple):
    text: str | None  # of all the messages
    messages: Conversation | None  # None for a single user message
    response: str | None


class Skipped(NamedTuple):
    """Stands for a row that is well formed and is no request, in the words of a note."""

    noun: str
    reason: str


@dataclass
class Omissions:
    """What the rows hold and the requests will not."""

    fields: dict[str, None] = field(default_factory=dict)  # an ordered set
    counts: Counter[str] = field(default_factory=Counter)
    has_requests: bool = False  # some rows are whole requests, which could be sent verbatim


def dotted(row: dict[str, Any], path: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in row.items():
        if type(value) is dict:
            flat |= dotted(value, f"{path}{key}.") if key != BODY else {}
        elif value is not None:
            flat[path + key] = value
    return flat


def flatten(item: object, session: str) -> Iterator[object]:
    """The requests in one item of a file, each as a flat row. `session` is a name that no other item has."""
    if isinstance(item, list):
        yield {"messages": item}
    elif not isinstance(item, dict):
        yield item
    elif isinstance(item.get("turns"), list):
        yield from _session_rows(item, session)
    else:
        key = next((key for key in _REQUEST_KEYS if isinstance(item.get(key), dict)), None)
        yield item | {key: None, BODY: item[key]} | item[key] if key else item


def _session_rows(item: Row, session: str) -> Iterator[Row]:
    """aiperf's and MT-Bench's `turns`: the user's side of a conversation, one request each."""
    turns = item["turns"]
    assert isinstance(turns, list)
    first_only = {key: value for key, value in item.items() if key != "turns"}
    for turn in turns:
        row = dict(turn) if isinstance(turn, dict) else {"text": turn}
        if row.pop("role", None) == "system":
            first_only["system"] = row.get("text") or row.get("content")
            continue
        if "content" in row:
            row["text"] = row.pop("content")
        yield first_only | row | {"session_id": session}
        first_only = {}


def read_prompt(row: Row, layout: TraceLayout, whole: bool, omitted: Omissions) -> Prompt:
    """A conversation is sent up to its last user or tool message or, unless `whole`, only its first user message.

    The assistant's message that follows is the recorded response, which gives the output length.
    """
    prompt, context, system, history, response = (
        row.get(layout.columns.get(role, "")) for role in ("prompt", "context", "system", "history", "response")
    )
    if isinstance(prompt, str) and layout.columns["prompt"].lower().startswith(_LIST_COLUMNS):
        with suppress(msgspec.DecodeError):  # a CSV cell holds the list as JSON
            prompt = msgspec.json.decode(prompt, type=list)
    system = _text(system, omitted) if system else ""
    messages: Conversation = [{"role": "system", "content": system}] if system else []
    for exchange in history if isinstance(history, list) else ():
        if isinstance(exchange, list):
            messages += [{"role": r, "content": text} for r, text in zip(("user", "assistant"), exchange, strict=False)]
        elif isinstance(exchange, dict):
            messages.append(_message(exchange, omitted))
    if isinstance(prompt, list) and any(isinstance(part, dict) and _first(part, _ROLE_KEYS) for part in prompt):
        items = [item for item in prompt if isinstance(item, dict)]
        messages += [_message(item, omitted) for item in items if item.get("type") != "reasoning"]
    else:
        text = "\n\n".join(filter(None, (_text(prompt, omitted), _text(context, omitted))))
        messages += [{"role": "user", "content": text}] if text else []

    roles = [message["role"] for message in messages]
    if "user" not in roles:
        return Prompt(None, None, None)
    if whole:
        start, end = 0, 1 + max(index for index, role in enumerate(roles) if role != "assistant")
    else:
        start, end = roles.index("user"), roles.index("user") + 1
    answers = [message for message in messages[end : end + 1] if message["role"] == "assistant"]
    omitted.counts["messages"] += len(messages) - (end - start) - len(answers)
    sent = messages[start:end]
    # A turn that is a list of messages gets no history put before it, and a whole request has all that it needs.
    is_whole_turn = BODY in row and "session" in layout.columns and "timestamp" not in layout.columns
    return Prompt(
        "\n\n".join(filter(None, map(_message_text, sent))),
        sent if len(sent) > 1 or is_whole_turn else None,
        _text(response, omitted) or (_message_text(answers[0]) if answers else None),
    )


def as_prompt(given: list[Row], omitted: Omissions) -> Prompt:
    """All of these messages."""
    messages = [_message(message, omitted) for message in given]
    is_plain = len(messages) == 1 and messages[0]["role"] == "user"
    return Prompt("\n\n".join(filter(None, map(_message_text, messages))), None if is_plain else messages, None)


def _message(given: Row, omitted: Omissions) -> Row:
    if given.get("type") == "function_call":  # the Responses API has items of their own for a call and its result
        call = {"id": given.get("call_id"), "type": "function"}
        function = {"name": given.get("name"), "arguments": given.get("arguments")}
        given = {"role": "assistant", "tool_calls": [call | {"function": function}]}
    elif given.get("type") == "function_call_output":
        given = {"role": "tool", "content": given.get("output"), "tool_call_id": given.get("call_id")}
    role = str(_first(given, _ROLE_KEYS) or "user").strip().lower()
    message: Row = {"role": _ROLES.get(role, role), "content": _text(_first(given, _CONTENT_KEYS), omitted)}
    for key, value in given.items():
        if value and key in _FORWARDED_KEYS:
            message[key] = value
        elif value and key not in (*_ROLE_KEYS, *_CONTENT_KEYS, "type"):
            omitted.fields[f"a message's {key}"] = None
    return message


def _message_text(message: Row) -> str:
    calls = msgspec.json.encode(message["tool_calls"]).decode() if "tool_calls" in message else ""
    return f"{message['content']}{calls}"


def _text(content: object, omitted: Omissions) -> str:
    """The text of a string or of a list of content parts."""
    if isinstance(content, list):
        return "\n".join(filter(None, (_text(part, omitted) for part in content)))
    if isinstance(content, dict):
        text = _first(content, ("text", "content", "contents"))
        omitted.counts["parts"] += text is None
        return _text(text, omitted)
    return content if isinstance(content, str) else ""


def _first(row: Row, keys: tuple[str, ...]) -> object:
    return next((row[key] for key in keys if row.get(key) is not None), None)
