"""Sampling with no sort and no word from the host. A program takes one row, in a few passes over its logits.

It draws the same noise as engine/runtime/sampling.py, and so the same token.
"""

import triton
import triton.language as tl

NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ x >> 13) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _read(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    token = first + tl.arange(0, COLUMNS)
    return token, tl.load(row + token, mask=token < VOCAB, other=NEVER).to(tl.float32)


@triton.jit
def _best(
    row: tl.tensor,
    floor: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    NOISY: tl.constexpr,
) -> tl.tensor:
    """The first token with the best score among those whose logit is above `floor`."""
    scores = tl.full([COLUMNS], NEVER, tl.float32)
    tokens = tl.zeros([COLUMNS], tl.int32)
    for first in range(0, VOCAB, COLUMNS):
        token, logit = _read(row, first, VOCAB, COLUMNS)
        score = logit
        if NOISY:
            uniform = ((_mix(key ^ _mix(token.to(tl.uint32))) >> 9).to(tl.float32) + 0.5) / 8388608.0
            score = tl.where(logit > floor, logit / temperature - tl.log(-tl.log(uniform)), NEVER)
        tokens = tl.where(score > scores, token, tokens)
        scores = tl.where(score > scores, score, scores)
    return tl.min(tl.where(scores == tl.max(scores, 0), tokens, VOCAB - 1), 0)


@triton.jit
def _around(row: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many logits are above `pivot`, the least of those, and the greatest of the others."""
    above = tl.zeros([COLUMNS], tl.int32)
    least = tl.full([COLUMNS], -NEVER, tl.float32)
    greatest = tl.full([COLUMNS], NEVER, tl.float32)
    for first in range(0, VOCAB, COLUMNS):
        _, logit = _read(row, first, VOCAB, COLUMNS)
        above += (logit > pivot).to(tl.int32)
        least = tl.where(logit > pivot, tl.minimum(least, logit), least)
        greatest = tl.where(logit <= pivot, tl.maximum(greatest, logit), greatest)
    return tl.sum(above, 0), tl.min(least, 0), tl.max(greatest, 0)


@triton.jit
def _mass_above(
    row: tl.tensor, floor: tl.tensor, top: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    mass = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, VOCAB, COLUMNS):
        _, logit = _read(row, first, VOCAB, COLUMNS)
        mass += tl.where(logit > floor, tl.exp((logit - top) / temperature), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _top_k_floor(row: tl.tensor, top: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The greatest logit below the k-th, by a bisection whose ends snap to logits that exist."""
    low = _around(row, NEVER, VOCAB, COLUMNS)[1]
    high = top
    while low < high:
        middle = low / 2 + high / 2
        above, least, greatest = _around(row, tl.where(middle < high, middle, low), VOCAB, COLUMNS)
        low = tl.where(above >= k, least, low)
        high = tl.where(above >= k, high, greatest)
    below = tl.full([COLUMNS], NEVER, tl.float32)
    for first in range(0, VOCAB, COLUMNS):
        _, logit = _read(row, first, VOCAB, COLUMNS)
        below = tl.where(logit < low, tl.maximum(below, logit), below)
    return tl.max(below, 0)


@triton.jit
def sample(
    logits: tl.tensor,
    sampling: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    output_slots: tl.tensor,
    last_tokens: tl.tensor,
    output: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    how = sampling + tl.load(slots + tl.load(rows + index)) * 4
    temperature = tl.load(how).to(tl.float32)
    token = _best(row, NEVER, temperature, 0, VOCAB, COLUMNS, False)
    if temperature > 0:
        top_k, top_p = tl.load(how + 1).to(tl.int32), tl.load(how + 2).to(tl.float32)
        position = tl.load(positions + tl.load(rows + index)).to(tl.uint32)
        key = _mix(_mix(tl.load(how + 3).to(tl.int64).to(tl.uint32)) + position)
        top = tl.load(row + token).to(tl.float32)
        floor = tl.full([], NEVER, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _top_k_floor(row, top, top_k, VOCAB, COLUMNS)
        token = _best(row, floor, temperature, key, VOCAB, COLUMNS, True)
        if top_p < 1:
            # A winner outside the nucleus rules out all that are no likelier, and the same noise picks again.
            nucleus = tl.maximum(top_p * _mass_above(row, floor, top, temperature, VOCAB, COLUMNS), 1e-30)
            floor = tl.load(row + token).to(tl.float32)
            while _mass_above(row, floor, top, temperature, VOCAB, COLUMNS) >= nucleus:
                token = _best(row, floor, temperature, key, VOCAB, COLUMNS, True)
                floor = tl.load(row + token).to(tl.float32)
    tl.store(output + index, token)
    tl.store(last_tokens + tl.load(output_slots + index), token)
