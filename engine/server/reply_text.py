"""A reply's text, released as soon as it is certain."""

from collections.abc import Sequence

from cbench.engine.server.tokenizer import Tokenizer

_MAX_HELD_TOKENS = 8  # a character has at most four bytes, so a longer run of broken ones will not mend


class ReplyText:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: Sequence[int] = ()) -> None:
        self.ids: list[int] = []
        self.stopped = False
        self._decode, self._stops = tokenizer.decode, stops
        # Some tokenizers spell a token by its neighbour, so new tokens are decoded behind the last released ones.
        self._released, self._pending = list(context), list[int]()
        self._held = ""

    def add(self, tokens: list[int], *, last: bool) -> str:
        for token in tokens:
            if self.stopped:
                break
            self.ids.append(token)
            self._pending.append(token)
            self._extend(force=len(self._pending) >= _MAX_HELD_TOKENS)
        if last and self._pending and not self.stopped:
            self._extend(force=True)
        certain = len(self._held) - (0 if last or self.stopped else self._possible_stop())
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def _extend(self, *, force: bool) -> None:
        text = self._decode(self._released + self._pending)
        if text.endswith("\ufffd") and not force:
            return
        self._held += text[len(self._decode(self._released)) :]
        self._released, self._pending = self._pending, []
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held, self.stopped = self._held[: min(found)], True

    def _possible_stop(self) -> int:
        """The length of the longest ending that a stop string begins with."""
        held = self._held
        sizes = (n for stop in self._stops for n in range(1, min(len(stop), len(held) + 1)) if held.endswith(stop[:n]))
        return max(sizes, default=0)
