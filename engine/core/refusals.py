"""Requests that could never finish, even alone. They are refused at once, with the reason."""

from cbench.engine.core.messages import Reason
from cbench.engine.core.options import EngineOptions, Limits
from cbench.engine.core.request import Request


def refusal(request: Request, options: EngineOptions, limits: Limits) -> tuple[Reason, str] | None:
    size = f"{request.prompt_len} prompt + {request.final_len - request.prompt_len} output tokens"
    if request.final_len > limits.max_context:
        return "too_long", f"{size} exceed the model's context of {limits.max_context}; shorten one of them"
    if request.final_len > limits.kv_tokens:
        return "cache_too_small", f"{size} exceed the KV cache of {limits.kv_tokens}; raise --kv-tokens"
    if options.prefill == "whole" and request.prompt_len > limits.token_budget:
        return "too_long", (
            f"a prompt of {request.prompt_len} tokens exceeds the token budget of {limits.token_budget}, "
            "and --prefill whole never splits one; raise --token-budget"
        )
    return None
