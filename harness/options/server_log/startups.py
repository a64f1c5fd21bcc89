"""Finds a server's start-ups in a log, however that was saved and however long it is."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cbench.harness.errors import BadInput
from cbench.harness.options.server_log.fields import Fields, is_closed, read_fields
from cbench.harness.workload.traces.encoding import open_text

_COUNT = r"\d[\d,]{0,15}"
# Each kind of line, by a text that is quick to search for.
_LINES = {
    "args: ": r"non-default args: \{(?P<changed_args>.*)|args: Namespace\((?P<all_args>.*\bkv_cache_dtype=.*)",
    "server_args=": r"server_args=(?:ServerArgs\(|\{)(?P<sglang_args>.*)",
    "LLM engine (": r"an? (?P<engine>V\d )?LLM engine \(v?(?P<version>[^)]*)\) with config: (?P<config>.*)",
    "API server version ": r"vLLM API server version (?P<version>\S+)",
    "is enabled with max_num": rf"is enabled with max_num_batched_tokens=(?P<token_budget>{_COUNT})",
    "max_model_len: ": rf"Auto-fit max_model_len: (?:reduced from \d+ to |using max_model_len=)(?P<context>{_COUNT})",
    "KV cache size: ": rf"(?<!CPU )KV cache size: (?P<tokens>{_COUNT}) tokens",
    "Available KV": r"Available KV cache memory: (?P<gib>\d{1,9}\.\d+) GiB",
    "Extended KV": r"Extended KV cache to \d+ blocks \((?P<final_gib>\d{1,9}\.\d+) GiB\)",
    " blocks: ": rf"# (?:GPU|cuda|rocm) blocks: (?P<blocks>{_COUNT})",
    "max_total_num_tokens=": rf"max_total_num_tokens=(?P<tokens>{_COUNT}), (?P<limits>.*max_prefill_tokens=.*)",
    "Cache is allocated": rf"KV Cache is allocated\..*#tokens: (?P<pool_tokens>{_COUNT}),",
}
_ARGS = {"changed_args": "vllm", "all_args": "vllm", "sglang_args": "sglang"}
_SIZES = ("tokens", "gib", "final_gib", "blocks", "pool_tokens")
_CHUNK = 1 << 22  # characters
_COLOUR = re.compile(r"(?:\x1b|\^\[|#033|\\x1b)\[[\d;]*[A-Za-z]")
_REQUEST = re.compile(r"Received request|Request \S+ details|prompt[:=]|(?:Receive|Finish): obj=")
_CONTAINER_LINE = re.compile(r"\S+ std(?:out|err) ([PF]) (.*)")  # as Kubernetes' nodes store them; P is a part
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE")
_SOURCE = re.compile(r"\[pod/\S+\]|[\w.-]+ +\|")  # kubectl logs --prefix, and docker compose
_RANK = re.compile(r"pid=\d+|\b[DT]P\d+")


@dataclass
class Startup:
    """What one start of a server printed. Its arguments may hold secrets."""

    runtime: str = "vllm"
    args: Fields = field(default_factory=dict, repr=False)
    config: Fields = field(default_factory=dict, repr=False)  # what the server made of them
    has_args: bool = False
    lists_only_changes: bool = False
    is_cut: bool = False  # its line of arguments is
    facts: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, dict[str, float]] = field(default_factory=dict)  # of the KV cache, by unit and rank

    def size(self, unit: str) -> float | None:
        """The smallest rank's, which limits all of them."""
        return min(self.sizes.get(unit, {}).values(), default=None)


def find_startups(path: Path) -> list[Startup]:
    startups, latest, version = list[Startup](), dict[str, Startup](), {}
    for prefix, found in _findings(path):
        source = match[0] if (match := _SOURCE.match(prefix)) else ""
        if found.keys() == {"version"}:  # it comes before the arguments
            version = found
            continue
        if _begins_anew(latest.get(source), found):
            latest[source] = Startup(facts=version)
            startups.append(latest[source])
            version = {}
        if source in latest:
            _add(latest[source], found, rank=" ".join(_RANK.findall(prefix)))
    if not startups:
        raise BadInput(
            f"--server-log {path} holds no start-up of vLLM or SGLang; save the log from its first line, so that it "
            "has 'non-default args:', 'args: Namespace(' or 'server_args='"
        )
    return startups


def _begins_anew(current: Startup | None, found: dict[str, str]) -> bool:
    """Ranks and API servers repeat these lines, but before any of them has a cache."""
    if kind := next((kind for kind in _ARGS if kind in found), None):
        return not current or bool(current.sizes or current.config) or current.args != read_fields(found[kind])
    if "config" not in found:
        return False
    has_ranks = current and current.has_args and current.config.get("data_parallel_size", 1) != 1
    return not current or bool(current.sizes and not has_ranks)


def _add(startup: Startup, found: dict[str, str], rank: str) -> None:
    for name, text in found.items():
        if name in _ARGS:
            startup.runtime, startup.has_args, startup.is_cut = _ARGS[name], True, not is_closed(text)
            startup.args, startup.lists_only_changes = read_fields(text), name == "changed_args"
            if startup.is_cut and startup.args:
                startup.args.popitem()
        elif name in ("config", "limits"):
            startup.config = read_fields(text)
        elif name in _SIZES:
            startup.sizes.setdefault(name, {})[rank] = float(text.replace(",", ""))
        else:
            startup.facts[name] = text.strip()


def _findings(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """What stands before each line that matters, and what its pattern found. A logged prompt may quote such a line."""
    for chunk in _chunks(path):
        starts = {start for marker in _LINES for start in _line_starts(chunk, marker)}
        for start in sorted(starts):
            line = _COLOUR.sub("", _whole_line(chunk, start))
            matches = (re.search(pattern, line) for marker, pattern in _LINES.items() if marker in line)
            match = min(filter(None, matches), key=re.Match.start, default=None)
            if match and not _REQUEST.search(line, 0, match.start()):
                yield (
                    line[: match.start()],
                    {name: text for name, text in match.groupdict().items() if text is not None},
                )


def _chunks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while chunk := file.read(_CHUNK):
            chunk += file.readline(_CHUNK)
            is_part = _unwrapped(chunk[chunk.rfind("\n", 0, -1) + 1 :].rstrip("\n"))[1]
            yield chunk + (file.read(_CHUNK) + file.readline(_CHUNK) if is_part else "")


def _line_starts(chunk: str, marker: str) -> Iterator[int]:
    end = 0
    while end >= 0 and (position := chunk.find(marker, end)) >= 0:
        yield chunk.rfind("\n", 0, position) + 1
        end = chunk.find("\n", position)


def _whole_line(chunk: str, start: int) -> str:
    """Container runtimes store a long line in parts of 16 KiB."""
    parts, is_part = [], True
    while is_part and start < len(chunk):
        end = chunk.find("\n", start) % (len(chunk) + 1)
        text, is_part = _unwrapped(chunk[start:end])
        parts.append(text)
        start = end + 1
    return "".join(parts).rstrip()


def _unwrapped(line: str) -> tuple[str, bool]:
    """The server's own text in a stored line, and whether the next line goes on with it."""
    if stored := _CONTAINER_LINE.fullmatch(line):
        return stored[2], stored[1] == "P"
    prefix, brace, rest = line.partition("{")
    try:
        record = json.loads(brace + rest)
    except (ValueError, RecursionError):
        return line, False
    text = next((record[key] for key in _MESSAGE_KEYS if isinstance(record.get(key), str)), None)
    if text is None:
        return line, False
    return prefix + text, "stream" in record and not text.endswith("\n")
