"""The engine's options as other servers spell them, and so which settings those servers have."""

import shlex
from collections.abc import Mapping

from cbench.engine.core.config import DEPLOYMENT_OPTIONS
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.formatting import as_flags, option_words
from cbench.harness.options.layout_settings import EAGLE_HEAD
from cbench.harness.results.config import Setting

# By an option's name, or by NAME=VALUE. An empty flag is the server's default, and one in capitals is a variable of
# its environment. Names that are no options of ours are derived from the machine, or from its place in a fleet.
# benchmarks/server_flags.py checks it all.
SERVER_FLAGS = {
    "vllm": {
        "tp": "--tensor-parallel-size {}",
        "dp": "--data-parallel-size {}",
        "whole_experts=True": "--enable-expert-parallel",
        "all_to_all": "--all2all-backend {}",
        "spare_experts": "--enable-eplb --eplb-config {}",
        "speculation": "--speculative-config {}",
        "kv_transfer": "--kv-transfer-config {}",
        "transfer_host": "VLLM_NIXL_SIDE_CHANNEL_HOST={}",
        "transfer_port": "VLLM_NIXL_SIDE_CHANNEL_PORT={}",
        "local_ranks": "--data-parallel-size-local {}",
        "first_rank": "--data-parallel-start-rank {}",
        "head_of_ranks": "--data-parallel-address {}",
        "nodes": "--nnodes {}",
        "node": "--node-rank {}",
        "head": "--master-addr {}",
        "headless=True": "--headless",
        "long_context=True": "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1",
        "quantization=fp8": "--quantization fp8",
        "kv_dtype=fp8": "--kv-cache-dtype fp8",
        "kv_dtype=bfloat16": "--kv-cache-dtype bfloat16",
        "dtype": "--dtype {}",
        "max_context": "--max-model-len {}",
        "gpu_memory_utilization": "--gpu-memory-utilization {}",
        "cache_bytes": "--kv-cache-memory-bytes {}",
        "host_gib": "--kv-offloading-size {}",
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
        "dp": "--attn-dp-size {}",
        "ep": "--ep-size {}",
        "unsplit_mlps=True": "--moe-dense-tp-size 1 --enable-dp-lm-head",
        "all_to_all": "--moe-a2a-backend {}",
        "all_to_all_mode": "--deepep-mode {}",
        "dispatch_tokens": "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={}",
        "spare_experts": "--ep-num-redundant-experts {}",
        "drafter=ngram": "--speculative-algorithm NGRAM",
        "drafter=mtp": "--speculative-algorithm EAGLE",
        "drafter=eagle": f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {EAGLE_HEAD}",
        "draft_steps": "--speculative-num-steps {} --speculative-eagle-topk 1",
        "verified_tokens": "--speculative-num-draft-tokens {}",
        "pool": "--disaggregation-mode {}",
        "kv_transfer": "--disaggregation-transfer-backend {}",
        "transfer_port": "--disaggregation-bootstrap-port {}",
        "nodes": "--nnodes {}",
        "node": "--node-rank {}",
        "head": "--dist-init-addr {}",
        "long_context=True": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1",
        "quantization=fp8": "--quantization fp8",
        "kv_dtype=fp8": "--kv-cache-dtype fp8_e4m3",
        "kv_dtype=bfloat16": "--kv-cache-dtype bfloat16",
        "dtype": "--dtype {}",
        "max_context": "--context-length {}",
        "gpu_memory_utilization": "--mem-fraction-static {}",
        "kv_tokens": "--max-total-tokens {}",
        "host_gb": "--enable-hierarchical-cache --hicache-size {}",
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
        "ep": "--ep_size {}",
        "extra_options": "--extra_llm_api_options {}",
        "long_context=True": "",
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
_OF_ANY_SERVER = {
    "host": "--host {}",
    "port": "--port {}",
    "gpus": "CUDA_VISIBLE_DEVICES={}",
    "amd_gpus": "HIP_VISIBLE_DEVICES={}",
}
MODES = ("policy", "prefill", "on_full")  # another server's default may differ from ours


def server_flag(server: str, name: str, value: Setting) -> str | None:
    """None where that server has no such flag."""
    if server == "cbench" and name not in _OF_ANY_SERVER:
        return None if name in (*DEPLOYMENT_OPTIONS, "drafter", "pool") else shlex.join(option_words({name: value}))
    flags = _OF_ANY_SERVER | SERVER_FLAGS.get(server, {})
    flag = flags.get(f"{name}={value}", flags.get(name))
    return flag and flag.format(shlex.quote(str(value)))


def server_words(server: str, settings: Mapping[str, Setting], *, of_environment: bool = False) -> list[str]:
    """Its flags, or else its environment's variables."""
    texts = filter(None, (server_flag(server, name, value) for name, value in settings.items()))
    return shlex.split(" ".join(text for text in texts if text[0].isupper() is of_environment))


def read_server_settings(server: str, arguments: Mapping[str, object]) -> dict[str, object]:
    """The table read backwards, from a server's parsed arguments. Of several flags for a setting, the first decides."""
    settings: dict[str, object] = {}
    for entry, text in SERVER_FLAGS[server].items():
        if not text.startswith("--"):
            continue
        (name, _, ours), (first, theirs, *_) = entry.partition("="), [*text.split(), "--"]
        value = arguments.get(first.removeprefix("--").removeprefix("no-").replace("-", "_"))
        if theirs == "{}":
            settings[name] = value
        elif ours and value == (not first.startswith("--no-") if theirs.startswith("--") else theirs):
            settings[name] = {"True": True, "False": False}.get(ours, ours)
    return settings


def missing_flags(server: str, settings: Mapping[str, Setting]) -> str | None:
    missing = {name: value for name, value in settings.items() if server_flag(server, name, value) is None}
    return f"{RUNTIMES[server].title} has no flag for {as_flags(missing)}" if missing else None


def runtime_has(runtime: Setting, settings: Mapping[str, Setting]) -> bool:
    """Whether the server that `--runtime` simulates has each policy and mode among these settings."""
    modes = [(name, value) for name, value in settings.items() if name in MODES]
    return str(runtime) not in SERVER_FLAGS or all(server_flag(str(runtime), *mode) is not None for mode in modes)
