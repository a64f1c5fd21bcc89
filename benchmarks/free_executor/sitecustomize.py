"""With this folder on PYTHONPATH, the engine's process runs an executor that costs nothing, and needs no torch.

The token at position p is p modulo the vocabulary's size. FREE_EXECUTOR_STEP_S makes each step take that long.
"""

import os
import sys
import time
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any


class FreeExecutor:
    def __init__(self, limits: Any, vocab_size: int) -> None:
        self.limits, self._vocab_size = limits, vocab_size
        self._step_s = float(os.environ.get("FREE_EXECUTOR_STEP_S", "0"))

    def launch(self, plan: Any) -> list[int]:
        scheduled = plan.scheduled if hasattr(plan, "scheduled") else plan.entries
        return [(request.start + request.count) % self._vocab_size for request in scheduled if request.samples]

    def collect(self, tokens: list[int]) -> list[int]:
        if self._step_s:
            time.sleep(self._step_s)
        return tokens


def start(limits_module: str, options: Any, checkpoint: Any, **_: object) -> SimpleNamespace:
    module, shape = import_module(limits_module), checkpoint.shape
    kv_blocks = (options.kv_tokens or 1 << 20) // module.BLOCK_SIZE
    limits = module.Limits(*options.step_limits(gpu=True), shape.max_context, kv_blocks)
    info = {"device": "none", "gpu": None, "gpu_uuid": None, "dtype": "none", "fallback": None}
    return SimpleNamespace(executor=FreeExecutor(limits, shape.vocab), info=info)


# The second layout, like `plan.entries` above, is that of release 0.1.0, the benchmark's baseline.
for package, module_name in (("cbench.engine", "limits"), ("engine", "options")):
    startup = sys.modules[f"{package}.runtime.startup"] = ModuleType("startup")
    vars(startup).update(start=partial(start, f"{package}.core.{module_name}"), FastPathFailed=RuntimeError)
