"""Batching by groups, over the same executor, kernels and memory as continuous batching."""

import math
from array import array

from cbench.engine.core.config import EngineOptions, Limits, blocks_for
from cbench.engine.core.outputs import PADDING, Blocker, Plan, ScheduledRequest, Step, TokenOutput
from cbench.engine.core.request import Cancel, Reason, Request
from cbench.engine.core.scheduler import Scheduler


class StaticScheduler(Scheduler):
    """Takes whoever is waiting when it is idle, then admits nobody until the last of them ends."""

    def _make_room(self, now: float) -> None:
        if not self.running and self._is_group_due(now):
            self._form_group(now)

    def _is_group_due(self, now: float) -> bool:
        return True

    def _form_group(self, now: float) -> None:
        while request := self._first_waiting(now):
            hits = self.cache.find_prefix(request)
            if self._lacks(request, hits):
                return
            self._admit(request, hits, self._reservation(request))

    def _reservation(self, request: Request) -> int:
        return request.final_len - 1

    def _admit_waiting(self, budget: int, now: float) -> Blocker:
        return "group"


class DynamicScheduler(StaticScheduler):
    """Waits for a full group, or until the oldest request has waited --batch-wait."""

    def _is_group_due(self, now: float) -> bool:
        return len(self.waiting) >= self.limits.max_seqs or now >= self.next_wakeup()

    def next_wakeup(self) -> float:
        oldest = self.waiting.oldest_since()
        return math.inf if oldest is None else oldest + self.options.batch_wait


class PaddedScheduler(StaticScheduler):
    """Static batching as textbooks have it: one rectangle of tokens, and no reply before the whole group's end.

    Padding is real work for the executor. It goes after a row's own tokens, where no live token attends to it.
    """

    def __init__(self, options: EngineOptions, limits: Limits) -> None:
        super().__init__(options.model_copy(update={"prefix_cache": False}), limits)
        self._rows: dict[Request, int] = {}  # each member, and how much of its padded prompt is planned
        self._endings: dict[Request, tuple[Reason, str]] = {}
        self._width = 0

    def cancel(self, cancel: Cancel, now: float) -> None:
        super().cancel(cancel, now)
        self._close_group_if_done(now)

    def commit(self, plan: Plan, sampled: list[int], now: float) -> Step:
        earlier = len(self._outputs)
        step = super().commit(plan, sampled, now)
        self._outputs[earlier:] = [output for output in self._outputs[earlier:] if not isinstance(output, TokenOutput)]
        self._close_group_if_done(now)
        return step

    def _make_room(self, now: float) -> None:
        self._close_group_if_done(now)
        super()._make_room(now)

    def _form_group(self, now: float) -> None:
        width = height = 0
        while self._free_slots and (request := self._first_waiting(now)):
            grown = max(width, request.prompt_len), max(height, request.final_len - request.prompt_len)
            blocks = (len(self.running) + 1) * blocks_for(sum(grown) - 1)
            if blocks > self.limits.kv_blocks or sum(grown) > self.limits.max_context:
                break
            width, height = grown
            self._admit(request, [], request.prompt_len)
        for request in self.running:
            self.cache.grow(request, width + height - 1, self._plan)
        self._rows, self._width = dict.fromkeys(self.running, 0), width

    def _grant(self, now: float) -> None:
        self._plan.step.blocked_by = "group" if self.waiting else ""
        if any(done < self._width for done in self._rows.values()):
            self._grant_padded_prompts(now)
        elif decodes := set(self._grant_decodes()):
            for row in self._rows:
                if row not in decodes:  # it has ended: compute its last position again, logits and all
                    self._pad(row, row.planned - 1, 1, samples=1)

    def _grant_padded_prompts(self, now: float) -> None:
        budget = self.limits.token_budget
        for row, done in self._rows.items():
            tokens = min(self._width - done, budget)
            own = 0 if row in self._endings else max(min(row.prompt_len - done, tokens), 0)
            if own:
                self._grant_chunk(row, own, now)
            if tokens > own:
                self._pad(row, done + own, tokens - own, samples=0)
            self._rows[row] += tokens
            budget -= tokens

    def _pad(self, row: Request, start: int, count: int, *, samples: int) -> None:
        self._plan.scheduled.append(
            ScheduledRequest(PADDING, row.slot, max(start, 0), count, array("i", [0]) * count, samples)
        )
        self._plan.step.padding_tokens += count

    def _close(self, request: Request, now: float, reason: Reason, detail: str) -> None:
        if request in self._rows:
            self._endings[request] = reason, detail
        else:
            super()._close(request, now, reason, detail)

    def _close_group_if_done(self, now: float) -> None:
        if self.running:
            return
        for row, ending in self._endings.items():
            if reply := row.tokens[row.prompt_len :].tolist():
                self._outputs.append(TokenOutput(row.id, reply))
            super()._close(row, now, *ending)
        self._rows, self._endings = {}, {}


SCHEDULERS: dict[str, type[Scheduler]] = {
    "continuous": Scheduler,
    "static": StaticScheduler,
    "dynamic": DynamicScheduler,
    "padded": PaddedScheduler,
}
