"""The request bodies that the API accepts.

Every request field of OpenAI and vLLM is in one of three places. A field of a struct below is honoured. A field in
`UNSUPPORTED` is refused, unless its value asks for nothing. A field in `WITHOUT_EFFECT` cannot change the response.
Any other field is ignored with a warning in the log, as in vLLM, since routers add fields of their own.
"""

import logging
from functools import lru_cache
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from cbench.engine.server.responses import ApiError

log = logging.getLogger(__name__)

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
NonNegative = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Name = Annotated[str, Meta(max_length=256)]
MAX_MESSAGES = 10_000

_EMPTY: tuple[object, ...] = ("", [], {})
# Each field with the values that ask for nothing, beside null. They are compared by `_is_among`.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI
    "n": (1,),
    "best_of": (1,),
    "echo": (False, 0),
    "logprobs": (False,),  # 0 asks for the sampled token's
    "top_logprobs": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "response_format": ({}, {"type": "text"}),
    "modalities": ([], ["text"]),
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    "web_search_options": (),
    **dict.fromkeys(("suffix", "logit_bias", "functions", "audio", "moderation"), _EMPTY),
    # vLLM
    "min_p": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "stream_interval": (1,),
    "thinking_token_budget": (-1,),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "include_reasoning": (True,),
    "spaces_between_special_tokens": (True,),
    **dict.fromkeys(("use_beam_search", "continue_final_message", "return_prompt_text", "watermarking"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "logprob_token_ids"), _EMPTY),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), _EMPTY),
    **dict.fromkeys(("structured_outputs", "repetition_detection", "chat_template", "prompt_embeds"), _EMPTY),
    **dict.fromkeys(("cache_salt", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"), _EMPTY),
    # SGLang, TGI and llama.cpp
    "typical_p": (1,),
    "repeat_penalty": (1,),
    **dict.fromkeys(("max_new_tokens", "n_predict"), ()),
    **dict.fromkeys(("no_stop_trim", "return_hidden_states"), (False,)),
    **dict.fromkeys(("regex", "ebnf", "grammar", "json_schema", "stop_regex", "lora_path"), _EMPTY),
}
WITHOUT_EFFECT = frozenset(
    {
        # Labels and hints.
        *("user", "metadata", "store", "service_tier", "safety_identifier", "session_id", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        # Settings of features that are refused.
        *("parallel_tool_calls", "truncation_side", "return_tokens_as_token_ids", "routed_experts_prompt_start"),
        *("guided_decoding_backend", "guided_whitespace_pattern", "mm_processor_kwargs", "media_io_kwargs"),
        # vLLM reads these on other routes only.
        *("return_token_offsets", "return_mm_kwargs"),
    }
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    request_id: Name | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: NonNegative | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    stop_token_ids: Annotated[list[NonNegative], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[dict[str, object]] | None = None
    tool_choice: str | dict[str, object] | None = None
    tenant: Name | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    deadline_ms: Annotated[float, Meta(gt=0, le=1e12)] | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | list[int | str | list[int]]


class ContentPart(Struct):
    type: str
    text: str = ""


class FunctionCall(Struct):
    name: str
    arguments: object = None


class ToolCall(Struct):
    function: FunctionCall
    id: str = ""
    type: str = "function"


class ChatMessage(Struct, omit_defaults=True):
    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, object]:
        """Chat templates expect the content as one string, and a tool call's arguments as an object."""
        parts = self.content if isinstance(self.content, list) else [ContentPart("text", self.content or "")]
        if any(part.type != "text" for part in parts):
            raise ApiError(400, "messages may hold text only")
        message = msgspec.to_builtins(self) | {"content": "".join(part.text for part in parts)}
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if isinstance(function["arguments"], str):
                try:
                    function["arguments"] = msgspec.json.decode(function["arguments"] or "{}")
                except msgspec.DecodeError as error:
                    raise ApiError(400, f"the arguments of the call to {function['name']} are not JSON") from error
        return message


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, object] | None = None
    documents: list[dict[str, object]] | None = None
    reasoning_effort: str | None = None

    def template_variables(self) -> dict[str, object]:
        named = {"tools": self.tools, "documents": self.documents, "reasoning_effort": self.reasoning_effort}
        return {name: value for name, value in named.items() if value} | (self.chat_template_kwargs or {})


_CHAT_ONLY = dict.fromkeys(("tools", "chat_template_kwargs", "documents", "reasoning_effort"), _EMPTY)
Request = TypeVar("Request", bound=GenerationRequest)


def parse_request(data: bytes, kind: type[Request]) -> Request:
    unsupported = UNSUPPORTED if kind is ChatRequest else UNSUPPORTED | _CHAT_ONLY
    try:
        request = msgspec.json.decode(data, type=kind)
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        refused = [name for name in fields if name in unsupported and not _is_among(fields[name], unsupported[name])]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"the request body is not valid: {error}") from error
    if refused:
        raise ApiError(400, f"this server does not support {', '.join(refused)}; leave it out", "unsupported")
    if request.tool_choice != "none" and (request.tools or request.tool_choice not in (None, "auto")):
        message = 'this server does not parse tool calls; with tool_choice "none", tools are only put in the prompt'
        raise ApiError(400, message, "unsupported")
    if request.min_tokens and (not request.ignore_eos or request.stop_token_ids):
        message = "this server cannot mask stop tokens, so min_tokens needs ignore_eos: true and no stop_token_ids"
        raise ApiError(400, message, "unsupported")
    if unknown := fields.keys() - kind.__struct_fields__ - unsupported.keys() - WITHOUT_EFFECT:
        _warn_once(repr(sorted(unknown))[:200])
    return request


def _is_among(raw: msgspec.Raw, values: tuple[object, ...]) -> bool:
    """As in JSON, and unlike in Python, false is not 0."""
    value = msgspec.json.decode(raw)
    return value is None or any(
        value == other and isinstance(value, bool) == isinstance(other, bool) for other in values
    )


@lru_cache(maxsize=64)
def _warn_once(names: str) -> None:
    log.warning("Warning: ignoring request fields that this server does not know: %s", names)
