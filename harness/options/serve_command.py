"""The command that starts the server that a machine simulates. It is made from that machine, so they cannot differ."""

import shlex
from pathlib import Path

from cbench.engine.core.config import FLEET_OPTIONS, PREFILL_OPTIONS, TIME_OPTIONS, EngineOptions, Trait, options_with
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.sim.machine import Machine
from cbench.engine.sim.model.built_in import hub_name
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.engine.sim.model.server import Server
from cbench.harness.formatting import number
from cbench.harness.options.layout_settings import EAGLE_HEAD, host_bytes, layout_settings
from cbench.harness.options.server_flags import MODES, missing_flags, server_flag, server_words
from cbench.harness.results.config import Setting

Settings = dict[str, Setting]

PORT = 8000
PROGRAMS = {
    "vllm": "vllm serve",
    "sglang": "python -m sglang.launch_server --model-path",
    "trtllm": "trtllm-serve",
    "cbench": "cbench serve --model",
}
_NOT_OF_A_SERVER = ("model", "runtime", "quantization", "accepted_length", *FLEET_OPTIONS, *PREFILL_OPTIONS)


def as_simulated(settings: Settings, machine: Machine) -> Settings:
    """The same settings, with the limits that the machine really has. --max-seqs, for one, cannot exceed the budget."""
    limits = {
        prefix + name: getattr(pool.limits, name)
        for prefix, pool in zip(("", "prefill_"), reversed(machine.pools), strict=False)
        for name in ("token_budget", "max_seqs")
    }
    return {name: limits.get(name, value) for name, value in settings.items()}


def serve_command(
    server: str, machine: Machine, place: Settings | None = None, launcher: str = ""
) -> tuple[str, list[str]]:
    """The command that starts one replica, and notes on what it cannot say. `place` has its address and its GPUs."""
    settings, notes = server_settings(server, machine)
    if missing := missing_flags(server, settings):
        notes.append(f"{missing}, which the simulation used.")
    source = machine.profile.source
    if machine.server is None and "runtime" not in source.options:
        notes.append(f"The profile names no --runtime, so the command is spelled for {RUNTIMES[server].title}.")
    model = source.model or "MODEL"
    model = model if Path(model).is_dir() else hub_name(model)
    if server == "cbench" and model in BUILT_IN_SHAPES:  # it has no checkpoint
        settings["random_weights"] = True
    declared = machine.server and machine.server.deployment.model.default_context
    if declared and int(str(settings["max_context"])) > declared and server != "cbench":
        settings["long_context"] = True  # or it refuses more than config.json declares, even what YaRN gives
    settings |= ({"port": PORT} if server == "sglang" else {}) | (place or {})
    settings = {name: value for name, value in settings.items() if value is not None}
    before = ""
    if content := settings.get("extra_options"):
        settings["extra_options"] = file = f"{machine.pool or 'replica'}.yaml"
        before = f"echo {shlex.quote(str(content))} > {file} &&"
    variables = server_words(server, settings, of_environment=True)
    words = [before, shlex.join(["env", *variables]) if variables else "", launcher, PROGRAMS[server]]
    return " ".join(filter(None, [*words, shlex.join([model, *server_words(server, settings)])])), notes


def server_settings(server: str, machine: Machine) -> tuple[Settings, list[str]]:
    """Every setting of one replica but its model, and notes on those that no flag can give."""
    settings, notes = _engine_settings(server, machine)
    if machine.options.speculate and machine.options.drafter == "eagle":
        notes.append(f"In the command, {EAGLE_HEAD} stands for the checkpoint of an EAGLE-3 head for this model.")
    if size := host_bytes(server, machine) * machine.layout.dp:
        whose = "prefill replica" if machine.pool else "replica"
        copy = ", with the server's copy of the GPUs' cache" * (server in ("vllm", "sglang"))
        notes.append(
            f"Offload takes {number(size / 1e9)} GB of host memory for each {whose}{copy}; --offload-gb sets it."
        )
    return layout_settings(server, machine, settings), notes


def _engine_settings(server: str, machine: Machine) -> tuple[Settings, list[str]]:
    options, source = machine.options, machine.profile.source
    changed = options.changed(EngineOptions.model_fields)
    settings: Settings = {name: getattr(options, name) for name in changed if name not in _NOT_OF_A_SERVER}
    settings |= {name: f"{settings[name]:g}s" for name in TIME_OPTIONS if name in settings}
    settings |= {"token_budget": machine.limits.token_budget, "max_seqs": machine.limits.max_seqs}
    if options.prefill_chunk:  # vLLM refuses one that is longer than the context
        settings["prefill_chunk"] = min(options.prefill_chunk, machine.limits.max_request_tokens)
    if server != "cbench":
        settings = {name: value for name, value in settings.items() if name not in options_with(Trait.REAL_ONLY)}
        settings |= {name: getattr(options, name) for name in MODES}
    if machine.server:
        settings["max_context"] = options.max_context or machine.limits.max_request_tokens
        checkpoint, notes = _checkpoint_settings(server, machine.server)
        is_cut = machine.limits.max_request_tokens < machine.server.deployment.model.max_context
        if is_cut and not (options.max_context or options.kv_tokens):
            notes.append("The context is the longest that fits by our estimate; a shorter --max-context is safer.")
        return checkpoint | _with_memory(settings, server, machine), notes
    if server == "cbench" and source.threads:  # the profile holds only for the engine as it was calibrated
        settings = {"device": "cpu", "threads": source.threads, **settings}
    if options.kv_tokens and server_flag(server, "kv_tokens", options.kv_tokens) is None:
        del settings["kv_tokens"]
        return settings, [f"The simulation had a KV cache of {options.kv_tokens:,} tokens; the server logs its own."]
    return settings, []


def _checkpoint_settings(server: str, simulated: Server) -> tuple[Settings, list[str]]:
    deployment, notes = simulated.deployment, list(simulated.deployment.model.caveats)
    settings: Settings = {}
    if deployment.quantization != deployment.checkpoint_quantization:
        if server_flag(server, "quantization", deployment.quantization):
            settings["quantization"] = deployment.quantization
        else:
            notes.append(f"The command needs a checkpoint whose quantization is {deployment.quantization}.")
    if deployment.model.packaging.has_own_code and server != "cbench":
        settings["trust_remote_code"] = True
        notes.append("The checkpoint has Python code of its own, which the command lets the server run.")
    return settings, notes


def _with_memory(settings: Settings, server: str, machine: Machine) -> Settings:
    """Each server has its own way to be given the simulated cache. One runtime's share means nothing to another."""
    assert machine.server
    memory, options = machine.server.memory, machine.options
    rest = {name: value for name, value in settings.items() if name not in ("gpu_memory_utilization", "kv_tokens")}
    if server != options.runtime:
        return rest
    if server == "trtllm":
        fraction = memory.cache_bytes / (memory.cache_bytes + memory.unused_bytes)
        return rest | {"cache_fraction": f"{fraction:.3g}"}
    if server == "cbench":
        is_chosen = options.kv_tokens or options.gpu_memory_utilization
        return rest | ({"kv_tokens": machine.limits.kv_tokens} if is_chosen else {})
    if server == "vllm" and options.kv_tokens:
        return rest | {"gpu_memory_utilization": options.gpu_memory_utilization, "cache_bytes": memory.cache_bytes}
    return settings
