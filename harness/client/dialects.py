"""What each kind of server accepts."""

from dataclasses import dataclass, field
from typing import Any, Literal

_USAGE = {"stream_options": {"include_usage": True}}
_GREEDY = _USAGE | {"temperature": 0}
_RUNNING_COUNT = _GREEDY | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@dataclass(frozen=True)
class Dialect:
    name: str
    fields: dict[str, Any] = field(default_factory=dict)  # sent with every request
    owned_by: tuple[str, ...] = ()  # in /v1/models
    telltale: tuple[str, str] | None = None  # a route that only this server has, and a key in its answer
    token_ids: bool = False
    ignore_eos: bool = False
    priority: Literal["lower first", "higher first", "0 to 1"] | None = None
    chat_length_field: str = "max_tokens"
    metrics_path: str = "/metrics"
    cache_reset_path: str | None = None


_ALL = (
    Dialect("cbench", _RUNNING_COUNT, ("cbench",), token_ids=True, ignore_eos=True, priority="lower first"),
    Dialect(
        "vllm",
        _RUNNING_COUNT,
        ("vllm",),
        token_ids=True,
        ignore_eos=True,
        priority="lower first",
        cache_reset_path="/reset_prefix_cache",
    ),
    Dialect(
        "sglang",
        _RUNNING_COUNT,
        ("sglang",),
        token_ids=True,
        ignore_eos=True,
        priority="higher first",
        cache_reset_path="/flush_cache",
    ),
    Dialect(
        "tensorrt-llm",
        _RUNNING_COUNT,
        ("tensorrt_llm",),
        token_ids=True,
        ignore_eos=True,
        priority="0 to 1",
        metrics_path="/prometheus/metrics",
    ),
    Dialect("llama.cpp", _GREEDY | {"timings_per_token": True}, ("llamacpp",), token_ids=True, ignore_eos=True),
    Dialect("tgi", _GREEDY, telltale=("/info", "model_id")),
    Dialect("ollama", _GREEDY, telltale=("/api/version", "version")),
    Dialect("openai", _USAGE, ("openai", "openai-internal", "system"), chat_length_field="max_completion_tokens"),
    Dialect("generic", _GREEDY, ignore_eos=True),
    Dialect("plain"),  # nothing beyond the model, the prompt, its length and `stream`
)
DIALECTS = {dialect.name: dialect for dialect in _ALL}


def priority_value(dialect: Dialect, priority: int, all_priorities: list[int]) -> float | None:
    """In a workload, lower goes first."""
    match dialect.priority:
        case "lower first":
            return priority
        case "higher first":
            return -priority
        case "0 to 1":
            low, high = min(all_priorities), max(all_priorities)
            return (high - priority) / (high - low) if high > low else 0.5
    return None
