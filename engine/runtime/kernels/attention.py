"""Paged attention for prefill and decode: FlashAttention's online softmax, with Flash-Decoding's split KV.

A tile is a few consecutive query tokens of one sequence. Its rows are each of those tokens with each query head of one
KV head, so grouped-query attention reads K and V once. The kernel is persistent: its grid is fixed, and each program
runs the items that `work_list.py` gave it. An item is a tile and a range of its context. A tile that is split over
several items leaves partial results, which `merge_partials` combines.
"""

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))
# The running maximum starts finite, so that a row that sees no key in its range gets weight 0 and not NaN.
M_INIT = tl.constexpr(-1e30)


@triton.jit
def _row_offsets(
    row: tl.tensor,
    query_start: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Where a tile's rows begin in a tensor of [tokens, heads, head_dim]."""
    token = (query_start + row // GROUP).to(tl.int64)
    return ((token * KV_HEADS + kv_head) * GROUP + row % GROUP) * DIM


@triton.jit
def _attend_range(
    q: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_table: tl.tensor,
    last_visible: tl.tensor,  # for each row, the last position that it attends to
    kv_start: tl.tensor,  # a multiple of BLOCK_N
    kv_end: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    column, dim = tl.arange(0, BLOCK_N), tl.arange(0, DIM_PAD)
    offsets_in_block = (column % BLOCK_SIZE * KV_HEADS * DIM)[:, None] + dim[None, :]
    for start in range(kv_start, kv_end, BLOCK_N):
        in_range = start + column < kv_end
        block = tl.load(block_table + start // BLOCK_SIZE + column // BLOCK_SIZE, mask=in_range, other=0)
        offsets = (block.to(tl.int64) * BLOCK_STRIDE)[:, None] + offsets_in_block
        mask = in_range[:, None] & (dim < DIM)[None, :]
        k = tl.load(key_cache + offsets, mask=mask, other=0.0)
        v = tl.load(value_cache + offsets, mask=mask, other=0.0)
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            qk = tl.where((start + column)[None, :] <= last_visible[:, None], qk, NEG_INF)

        # Online softmax: m_i is the running maximum, l_i the running sum, and acc the unnormalized output.
        m_new = tl.maximum(m_i, tl.max(qk, 1) * SCALE)
        p = tl.exp2(qk * SCALE - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    return m_i, l_i, acc


@triton.jit
def paged_attention(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    partial_output: tl.tensor,
    partial_lse: tl.tensor,
    block_tables: tl.tensor,
    work_indptr: tl.tensor,
    work_items: tl.tensor,
    ITEM_FIELDS: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,  # includes log2(e), for exp2
    MASK_DIAGONAL_ONLY: tl.constexpr,
) -> None:
    kv_head, worker = tl.program_id(0), tl.program_id(1)
    keys, values = key_cache + kv_head * DIM, value_cache + kv_head * DIM
    row, dim = tl.arange(0, BLOCK_M), tl.arange(0, DIM_PAD)
    for index in range(tl.load(work_indptr + worker), tl.load(work_indptr + worker + 1)):
        item = work_items + index * ITEM_FIELDS
        query_start, query_len, position, slot = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        kv_start, kv_end, partial = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        block_table = block_tables + slot.to(tl.int64) * TABLE_STRIDE
        is_query = row < query_len * GROUP
        offsets = _row_offsets(row, query_start, kv_head, KV_HEADS, GROUP, DIM)[:, None] + dim[None, :]
        mask = is_query[:, None] & (dim < DIM)[None, :]
        q = tl.load(queries + offsets, mask=mask, other=0.0)
        last_visible = tl.minimum(position + row // GROUP, kv_end - 1)

        m_i = tl.full([BLOCK_M], M_INIT, tl.float32)
        l_i = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, DIM_PAD], tl.float32)
        diagonal = kv_start
        if MASK_DIAGONAL_ONLY:  # every row sees all the keys up to the tile's first token
            diagonal = tl.maximum(tl.minimum(position + 1, kv_end) // BLOCK_N * BLOCK_N, kv_start)
            m_i, l_i, acc = _attend_range(
                q, m_i, l_i, acc, keys, values, block_table, last_visible, kv_start, diagonal,
                BLOCK_STRIDE, BLOCK_SIZE, KV_HEADS, DIM, DIM_PAD, BLOCK_N, SCALE, MASKED=False,
            )  # fmt: skip
        m_i, l_i, acc = _attend_range(
            q, m_i, l_i, acc, keys, values, block_table, last_visible, diagonal, kv_end,
            BLOCK_STRIDE, BLOCK_SIZE, KV_HEADS, DIM, DIM_PAD, BLOCK_N, SCALE, MASKED=True,
        )  # fmt: skip

        l_i = tl.maximum(l_i, 1e-30)
        acc = acc * (1.0 / l_i)[:, None]
        if partial < 0:
            tl.store(output + offsets, acc.to(output.dtype.element_ty), mask=mask)
        else:
            partial_row = (partial * KV_HEADS + kv_head) * BLOCK_M + row
            tl.store(partial_output + partial_row[:, None] * DIM_PAD + dim[None, :], acc, mask=is_query[:, None])
            tl.store(partial_lse + partial_row, m_i + tl.log2(l_i), mask=is_query)


@triton.jit
def merge_partials(
    output: tl.tensor,
    partial_output: tl.tensor,
    partial_lse: tl.tensor,
    merges: tl.tensor,
    MERGE_FIELDS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Flash-Decoding's reduction: a split tile's output is the mean of its partial outputs, weighted by exp2(lse).

    A program takes one KV head of one tile, and reads ROWS rows of SPLITS partial results at a time.
    """
    kv_head, merge = tl.program_id(0), merges + tl.program_id(1) * MERGE_FIELDS
    query_start, num_rows = tl.load(merge), tl.load(merge + 1) * GROUP
    first_partial, end_partial = tl.load(merge + 2), tl.load(merge + 3)
    dim = tl.arange(0, DIM_PAD)
    for first_row in range(0, num_rows, ROWS):
        row = first_row + tl.arange(0, ROWS)
        m_i = tl.full([ROWS], M_INIT, tl.float32)
        l_i = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, DIM_PAD], tl.float32)
        for first in range(first_partial, end_partial, SPLITS):
            partial = first + tl.arange(0, SPLITS)
            partial_row = ((partial * KV_HEADS + kv_head) * BLOCK_M)[:, None] + row[None, :]
            is_written = (partial < end_partial)[:, None] & (row < num_rows)[None, :]
            lse = tl.load(partial_lse + partial_row, mask=is_written, other=NEG_INF)
            partial_offsets = partial_row[:, :, None] * DIM_PAD + dim[None, None, :]
            outputs = tl.load(partial_output + partial_offsets, mask=is_written[:, :, None], other=0.0)
            m_new = tl.maximum(m_i, tl.max(lse, 0))
            weights = tl.exp2(lse - m_new[None, :])
            alpha = tl.exp2(m_i - m_new)
            l_i = l_i * alpha + tl.sum(weights, 0)
            acc = acc * alpha[:, None] + tl.sum(outputs * weights[:, :, None], 0)
            m_i = m_new
        acc = acc / tl.maximum(l_i, 1e-30)[:, None]
        offsets = _row_offsets(row, query_start, kv_head, KV_HEADS, GROUP, DIM)[:, None] + dim[None, :]
        mask = (row < num_rows)[:, None] & (dim < DIM)[None, :]
        tl.store(output + offsets, acc.to(output.dtype.element_ty), mask=mask)
