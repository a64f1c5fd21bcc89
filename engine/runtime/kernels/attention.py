"""Paged attention over a flat token axis, for prefill and decode alike.

A program takes one KV head of one tile: a few consecutive tokens of one sequence. Its rows are every pair of a token
and a query head of that KV head, so the context is read once for all of them. When tiles are too few to fill the card,
each is split over its context, and a second kernel merges the parts.
"""

import triton
import triton.language as tl


@triton.jit
def _tile_rows(
    first: tl.tensor,
    count: tl.tensor,
    kv_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For each row: its token's offset in the tile, its index among all query vectors, and whether it is real."""
    token = tl.arange(0, ROWS) // GROUP_PAD
    member = tl.arange(0, ROWS) % GROUP_PAD
    return token, (first + token).to(tl.int64) * HEADS + kv_head * GROUP + member, (token < count) & (member < GROUP)


@triton.jit
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    part_scales: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tile_firsts: tl.tensor,
    tile_counts: tl.tensor,
    tile_header: tl.tensor,  # the number of tiles, then of splits
    TABLE_WIDTH: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE: tl.constexpr,  # includes log2(e), for exp2
) -> None:
    work, kv_head = tl.program_id(0), tl.program_id(1)
    splits = tl.load(tile_header + 1)
    tile = work // splits
    if tile >= tl.load(tile_header):
        return
    first, count = tl.load(tile_firsts + tile), tl.load(tile_counts + tile)
    table = tables + tl.load(slots + first).to(tl.int64) * TABLE_WIDTH
    start = tl.load(positions + first)
    token, vector, real = _tile_rows(first, count, kv_head, KV_HEADS * GROUP, GROUP, GROUP_PAD, ROWS)
    dim = tl.arange(0, DIM_PAD)
    row_offsets, row_mask = vector[:, None] * DIM + dim[None, :], real[:, None] & (dim < DIM)[None, :]
    q = tl.load(queries + row_offsets, mask=row_mask, other=0.0)

    share = tl.cdiv(tl.cdiv(start + count, splits), COLUMNS) * COLUMNS
    low = work % splits * share
    high = tl.minimum(low + share, start + count)
    best = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees nothing gets no NaN
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIM_PAD], tl.float32)
    for offset in range(low, high, COLUMNS):
        position = offset + tl.arange(0, COLUMNS)
        known = position < high
        block = tl.load(table + position // BLOCK_TOKENS, mask=known, other=0).to(tl.int64)
        cell = block * BLOCK_STRIDE + (position % BLOCK_TOKENS * KV_HEADS + kv_head) * DIM
        cell_offsets, cell_mask = cell[:, None] + dim[None, :], known[:, None] & (dim < DIM)[None, :]
        k = tl.load(keys + cell_offsets, mask=cell_mask, other=0.0)
        v = tl.load(values + cell_offsets, mask=cell_mask, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        scores = tl.where(known[None, :] & (position[None, :] <= (start + token)[:, None]), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        best = new_best

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if splits > 1:
        part = (work * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(parts + part[:, None] * DIM_PAD + dim[None, :], mixed, mask=real[:, None])
        tl.store(part_scales + part, best + tl.log2(total), mask=real)
    else:
        tl.store(output + row_offsets, mixed.to(output.dtype.element_ty), mask=row_mask)


@triton.jit
def merge_splits(
    output: tl.tensor,
    parts: tl.tensor,
    part_scales: tl.tensor,
    tile_firsts: tl.tensor,
    tile_counts: tl.tensor,
    tile_header: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    tile, kv_head, member = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.load(tile_header + 1)
    if (splits == 1) | (tile >= tl.load(tile_header)):
        return
    first = tl.load(tile_firsts + tile).to(tl.int64)
    split, dim = tl.arange(0, MAX_SPLITS), tl.arange(0, DIM_PAD)
    for token in range(tl.load(tile_counts + tile)):
        part = ((tile * splits + split) * KV_HEADS + kv_head) * ROWS + token * GROUP_PAD + member
        scales = tl.load(part_scales + part, mask=split < splits, other=float("-inf"))
        mixed = tl.load(parts + part[:, None] * DIM_PAD + dim[None, :], mask=(split < splits)[:, None], other=0.0)
        weights = tl.exp2(scales - tl.max(scales, 0))
        merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
        vector = ((first + token) * KV_HEADS + kv_head) * GROUP + member
        tl.store(output + vector * DIM + dim, merged.to(output.dtype.element_ty), mask=dim < DIM)
