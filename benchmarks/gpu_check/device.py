"""The device under test: a GPU, or the CPU with a tiny model."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.rows import Result, Row
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.runtime.startup import LoadedEngine, start


@dataclass(frozen=True)
class Device:
    name: str
    out: Path  # for the files that a check saves

    @property
    def is_gpu(self) -> bool:
        return self.name == "cuda"

    @property
    def small_model(self) -> str:
        return "qwen3-0.6b" if self.is_gpu else "tiny"

    @property
    def large_model(self) -> str:
        if not self.is_gpu:
            return "tiny"
        return "llama-3.1-8b" if torch.cuda.get_device_properties(0).total_memory > 38 << 30 else "llama-3.2-1b"

    def options(self, model: str, **options: object) -> EngineOptions:
        small = {} if self.is_gpu else {"token_budget": 12, "max_seqs": 4, "kv_tokens": 2048, "threads": 1}
        return EngineOptions.model_validate(
            {"model": model, "random_weights": True, "device": self.name, **small, **options}
        )

    def start(self, options: EngineOptions) -> LoadedEngine:
        """The CUDA path, with noise in the whole KV cache: zeros would hide a wrong address, and run faster."""
        if not self.is_gpu:
            _fix_interpreter_loops()
        runtime = start(options, find_checkpoint(options), kernels=True)
        for blocks in runtime.executor.state.kv_cache.split(256):
            blocks.normal_()
        return runtime

    def target(self, name: str, value: float, limit: float, spec: str, *, at_most: bool = False) -> Row:
        """A speed beside its target, which applies only on a GPU."""
        result: Result = "met" if (value <= limit if at_most else value >= limit) else "short"
        wanted = f"{'<=' if at_most else '>='} {limit:{spec}}"
        return Row(name, format(value, spec), wanted, result if self.is_gpu else "", value)


@cache
def _fix_interpreter_loops() -> None:
    """Triton 3.6's interpreter takes a loop's bounds with int() of a one-element array, which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
