"""Chooses a dataset's rows as `vllm bench serve` does, so that the same seed sends the same prompts."""

import random
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.tokenizer import count_tokens, load_tokenizer
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.encoding import open_text
from cbench.harness.workload.traces.reader import CHARACTERS_PER_TOKEN, ESTIMATE_NOTE, file_version, read_trace
from cbench.harness.workload.traces.rows import TraceRows

_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS = 4, 1024, 2048  # vLLM's filter for ShareGPT
_BATCH_ROWS = 500


class _Message(msgspec.Struct):
    value: str = ""


class _Entry(msgspec.Struct):
    conversations: list[_Message] = []


def sample_like_vllm(trace: TraceConfig, seed: int, count: int | None, output_len: int | None) -> TraceRows:
    """Rows in the order in which to send them. `output_len` replaces the lengths of the recorded responses."""
    if trace.vllm_dataset == "sharegpt":
        return _sample_sharegpt(trace, seed, count, output_len, file_version(trace))
    rows = read_trace(trace, needs_outputs=not output_len)
    return rows if rows.is_first_turn is not None else rows.take(np.array(_order(len(rows), trace, seed)))


def _order(size: int, trace: TraceConfig, seed: int) -> list[int]:
    order = list(range(size))
    if trace.shuffle:
        random.Random(seed).shuffle(order)
    return order


@lru_cache(maxsize=2)
def _sample_sharegpt(
    trace: TraceConfig, seed: int, count: int | None, output_len: int | None, _version: object
) -> TraceRows:
    """Takes the first two messages of each conversation, and tokenizes only as many as it needs."""
    path = Path(trace.path)
    try:
        with open_text(path) as text:
            entries = msgspec.json.decode(text.read(), type=list[_Entry])
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not a ShareGPT file, which is a JSON array of conversations: {error}") from error
    pairs = [entry.conversations[:2] for entry in entries if len(entry.conversations) >= 2]
    order = _order(len(pairs), trace, seed)
    tokenizer = load_tokenizer(trace.tokenizer, download=True) if trace.tokenizer else None

    def lengths(texts: list[str]) -> list[int]:
        if tokenizer is None:
            return [-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts]
        return count_tokens(tokenizer, texts, special_tokens=True)

    chosen: list[tuple[str, int, int]] = []
    for start in range(0, len(order), _BATCH_ROWS):
        prompts, responses = ([pairs[row][side].value for row in order[start : start + _BATCH_ROWS]] for side in (0, 1))
        outputs = [output_len] * len(prompts) if output_len else lengths(responses)
        chosen += [
            (prompt, prompt_len, output)
            for prompt, prompt_len, output in zip(prompts, lengths(prompts), outputs, strict=True)
            if _MIN_TOKENS <= prompt_len <= min(_MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS - output)
            and (output_len or output >= _MIN_TOKENS)
        ]
        if count and len(chosen) >= count:
            break
    rule = f"prompts of {_MIN_TOKENS} to {_MAX_PROMPT_TOKENS:,} tokens, and {_MAX_TOTAL_TOKENS:,} with the response"
    if not chosen:
        raise BadInput(f"{path} has no conversation that vllm bench serve would send: it takes {rule}")
    notes = [f"as in vllm bench serve, only first exchanges are sent, with {rule}"]
    if count and len(chosen) < count:
        notes.append(f"it has {pluralize(len(chosen), 'such prompt')}, so they are repeated")
    if tokenizer is None:
        notes.append(ESTIMATE_NOTE)
    texts, prompt_tokens, output_tokens = zip(*chosen[:count], strict=True)
    return TraceRows(
        np.array(prompt_tokens),
        np.array(output_tokens),
        texts=list(texts),
        notes=tuple(f"{path.name}: {note}" for note in notes),
    )
