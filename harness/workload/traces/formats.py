"""The trace formats, told apart by the names of their columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cbench.harness.workload.spec.units import unit_named
from cbench.harness.workload.spec.workload import Columns


@dataclass(frozen=True)
class TraceFormat:
    """Each column is a list of the names that it may have, in lower case and without punctuation."""

    name: str
    timestamp: str
    input_length: str
    output_length: str
    needs: str = ""  # columns that tell it from the formats below it
    time_unit: str | None = None
    block_tokens: int = 512
    prompt: str = ""
    reply: str = ""
    hash_ids: str = "hashids"


FORMATS = (
    TraceFormat("Azure", "timestamp", "contexttokens", "generatedtokens"),
    TraceFormat("Qwen-Bailian", "timestamp", "inputlength", "outputlength", "chatid hashids", "s", block_tokens=16),
    TraceFormat("Mooncake", "timestamp", "inputlength", "outputlength", "hashids", "ms"),
    TraceFormat("BurstGPT", "timestamp", "requesttokens", "responsetokens", time_unit="s"),
    TraceFormat("Vidur", "arrivedat", "numprefilltokens", "numdecodetokens", time_unit="s"),
    TraceFormat("ShareGPT", "", "", "", "conversations", prompt="conversations"),
    TraceFormat(
        "generic",
        timestamp="timestamp time arrivaltime arrival scheduled",
        input_length="inputlength inputtokens prompttokens promptlength inputlen promptlen",
        output_length="outputlength outputtokens completiontokens outputlen maxtokens",
        prompt="prompt text messages question instruction",
        reply="reply completion response answer output",
    ),
)
_ROLES = ("timestamp", "input_length", "output_length", "prompt", "reply", "hash_ids")


@dataclass(frozen=True)
class TraceLayout:
    format: TraceFormat
    columns: dict[str, str]  # from a role to the file's own name
    header_unit: str | None  # as in `timestamp_ms`


def recognise(names: Sequence[str], chosen: Columns | None) -> TraceLayout | None:
    known = {_bare(name): name for name in names}
    units = {}
    for name in names:
        stem, _, last = re.sub(r"[\W_]+", " ", name).strip().rpartition(" ")
        if stem and (unit := unit_named(last)):
            units[name] = unit
            known.setdefault(_bare(stem), name)
    wanted = {role: _bare(name) for role, name in chosen or () if name}
    if not set(wanted.values()) <= set(known):
        return None
    for form in FORMATS:
        found = {role: [known[name] for name in getattr(form, role).split() if name in known] for role in _ROLES}
        columns = {role: own[0] for role, own in found.items() if own} | {r: known[n] for r, n in wanted.items()}
        has_lengths = {"input_length", "output_length"} <= set(columns)
        is_own = found["input_length"] or found["prompt"] or form is FORMATS[-1]
        if is_own and (has_lengths or "prompt" in columns) and set(form.needs.split()) <= set(known):
            return TraceLayout(form, columns, units.get(columns.get("timestamp", "")))
    return None


def _bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
