"""Streams of each API. Every event is checked against the types of the official packages as it is made."""

import json
from dataclasses import dataclass, field

from anthropic.types import RawMessageStreamEvent
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.mock_server import DONE, Whole

WITH_ROLES = ["chat", "responses", "messages"]
EVENT_TYPES = {
    "chat": TypeAdapter(ChatCompletionChunk),
    "responses": TypeAdapter(ResponseStreamEvent),
    "messages": TypeAdapter(RawMessageStreamEvent),
}


@dataclass
class Reply:
    """Each of `tokens` is (ms, kind, text), where the kind is reasoning, text, name or arguments."""

    tokens: list = field(default_factory=lambda: [(0, "text", " a"), (0, "text", " b")])
    prompt_tokens: int = 16
    cached_tokens: int = 0
    hidden_tokens: int = 0  # of reasoning that is counted and not streamed
    output_tokens: int | None = None
    is_cut: bool = True  # at its limit

    @property
    def total(self):
        return self.output_tokens or len(self.tokens) + self.hidden_tokens

    @property
    def has_call(self):
        return any(kind == "name" for _, kind, _ in self.tokens)


def encode(api, event):
    EVENT_TYPES[api].validate_python(event)
    name = "" if api == "chat" else f"event: {event['type']}\n"
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def stream(api, reply):
    """The events that carry no token come as early as they can."""
    events = {"chat": _chat, "responses": _responses, "messages": _messages}[api](reply)
    return [(ms, encode(api, event)) for ms, event in events] + [(0, DONE)] * (api == "chat")


def api_of(sent):
    return next(api for api in (*WITH_ROLES, "embeddings") if api in sent.path)


def answering(reply=None):
    """A script for every API. By default a request gets what it asks for, and its prompt counts a token for 5 bytes."""

    def script(sent):
        if api_of(sent) == "embeddings":
            return embeddings(sent)
        plain = Reply([(0, "text", " a")] * (sent.wanted or 3), len(json.dumps(sent.body)) // 5)
        return stream(api_of(sent), plain if sent.is_trial or not reply else reply)

    return script


def embeddings(sent):
    inputs = sent.body["input"] if isinstance(sent.body["input"], list) else [sent.body["input"]]
    tokens = sum(len(text.split()) + 2 for text in inputs)  # with a token at each end, as in BERT
    data = [{"object": "embedding", "index": index, "embedding": [0.5, -1.0]} for index in range(len(inputs))]
    body = {"object": "list", "model": "m", "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    CreateEmbeddingResponse.model_validate(body)
    return Whole(200, body)


def _chat(reply):
    def chunk(delta=None, finish=None, **more):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **more}

    yield 0, chunk({"role": "assistant", "content": ""})
    for ms, kind, text in reply.tokens:
        call = {"tool_calls": [{"index": 0, "function": {kind: text}}]}
        yield ms, chunk({"reasoning": {"reasoning": text}, "text": {"content": text}}.get(kind, call))
    yield 0, chunk({}, "tool_calls" if reply.has_call else "length" if reply.is_cut else "stop")
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.total, "total_tokens": 0}
    usage["prompt_tokens_details"] = {"cached_tokens": reply.cached_tokens}
    yield 0, chunk(usage=usage | {"completion_tokens_details": {"reasoning_tokens": reply.hidden_tokens}})


def response(status, **more):
    fixed = {"id": "r", "object": "response", "created_at": 1, "model": "m", "parallel_tool_calls": True}
    return fixed | {"tool_choice": "auto", "tools": [], "output": [], "status": status} | more


def _responses(reply):
    def event(name, **fields):
        return {"type": f"response.{name}", "sequence_number": 0, **fields}

    place, output = {"item_id": "i", "output_index": 0}, []
    message = {"type": "message", "id": "i", "role": "assistant", "status": "in_progress", "content": []}
    yield 0, event("created", response=response("in_progress"))
    yield 0, event("output_item.added", output_index=0, item={"type": "reasoning", "id": "i", "summary": []})
    yield 0, event("output_item.added", output_index=0, item=message)
    part = {"type": "output_text", "text": "", "annotations": []}
    yield 0, event("content_part.added", **place, content_index=0, part=part)
    yield 0, event("output_text.delta", **place, content_index=0, delta="", logprobs=[])
    for ms, kind, text in reply.tokens:
        if kind == "name":
            output.append({"type": "function_call", "call_id": "c", "name": text, "arguments": ""})
            yield ms, event("output_item.added", output_index=0, item=output[-1])
        elif kind == "arguments":
            yield ms, event("function_call_arguments.delta", **place, delta=text)
        else:
            name = "output_text.delta" if kind == "text" else "reasoning_text.delta"
            yield ms, event(name, **place, content_index=0, delta=text, logprobs=[])
    if text := "".join(text for _, kind, text in reply.tokens if kind == "text"):
        yield 0, event("output_text.done", **place, content_index=0, text=text, logprobs=[])
        output.append(message | {"status": "completed", "content": [part | {"text": text}]})
    usage = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.total, "total_tokens": 0}
    usage["input_tokens_details"] = {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": reply.hidden_tokens}
    status = "incomplete" if reply.is_cut and not reply.has_call else "completed"
    details = {"reason": "max_output_tokens"} if status == "incomplete" else None
    yield 0, event(status, response=response(status, output=output, usage=usage, incomplete_details=details))


def _messages(reply):
    def start(**block):
        return {"type": "content_block_start", "index": 0, "content_block": block}

    def delta(kind, **fields):
        return {"type": "content_block_delta", "index": 0, "delta": {"type": f"{kind}_delta", **fields}}

    usage = {"input_tokens": reply.prompt_tokens - reply.cached_tokens - 1, "cache_creation_input_tokens": 1}
    usage |= {"cache_read_input_tokens": reply.cached_tokens, "output_tokens": 1}
    message = {"id": "i", "type": "message", "role": "assistant", "content": [], "model": "m", "usage": usage}
    yield 0, {"type": "message_start", "message": message}
    yield 0, start(type="thinking", thinking="", signature="")
    yield 0, delta("signature", signature="abc")
    yield 0, start(type="text", text="")
    for ms, kind, text in reply.tokens:
        if kind == "name":
            yield ms, start(type="tool_use", id="c", name=text, input={})
            yield 0, delta("input_json", partial_json="")
        elif kind == "arguments":
            yield ms, delta("input_json", partial_json=text)
        else:
            yield ms, delta("text", text=text) if kind == "text" else delta("thinking", thinking=text)
    yield 0, {"type": "content_block_stop", "index": 0}
    stop = {"stop_reason": "tool_use" if reply.has_call else "max_tokens" if reply.is_cut else "end_turn"}
    usage = {"output_tokens": reply.total, "output_tokens_details": {"thinking_tokens": reply.hidden_tokens}}
    yield 0, {"type": "message_delta", "delta": stop, "usage": usage}
    yield 0, {"type": "message_stop"}
