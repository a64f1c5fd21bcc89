"""The bodies that the API accepts, and its errors."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str = "invalid_request", **extra: Any) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}, **extra}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Struct, kw_only=True):
    """Unknown fields are ignored. Known ones that would change the reply, and are not built, are refused."""

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tenant: Annotated[str, Meta(max_length=256)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    deadline_ms: Annotated[float, Meta(gt=0, le=1e12)] | None = None

    n: int | None = None
    best_of: int | None = None
    echo: Any = None
    suffix: Any = None
    logprobs: Any = None
    logit_bias: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    tools: Any = None
    response_format: dict[str, Any] | None = None

    def unsupported(self) -> list[str]:
        off_by_default = ("echo", "suffix", "logprobs", "logit_bias", "presence_penalty", "frequency_penalty", "tools")
        asked = {name: getattr(self, name) for name in off_by_default}
        asked |= {"n": self.n not in (None, 1), "best_of": self.best_of not in (None, 1)}
        asked["response_format"] = self.response_format and self.response_format.get("type") != "text"
        return [name for name, value in asked.items() if value]


class CompletionBody(Body):
    prompt: str | list[int | str | list[int]]


class Part(Struct):
    type: str
    text: str = ""


class ChatMessage(Struct):
    role: str
    content: str | list[Part] | None = None

    def as_text(self) -> dict[str, str]:
        parts = self.content if isinstance(self.content, list) else [Part("text", self.content or "")]
        if any(part.type != "text" for part in parts):
            raise ApiError(400, "messages may hold text only")
        return {"role": self.role, "content": "".join(part.text for part in parts)}


class ChatBody(Body):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Count | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    try:
        body = msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"the request's body is not valid: {error}") from error
    if names := body.unsupported():
        raise ApiError(400, f"this server does not support {', '.join(names)}; leave it out", "unsupported")
    return body
