"""Takes a row of a file as the whole body of a request, and finds the API that it was written for."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from cbench.harness.arrays import Mask
from cbench.harness.credentials import credentials_in
from cbench.harness.errors import BadInput
from cbench.harness.workload.requests import (
    APIS,
    IMAGES,
    LENGTH_FIELDS,
    PROMPT_FIELDS,
    SCHEMA,
    TOOLS,
    Api,
    VerbatimRequest,
    route_api,
)
from cbench.harness.workload.spec.units import MAX_TOKENS
from cbench.harness.workload.traces.conversations import BODY, Row
from cbench.harness.workload.traces.formats import TraceLayout

MAX_REQUEST_BYTES = 1 << 25
# Why a row is skipped, as a note puts it.
NO_REQUEST = "with no messages, prompt or input"
_SEVERAL_SEQUENCES = "with several sequences, for which TTFT and TPOT are not defined"
_BAD_FIELD = "with a model or a limit on tokens that cannot be read"
_TOO_LARGE = f"of over {MAX_REQUEST_BYTES >> 20} MiB"

_Limit: Any = Annotated[int, msgspec.Meta(le=MAX_TOKENS)] | None  # servers take 200.0 and "200" too
# Columns that describe a request, and that no API takes.
_ROLES_BESIDE = (
    "timestamp",
    "delay",
    "session",
    "input_length",
    "output_length",
    "cached_tokens",
    "cache_written",
    "hash_ids",
    "block_size",
    "response",
)
_KEYS_BESIDE = ("custom_id", "method", "url", "usage", "extra")
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "anthropic_version", "output_config"}
_ANTHROPIC_PARTS = {"tool_use", "tool_result", "image", "document", "redacted_thinking"}
_RESPONSES_FIELDS = {
    "max_output_tokens",
    "instructions",
    "tools",
    "reasoning",
    "text",
    "temperature",
    "store",
    "stream",
}
_EMBEDDINGS_FIELDS = {"encoding_format", "dimensions"}
_IMAGE_PARTS = {"image", "image_url", "input_image"}


def is_request(layout: TraceLayout) -> bool:
    return layout.columns.get("prompt") in PROMPT_FIELDS.values()


def verbatim_request(row: Row, layout: TraceLayout) -> VerbatimRequest | str:
    """A text says why the row is none."""
    body: Any = row.get(BODY)
    if body is None:
        beside = {*_KEYS_BESIDE, *(layout.columns.get(role) for role in _ROLES_BESIDE)} - set(LENGTH_FIELDS)
        beside |= {"type"} if row.get("type") == "mooncake_trace" else set()  # aiperf's name for the file's format
        extra = row["extra"] if isinstance(row.get("extra"), dict) else {}  # aiperf's
        body = {key: value for key, value in row.items() if key not in beside} | extra  # type: ignore[operator]
    name = layout.columns.get("prompt", "")
    if not (is_request(layout) and isinstance(prompt := body.get(name), str | list) and prompt):
        return NO_REQUEST
    is_batch = name == "prompt" and isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    if is_batch or body.get("n") not in (None, 1):
        return _SEVERAL_SEQUENCES
    own_limit = next((body[key] for key in LENGTH_FIELDS if body.get(key) is not None), None)
    try:
        limit = msgspec.convert(row.get("output_length") if own_limit is None else own_limit, _Limit, strict=False)
        model = msgspec.convert(body.get("model"), str | None)
    except msgspec.ValidationError:
        return _BAD_FIELD
    fields = {key: value for key, value in body.items() if key != name}
    encoded = msgspec.json.encode({name: prompt})[1:-1], msgspec.json.encode(fields)
    if sum(map(len, encoded)) > MAX_REQUEST_BYTES:
        return _TOO_LARGE
    parts = set(_part_types(prompt))
    return VerbatimRequest(
        *encoded,
        apis=_apis(row, body, name, parts),
        model=model,
        max_tokens=limit if limit and limit > 0 else None,  # llama.cpp's -1 is no limit
        is_limit_added=own_limit is None and limit is not None,
        features=_features(body, parts),
        secrets=tuple(secret for _, secret in credentials_in(fields)),
    )


def token_ids_in(prompt: object) -> int:
    """0 for a prompt of text."""
    if not isinstance(prompt, list):
        return 0
    return sum(token_ids_in(part) if isinstance(part, list) else type(part) is int for part in prompt)


def check_one_api(requests: list[Any], keep: Mask, path: str, locate: Callable[[int], str]) -> None:
    possible, since = set(APIS), 0
    for row in np.flatnonzero(keep).tolist():
        apis = requests[row].apis
        if possible.isdisjoint(apis):
            raise BadInput(
                f"{path}: {locate(row)} is written for the {apis[0]} API, and {locate(since)} for the "
                f"{requests[since].apis[0]} API; a run speaks one, so split the file"
            )
        if not possible.issubset(apis):
            possible, since = possible.intersection(apis), row


def _apis(row: Row, body: Row, name: str, parts: set[str]) -> tuple[Api, ...]:
    """Chat and Messages have a common part, and so have Responses and embeddings."""
    stated = route_api(str(row.get("url") or "").partition("?")[0].rstrip("/"))
    if stated and PROMPT_FIELDS[stated] == name:
        return (stated,)
    if name == "prompt":
        return ("completions",)
    if name == "messages":
        tools = body["tools"] if isinstance(body.get("tools"), list) else []
        has_tools = any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)  # type: ignore[attr-defined]
        is_anthropics = has_tools or body.keys() & _ANTHROPIC_FIELDS or parts & _ANTHROPIC_PARTS or "params" in row
        return ("messages",) if is_anthropics else ("chat", "messages")
    prompt = body[name]
    if body.keys() & _EMBEDDINGS_FIELDS or (isinstance(prompt, list) and not isinstance(prompt[0], dict)):
        return ("embeddings",)
    return (
        ("responses",) if body.keys() & _RESPONSES_FIELDS or isinstance(prompt, list) else ("responses", "embeddings")
    )


def _part_types(content: object) -> Iterator[str]:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict):
            yield str(part.get("type"))
            yield from _part_types(part.get("content"))


def _features(body: Row, parts: set[str]) -> frozenset[str]:
    formats = [body.get("response_format")]
    formats += [
        section.get("format") for key in ("text", "output_config") if isinstance(section := body.get(key), dict)
    ]
    has = {
        TOOLS: body.get("tools") and body.get("tool_choice") != "none",
        SCHEMA: any(isinstance(form, dict) and form.get("type") != "text" for form in formats),
        IMAGES: parts & _IMAGE_PARTS,
    }
    return frozenset(name for name, given in has.items() if given)
