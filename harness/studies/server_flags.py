"""The engine's options as vLLM and SGLang spell them, and so which settings those servers have."""

from collections.abc import Mapping

from cbench.harness.results.config import Setting

# By an option's name, or by NAME=VALUE. An empty flag is the server's default.
_SERVER_FLAGS = {
    "vllm": {
        "token_budget": "--max-num-batched-tokens {}",
        "max_seqs": "--max-num-seqs {}",
        "policy=fcfs": "",
        "policy=priority": "--scheduling-policy priority",
        "prefill=chunked": "",
        "on_full=recompute": "",
    },
    "sglang": {
        "token_budget": "--chunked-prefill-size {}",
        "max_seqs": "--max-running-requests {}",
        "policy=fcfs": "",
        "policy=priority": "--enable-priority-scheduling --schedule-low-priority-values-first",
        "prefill=chunked": "--enable-mixed-chunk",
        "prefill=first": "",
        "on_full=recompute": "",
    },
}
_MODES = ("policy", "prefill", "on_full")


def server_flag(server: str, name: str, value: Setting) -> str | None:
    """None where that server has no such flag."""
    flags = _SERVER_FLAGS[server]
    flag = flags.get(f"{name}={value}", flags.get(name))
    return flag and flag.format(value)


def runtime_has(runtime: Setting, settings: Mapping[str, Setting]) -> bool:
    """Whether the server that `--runtime` simulates has each policy and mode among these settings."""
    modes = [(name, value) for name, value in settings.items() if name in _MODES]
    return str(runtime) not in _SERVER_FLAGS or all(server_flag(str(runtime), *mode) is not None for mode in modes)
