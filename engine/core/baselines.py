"""Static and dynamic batching, over the same executor, kernels and KV cache as continuous batching."""

from array import array

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import PADDING, Blocker, Plan, ScheduledRequest, Step, TokenOutput
from cbench.engine.core.policies import SchedulingPolicy
from cbench.engine.core.request import Cancel, Reason, Request
from cbench.engine.core.scheduler import Scheduler


class StaticScheduler(Scheduler):
    """When idle it takes the waiting requests as one batch, and admits no more until the last of them finishes."""

    def allocate(self, now: float) -> None:
        if not self.running and self.is_batch_due(now):
            self.form_batch(now)

    def is_batch_due(self, now: float) -> bool:
        return True

    def form_batch(self, now: float) -> None:
        while (request := self.next_waiting(now)) is not None:
            hits = self.cache.get_computed_blocks(request)
            if self.blocker(request, hits):
                return
            self.admit(request, hits, self.tokens_to_reserve(request))

    def tokens_to_reserve(self, request: Request) -> int:
        return request.max_total_tokens - 1

    def schedule_waiting(self, budget: int, now: float) -> Blocker:
        return "group"


class DynamicScheduler(StaticScheduler):
    """Waits for a full batch, or until the oldest request has waited --batch-wait."""

    def is_batch_due(self, now: float) -> bool:
        return len(self.waiting) >= self.limits.max_seqs or now >= self.next_wakeup()

    def next_wakeup(self) -> float:
        return self.waiting.oldest_since() + self.options.batch_wait


class PaddedScheduler(StaticScheduler):
    """Textbook static batching: one rectangle of tokens, and no response before the whole batch has finished.

    Padding is real work for the executor. It goes on the right, where no live token attends to it.
    """

    def __init__(self, options: EngineOptions, limits: Limits, policy: SchedulingPolicy | None = None) -> None:
        super().__init__(options.model_copy(update={"prefix_cache": False}), limits, policy)
        self._rows: dict[Request, int] = {}  # each member, and how much of its padded prompt is scheduled
        self._finished: dict[Request, tuple[Reason, str]] = {}
        self._width = 0

    def cancel(self, cancel: Cancel, now: float) -> None:
        super().cancel(cancel, now)
        self._release_batch_if_done(now)

    def update_from_output(self, plan: Plan, sampled: list[int], now: float) -> Step:
        earlier = len(self.outputs)
        step = super().update_from_output(plan, sampled, now)
        self.outputs[earlier:] = [output for output in self.outputs[earlier:] if not isinstance(output, TokenOutput)]
        self._release_batch_if_done(now)
        return step

    def allocate(self, now: float) -> None:
        self._release_batch_if_done(now)
        super().allocate(now)

    def form_batch(self, now: float) -> None:
        footprint, prompt_len, output_len, fixed_pages = self.limits.footprint, 0, 0, 0
        while self.free_slots and (request := self.next_waiting(now)) is not None:
            longest_prompt = max(prompt_len, request.num_prompt_tokens)
            longest_output = max(output_len, request.max_total_tokens - request.num_prompt_tokens)
            row_len = longest_prompt + longest_output
            fixed_pages += footprint.fixed_pages(request.max_total_tokens)
            pages = (len(self.running) + 1) * (footprint.peak_pages(row_len - 1) - footprint.fixed_pages(row_len - 1))
            if pages + fixed_pages > self.cache.device.size or row_len > self.limits.max_context:
                break
            prompt_len, output_len = longest_prompt, longest_output
            self.admit(request, self.cache.tree.no_match, request.num_prompt_tokens)
        for request in self.ungrouped:
            self.cache.allocate_slots(request, prompt_len + output_len - 1, self.plan)
        self._rows, self._width = dict.fromkeys(self.ungrouped, 0), prompt_len

    def schedule_tokens(self, now: float) -> None:
        self.plan.step.blocked_by = "group" if self.waiting else ""
        if any(done < self._width for done in self._rows.values()):
            self._schedule_padded_prompts(now)
            return
        decodes = set(self.schedule_decodes())
        for row in self._rows:
            if decodes and row not in decodes:  # it has finished: compute its last position again, with logits
                self._pad(row, row.num_computed_tokens - 1, 1, samples=1)

    def _schedule_padded_prompts(self, now: float) -> None:
        budget = self.limits.token_budget
        for row, done in self._rows.items():
            num_tokens = min(self._width - done, budget)
            live = 0 if row in self._finished else max(min(row.num_prompt_tokens - done, num_tokens), 0)
            if live:
                self.schedule_chunk(row, live, now)
            if num_tokens > live:
                self._pad(row, done + live, num_tokens - live, samples=0)
            self._rows[row] += num_tokens
            budget -= num_tokens

    def _pad(self, row: Request, start: int, count: int, *, samples: int) -> None:
        tokens = array("i", [0]) * count
        self.plan.scheduled.append(ScheduledRequest(PADDING, row.slot, max(start, 0), count, tokens, samples))
        self.plan.step.padding_tokens += count

    def release(self, request: Request, now: float, reason: Reason, detail: str) -> None:
        if request in self._rows:
            self._finished[request] = reason, detail
        else:
            super().release(request, now, reason, detail)

    def _release_batch_if_done(self, now: float) -> None:
        if self.running:
            return
        for row, (reason, detail) in self._finished.items():
            if output := row.tokens[row.num_prompt_tokens :].tolist():
                self.outputs.append(TokenOutput(row.id, output))
            super().release(row, now, reason, detail)
        self._rows, self._finished = {}, {}


SCHEDULERS: dict[str, type[Scheduler]] = {
    "continuous": Scheduler,
    "static": StaticScheduler,
    "dynamic": DynamicScheduler,
    "padded": PaddedScheduler,
}
