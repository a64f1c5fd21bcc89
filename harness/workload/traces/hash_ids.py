"""Reads the ids of a prompt's blocks, and finds how many tokens a block has."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbench.harness.arrays import Floats, Ints
from cbench.harness.arrow import from_arrow
from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.units import MAX_TOKENS
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.cells import read_lengths
from cbench.harness.workload.traces.columns import TraceTable
from cbench.harness.workload.traces.rows import HashIds


def read_hash_ids(table: TraceTable, prompts: Floats, trace: TraceConfig, notes: list[str]) -> HashIds:
    lists = table.columns["hash_ids"]
    if not pa.types.is_nested(lists.type) or pa.types.is_string(getattr(lists.type, "value_type", lists.type)):
        words: dict[str, int] = {}

        def number(word: str) -> int:
            """An id may be any word. Those that are not numbers get negative ones."""
            is_number = word.isdecimal() and len(word) <= 30
            return int(word) % 2**63 if is_number else -2 - words.setdefault(word, len(words))

        found = [list(map(number, re.findall(r"[\w-]+", str(text or "")))) for text in lists.to_pylist()]
        lists = pa.chunked_array([found], pa.list_(pa.int64()))
    try:
        counts = np.nan_to_num(from_arrow(pc.list_value_length(lists))).astype(np.int64)
        flat = pc.list_flatten(lists).cast(pa.int64(), safe=False)
        ids = from_arrow(flat.fill_null(-1) if flat.null_count else flat)
    except pa.ArrowException as error:
        raise BadInput(f"{trace.path}: hash_ids must hold lists of whole numbers or words") from error
    usable = np.flatnonzero((counts > 0) & (prompts > 0))[:100_000]
    size = trace.block_tokens or _stated_size(table, trace, notes)
    size = size or _block_size(prompts[usable], counts[usable], table.layout.format.block_tokens, notes)
    return HashIds(ids, counts.cumsum() - counts, counts, size)


def _stated_size(table: TraceTable, trace: TraceConfig, notes: list[str]) -> int | None:
    stated = read_lengths(table, "block_size", trace) if "block_size" in table.columns else np.zeros(0)
    sizes, rows = np.unique(stated[(stated >= 1) & (stated <= MAX_TOKENS)], return_counts=True)
    if not len(sizes):
        return None
    size = int(sizes[rows.argmax()])
    if len(sizes) > 1:
        notes.append(f"its rows differ in block_size, and the most common, {size:,}, is used for all")
    return size


def _block_size(prompts: Floats, counts: Ints, usual: int, notes: list[str]) -> int:
    """The size at which the ids cover their prompts, with or without a last partial block."""
    if not len(counts):
        return usual
    others = (
        [*(2**power for power in range(15)), max(round(np.median(prompts / counts)), 1)] if counts.max() > 1 else []
    )
    fits = {size: np.mean(np.abs(counts - prompts / size) < 1) for size in (usual, *others)}
    best = usual if fits[usual] >= 0.9 else max(fits, key=fits.__getitem__)
    if fits[best] < 0.9:
        notes.append(f"no block size fits its hash_ids, so {usual} tokens is assumed; trace.block_tokens sets another")
        return usual
    if best != usual:
        notes.append(f"its hash_ids fit blocks of {best:,} tokens; trace.block_tokens sets another size")
    return best
