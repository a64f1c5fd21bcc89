"""The C step against torch, on every instruction set that this CPU has, at sizes that are no multiple of a tile."""

import time

import numpy as np
import pytest
import torch
from torch.nn import functional

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import blocks_for
from cbench.engine.core.outputs import BlockTableWrite, Plan, ScheduledRequest
from cbench.engine.core.request import SamplingParams
from cbench.engine.core.shape import ModelShape
from cbench.engine.runtime import sampler
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.cpu import runner
from cbench.engine.runtime.cpu.build import supported_isas
from tests.support.models import compiled_model, cpu_library, make_executor, random_model, random_prompt

pytestmark = pytest.mark.parametrize("isa", supported_isas())

# Columns: vocab, hidden, intermediate, layers, heads, KV heads, head size, context.
SHAPES = {
    "group-7": ModelShape(101, 37, 53, 2, 7, 1, 10, 320, qkv_bias=True, out_bias=True, mlp_bias=True),
    "group-13": ModelShape(33, 65, 31, 1, 26, 2, 2, 320, tied_embeddings=True),
    "wide-heads": ModelShape(64, 96, 130, 2, 3, 3, 80, 320, qk_norm=True),
}
# Each step lists (slot, tokens): prompts beside decodes, with contexts on both sides of a block and of a key chunk.
STEPS = [[(0, 255), (1, 1), (2, 15)], [(2, 1), (0, 1), (1, 290)], [(0, 1), (1, 1), (2, 1)], [(0, 5)], [(2, 1)]]


def run_steps(executor, steps):
    free_blocks = np.random.default_rng(0).permutation(60).tolist()
    computed = [0, 0, 0]
    for step in steps:
        writes, scheduled = [], []
        for slot, count in step:
            start, end = computed[slot], computed[slot] + count
            blocks = [free_blocks.pop() for _ in range(blocks_for(start), blocks_for(end))]
            writes.append(BlockTableWrite(slot, blocks_for(start), blocks))
            scheduled.append(ScheduledRequest(slot, slot, start, count, random_prompt(320, 33, slot)[start:end], 1))
            computed[slot] = end
        executor.state.apply(Plan(table_writes=writes))
        yield executor.runner.forward(build_batch(scheduled, executor.state.padding_slot))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_linear_layer_is_exact_in_each_weight_format(isa, dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(71, 19).to(dtype), torch.randn(71).to(dtype)
    weight[:8] *= 1e-6  # subnormal in float16
    linear = runner.WeightPacker(cpu_library(isa))(weight, bias)
    assert torch.equal(runner.WeightPacker(cpu_library(isa))(weight, None)(torch.eye(19)), weight.float().T)
    for rows in [*range(1, 14), 97, 200]:
        x = torch.randn(rows, 19)
        torch.testing.assert_close(linear(x), functional.linear(x, weight.float(), bias.float()))


@pytest.mark.parametrize("name", SHAPES)
def test_hidden_states_match_torch_and_never_read_unwritten_cache(isa, name):
    compiled = make_executor(compiled_model(Checkpoint(SHAPES[name]), isa), "compiled")
    compiled.state.kv_cache.fill_(torch.nan)
    eager = make_executor(random_model(SHAPES[name]), "plain")
    for actual, expected in zip(run_steps(compiled, STEPS), run_steps(eager, STEPS), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_token_does_not_depend_on_its_batch(isa):
    model = compiled_model(Checkpoint(SHAPES["group-7"]), isa)
    (mixed,) = run_steps(make_executor(model, "compiled"), [[(1, 9), (0, 290)]])
    *_, alone = run_steps(make_executor(model, "compiled"), [[(0, 70)], [(0, 219)], [(0, 1)]])
    assert torch.equal(mixed[-1], alone[-1])


def test_the_sampler_draws_the_tokens_of_torch(isa):
    model = compiled_model(Checkpoint(ModelShape(1003, 16, 16, 1, 1, 1, 16, 64)), isa)
    executor = make_executor(model, "compiled")
    truncations = [(0, 1), (1, 1), (7, 1), (5000, 1), (0, 0.8), (0, 0), (20, 0.5)]
    writes = [BlockTableWrite(slot, 0, [2 * slot, 2 * slot + 1]) for slot in range(7)]
    scheduled = [ScheduledRequest(slot, slot, 0, 30, random_prompt(30, 1003, slot), 20) for slot in range(7)]
    batch = build_batch(scheduled, executor.state.padding_slot)
    rows = batch.logits_indices
    for temperature in (0, 1e-30, 0.1, 0.4, 1, 50):
        requests = [(slot, SamplingParams(temperature, *truncations[slot], seed=-slot)) for slot in range(7)]
        executor.state.apply(Plan(new_requests=requests, table_writes=writes))
        hidden_states = executor.runner.forward(batch)
        params = executor.state.sampling_params[batch.slots[rows]]
        expected = sampler.sample(model.lm_head(hidden_states[rows]), params, torch.from_numpy(batch.positions[rows]))
        assert executor.runner.sample(batch, hidden_states).tolist() == expected.tolist()
        assert executor.state.last_tokens[:7].tolist() == expected[19::20].tolist()


@pytest.mark.parametrize(("start", "token"), [(0, 101), (320, 0)])
def test_inputs_outside_the_model_are_refused(isa, start, token):
    executor = make_executor(compiled_model(Checkpoint(SHAPES["group-7"]), isa), "compiled")
    with pytest.raises(IndexError):
        executor.launch(Plan(scheduled=[ScheduledRequest(0, 0, start, 1, [token], 1)]))


def test_idle_threads_sleep(isa):
    runner.WeightPacker(cpu_library(isa))(torch.ones(500, 8), None)(torch.ones(3, 8))
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05
