"""Finds the rows in an item that is none itself: a session of requests, a captured call, or numbered turns."""

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from cbench.harness.workload.traces.conversations import Omissions, Row, Skipped, dotted
from cbench.harness.workload.traces.formats import loose_prompt, recognise
from cbench.harness.workload.traces.spans import is_genai_span, span_row

_NUMBERED = re.compile(r"(.+)[-_ ](\d{1,6})")
_PAUSE = re.compile(r"(?i)requeue[-_ ]delays?")
_PLACEHOLDER = Skipped("row", "with SPEED-Bench's placeholder for a text that has to be fetched")


def rows_within(item: dict[str, Any], session: str, omitted: Omissions) -> list[object] | None:
    """None if it is no such item. A row that cannot be read is None. `session` is a name that no other item has."""
    if isinstance(payloads := item.get("payloads"), list):  # aiperf's inputs.json
        shared = _without(item, "payloads") | {"session_id": session}
        return [shared | {"payload": payload} for payload in payloads] or [None]
    if "captureData" in item:
        return [_captured_call(item)]
    if is_genai_span(item):
        return [span_row(item, None, omitted)]
    if isinstance(spans := item.get("spans"), list) and any(map(is_genai_span, spans)):
        omitted.fields |= dict.fromkeys(_without(item, "spans", "session_id", "trace_id"))
        return [span_row(span, item.get("session_id") or item.get("trace_id") or session, omitted) for span in spans]
    if turns := numbered_turns(tuple(item)):
        return list(_turn_rows(item, turns, session)) or [None]
    return None


def _without(item: Row, *keys: str) -> Row:
    return {key: value for key, value in item.items() if key not in keys}


def _captured_call(item: Row) -> Row | None:
    """SageMaker's data capture. A response that was streamed is no JSON, and the request then has no counts."""
    flat, usage = dotted(item), None

    def decoded(side: str) -> dict[str, Any]:
        data: Any = flat[f"captureData.{side}.data"]
        is_base64 = flat.get(f"captureData.{side}.encoding", "BASE64") == "BASE64"
        return msgspec.json.decode(b64decode(data) if is_base64 else data, type=dict)

    unreadable = (KeyError, TypeError, ValueError, msgspec.DecodeError)
    with suppress(*unreadable):
        usage = decoded("endpointOutput").get("usage")
    with suppress(*unreadable):
        row = {"timestamp": flat["eventMetadata.inferenceTime"], "payload": decoded("endpointInput")}
        return row | (dotted(usage, "usage.") if isinstance(usage, dict) else {})
    return None


@lru_cache(maxsize=256)
def numbered_turns(names: tuple[str, ...]) -> list[dict[str, str]]:
    """For columns like prompt_0 and prompt_1: each turn's, from its plain name to the file's. Empty for other columns.

    A column with no number belongs to the first turn, but an output length holds for every turn that has none.
    """
    numbered: dict[int, dict[str, str]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, map(str.strip, names))):
        numbered.setdefault(int(match[2]), {})[match[1]] = next(n for n in names if n.strip() == match[0])
    turns = [numbered[number] for number in sorted(numbered)]
    if not any(recognise(list(turn), None) or loose_prompt(turn) for turn in turns):
        return []
    plain = {name: name for name in names if not _NUMBERED.fullmatch(name.strip())}
    limit = {name: name for name in _named("output_length", plain)}
    turns = [plain | turns[0], *(turn if _named("output_length", turn) else limit | turn for turn in turns[1:])]
    for turn in turns:
        if not recognise(list(turn), None) and (name := loose_prompt(turn)):
            turn["prompt"] = turn.pop(name)
    for turn in turns[1:]:  # a system prompt cannot follow the history, so it keeps a name that is not used
        for name in _named("system", turn):
            turn[turn[name]] = turn[name]
            del turn[name]
    return turns


def _named(role: str, names: Iterable[str]) -> list[str]:
    layout = recognise(["prompt", *names], None)
    return [layout.columns[role]] if layout and role in layout.columns else []


def _turn_rows(item: Row, turns: list[dict[str, str]], session: str) -> Iterator[Row]:
    """A shorter session leaves its last cells empty. guidellm's requeue_delay is the pause after a turn, in seconds."""
    pause = None
    for turn in turns:
        row = {plain: item[name] for plain, name in turn.items() if item[name] not in (None, "")}
        if any(plain != turn[plain] for plain in row):
            name = next(filter(_PAUSE.fullmatch, row), "")
            before, pause = pause, row.pop(name, None)
            yield row | {"session_id": session, "delay_s": before or 0}


def speed_bench_rows(item: dict[str, Any]) -> list[object] | None:
    """In SPEED-Bench, `messages` are the user's side of a conversation. None for a row of any other dataset."""
    name, messages = item.get("question_id"), item.get("messages")
    if not (isinstance(name, str) and len(name) == 32 and "category" in item and isinstance(messages, list)):
        return None
    if not all(isinstance(message, dict) and message.get("role") in ("system", "user") for message in messages):
        return None
    if any(str(message.get("content")).startswith("FULL BENCHMARK DATA SHOULD BE FETCHED") for message in messages):
        return [_PLACEHOLDER]
    is_session = sum(message["role"] == "user" for message in messages) > 1
    return [_without(item, "messages") | {"turns": messages}] if is_session else None
