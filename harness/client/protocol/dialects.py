"""What each kind of server accepts, and how to recognize it."""

from dataclasses import dataclass, field
from typing import Literal

from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.workload.requests import Api

_USAGE: dict[str, object] = {"stream_options": {"include_usage": True}}
_GREEDY = _USAGE | {"temperature": 0}
_CONTINUOUS_USAGE = _GREEDY | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@dataclass(frozen=True)
class Dialect:
    name: str
    fields: dict[str, object] = field(default_factory=dict)  # sent with every request
    owned_by: tuple[str, ...] = ()  # in /v1/models
    signature: tuple[str, bytes] | None = None  # a route that only this server has, and a part of its response
    apis: tuple[Api, ...] = ("completions", "chat")  # in order of preference
    token_ids: bool = False  # accepts a prompt of token ids
    return_token_ids: bool = False
    ignore_eos: bool = False
    may_refuse_fields: bool = False  # depends on its version or backend, so plainer requests are tried next
    priority: Literal["lower first", "higher first", "0 to 1"] | None = None
    priority_flag: str | None = None  # without which the server ignores or refuses `priority`
    chat_length_field: str = "max_tokens"
    metrics_paths: tuple[str, ...] = ("/metrics",)
    cache_reset_path: str | None = None


_ALL = (
    Dialect(
        "cbench",
        _CONTINUOUS_USAGE,
        owned_by=("cbench",),
        token_ids=True,
        return_token_ids=True,
        ignore_eos=True,
        priority="lower first",
    ),
    Dialect(
        "vllm",
        _CONTINUOUS_USAGE,
        owned_by=("vllm", "vllm-frontend-rs"),
        token_ids=True,
        return_token_ids=True,
        ignore_eos=True,
        priority="lower first",
        priority_flag="--scheduling-policy priority",
        metrics_paths=("/metrics", "/v1/metrics"),  # the second is NIM's, around vLLM
        cache_reset_path="/reset_prefix_cache",
    ),
    Dialect(
        "sglang",
        _CONTINUOUS_USAGE,
        owned_by=("sglang",),
        signature=("/get_model_info", b'"model_path"'),  # its router says that the model is owned by "local"
        token_ids=True,
        ignore_eos=True,
        priority="higher first",
        priority_flag="--enable-priority-scheduling",
        cache_reset_path="/flush_cache",
    ),
    Dialect(
        "tensorrt-llm",
        _CONTINUOUS_USAGE,
        owned_by=("tensorrt_llm",),
        token_ids=True,
        ignore_eos=True,
        priority="0 to 1",
        priority_flag="scheduler_config.waiting_queue_policy: priority",
        metrics_paths=("/prometheus/metrics",),
    ),
    Dialect("dynamo", _CONTINUOUS_USAGE, owned_by=("nvidia",), token_ids=True, ignore_eos=True, may_refuse_fields=True),
    Dialect("nim", _GREEDY, ignore_eos=True, may_refuse_fields=True, metrics_paths=("/v1/metrics", "/metrics")),
    Dialect("triton", _GREEDY, owned_by=("Triton Inference Server",), ignore_eos=True, may_refuse_fields=True),
    Dialect(
        "llama.cpp", _GREEDY | {"timings_per_token": True}, owned_by=("llamacpp",), token_ids=True, ignore_eos=True
    ),
    Dialect("tgi", _GREEDY, signature=("/info", b'"model_id"')),
    # On the completions route, Ollama streams nothing of a thinking model's reasoning.
    Dialect(
        "ollama", _GREEDY, signature=("/api/version", b'"version"'), apis=("chat", "completions"), metrics_paths=()
    ),
    Dialect(
        "litellm",
        _GREEDY,
        signature=("/health/liveliness", b"alive"),
        apis=("chat", "completions"),
        ignore_eos=True,
        may_refuse_fields=True,
        metrics_paths=(),
    ),
    Dialect("openai", _USAGE, chat_length_field="max_completion_tokens", metrics_paths=()),
    Dialect("anthropic", apis=("messages",), metrics_paths=()),
    Dialect("generic", _GREEDY, ignore_eos=True, may_refuse_fields=True),
    Dialect("plain"),  # nothing beyond the model, the prompt, its length and `stream`
)
DIALECTS = {dialect.name: dialect for dialect in _ALL}


def dialect_named(name: str) -> Dialect:
    def normalized(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for dialect in _ALL:
        if normalized(dialect.name) == normalized(name):
            return dialect
    raise BadInput(f"--dialect {name} is not known; {suggestion(name, DIALECTS)}")


def priority_value(dialect: Dialect, priority: int, all_priorities: list[int]) -> float | None:
    """Converts a workload's priority, where lower goes first, to the server's."""
    match dialect.priority:
        case "lower first":
            return priority
        case "higher first":
            return -priority
        case "0 to 1":
            low, high = min(all_priorities), max(all_priorities)
            return (high - priority) / (high - low) if high > low else 0.5
    return None
