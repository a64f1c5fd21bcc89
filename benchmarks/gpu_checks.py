"""The checks that benchmarks/gpu_check.py runs. Each prints rows of its table."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import engine as race
from benchmarks.common import cbench
from benchmarks.contestants import Batch, Case
from benchmarks.roofline import best_s, measure_roofline
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.outputs import BlockCopy, Plan
from cbench.engine.core.request import Command, SamplingParams, Submit
from cbench.engine.runtime import sampler
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.graphs import BUCKETS, bucket
from cbench.engine.runtime.kernels import ops
from cbench.engine.runtime.kernels.inputs import StepInputs
from cbench.engine.runtime.startup import Runtime, start
from cbench.engine.runtime.torch_runner import TorchOps, TorchRunner
from cbench.engine.runtime.trials import trial_plan

Row = tuple[str, str, str, str]


@dataclass(frozen=True)
class Rig:
    device: str

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"

    def options(self, model: str = "qwen3-0.6b", **more: Any) -> EngineOptions:
        small = {} if self.is_gpu else {"model": "tiny", "token_budget": 8, "max_seqs": 4, "kv_tokens": 2048}
        return EngineOptions.model_validate(
            {"model": model, "random_weights": True, "device": self.device} | small | more
        )

    def start(self, options: EngineOptions) -> Runtime:
        runtime = start(options, find_checkpoint(options), kernels=True)
        if runtime.facts["fallback"]:
            raise RuntimeError(f"the fast path failed at start-up: {runtime.facts['fallback']}")
        return runtime

    def target(self, name: str, value: float, least: float, spelling: str) -> Row:
        """A speed that falls short is no failure of the check, and means nothing on the CPU."""
        return (
            name,
            format(value, spelling),
            f"≥ {least:{spelling}}",
            ("met" if value >= least else "short") if self.is_gpu else "ran",
        )


def error(ours: Tensor, theirs: Tensor) -> float:
    """That of the worst row, so that one wrong sequence cannot hide among many."""
    ours, theirs = ours.float().flatten(1), theirs.float().flatten(1)
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nan_to_num(nan=1e9).max())


def within(name: str, found: float, most: float) -> Row:
    return name, f"{found:.1e}", f"≤ {most:.0e}", "ok" if found <= most else "FAIL"


def holds(name: str, measured: str, wanted: str, is_so: bool) -> Row:
    return name, measured, wanted, "ok" if is_so else "FAIL"


def plan_at_the_end(executor: ModelExecutor, sequences: Sequence[tuple[int, int]]) -> Plan:
    """Its blocks are the last of the cache, where an offset of 32 bits would overflow, and hold noise."""
    plan = trial_plan(executor.limits, sequences)
    for write in plan.table_writes:
        write.blocks = [executor.limits.kv_blocks - 1 - block for block in write.blocks]
    executor.state.kv_cache[min(block for write in plan.table_writes for block in write.blocks) :].normal_()
    executor.state.apply(plan)
    return plan


@torch.inference_mode()
def kernels(rig: Rig) -> Iterator[Row]:
    runtime = rig.start(rig.options())
    model, state, shape = runtime.model, runtime.executor.state, runtime.model.shape
    steps = {
        "mixed": [(0, 700), (900, 300), (37, 1), (16, 1), (50, 5)],
        "split decodes": [(9000, 1), (3, 1)],
        "wide": [(200, 1)] * 200,
    }
    steps = steps if rig.is_gpu else {"mixed": [(0, 40), (37, 1), (50, 5)], "split decodes": [(300, 1), (3, 1)]}
    inputs, layer, worst = StepInputs(shape, state, 2048), shape.layers - 1, dict[str, float]()

    def noise(*size: int) -> Tensor:
        return torch.randn(size, device=state.device).to(state.kv_cache.dtype)

    for name, sequences in steps.items():
        batch = build_batch(plan_at_the_end(runtime.executor, sequences).scheduled, state.padding_slot)
        count, size = len(batch.tokens), bucket(len(batch.tokens))
        ours, twin = (
            ops.KernelOps(model, state, inputs, has_long=inputs.load(batch, size)),
            TorchOps(model, state, batch),
        )
        qkv, norm = noise(size, (shape.heads + 2 * shape.kv_heads) * shape.head_dim), model.layers[0].qk_norm
        queries = ours.rope_and_store(layer, qkv, norm)
        attended = ours.attention(layer, queries)[
            :count
        ]  # before the twin writes the cache, so that ours is what it reads
        expected = twin.rope_and_store(layer, qkv[:count], norm)
        yield within(f"RoPE, cache write and attention: {name}", error(attended, twin.attention(layer, expected)), 3e-2)
        stream, update, weight, gate_up = (
            noise(size, shape.hidden),
            noise(size, shape.hidden),
            noise(shape.hidden),
            noise(size, 2 * shape.intermediate),
        )
        norms = (own.add_rms_norm(stream.clone(), update, weight) for own in (ours, twin))
        worst[name] = max(error(*norms), error(ours.silu_and_mul(gate_up), twin.silu_and_mul(gate_up)))
    yield within("norm and activation", max(worst.values()), 2e-2)
    yield "those ran in the last blocks of a cache of", f"{state.kv_cache.nbytes / 2**30:.1f} GiB", "", ""

    hows = [
        SamplingParams(),
        SamplingParams(1.0, seed=1),
        SamplingParams(0.7, top_k=50, seed=2),
        SamplingParams(1.3, top_p=0.6, seed=3),
    ]
    plan = trial_plan(runtime.executor.limits, [(0, 8)] * len(hows), samples=8)
    state.apply(Plan(new_requests=list(enumerate(hows))))
    inputs.load(batch := build_batch(plan.scheduled, state.padding_slot), 32)
    logits, tokens = 3 * noise(32, shape.vocab), torch.zeros(32, dtype=torch.int32, device=state.device)
    ops.sample(logits, state, inputs, tokens)
    same = int(
        (
            tokens
            == sampler.sample(logits, state.sampling_params[state.upload(batch.slots)], state.upload(batch.positions))
        ).sum()
    )
    yield holds("sampler draws torch's tokens", f"{same} of 32", "≥ 31", same >= 31)


@torch.inference_mode()
def graphs(rig: Rig) -> Iterator[Row]:
    runtime = rig.start(rig.options())
    executor, limits = runtime.executor, runtime.executor.limits
    eager, worst, differing = TorchRunner(runtime.model, executor.state), 0.0, 0.0
    sizes = sorted({size + over for size in BUCKETS for over in (0, 1) if size + over <= limits.token_budget})
    for size in sizes:
        decodes = [(20 + 7 * (slot % 9), 1) for slot in range(min(size, limits.max_seqs))]
        for sequences in [[(5, size - size // 8), *decodes[: size // 8]], *([decodes] if len(decodes) == size else [])]:
            batch = build_batch(plan_at_the_end(executor, sequences).scheduled, executor.state.padding_slot)
            hidden = executor.runner.forward(batch)
            tokens, logits = (
                executor.runner.sample(batch, hidden).long(),
                runtime.model.lm_head(hidden[executor.state.upload(batch.logits_indices)]).float(),
            )
            differing = max(differing, float((logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]).max()))
            worst = max(worst, error(hidden.clone(), eager.forward(batch)))
    yield within(f"graph against eager at {len(sizes)} bucket edges", worst, 1e-1)
    yield within("the head's graph picks the top logit, short by", differing, 1e-1)


@torch.inference_mode()
def overlap_and_swap(rig: Rig) -> Iterator[Row]:
    """In float32, since in 16 bits a reply may change with the size of its batch."""
    count, length = (16, 96) if rig.is_gpu else (2, 6)
    options = rig.options("tiny", dtype="float32", on_full="swap", kv_tokens=4096, swap_tokens=4096, max_seqs=count)
    executor = rig.start(options).executor
    prompts, limits, state = (
        Case("", [13 + 3 * n for n in range(count)], []).token_ids(512),
        executor.limits,
        executor.state,
    )

    def replies(**changes: int) -> Batch:
        executor.limits = replace(limits, **changes)  # type: ignore[arg-type]
        submits: list[Command] = [
            Submit(n, prompt, length, sampling=SamplingParams(n % 2, seed=n)) for n, prompt in enumerate(prompts)
        ]
        run_loop(make_scheduler(options, executor), executor, port := Batch(submits))
        return port

    expected = replies(depth=1).replies
    tight = count * length // BLOCK_SIZE // 2 + 4 if rig.is_gpu else 3
    for name, port in (
        ("overlap on against off", replies()),
        ("swap against an ample cache", replies(kv_blocks=tight)),
    ):
        same, swaps = sum(port.replies[n] == expected[n] for n in expected), sum(step.swaps for step in port.steps)
        yield holds(
            name, f"{same} of {count} replies, {swaps} swaps", "all", same == count and bool(swaps) == ("swap" in name)
        )
    before = state.kv_cache[:4].normal_().clone()
    state.apply(
        Plan(copies=[BlockCopy(True, [0, 1, 2, 3], [3, 2, 1, 0]), BlockCopy(False, [4, 5, 6, 7], [3, 2, 1, 0])])
    )
    yield within("blocks through host memory and back", error(state.kv_cache[4:8], before), 0)


def whole_run(rig: Rig) -> Iterator[Row]:
    model = rig.options().model
    with tempfile.TemporaryDirectory() as folder:
        summary = cbench(
            "run",
            "--model",
            model,
            "--random-weights",
            "--duration",
            "5s" if rig.is_gpu else "1s",
            out=Path(folder, "run"),
        )
    counts, runtime = summary["requests"], summary["contract"]["runtime"]
    yield holds(
        f"cbench run, {model}",
        f"{counts['ok']} of {counts['scheduled']} ok",
        "all",
        counts["ok"] == counts["scheduled"],
    )
    yield holds(
        "it used CUDA graphs", str(runtime["cuda_graphs"]), str(rig.is_gpu), runtime["cuda_graphs"] == rig.is_gpu
    )


def large_model(rig: Rig) -> Iterator[Row]:
    roofline = measure_roofline(torch.device(rig.device))
    torch.cuda.empty_cache()
    is_roomy = rig.is_gpu and torch.cuda.mem_get_info()[0] > 40 << 30
    options = rig.options("llama-3.1-8b" if is_roomy else "llama-3.2-1b")
    runtime, (context, wide, steps) = rig.start(options), (1024, 128, 20) if rig.is_gpu else (4, 4, 1)
    executor = runtime.executor
    yield (
        "limits: copy and multiply",
        f"{roofline.bytes_per_s / 1e12:.2f} TB/s, {roofline.flops_per_s / 1e12:.1f} TFLOP/s",
        "",
        "",
    )
    cases = {
        "decode, 1 sequence": ([(context, 1)], 0.7),
        f"decode, {wide} sequences": ([(context, 1)] * wide, 0.7),
        "prefill": ([(0, context)] * 2, 0.6),
    }
    for name, (sequences, least) in cases.items():
        plan = trial_plan(executor.limits, sequences)
        executor.collect(executor.launch(plan))
        step = Plan(scheduled=plan.scheduled)
        took_s = best_s(lambda step=step: [executor.launch(step) for _ in range(steps)], 2) / steps  # type: ignore[misc]
        yield rig.target(
            f"{options.model} {name}: {took_s * 1e3:.2f} ms, of the limit",
            roofline.step_s(runtime.model.shape, sequences) / took_s,
            least,
            ".0%",
        )


def small_model(rig: Rig) -> Iterator[Row]:
    options, device = rig.options(), torch.device(rig.device)
    case = race.all_cases(256)["mixed"] if rig.is_gpu else race.all_cases(4, 0.02)["mixed"]
    entrants, seconds = race.openers(options, device), {}
    for name in (race.OURS, race.HTTP, race.GENERATE_BATCH):
        timing = race.race(options, device, {name: entrants[name]}, [case], 1)[case.name][name]
        seconds[name] = timing.seconds
        host = f", host {timing.host_ms_per_step:.2f} ms a step" if timing.host_ms_per_step else ""
        yield (
            f"{options.model} mixed lengths, {name}",
            f"{sum(case.outputs) / timing.seconds:,.0f} output tokens/s{host}",
            "",
            "",
        )
        if name == race.HTTP:
            yield rig.target("through HTTP, of the in-process rate", seconds[race.OURS] / timing.seconds, 0.8, ".0%")
    yield rig.target("times generate_batch", seconds[race.GENERATE_BATCH] / seconds[race.OURS], 3, ".1f")


if __name__ == "__main__":
    for row in globals()[sys.argv[1]](Rig(sys.argv[2])):
        print("\t".join(row), flush=True)
