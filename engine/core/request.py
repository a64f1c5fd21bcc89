"""A request's state inside the scheduler."""

import math
from array import array

from cbench.engine.core.messages import RequestStats, Submit

NO_SLOT = -1


class Request:
    """All work is `planned` catching up with `tokens`: prefill, recompute, decode and drafts alike."""

    def __init__(self, submit: Submit, rank: tuple[float, int]) -> None:
        self.id = submit.id
        self.sampling = submit.sampling
        self.stop_ids = submit.stop_ids
        self.tenant = submit.tenant
        self.deadline = math.inf if submit.deadline is None else submit.deadline
        self.rank = rank  # the policy's urgency, then the order of arrival; lower goes first

        self.tokens = array("i", submit.prompt)  # every known token: the prompt, then the reply so far
        self.prompt_len = len(self.tokens)
        self.final_len = self.prompt_len + submit.max_tokens
        self.planned = 0  # positions that are computed or in flight
        self.prefill_end = self.prompt_len  # the tokens known at its latest admission
        self.writable = 0  # positions that have a block and will be needed

        self.slot = NO_SLOT
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.sealed = 0  # positions in blocks that have been offered to the prefix cache

        self.arrival = submit.arrival
        self.has_started = False
        self.cancelled_at: float | None = None
        self._waiting_since: float | None = submit.arrival  # None while it makes progress
        self._furthest = 0  # the most positions it had when preempted
        self.stats = RequestStats()

    @property
    def needs_block(self) -> bool:
        """The reply's last token is never fed back, so it needs no room."""
        return self.writable <= self.planned < self.final_len - 1

    def record_chunk(self, start: int, end: int, now: float) -> None:
        self.end_wait(now)
        if not self.has_started:
            self.has_started, self.stats.cached_tokens = True, start
        self.stats.recomputed_tokens += max(min(end, self._furthest) - start, 0)
        self.planned = end

    def record_preemption(self, now: float) -> None:
        self.stats.preemptions += 1
        if self._waiting_since is None:
            self._waiting_since, self._furthest = now, max(self._furthest, self.planned)

    def end_wait(self, now: float) -> None:
        if self._waiting_since is None:
            return
        waited_s, self._waiting_since = max(now - self._waiting_since, 0.0), None
        self.stats.longest_wait_s = max(self.stats.longest_wait_s, waited_s)
        if self.has_started:
            self.stats.preempted_s += waited_s
