"""Request bodies, assembled from bytes that are prepared before the run."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from cbench.harness.client.http.address import Api
from cbench.harness.client.protocol.dialects import Dialect, priority_value
from cbench.harness.client.protocol.response import Response
from cbench.harness.client.protocol.words import COMMON_WORDS
from cbench.harness.workload.schedule.prompts import PromptGenerator
from cbench.harness.workload.schedule.request import WorkloadRequest
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule


@dataclass(frozen=True)
class RequestFormat:
    dialect: Dialect
    api: Api
    model: str | None
    ignore_eos: bool
    timeout_s: float
    token_ids: range | None = None  # the ids that prompts are drawn from; None sends text
    return_token_ids: bool = False
    words: list[str] = field(default_factory=lambda: COMMON_WORDS)
    template_tokens: int = 0  # text prompts are shortened by this, since the server's chat template adds it
    extra_body: dict[str, object] = field(default_factory=dict, repr=False)
    keep_text: bool = False  # for a tokenizer to count, if the server gives no usage


class History(NamedTuple):
    """The earlier turns of a session."""

    prompt: bytes
    tokens: int


class BodyBuilder:
    def __init__(self, request_format: RequestFormat, schedule: Schedule, salt: str) -> None:
        self._format = request_format
        if request_format.token_ids:
            alphabet = [f"{token}," for token in request_format.token_ids]
        else:
            alphabet = [f" {word}" for word in request_format.words]
        self._prompts = PromptGenerator([token.encode() for token in alphabet], salt)
        priorities = [stream.priority or 0 for stream in schedule.streams]
        self._fields = {stream.name: self._fixed_fields(stream, priorities) for stream in schedule.streams}
        self._length_field = _length_field(request_format).encode()

    def prompt(self, request: WorkloadRequest) -> bytes:
        """The inside of the JSON list or string that holds the prompt, with the earlier turns."""
        history = request.history.prompt if request.history else b""
        is_chat = self._format.api == "chat"
        texts = request.stream.texts
        if texts and (texts[request.row] or request.messages):
            cache_buster = self._prompts.cache_buster(request) if request.begins_context else ""
            start = self._prompts.prefix(request).decode() + (f"{cache_buster} " if cache_buster else "")
            if is_chat and request.messages:
                first, *rest = request.messages
                if start:
                    first = {**first, "content": start + str(first.get("content") or "")}
                return history + msgspec.json.encode([first, *rest])[1:-1] + b","
            text = _json_escape(start + texts[request.row])
        else:
            text = self._prompts.new_tokens(request, self._format.template_tokens * request.begins_context)
        return history + (b'{"role":"user","content":"%b"},' % text if is_chat else text)

    def body(self, request: WorkloadRequest, prompt: bytes) -> bytes:
        if self._format.api == "chat":
            prompt_field = b'"messages":[%b]' % prompt[:-1]
        elif self._format.token_ids:
            prompt_field = b'"prompt":[%b]' % prompt[:-1]
        else:
            prompt_field = b'"prompt":"%b"' % prompt
        fixed_fields = self._fields[request.stream.name]
        return b'{%b,"%b":%d,%b}' % (fixed_fields, self._length_field, request.output_tokens, prompt_field)

    def with_response(self, prompt: bytes, response: Response) -> bytes:
        text = self._encoded(response)
        return prompt + (b'{"role":"assistant","content":"%b"},' % text if self._format.api == "chat" else text)

    def keep_response(self, request: WorkloadRequest, response: Response) -> None:
        self._prompts.keep_response(request, self._encoded(response))

    def _encoded(self, response: Response) -> bytes:
        if self._format.token_ids:
            return b"".join(b"%d," % token for token in response.token_ids)
        return _json_escape(response.text.decode(errors="replace"))

    def _fixed_fields(self, stream: RequestStream, priorities: list[int]) -> bytes:
        """A field whose value is None is not sent."""
        request_format, dialect = self._format, self._format.dialect
        fields: dict[str, object] = {
            "model": request_format.model,
            "stream": True,
            "ignore_eos": request_format.ignore_eos or None,
            "return_token_ids": request_format.return_token_ids or None,
            **dialect.fields,
        }
        if any(priorities):
            fields["priority"] = priority_value(dialect, stream.priority or 0, priorities)
        if dialect.name == "cbench":
            fields["tenant"] = stream.tenant or stream.name
            fields["deadline_ms"] = stream.deadline_s * 1e3 if stream.deadline_s else None
        fields |= request_format.extra_body
        return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})[1:-1]


def _length_field(request_format: RequestFormat) -> str:
    """Removing one of the two names with --extra-body selects the other."""
    if "max_completion_tokens" in request_format.extra_body:
        return "max_tokens"
    if "max_tokens" in request_format.extra_body:
        return "max_completion_tokens"
    return request_format.dialect.chat_length_field if request_format.api == "chat" else "max_tokens"


def _json_escape(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]
