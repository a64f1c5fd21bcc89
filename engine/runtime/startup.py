"""From options to an executor that is warm: loaded, sized, compiled and captured."""

import ctypes
import logging
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.limits import Limits
from cbench.engine.runtime import memory, trials
from cbench.engine.runtime.cpu.build import BuildError, load_library, supported_isas
from cbench.engine.runtime.cpu.fallback import can_pack, packed_linear
from cbench.engine.runtime.cpu.process import default_threads, keep_freed_memory
from cbench.engine.runtime.cpu.runner import CompiledRunner, WeightPacker
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.model import Model
from cbench.engine.runtime.state import DeviceState
from cbench.engine.runtime.torch_runner import TorchRunner
from cbench.engine.runtime.weights import LinearFactory, load_model

log = logging.getLogger(__name__)

# "packed" is torch with packed weights and in-place decodes: the CPU's fallback when the C step cannot be built.
Backend = Literal["triton", "compiled", "packed", "eager"]


class FastPathFailed(EngineError):
    """The process may be of no further use: after a failed capture, torch's stream and allocator stay capturing."""


@dataclass(frozen=True)
class LoadedEngine:
    executor: ModelExecutor
    model: Model
    info: dict[str, str | int | bool | None]  # recorded in a result's run configuration


def start(
    options: EngineOptions, checkpoint: Checkpoint, *, kernels: bool | None = None, fallback: str | None = None
) -> LoadedEngine:
    """`kernels=True` takes the CUDA path on any device, which on the CPU needs Triton's interpreter.

    `fallback` says why that path failed in an earlier process. The engine then runs in plain torch.
    """
    device = _choose_device(options.device)
    gpu = device.type == "cuda"
    dtype = _choose_dtype(options.dtype, gpu=gpu)
    threads = options.threads or (1 if gpu else default_threads())
    torch.set_num_threads(threads)
    keep_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and every eager step has a new one
    _check_weights_fit(options, checkpoint, device, dtype)

    backend: Backend = "eager"
    pack: LinearFactory | None = None
    isa = supported_isas()[0]
    if fallback:
        log.warning("WARNING: the CUDA fast path failed, so the engine runs eagerly and SLOWLY. %s", fallback)
    elif kernels or (kernels is None and gpu and not options.eager):
        backend = "triton"
    elif not gpu and not options.eager and dtype == torch.float32:
        try:
            library = load_library(isa)
            backend, pack = "compiled", WeightPacker(library)
        except BuildError as error:
            backend, pack, fallback = "packed", packed_linear if can_pack() else None, str(error)
            log.warning("WARNING: the engine runs in torch, which is slower than its C step: %s", fallback)
    model = load_model(checkpoint, device, dtype, random=options.random_weights, pack=pack)
    if backend == "compiled":
        torch.set_num_threads(1)  # torch's threads would spin on the cores that the C step's threads need
        library.start_threads(ctypes.c_long(threads))

    try:
        executor = _build(options, model, backend)
    except Exception as error:  # Triton, its compilers and the driver raise unrelated types
        if backend != "triton" or isinstance(error, OptionError):
            raise
        raise FastPathFailed(_explain_failure(error)) from error
    info: dict[str, str | int | bool | None] = {
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if gpu else None,
        "gpu_uuid": f"GPU-{torch.cuda.get_device_properties(device).uuid}" if gpu else None,
        "dtype": str(dtype).removeprefix("torch."),
        "torch": str(torch.__version__),
        "threads": threads,
        "attention": {"triton": "triton", "compiled": "c"}.get(backend, "torch"),
        "cpu_isa": isa if backend == "compiled" else None,
        "cuda_graphs": backend == "triton" and gpu,
        "overlap": executor.limits.depth > 1,
        "packed_weights": pack is not None,
        "fallback": fallback,
    }
    return LoadedEngine(executor, model, info)


def _explain_failure(error: Exception) -> str:
    reason, header = f"{type(error).__name__}: {error}".strip()[:500], Path(sysconfig.get_path("include"), "Python.h")
    if header.exists():
        return reason
    return f"Triton needs Python's headers, and there is no {header}; install them, as python3-dev does. {reason}"


def _build(options: EngineOptions, model: Model, backend: Backend) -> ModelExecutor:
    shape, device, dtype = model.shape, model.embed_tokens.device, model.embed_tokens.dtype
    gpu = device.type == "cuda"

    def assemble(limits: Limits, *, capture: bool) -> ModelExecutor:
        state = DeviceState(shape, limits, device, dtype)
        if backend == "compiled":
            return ModelExecutor(limits, state, CompiledRunner(model, state))
        if backend != "triton":
            return ModelExecutor(limits, state, TorchRunner(model, state, in_place=backend == "packed"))
        from cbench.engine.runtime.graphs import GraphRunner  # only this path needs Triton

        runner = GraphRunner(model, state, limits)
        if capture:
            runner.capture(limits.max_seqs * (1 + options.speculate))
        return ModelExecutor(limits, state, runner)

    limits = Limits(*options.step_limits(gpu=gpu), shape.max_context, 1, block_bytes=shape.block_bytes(dtype.itemsize))
    if gpu:
        try:
            free = default = memory.cuda_bytes_for_cache(assemble(limits, capture=False))
        except torch.OutOfMemoryError as error:
            raise OptionError(f"a step of {limits.token_budget} tokens does not fit; lower --token-budget") from error
    else:
        free = memory.free_host_bytes()
        default = min(free // 4, 4 * memory.GIB)
    limits = replace(limits, kv_blocks=memory.cache_blocks(options, limits, free, default))
    depth = 2 if backend == "triton" and options.may_overlap else 1
    limits = replace(limits, offload_blocks=memory.offload_blocks(options, limits))
    executor = assemble(replace(limits, swap_blocks=memory.swap_blocks(options, limits), depth=depth), capture=True)
    if backend == "triton":
        trials.check_kernels(executor, TorchRunner(model, executor.state))
    token_s = trials.warm_up(executor, limits.token_budget if gpu else 64)
    executor.limits = replace(executor.limits, costs=trials.preemption_costs(executor, token_s))
    return executor


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise OptionError(f"--device {name}: torch {torch.__version__} sees {count} CUDA devices; use --device cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _choose_dtype(name: str, *, gpu: bool) -> torch.dtype:
    if name == "auto" and gpu:
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(name, torch.float32)


def _check_weights_fit(
    options: EngineOptions, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> None:
    needed = checkpoint.shape.parameters * dtype.itemsize
    free = torch.cuda.mem_get_info()[0] if device.type == "cuda" else memory.free_host_bytes()
    if needed > free:
        raise OptionError(
            f"--model {options.model} needs {needed / memory.GIB:.1f} GiB for its weights, and {device} has "
            f"{free / memory.GIB:.1f} GiB free; use a smaller model or --dtype, or try it with --simulate h100"
        )
