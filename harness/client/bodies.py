"""Request bodies, put together from bytes made before the run."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from cbench.harness.client.dialects import Dialect, priority_value
from cbench.harness.client.response import Response
from cbench.harness.client.tokenizer import COMMON_WORDS
from cbench.harness.workload.schedule.dispatch import WorkloadRequest
from cbench.harness.workload.schedule.prompts import PromptGenerator
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule

Api = Literal["completions", "chat"]


@dataclass(frozen=True)
class RequestForm:
    dialect: Dialect
    api: Api
    model: str | None
    ignore_eos: bool
    timeout_s: float
    token_ids: range | None = None  # None sends text
    words: list[str] = field(default_factory=lambda: COMMON_WORDS)
    template_tokens: int = 0  # what the server adds to a text
    extra_body: dict[str, Any] = field(default_factory=dict, repr=False)
    keep_text: bool = False  # for a tokenizer to count, where the server does not

    @property
    def route(self) -> str:
        return "/chat/completions" if self.api == "chat" else "/completions"


class History(NamedTuple):
    content: bytes
    tokens: int


class Bodies:
    def __init__(self, form: RequestForm, schedule: Schedule, salt: str) -> None:
        self._form = form
        alphabet = [f"{n}," for n in form.token_ids] if form.token_ids else [f" {word}" for word in form.words]
        self._prompts = PromptGenerator([token.encode() for token in alphabet], salt)
        priorities = [stream.priority or 0 for stream in schedule.streams]
        self._fields = {stream.name: self._fixed_fields(stream, priorities) for stream in schedule.streams}
        self._length_field = (form.dialect.chat_length_field if form.api == "chat" else "max_tokens").encode()
        for name in ("max_tokens", "max_completion_tokens"):  # removing one asks for the other
            if form.extra_body.get(name, ...) is None:
                self._length_field = b"max_tokens" if name != "max_tokens" else b"max_completion_tokens"

    def content(self, request: WorkloadRequest) -> bytes:
        """The inside of the JSON list or string that holds the prompt, earlier turns included."""
        if texts := request.stream.texts:
            mark = "" if request.turn else f"{self._prompts.cache_buster(request)} "
            new = self._prompts.prefix(request) + _escaped(mark + texts[request.row])
        else:
            new = self._prompts.new_tokens(request, 0 if request.turn else self._form.template_tokens)
        earlier = request.history.content if request.history else b""
        return earlier + (b'{"role":"user","content":"%b"},' % new if self._form.api == "chat" else new)

    def body(self, request: WorkloadRequest, content: bytes) -> bytes:
        if self._form.api == "chat":
            prompt = b'"messages":[%b]' % content[:-1]
        elif self._form.token_ids:
            prompt = b'"prompt":[%b]%b' % (content[:-1], b',"return_token_ids":true' * request.has_next_turn)
        else:
            prompt = b'"prompt":"%b"' % content
        return b'{%b,"%b":%d,%b}' % (
            self._fields[request.stream.name],
            self._length_field,
            request.output_tokens,
            prompt,
        )

    def with_response(self, content: bytes, response: Response) -> bytes:
        if self._form.token_ids:
            return content + b"".join(b"%d," % token for token in response.ids)
        text = _escaped(response.text.decode(errors="replace"))
        return content + (b'{"role":"assistant","content":"%b"},' % text if self._form.api == "chat" else text)

    def _fixed_fields(self, stream: RequestStream, priorities: list[int]) -> bytes:
        form = self._form
        fields = {"model": form.model, "stream": True, "ignore_eos": form.ignore_eos or None} | form.dialect.fields
        if any(priorities):
            fields["priority"] = priority_value(form.dialect, stream.priority or 0, priorities)
        if form.dialect.name == "cbench":
            fields |= {
                "tenant": stream.tenant or stream.name,
                "deadline_ms": stream.deadline_s and stream.deadline_s * 1e3,
            }
        return msgspec.json.encode({k: v for k, v in (fields | form.extra_body).items() if v is not None})[1:-1]


def _escaped(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]
