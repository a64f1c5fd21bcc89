"""Continuous batching with chunked prefill and preemption: which requests run, and on how many tokens each."""

import math
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, count, takewhile
from operator import itemgetter

from cbench.engine.core import prompt_lookup
from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.decode_group import DecodeGroup
from cbench.engine.core.hybrid_cache import HybridCacheManager
from cbench.engine.core.kv_cache import KVCacheManager
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import Blocker, Finished, Output, Plan, ScheduledRequest, Step, TokenOutput
from cbench.engine.core.policies import OVERDUE, POLICIES, RequestView, SchedulingPolicy, WaitingQueue
from cbench.engine.core.prefix_tree import Match
from cbench.engine.core.request import NO_SLOT, Cancel, Command, Reason, Request, Submit, rejection

_PAST_DEADLINE = "the request could no longer meet its deadline"
_SAME_TIME_S = 1e-10
_LAST = (math.inf, math.inf)  # after any rank


class Scheduler:
    """`schedule` works in three passes: sort the running requests, allocate blocks, schedule tokens.

    All preemption happens in the second, so no request is both scheduled and preempted in one plan.
    A plan may be made while the one before it is in flight, but no further ahead.

    A baseline overrides `allocate`, `schedule_tokens`, `schedule_waiting`, `tokens_to_reserve`, `release` or
    `next_wakeup`, and builds on the other public methods. So do the two pools of disaggregated serving.
    """

    def __init__(self, options: EngineOptions, limits: Limits, policy: SchedulingPolicy | None = None) -> None:
        self.options = options
        self.limits = limits
        self.policy = policy or POLICIES[options.policy](options)
        manager = KVCacheManager if limits.footprint.is_uniform else HybridCacheManager
        self.cache = manager(limits, prefix_caching=options.prefix_cache)
        self.requests: dict[int, Request] = {}
        self.waiting = WaitingQueue(self.policy, options.max_wait)
        self.running: list[Request] = []  # in the order of service, if the policy's is fixed
        self.group = DecodeGroup(self.cache.device, options.tokens_per_step)
        self.ungrouped: list[Request] = []  # the other running requests, which a plan lists one by one
        self.free_slots = list(reversed(range(limits.max_seqs)))
        self.plan = Plan()  # the plan being made
        self.outputs: list[Output] = []
        self.last_step_end = -math.inf
        self.loading: dict[Request, float] = {}  # admitted requests whose KV blocks are on their way, and until when
        self.next_load_end = math.inf
        self._link_free_s = -math.inf  # the link to host memory loads one prefix at a time
        self.repeatable: Step | None = None  # the last step, if it had only the group and nothing has changed since
        # With overlap, a request can leave the group while its last step is in flight, and still finish with that step.
        self._group_takes_last_steps = limits.depth > 1 and self.policy.has_fixed_order
        self._prefills_first, self.assumed_drafts = options.prefill == "first", options.assumed_drafts
        self._looks_up_drafts = options.speculate > options.assumed_drafts
        self._arrival_order = count()
        self._arrivals: list[Request] = []  # since the last plan, if the queue has a limit
        self.preempted: set[Request] = set()  # by the plan being made

    def apply(self, commands: Iterable[Command], now: float) -> None:
        for command in commands:
            if isinstance(command, Submit):
                self.submit(command)
            else:
                self.cancel(command, now)

    def submit(self, submit: Submit) -> None:
        view = RequestView(
            len(submit.prompt), submit.max_tokens, submit.arrival, submit.tenant, submit.priority, submit.deadline
        )
        request = Request(submit, (self.policy.priority(view), next(self._arrival_order)))
        if rejected := rejection(request, self.options, self.limits):
            self.outputs.append(Finished(request.id, *rejected, request.stats))
            return
        if submit.is_preload:
            self.cache.preload(request, Plan())
            self.outputs.append(Finished(request.id, "length", "", request.stats))
            return
        if self.policy.drops_late_requests and request.deadline < math.inf:
            request.watched_from = 0  # its deadline is checked at every step
        elif not self._group_takes_last_steps and submit.unwatched_tokens == submit.max_tokens:
            request.watched_from -= 1
        self.requests[request.id] = request
        self.repeatable = None
        self.policy.on_arrival(request)
        self.waiting.push(request, submit.arrival)
        if self.options.max_queue is not None:
            self._arrivals.append(request)

    def cancel(self, cancel: Cancel, now: float) -> None:
        if request := self.requests.get(cancel.id):
            request.cancelled_at = cancel.time
            self.finish(request, now, "cancelled")

    def ungroup(self, request: Request) -> None:
        """Bring a running request up to date, to treat it by itself."""
        if request in self.group.members:
            self.group.leave(request)
            self.ungrouped.append(request)

    def schedule(self, now: float) -> Plan | None:
        """The next step, or None if nothing can run. Copies and table writes then wait for the next plan."""
        if not self.requests:
            return None
        group = self.group
        while group.next_exit <= group.num_steps:
            self.ungroup(group.next_to_leave)
        if self.preempted:
            self.preempted.clear()
        if self.policy.drops_late_requests:
            self._drop_past_deadline(now)
        if self.loading:
            self.start_loaded(now)
        if len(self.ungrouped) > 1:
            self.ungrouped.sort(key=self.policy.sort_key)
        self.allocate(now)
        self.schedule_tokens(now)
        if self._arrivals:
            self._enforce_max_queue(now)
        plan, step = self.plan, self.plan.step
        if not (plan.scheduled or plan.has_group):
            return None
        self.plan = Plan()
        if self.cache.copies:
            plan.copies = self.cache.copies[:]
            self.cache.copies.clear()
        self.repeatable = None if plan.scheduled or self.preempted or self.outputs else step
        samples, context_tokens = (len(group.members), group.num_computed_tokens) if plan.has_group else (0, 0)
        for scheduled in plan.scheduled:
            samples += scheduled.samples
            context_tokens += scheduled.start + scheduled.count
            if scheduled.count > 1 and scheduled.tokens:
                step.attention_pairs += scheduled.count * (2 * scheduled.start + scheduled.count + 1) // 2
        step.samples += samples
        step.context_tokens = context_tokens
        self.record_state(step, now)
        if self.cache.trim_windows(plan):
            self.repeatable = None
        return plan

    def update_from_output(self, plan: Plan, sampled: list[int], now: float) -> Step:
        step = plan.step
        if step.start_s < self.last_step_end:  # a plan made ahead starts when the device is free
            step.start_s = self.last_step_end
        step.duration_s, self.last_step_end = now - step.start_s, now
        if self.policy.drops_late_requests:
            self.policy.on_steps((step.duration_s,))
        if plan.has_group:
            self.group.end_times.append(now)
        if not plan.scheduled:
            return step

        self.repeatable = None
        requests, outputs, position = self.requests, self.outputs, 0
        finished: list[tuple[tuple[float, float], Request, Reason]] = []
        for request_id in plan.first_scheduled:
            if request := requests.get(request_id):
                request.stats.queue_s = max(step.start_s - request.arrival, 0.0)
        for scheduled in plan.scheduled:
            samples = scheduled.samples
            tokens = [sampled[position]] if samples == 1 else sampled[position : position + samples]
            position += samples
            request = requests.get(scheduled.request_id)
            if request is None:  # padding, or it finished while this step was in flight
                continue
            computed = scheduled.start + scheduled.count
            if samples > 1 and self._looks_up_drafts:
                tokens = prompt_lookup.accept(scheduled.tokens[1:], tokens, request.stop_ids)
                request.num_computed_tokens = computed = scheduled.start + len(tokens)
                step.accepted_tokens += len(tokens) - 1
            if samples:
                request.tokens.fromlist(tokens)
                outputs.append(TokenOutput(request.id, tokens))
            request.num_written_tokens = computed
            # A prompt is cached as it is computed, for requests that run beside it. An output is cached when it ends.
            is_prefill = computed <= request.num_prefill_tokens
            if is_prefill and not request.is_private and request.slot != NO_SLOT:
                self.cache.cache_full_blocks(request, self.plan)
            if samples and ((stops := tokens[-1] in request.stop_ids) or computed + 1 == request.max_total_tokens):
                finished.append((_LAST if is_prefill else request.rank, request, "stop" if stops else "length"))
        if len(finished) > 1 and self._group_takes_last_steps:  # those that left the group were listed last
            finished.sort(key=itemgetter(0))
        for _, request, reason in finished:
            self.finish(request, now, reason)
        return step

    def take_outputs(self) -> list[Output]:
        outputs, self.outputs = self.outputs, []
        return outputs

    def next_wakeup(self) -> float:
        """When a plan could appear without any new command."""
        return self.next_load_end

    def record_state(self, step: Step, now: float) -> None:
        pool = self.cache.device
        step.start_s = now
        step.running = len(self.running)
        if self.waiting.since:
            step.swapped = len(self.cache.swapped)
            step.waiting = len(self.waiting.since) - step.swapped
            step.oldest_wait_s = now - self.waiting.oldest_since()
        step.kv_used_tokens = (pool.size - pool.num_free) * BLOCK_SIZE // pool.block_pages
        step.evictions, pool.evicted_pages = -(-pool.evicted_pages // pool.block_pages), 0

    # Allocation and preemption

    def allocate(self, now: float) -> None:
        # Admission allocates blocks for all of a request's known tokens, so only decodes need more.
        group, pool = self.group, self.cache.device
        growth, needy = 0 if group.has_blocks else group.next_growth(), []
        for request in self.ungrouped:
            computed, allocated = request.num_computed_tokens, request.num_allocated_tokens
            # The last output token is never fed back, so it needs no block.
            is_short = allocated < computed + group.gain and allocated < request.max_total_tokens - 1
            if is_short and computed >= request.num_prefill_tokens:
                needy.append(request)
        if needy or (growth and not pool.reserve(growth)):
            self._allocate_in_order(needy + group.next_growing() if growth else needy, now)
        group.has_blocks = True
        if self.policy.preemptive and not self.preempted:
            self._preempt_for_priority(now)

    def _allocate_in_order(self, needy: list[Request], now: float) -> None:
        """Give each a block. When none is free, the first without one preempts another request or skips this step."""
        pool, num_skipping = self.cache.device, 0
        if sum([request.block_pages for request in needy]) > pool.num_free:
            needy.sort(key=self.policy.sort_key)
            if not self.policy.has_fixed_order:
                self.running.sort(key=self.policy.sort_key)
        while needy:
            num_served = bisect_right([*accumulate([request.block_pages for request in needy])], pool.num_free)
            served, needy, members = needy[:num_served], needy[num_served:], self.group.members
            pool.reserve(sum([request.block_pages for request in served if request in members]))
            for request in served:
                if request not in members:
                    self.cache.allocate_slots(request, request.num_allocated_tokens + 1, self.plan)
            if not needy:
                return
            victim = self._last_preemptable_from(needy[0])
            if victim is None and len(needy) + num_skipping == len(self.running):  # nothing else could advance
                victim = self.running[-1]
                self.plan.step.forced_preemptions += 1
            if victim is None:
                self.ungroup(needy.pop(0))
                num_skipping += 1
            else:
                self._preempt(victim, now)
                needy = [request for request in needy if request is not victim]

    def _last_preemptable_from(self, first: Request) -> Request | None:
        for request in reversed(self.running):
            if not self._at_preemption_limit(request):
                return request
            if request is first:
                break
        return None

    def _preempt_for_priority(self, now: float) -> None:
        """Admit waiting requests in place of lower-priority ones, as many as this step could start."""
        budget = self.limits.token_budget
        while budget > 0:
            request = self.next_waiting(now)
            if request is None or request.rank[0] == OVERDUE:
                return
            victims = self._victims_of(request)
            if not victims:
                return
            hits, num_tokens = self.cache.get_computed_blocks(request), self.tokens_to_reserve(request)
            held = sum(self.cache.num_pages(victim, self.group.num_blocks(victim)) for victim in victims)
            if held < self.cache.num_missing_pages(request, hits, num_tokens):
                return
            while victims and self.blocker(request, hits):
                self._preempt(victims.pop(), now)
                hits = self.cache.get_computed_blocks(request)
            if self.blocker(request, hits):  # the victims' blocks were shared
                return
            self._admit_or_load(request, hits, num_tokens, now)
            self.ungrouped.sort(key=self.policy.sort_key)
            budget -= request.num_prefill_tokens - request.num_computed_tokens

    def _victims_of(self, request: Request) -> list[Request]:
        """The running requests that it may preempt, with the first to go at the end."""
        worse = takewhile(lambda r: r.rank[0] > request.rank[0], reversed(self.running))
        return [r for r in worse if not self._at_preemption_limit(r)][::-1]

    def _at_preemption_limit(self, request: Request) -> bool:
        return self.options.max_preemptions is not None and request.stats.preemptions >= self.options.max_preemptions

    def _preempt(self, request: Request, now: float) -> None:
        self.stop_running(request)
        on_full, limits, tokens = self.options.on_full, self.limits, request.num_computed_tokens
        swap = on_full == "swap" or (on_full == "auto" and limits.costs.favour_swap(tokens, limits.held_tokens(tokens)))
        self.cache.preempt(request, self.plan, swap=swap)
        self.free_slot(request)
        request.record_preemption(now)
        self.waiting.push(request, now)
        self.preempted.add(request)
        self.plan.step.preemptions += 1

    # Scheduling tokens

    def schedule_tokens(self, now: float) -> None:
        step, budget = self.plan.step, self.limits.token_budget
        if self._prefills_first:
            self._schedule_prefills(budget, now)
            decodes = [] if self.plan.scheduled else self.schedule_decodes()
        else:
            decodes = self.schedule_decodes()
            self._schedule_prefills(budget - step.decode_tokens - step.draft_tokens, now)
        if self._looks_up_drafts:
            self._schedule_drafts(decodes, budget - step.decode_tokens - step.prefill_tokens)

    def schedule_decodes(self) -> list[Request]:
        """Returns those outside the group. max_seqs is limited by the token budget, so all decodes fit."""
        plan, group, decodes = self.plan, self.group, []
        gain, drafts = group.gain, self.assumed_drafts
        for request in self.ungrouped[:]:
            start, allocated = request.num_computed_tokens, request.num_allocated_tokens
            if not request.num_prefill_tokens <= start < allocated:
                continue
            end = start + gain
            if end <= request.watched_from and end <= request.regular_until and end <= allocated:
                self.ungrouped.remove(request)
                group.join(request)
                continue
            request.num_computed_tokens = end = end if end < allocated else allocated
            tokens = () if drafts else request.tokens[start:]
            plan.scheduled.append(ScheduledRequest(request.id, request.slot, start, end - start, tokens, end - start))
            decodes.append(request)
        step = plan.step
        step.decode_tokens = step.sequences = size = len(decodes) + len(group.members)
        if drafts:  # every draft is verified, and a plan lists only those that will be accepted
            listed = sum(scheduled.count - 1 for scheduled in plan.scheduled)
            step.draft_tokens, step.accepted_tokens = drafts * size, listed + (gain - 1) * len(group.members)
            step.samples = step.draft_tokens - listed
        if group.members or (drafts and decodes):
            group.advance(1, plan)
        if not self.policy.has_fixed_order:
            tenants = Counter(group.tenants) + Counter([request.tenant for request in decodes])
            self.policy.on_scheduled(tenants, 1 + drafts)
        return decodes

    def _schedule_prefills(self, budget: int, now: float) -> None:
        step = self.plan.step
        for request in self.ungrouped:
            if request.num_computed_tokens < request.num_prefill_tokens:
                num_tokens = self._chunk_size(request.num_prefill_tokens - request.num_computed_tokens, budget)
                if not num_tokens:
                    step.blocked_by = "budget" if self.waiting.since else ""
                    return
                self.schedule_chunk(request, num_tokens, now)
                budget -= num_tokens
        step.blocked_by = self.schedule_waiting(budget, now) if self.waiting.since else ""

    def _chunk_size(self, remaining: int, budget: int) -> int:
        prefill, max_chunk = self.options.prefill, self.options.prefill_chunk
        # A recompute can outgrow the whole budget. It is then split even under `whole`, or it would never run.
        if prefill == "whole" and budget < remaining <= self.limits.token_budget:
            return 0
        if max_chunk and prefill == "chunked":
            budget = min(budget, max_chunk)
        return remaining if remaining < budget else budget

    def schedule_chunk(self, request: Request, num_tokens: int, now: float) -> None:
        plan, start = self.plan, request.num_computed_tokens
        end = start + num_tokens
        samples = 1 if end == request.num_prefill_tokens else 0
        tokens = request.tokens[start:end]
        plan.scheduled.append(ScheduledRequest(request.id, request.slot, start, num_tokens, tokens, samples))
        if not request.has_started:
            plan.first_scheduled.append(request.id)
        request.record_prefill(start, end, now)
        if not self.policy.has_fixed_order:
            self.policy.on_scheduled({request.tenant: num_tokens})
        resumed_decodes = samples if end > request.num_prompt_tokens else 0  # the decode that a preemption put off
        plan.step.sequences += 1
        plan.step.decode_tokens += resumed_decodes
        plan.step.prefill_tokens += num_tokens - resumed_decodes

    def _schedule_drafts(self, decodes: list[Request], budget: int) -> None:
        """Draft tokens get the budget that is left, so they never delay a prefill or cause a preemption."""
        for request, scheduled in zip(decodes, self.plan.scheduled, strict=False):
            limit = min(self.options.speculate, budget, request.max_total_tokens - 1 - request.num_computed_tokens)
            draft = prompt_lookup.propose(request.tokens, limit) if limit > 0 else []
            if draft and self.cache.allocate_slots(request, request.num_computed_tokens + len(draft), self.plan):
                scheduled.tokens = [*scheduled.tokens, *draft]
                scheduled.count = scheduled.samples = 1 + len(draft)
                self.policy.on_scheduled({request.tenant: len(draft)})
                self.plan.step.draft_tokens += len(draft)
                budget -= len(draft)

    # Admission

    def schedule_waiting(self, budget: int, now: float) -> Blocker:
        """Admit waiting requests in order until one cannot start, and return what stopped it."""
        if self.preempted:  # the blocks just freed are for the running requests
            return "kv" if self.free_slots else "slot"
        while self.waiting.since and (request := self.next_waiting(now)) is not None:
            if not self.free_slots:
                return "slot"
            hits = self.cache.get_computed_blocks(request)
            reserved = self.tokens_to_reserve(request)
            if self.cache.num_missing_pages(request, hits, reserved) > 0:
                if self.options.on_full != "reject" or request.has_started:
                    return "kv"
                self.finish(request, now, "cache_full", "the KV cache is full")
                continue
            num_tokens = self._chunk_size(len(request.tokens) - self.cache.resume_position(request, hits), budget)
            if not num_tokens:
                return "budget"
            if self._admit_or_load(request, hits, reserved, now):
                self.schedule_chunk(request, num_tokens, now)
                budget -= num_tokens
        return ""

    def next_waiting(self, now: float) -> Request | None:
        """The head of the queue, after dropping requests that are past their deadline."""
        request = self.waiting.peek(now)
        while request and self.policy.drops_late_requests and self.policy.past_deadline((request,), now):
            self.finish(request, now, "deadline", _PAST_DEADLINE)
            request = self.waiting.peek(now)
        return None if request in self.preempted else request

    def tokens_to_reserve(self, request: Request) -> int:
        return request.max_total_tokens - 1 if self.options.on_full in ("wait", "reject") else len(request.tokens)

    def blocker(self, request: Request, hits: Match) -> Blocker:
        if not self.free_slots:
            return "slot"
        return "kv" if self.cache.num_missing_pages(request, hits, self.tokens_to_reserve(request)) > 0 else ""

    def admit(self, request: Request, hits: Match, num_tokens: int) -> None:
        self.waiting.remove(request)
        self.start_running(request)
        request.slot = self.free_slots.pop()
        request.num_prefill_tokens = len(request.tokens)
        self.plan.new_requests.append((request.slot, request.sampling))
        self.cache.admit(request, hits, num_tokens, self.plan)

    def _admit_or_load(self, request: Request, hits: Match, num_tokens: int, now: float) -> bool:
        """Returns whether it can run at once. Otherwise it holds its slot and its blocks while its prefix loads."""
        limits = self.limits
        to_load = limits.offload_blocks and limits.loads_in_background and self.cache.tokens_to_load(hits)
        self.admit(request, hits, num_tokens)
        if not (to_load and (load_s := limits.costs.load_s(to_load))):
            return True
        self._link_free_s = end_s = round(max(self._link_free_s, now) + load_s, 9)
        request.stats.load_s += 0 if request.has_started else end_s - now
        self.wait_for_load(request, end_s)
        return False

    def wait_for_load(self, request: Request, end_s: float) -> None:
        self.stop_running(request)
        self.loading[request], self.next_load_end = end_s, min(self.next_load_end, end_s)

    def start_loaded(self, now: float) -> None:
        while self.next_load_end <= now + _SAME_TIME_S:
            request = min(self.loading, key=self.loading.__getitem__)
            self.stop_running(request)
            self.start_running(request)
            self.on_loaded(request, now)

    def on_loaded(self, request: Request, now: float) -> None:
        """It is running again."""

    def _enforce_max_queue(self, now: float) -> None:
        """This comes after admission, so that a burst is not rejected while there is room to run it."""
        limit = self.options.max_queue or 0
        for request in reversed(self._arrivals):
            if len(self.waiting) > limit and request in self.waiting.since:
                self.finish(request, now, "queue_full", f"the queue is full: --max-queue is {limit}")
        self._arrivals.clear()

    # Finishing

    def _drop_past_deadline(self, now: float) -> None:
        # A step in flight began when the last one ended, and its token is still counted as to come.
        began = min(now, self.last_step_end) if self.limits.depth > 1 else now
        for request in self.policy.past_deadline(self.ungrouped, began):
            self.finish(request, now, "deadline", _PAST_DEADLINE)

    def finish(self, request: Request, now: float, reason: Reason, detail: str = "") -> None:
        del self.requests[request.id]
        self.repeatable = None
        if request.slot == NO_SLOT:
            self.waiting.remove(request)
        else:
            self.stop_running(request)
        self.policy.on_finish(request)
        request.end_wait(now)
        self.release(request, now, reason, detail)

    def release(self, request: Request, now: float, reason: Reason, detail: str) -> None:
        """Free what a finished request holds, and emit its final output."""
        self.cache.free(request, self.plan)
        self.free_slot(request)
        if request.cancelled_at is not None:
            request.stats.cancel_to_release_s = now - request.cancelled_at
        self.outputs.append(Finished(request.id, reason, detail, request.stats))

    def start_running(self, request: Request) -> None:
        insort(self.running, request, key=self.policy.sort_key)
        self.ungrouped.append(request)

    def stop_running(self, request: Request) -> None:
        if self.loading and self.loading.pop(request, None) is not None:
            self.next_load_end = min(self.loading.values(), default=math.inf)
            return
        self.ungroup(request)
        self.ungrouped.remove(request)
        self.running.remove(request)

    def free_slot(self, request: Request) -> None:
        if request.slot != NO_SLOT:
            self.free_slots.append(request.slot)
            request.slot = NO_SLOT
