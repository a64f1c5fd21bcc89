"""The process of one check: python -m benchmarks.gpu_check.worker CHECK DEVICE FOLDER FD. It writes rows to FD."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path

import torch

from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.rows import Row

# A check is the function of its name. Only its own module is imported, so a broken import spares the other checks.
MODULES = {
    "machine": "worker",
    "kernels": "correctness",
    "graphs": "correctness",
    "overlap_and_swap": "correctness",
    "whole_run": "commands",
    "simulator": "commands",
    "large_model": "speed",
    "small_model": "speed",
    "generate_batch": "speed",
}


def machine(device: Device) -> Iterator[Row]:
    triton = next((distribution.version for distribution in metadata.distributions(name="triton")), "missing")
    yield Row("software", f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton}")
    if not device.is_gpu:
        yield Row("device", "the CPU, in Triton's interpreter: no speed below says anything about a GPU")
    elif not torch.cuda.is_available():
        advice = "torch sees no CUDA device. Install a CUDA build of torch, or try the check's code with ARGS=--cpu"
        yield Row("device", advice, result="FAIL")
    else:
        gpu = torch.cuda.get_device_properties(0)
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        yield Row("device", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")


def main() -> None:
    name, device, folder, descriptor = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)  # a server that outlived this process would keep the pipe open
    check = getattr(import_module(f"benchmarks.gpu_check.{MODULES[name]}"), name)
    with os.fdopen(int(descriptor), "w") as rows:
        for row in check(Device(device, Path(folder))):
            print(json.dumps(row), file=rows, flush=True)


if __name__ == "__main__":
    main()
