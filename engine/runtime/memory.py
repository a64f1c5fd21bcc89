"""How many KV blocks fit, on the device and in swap space."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions, Limits, blocks_for
from cbench.engine.core.errors import OptionError
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.trials import largest_plan

GIB = 1 << 30


def cuda_bytes_for_cache(trial: ModelExecutor) -> int:
    """What is free after the largest step that the scheduler could plan, on an executor that has next to no cache."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_reserved()
    trial.collect(trial.launch(largest_plan(trial.limits)))
    step_bytes = torch.cuda.max_memory_reserved() - resting
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # Graphs keep a step's memory of their own, and the driver needs room for them and for cuBLAS.
    return int(free - 2 * step_bytes - max(GIB, total // 25))


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit; "max" is none
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def cache_blocks(options: EngineOptions, limits: Limits, free_bytes: int, default_bytes: int) -> int:
    most = max(free_bytes, 0) // limits.block_bytes
    if options.kv_tokens is None:
        blocks = min(default_bytes // limits.block_bytes, limits.max_seqs * blocks_for(limits.max_context))
        if blocks < 1:
            raise OptionError("no memory is left for the KV cache; lower --token-budget, or use a smaller --model")
        return blocks
    if options.kv_tokens // BLOCK_SIZE > most:
        raise OptionError(f"--kv-tokens {options.kv_tokens} does not fit; free memory holds {most * BLOCK_SIZE}")
    return options.kv_tokens // BLOCK_SIZE


def swap_blocks(options: EngineOptions, limits: Limits) -> int:
    if not options.may_swap:
        return 0
    free = free_host_bytes()
    if options.swap_tokens is None:
        return min(min(free // 4, 8 * GIB) // limits.block_bytes, 4 * limits.kv_blocks)
    most = free // limits.block_bytes * BLOCK_SIZE
    if options.swap_tokens > most:
        raise OptionError(f"--swap-tokens {options.swap_tokens} does not fit; free memory holds {most}")
    return options.swap_tokens // BLOCK_SIZE
