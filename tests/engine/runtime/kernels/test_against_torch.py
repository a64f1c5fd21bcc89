"""Each Triton kernel against its torch implementation, in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.outputs import Plan, ScheduledRequest
from cbench.engine.core.request import SamplingParams
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.runtime import sampler
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.kernels import ops
from cbench.engine.runtime.kernels.inputs import StepInputs
from cbench.engine.runtime.torch_runner import TorchOps
from cbench.engine.runtime.trials import trial_plan
from tests.support.models import make_executor, random_model

TINY = BUILT_IN_SHAPES["tiny"]
SHAPES = {
    "tiny": TINY,
    "odd-group-and-head": replace(TINY, heads=6, head_dim=24, qk_norm=True, hidden=72, intermediate=1100),
    "one-kv-head": replace(TINY, heads=8, kv_heads=1),
    "no-groups": replace(TINY, heads=2),
}
STEPS = {  # each sequence's (start, count)
    "mixed": [(37, 1), (0, 70), (15, 1), (16, 1), (20, 45), (0, 1), (50, 5)],
    "split-decodes": [(300, 1), (3, 1)],
    "split-drafts": [(190, 4)],  # the last split begins after the first draft, which sees none of its keys
    "split-prefill": [(500, 20)],
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2}  # the interpreter cannot multiply bfloat16
PADDING_ROWS = 3

pytestmark = pytest.mark.cuda


def prepare(shape, dtype, sequences):
    """Triton's and torch's ops for one step, each over a copy of one cache that is full of noise."""
    model = random_model(shape, dtype)
    executors = [make_executor(model, "plain", kv_blocks=256) for _ in range(2)]
    plan = trial_plan(executors[0].limits, sequences)
    for write in plan.table_writes:
        write.blocks = [block * 37 % 256 for block in write.blocks]
    for executor in executors:
        executor.state.kv_cache.normal_(generator=torch.Generator().manual_seed(1))
        executor.state.apply(plan)
    state, torch_state = (executor.state for executor in executors)
    batch = build_batch(plan.scheduled, state.padding_slot)
    inputs = StepInputs(shape, state, 512)
    earlier_step = trial_plan(executors[0].limits, [(900, 1), (700, 200)])  # must leave no trace
    inputs.load(build_batch(earlier_step.scheduled, state.padding_slot))
    kernels = ops.KernelOps(model, state, inputs, has_prefill=inputs.load(batch))
    return kernels, TorchOps(model, torch_state, batch), state, torch_state, inputs


def check_attention(shape, dtype, sequences):
    """Returns the most parts that a tile was split into."""
    count = sum(count for _, count in sequences)
    kernels, reference, state, torch_state, inputs = prepare(shape, dtype, sequences)
    torch.manual_seed(0)
    qkv = torch.randn(count + PADDING_ROWS, (shape.heads + 2 * shape.kv_heads) * shape.head_dim).to(dtype)
    norm = (torch.rand(2, shape.head_dim) + 0.5).to(dtype) if shape.qk_norm else None
    close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}

    queries, expected_queries = kernels.rope_and_store(1, qkv, norm), reference.rope_and_store(1, qkv[:count], norm)
    torch.testing.assert_close(queries[:count], expected_queries, **close)
    torch.testing.assert_close(state.kv_cache[:-1], torch_state.kv_cache[:-1], **close)  # padding wrote nothing live
    for slot, (start, length) in enumerate(sequences):  # what lies past a sequence's end may be anything
        block, used = divmod(start + length - 1, BLOCK_SIZE)
        state.kv_cache[state.host_block_tables[slot, block], :, :, used + 1 :] = torch.nan
    torch.testing.assert_close(kernels.attention(1, queries)[:count], reference.attention(1, expected_queries), **close)
    merges = np.concatenate([inputs.decode.merges.cpu, inputs.prefill.merges.cpu]).reshape(-1, 4)
    return (merges[:, 3] - merges[:, 2]).max()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", SHAPES)
def test_rope_cache_write_and_attention(name, step, dtype):
    num_splits = check_attention(SHAPES[name], dtype, STEPS[step])
    assert num_splits > 1 or not step.startswith("split")


@pytest.mark.parametrize("sequence", [(2600, 2), (2600, 9)], ids=["decode", "prefill"])
def test_a_tile_split_into_more_parts_than_the_merge_reads_at_once(sequence, monkeypatch):
    monkeypatch.setattr("cbench.engine.runtime.kernels.inputs._INTERPRETER_SMS", 20)
    assert check_attention(SHAPES["one-kv-head"], torch.float16, [sequence]) > 16


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_norm_and_activation(dtype):
    kernels, reference, *_ = prepare(SHAPES["odd-group-and-head"], dtype, [(0, 3)])
    torch.manual_seed(0)
    residual, update, weight, gate_up = (torch.randn(size).to(dtype) for size in [(3, 72), (3, 72), (72,), (3, 2200)])
    close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}
    for hidden_states in (None, update):
        actual, expected = residual.clone(), residual.clone()
        output = kernels.add_rms_norm(actual, hidden_states, weight)
        torch.testing.assert_close(output, reference.add_rms_norm(expected, hidden_states, weight), **close)
        assert torch.equal(actual, expected)
    torch.testing.assert_close(kernels.silu_and_mul(gate_up), reference.silu_and_mul(gate_up), **close)


SAMPLINGS = [
    SamplingParams(),
    SamplingParams(1.0, seed=2**32 - 1),
    SamplingParams(0.7, top_k=5, seed=3),
    SamplingParams(1.3, top_p=0.6, seed=4),
    SamplingParams(2.0, top_k=40, top_p=0.5, seed=5),
    SamplingParams(1.0, top_k=1, seed=6),
    SamplingParams(1.0, top_p=1e-9, seed=7),
    SamplingParams(1.0, top_k=10**6, seed=8),
]


@pytest.mark.parametrize(("vocab", "dtype"), [(300, torch.float32), (9000, torch.float16)])
def test_the_sampler_draws_the_same_tokens_as_torch(vocab, dtype):
    state = make_executor(random_model(TINY), "plain").state
    state.apply(Plan(new_requests=list(enumerate(SAMPLINGS))))
    batch = build_batch([ScheduledRequest(0, slot, 10 * slot, 4, [0] * 4, 4) for slot in range(8)], state.padding_slot)
    inputs = StepInputs(TINY, state, 32)
    inputs.load(batch)
    logits = (torch.randn(32, vocab, generator=torch.Generator().manual_seed(0)) * 2).to(dtype)  # float16 has ties
    tokens = torch.zeros(32, dtype=torch.int32)

    ops.sample(logits, state, inputs, tokens)

    expected = sampler.sample(logits, state.sampling_params[batch.slots], torch.from_numpy(batch.positions))
    assert tokens.tolist() == expected.tolist()
    assert state.last_tokens[:8].tolist() == expected[3::4].tolist()
