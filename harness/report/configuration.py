"""A run's configuration as labelled values."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from cbench.harness.formatting import UNKNOWN, capitalize, flag, number, percent
from cbench.harness.report.content import Row, Table
from cbench.harness.results.config import Contract, Hardware, TargetConfig

Key = tuple[str, ...]

_GROUPS = {
    "Workload": "arrival_process burstiness concurrency length_distributions requests slo cache_state seed warmup",
    "Engine options": "engine_options",
    "Client": "client timed_from",
}
_GROUP_OF = {key: group for group, keys in _GROUPS.items() for key in keys.split()}
_LABELS = {
    "api": "API",
    "arrival_process": "arrivals",
    "burstiness": "burstiness (CV)",
    "cbench": "cbench version",
    "cpu": "CPU",
    "cuda_graphs": "CUDA graphs",
    "e2e": "E2E",
    "gb": "GB",
    "gpu": "GPU",
    "gpu_uuid": "GPU UUID",
    "gpus": "GPUs",
    "ignore_eos": "ignore EOS",
    "itl": "ITL",
    "json_schema": "JSON schema",
    "kv_bytes": "KV cache bytes",
    "kv_tokens": "KV cache tokens",
    "length_distributions": "lengths",
    "memory_gib": "memory (GiB)",
    "slo": "SLO",
    "torch": "PyTorch",
    "tpot": "TPOT",
    "ttft": "TTFT",
    "urls": "URLs",
}
_UNLABELLED = ("runtime", "memory_limit", "hardware", "source", "")  # their fields need no prefix
_HIDDEN = ("same_prompts", "shared_prefixes", "relative", "simulated")  # shown elsewhere
_SHOWN_IF_UNKNOWN = ("scheduler_policy", "token_budget", "memory_limit", "hardware", "model")
# Entries that only restate engine options.
_RESTATED = {
    "token_budget": ("token_budget",),
    "memory_limit": ("kv_tokens",),
    "scheduler_policy": ("policy", "batching", "prefill"),
    "cache_state": ("prefix_cache",),
    "model": ("model",),
    "runtime.profile.source.kv_tokens": ("kv_tokens",),
}


def describe_target(target: TargetConfig) -> str:
    hardware = target.hardware
    if isinstance(hardware, Hardware):
        hardware = hardware.gpu or f"{hardware.cores} cores of {hardware.cpu}"
    where = ", ".join(target.urls or []) or {"bundled": "the bundled engine"}.get(target.kind, "")
    if target.simulated:
        where, hardware = f"simulated, with {target.cost_profile} costs", _describe_pool(target)
    if target.simulated and (engine := target.engine) and engine.replica_range[1] > 1 and not target.prefill:
        hardware = f"{hardware}, behind a {engine.router} router"
    if target.prefill:
        hardware = f"prefill on {_describe_pool(target.prefill) or 'a replica'} · decode on {hardware or 'a replica'}"
    return " · ".join(filter(None, [target.model, where, hardware]))


def _describe_pool(target: TargetConfig) -> str:
    """Such as: 3 replicas of 8 × NVIDIA H200 SXM (DP 8, EP 8)."""
    engine, text = target.engine, str(target.hardware or "")
    if engine is None:
        return text
    if text and engine.tp * engine.dp > 1:
        text = f"{engine.tp * engine.dp} × {text}"
    if engine.replicas > 1 or engine.is_scaled:
        counts = " to ".join(map(str, dict.fromkeys(engine.replica_range)))
        text = f"{counts} replicas" + (f" of {text}" if text else "")
    sizes = {"TP": engine.tp, "DP": engine.dp, "EP": engine.ep}
    layout = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
    return f"{text or 'a replica'} ({layout})" if max(engine.dp, engine.ep) > 1 else text


def configuration_tables(contract: Contract) -> list[Table]:
    groups: dict[str, list[Row]] = defaultdict(list, {"Workload": [], "Target": []})
    for key, value in leaves(contract):
        if value is None and not (len(key) == 1 and key[0] in _SHOWN_IF_UNKNOWN):
            continue
        if key[:2] == ("runtime", "profile"):
            group, key = "Cost profile", key[2:]
            if not value or isinstance(value, list | tuple) or key[0] == "source":
                continue
        else:
            group, key = _GROUP_OF.get(key[0], "Target"), key[1:] if key[0] == "client" else key
        text = percent(value) if key[-1] == "attainment" and isinstance(value, float) else format_value(value)
        groups[group].append([label(key), "unknown" if value is None else text])
    return [Table(title, [], rows, numeric=False) for title, rows in groups.items() if rows]


def without_restatements(keys: Collection[str]) -> list[str]:
    """Of the dotted keys in which two configurations differ, those that name a setting once."""
    return [
        key
        for key in keys
        if key.partition(".")[0] not in _HIDDEN
        and not any(f"engine_options.{option}" in keys for option in _restated_options(key))
    ]


def _restated_options(key: str) -> tuple[str, ...]:
    return _RESTATED.get(key) or _RESTATED.get(key.partition(".")[0], ())


def label(key: Key) -> str:
    if key[0] == "engine_options" and len(key) > 1:
        return " ".join([flag(key[1]), *key[2:]])
    parts = [part for part in key[:-1] if part not in _UNLABELLED] + [key[-1]]
    text = ", ".join(_LABELS.get(part) or _words(part) for part in parts)
    return text if text.startswith("cbench") else capitalize(text)


def _words(name: str) -> str:
    words = [_LABELS.get(word, word) for word in name.replace("_per_s", "/s").split("_")]
    return " ".join([*words[:-1], f"({words[-1]})"] if len(words) > 1 and words[-1] in ("s", "ms") else words)


def format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{label(key)} {format_value(leaf)}" for key, leaf in leaves(value) if leaf is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}" if value >= 10**7 else str(value)
    if isinstance(value, float):
        return number(value) if abs(value) >= 1000 else f"{value:.4g}"
    return UNKNOWN if value is None else str(value)


def leaves(content: Mapping[str, object], parents: Key = ()) -> Iterator[tuple[Key, object]]:
    for name, value in content.items():
        if (name in _HIDDEN and not parents) or name == "format_version":
            continue
        if isinstance(value, dict):
            yield from leaves(value, (*parents, name))
        elif value not in ([], ()):
            yield (*parents, name), value
