"""Incremental detokenizing, with stop strings."""

from collections.abc import Sequence

from cbench.engine.server.tokenizer import Tokenizer

# DecodeStream decodes all its pending tokens again at each step, so a run of invalid UTF-8 is flushed at this length.
_MAX_PENDING_TOKENS = 32


class IncrementalDetokenizer:
    """Holds back an incomplete character, and any text that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        min_tokens: int = 0,
        hidden_ids: frozenset[int] = frozenset(),
    ) -> None:
        """`hidden_ids` count as tokens and give no text. No stop string is looked for in the first `min_tokens`."""
        self.token_ids: list[int] = []
        self.stopped = False
        self._tokenizer, self._step = tokenizer, tokenizer.decode_stream(prompt)
        self._stop, self._include_stop, self._min_tokens = stop, include_stop, min_tokens
        self._hidden_ids = hidden_ids
        self._pending: list[int] = []
        self._text = ""

    def update(self, tokens: list[int]) -> None:
        for token in tokens:
            if self.stopped:
                return
            self.token_ids.append(token)
            if token in self._hidden_ids:
                continue
            self._pending.append(token)
            try:
                text = self._step(token)
            except Exception:  # a token changed text that was already decoded; the library raises nothing narrower
                self.flush()
                continue
            if text is not None:
                self._append(text)
            elif len(self._pending) >= _MAX_PENDING_TOKENS:
                self.flush()

    def flush(self) -> None:
        """Decodes the pending tokens as they are, with replacement characters."""
        if self._pending and not self.stopped:
            self._append(self._tokenizer.decode(self._pending))
            self._step = self._tokenizer.decode_stream(())

    def take_text(self, *, last: bool = False) -> str:
        """The new text that is certain to be part of the response."""
        text = self._text
        if last or not self._stop:
            self._text = ""
            return text
        end = len(text) - self._partial_stop_length()
        self._text = text[end:]
        return text[:end]

    def _append(self, text: str) -> None:
        self._pending.clear()
        self._text += text
        if self._stop and len(self.token_ids) > self._min_tokens:
            self._check_stop(len(text))

    def _check_stop(self, num_new_chars: int) -> None:
        matches = []
        for stop in self._stop:
            start = self._text.find(stop, max(len(self._text) - num_new_chars - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start, start + len(stop)))
        if matches:
            start, end = min(matches)
            self._text, self.stopped = self._text[: end if self._include_stop else start], True

    def _partial_stop_length(self) -> int:
        """The length of the longest suffix of the text that a stop string begins with."""
        text = self._text
        sizes = (n for stop in self._stop for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        return max(sizes, default=0)
