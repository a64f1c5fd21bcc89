"""Recognises a trace or a dataset by the names of its columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cbench.harness.workload.spec.units import unit_named
from cbench.harness.workload.spec.workload import Columns

# The names that each column may have, in lower case and without punctuation. An earlier name wins.
_COLUMN_NAMES = {
    "timestamp": "timestamp arrivedat time arrivaltime arrival scheduled",
    "input_length": "contexttokens requesttokens numprefilltokens inputlength inputtokens prompttokens promptlength "
    "inputlen promptlen prompttokenscount",
    "output_length": "generatedtokens responsetokens numdecodetokens outputlength outputtokens completiontokens "
    "outputlen outputtokenscount maxcompletiontokens maxtokens maxoutputtokens maxnewtokens",
    "hash_ids": "hashids",
    "cached_tokens": "cachedtokens cachedinputtokens cachedprompttokens numcachedtokens cachereadinputtokens "
    "cachereadtokens promptcachehittokens",
    "session": "sessionid",
    "delay": "delay",
    "prompt": "messages conversations conversation contents prompt textinput instruction question text texts query "
    "problem input inputs",
}
_TEXT_COLUMN_NAMES = {  # read only beside a prompt
    "context": "input context",
    "system": "system systemprompt instructions",
    "history": "history",
    "response": "reply completion response answer output",
}
# Columns that do not bear on the load, so that leaving them out needs no note.
_BOOKKEEPING = re.compile(
    r"|unnamed\d+|id|idx|index|(custom|request|record|question|prompt|conversation|chat|parentchat)id|method|url|stream"
    r"|totaltokens|logtype|elapsedtime|turn"
)


@dataclass(frozen=True)
class TraceFormat:
    """What a published format says about its units."""

    name: str
    marks: str  # the columns that identify it
    time_unit: str | None = None
    is_unit_certain: bool = True  # False where other tools write the same columns in other units
    block_tokens: int = 512


_FORMATS = (
    TraceFormat("Qwen-Bailian", "chatid hashids", "s", block_tokens=16),
    TraceFormat("Mooncake", "hashids", "ms", is_unit_certain=False),
    TraceFormat("aiperf", "textinput", "ms", is_unit_certain=False),
    TraceFormat("aiperf", "delay", "ms", is_unit_certain=False),
    TraceFormat("BurstGPT", "requesttokens", "s"),
    TraceFormat("Vidur", "numprefilltokens", "s"),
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


def recognise(names: Sequence[str], chosen: Columns | None) -> TraceLayout | None:
    """None unless the columns give a prompt or its length."""
    by_bare_name = {_bare(name): name for name in names}
    units = {}
    for name in names:
        stem, _, last = re.sub(r"[\W_]+", " ", name).strip().rpartition(" ")
        unit = unit_named(last)
        if stem and unit:
            units[name] = unit
            by_bare_name.setdefault(_bare(stem), name)
    mapped = {role: _bare(name) for role, name in chosen or () if name}
    if not set(mapped.values()) <= set(by_bare_name):
        return None
    columns = {role: by_bare_name[name] for role, name in mapped.items()}
    for role, aliases in (_COLUMN_NAMES | _TEXT_COLUMN_NAMES).items():
        found = [by_bare_name[alias] for alias in aliases.split() if alias in by_bare_name]
        free = [name for name in found if name not in columns.values()]
        if free and (role in _COLUMN_NAMES or "prompt" in columns):
            columns.setdefault(role, free[0])
    if "input_length" not in columns and "prompt" not in columns:
        return None
    return TraceLayout(
        next(form for form in _FORMATS if set(form.marks.split()) <= set(by_bare_name)),
        columns,
        {role: units[name] for role, name in columns.items() if name in units},
        [name for name in names if name not in columns.values() and not _BOOKKEEPING.fullmatch(_bare(name))],
    )


def missing_columns(names: Sequence[str], chosen: Columns | None) -> list[str]:
    return [name for _, name in chosen or () if name and _bare(name) not in map(_bare, names)]


def _bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
