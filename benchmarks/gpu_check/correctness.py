"""The kernels, the graphs, overlap and swap, each against plain torch or a simpler run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.contestants import Case, OfflinePort
from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.rows import Row, error_within, expect
from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import BlockCopy, Plan
from cbench.engine.core.request import Command, SamplingParams, Submit
from cbench.engine.runtime import sampler
from cbench.engine.runtime.batch import ForwardBatch, build_batch
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.graphs import capture_sizes
from cbench.engine.runtime.kernels import ops
from cbench.engine.runtime.kernels.inputs import StepInputs
from cbench.engine.runtime.startup import LoadedEngine
from cbench.engine.runtime.state import DeviceState
from cbench.engine.runtime.torch_runner import TorchOps, TorchRunner
from cbench.engine.runtime.trials import trial_plan

# Each sequence's (start, count).
GPU_STEPS = {
    "mixed": [(0, 700), (900, 300), (37, 1), (16, 1), (50, 5)],
    "a chunk of a long prompt": [(20_000, 100)],
    "one long decode among short ones": [(32_000, 1)] + [(60, 1)] * 33,
    "many decodes": [(100 + index, 1) for index in range(200)],
}
CPU_STEPS = {"mixed": [(0, 40), (37, 1), (50, 5)], "one long decode among short ones": [(300, 1), (3, 1)]}
PADDING_ROWS = 3


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """That of the worst row, so that one wrong sequence cannot hide among many."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(nan=1e9, posinf=1e9).max())


def batch_in_last_blocks(executor: ModelExecutor, sequences: Sequence[tuple[int, int]]) -> ForwardBatch:
    """Its blocks are the last of the KV cache, in reverse, where a 32-bit offset would overflow."""
    plan = trial_plan(executor.limits, sequences)
    for write in plan.table_writes:
        write.blocks = [executor.limits.kv_blocks - 1 - block for block in write.blocks]
    executor.state.apply(plan)
    return build_batch(plan.scheduled, executor.state.padding_slot)


def block_checksums(state: DeviceState) -> Tensor:
    words = state.kv_cache.flatten(1).view(torch.int32)
    return torch.cat([blocks.sum(1, dtype=torch.int32) for blocks in words.split(256)])


def noise(state: DeviceState, *size: int) -> Tensor:
    return torch.randn(size, device=state.device).to(state.kv_cache.dtype)


@torch.inference_mode()
def kernels(device: Device) -> Iterator[Row]:
    torch.manual_seed(0)
    runtime = device.start(device.options(device.small_model))
    model, state, shape = runtime.model, runtime.executor.state, runtime.model.shape
    yield Row("KV cache", f"{state.kv_cache.nbytes / 2**30:.1f} GiB")
    inputs, layer, stray_blocks = StepInputs(shape, state, 2048), shape.layers - 1, 0
    for name, sequences in (GPU_STEPS if device.is_gpu else CPU_STEPS).items():
        batch = batch_in_last_blocks(runtime.executor, sequences)
        count, checksums = len(batch.tokens), block_checksums(state)
        triton_ops = ops.KernelOps(model, state, inputs, has_prefill=inputs.load(batch))
        qkv = noise(state, count + PADDING_ROWS, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        qk_norm = model.layers[0].qk_norm
        # The kernels go first, so that their attention reads what they wrote and not what torch wrote.
        output = triton_ops.attention(layer, triton_ops.rope_and_store(layer, qkv, qk_norm))[:count]
        written = set((block_checksums(state) != checksums).nonzero().flatten().tolist())
        planned = state.host_block_tables[batch.slots, batch.positions // BLOCK_SIZE].tolist()
        stray_blocks += len(written - {*planned, state.padding_block})
        torch_ops = TorchOps(model, state, batch)
        expected = torch_ops.attention(layer, torch_ops.rope_and_store(layer, qkv[:count], qk_norm))
        yield error_within(f"RoPE, cache write and attention, {name}", relative_error(output, expected), 3e-2)
    yield expect("KV blocks written outside the plan", str(stray_blocks), "0", stray_blocks == 0)

    residual, hidden_states = noise(state, 2, 9, shape.hidden)
    weight, gate_up = noise(state, shape.hidden), noise(state, 9, 2 * shape.intermediate)
    norms = [backend.add_rms_norm(residual.clone(), hidden_states, weight) for backend in (triton_ops, torch_ops)]
    yield error_within("RMSNorm", relative_error(*norms), 2e-2)
    activations = [backend.silu_and_mul(gate_up) for backend in (triton_ops, torch_ops)]
    yield error_within("SwiGLU", relative_error(*activations), 2e-2)
    yield _check_sampler(runtime, inputs)


def _check_sampler(runtime: LoadedEngine, inputs: StepInputs) -> Row:
    state = runtime.executor.state
    params = [
        SamplingParams(),
        SamplingParams(1.0, seed=1),
        SamplingParams(0.7, top_k=50, seed=2),
        SamplingParams(1.3, top_p=0.6, seed=3),
    ]
    state.apply(Plan(new_requests=list(enumerate(params))))
    plan = trial_plan(runtime.executor.limits, [(0, 8)] * len(params), samples=8)
    batch = build_batch(plan.scheduled, state.padding_slot)
    inputs.load(batch)
    logits = 3 * noise(state, 32, runtime.model.shape.vocab)
    tokens = torch.zeros(32, dtype=torch.int32, device=state.device)
    ops.sample(logits, state, inputs, tokens)
    expected = sampler.sample(logits, state.sampling_params[state.upload(batch.slots)], state.upload(batch.positions))
    num_equal = int((tokens == expected).sum())
    return expect("the sampler draws torch's tokens", f"{num_equal} of 32", ">= 31", num_equal >= 31)


@torch.inference_mode()
def graphs(device: Device) -> Iterator[Row]:
    """In float16. In bfloat16, rounding alone moves a hidden state by several percent, which would hide a fault."""
    torch.manual_seed(0)
    runtime = device.start(device.options(device.small_model, dtype="float16"))
    executor, limits, state = runtime.executor, runtime.executor.limits, runtime.executor.state
    state.apply(Plan(new_requests=[(slot, SamplingParams()) for slot in range(limits.max_seqs)]))
    eager, max_error, max_logit_gap = TorchRunner(runtime.model, state), 0.0, 0.0
    buckets = capture_sizes(limits.token_budget)
    sizes = sorted({*buckets, *(size + 1 for size in buckets[:-1])})
    for size in sizes:
        decodes = [(20 + 7 * (slot % 9), 1) for slot in range(min(size, limits.max_seqs))]
        num_decodes = min(size // 8, limits.max_seqs - 1)
        steps = [[(5, size - num_decodes), *decodes[:num_decodes]]]
        if len(decodes) == size:
            steps.append(decodes)
        for sequences in steps:
            batch = batch_in_last_blocks(executor, sequences)
            hidden_states = executor.runner.forward(batch)
            tokens = executor.runner.sample(batch, hidden_states).long()
            logits = runtime.model.lm_head(hidden_states[state.upload(batch.logits_indices)]).float()
            gaps = logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]
            max_logit_gap = max(max_logit_gap, float(gaps.nan_to_num(nan=1e9).max()))
            max_error = max(max_error, relative_error(hidden_states, eager.forward(batch)))
    yield error_within(f"graphs against eager torch at {len(sizes)} bucket edges", max_error, 3e-2)
    yield error_within("the LM head's graph picks the top logit, to within", max_logit_gap, 3e-2)


@torch.inference_mode()
def overlap_and_swap(device: Device) -> Iterator[Row]:
    """In float32, since in 16 bits a response may change with the size of its batch."""
    count, length = (16, 96) if device.is_gpu else (2, 6)
    options = device.options("tiny", dtype="float32", on_full="swap", kv_tokens=4096, swap_tokens=4096, max_seqs=count)
    executor = device.start(options).executor
    limits, state = executor.limits, executor.state
    prompts = Case("", [13 + 3 * index for index in range(count)], []).token_ids(512)

    def generate(limits: Limits) -> OfflinePort:
        executor.limits = limits
        submits: list[Command] = [
            Submit(index, prompt, length, sampling=SamplingParams(index % 2, seed=index))
            for index, prompt in enumerate(prompts)
        ]
        port = OfflinePort(submits)
        run_loop(make_scheduler(options, executor), executor, port)
        return port

    expected = generate(replace(limits, depth=1)).output_tokens
    small_cache = replace(limits, kv_blocks=count * length // BLOCK_SIZE // 2 + 4 if device.is_gpu else 3)
    for name, changed, must_swap in (
        ("overlap on against off", limits, False),
        ("swap against none", small_cache, True),
    ):
        port = generate(changed)
        num_equal = sum(port.output_tokens[index] == tokens for index, tokens in expected.items())
        swaps = sum(step.swaps for step in port.steps)
        passed = num_equal == count and (swaps > 0) == must_swap
        yield expect(name, f"{num_equal} of {count} responses equal, {swaps} swaps", "all", passed)
    before = state.kv_cache[:4].normal_().clone()
    out, back = BlockCopy(True, [0, 1, 2, 3], [3, 2, 1, 0]), BlockCopy(False, [4, 5, 6, 7], [3, 2, 1, 0])
    state.apply(Plan(copies=[out, back]))
    yield error_within("blocks through host memory and back", relative_error(state.kv_cache[4:8], before), 0)
