"""Response bodies, in the shapes of OpenAI's completions and chat APIs."""

import secrets
import time

import msgspec
from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from cbench.engine.core.request import RequestStats

DONE_EVENT = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


class ErrorDetail(Struct):
    message: str
    type: str
    param: None
    code: str


class ErrorResponse(Struct, omit_defaults=True):
    error: ErrorDetail
    cbench: RequestStats | None = None


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str = "invalid_request", stats: RequestStats | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.body = ErrorResponse(ErrorDetail(printable(message), kind, None, code), stats)


class PromptTokensDetails(Struct, gc=False):
    cached_tokens: int


class Usage(Struct, omit_defaults=True, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None


class Message(Struct, omit_defaults=True, gc=False):
    content: str
    role: str | None = None


class Choice(Struct, kw_only=True, gc=False):
    index: int = 0
    text: str | UnsetType = UNSET
    message: Message | UnsetType = UNSET
    delta: Message | UnsetType = UNSET
    logprobs: None = None
    finish_reason: str | None = None
    token_ids: list[int] | UnsetType = UNSET


class Completion(Struct, omit_defaults=True, gc=False):
    """A whole response, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None
    cbench: RequestStats | None = None


class ResponseBuilder:
    """Builds the bodies of one response."""

    def __init__(self, model: str, prompt_tokens: int, *, chat: bool, stream: bool, request_id: str | None) -> None:
        self.id = f"{'chatcmpl' if chat else 'cmpl'}-{request_id or secrets.token_hex(12)}"
        chat_object = "chat.completion.chunk" if stream else "chat.completion"
        self._object = chat_object if chat else "text_completion"
        self._model, self._created, self._prompt_tokens = model, int(time.time()), prompt_tokens
        self._chat, self._stream = chat, stream
        self._role: str | None = "assistant"
        self._head = self._tail = b""

    def choice(self, text: str) -> Choice:
        if not self._chat:
            return Choice(text=text)
        message = Message(text, self._role)
        self._role = None  # only the first chunk names it
        return Choice(delta=message) if self._stream else Choice(message=message)

    def usage(self, output_tokens: int, stats: RequestStats | None = None) -> Usage:
        details = PromptTokensDetails(stats.cached_tokens) if stats else None
        return Usage(self._prompt_tokens, output_tokens, self._prompt_tokens + output_tokens, details)

    def completion(self, choices: list[Choice], usage: Usage | None, stats: RequestStats | None = None) -> Completion:
        return Completion(self.id, self._object, self._created, self._model, choices, usage, stats)

    def token_event(self, text: str, output_tokens: int | None) -> bytes:
        """A chunk in the middle of a stream, with running usage if `output_tokens` is given.

        This runs for every token, so all that comes before the text is encoded once.
        """
        if not self._head:
            first_usage = None if output_tokens is None else self.usage(output_tokens)
            first = sse_event(self.completion([self.choice(text)], first_usage))
            self._head, _, tail = sse_event(self.completion([self.choice("")], None)).rpartition(b'""')
            self._tail = tail.removesuffix(b"}\n\n")
            return first
        if output_tokens is None:
            return b"%b%b%b}\n\n" % (self._head, _encode(text), self._tail)
        usage = _encode(Usage(self._prompt_tokens, output_tokens, self._prompt_tokens + output_tokens))
        return b'%b%b%b,"usage":%b}\n\n' % (self._head, _encode(text), self._tail, usage)


def sse_event(body: Struct) -> bytes:
    return b"data: %b\n\n" % _encode(body)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(body), status=status, content_type="application/json")


def printable(text: str) -> str:
    """aiohttp keeps the invalid bytes of a path or header as surrogates, which JSON cannot hold."""
    return text.encode(errors="replace").decode()
