"""Recognises a trace or a dataset by the names of its columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cbench.harness.workload.spec.units import unit_named
from cbench.harness.workload.spec.workload import Columns

# The names that each column may have, in lower case and without punctuation. An earlier name wins.
_COLUMN_NAMES = {
    "timestamp": "timestamp arrivedat time arrivaltime arrival scheduled starttime timestampstartunix requeststart",
    "input_length": "contexttokens requesttokens numprefilltokens inputlength inputtokens prompttokens promptlength "
    "inputlen promptlen prompttokenscount",
    "output_length": "generatedtokens responsetokens numdecodetokens outputlength outputtokens completiontokens "
    "outputlen outputtokenscount maxcompletiontokens maxtokens maxoutputtokens maxnewtokens",
    "hash_ids": "hashids",
    "cached_tokens": "cachedtokens cachedinputtokens cachedprompttokens numcachedtokens cachereadinputtokens "
    "cachereadtokens promptcachehittokens",
    "session": "sessionid",
    "prefix_group": "prefixgroup",
    "prefix_length": "prefixlength",
    "delay": "delay",
    "prompt": "messages conversations conversation contents prompt textinput instruction question text texts query "
    "problem input inputs chatmessages",
}
_LOG_COLUMN_NAMES = {"timestamp": "created createdat"}  # read only beside a length; in a dataset they are no arrivals
# guidellm's and Baseten's names, which are read only where no other column has the role.
_LAST_COLUMN_NAMES = {
    "timestamp": "relativetimestamp relativetimestamps",
    "input_length": "inputtokenscount inputtokenscounts prompttokenscounts",
    "output_length": "completiontokenscount completiontokenscounts outputtokenscounts",
    "hash_ids": "totalhashes",
    "session": "providedsessionid poormansessionid",
}
# guidellm takes these for a prompt. Logs use them for other things, so they count only in a file that has no other.
_LOOSE_PROMPTS = re.compile(r"prompts|instructions|questions|content|contexts?|turns?")
_NESTED_ROLES = ("timestamp", "input_length", "output_length", "cached_tokens", "session")
_TEXT_COLUMN_NAMES = {  # read only beside a prompt
    "context": "input context",
    "system": "system systemprompt instructions systemprompts prefix prefixes",
    "history": "history",
    "response": "reply completion response answer output",
}
# Columns that do not bear on the load, so that leaving them out needs no note.
_BOOKKEEPING = re.compile(
    r"|unnamed\d+|id|idx|index|(custom|request|record|question|prompt|conversation|chat|parentchat)id|method|url|stream"
    r"|(usage)?totaltokens|logtype|elapsedtime|turn|object|body|params|modelinput|request|payload"
)


@dataclass(frozen=True)
class TraceFormat:
    """What a published format says about its units."""

    name: str
    marks: str  # the columns that identify it
    time_unit: str | None = None
    is_unit_certain: bool = True  # False where other tools write the same columns in other units
    block_tokens: int = 512
    is_only_for_whole: bool = False  # the columns are so common that the unit is assumed only for whole numbers
    counts_seconds: bool = False  # whole numbers with no unit are read as seconds, like fractions


_FORMATS = (
    TraceFormat("Qwen-Bailian", "chatid hashids", "s", block_tokens=16),
    TraceFormat("Mooncake", "hashids", "ms", is_unit_certain=False),
    TraceFormat("aiperf", "textinput", "ms", is_unit_certain=False),
    TraceFormat("aiperf", "delay", "ms", is_unit_certain=False),
    TraceFormat("BurstGPT", "requesttokens", "s"),
    TraceFormat("Vidur", "numprefilltokens", "s"),
    *(
        TraceFormat("aiperf", f"timestamp {prompt}", "ms", is_unit_certain=False, is_only_for_whole=True)
        for prompt in ("payload", "messages", "text", "texts")
    ),
    TraceFormat("generic", ""),
)


@dataclass(frozen=True)
class TraceLayout:
    format: TraceFormat
    columns: dict[str, str]  # from each role to the file's name for it
    units: dict[str, str]  # by role, where the name has one, as in `timestamp_ms`
    unused: list[str]

    @property
    def is_sharegpt(self) -> bool:
        return _bare(self.columns.get("prompt", "")) == "conversations"

    @property
    def counts_cache_apart(self) -> bool:
        """In Anthropic's API, input_tokens are only those that were neither read from the cache nor written to it."""
        names = (self.columns.get(role, "") for role in ("cached_tokens", "cache_written"))
        return any(_is_beside(name, self.columns.get("input_length", "")) for name in names)


def recognise(names: Sequence[str], chosen: Columns | None) -> TraceLayout | None:
    """None unless the columns give a prompt or its length."""
    by_bare_name = {_bare(name): name for name in names}
    units, nested = {}, dict[str, str]()  # a name like usage.prompt_tokens also goes by its last part
    for name in sorted(names, key=lambda name: name.count(".")):
        stem, _, last = re.sub(r"[\W_]+", " ", name).strip().rpartition(" ")
        unit, leaf = unit_named(last), _bare(name.rpartition(".")[2])
        if stem and unit:
            units[name] = unit
            by_bare_name.setdefault(_bare(stem), name)
            leaf = leaf.removesuffix(_bare(last))
        if leaf != "time":  # within an object, that is as often a duration
            nested.setdefault(leaf, name)
    mapped = {role: _bare(name) for role, name in chosen or () if name}
    if not set(mapped.values()) <= set(by_bare_name):
        return None
    columns = {role: by_bare_name[name] for role, name in mapped.items()}

    def assign(all_aliases: dict[str, str]) -> None:
        for role, aliases in all_aliases.items():
            known = nested | by_bare_name if role in _NESTED_ROLES else by_bare_name
            free = [alias for alias in aliases.split() if alias in known and known[alias] not in columns.values()]
            if free:  # a count goes before a limit, and then a plain column before a nested one
                best = min(free, key=lambda alias: (alias.startswith("max"), alias not in by_bare_name))
                columns.setdefault(role, known[best])

    assign(_COLUMN_NAMES)
    assign(_TEXT_COLUMN_NAMES if "prompt" in columns else {})
    assign(_LOG_COLUMN_NAMES if "input_length" in columns else {})
    assign(_LAST_COLUMN_NAMES)
    length = columns.get("input_length", "")
    is_guidellms = "prompt" not in columns and _bare(length).endswith("tokenscount")
    if is_guidellms and (prompt := loose_prompt(n for n in names if _bare(n) != "turn" and n not in columns.values())):
        columns["prompt"] = prompt
        assign(_TEXT_COLUMN_NAMES)
    if _bare(columns.get("hash_ids", "")) == "totalhashes":
        assign({"block_size": "blocksize"})
    if _bare(columns.get("timestamp", "")).startswith("relativetimestamp"):
        units.setdefault(columns["timestamp"], "s")
    for name in names:
        if "creation" in name.lower() and _is_beside(name, length) and name not in columns.values():
            columns["cache_written"] = name
    if "prompt" in columns or not {"prefix_group", "prefix_length"} <= columns.keys():
        columns = {role: name for role, name in columns.items() if not role.startswith("prefix_")}
    if "input_length" not in columns and "prompt" not in columns:
        return None
    return TraceLayout(
        next(form for form in _FORMATS if set(form.marks.split()) <= set(by_bare_name)),
        columns,
        {role: units[name] for role, name in columns.items() if name in units},
        [name for name in names if name not in columns.values() and not _BOOKKEEPING.fullmatch(_bare(name))],
    )


def loose_prompt(names: Iterable[str]) -> str | None:
    return next((name for name in names if _LOOSE_PROMPTS.fullmatch(_bare(name))), None)


def _is_beside(name: str, length: str) -> bool:
    """Whether it is one of Anthropic's counts beside input_tokens. In OpenTelemetry, input_tokens include them."""
    parent, _, leaf = _bare(length).rpartition("inputtokens")
    counts = (f"{parent}cachereadinputtokens", f"{parent}cachecreationinputtokens")
    return bool(length) and not leaf and "genai" not in parent and _bare(name) in counts


def missing_columns(names: Sequence[str], chosen: Columns | None) -> list[str]:
    return [name for _, name in chosen or () if name and _bare(name) not in map(_bare, names)]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
