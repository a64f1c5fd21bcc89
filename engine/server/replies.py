"""Replies in the shapes of OpenAI's two APIs."""

import secrets
import time
from typing import Any

from cbench.engine.core.request import RequestStats


class CompletionReply:
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self.id = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": self.id, "object": self.chunk_kind, "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens

    def usage(self, tokens: int, stats: RequestStats | None = None) -> dict[str, Any]:
        prompt = self._prompt_tokens
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
        if stats:
            usage["prompt_tokens_details"] = {"cached_tokens": stats.cached_tokens}
        return usage

    def chunk(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        return self._head | {"choices": [self._choice(self._delta(text), finish_reason)]}

    def usage_chunk(self, tokens: int, stats: RequestStats) -> dict[str, Any]:
        return self._head | {"choices": [], "usage": self.usage(tokens, stats), "cbench": stats}

    def whole(self, text: str, finish_reason: str, tokens: int, stats: RequestStats) -> dict[str, Any]:
        choices = [self._choice(self._content(text), finish_reason)]
        return self.usage_chunk(tokens, stats) | {"object": self.whole_kind, "choices": choices}

    def _choice(self, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _delta(self, text: str) -> dict[str, Any]:
        return {"text": text}


class ChatReply(CompletionReply):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _has_named_role = False

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> dict[str, Any]:
        role, self._has_named_role = {} if self._has_named_role else {"role": "assistant"}, True
        return {"delta": {**role, "content": text}}
