"""Each Triton kernel against its torch twin, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from cbench.engine.core.outputs import Plan, ScheduledRequest
from cbench.engine.core.request import SamplingParams
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.runtime import sampler
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.graphs import bucket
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
    "split-drafts": [(190, 4)],
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2}


def prepare(shape, dtype, sequences):
    """Both kinds of ops for one step, each over its own copy of a cache that is full of noise."""
    model = random_model(shape, dtype)
    executors = [make_executor(model, "plain") for _ in range(2)]
    plan = trial_plan(executors[0].limits, sequences)
    for write in plan.table_writes:
        write.blocks = [block * 37 % 64 for block in write.blocks]
    for executor in executors:
        executor.state.kv_cache.normal_(generator=torch.Generator().manual_seed(1))
        executor.state.apply(plan)
    ours, theirs = (executor.state for executor in executors)
    batch = build_batch(plan.scheduled, ours.padding_slot)
    inputs = StepInputs(shape, ours, 512)
    has_long = inputs.load(batch, bucket(len(batch.tokens)))
    return ops.KernelOps(model, ours, inputs, has_long=has_long), TorchOps(model, theirs, batch), ours, theirs, inputs


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", SHAPES)
def test_rope_cache_write_and_attention(name, step, dtype):
    shape, tokens = SHAPES[name], sum(count for _, count in STEPS[step])
    kernels, twin, ours, theirs, inputs = prepare(shape, dtype, STEPS[step])
    assert (inputs.short.header[1] > 1) == step.startswith("split")
    torch.manual_seed(0)
    qkv = torch.randn(bucket(tokens), (shape.heads + 2 * shape.kv_heads) * shape.head_dim).to(dtype)
    norm = (torch.rand(2, shape.head_dim) + 0.5).to(dtype) if shape.qk_norm else None
    close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}

    queries, expected_queries = kernels.rope_and_store(1, qkv, norm), twin.rope_and_store(1, qkv[:tokens], norm)
    torch.testing.assert_close(queries[:tokens], expected_queries, **close)
    torch.testing.assert_close(ours.kv_cache[:-1], theirs.kv_cache[:-1], **close)  # so padding wrote nothing live
    torch.testing.assert_close(kernels.attention(1, queries)[:tokens], twin.attention(1, expected_queries), **close)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_norm_and_activation(dtype):
    kernels, twin, *_ = prepare(SHAPES["odd-group-and-head"], dtype, [(0, 3)])
    torch.manual_seed(0)
    stream, update, weight, gate_up = (torch.randn(size).to(dtype) for size in [(3, 72), (3, 72), (72,), (3, 2200)])
    close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}
    for added in (None, update):
        ours, theirs = stream.clone(), stream.clone()
        torch.testing.assert_close(
            kernels.add_rms_norm(ours, added, weight), twin.add_rms_norm(theirs, added, weight), **close
        )
        assert torch.equal(ours, theirs)
    torch.testing.assert_close(kernels.silu_and_mul(gate_up), twin.silu_and_mul(gate_up), **close)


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
    inputs.load(batch, 32)
    logits = (torch.randn(32, vocab, generator=torch.Generator().manual_seed(0)) * 2).to(dtype)  # float16 has ties
    tokens = torch.zeros(32, dtype=torch.int32)

    ops.sample(logits, state, inputs, tokens)

    expected = sampler.sample(logits, state.sampling_params[batch.slots], torch.from_numpy(batch.positions))
    assert tokens.tolist() == expected.tolist()
    assert state.last_tokens[:8].tolist() == expected[3::4].tolist()
