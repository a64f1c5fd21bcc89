"""Request bodies, assembled from bytes that are prepared before the run."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from cbench.harness.client.protocol.apis import ADAPTERS
from cbench.harness.client.protocol.apis.adapter import Fields, Parts
from cbench.harness.client.protocol.dialects import Dialect, priority_value
from cbench.harness.client.protocol.images import ImageGenerator
from cbench.harness.client.protocol.response import Response
from cbench.harness.client.protocol.words import COMMON_WORDS
from cbench.harness.workload.requests import LENGTH_FIELDS, PROMPT_FIELDS, Api, VerbatimRequest
from cbench.harness.workload.schedule.prompts import PromptGenerator, request_key
from cbench.harness.workload.schedule.request import WorkloadRequest
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.traces.rows import Conversation

_encode = msgspec.json.encode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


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
    always_ignores_eos: bool = False  # the user asked for it, so verbatim rows and constrained responses get it too


class Prompt(NamedTuple):
    parts: Parts  # the inside of its JSON list or string
    system: str = ""  # for an API that keeps it apart from the turns


class History(NamedTuple):
    """The earlier turns of a session."""

    prompt: Prompt
    tokens: int


class BodyBuilder:
    def __init__(self, request_format: RequestFormat, schedule: Schedule, salt: str) -> None:
        self._format, self._adapter = request_format, ADAPTERS[request_format.api]
        if request_format.token_ids:
            alphabet = [f"{token}," for token in request_format.token_ids]
        else:
            alphabet = [f" {word}" for word in request_format.words]
        self._prompts = PromptGenerator([token.encode() for token in alphabet], salt)
        self._images = ImageGenerator((size for stream in schedule.streams for size in stream.extras.image_sizes), salt)
        priorities = [stream.priority or 0 for stream in schedule.streams]
        self._classes = {stream.name: _ClassFields(request_format, stream, priorities) for stream in schedule.streams}
        self._prompt_field = PROMPT_FIELDS[request_format.api].encode()

    def prompt(self, request: WorkloadRequest) -> Prompt:
        """With the earlier turns."""
        stream, earlier = request.stream, request.history.prompt if request.history else Prompt([])
        if stream.verbatim:
            return earlier
        images = stream.extras.images_of(request.index) if stream.extras.image_sizes else ()
        encoded = [self._images.image(size, (request_key(request), place)) for place, size in enumerate(images)]
        if stream.texts and (stream.texts[request.row] or request.messages):
            cache_buster = self._prompts.cache_buster(request) if request.begins_context else ""
            start = self._prompts.prefix(request).decode() + (f"{cache_buster} " if cache_buster else "")
            if self._adapter.has_roles and request.messages:
                system, parts = self._conversation(request.messages, start, encoded)
                return Prompt(earlier.parts + parts, earlier.system or system)
            text = _json_escape(start + stream.texts[request.row])
        elif stream.extras.batch_size > 1:
            text = b'","'.join(self._prompts.batch(request, self._format.template_tokens))
        else:
            text = self._prompts.new_tokens(request, self._format.template_tokens * request.begins_context)
        return Prompt(earlier.parts + self._adapter.user(text, encoded), earlier.system)

    def body(self, request: WorkloadRequest, prompt: Prompt) -> Parts:
        fields = self._classes[request.stream.name]
        if row := request.verbatim:
            return [b"{%b" % fields.of_row(request, row), row.prompt, b"}"]
        system = b'"system":%b,' % _encode(prompt.system) if prompt.system else b""
        head = b'{%b%b"%b":' % (fields.of(request), system, self._prompt_field)
        if self._adapter.has_roles or self._format.token_ids:
            return [head + b"[", *prompt.parts[:-1], prompt.parts[-1][:-1], b"]}"]  # less the last comma
        is_batch = request.stream.extras.batch_size > 1
        return [head + b'["', *prompt.parts, b'"]}'] if is_batch else [head + b'"', *prompt.parts, b'"}']

    def with_response(self, prompt: Prompt, response: Response) -> Prompt:
        turn = self._adapter.assistant(self._encoded(response))
        return prompt._replace(parts=[*prompt.parts, turn])

    def keep_response(self, request: WorkloadRequest, response: Response) -> None:
        self._prompts.keep_response(request, self._encoded(response))

    def _conversation(self, messages: Conversation, start: str, images: list[Parts]) -> tuple[str, Parts]:
        """`start` goes before the first message, and the images into the last, which must be the user's."""
        messages = [messages[0] | {"content": start + str(messages[0]["content"])}, *messages[1:]]
        last = []
        if images:
            text = str(messages.pop()["content"]) if messages[-1]["role"] == "user" else "."
            last = self._adapter.user(_json_escape(text), images)
        system, turns = self._adapter.conversation(messages)
        return system, [_inside(turns), *last]

    def _encoded(self, response: Response) -> bytes:
        if self._format.token_ids:
            return b"".join(b"%d," % token for token in response.token_ids)
        return _json_escape(response.text.decode(errors="replace"))


class _ClassFields:
    """All of a body but its prompt. --extra-body goes over the class's extra_body, and that over all else."""

    def __init__(self, request_format: RequestFormat, stream: RequestStream, priorities: list[int]) -> None:
        self._format, self._adapter = request_format, ADAPTERS[request_format.api]
        self._given = stream.extras.extra_body | request_format.extra_body
        self._length_field = self._choose_length_field()
        is_asked = request_format.always_ignores_eos or not stream.ends_itself
        self._is_full_length = request_format.ignore_eos and is_asked and "ignore_eos" not in self._given
        self._streaming = self._adapter.streaming(request_format.dialect)
        self._scheduling = self._scheduling_fields(stream, priorities)
        self._fixed = b"" if stream.verbatim else _inside(_without_none(self._fixed_fields(stream)))

    def of(self, request: WorkloadRequest) -> bytes:
        own = self._lengths(request.output_tokens, self._length_field)
        if model := request.model or self._format.model:
            own["model"] = model
        return _inside({name: value for name, value in own.items() if name not in self._given}) + self._fixed

    def of_row(self, request: WorkloadRequest, row: VerbatimRequest) -> bytes:
        """Its own fields stay as they are, unless the user has said otherwise."""
        fields: Fields = _decode_fields(row.fields)
        changes = _without_none(self._streaming) | _without_none(self._scheduling)
        if "stream_options" in changes and "stream_options" in fields:
            written = msgspec.json.decode(fields["stream_options"])
            changes["stream_options"] = (written if isinstance(written, dict) else {}) | changes["stream_options"]
        if request.model != row.model or not row.model:
            changes |= _without_none({"model": request.model or self._format.model})
        if limit := request.max_tokens:
            is_own = limit == row.max_tokens and not row.is_limit_added
            named: list[str | None] = [name for name in LENGTH_FIELDS if name in fields]
            for name in [None] if is_own else named or [self._length_field]:
                changes |= self._lengths(limit, name)
        return _inside(_without_none(fields | changes | self._given))

    def _lengths(self, tokens: int, length_field: str | None) -> Fields:
        limit = {length_field: tokens} if length_field else {}
        return limit | self._adapter.full_length(self._format.dialect, tokens) if self._is_full_length else limit

    def _choose_length_field(self) -> str | None:
        """Removing one of chat's two names with --extra-body selects the other."""
        if self._format.api in ("completions", "chat"):
            if "max_completion_tokens" in self._given:
                return "max_tokens"
            if "max_tokens" in self._given:
                return "max_completion_tokens"
        return self._adapter.length_field(self._format.dialect)

    def _scheduling_fields(self, stream: RequestStream, priorities: list[int]) -> Fields:
        dialect, fields = self._format.dialect, Fields()
        if any(priorities) and self._adapter.takes_priority:
            fields["priority"] = priority_value(dialect, stream.priority or 0, priorities)
        if dialect.name == "cbench":
            fields["tenant"] = stream.tenant or (None if stream.verbatim else stream.name)
            fields["deadline_ms"] = stream.deadline_s * 1e3 if stream.deadline_s else None
        return fields

    def _fixed_fields(self, stream: RequestStream) -> Fields:
        adapter, extras = self._adapter, stream.extras
        fields = self._streaming | adapter.settings(self._format.dialect) | self._scheduling
        fields["return_token_ids"] = self._format.return_token_ids or None
        fields |= adapter.tools(list(extras.tools), extras.tool_choice) if extras.tools else {}
        schema = adapter.schema(extras.json_schema) if extras.json_schema else {}
        given = dict(self._given)
        for name in schema.keys() & given.keys():  # two APIs keep the schema beside other settings, such as the effort
            given[name] = schema[name] | given[name] if isinstance(given[name], dict) else given[name]
        return fields | schema | given


def _without_none(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _inside(content: Fields | list[Fields]) -> bytes:
    """Its JSON without the brackets, and with a comma after each entry."""
    return _encode(content)[1:-1] + b"," if content else b""


def _json_escape(text: str) -> bytes:
    return _encode(text)[1:-1]
