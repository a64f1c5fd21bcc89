"""The engine's options as other servers spell them, and so which settings those servers have."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from cbench.engine.core.config import (
    DEPLOYMENT_OPTIONS,
    FLEET_OPTIONS,
    TIME_OPTIONS,
    EngineOptions,
    Trait,
    options_with,
)
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.sim.machine import Machine
from cbench.engine.sim.model.built_in import hub_name
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.formatting import as_flags, option_words
from cbench.harness.results.config import Setting

PORT = 8000

# By an option's name, or by NAME=VALUE. An empty flag is the server's default.
_SERVER_FLAGS = {
    "vllm": {
        "tp": "--tensor-parallel-size {}",
        "quantization=fp8": "--quantization fp8",
        "kv_dtype=fp8": "--kv-cache-dtype fp8",
        "dtype": "--dtype {}",
        "max_context": "--max-model-len {}",
        "token_budget": "--max-num-batched-tokens {}",
        "max_seqs": "--max-num-seqs {}",
        "policy=fcfs": "",
        "policy=priority": "--scheduling-policy priority",
        "prefill=chunked": "",
        "on_full=recompute": "",
        "prefix_cache=False": "--no-enable-prefix-caching",
        "eager=True": "--enforce-eager",
    },
    "sglang": {
        "tp": "--tp-size {}",
        "quantization=fp8": "--quantization fp8",
        "kv_dtype=fp8": "--kv-cache-dtype fp8_e4m3",
        "dtype": "--dtype {}",
        "max_context": "--context-length {}",
        "kv_tokens": "--max-total-tokens {}",
        "token_budget": "--chunked-prefill-size {}",
        "max_seqs": "--max-running-requests {}",
        "policy=fcfs": "",
        "policy=priority": "--enable-priority-scheduling --schedule-low-priority-values-first",
        "prefill=chunked": "--enable-mixed-chunk",
        "prefill=first": "",
        "on_full=recompute": "",
        "prefix_cache=False": "--disable-radix-cache",
        "eager=True": "--disable-cuda-graph",
    },
    "trtllm": {
        "tp": "--tp_size {}",
        "max_context": "--max_seq_len {}",
        "token_budget": "--max_num_tokens {}",
        "max_seqs": "--max_batch_size {}",
        "policy=fcfs": "",
        "prefill=chunked": "--enable_chunked_prefill",
        "prefill=whole": "",
        "on_full=wait": "",
    },
}
_PROGRAMS = {
    "vllm": "vllm serve",
    "sglang": f"python -m sglang.launch_server --port {PORT} --model-path",
    "trtllm": "trtllm-serve",
    "cbench": "cbench serve --model",
}
_MODES = ("policy", "prefill", "on_full")
_NOT_OF_A_SERVER = ("model", "runtime", "quantization", *FLEET_OPTIONS)


def server_flag(server: str, name: str, value: Setting) -> str | None:
    """None where that server has no such flag."""
    if server == "cbench":
        return None if name in DEPLOYMENT_OPTIONS else shlex.join(option_words({name: value}))
    flags = _SERVER_FLAGS[server]
    flag = flags.get(f"{name}={value}", flags.get(name))
    return flag and flag.format(value)


def server_words(server: str, settings: Mapping[str, Setting]) -> list[str]:
    return shlex.split(" ".join(server_flag(server, name, value) or "" for name, value in settings.items()))


def missing_flags(server: str, settings: Mapping[str, Setting]) -> str | None:
    missing = {name: value for name, value in settings.items() if server_flag(server, name, value) is None}
    return f"{RUNTIMES[server].title} has no flag for {as_flags(missing)}" if missing else None


def runtime_has(runtime: Setting, settings: Mapping[str, Setting]) -> bool:
    """Whether the server that `--runtime` simulates has each policy and mode among these settings."""
    modes = [(name, value) for name, value in settings.items() if name in _MODES]
    return str(runtime) not in _SERVER_FLAGS or all(server_flag(str(runtime), *mode) is not None for mode in modes)


def serve_command(server: str, machine: Machine) -> tuple[str, list[str]]:
    """The command that starts one replica, and notes on what it cannot say."""
    options, limits, source, notes = machine.options, machine.limits, machine.profile.source, []
    changed = options.changed(EngineOptions.model_fields)
    settings = {name: getattr(options, name) for name in changed if name not in _NOT_OF_A_SERVER}
    settings |= {name: f"{settings[name]:g}s" for name in TIME_OPTIONS if name in settings}
    settings |= {"token_budget": limits.token_budget, "max_seqs": limits.max_seqs}
    if server != "cbench":  # another server's default mode may differ from ours
        settings = {name: value for name, value in settings.items() if name not in options_with(Trait.REAL_ONLY)}
        settings |= {name: getattr(options, name) for name in _MODES}
    if source.kind == "data sheet":
        if not options.max_context and limits.kv_tokens < limits.max_context:  # vLLM would refuse to start
            settings["max_context"] = limits.kv_tokens * 9 // 10
        if options.quantization != find_architecture(options.model).quantization:
            if server_flag(server, "quantization", options.quantization):
                settings = {"quantization": options.quantization} | settings
            else:
                notes.append(f"The command needs a checkpoint whose quantization is {options.quantization}.")
    else:
        settings.pop("kv_tokens", None)  # it describes the server, and does not set it
        if "runtime" not in source.options:
            notes.append(f"The profile names no --runtime, so the command is spelled for {RUNTIMES[server].title}.")
    if missing := missing_flags(server, settings):
        notes.append(f"{missing}, which the simulation used.")
    model = source.model or "MODEL"
    model = model if Path(model).is_dir() else hub_name(model)
    if server == "cbench" and model in BUILT_IN_SHAPES:  # it has no checkpoint
        settings["random_weights"] = True
    return f"{_PROGRAMS[server]} {shlex.join([model, *server_words(server, settings)])}", notes
