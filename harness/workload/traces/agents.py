"""Recognises the traces of agents, whose items are not plain rows, and opens them."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import msgspec

from cbench.harness.errors import BadInput
from cbench.harness.workload.traces.encoding import binary_format, open_text

AgentFormat = Literal["Weka", "aiperf", "TraceLab"]

_HEAD_CHARACTERS = 1 << 22
_MARKS: dict[AgentFormat, str] = {
    "Weka": r'"requests"\s*:\s*\[\s*\{[^\[\]]*"(in|agent_id)"\s*:|"hash_id_scope"\s*:',
    "aiperf": r'(?<!\\)"(forks|spawns|pre_session_spawns)"\s*:\s*\[',
    "TraceLab": r'(?<!\\)"input_tokens_total"\s*:',
}
_TRACELAB_INPUTS = ("user_message", "tool_result")  # its other events are parts of the response


def files_of(path: Path) -> list[Path]:
    """A folder has a file for each session."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if re.fullmatch(r"(?i)[^.].*\.jsonl?(\.gz)?", file.name))


def agent_format(path: Path) -> AgentFormat | None:
    for file in files_of(path)[:1]:
        if binary_format(file):
            return None
        with open_text(file) as text:
            head = text.read(_HEAD_CHARACTERS)
        if re.match(r"\s*[\[{]", head) or '\n{"' in head:
            return next((name for name, mark in _MARKS.items() if re.search(mark, head)), None)
    return None


def json_items(path: Path, skipped: list[str]) -> Iterator[tuple[str, Any]]:
    """The objects of JSON Lines, of an array or of whole files, each with its place. Other lines go to `skipped`."""
    for file in files_of(path):
        with open_text(file) as text:
            if re.match(r"\s*(\[\s*\{|\{\s*\n)", text.read(4096)):
                text.seek(0)
                yield from _whole_file(file, text.read())
                continue
            text.seek(0)
            for number, line in enumerate(text, 1):
                try:
                    yield f"{file}: line {number}", msgspec.json.decode(line, type=dict)
                except (msgspec.DecodeError, RecursionError):
                    whose = f" of {file.name}" if file != path else ""
                    skipped += [f"line {number}{whose}"] if line.strip() else []


def _whole_file(file: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        content = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{file} cannot be read as a trace: {error}") from error
    if isinstance(content, list):
        return ((f"{file}: item {number}", item) for number, item in enumerate(content, 1))
    return iter([(str(file), content)])


class _Event(msgspec.Struct):
    event_type: str = ""
    timestamp: datetime | None = None


class _Round(msgspec.Struct):
    session_id: str | int
    input_tokens_total: int | None
    output_tokens: int | None = None
    prefix_tokens: int | None = None
    round_index: int = 0
    timing_events: list[_Event] = []

    def times(self, *, of_input: bool) -> list[float]:
        events = (event for event in self.timing_events if (event.event_type in _TRACELAB_INPUTS) is of_input)
        return [event.timestamp.timestamp() for event in events if event.timestamp]


def tracelab_rows(items: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, dict[str, object]]]:
    """A round is sent when its last input has come. Its pause is the time since the last response ended."""
    sessions: dict[str | int, list[tuple[str, _Round]]] = {}
    for place, item in items:
        try:
            found = msgspec.convert(item, _Round)
        except msgspec.ValidationError as error:
            raise BadInput(f"{place} is not a round in TraceLab's format: {error}") from error
        sessions.setdefault(found.session_id, []).append((place, found))
    for name, rounds in sessions.items():
        ended_s = None
        for number, (place, each) in enumerate(sorted(rounds, key=lambda pair: pair[1].round_index)):
            outputs = each.times(of_input=False)
            sent_s = max(each.times(of_input=True), default=min(outputs, default=None))
            row: dict[str, object] = {
                "session_id": str(name),
                "input_length": each.input_tokens_total,
                "output_length": each.output_tokens,
                "cached_tokens": each.prefix_tokens or 0,
                "delay_s": max(sent_s - ended_s, 0.0) if sent_s and ended_s else 0.0,
            }
            yield place, row | ({"timestamp_s": sent_s} if sent_s and not number else {})
            ended_s = max(outputs, default=sent_s)
