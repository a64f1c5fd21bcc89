"""A replica's layout, pool, drafter and offload, as the settings that each server takes for them."""

import json
import math
from collections.abc import Callable

from cbench.engine.core.config import OFFLOAD_OPTIONS
from cbench.engine.sim.machine import Machine
from cbench.harness.results.config import Setting

Settings = dict[str, Setting]

EAGLE_HEAD = "EAGLE_HEAD"  # stands for the path of the drafter's checkpoint
_LOW_LATENCY_TOKENS = 1024  # DeepEP's low-latency kernels keep a buffer for each token of a step, up to so many


def layout_settings(server: str, machine: Machine, settings: Settings) -> Settings:
    """`settings` are the engine's options. Those that this server spells otherwise are replaced."""
    if not machine.limits.offload_blocks or (server in _TRANSLATIONS and machine.limits.block_bytes):
        settings = {name: value for name, value in settings.items() if name not in OFFLOAD_OPTIONS}
    if server not in _TRANSLATIONS:
        return settings | ({"pool": machine.pool} if machine.pool else {})
    rest = {name: value for name, value in settings.items() if name not in ("tp", "dp", "ep", "speculate", "drafter")}
    return {name: value for name, value in (_TRANSLATIONS[server](machine, rest)).items() if value is not None}


def host_bytes(server: str, machine: Machine) -> int:
    """Of one rank, for offload. vLLM and SGLang write every block through, so they need room for the device's too."""
    limits = machine.limits
    copied = limits.kv_blocks if limits.offload_blocks and server in ("vllm", "sglang") else 0
    return (limits.offload_blocks + copied) * limits.block_bytes


def _above_one(size: int) -> int | None:
    return size if size > 1 else None


def _json(**content: object) -> str:
    return json.dumps(content, separators=(",", ":"))


def _is_amd(machine: Machine) -> bool:
    return machine.server is not None and machine.server.deployment.gpu.vendor == "amd"


def _vllm(machine: Machine, settings: Settings) -> Settings:
    """Within an NVLink domain it chooses the all-to-all itself."""
    layout, options, deployment = machine.layout, machine.options, machine.server and machine.server.deployment
    own: Settings = {"tp": _above_one(layout.tp), "dp": _above_one(layout.dp), "whole_experts": layout.ep > 1 or None}
    if deployment and deployment.has_wide_experts and layout.replica_gpus > deployment.gpu.domain_gpus:
        if _is_amd(machine):
            own["all_to_all"] = "mori"
        elif machine.pool == "prefill":
            own["all_to_all"] = "deepep_high_throughput"
        elif deployment.token_budget <= _LOW_LATENCY_TOKENS:
            own["all_to_all"] = "deepep_low_latency"
    if deployment and deployment.spare_experts:
        own["spare_experts"] = _json(num_redundant_experts=deployment.spare_experts)
    if options.speculate:
        drafters: dict[str, dict[str, object]] = {
            "ngram": {"method": "ngram", "prompt_lookup_max": 4},
            "mtp": {"method": "mtp"},
            "eagle": {"method": "eagle3", "model": EAGLE_HEAD},
        }
        settings["speculation"] = _json(**drafters[options.drafter], num_speculative_tokens=options.speculate)
    size = host_bytes("vllm", machine)
    if machine.pool:
        role = "kv_producer" if machine.pool == "prefill" else "kv_consumer"
        connector: dict[str, object] = {"kv_connector": "NixlConnector", "kv_role": role}
        if size:  # the flag for offload would replace that connector
            offload = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
            both = [connector, offload | {"kv_connector_extra_config": {"cpu_bytes_to_use": size}}]
            connector = {"kv_connector": "MultiConnector", "kv_role": role}
            connector["kv_connector_extra_config"] = {"connectors": both}
        settings["kv_transfer"] = _json(**connector)
    elif size:
        settings["host_gib"] = math.ceil(size / 2**30)
    return own | settings


def _sglang(machine: Machine, settings: Settings) -> Settings:
    """Its --tp-size is all of a replica's GPUs, and its two limits are for all ranks together."""
    layout, options, deployment = machine.layout, machine.options, machine.server and machine.server.deployment
    own: Settings = {"tp": _above_one(layout.replica_gpus), "dp": _above_one(layout.dp), "ep": _above_one(layout.ep)}
    settings |= {name: layout.dp * getattr(machine.limits, name) for name in ("token_budget", "max_seqs")}
    if layout.dp > 1 and layout.tp == 1:
        own["unsplit_mlps"] = True
    if deployment and deployment.has_wide_experts:
        own["all_to_all"] = "mori" if _is_amd(machine) else "deepep"
        own["all_to_all_mode"] = {"prefill": "normal", "decode": "low_latency"}.get(machine.pool)
        if machine.pool != "prefill" and not _is_amd(machine):
            own["dispatch_tokens"] = deployment.max_seqs * (1 + deployment.drafts)
    own["spare_experts"] = (deployment and deployment.spare_experts) or None
    if options.speculate:
        settings |= {"drafter": options.drafter, "verified_tokens": options.speculate + 1}
        settings["draft_steps"] = options.speculate if options.drafter != "ngram" else None
    settings["host_gb"] = math.ceil(host_bytes("sglang", machine) / layout.tp / 1e9) or None  # for each GPU
    if machine.pool:
        settings |= {"pool": machine.pool, "kv_transfer": "mori" if _is_amd(machine) else "nixl"}
    return own | settings


def _trtllm(machine: Machine, settings: Settings) -> Settings:
    """What has no flag goes into `extra_options`, which is the content of a file."""
    layout, options, limits, extra = machine.layout, machine.options, machine.limits, dict[str, object]()
    if layout.dp > 1:
        extra["enable_attention_dp"] = True
    if options.speculate:
        extra["speculative_config"] = {
            "ngram": {"decoding_type": "NGram", "max_draft_len": options.speculate},
            "mtp": {"decoding_type": "MTP", "num_nextn_predict_layers": options.speculate},
            "eagle": {
                "decoding_type": "Eagle",
                "max_draft_len": options.speculate,
                "speculative_model_dir": EAGLE_HEAD,
            },
        }[options.drafter]
    if machine.pool:
        extra["cache_transceiver_config"] = {"backend": "UCX"}
    if machine.pool == "prefill":
        extra["disable_overlap_scheduler"] = True
    elif extra:
        extra["cuda_graph_config"] = {"enable_padding": True, "max_batch_size": limits.max_seqs}
    if size := host_bytes("trtllm", machine):
        fraction = settings.get("cache_fraction")  # in case this key replaces what the flag gave
        share = {"free_gpu_memory_fraction": float(str(fraction))} if fraction else {}
        extra["kv_cache_config"] = {"host_cache_size": size // layout.tp, **share}
    own: Settings = {"tp": _above_one(layout.replica_gpus), "ep": _above_one(layout.ep)}
    return own | settings | {"extra_options": _json(**extra) if extra else None}


_TRANSLATIONS: dict[str, Callable[[Machine, Settings], Settings]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "trtllm": _trtllm,
}
