"""Paged attention in batched torch: the eager path, and the reference for the Triton and C kernels.

Sequences of similar size form a group, which is padded to a rectangle. Indices and masks are made once for a step.
"""

import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.shape import ModelShape
from cbench.engine.runtime.batch import ForwardBatch, Ints
from cbench.engine.runtime.state import DeviceState

_GROUP_COST_PAIRS = 256  # another group's calls cost about as much as this many query-key pairs of padding
_PADDING_SHARE = 0.125
_MAX_GROUP_CONTEXT = 1 << 15  # bounds the memory that a group gathers

AttentionGroup = Callable[[int, Tensor, Tensor], None]  # for a layer, reads queries and writes its rows of the output


class BatchedAttention:
    def __init__(self, shape: ModelShape, state: DeviceState, batch: ForwardBatch, *, in_place: bool) -> None:
        contexts = batch.positions[batch.query_starts] + batch.query_lens
        self._groups: list[AttentionGroup] = []
        for members in _groups(batch.query_lens, contexts):
            rows, query_lens, context = (
                batch.query_starts[members],
                batch.query_lens[members],
                int(contexts[members].max()),
            )
            # A query past its sequence's count repeats the last one, and its result goes to an extra row.
            offsets = np.arange(query_lens.max())
            reads = rows[:, None] + np.minimum(offsets, query_lens[:, None] - 1)
            writes = np.where(offsets < query_lens[:, None], reads, len(batch.tokens))
            blocks = state.host_block_tables[batch.slots[rows], : blocks_for(context)].astype(np.int64)
            make = _in_place if in_place and len(offsets) == 1 else _gathered
            self._groups.append(make(shape, state, reads, writes, batch.positions[reads], blocks))

    def __call__(self, layer: int, queries: Tensor) -> Tensor:
        output = queries.new_empty((len(queries) + 1, *queries.shape[1:]))
        for group in self._groups:
            group(layer, queries, output)
        return output[:-1].flatten(1)


def _groups(query_lens: Ints, contexts: Ints) -> Iterator[list[int]]:
    members: list[int] = []
    height = width = pairs = 0
    for index in np.lexsort((-contexts, -query_lens)).tolist():
        count, context = int(query_lens[index]), int(contexts[index])
        gathered = (len(members) + 1) * max(width, context)
        allowed = (pairs + count * context) * (1 + _PADDING_SHARE) + _GROUP_COST_PAIRS * math.sqrt(height)
        if members and (gathered * height > allowed or gathered > _MAX_GROUP_CONTEXT or count == 1 < height):
            yield members
            members, height, width, pairs = [], 0, 0, 0
        members.append(index)
        height, width, pairs = max(height, count), max(width, context), pairs + count * context
    yield members


def _mask(positions: Tensor, context: int, dtype: torch.dtype) -> Tensor:
    future = torch.arange(context, device=positions.device) > positions[..., None]
    return torch.zeros_like(future, dtype=dtype).masked_fill_(future, -math.inf)


def _gathered(
    shape: ModelShape, state: DeviceState, reads: Ints, writes: Ints, positions: Ints, blocks: Ints
) -> AttentionGroup:
    """Copies the group's blocks of one layer, then calls torch's fused attention."""
    sequences, height = reads.shape
    kv_heads, head_dim, context = shape.kv_heads, shape.head_dim, int(positions.max()) + 1
    pages = state.kv_cache.view(-1, BLOCK_SIZE * kv_heads * head_dim)
    page_index = state.upload(blocks.ravel() * 2 * shape.layers)
    read_rows, write_rows = state.upload(reads.ravel()), state.upload(writes.ravel())
    mask = None  # sequences that start in this step need only the causal mask, which torch applies faster
    if positions[:, 0].any():
        mask = _mask(state.upload(np.tile(positions, shape.group)), context, pages.dtype)[:, None]

    def attend(layer: int, queries: Tensor, output: Tensor) -> None:
        keys, values = (
            pages[first:].index_select(0, page_index).view(sequences, -1, kv_heads, head_dim).transpose(1, 2)
            for first in (2 * layer, 2 * layer + 1)
        )
        keys, values = keys[:, :, :context], values[:, :, :context]
        q = queries.index_select(0, read_rows).view(sequences, height, -1, head_dim).transpose(1, 2)
        if mask is None:
            result = functional.scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)
        else:  # the query heads of a KV head become more rows, so that it is read once
            folded = q.reshape(sequences, kv_heads, -1, head_dim)
            result = functional.scaled_dot_product_attention(folded, keys, values, mask).reshape(q.shape)
        output.index_copy_(0, write_rows, result.transpose(1, 2).flatten(0, 1))

    return attend


def _in_place(
    shape: ModelShape, state: DeviceState, reads: Ints, writes: Ints, positions: Ints, blocks: Ints
) -> AttentionGroup:
    """Decodes on the CPU, where copying the context would cost more than attending to it.

    A sparse matrix says which of the cache's vectors each query attends to, so both products read the cache in place.
    """
    kv_heads, head_dim, context = shape.kv_heads, shape.head_dim, int(positions.max()) + 1
    half = BLOCK_SIZE * kv_heads  # vectors in a block's keys, or values, of one layer
    vectors = state.kv_cache.view(-1, head_dim)
    span = len(vectors) - (2 * shape.layers - 1) * half
    attended = np.minimum(np.arange(context), positions)  # padding repeats the last position, which is already loaded
    offsets = np.take_along_axis(blocks, attended // BLOCK_SIZE, 1) * 2 * shape.layers * half
    offsets += attended % BLOCK_SIZE * kv_heads
    columns = torch.from_numpy((offsets[:, None] + np.arange(shape.heads)[:, None] // shape.group).ravel())
    starts = torch.arange(0, len(columns) + 1, context)
    mask = _mask(torch.from_numpy(positions), context, vectors.dtype).expand(-1, shape.heads, -1).flatten()
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
        pattern = torch.sparse_csr_tensor(starts, columns, mask, (len(starts) - 1, span), check_invariants=False)
    read_rows, write_rows = torch.from_numpy(reads.ravel()), torch.from_numpy(writes.ravel())

    def attend(layer: int, queries: Tensor, output: Tensor) -> None:
        keys, values = vectors[2 * layer * half :][:span], vectors[(2 * layer + 1) * half :][:span]
        q = queries.index_select(0, read_rows).view(-1, head_dim)
        scores = torch.sparse.sampled_addmm(pattern, q, keys.T, alpha=head_dim**-0.5).values()
        weights = scores.view(-1, context).softmax(1).view(-1)
        result = functional.embedding_bag(columns, values, starts[:-1], mode="sum", per_sample_weights=weights)
        output.index_copy_(0, write_rows, result.view(-1, shape.heads, head_dim))

    return attend
