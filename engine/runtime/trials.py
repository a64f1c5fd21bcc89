"""Dummy runs at start-up: to profile memory, warm up, check the kernels and measure what a preemption costs."""

import time
from collections.abc import Sequence

import torch

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.errors import EngineError
from cbench.engine.core.limits import Limits, PreemptionCosts
from cbench.engine.core.outputs import PADDING, BlockCopy, BlockTableWrite, Plan, ScheduledRequest
from cbench.engine.core.request import SamplingParams
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.executor import ModelExecutor, Runner


def trial_plan(limits: Limits, sequences: Sequence[tuple[int, int]], *, samples: int = 1) -> Plan:
    """A step over sequences given as (start, count). They share blocks only when the cache is too small for them."""
    plan, next_block = Plan(), 0
    for slot, (start, count) in enumerate(sequences):
        blocks = range(next_block, next_block + blocks_for(start + count))
        next_block = blocks.stop
        plan.table_writes.append(BlockTableWrite(slot, 0, [block % limits.kv_blocks for block in blocks]))
        tokens = [(slot + position) % 97 for position in range(start, start + count)]
        plan.scheduled.append(ScheduledRequest(PADDING, slot, start, count, tokens, min(samples, count)))
    return plan


def largest_plan(limits: Limits) -> Plan:
    """The whole budget at the end of the context, with as many samples as drafts could ask for."""
    decodes = [(limits.max_context - 1, 1)] * (limits.max_seqs - 1)
    count = min(limits.token_budget - len(decodes), limits.max_context)
    plan = trial_plan(limits, [(limits.max_context - count, count), *decodes], samples=min(count, 16 * limits.max_seqs))
    plan.new_requests = [(slot, SamplingParams(1.0, 50, 0.9)) for slot in range(limits.max_seqs)]
    return plan


def warm_up(executor: ModelExecutor, prompt_tokens: int) -> float:
    """Run some decodes and a prefill twice. Returns the second prefill's seconds per token."""
    limits = executor.limits
    count = min(prompt_tokens, limits.token_budget, limits.max_context - 1)
    for _ in range(2):
        executor.collect(executor.launch(trial_plan(limits, [(count, 1)] * min(limits.max_seqs, 4))))
        began = time.perf_counter()
        executor.collect(executor.launch(trial_plan(limits, [(0, count)])))
    return (time.perf_counter() - began) / count


def preemption_costs(executor: ModelExecutor, recompute_token_s: float) -> PreemptionCosts:
    state = executor.state
    num_blocks = min(executor.limits.kv_blocks, executor.limits.host_blocks, 16)

    def round_trip_s(count: int) -> float:
        began = time.perf_counter()
        for to_host in (True, False):
            state.copy_blocks(BlockCopy(to_host, list(range(count)), list(range(count))))
        if state.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    if not num_blocks:
        return PreemptionCosts()
    one, many = (min(round_trip_s(count) for _ in range(3)) for count in (1, num_blocks))
    block_s = max(many - one, 0) / max(num_blocks - 1, 1)
    return PreemptionCosts(max(one - block_s, 0), block_s / BLOCK_SIZE, recompute_token_s)


@torch.inference_mode()
def check_kernels(executor: ModelExecutor, reference: Runner) -> None:
    """Compare a prefill and a decode with torch's: the layers' graphs, and then the LM head's graph with the sampler.

    The bounds are far above rounding, and far below what a wrong kernel gives.
    """
    limits, state = executor.limits, executor.state
    count = min(200, limits.token_budget, limits.max_request_tokens - 1)
    for sequence in ((0, count), (count, 1)):
        plan = trial_plan(limits, [sequence], samples=min(limits.max_seqs, 8))
        state.apply(plan)
        batch = build_batch(plan.scheduled, state.padding_slot)
        hidden_states = executor.runner.forward(batch)
        expected = reference.forward(batch).float()
        error = float((hidden_states.float() - expected).norm() / expected.norm())
        if not error < 0.25:
            raise EngineError(f"the kernels' hidden states differ from torch's by {error:.0%}")
        for params in (SamplingParams(), SamplingParams(1.5, top_k=50, top_p=0.9, seed=1)):
            state.apply(Plan(new_requests=[(0, params)]))
            state.last_tokens.fill_(-1)
            tokens = executor.runner.sample(batch, hidden_states).tolist()
            if int(state.last_tokens[0]) != tokens[-1]:
                raise EngineError("the sampler did not keep its last token as the next input")
            _check_tokens(tokens, reference.sample(batch, hidden_states).tolist())


def _check_tokens(tokens: list[int], expected: list[int]) -> None:
    """A padded LM head may round differently from torch's, so a near tie can go the other way."""
    num_different = sum(token != other for token, other in zip(tokens, expected, strict=True))
    if 2 * num_different > len(tokens):
        raise EngineError(f"the sampler's tokens differ from torch's in {num_different} of {len(tokens)} rows")
