"""The roofline: a step takes at least its bytes / memory bandwidth, and at least its operations / peak FLOPS."""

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
    kv_value_bytes: int  # weights count as 16 bits on any device, as checkpoints store them

    def step_s(self, shape: ModelShape, sequences: Sequence[tuple[int, int]]) -> float:
        """Each sequence is (start, count)."""
        start, count = np.array(sequences, float).T
        bytes_read = 2 * (shape.layer_parameters + shape.head_parameters)
        bytes_read += (start + count).sum() * shape.kv_values_per_token * self.kv_value_bytes
        flops = 2 * (count.sum() * shape.layer_parameters + len(count) * shape.head_parameters)
        flops += (count * (start + (count + 1) / 2)).sum() * shape.attention_flops_per_pair
        return float(max(bytes_read / self.bytes_per_s, flops / self.flops_per_s))

    def case_s(self, shape: ModelShape, prompts: Sequence[int], outputs: Sequence[int]) -> float:
        """All prompts in one step, and then all decodes together."""
        pairs = list(zip(prompts, outputs, strict=True))
        decodes = (
            [(prompt + position - 1, 1) for prompt, output in pairs if position < output]
            for position in range(1, max(outputs))
        )
        return sum(self.step_s(shape, step) for step in ([(0, prompt) for prompt in prompts], *decodes))


def best_s(work: Callable[[], object], tries: int = 5) -> float:
    times = []
    for _ in range(tries + 1):
        start_s = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_s)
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
