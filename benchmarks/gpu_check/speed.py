"""Speeds against their targets. The GPU's limits are measured in the same process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from benchmarks import contestants
from benchmarks.contestants import Case, Timer, Timing
from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.rows import Row
from benchmarks.roofline import best_s, measure_roofline
from cbench.engine.core.outputs import Plan
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.graphs import capture_sizes
from cbench.engine.runtime.trials import trial_plan

# Padding to the next graph adds at most an eighth, and cuBLAS's tiles add a little more.
MAX_STEP_TIME_JUMP = 1.25


def step_s(executor: ModelExecutor, sequences: Sequence[tuple[int, int]], num_steps: int) -> float:
    """The best mean time of a step, when `num_steps` are launched back to back as the overlapped loop does."""
    plan = trial_plan(executor.limits, sequences)
    executor.state.apply(plan)
    step = Plan(scheduled=plan.scheduled)
    return best_s(lambda: [executor.launch(step) for _ in range(num_steps)], 2) / num_steps


def largest_jump(device: Device, model: str, executor: ModelExecutor) -> Row:
    """Between graph sizes a step runs the same graph, so its time can jump only from one size to the next."""
    jumps = {
        size: step_s(executor, [(0, size + 1)], 1) / step_s(executor, [(0, size)], 1)
        for size in capture_sizes(executor.limits.token_budget)[:-1]
    }
    size = max(jumps, key=jumps.__getitem__)
    name = f"{model}, largest jump in step time up to {executor.limits.token_budget} tokens (at {size + 1})"
    return device.target(name, jumps[size], MAX_STEP_TIME_JUMP, ".2f", at_most=True)


def large_model(device: Device) -> Iterator[Row]:
    roofline = measure_roofline(torch.device(device.name))
    contestants.release()
    yield Row("memory bandwidth", f"{roofline.bytes_per_s / 1e12:.2f} TB/s", value=roofline.bytes_per_s)
    yield Row("peak FLOPS", f"{roofline.flops_per_s / 1e12:.1f} TFLOP/s", value=roofline.flops_per_s)
    model = device.large_model
    budget, context, batch_size, num_steps = (8192, 1024, 128, 20) if device.is_gpu else (8, 4, 4, 1)
    runtime = device.start(device.options(model, token_budget=budget))
    cases = {  # the sequences, and the share of the limit to reach
        "decode, 1 sequence": ([(context, 1)], 0.75),
        f"decode, {batch_size} sequences": ([(context, 1)] * batch_size, 0.75),
        "decode, 1 long sequence among short ones": ([(31 * context, 1)] + [(60, 1)] * (batch_size // 4 + 1), 0.75),
        f"prefill, 2 prompts of {context}": ([(0, context)] * 2, 0.6),
    }
    for name, (sequences, target) in cases.items():
        seconds = step_s(runtime.executor, sequences, num_steps)
        share = roofline.step_s(runtime.model.shape, sequences) / seconds
        yield device.target(f"{model} {name}, {seconds * 1e3:.2f} ms, share of the limit", share, target, ".0%")
    yield largest_jump(device, model, runtime.executor)


def mixed_case(device: Device) -> Case:
    low, high, count = (100, 1024, 256) if device.is_gpu else (2, 20, 4)
    prompts, outputs = np.random.default_rng(0).integers(low, high + 1, (2, count)).tolist()
    return Case("mixed lengths", prompts, outputs)


def time_case(open_engine: Callable[[], AbstractContextManager[Timer]], case: Case, rounds: int) -> Timing:
    with open_engine() as timer:
        timer(contestants.WARM_UP)
        timings = [timer(case) for _ in range(rounds)]
    del timer  # it holds the engine, and with it most of the GPU's memory
    contestants.release()
    return min(filter(None, timings), key=lambda timing: timing.seconds)


def throughput(name: str, case: Case, timing: Timing) -> Row:
    rate = sum(case.outputs) / timing.seconds
    host = f", host {timing.host_ms_per_step:.2f} ms a step" if timing.host_ms_per_step else ""
    return Row(name, f"{rate:,.0f} output tokens/s{host}", value=rate)


def small_model(device: Device) -> Iterator[Row]:
    model, case = device.small_model, mixed_case(device)
    options = device.options(model)
    # First, while this process holds none of the GPU's memory.
    http = time_case(lambda: contestants.through_http(options), case, 2)
    yield throughput(f"{model} through HTTP", case, http)
    in_process = time_case(lambda: contestants.in_process(options), case, 2)
    yield throughput(f"{model} in process", case, in_process)
    yield device.target("through HTTP, share of the in-process rate", in_process.seconds / http.seconds, 0.8, ".0%")
    # A small model's steps are short, so a step that the host holds up shows most here.
    runtime = device.start(device.options(model, token_budget=8192 if device.is_gpu else 2, max_seqs=1))
    yield largest_jump(device, model, runtime.executor)


def generate_batch(device: Device) -> Iterator[Row]:
    model, case = device.small_model, mixed_case(device)
    options = device.options(model)
    engine = time_case(lambda: contestants.in_process(options), case, 1)
    yield throughput(f"{model} in process", case, engine)
    reference = time_case(lambda: contestants.transformers_generate_batch(options, torch.device(device.name)), case, 1)
    yield throughput(f"{model} in transformers' generate_batch", case, reference)
    yield device.target("speed-up over generate_batch", reference.seconds / engine.seconds, 3, ".1f")
