"""Continuous batching: who holds a slot and KV blocks, and who gets tokens in the next step."""

import math
from itertools import count

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions, Limits
from cbench.engine.core.kv_cache import KVCache
from cbench.engine.core.outputs import Blocker, Finished, Output, Plan, ScheduledRequest, Step, TokenOutput
from cbench.engine.core.policies import OVERDUE, POLICIES, WaitingQueue
from cbench.engine.core.prompt_lookup import draft
from cbench.engine.core.request import NO_SLOT, Cancel, Reason, Request, Submit, refusal


class Scheduler:
    """A plan is made in three passes: put requests in order, make room, grant tokens.

    Every preemption happens before the first grant, so no request is both scheduled and preempted in one plan.
    A plan may be made while the one before it is in flight, but no further ahead.
    """

    def __init__(self, options: EngineOptions, limits: Limits) -> None:
        self.options = options
        self.limits = limits
        self.policy = POLICIES[options.policy](options)
        self.cache = KVCache(limits, share_prefixes=options.prefix_cache)
        self.requests: dict[int, Request] = {}
        self.waiting = WaitingQueue(self.policy, options.max_wait)
        self.running: list[Request] = []
        self._free_slots = list(reversed(range(limits.max_seqs)))
        self._arrival_order = count()
        self._newcomers: list[Request] = []  # submitted since the last plan
        self._preempted: set[Request] = set()  # by the plan in the making
        self._plan = Plan()
        self._outputs: list[Output] = []
        self._last_commit = -math.inf

    def submit(self, submit: Submit) -> None:
        request = Request(submit, (self.policy.urgency(submit), next(self._arrival_order)))
        if refused := refusal(request, self.options, self.limits):
            self._outputs.append(Finished(request.id, *refused, request.stats))
            return
        self.requests[request.id] = request
        self.policy.arrive(request)
        self.waiting.push(request, submit.arrival)
        self._newcomers.append(request)

    def cancel(self, cancel: Cancel, now: float) -> None:
        if request := self.requests.get(cancel.id):
            request.cancelled_at = cancel.time
            self._finish(request, now, "cancelled")

    def plan(self, now: float) -> Plan | None:
        """The next step, or None when nothing can run. Copies and table writes then wait for a plan that can."""
        self._preempted.clear()
        self._drop_hopeless(now)
        self.running.sort(key=self.policy.key)
        self._make_room(now)
        self._grant(now)
        if self._newcomers:
            self._trim_queue(now)
        if not self._plan.scheduled:
            return None
        plan, self._plan = self._plan, Plan()
        self._describe(plan, now)
        return plan

    def commit(self, plan: Plan, sampled: list[int], now: float) -> Step:
        step = plan.step
        step.start_s = max(step.start_s, self._last_commit)  # a plan made ahead starts when the device is free
        step.duration_s, self._last_commit = now - step.start_s, now
        self.policy.observe_step(step.duration_s)

        requests, emit, taken = self.requests, self._outputs.append, 0
        for request_id in plan.first_steps:
            if starter := requests.get(request_id):
                starter.stats.queue_s = max(step.start_s - starter.arrival, 0.0)
        for entry in plan.scheduled:
            samples = entry.samples
            tokens = sampled[taken : taken + samples]
            taken += samples
            request = requests.get(entry.request_id)
            if request is None:  # padding, or it ended while this step was in flight
                continue
            computed = entry.start + entry.count
            if samples > 1:
                tokens = _accepted(entry, tokens, request.stop_ids)
                request.planned = computed = entry.start + len(tokens)
                step.accepted_tokens += len(tokens) - 1
            if samples:
                request.tokens.fromlist(tokens)
                emit(TokenOutput(entry.request_id, tokens))
            if computed - request.sealed >= BLOCK_SIZE and request.slot != NO_SLOT:
                self.cache.seal(request, computed)
            if samples and tokens[-1] in request.stop_ids:
                self._finish(request, now, "stop")
            elif computed + 1 == request.final_len and samples:
                self._finish(request, now, "length")
        return step

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def next_wakeup(self) -> float:
        """When a plan could appear without any new command."""
        return math.inf

    # Making room

    def _make_room(self, now: float) -> None:
        # Every request gets blocks for all its known tokens at admission, so only decodes ever need more.
        for request in [request for request in self.running if request.planned >= request.writable]:
            while request.slot != NO_SLOT and request.needs_block:
                if not self.cache.grow(request, request.planned + 1, self._plan) and not self._give_way(request, now):
                    break
        if self.policy.displaces and not self._preempted:
            self._displace(now)

    def _give_way(self, needy: Request, now: float) -> bool:
        """Preempt the last request that is not ahead of `needy`; if all of those are spared, it sits this step out."""
        behind = self.running[self.running.index(needy) :]
        victim = next((request for request in reversed(behind) if not self._is_spared(request)), None)
        if victim is None:
            if not all(request.needs_block for request in self.running):
                return False
            victim = behind[-1]
            self._plan.step.forced_preemptions += 1
        self._preempt(victim, now)
        return True

    def _displace(self, now: float) -> None:
        """Admit urgent arrivals in the place of less urgent work, as many as this step could start."""
        budget = self.limits.token_budget
        while budget > 0 and (request := self._first_waiting(now)) and request.rank[0] != OVERDUE:
            victims = [r for r in self.running if r.rank[0] > request.rank[0] and not self._is_spared(r)]
            hits, tokens = self.cache.find_prefix(request), self._reservation(request)
            if not victims or sum(len(victim.blocks) for victim in victims) < self.cache.shortfall(hits, tokens):
                return
            while victims and self._lacks(request, hits):
                self._preempt(victims.pop(), now)
            if self._lacks(request, hits):  # the victims' blocks were shared
                return
            self._admit(request, hits, tokens)
            self.running.sort(key=self.policy.key)
            budget -= request.prefill_end - request.planned

    def _is_spared(self, request: Request) -> bool:
        return self.options.max_preemptions is not None and request.stats.preemptions >= self.options.max_preemptions

    def _preempt(self, request: Request, now: float) -> None:
        on_full = self.options.on_full
        wants_swap = on_full == "swap" or (on_full == "auto" and self.limits.costs.favour_swap(request.planned))
        if wants_swap and self.cache.swap_out(request, self._plan):
            self._plan.step.swaps += 1
        self.running.remove(request)
        self._vacate(request, keep_swapped=True)
        request.record_preemption(now)
        self.waiting.push(request, now)
        self._preempted.add(request)
        self._plan.step.preemptions += 1

    # Granting tokens

    def _grant(self, now: float) -> None:
        step, budget = self._plan.step, self.limits.token_budget
        if self.options.prefill == "first":
            self._grant_prefills([r for r in self.running if r.planned < r.prefill_end], budget, now)
            decodes = [] if self._plan.scheduled else self._grant_decodes()
        else:
            decodes = self._grant_decodes()
            rest = [] if len(decodes) == len(self.running) else [r for r in self.running if r.planned < r.prefill_end]
            self._grant_prefills(rest, budget - len(decodes), now)
        if self.options.speculate:
            self._grant_drafts(decodes, budget - step.decode_tokens - step.prefill_tokens)

    def _grant_decodes(self) -> list[Request]:
        """There are never more slots than budget, so every decode that has room runs."""
        decodes = [r for r in self.running if r.prefill_end <= r.planned < r.writable]
        add = self._plan.scheduled.append
        for request in decodes:
            start = request.planned
            request.planned = start + 1
            add(ScheduledRequest(request.id, request.slot, start, 1, request.tokens[start:], 1))
        self.policy.charge(decodes, 1)
        self._plan.step.decode_tokens = self._plan.step.sequences = len(decodes)
        return decodes

    def _grant_prefills(self, admitted: list[Request], budget: int, now: float) -> None:
        for request in admitted:
            if not (tokens := self._chunk(request.prefill_end - request.planned, budget)):
                self._plan.step.blocked_by = "budget" if self.waiting else ""
                return
            budget -= self._grant_chunk(request, tokens, now)
        self._plan.step.blocked_by = self._admit_waiting(budget, now) if self.waiting else ""

    def _chunk(self, remaining: int, budget: int) -> int:
        # A recompute can outgrow the whole budget. It is then split even under `whole`, or it would never run.
        if self.options.prefill == "whole" and budget < remaining <= self.limits.token_budget:
            return 0
        cap = self.options.prefill_chunk if self.options.prefill == "chunked" else None
        return min(remaining, budget, cap or budget)

    def _grant_chunk(self, request: Request, tokens: int, now: float) -> int:
        start, end = request.planned, request.planned + tokens
        samples = int(end == request.prefill_end)
        self._plan.scheduled.append(
            ScheduledRequest(request.id, request.slot, start, tokens, request.tokens[start:end], samples)
        )
        if not request.has_started:
            self._plan.first_steps.append(request.id)
        request.record_chunk(start, end, now)
        self.policy.charge([request], tokens)
        step = self._plan.step
        resumed = samples if end > request.prompt_len else 0  # the decode that a preemption put off
        step.sequences += 1
        step.decode_tokens += resumed
        step.prefill_tokens += tokens - resumed
        return tokens

    def _grant_drafts(self, decodes: list[Request], budget: int) -> None:
        """Drafts get what is left: they never delay a prompt or preempt anyone."""
        for request, entry in zip(decodes, self._plan.scheduled, strict=False):
            most = min(self.options.speculate, budget, request.final_len - 1 - request.planned)
            guess = draft(request.tokens, most) if most > 0 else []
            if guess and self.cache.grow(request, request.planned + len(guess), self._plan):
                entry.tokens = [*entry.tokens, *guess]
                entry.count = entry.samples = 1 + len(guess)
                self.policy.charge([request], len(guess))
                self._plan.step.draft_tokens += len(guess)
                budget -= len(guess)

    # Admission

    def _admit_waiting(self, budget: int, now: float) -> Blocker:
        """Start waiting requests in order until one cannot start, and say what stopped it."""
        if self._preempted:  # the room just made is not for newcomers
            return "kv" if self._free_slots else "slot"
        while request := self._first_waiting(now):
            hits = self.cache.find_prefix(request) if self._free_slots else []
            lack = self._lacks(request, hits)
            if lack == "kv" and self.options.on_full == "reject" and not request.has_started:
                self._finish(request, now, "cache_full", "the KV cache is full")
                continue
            if lack:
                return lack
            if not (tokens := self._chunk(len(request.tokens) - self.cache.resume_point(request, hits), budget)):
                return "budget"
            self._admit(request, hits, self._reservation(request))
            budget -= self._grant_chunk(request, tokens, now)
        return ""

    def _first_waiting(self, now: float) -> Request | None:
        while (request := self.waiting.first(now)) and self.policy.hopeless([request], now):
            self._finish(request, now, "deadline", _TOO_LATE)
        return None if request in self._preempted else request

    def _reservation(self, request: Request) -> int:
        return request.final_len - 1 if self.options.on_full in ("wait", "reject") else len(request.tokens)

    def _lacks(self, request: Request, hits: list[int]) -> Blocker:
        if not self._free_slots:
            return "slot"
        return "kv" if self.cache.shortfall(hits, self._reservation(request)) else ""

    def _admit(self, request: Request, hits: list[int], tokens: int) -> None:
        self.waiting.remove(request)
        self.running.append(request)
        request.slot = self._free_slots.pop()
        request.prefill_end = len(request.tokens)
        self._plan.new_requests.append((request.slot, request.sampling))
        self.cache.admit(request, hits, tokens, self._plan)

    def _trim_queue(self, now: float) -> None:
        """After admission, so that a burst is not refused while slots stand free."""
        most = self.options.max_queue
        for request in reversed(self._newcomers):
            if most is not None and len(self.waiting) > most and request in self.waiting:
                self._finish(request, now, "queue_full", f"the queue is full: --max-queue is {most}")
        self._newcomers.clear()

    # Leaving

    def _drop_hopeless(self, now: float) -> None:
        # A step in flight began at the last commit, and its token is still counted as to come.
        began = min(now, self._last_commit) if self.limits.depth > 1 else now
        for request in self.policy.hopeless(self.running, began):
            self._finish(request, now, "deadline", _TOO_LATE)

    def _finish(self, request: Request, now: float, reason: Reason, detail: str = "") -> None:
        del self.requests[request.id]
        (self.waiting if request.slot == NO_SLOT else self.running).remove(request)
        self.policy.leave(request)
        request.end_wait(now)
        self._close(request, now, reason, detail)

    def _close(self, request: Request, now: float, reason: Reason, detail: str) -> None:
        self._vacate(request)
        if request.cancelled_at is not None:
            request.stats.cancel_to_release_s = now - request.cancelled_at
        self._outputs.append(Finished(request.id, reason, detail, request.stats))

    def _vacate(self, request: Request, *, keep_swapped: bool = False) -> None:
        self.cache.release(request, keep_swapped=keep_swapped)
        if request.slot != NO_SLOT:
            self._free_slots.append(request.slot)
            request.slot = NO_SLOT

    def _describe(self, plan: Plan, now: float) -> None:
        step, pool, oldest = plan.step, self.cache.device, self.waiting.oldest_since()
        samples = context = 0
        for entry in plan.scheduled:
            samples += entry.samples
            context += entry.start + entry.count
            if entry.count > 1:
                step.attention_pairs += entry.count * (2 * entry.start + entry.count + 1) // 2
        step.samples, step.context_tokens = samples, context
        step.start_s = now
        step.running = len(self.running)
        step.swapped = len(self.cache.swapped)
        step.waiting = len(self.waiting) - step.swapped
        step.oldest_wait_s = 0.0 if oldest is None else now - oldest
        step.kv_used_tokens = (pool.size - pool.free) * BLOCK_SIZE
        step.evictions, pool.evictions = pool.evictions, 0


_TOO_LATE = "the request could no longer meet its deadline"


def _accepted(entry: ScheduledRequest, sampled: list[int], stop_ids: frozenset[int]) -> list[int]:
    """The samples up to the first that departs from the draft.

    Each was drawn with the noise of its own position, so they are the very tokens of a run without drafts.
    """
    for index, guess in enumerate(entry.tokens[1:]):
        if sampled[index] != guess or sampled[index] in stop_ids:
            return sampled[: index + 1]
    return sampled
