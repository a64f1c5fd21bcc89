"""The attention work list covers each tile's context once, and is balanced however skewed the batch is."""

import numpy as np
import pytest

from cbench.engine.core.outputs import ScheduledRequest
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.kernels.work_list import AttentionConfig, plan_attention

pytestmark = pytest.mark.cuda

# Llama-3.1-8B on an H100.
DECODE, PREFILL = AttentionConfig(16, 64, 4, 33, 4, 5), AttentionConfig(128, 64, 32, 16, 8, 5)


def plan(sequences, config):
    scheduled = [
        ScheduledRequest(0, slot, start, count, [0] * count, 1) for slot, (start, count) in enumerate(sequences)
    ]
    batch = build_batch(scheduled, len(sequences))
    return batch, plan_attention(batch, batch.query_starts, batch.query_lens, config)


@pytest.mark.parametrize(
    ("sequences", "config"),
    [
        ([(32_000, 1)] + [(60, 1)] * 33, DECODE),
        ([(60, 1)] * 255 + [(131_000, 1)], DECODE),
        ([(131_000, 1)], DECODE),
        ([(1024, 1)] * 34, DECODE),
        ([(2**power, 1) for power in range(17)], DECODE),
        ([(0, 2048)], PREFILL),
        ([(32_000, 40)], PREFILL),
        ([(100_000, 64), (0, 1984)], PREFILL),
    ],
)
def test_the_busiest_program_does_little_more_than_its_share(sequences, config):
    _, work = plan(sequences, config)
    kv_start, kv_end = work.items[:, 4:6].T
    costs = np.concatenate([[0], np.cumsum(-((kv_start - kv_end) // config.block_n) + 1)])  # an item's start costs 1
    per_program = np.diff(costs[work.indptr])
    assert per_program.max() <= 1.15 * per_program.mean()


def test_short_contexts_are_not_split():
    assert len(plan([(100, 1)] * 33, DECODE)[1].merges) == len(plan([(50, 1)] * 200, DECODE)[1].merges) == 0


@pytest.mark.parametrize("seed", range(4))
def test_every_token_attends_to_its_whole_context_exactly_once(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        config = AttentionConfig(
            16, int(random.choice([16, 64])), int(random.integers(1, 43)), int(random.integers(1, 270)), 4, 5
        )
        size = int(random.integers(1, 40))
        starts, counts = (2 ** random.uniform(0, [[15], [random.integers(1, 9)]], (2, size))).astype(int).tolist()
        batch, work = plan([(start - 1, count) for start, count in zip(starts, counts, strict=True)], config)

        assert (work.indptr[0], work.indptr[-1]) == (0, len(work.items)) and (np.diff(work.indptr) >= 0).all()
        assert len(work.indptr) == config.num_workers + 1 and len(work.merges) < config.num_workers
        assert len(work.items) <= len(batch.tokens) + config.num_workers
        covered, partials = np.zeros(len(batch.tokens), int), {}
        for query_start, query_len, position, slot, kv_start, kv_end, partial in work.items.tolist():
            tile = slice(query_start, query_start + query_len)
            assert query_len <= config.tile_tokens and (batch.slots[tile] == slot).all()
            assert position == batch.positions[query_start] and kv_start % config.block_n == 0
            assert (covered[tile] == kv_start).all() and kv_start < kv_end <= position + query_len
            assert (partial < 0) == (kv_end - kv_start == position + query_len)
            covered[tile] = kv_end
            if partial >= 0:
                partials.setdefault((query_start, query_len), []).append(partial)
        assert (covered > batch.positions).all()
        assert partials == {
            (start, count): list(range(first, end)) for start, count, first, end in work.merges.tolist()
        }
        indices = [index for tile in partials.values() for index in tile]
        assert len(set(indices)) == len(indices) and max(indices, default=0) < config.max_partials
