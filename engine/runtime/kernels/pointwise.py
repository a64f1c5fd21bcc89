"""Fused kernels between the matrix products: RMSNorm, RoPE with the KV cache write, and SwiGLU. All use float32."""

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
    x_float = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x_float * x_float, 0) / WIDTH + EPS) * tl.load(weight + column, mask=mask).to(tl.float32)
    tl.store(output + offsets, (x_float * scale).to(x.dtype), mask=mask)


@triton.jit
def silu_and_mul(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, mask=mask, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask=mask)


@triton.jit
def _apply_rope(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    HALF: tl.constexpr,
    HALF_PAD: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    head, dim = tl.arange(0, HEADS_PAD)[:, None], tl.arange(0, HALF_PAD)[None, :]
    offsets, mask = head * 2 * HALF + dim, (head < HEADS) & (dim < HALF)
    x1 = tl.load(source + offsets, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(source + HALF + offsets, mask=mask, other=0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + EPS)[:, None]
        x1 *= scale * tl.load(norm + dim, mask=dim < HALF).to(tl.float32)
        x2 *= scale * tl.load(norm + HALF + dim, mask=dim < HALF).to(tl.float32)
    cos, sin = tl.load(cos_sin + dim, mask=dim < HALF), tl.load(cos_sin + HALF + dim, mask=dim < HALF)
    tl.store(target + offsets, (x1 * cos - x2 * sin).to(target.dtype.element_ty), mask=mask)
    tl.store(target + HALF + offsets, (x2 * cos + x1 * sin).to(target.dtype.element_ty), mask=mask)


@triton.jit
def rope_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    cos_sin_cache: tl.tensor,
    block_tables: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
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
    table = block_tables + tl.load(slots + token).to(tl.int64) * TABLE_STRIDE
    block = tl.load(table + position // BLOCK_SIZE).to(tl.int64)
    cache_offset = block * BLOCK_STRIDE + (position % BLOCK_SIZE * KV_HEADS + kv_head) * DIM
    row, cos_sin = qkv + token * (GROUP + 2) * KV_HEADS * DIM, cos_sin_cache + position * DIM

    q_source, q_target = row + kv_head * GROUP * DIM, queries + (token * KV_HEADS + kv_head) * GROUP * DIM
    k_source, k_target = row + (GROUP * KV_HEADS + kv_head) * DIM, key_cache + cache_offset
    _apply_rope(q_source, q_target, q_norm, cos_sin, GROUP, GROUP_PAD, DIM // 2, DIM_PAD // 2, EPS)
    _apply_rope(k_source, k_target, k_norm, cos_sin, 1, 1, DIM // 2, DIM_PAD // 2, EPS)
    dim = tl.arange(0, DIM_PAD)
    value = tl.load(row + ((GROUP + 1) * KV_HEADS + kv_head) * DIM + dim, mask=dim < DIM)
    tl.store(value_cache + cache_offset + dim, value, mask=dim < DIM)
