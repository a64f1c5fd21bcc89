"""How many KV blocks fit, on the device and in host memory."""

import psutil
import torch

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions, blocks_for
from cbench.engine.core.errors import OptionError
from cbench.engine.core.limits import Limits
from cbench.engine.runtime.cgroup import cgroup_limit
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.trials import largest_plan

GIB = 1 << 30


def cuda_bytes_for_cache(executor: ModelExecutor) -> int:
    """Memory profiling: what is free after the largest possible step, run on an executor with a one-block KV cache."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_reserved()
    executor.collect(executor.launch(largest_plan(executor.limits)))
    step_bytes = torch.cuda.max_memory_reserved() - baseline
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # The CUDA graphs' pool holds a second copy of the activations, and the driver and cuBLAS need room too.
    return int(free - 2 * step_bytes - max(GIB, total // 25))


def free_host_bytes() -> int:
    below_limit = max(cgroup_limit("memory") - psutil.Process().memory_info().rss, 0)
    return int(min(psutil.virtual_memory().available, below_limit))


def cache_blocks(options: EngineOptions, limits: Limits, free_bytes: int, default_bytes: int) -> int:
    max_blocks = max(free_bytes, 0) // limits.block_bytes
    if options.kv_tokens is None:
        blocks = min(default_bytes // limits.block_bytes, limits.max_seqs * blocks_for(limits.max_context))
        if blocks < 1:
            raise OptionError("no memory is left for the KV cache; lower --token-budget, or use a smaller --model")
        return blocks
    if options.kv_tokens // BLOCK_SIZE > max_blocks:
        raise OptionError(f"--kv-tokens {options.kv_tokens} does not fit; free memory holds {max_blocks * BLOCK_SIZE}")
    return options.kv_tokens // BLOCK_SIZE


def offload_blocks(options: EngineOptions, limits: Limits) -> int:
    blocks, free = options.offload_blocks(limits.block_bytes), free_host_bytes()
    if blocks * limits.block_bytes > free:
        given = (
            f"--offload-gb {options.offload_gb:g}" if options.offload_gb else f"--offload-tokens {blocks * BLOCK_SIZE}"
        )
        tokens = free // limits.block_bytes * BLOCK_SIZE
        raise OptionError(f"{given} does not fit; free memory holds {tokens} tokens, or {free / 1e9:.1f} GB")
    return blocks


def swap_blocks(options: EngineOptions, limits: Limits) -> int:
    if not options.may_swap:
        return 0
    free = max(free_host_bytes() - limits.offload_blocks * limits.block_bytes, 0)
    if options.swap_tokens is None:
        return min(min(free // 4, 8 * GIB) // limits.block_bytes, 4 * limits.kv_blocks)
    max_tokens = free // limits.block_bytes * BLOCK_SIZE
    if options.swap_tokens > max_tokens:
        raise OptionError(f"--swap-tokens {options.swap_tokens} does not fit; free memory holds {max_tokens}")
    return options.swap_tokens // BLOCK_SIZE
