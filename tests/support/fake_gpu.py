"""Runs the CUDA path against a fake Triton driver, which compiles for a GPU that is not here and records each launch.

The tensors are on the meta device. They have no values, so the run also fails if a step reads one back to the host,
which a CUDA graph cannot do.

Usage: python -m tests.support.fake_gpu SM DTYPE SHAPE; prints JSON. Triton's interpreter must be off.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.errors import EngineError
from cbench.engine.core.limits import Limits
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.runtime import graphs, weights
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.state import DeviceState
from cbench.engine.runtime.trials import trial_plan

# By compute capability: the SMs, and the KB of shared memory that a block may use. A T4, A100, A10, L4 and H100.
GPUS = {75: (40, 64), 80: (108, 163), 86: (72, 99), 89: (58, 99), 90: (132, 227)}
TOKEN_BUDGET, MAX_SEQS = 2100, 256
STEPS = {  # each sequence's (start, count)
    "one decode": [(900, 1)],
    "full decode batch": [(100 + 7 * index, 1) for index in range(MAX_SEQS)],
    "skewed decodes": [(8000, 1)] + [(60, 1)] * 33,
    "drafts": [(500, 3)] * 100,
    "short prompt": [(0, 17)],
    "mixed": [(0, 513), (5, 1)],
    "odd prefill": [(0, 1001)],
    "whole budget": [(0, 1024), (3000, TOKEN_BUDGET - 1024)],
}


class FakeDriver:
    """What Triton asks of a driver in order to specialize, compile and launch a kernel."""

    def __init__(self, sm):
        self.utils, self.sm = self, sm
        self.num_loaded, self.launches = 0, []

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.sm, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": GPUS[self.sm][1] * 1024}  # Triton refuses a kernel that needs more

    def load_binary(self, name, cubin, shared, device):
        self.num_loaded += 1
        return "module", self.num_loaded, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
            self.launches.append({"kernel": metadata.name, "binary": function, "blocks": x * y * z, "args": values})

        return launch


def fake_capturer(driver):
    """A graph replays the launches of its capture. So running the same code again must make exactly those."""

    def record(launch):
        first = len(driver.launches)
        launch()
        return driver.launches[first:]

    def capture(launch):
        captured = record(launch)

        def replay():
            launches = record(launch)
            assert launches == captured, "a launch depends on the step, so a graph would replay it wrongly"
            for entry in launches:
                entry["in_graph"] = True

        return replay

    return lambda device: capture


def describe(kernel):
    """A compiled kernel's resources, from its metadata, its machine code and Triton's GPU dialect."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    tile = f"{constants.get('BLOCK_N')}x{constants.get('DIM_PAD')}"
    return {
        "kernel": kernel.name,
        "is_prefill": constants.get("MASK_DIAGONAL_ONLY"),
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", kernel.asm["ptx"]))),
        "kv_buffers": [
            int(n) for n in re.findall(rf"local_alloc : \(\) -> !ttg.memdesc<(\d+)x{tile}x", kernel.asm["ttgir"])
        ],
    }


def run(sm, dtype, shape):
    driver, compiled = FakeDriver(sm), []
    triton.runtime.driver.set_active(driver)
    compile_kernel = triton.compiler.compile

    def compile_and_keep(*arguments, **options):
        compiled.append(compile_kernel(*arguments, **options))
        return compiled[-1]

    triton.compiler.compile = compile_and_keep
    gpu = SimpleNamespace(major=sm // 10, minor=sm % 10, multi_processor_count=GPUS[sm][0])
    torch.cuda.get_device_properties = lambda device: gpu
    graphs.graph_capturer = fake_capturer(driver)
    weights._random_weights = lambda device: lambda name, size: torch.empty(size, device=device)

    device = torch.device("meta")
    model = weights.load_model(Checkpoint(replace(shape, layers=2)), device, dtype, random=True)
    limits = Limits(TOKEN_BUDGET, MAX_SEQS, shape.max_context, 40_000)
    state = DeviceState(model.shape, limits, device, dtype)
    try:
        runner = graphs.GraphRunner(model, state, limits)
    except EngineError as error:
        return {"refused": str(error), "kernels": compiled}
    runner.capture(MAX_SEQS)
    compiled_at_start_up, steps = len(compiled), {}
    for name, sequences in STEPS.items():
        driver.launches.clear()
        plan = trial_plan(limits, sequences)
        state.apply(plan)
        batch = build_batch(plan.scheduled, state.padding_slot)
        runner.sample(batch, runner.forward(batch))
        steps[name] = [[entry["kernel"], entry["blocks"], "in_graph" in entry] for entry in driver.launches]
    kernels = [describe(kernel) for kernel in compiled]
    return {"kernels": kernels, "compiled_later": len(compiled) - compiled_at_start_up, "steps": steps}


if __name__ == "__main__":
    print(json.dumps(run(int(sys.argv[1]), getattr(torch, sys.argv[2]), BUILT_IN_SHAPES[sys.argv[3]])))
