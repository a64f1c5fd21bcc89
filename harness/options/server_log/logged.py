"""A logged start-up as engine options. Only settings that are named here are ever shown, so no secret is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.options.server_flags import SERVER_FLAGS, read_server_settings
from cbench.harness.options.server_log.fields import Fields
from cbench.harness.options.server_log.startups import Startup, find_startups
from cbench.harness.results.config import Setting
from cbench.harness.targets.engine_options import engine_options

_OFF: tuple[object, ...] = (None, False, 0, "", "null", "none", "auto", [], {})
_STAGES = ("pipeline_parallel_size", "pp_size")
_CACHE_LIMITS = ("kv_cache_memory_bytes", "num_gpu_blocks_override", "max_total_tokens")
_MOVE_THE_CACHE = ("cpu_offload_gb", "decode_context_parallel_size", "prefill_context_parallel_size", "dcp_size")
_HOST_CACHE = "--offload-gb simulates it"
# What the simulator does not take from a log: the value at which each has no effect, and what to do about it.
_UNMODELLED: dict[str, tuple[object, str]] = {
    **dict.fromkeys((*_STAGES, *_MOVE_THE_CACHE[1:], "attn_cp_size", "num_scheduler_steps"), (1, "")),
    **dict.fromkeys(("enable_lora", "lora_paths", "cpu_offload_gb", "enable_eplb", "enable_dbo"), (None, "")),
    **dict.fromkeys(("enable_two_batch_overlap", "disable_overlap_schedule", "enable_torch_compile"), (None, "")),
    **dict.fromkeys(("disable_hybrid_kv_cache_manager", "disable_sliding_window", "torchao_config"), (None, "")),
    **dict.fromkeys(("kv_offloading_size", "enable_hierarchical_cache", "enable_lmcache"), (None, _HOST_CACHE)),
    "kv_transfer_config": (None, "--prefill-replicas simulates two pools, and --offload-gb a cache on the host"),
    "disaggregation_mode": (None, "--prefill-replicas simulates two pools"),
    "schedule_policy": ("fcfs", ""),
}
# vLLM lists every argument that was changed. Those that bear on no cost, or that are read here, are not worth a word.
_NOT_WORTH_LISTING = re.compile(
    r"host|port|uds|key|token$|secret|passw|ssl|log|otlp|trace|metric|stats|allow|middleware|root_path|header|docs|cors"
    r"|api_server|served_|^model(_tag)?$|^config$|subparser|dispatch_function|tokenizer|template|parser|tool|response"
    r"|seed|revision|_dir$|load|trust_remote|generation_config|tokens_details|usage|sleep|timeout|events|uvicorn"
    r"|data_parallel|distributed_executor|nnodes|node_rank|master_addr|headless|speculative|block_size|swap_space"
    r"|quantization|chunked_prefill|expert_parallel|async_scheduling|runner|task|structured_outputs|guided"
)
_DRAFTERS = {"ngram": "ngram", "mtp": "mtp", "nextn": "mtp", "eagle": "eagle"}  # by a part of the method's name


@dataclass
class LoggedServer:
    runtime: str
    version: tuple[int, ...]  # empty if the log does not say
    startups: int  # in the file; this is the last
    names: list[str] = field(default_factory=list, repr=False)  # the model's path, then its names in the API
    settings: dict[str, Setting] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    quantizer: str | None = None  # in the server's own words
    stages: int = 1
    kv_tokens: int | None = None  # of one rank, as the server counts them
    kv_gib: float | None = None  # of one GPU
    is_cache_limited: bool = False  # by a setting, so it need not fill the GPU
    is_cache_moved: bool = False  # a feature that is not simulated changes its size


def read_server_log(path: Path) -> LoggedServer:
    startups = find_startups(path)
    startup = startups[-1]
    version = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", startup.facts.get("version", ""))
    server = LoggedServer(startup.runtime, tuple(map(int, version.groups())) if version else (), len(startups))
    fields = startup.args | {name: value for name, value in startup.config.items() if value is not None}
    if fields.get("is_embedding") or {str(fields.get("runner")), str(fields.get("task"))} & {"pooling", "embed"}:
        raise BadInput(f"--server-log {path} is of an embedding server, and the simulator has no model of embeddings")
    served = startup.args.get("served_model_name") or fields.get("served_model_name")
    paths = (startup.config.get("model"), *map(startup.args.get, ("model_tag", "model", "model_path")))
    names = [next(filter(None, paths), None), *(served if isinstance(served, list) else [served])]
    server.names = [name for name in names if name and isinstance(name, str)]
    server.quantizer = _word(fields["quantization"]) if fields.get("quantization") else None
    server.stages = max(_count(fields.get(name)) for name in _STAGES)
    server.is_cache_limited = any(map(fields.get, _CACHE_LIMITS))
    server.is_cache_moved = any(_is_on(name, fields.get(name)) for name in _MOVE_THE_CACHE)

    settings = read_server_settings(server.runtime, fields)
    settings |= {"kv_tokens": None, "quantization": None, "drafter": None} | _formats(fields, server)
    settings |= (_vllm if server.runtime == "vllm" else _sglang)(startup, fields, server)
    server.settings = dict(_valid({"runtime": server.runtime, "tp": 1} | _stated(settings, server.runtime), server))
    server.unused += _unmodelled(startup, fields)
    return server


def _stated(settings: dict[str, Any], runtime: str) -> dict[str, Any]:
    """Without those that say nothing new. The runtime's default limits depend on the GPU, so limits always stay."""
    known = {name: info.default for name, info in EngineOptions.model_fields.items()}
    known["prefill"] = RUNTIMES[runtime].defaults.get("prefill", known["prefill"])
    return {name: value for name, value in settings.items() if name in known and value not in (None, known[name])}


def _valid(settings: dict[str, Any], server: LoggedServer) -> Iterator[tuple[str, Setting]]:
    for name, value in settings.items():
        try:
            yield name, getattr(engine_options({name: value}), name)
        except BadInput:
            server.unused.append(f"the value for {flag(name)}, which is none that cbench takes")


def _count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 1


def _word(value: object) -> str:
    return re.split(r"[^\w.-]", str(value).lower().removeprefix("torch."))[0][:40]


def _formats(fields: Fields, server: LoggedServer) -> dict[str, Any]:
    dtype, cache = _word(fields.get("dtype")), _word(fields.get("kv_cache_dtype") or "auto")
    kv_dtype = "fp8" if cache.startswith("fp8") else {"bf16": "bfloat16", "bfloat16": "bfloat16"}.get(cache)
    if not kv_dtype and cache not in ("auto", "float16"):
        server.unused.append(f"a KV cache in {cache}")
    return {"dtype": {"half": "float16", "float16": "float16", "float32": "float32"}.get(dtype), "kv_dtype": kv_dtype}


def _speculation(method: object, drafts: object, server: LoggedServer) -> dict[str, Any]:
    drafter = next((drafter for part, drafter in _DRAFTERS.items() if part in _word(method)), None)
    if drafter and drafts:
        return {"speculate": drafts, "drafter": drafter}
    server.unused.append(f"speculation by {_word(method or 'draft_model')}")
    return {}


def _vllm(startup: Startup, fields: Fields, server: LoggedServer) -> dict[str, Any]:
    """The line of its engine has what `auto` became, and the defaults of that version."""
    args, facts = startup.args, startup.facts
    is_v0 = bool(startup.config) and facts.get("engine") != "V1"
    context = facts.get("context") or fields.get("max_seq_len") or args.get("max_model_len")
    budget = int(facts["token_budget"].replace(",", "")) if "token_budget" in facts else None
    settings = {"max_context": context, "token_budget": budget or args.get("max_num_batched_tokens")}
    if fields.get("chunked_prefill_enabled", fields.get("enable_chunked_prefill")) is False:
        settings["prefill"] = "first" if is_v0 else "whole"
        settings["token_budget"] = settings["token_budget"] or max(_count(context), 2048)
    if not args.get("max_num_seqs") and startup.has_args and not startup.is_cut:
        if is_v0:
            settings["max_seqs"] = 256
        elif budget and not args.get("max_num_batched_tokens"):  # it chooses both limits by the kind of GPU
            settings["max_seqs"] = 1024 if budget >= 8192 else 256
    if startup.lists_only_changes and not startup.is_cut and () < server.version < (0, 20):
        settings["gpu_memory_utilization"] = args.get("gpu_memory_utilization", 0.9)
    if fields.get("enable_expert_parallel"):
        settings["ep"] = _count(fields.get("tensor_parallel_size")) * _count(fields.get("data_parallel_size"))
    settings["prefill_chunk"] = args.get("long_prefill_token_threshold") or None
    drafts: Fields = {}
    for given in (args.get("speculative_config"), startup.config.get("speculative_config")):
        drafts |= given if isinstance(given, dict) else {}
    if drafts:
        count = drafts.get("num_spec_tokens") or drafts.get("num_speculative_tokens")
        settings |= _speculation(drafts.get("method") or drafts.get("draft_model"), count, server)

    blocks, block = startup.size("blocks"), args.get("block_size") or BLOCK_SIZE
    server.kv_tokens = int(startup.size("tokens") or (blocks or 0) * _count(block)) or None
    if not args.get("num_gpu_blocks_override"):
        given_gib = _count(args.get("kv_cache_memory_bytes")) // 2**20 / 1024
        server.kv_gib = startup.size("final_gib") or startup.size("gib") or given_gib or None
    return settings


def _sglang(startup: Startup, fields: Fields, server: LoggedServer) -> dict[str, Any]:
    """Its --tp-size counts all ranks' GPUs. It logs the budget of one rank, and at last the batch of one too."""
    copies = _count(fields.get("dp_size"))
    ranks = _count(fields.get("attn_dp_size"))
    if "attn_dp_size" not in fields and fields.get("enable_dp_attention"):
        ranks, copies = copies, 1
    gpus, context = _count(fields.get("tp_size")), fields.get("context_len") or fields.get("context_length")
    settings = {"tp": max(gpus // ranks, 1), "dp": ranks, "replicas": copies, "max_context": context}
    if "max_running_requests" not in startup.config and fields.get("max_running_requests"):
        settings["max_seqs"] = max(_count(fields["max_running_requests"]) // ranks, 1)
    if fields.get("enable_ep_moe") or fields.get("enable_deepep_moe"):
        settings["ep"] = gpus
    if fields.get("chunked_prefill_size") == -1:
        settings["token_budget"] = max(_count(fields.get("max_prefill_tokens")), _count(context))
    settings["eager"] = bool(fields.get("disable_cuda_graph") or fields.get("disable_decode_cuda_graph"))
    if method := fields.get("speculative_algorithm"):
        has_own_head = fields.get("speculative_draft_model_path") not in (None, fields.get("model_path"))
        method = "mtp" if method == "EAGLE" and not has_own_head else method
        settings |= _speculation(method, _count(fields.get("speculative_num_draft_tokens")) - 1, server)
    server.kv_tokens = int(startup.size("tokens") or startup.size("pool_tokens") or 0) or None
    return settings


def _is_on(name: str, value: object) -> bool:
    return value not in _OFF and value != _UNMODELLED[name][0]


def _unmodelled(startup: Startup, fields: Fields) -> Iterator[str]:
    for name, (_, remedy) in _UNMODELLED.items():
        if _is_on(name, fields.get(name)):
            yield f"{flag(name)} ({remedy})" if remedy else flag(name)
    read = " ".join(
        text for name, text in SERVER_FLAGS["vllm"].items() if name.split("=")[0] in EngineOptions.model_fields
    )
    read_flags = read.replace("--no-", "--").split()
    for name in startup.args if startup.lists_only_changes else ():
        if not (name in (*_UNMODELLED, *_CACHE_LIMITS) or flag(name) in read_flags or _NOT_WORTH_LISTING.search(name)):
            yield flag(name)
    if startup.is_cut:
        yield "the end of the line of arguments, which is cut off"
    if not startup.has_args:
        yield "the server's arguments, since the log lacks their line"
