"""The engines that benchmarks/engine.py times. Each is a context manager that yields a function that times a case."""

import gc
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.outputs import Finished, Output, Plan, Step
from cbench.engine.core.request import Command, Submit
from cbench.engine.runtime.executor import Launched, ModelExecutor
from cbench.engine.runtime.startup import start
from cbench.harness.client.options import ClientOptions
from cbench.harness.targets.bursts import burst, run_burst
from cbench.harness.targets.started import bundled_engine

_seeds = count()


@dataclass(frozen=True)
class Case:
    name: str
    prompts: list[int]
    outputs: list[int]

    def token_ids(self, vocab: int) -> list[list[int]]:
        """New at every call, so that no prefix cache helps."""
        random = np.random.default_rng(next(_seeds))
        return [random.integers(vocab // 8, vocab // 2, length).tolist() for length in self.prompts]


@dataclass(frozen=True)
class Timing:
    seconds: float
    host_ms_per_step: float | None = None


Timer = Callable[[Case], Timing | None]
WARM_UP = Case("warm-up", [16, 12], [4, 4])


@dataclass
class OfflinePort:
    """A port that submits everything at once, and ends the loop when all has finished."""

    submits: list[Command]
    output_tokens: dict[int, list[int]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    unfinished: int = 0
    now = staticmethod(time.perf_counter)

    def receive(self, until: float) -> list[Command] | None:
        commands, self.submits = self.submits, []
        self.unfinished += len(commands)
        return commands if self.unfinished else None

    def send(self, outputs: list[Output], step: Step | None) -> None:
        self.steps += [step] if step else []
        for output in outputs:
            if not isinstance(output, Finished):
                self.output_tokens.setdefault(output.id, []).extend(output.tokens)
            elif output.reason != "length":
                raise RuntimeError(output.detail)
            else:
                self.unfinished -= 1


class _TimedExecutor:
    """Counts the time in which the device works: a GPU while we wait, and the CPU within the launch."""

    def __init__(self, executor: ModelExecutor) -> None:
        self.limits, self.device_s, self._executor = executor.limits, 0.0, executor

    def launch(self, plan: Plan) -> Launched:
        start_s, handle = time.perf_counter(), self._executor.launch(plan)
        self.device_s += 0 if handle[1] else time.perf_counter() - start_s
        return handle

    def collect(self, handle: Launched) -> list[int]:
        start_s, tokens = time.perf_counter(), self._executor.collect(handle)
        self.device_s += time.perf_counter() - start_s
        return tokens


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def in_process(options: EngineOptions) -> Iterator[Timer]:
    runtime = start(options, find_checkpoint(options))
    if runtime.info["fallback"]:
        raise RuntimeError(f"the fast path failed: {runtime.info['fallback']}")

    def timer(case: Case) -> Timing:
        prompts, executor = case.token_ids(runtime.model.shape.vocab), _TimedExecutor(runtime.executor)
        port = OfflinePort([Submit(index, prompt, case.outputs[index]) for index, prompt in enumerate(prompts)])
        scheduler, start_s = make_scheduler(options, executor), time.perf_counter()
        run_loop(scheduler, executor, port)
        seconds = time.perf_counter() - start_s
        return Timing(seconds, 1e3 * (seconds - executor.device_s) / len(port.steps))

    yield timer


@contextmanager
def through_http(options: EngineOptions) -> Iterator[Timer]:
    with bundled_engine(options, ClientOptions(), lambda _: None) as server:

        def timer(case: Case) -> Timing:
            records = run_burst(server, burst(case.prompts, case.outputs), 3600).succeeded("the benchmark")
            assert sum(record.output_tokens for record in records) == sum(case.outputs)
            return Timing(max(record.ended_s or 0 for record in records))

        yield timer


def _reference_model(options: EngineOptions, device: torch.device) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checkpoint, dtype = find_checkpoint(options), torch.bfloat16 if device.type == "cuda" else torch.float32
    if checkpoint.folder:
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype).to(device).eval()
    shape = checkpoint.shape
    config = (transformers.Qwen3Config if shape.qk_norm else transformers.LlamaConfig)(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=shape.max_context,
        tie_word_embeddings=shape.tied_embeddings,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@contextmanager
def transformers_generate(options: EngineOptions, device: torch.device) -> Iterator[Timer]:
    """One padded batch, which runs until its longest response ends."""
    model = _reference_model(options, device)
    model.generation_config.eos_token_id = None

    def timer(case: Case) -> Timing:
        width = max(case.prompts)
        ids = torch.tensor(
            [[0] * (width - len(prompt)) + prompt for prompt in case.token_ids(model.config.vocab_size)], device=device
        )
        start_s = time.perf_counter()
        output = model.generate(
            ids, attention_mask=ids > 0, max_new_tokens=max(case.outputs), do_sample=False, pad_token_id=0
        ).cpu()
        assert output.shape[1] == width + max(case.outputs)
        return Timing(time.perf_counter() - start_s)

    yield timer


@contextmanager
def transformers_generate_batch(options: EngineOptions, device: torch.device) -> Iterator[Timer]:
    """Through the manager that `generate_batch` wraps, which takes a length for each request and starts untimed."""
    import transformers

    model = _reference_model(options, device)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=1024)
    sizes = {} if device.type == "cuda" else {"num_blocks": 64, "max_batch_tokens": 512}  # else it takes all memory
    batching = transformers.ContinuousBatchingConfig(**sizes)
    with model.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=batching
    ) as manager:

        def timer(case: Case) -> Timing:
            prompts, start_s = case.token_ids(model.config.vocab_size), time.perf_counter()
            for prompt, tokens in zip(prompts, case.outputs, strict=True):
                manager.add_request(prompt, max_new_tokens=tokens)
            results = [manager.get_result(timeout=3600) for _ in prompts]
            assert sum(len(result.generated_tokens) for result in results) == sum(case.outputs)
            return Timing(time.perf_counter() - start_s)

        yield timer


@contextmanager
def llama_cpp(program: Path, weights: Path) -> Iterator[Timer]:
    """`llama-batched-bench`, which runs only requests of equal lengths, and samples nothing."""

    def timer(case: Case) -> Timing | None:
        if len(set(zip(case.prompts, case.outputs, strict=True))) > 1:
            return None
        requests, prompt, output = len(case.prompts), case.prompts[0], case.outputs[0]
        flags = {"-m": weights, "-t": torch.get_num_threads(), "-npp": prompt, "-ntg": output, "-npl": requests}
        flags |= {"-c": requests * -(-(prompt + output) // 256) * 256, "--output-format": "jsonl"}
        process = subprocess.run(
            [program, *(str(word) for pair in flags.items() for word in pair)],
            capture_output=True,
            text=True,
            check=True,
        )
        return Timing(next(json.loads(line)["t"] for line in process.stdout.splitlines() if line.startswith("{")))

    yield timer
