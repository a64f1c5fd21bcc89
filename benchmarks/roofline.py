"""The hardware's limit: a step takes at least its bytes at the memory's rate, and its operations at the matrix rate."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cbench.engine.core.shape import ModelShape


@dataclass(frozen=True)
class Roofline:
    bytes_per_s: float
    flops_per_s: float
    kv_value_bytes: int  # weights count as 16 bits on any device, since checkpoints hold no more

    def step_s(self, shape: ModelShape, sequences: Sequence[tuple[int, int]]) -> float:
        """Each sequence is (start, count)."""
        start, count = np.array(sequences, float).T
        read = 2 * (shape.layer_parameters + shape.head_parameters)
        read += (start + count).sum() * shape.kv_values_per_token * self.kv_value_bytes
        flops = 2 * (count.sum() * shape.layer_parameters + len(count) * shape.head_parameters)
        flops += (count * (start + (count + 1) / 2)).sum() * shape.attention_flops_per_pair
        return float(max(read / self.bytes_per_s, flops / self.flops_per_s))

    def case_s(self, shape: ModelShape, prompts: Sequence[int], outputs: Sequence[int]) -> float:
        """All prompts in one step, and then all decodes together."""
        pairs = list(zip(prompts, outputs, strict=True))
        decodes = (
            [(prompt + made - 1, 1) for prompt, output in pairs if made < output] for made in range(1, max(outputs))
        )
        return sum(self.step_s(shape, step) for step in ([(0, prompt) for prompt in prompts], *decodes))


def best_s(work: Callable[[], object], tries: int = 5) -> float:
    times = []
    for _ in range(tries + 1):
        began = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def measure_roofline(device: torch.device) -> Roofline:
    if device.type == "cuda":
        square = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
        source, target = torch.ones(2, 1 << 31, device=device, dtype=torch.uint8)
        copy_s, multiply_s = best_s(lambda: target.copy_(source)), best_s(lambda: square @ square)
        return Roofline(2 * len(source) / copy_s, 2 * len(square) ** 3 / multiply_s, 2)
    # Libraries differ widely on one CPU, so the limit is the best that any of them shows.
    square, tall = torch.randn(2048, 2048), torch.randn(1 << 16, 2048)
    multiply_s = min(best_s(lambda: square @ square), best_s(lambda: square.numpy() @ square.numpy()))
    read_s = min(best_s(tall.sum), best_s(lambda: tall.numpy() @ square.numpy()[0]))
    return Roofline(tall.nbytes / read_s, 2 * len(square) ** 3 / multiply_s, 4)
