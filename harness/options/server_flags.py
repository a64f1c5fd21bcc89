"""The engine's options as other servers spell them, and so which settings those servers have."""

import shlex
from collections.abc import Mapping

from cbench.engine.core.config import (
    DEPLOYMENT_OPTIONS,
)
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.formatting import as_flags, option_words
from cbench.harness.results.config import Setting

# By an option's name, or by NAME=VALUE. An empty flag is the server's default. `cache_bytes`, `cache_fraction` and
# `trust_remote_code` are no options of ours: `serve_command` derives them. benchmarks/server_flags.py checks it all.
SERVER_FLAGS = {
    "vllm": {
        "tp": "--tensor-parallel-size {}",
        "quantization=fp8": "--quantization fp8",
        "kv_dtype=fp8": "--kv-cache-dtype fp8",
        "kv_dtype=bfloat16": "--kv-cache-dtype bfloat16",
        "dtype": "--dtype {}",
        "max_context": "--max-model-len {}",
        "gpu_memory_utilization": "--gpu-memory-utilization {}",
        "cache_bytes": "--kv-cache-memory-bytes {}",
        "token_budget": "--max-num-batched-tokens {}",
        "prefill_chunk": "--long-prefill-token-threshold {}",
        "max_seqs": "--max-num-seqs {}",
        "policy=fcfs": "",
        "policy=priority": "--scheduling-policy priority",
        "prefill=chunked": "",
        "on_full=recompute": "",
        "prefix_cache=False": "--no-enable-prefix-caching",
        "eager=True": "--enforce-eager --no-async-scheduling",
        "trust_remote_code=True": "--trust-remote-code",
    },
    "sglang": {
        "tp": "--tp-size {}",
        "quantization=fp8": "--quantization fp8",
        "kv_dtype=fp8": "--kv-cache-dtype fp8_e4m3",
        "kv_dtype=bfloat16": "--kv-cache-dtype bfloat16",
        "dtype": "--dtype {}",
        "max_context": "--context-length {}",
        "gpu_memory_utilization": "--mem-fraction-static {}",
        "kv_tokens": "--max-total-tokens {}",
        "token_budget": "--chunked-prefill-size {}",
        "max_seqs": "--max-running-requests {}",
        "max_queue": "--max-queued-requests {}",
        "policy=fcfs": "",
        "policy=priority": "--enable-priority-scheduling",  # higher goes first, so the client negates priorities
        "prefill=chunked": "--enable-mixed-chunk",
        "prefill=first": "",
        "on_full=recompute": "",
        "prefix_cache=False": "--disable-radix-cache",
        "eager=True": "--disable-prefill-cuda-graph --disable-decode-cuda-graph --disable-overlap-schedule",
        "trust_remote_code=True": "--trust-remote-code",
    },
    "trtllm": {
        "tp": "--tp_size {}",
        "kv_dtype=fp8": "--kv_cache_dtype fp8",
        "max_context": "--max_seq_len {}",
        "cache_fraction": "--kv_cache_free_gpu_memory_fraction {}",
        "token_budget": "--max_num_tokens {}",
        "max_seqs": "--max_batch_size {}",
        "policy=fcfs": "",
        "prefill=chunked": "--enable_chunked_prefill",
        "prefill=whole": "",
        "on_full=wait": "",
        "trust_remote_code=True": "--trust_remote_code",
    },
}
MODES = ("policy", "prefill", "on_full")  # another server's default may differ from ours


def server_flag(server: str, name: str, value: Setting) -> str | None:
    """None where that server has no such flag."""
    if server == "cbench":
        return None if name in DEPLOYMENT_OPTIONS else shlex.join(option_words({name: value}))
    flags = SERVER_FLAGS[server]
    flag = flags.get(f"{name}={value}", flags.get(name))
    return flag and flag.format(value)


def server_words(server: str, settings: Mapping[str, Setting]) -> list[str]:
    return shlex.split(" ".join(server_flag(server, name, value) or "" for name, value in settings.items()))


def missing_flags(server: str, settings: Mapping[str, Setting]) -> str | None:
    missing = {name: value for name, value in settings.items() if server_flag(server, name, value) is None}
    return f"{RUNTIMES[server].title} has no flag for {as_flags(missing)}" if missing else None


def runtime_has(runtime: Setting, settings: Mapping[str, Setting]) -> bool:
    """Whether the server that `--runtime` simulates has each policy and mode among these settings."""
    modes = [(name, value) for name, value in settings.items() if name in MODES]
    return str(runtime) not in SERVER_FLAGS or all(server_flag(str(runtime), *mode) is not None for mode in modes)
