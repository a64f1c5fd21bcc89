"""What a replica can serve, by queueing arithmetic.

A rank that holds a batch of B requests takes a step for every B output tokens, and some of those steps also carry a
prompt. The cost profile prices both kinds of step, which gives the time that a request takes of the rank, and so the
rate at which it holds that batch.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.profile import interpolate
from cbench.engine.sim.cost.terms import is_outside_graph, tokens
from cbench.engine.sim.machine import Machine
from cbench.harness.arrays import Floats
from cbench.harness.search.space import DECODE_LATENCIES
from cbench.harness.studies.plan.demand import Demand, Limit

_BATCH_GROWTH = 1.2
_BUSY_SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)  # of the time, below a batch of one
_MAX_STALLED = 0.9  # of the time: beyond it, the spread of the arrivals no longer says how long a stall lasts
_STALL_ROUNDS = 3  # of an iteration that settles quickly


class _State(NamedTuple):
    """A replica that always holds the same batch."""

    batch: float
    rate: float  # of requests
    tpot_s: float  # the mean step, which with drafts gives several tokens
    decode_step_s: float
    prefill_step_s: float
    prefill_steps: float  # for each request
    full_step_s: float  # one that uses the whole token budget
    prompt_s: float  # what a prompt takes of such steps


class StepTimes:
    """A machine's steps under the traffic's mean request."""

    def __init__(self, machine: Machine, demand: Demand) -> None:
        self._profile, self._overlaps, self._context = machine.profile, machine.limits.depth > 1, demand.mean_context
        self.prompts, self.drafts, self.ranks = (
            demand.computed(machine),
            machine.options.assumed_drafts,
            machine.layout.dp,
        )
        self.tokens_per_step = machine.options.tokens_per_step
        self.decode_steps = (float(demand.outputs.mean()) - 1) / self.tokens_per_step  # of a request

    def step_s(self, decoding: float, prefill_tokens: float, idle_tokens: float = 0) -> float:
        """Of the slowest rank. The others have the same step, but for `idle_tokens` among them."""
        prompts, profile = prefill_tokens / self.prompts.tokens, self._profile
        means: dict[str, Any] = {
            "sequences": decoding + prompts,
            "samples": decoding * (1 + self.drafts) + prompts,
            "decode_tokens": decoding,
            "draft_tokens": decoding * self.drafts,
            "prefill_tokens": prefill_tokens,
            "context_tokens": decoding * self._context,
            "attention_pairs": prompts * self.prompts.attention_pairs,
        }
        device_s, host_s = profile.device_s(step := Step(**means)), profile.host_s(step)
        if idle_tokens:
            shared, all_tokens = profile.replica_tokens_ms, self.ranks * tokens(step)
            saved_ms = interpolate(shared, all_tokens) - interpolate(shared, all_tokens - idle_tokens)
            launch_s = 1e-3 * profile.launch_ms * is_outside_graph(step, profile.graph_tokens)
            device_s = max(device_s - 1e-3 * saved_ms, launch_s)
        return max(device_s, host_s) if self._overlaps else device_s + host_s


class ReplicaModel:
    """One machine under the traffic's mean request. Its states are those of one rank."""

    def __init__(self, machine: Machine, demand: Demand, ttft_stretch: float = 1.0) -> None:
        self._limits, self._demand, times = machine.limits, demand, StepTimes(machine, demand)
        self._ttft_stretch, self._prefills_first = ttft_stretch, machine.options.prefill == "first"
        self._times, self._step_s, self._ranks, self._width = times, times.step_s, times.ranks, 1 + times.drafts
        # The ranks take the arrivals in turns, which evens them out.
        self._prompt, self._variability = times.prompts.tokens, times.prompts.variability
        self._variability -= demand.burstiness * (1 - 1 / self._ranks) / 2
        self._steps, self._held = 1 + times.decode_steps, demand.held_tokens(machine)  # that a request is in
        self.slots = max(min(self._limits.max_seqs, self._limits.token_budget, self._limits.kv_tokens / self._held), 1)

    @cached_property
    def _states(self) -> list[_State]:
        """From one request at a time to a full batch."""
        count = math.ceil(math.log(self.slots, _BATCH_GROWTH)) + 1
        return [self._state(batch) for batch in np.geomspace(1, self.slots, count).tolist()]

    def _state(self, batch: float, *, packs_prompts: bool = False) -> _State:
        budget, prompt, decodes = self._limits.token_budget, self._prompt, self._steps - 1
        steps = max(self._steps / batch, (prompt + decodes * self._width) / budget)
        decoding = min(decodes / steps, batch - 1)  # beside a prompt
        room = max(budget - decoding * self._width, 1)
        prefill_steps = min(max(prompt / room, 0 if packs_prompts else 1), steps)
        prefill_step_s = self._step_s(decoding, prompt / prefill_steps)
        decode_step_s, full_step_s = self._step_s(batch, 0), self._step_s(decoding, room)
        request_s = prefill_steps * prefill_step_s + (steps - prefill_steps) * decode_step_s
        stall_s = (request_s / steps - decode_step_s) * (1 - 1 / batch)  # its own prompt does not stall a request
        return _State(
            batch=batch,
            rate=1 / request_s,
            tpot_s=decode_step_s + stall_s,
            decode_step_s=decode_step_s,
            prefill_step_s=prefill_step_s,
            prefill_steps=prefill_steps,
            full_step_s=full_step_s,
            prompt_s=full_step_s * prompt / room,
        )

    def _in_lockstep(self, state: _State) -> _State:
        """A prompt on any rank stalls them all. The prompts that arrive during such a step share the next one."""
        ranks, decode_s = self._ranks, state.decode_step_s
        chunk, steps = self._prompt / state.prefill_steps, self._steps / state.batch
        own = min(state.prefill_steps / steps, 1)  # the share of its steps in which a rank has a prompt
        alone_s = self._step_s(0 if self._prefills_first else state.batch - 1, chunk, (ranks - 1) * chunk)
        stalled, stall_s = 1 - (1 - own) ** ranks, alone_s
        for _ in range(_STALL_ROUNDS):
            stall_s = alone_s + (state.prefill_step_s - alone_s) * max(own * ranks / stalled - 1, 0) / (ranks - 1)
            arrivals = own * ranks / (stalled * stall_s + (1 - stalled) * decode_s)  # of chunks, in a second
            begins, ends = -math.expm1(-arrivals * decode_s), math.exp(-arrivals * stall_s)
            stalled = max(begins / (begins + ends), own)
        step_s = stalled * stall_s + (1 if self._prefills_first else 1 - stalled) * decode_s
        rate = min(1 / (steps * step_s), state.rate)
        return state._replace(rate=rate, tpot_s=max(step_s, state.tpot_s), prefill_step_s=stall_s)

    def _with_prefills_first(self, state: _State) -> _State:
        """Prompts then run in steps of their own, and every decode waits until they are done."""
        budget, decodes = self._limits.token_budget, max(self._steps - 1, 1)
        prefill_steps = max(self._prompt / budget, 1)
        prefill_step_s, full_step_s = self._step_s(0, self._prompt / prefill_steps), self._step_s(0, budget)
        prefill_s = prefill_steps * prefill_step_s
        return state._replace(
            rate=1 / (prefill_s + (self._steps - 1) / state.batch * state.decode_step_s),
            tpot_s=state.decode_step_s + prefill_s * (state.batch - 1) / decodes,
            prefill_step_s=prefill_step_s,
            prefill_steps=prefill_steps,
            full_step_s=full_step_s,
            prompt_s=full_step_s * self._prompt / budget,
        )

    def best_rate(self) -> float:
        """Of all ranks, with perfectly even arrivals. If no batch meets the TPOT limit, a simulation has to say so."""
        demand, within, unlimited = self._demand, [], []
        # Most of the time then has steps within the limit, so the mean step can exceed it only by a little.
        limits_s = [limit.seconds / max(limit.fraction, 1e-9) for limit in demand.limits if limit.latency == "tpot"]
        limit_s = min(limits_s if demand.is_steady and demand.outputs.min() > 1 else [], default=math.inf)
        limit_s *= self._times.tokens_per_step
        for states in (self._states, [self._state(state.batch, packs_prompts=True) for state in self._states]):
            tpots_s, rates = np.maximum.accumulate([(state.tpot_s, state.rate) for state in states]).T
            within.append(np.interp(limit_s, tpots_s, rates, left=0))
            unlimited.append(rates[-1])
        return self._ranks * float(max(within) or max(unlimited))

    def curve(self, *, has_priorities: bool) -> tuple[Floats, Floats, Floats]:
        """Rising loads, and at each the expected SLO scale and the time that a long response takes."""
        states = [*map(self._with_prefills_first, self._states)] if self._prefills_first else self._states
        states = [*map(self._in_lockstep, states)] if self._ranks > 1 else states
        demand, alone, rows = self._demand, states[0], [(0.0, 0.0, 0.0)]
        max_rate = max(state.rate for state in states)
        partly_idle = [alone._replace(batch=busy, rate=busy * alone.rate) for busy in _BUSY_SHARES]
        for state in [*partly_idle, *states]:
            sessions = state.batch + state.rate * demand.think_s
            load = sessions if demand.is_closed_loop else state.rate
            if load <= rows[-1][0]:
                continue
            latencies_s = [self._latency_s(state, limit, max_rate, has_priorities) for limit in demand.limits]
            scale = max((s / limit.seconds for s, limit in zip(latencies_s, demand.limits, strict=True)), default=0)
            if demand.keeps_history(self._held, self._times.prompts):
                scale = max(scale, sessions * self._held / self._limits.cache_tokens)
            decoding_s = demand.long_output / self._times.tokens_per_step * state.tpot_s
            rows.append((load, scale, decoding_s + state.prefill_steps * state.prefill_step_s))
        loads, scales, responses_s = np.array(rows[1:]).T
        return self._ranks * loads, scales, responses_s

    def _latency_s(self, state: _State, limit: Limit, max_rate: float, has_priorities: bool) -> float:
        step_s, size = self._slow_step_s(state, limit), limit.prompt_tokens / self._prompt
        tpot_s, prompts_per_s = step_s / self._times.tokens_per_step, self._ranks * state.rate
        if limit.latency == "tpot":
            return tpot_s
        if limit.latency in DECODE_LATENCIES and self._prefills_first:
            stalled = 1 if limit.latency == "max_itl" else prompts_per_s * state.decode_step_s
            stall_s = size * state.prefill_steps * state.prefill_step_s
            return state.decode_step_s + (stall_s if stalled > 1 - limit.fraction else 0)
        if limit.latency in DECODE_LATENCIES:
            stalled = 1 if limit.latency == "max_itl" else prompts_per_s * state.prefill_steps * state.tpot_s
            return min(state.full_step_s, size * state.prefill_step_s) if stalled > 1 - limit.fraction else step_s
        wait_s = 0 if self._demand.is_closed_loop else self._wait_s(state, max_rate, limit.fraction)
        if self._ranks > 1:  # the steps that are already planned may have other ranks' prompts
            wait_s += self._limits.depth * min(prompts_per_s * state.prefill_step_s, 1) * state.prefill_step_s
        if has_priorities and limit.is_urgent:  # it waits only for the steps that are already planned
            wait_s = min(wait_s, self._limits.depth * state.full_step_s)
        ttft_s = wait_s + max(size * state.prefill_steps * state.prefill_step_s, state.decode_step_s)
        return self._ttft_stretch * ttft_s + (limit.latency == "e2e") * limit.output_tokens * tpot_s

    def _slow_step_s(self, state: _State, limit: Limit) -> float:
        """The mean step of a request which sees more prompts arrive than usual, in the time that they leave it."""
        spread = limit.deviations * math.sqrt(2 * self._times.prompts.variability)
        if self._ranks > 1:
            stall_s = state.tpot_s - state.decode_step_s
            return state.tpot_s + stall_s * spread / math.sqrt(self._ranks * max(state.batch, 1))
        rate = state.rate * (1 + spread / math.sqrt(max(state.batch, 1))) * (1 - 1 / self.slots)
        if self._prefills_first:  # the token budget does not cap a stall
            stalled = min(rate * state.prefill_steps * state.prefill_step_s, _MAX_STALLED)
            return max(state.decode_step_s / (1 - stalled), state.tpot_s)
        stalled = rate * state.prefill_steps * (state.prefill_step_s - state.decode_step_s)
        return max(min(state.decode_step_s / max(1 - stalled, 1e-9), state.full_step_s), state.tpot_s)

    def _wait_s(self, state: _State, max_rate: float, fraction: float) -> float:
        """Behind other prompts, as in one queue (Kingman), and for a place in the batch, as in many (Sakasegawa)."""
        prefilling, full = (min(share, 0.999) for share in (state.rate * state.prompt_s, state.rate / max_rate))
        occupied = min(state.batch / self.slots, 0.999)
        mean_s = state.prompt_s * prefilling / (1 - prefilling)
        mean_s += occupied ** (math.sqrt(2 * self.slots + 2) - 1) / (1 - full) / max_rate
        return mean_s * self._variability * -math.log(max(1 - fraction, 1e-4))
