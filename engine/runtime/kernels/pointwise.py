"""The work between matrix products, each in one pass over memory and in float32."""

import triton
import triton.language as tl


@triton.jit
def add_rms_norm(
    residual: tl.tensor,
    hidden_states: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH_PAD)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(residual + offsets, mask=mask, other=0.0)
    if hidden_states is not None:
        x = (x.to(tl.float32) + tl.load(hidden_states + offsets, mask=mask, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, mask=mask)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + EPS) * tl.load(weight + column, mask=mask).to(tl.float32)
    tl.store(output + offsets, (wide * scale).to(x.dtype), mask=mask)


@triton.jit
def silu_and_mul(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask=mask)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    HALF: tl.constexpr,
    HALF_PAD: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    head, dim = tl.arange(0, HEADS_PAD)[:, None], tl.arange(0, HALF_PAD)[None, :]
    offsets, mask = head * 2 * HALF + dim, (head < HEADS) & (dim < HALF)
    low = tl.load(source + offsets, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + HALF + offsets, mask=mask, other=0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
        low *= scale * tl.load(norm + dim, mask=dim < HALF).to(tl.float32)
        high *= scale * tl.load(norm + HALF + dim, mask=dim < HALF).to(tl.float32)
    cos, sin = tl.load(angles + dim, mask=dim < HALF), tl.load(angles + HALF + dim, mask=dim < HALF)
    tl.store(target + offsets, (low * cos - high * sin).to(target.dtype.element_ty), mask=mask)
    tl.store(target + HALF + offsets, (high * cos + low * sin).to(target.dtype.element_ty), mask=mask)


@triton.jit
def rope_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rope: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program takes one KV head of one token, with its query heads."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + token)
    table = tables + tl.load(slots + token).to(tl.int64) * TABLE_WIDTH
    block = tl.load(table + position // BLOCK_TOKENS).to(tl.int64)
    cell = block * BLOCK_STRIDE + (position % BLOCK_TOKENS * KV_HEADS + kv_head) * DIM
    row, angles = qkv + token * (GROUP + 2) * KV_HEADS * DIM, rope + position * DIM

    q_target = queries + (token * KV_HEADS + kv_head) * GROUP * DIM
    _rotate(row + kv_head * GROUP * DIM, q_target, q_norm, angles, GROUP, GROUP_PAD, DIM // 2, DIM_PAD // 2, EPS)
    _rotate(row + (GROUP * KV_HEADS + kv_head) * DIM, keys + cell, k_norm, angles, 1, 1, DIM // 2, DIM_PAD // 2, EPS)
    dim = tl.arange(0, DIM_PAD)
    value = tl.load(row + ((GROUP + 1) * KV_HEADS + kv_head) * DIM + dim, mask=dim < DIM)
    tl.store(values + cell + dim, value, mask=dim < DIM)
