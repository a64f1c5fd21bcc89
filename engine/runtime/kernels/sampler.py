"""Greedy, top-k and top-p sampling by the Gumbel-max trick, with no sort and no synchronization with the host.

A program takes one row, in a few passes over its logits. It draws the same noise as engine/runtime/sampler.py, and so
the same token.
"""

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ x >> 16) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ x >> 13) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _load_logits(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(row + token, mask=token < VOCAB, other=NEG_INF).to(tl.float32)


@triton.jit
def _argmax(
    row: tl.tensor,
    threshold: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    GUMBEL: tl.constexpr,
) -> tl.tensor:
    """The first token with the highest logit or, with GUMBEL, the highest noisy score among those above `threshold`."""
    scores = tl.full([BLOCK], NEG_INF, tl.float32)
    tokens = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token, logit = _load_logits(row, first, VOCAB, BLOCK)
        score = logit
        if GUMBEL:
            uniform = ((_hash(key ^ _hash(token.to(tl.uint32))) >> 9).to(tl.float32) + 0.5) / 8388608.0
            score = tl.where(logit > threshold, logit / temperature - tl.log(-tl.log(uniform)), NEG_INF)
        tokens = tl.where(score > scores, token, tokens)
        scores = tl.where(score > scores, score, scores)
    return tl.min(tl.where(scores == tl.max(scores, 0), tokens, VOCAB - 1), 0)


@triton.jit
def _partition(row: tl.tensor, pivot: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many logits are above `pivot`, the smallest of those, and the largest of the others."""
    num_above = tl.zeros([BLOCK], tl.int32)
    min_above = tl.full([BLOCK], -NEG_INF, tl.float32)
    max_below = tl.full([BLOCK], NEG_INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        _, logit = _load_logits(row, first, VOCAB, BLOCK)
        num_above += (logit > pivot).to(tl.int32)
        min_above = tl.where(logit > pivot, tl.minimum(min_above, logit), min_above)
        max_below = tl.where(logit <= pivot, tl.maximum(max_below, logit), max_below)
    return tl.sum(num_above, 0), tl.min(min_above, 0), tl.max(max_below, 0)


@triton.jit
def _mass_above(
    row: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        _, logit = _load_logits(row, first, VOCAB, BLOCK)
        mass += tl.where(logit > threshold, tl.exp((logit - max_logit) / temperature), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _top_k_threshold(
    row: tl.tensor, max_logit: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The largest logit below the k-th largest, by a bisection whose bounds move to logits that exist."""
    low = _partition(row, NEG_INF, VOCAB, BLOCK)[1]
    high = max_logit
    while low < high:
        middle = low / 2 + high / 2
        num_above, min_above, max_below = _partition(row, tl.where(middle < high, middle, low), VOCAB, BLOCK)
        low = tl.where(num_above >= k, min_above, low)
        high = tl.where(num_above >= k, high, max_below)
    below = tl.full([BLOCK], NEG_INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        _, logit = _load_logits(row, first, VOCAB, BLOCK)
        below = tl.where(logit < low, tl.maximum(below, logit), below)
    return tl.max(below, 0)


@triton.jit
def sample(
    logits: tl.tensor,
    sampling_params: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    logits_indices: tl.tensor,
    output_slots: tl.tensor,
    last_tokens: tl.tensor,
    output: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    params = sampling_params + tl.load(slots + tl.load(logits_indices + index)) * 4
    temperature = tl.load(params).to(tl.float32)
    token = _argmax(row, NEG_INF, temperature, 0, VOCAB, BLOCK, False)
    if temperature > 0:
        top_k, top_p = tl.load(params + 1).to(tl.int32), tl.load(params + 2).to(tl.float32)
        position = tl.load(positions + tl.load(logits_indices + index)).to(tl.uint32)
        key = _hash(_hash(tl.load(params + 3).to(tl.int64).to(tl.uint32)) + position)
        max_logit = tl.load(row + token).to(tl.float32)
        threshold = tl.full([], NEG_INF, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            threshold = _top_k_threshold(row, max_logit, top_k, VOCAB, BLOCK)
        token = _argmax(row, threshold, temperature, key, VOCAB, BLOCK, True)
        if top_p < 1:
            # Rejection sampling: a token outside the nucleus rules out all less likely ones, and the draw is repeated.
            nucleus = tl.maximum(top_p * _mass_above(row, threshold, max_logit, temperature, VOCAB, BLOCK), 1e-30)
            threshold = tl.load(row + token).to(tl.float32)
            while _mass_above(row, threshold, max_logit, temperature, VOCAB, BLOCK) >= nucleus:
                token = _argmax(row, threshold, temperature, key, VOCAB, BLOCK, True)
                threshold = tl.load(row + token).to(tl.float32)
    tl.store(output + index, token)
    tl.store(last_tokens + tl.load(output_slots + index), token)
