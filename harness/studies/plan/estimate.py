"""What a replica can serve, by queueing arithmetic. It tells the search where to start, and what not to simulate.

A replica that holds a batch of B requests takes a step for every B output tokens, and some of those steps also carry a
prompt. The cost profile prices both kinds of step, which gives the time that a request takes of the replica, and so the
rate at which it holds that batch.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.machine import Machine
from cbench.harness.arrays import Floats
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import DECODE_LATENCIES, Settings, with_implied_priorities
from cbench.harness.studies.plan.replica_type import ReplicaType
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.workload import TrafficClass

_SLACK = 0.95  # of the load, in the bound: for the sampling noise in the mean lengths
_BATCH_GROWTH = 1.2
_BUSY_SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)  # of the time, below a batch of one
_AS_GOOD = 1.05  # arithmetic cannot tell SLO scales apart that differ by less
_COSTLY_HISTORY = 4  # times a turn's own prompt: a cache that evicts such sessions between their turns is overloaded
_MAX_BURSTINESS = 9.0  # long pauses raise the variance of the gaps far more than they raise the waits
_MAX_STALLED = 0.9  # of the time: beyond it, the spread of the arrivals no longer says how long a stall lasts
_CONTEXT_QUANTILES = 16
_BATCH_ROOM = 1.5  # times the mean requests that the cache holds: a batch of shorter ones is larger
_MIN_CACHE_GAIN = 1.03  # for a smaller --max-seqs to be worth leaving the server's own
_MODELLED = {"token_budget", "max_seqs", "router", "policy"}  # a search over any other option has no bound


class Limit(NamedTuple):
    latency: str
    fraction: float  # of the class's requests, which must meet it
    seconds: float
    prompt_tokens: float  # the class's lengths at that fraction, less what the prefix cache has
    output_tokens: float
    is_urgent: bool  # the priority policy would let its class go first


class Demand:
    """The traffic, as one class that has the limits of all."""

    def __init__(self, levels: LoadLevels, schedule: Schedule) -> None:
        classes, streams, gaps = levels.workload.all_classes(), schedule.measured, np.diff(schedule.arrivals())
        self.prompts, self.outputs = (lengths.astype(float) for lengths in schedule.lengths())
        self.long_output = float(np.percentile(self.outputs, 95))
        self.prefix_reuse = schedule_stats(schedule).prefix_reuse
        reused = self.prefix_reuse * float(self.prompts.mean())
        self.shared_tokens = max(reused if stream.blocks else stream.prefix_tokens for stream in streams)
        # The lengths of the sequences in a step, in which each request is once for each of its output tokens.
        contexts, shares = self.prompts + self.outputs / 2, self.outputs / self.outputs.sum()
        self.mean_context, order = float(contexts @ shares), np.argsort(contexts)
        groups = np.array_split(order, min(_CONTEXT_QUANTILES, len(order)))
        self._contexts = [(float(np.average(contexts[g], weights=shares[g])), float(shares[g].sum())) for g in groups]
        self.is_closed_loop = levels.search == "concurrency"
        self.load = levels.declared_level * (1 if self.is_closed_loop else levels.turns)  # users, or requests a second
        self.think_s = sum(float(np.sum(s.think_s)) for s in streams if s.think_s is not None) / len(self.prompts)
        self.think_s += streams[0].user_think_s / levels.turns
        self.burstiness = min(float(gaps.var() / gaps.mean() ** 2), _MAX_BURSTINESS) if gaps.any() else 0.0
        self.limits = list(self._limits(with_implied_priorities(levels.workload).all_classes(), streams))
        is_cut_short = any(traffic.cancel or traffic.deadline for traffic in classes)
        # Where it is false, the work that a replica is given cannot be read from the schedule.
        self.is_fixed = not (is_cut_short or self.is_closed_loop or (levels.turns > 1 and not levels.is_stationary))
        self.is_steady = levels.is_stationary and not levels.period_s

    def held_tokens(self, machine: Machine) -> float:
        """What a running request holds of the cache on average, beside a prefix that it shares."""
        shared, limits = self.shared_tokens * machine.options.prefix_cache, machine.limits
        unshared = max(1 - shared / self.mean_context, 0)
        return max(sum(share * limits.held_tokens(tokens * unshared) for tokens, share in self._contexts), 1.0)

    def _limits(self, classes: list[TrafficClass], streams: list[RequestStream]) -> Iterator[Limit]:
        by_name, last = {s.name: s for s in streams if s.sessions}, max(c.priority or 0 for c in classes)
        for traffic in classes:
            if (slo := traffic.slo) and (stream := by_name.get(traffic.name)):
                limits = [(name, slo.attainment, seconds) for name, seconds in slo.limits.items()]
                limits += [(limit.metric, limit.percentile / 100, limit.limit) for limit in slo.percentile_limits]
                lengths = [stream.total_prompt_tokens() * (1 - self.prefix_reuse), stream.output_tokens]
                for name, fraction, seconds in limits:
                    assert isinstance(seconds, float)
                    prompt, output = np.quantile(lengths, fraction, axis=1).tolist()
                    yield Limit(name, fraction, seconds, prompt, output, (traffic.priority or 0) < last)


class _State(NamedTuple):
    """A replica that always holds the same batch."""

    batch: float
    rate: float  # of requests
    tpot_s: float
    decode_step_s: float
    prefill_step_s: float
    prefill_steps: float  # for each request
    full_step_s: float  # one that uses the whole token budget
    prompt_s: float  # what a prompt takes of such steps


class _Replica:
    """One machine under the traffic's mean request."""

    def __init__(self, machine: Machine, demand: Demand, ttft_stretch: float = 1.0) -> None:
        self._profile, self._limits, self._demand = machine.profile, machine.limits, demand
        self._ttft_stretch, self._prefills_first = ttft_stretch, machine.options.prefill == "first"
        prompts, outputs = demand.prompts, demand.outputs
        is_served = prompts + outputs <= self._limits.max_request_tokens
        self.serves_all = bool(is_served.all())
        computed = prompts * (1 - demand.prefix_reuse * machine.options.prefix_cache)
        self._prompt, self._output = max(float(computed.mean()), 1.0), float(outputs.mean())
        self._pairs = float(np.mean(computed * (prompts - computed / 2)))
        self._context, self._held = demand.mean_context, demand.held_tokens(machine)
        self._variability = (demand.burstiness + float(computed.var()) / self._prompt**2) / 2
        self.slots = max(min(self._limits.max_seqs, self._limits.token_budget, self._limits.kv_tokens / self._held), 1)

    @cached_property
    def _states(self) -> list[_State]:
        """From one request at a time to a full batch."""
        count = math.ceil(math.log(self.slots, _BATCH_GROWTH)) + 1
        return [self._state(batch) for batch in np.geomspace(1, self.slots, count).tolist()]

    def _state(self, batch: float, *, packs_prompts: bool = False) -> _State:
        budget, prompt, decodes = self._limits.token_budget, self._prompt, self._output - 1
        steps = max(self._output / batch, (prompt + decodes) / budget)
        decoding = min(decodes / steps, batch - 1)  # beside a prompt
        room = max(budget - decoding, 1)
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

    def _with_prefills_first(self, state: _State) -> _State:
        """Prompts then run in steps of their own, and every decode waits until they are done."""
        budget, decodes = self._limits.token_budget, max(self._output - 1, 1)
        prefill_steps = max(self._prompt / budget, 1)
        prefill_step_s, full_step_s = self._step_s(0, self._prompt / prefill_steps), self._step_s(0, budget)
        prefill_s = prefill_steps * prefill_step_s
        return state._replace(
            rate=1 / (prefill_s + (self._output - 1) / state.batch * state.decode_step_s),
            tpot_s=state.decode_step_s + prefill_s * (state.batch - 1) / decodes,
            prefill_step_s=prefill_step_s,
            prefill_steps=prefill_steps,
            full_step_s=full_step_s,
            prompt_s=full_step_s * self._prompt / budget,
        )

    def _step_s(self, decoding: float, prefill_tokens: float) -> float:
        prompts = prefill_tokens / self._prompt
        means: dict[str, Any] = {
            "sequences": decoding + prompts,
            "samples": decoding + prompts,
            "decode_tokens": decoding,
            "prefill_tokens": prefill_tokens,
            "context_tokens": decoding * self._context,
            "attention_pairs": prompts * self._pairs,
        }
        device_s, host_s = self._profile.device_s(step := Step(**means)), self._profile.host_s(step)
        return max(device_s, host_s) if self._limits.depth > 1 else device_s + host_s

    def best_rate(self) -> float:
        """With perfectly even arrivals. Where no batch meets the limit on TPOT, a simulation has to say so."""
        demand, within, unlimited = self._demand, [], []
        # Most of the time then has steps within the limit, so the mean step can exceed it only by a little.
        limits_s = [limit.seconds / max(limit.fraction, 1e-9) for limit in demand.limits if limit.latency == "tpot"]
        limit_s = min(limits_s if demand.is_steady and demand.outputs.min() > 1 else [], default=math.inf)
        for states in (self._states, [self._state(state.batch, packs_prompts=True) for state in self._states]):
            tpots_s, rates = np.maximum.accumulate([(state.tpot_s, state.rate) for state in states]).T
            within.append(np.interp(limit_s, tpots_s, rates, left=0))
            unlimited.append(rates[-1])
        return float(max(within) or max(unlimited))

    def curve(self, *, has_priorities: bool) -> tuple[Floats, Floats, Floats]:
        """Rising loads, and at each the expected SLO scale and the time that a long response takes."""
        states = [*map(self._with_prefills_first, self._states)] if self._prefills_first else self._states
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
            if demand.think_s and self._held > _COSTLY_HISTORY * self._prompt:
                scale = max(scale, sessions * self._held / self._limits.kv_tokens)
            rows.append((load, scale, demand.long_output * state.tpot_s + state.prefill_steps * state.prefill_step_s))
        loads, scales, responses_s = np.array(rows[1:]).T
        return loads, scales, responses_s

    def _latency_s(self, state: _State, limit: Limit, max_rate: float, has_priorities: bool) -> float:
        tpot_s, size = self._slow_tpot_s(state, limit.fraction), limit.prompt_tokens / self._prompt
        if limit.latency == "tpot":
            return tpot_s
        if limit.latency in DECODE_LATENCIES and self._prefills_first:
            stalled = 1 if limit.latency == "max_itl" else state.rate * state.decode_step_s
            stall_s = size * state.prefill_steps * state.prefill_step_s
            return state.decode_step_s + (stall_s if stalled > 1 - limit.fraction else 0)
        if limit.latency in DECODE_LATENCIES:
            stalled = 1 if limit.latency == "max_itl" else state.rate * state.prefill_steps * state.tpot_s
            return min(state.full_step_s, size * state.prefill_step_s) if stalled > 1 - limit.fraction else tpot_s
        wait_s = 0 if self._demand.is_closed_loop else self._wait_s(state, max_rate, limit.fraction)
        if has_priorities and limit.is_urgent:  # it waits only for the steps that are already planned
            wait_s = min(wait_s, self._limits.depth * state.full_step_s)
        ttft_s = wait_s + max(size * state.prefill_steps * state.prefill_step_s, state.decode_step_s)
        return self._ttft_stretch * ttft_s + (limit.latency == "e2e") * limit.output_tokens * tpot_s

    def _slow_tpot_s(self, state: _State, fraction: float) -> float:
        """That of a request which sees more prompts arrive than usual, as a share of the time that they leave it."""
        spread = NormalDist().inv_cdf(min(max(fraction, 0.5), 0.999)) * math.sqrt(2 * self._variability)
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


class Estimate:
    """For one type of replica, under each token budget that it may have, with and without priorities."""

    def __init__(self, kind: ReplicaType, demand: Demand) -> None:
        self.kind, self.demand = kind, demand
        self._options: list[tuple[Settings, Floats, Floats, Floats]] = []  # each with its curve
        bounds = []
        policies = [{}, {"policy": "priority"}] if "priority" in kind.choices.get("policy", []) else [{}]
        for lean in filter(kind.fits, reversed([*kind.leanest()])):
            settings = self.with_best_batch(lean)
            machine = kind.slowed(self._machine(settings))
            replica = _Replica(machine, demand, kind.ttft_stretch)
            bounds.append(min(self._bound(machine), self._bound(self._with_largest_batch(lean))))
            for policy in policies:
                has_priorities = policy.get("policy", machine.options.policy) == "priority"
                self._options.append((settings | policy, *replica.curve(has_priorities=has_priorities)))
        # It assumes even arrivals and an unlimited prefix cache, so no setting should do with fewer.
        self.min_replicas = max(math.ceil(min(bounds, default=1)), 1)
        most = max((loads[scales <= 1].max(initial=0) for _, loads, scales, _ in self._options), default=0)
        # How many it expects to be needed; None if it expects no number to meet the SLO.
        self.replicas = max(math.ceil(demand.load / most), self.min_replicas) if most else None

    def _machine(self, settings: Settings) -> Machine:
        machine = self.kind.fit(settings).machine
        assert machine
        return machine

    def with_best_batch(self, settings: Settings) -> Settings:
        """The server's own --max-seqs, unless a smaller one lets it start, or gives the cache memory that it needs."""
        kind = self.kind
        if "max_seqs" not in kind.choices:
            return settings
        limits = [int(str(value)) for value in kind.choices["max_seqs"]]
        sizes = [settings | {"max_seqs": limit} for limit in limits]
        if not kind.fits(sizes[0]):
            return settings
        lean, usual = self._machine(sizes[0]), kind.choices["max_seqs"].index(kind.start["max_seqs"])
        if kind.fits(sizes[usual]):
            if lean.limits.kv_tokens < _MIN_CACHE_GAIN * self._machine(sizes[usual]).limits.kv_tokens:
                return sizes[usual]
        else:
            usual = bisect_left(sizes, True, hi=usual, key=lambda size: not kind.fits(size)) - 1
        held = self.demand.held_tokens(lean)

        def has_room(size: Settings) -> bool:
            return int(str(size["max_seqs"])) >= _BATCH_ROOM * self._machine(size).limits.kv_tokens / held

        return sizes[bisect_left(sizes, True, hi=usual, key=has_room) if has_room(sizes[usual]) else usual]

    def _with_largest_batch(self, lean: Settings) -> Machine:
        """Better than any real one: it keeps the cache that the smallest batch leaves."""
        machine = self.kind.slowed(self._machine(lean))
        largest = int(str(self.kind.choices.get("max_seqs", [machine.limits.max_seqs])[-1]))
        return replace(machine, limits=replace(machine.limits, max_seqs=largest))

    def _bound(self, machine: Machine) -> float:
        """The replicas that the load would keep full; 0 where arithmetic cannot say."""
        options, replica = machine.options, _Replica(machine, self.demand)
        sheds_work = options.speculate or options.max_queue is not None or options.on_full == "reject"
        if sheds_work or not (self.demand.is_fixed and replica.serves_all and self.kind.choices.keys() <= _MODELLED):
            return 0.0
        return _SLACK * self.demand.load / replica.best_rate()

    def fewest_replicas(self, settings: Settings) -> float:
        return self._bound(self.kind.slowed(self._machine(settings)))

    def settings(self, replicas: int) -> Settings:
        """Of those that it expects to do about best, the nearest to the server's own."""
        share, start = self.demand.load / replicas, self.kind.start
        expected = [
            (max(share / loads[-1], 1), float(np.interp(share, loads, scales)), settings)
            for settings, loads, scales, _ in self._options
        ]
        overload, scale, _ = min(expected, key=lambda option: option[:2], default=(1, 0, start))

        def distance(settings: Settings) -> tuple[bool, float]:
            budgets = [float(str(each.get("token_budget", 1))) for each in (settings, start)]
            return settings.get("policy") != start.get("policy"), abs(math.log(budgets[0] / budgets[1]))

        # A session that misses the prefix cache has a far longer prompt than is priced here, and needs large steps.
        enough = max(_AS_GOOD * scale, 1.0 if self.demand.think_s and self.demand.prefix_reuse else 0.0)
        close = [option[2] for option in expected if option[0] == overload and option[1] <= enough]
        return min(close, key=distance, default=start)

    def response_s(self, replicas: int) -> float:
        """How long a long response takes in such a fleet, or in one that just meets the SLO if that is larger."""
        chosen = self.settings(replicas)
        for settings, loads, scales, responses_s in self._options:
            if settings == chosen:
                share = min(self.demand.load / replicas, loads[scales <= 1].max(initial=0) or math.inf)
                return float(np.interp(share, loads, responses_s))
        return 0.0
