"""What a replica can serve, by queueing arithmetic. It tells the search where to start, and what not to simulate.

A replica that holds a batch of B requests takes a step for every B output tokens, and some of those steps also carry a
prompt. The cost profile prices both kinds of step, which gives the time that a request takes of the replica, and so the
rate at which it holds that batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.machine import Machine
from cbench.harness.arrays import Floats
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import Settings
from cbench.harness.studies.plan.space import ReplicaType
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.slo import Slo

_SLACK = 0.95  # of the load, in the bound: for the sampling noise in the mean lengths
_BATCH_GROWTH, _SMALLEST_BATCH = 1.15, 0.02
_MAX_BURSTINESS = 9.0  # long pauses raise the variance of the gaps far more than they raise the waits
_MODELLED = {"token_budget", "max_seqs", "router", "policy"}  # a search over any other option has no bound


class Limit(NamedTuple):
    latency: str
    fraction: float  # of the requests, which must meet it
    seconds: float


class Demand:
    """The traffic, as one class that has the limits of all."""

    def __init__(self, levels: LoadLevels, schedule: Schedule) -> None:
        classes, streams, gaps = levels.workload.all_classes(), schedule.measured, np.diff(schedule.arrivals())
        self.prompts, self.outputs = (lengths.astype(float) for lengths in schedule.lengths())
        self.prefix_reuse = schedule_stats(schedule).prefix_reuse
        self.prefix_tokens = min(stream.prefix_tokens for stream in streams)
        self.is_closed_loop = levels.search == "concurrency"
        self.load = levels.declared_level * (1 if self.is_closed_loop else levels.turns)  # users, or requests a second
        self.think_s = sum(float(np.sum(s.think_s)) for s in streams if s.think_s is not None) / len(self.prompts)
        self.think_s += streams[0].user_think_s / levels.turns
        self.burstiness = min(float(gaps.var() / gaps.mean() ** 2), _MAX_BURSTINESS) if gaps.any() else 0.0
        self.limits = [limit for traffic in classes if traffic.slo for limit in _limits(traffic.slo)]
        is_cut_short = any(traffic.cancel or traffic.deadline for traffic in classes)
        # Where it is false, the work that a replica is given cannot be read from the schedule.
        self.is_fixed = not (is_cut_short or self.is_closed_loop or (levels.turns > 1 and not levels.is_stationary))
        self.is_steady = levels.is_stationary and not levels.period_s


def _limits(slo: Slo) -> Iterator[Limit]:
    yield from (Limit(name, slo.attainment, s) for name, s in slo.limits.items() if isinstance(s, float))
    for limit in slo.percentile_limits:
        if isinstance(limit.limit, float):
            yield Limit(limit.metric, limit.percentile / 100, limit.limit)


@dataclass(frozen=True)
class _State:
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

    def __init__(self, machine: Machine, demand: Demand) -> None:
        self._profile, self._limits, self._demand = machine.profile, machine.limits, demand
        prompts, outputs = demand.prompts, demand.outputs
        is_served = prompts + outputs <= self._limits.max_request_tokens
        self.serves_all = bool(is_served.all())
        computed = prompts * (1 - demand.prefix_reuse * machine.options.prefix_cache)
        self._prompt, self._output = max(float(computed.mean()), 1.0), float(outputs.mean())
        self._pairs = float(np.mean(computed * (prompts - computed / 2)))
        self._context = float(np.average(prompts + outputs / 2, weights=outputs))
        self._held = max(self._context - demand.prefix_tokens * machine.options.prefix_cache, 1.0)
        self._variability = (demand.burstiness + float(computed.var()) / self._prompt**2) / 2
        self._slots = max(min(self._limits.max_seqs, self._limits.token_budget, self._limits.kv_tokens / self._held), 1)
        self._computed = computed

    def states(self, *, packs_prompts: bool = False) -> list[_State]:
        """From an almost idle replica to a full one."""
        count = math.ceil(math.log(self._slots / _SMALLEST_BATCH, _BATCH_GROWTH))
        batches = np.geomspace(_SMALLEST_BATCH, self._slots, count).tolist()
        return [self._state(batch, packs_prompts=packs_prompts) for batch in batches]

    def _state(self, mean_batch: float, *, packs_prompts: bool) -> _State:
        batch, budget, prompt, decodes = max(mean_batch, 1), self._limits.token_budget, self._prompt, self._output - 1
        steps = max(self._output / batch, (prompt + decodes) / budget)
        decoding = decodes / max(steps - 1 / batch, 1e-9) * (1 - 1 / batch) if decodes else 0.0  # beside a prompt
        room = max(budget - min(decoding, decodes / steps), 1)
        prefill_steps = min(max(prompt / room, 0 if packs_prompts else 1), steps)
        prefill_step_s = self._step_s(min(decoding, decodes / steps), prompt / prefill_steps)
        decode_step_s, full_step_s = self._step_s(batch, 0), self._step_s(budget - room, room)
        request_s = prefill_steps * prefill_step_s + (steps - prefill_steps) * decode_step_s
        stall_s = (request_s / steps - decode_step_s) * (1 - 1 / batch)  # its own prompt does not stall a request
        return _State(
            batch=mean_batch,
            rate=min(mean_batch, 1) / request_s,
            tpot_s=decode_step_s + stall_s,
            decode_step_s=decode_step_s,
            prefill_step_s=prefill_step_s,
            prefill_steps=prefill_steps,
            full_step_s=full_step_s,
            prompt_s=full_step_s * prompt / room,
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
        for states in (self.states(), self.states(packs_prompts=True)):
            tpots_s, rates = np.maximum.accumulate([(state.tpot_s, state.rate) for state in states]).T
            within.append(np.interp(limit_s, tpots_s, rates, left=0))
            unlimited.append(rates[-1])
        return float(max(within) or max(unlimited))

    def curve(self) -> tuple[Floats, Floats, Floats]:
        """Rising loads, and at each the expected SLO scale and the time that a long response takes."""
        states, demand, rows = self.states(), self._demand, [(0.0, 0.0, 0.0)]
        max_rate = max(state.rate for state in states)
        prompts, outputs = ({}, {})
        for fraction in {0.95, *(limit.fraction for limit in demand.limits)}:
            prompts[fraction] = float(np.quantile(self._computed, fraction)) / self._prompt
            outputs[fraction] = float(np.quantile(demand.outputs, fraction))

        def latency_s(state: _State, name: str, fraction: float) -> float:
            tpot_s = self._slow_tpot_s(state, fraction)
            ttft_s = prompts[fraction] * state.prefill_steps * state.prefill_step_s
            ttft_s += 0 if demand.is_closed_loop else self._wait_s(state, max_rate, fraction)
            is_stalled = name == "max_itl" or state.rate * state.prefill_steps * state.tpot_s > 1 - fraction
            gap_s = min(state.full_step_s, prompts[fraction] * state.prefill_step_s) if is_stalled else tpot_s
            return {"ttft": ttft_s, "tpot": tpot_s, "e2e": ttft_s + outputs[fraction] * tpot_s}.get(name, gap_s)

        for state in states:
            sessions = state.batch + state.rate * demand.think_s
            load = sessions if demand.is_closed_loop else state.rate
            scale = max(latency_s(state, name, fraction) / seconds for name, fraction, seconds in demand.limits)
            if demand.prefix_reuse and not demand.is_closed_loop:  # a session that is evicted has to start over
                scale = max(scale, sessions * self._held / self._limits.kv_tokens * (self._held > 4 * self._prompt))
            if load > rows[-1][0]:
                rows.append((load, scale, outputs[0.95] * state.tpot_s + state.prefill_steps * state.prefill_step_s))
        loads, scales, responses_s = np.array(rows[1:]).T
        return loads, scales, responses_s

    def _slow_tpot_s(self, state: _State, fraction: float) -> float:
        """That of a request which sees more prompts arrive than usual, as a share of the time that they leave it."""
        spread = NormalDist().inv_cdf(min(max(fraction, 0.5), 0.999)) * math.sqrt(2 * self._variability)
        rate = state.rate * (1 + spread / math.sqrt(max(state.batch, 1))) * (1 - 1 / self._slots)
        stalled = rate * state.prefill_steps * (state.prefill_step_s - state.decode_step_s)
        return max(min(state.decode_step_s / max(1 - stalled, 1e-9), state.full_step_s), state.tpot_s)

    def _wait_s(self, state: _State, max_rate: float, fraction: float) -> float:
        """Behind other prompts, as in one queue (Kingman), and for a place in the batch, as in many (Sakasegawa)."""
        prefilling, full = (min(share, 0.999) for share in (state.rate * state.prompt_s, state.rate / max_rate))
        occupied = min(state.batch / self._slots, 0.999)
        mean_s = state.prompt_s * prefilling / (1 - prefilling)
        mean_s += occupied ** (math.sqrt(2 * self._slots + 2) - 1) / (1 - full) / max_rate
        return mean_s * self._variability * -math.log(max(1 - fraction, 1e-4))


class Estimate:
    """For one type of replica, under each token budget that it may have."""

    def __init__(self, kind: ReplicaType, demand: Demand) -> None:
        self._kind, self._demand = kind, demand
        budgets = [{"token_budget": tokens} for tokens in kind.choices.get("token_budget", [])] or [{}]
        self._settings = [kind.start | budget for budget in budgets if kind.fits(kind.start | budget)] or [kind.start]
        self._replicas = [_Replica(kind.machine(settings), demand) for settings in self._settings]

    @cached_property
    def _curves(self) -> list[tuple[Floats, Floats, Floats]]:
        return [replica.curve() for replica in self._replicas]

    @cached_property
    def _bounds(self) -> dict[object, int]:
        """By token budget. The batch may be as large as any setting allows."""
        kind, demand, options = self._kind, self._demand, self._kind.machine(self._kind.start).options
        sheds_work = options.speculate or options.max_queue is not None or options.on_full == "reject"
        if sheds_work or not demand.is_fixed or not kind.choices.keys() <= _MODELLED:
            return {}
        bounds, largest = dict[object, int](), kind.largest("max_seqs").get("max_seqs")
        for settings in self._settings:
            machine = kind.machine(settings)
            limits = replace(machine.limits, max_seqs=int(str(largest or machine.limits.max_seqs)))
            replica = _Replica(replace(machine, limits=limits), demand)
            count = math.ceil(_SLACK * demand.load / replica.best_rate()) if replica.serves_all else 1
            bounds[settings.get("token_budget")] = count
        return bounds

    @property
    def min_replicas(self) -> int:
        """It assumes even arrivals and an unlimited prefix cache, so no setting should do with fewer."""
        return min(self._bounds.values(), default=1)

    def allows(self, settings: Settings, replicas: int) -> bool:
        return self._bounds.get(settings.get("token_budget"), 1) <= replicas

    @cached_property
    def replicas(self) -> int | None:
        """How many it expects to be needed; None if it expects no number to meet the SLO."""
        most = max(loads[scales <= 1].max(initial=0) for loads, scales, _ in self._curves)
        return max(math.ceil(self._demand.load / most), self.min_replicas) if most else None

    def settings(self, replicas: int, load: float = 1.0) -> Settings:
        """Those that it expects to do best. The server's own stay where others gain nothing."""
        share, start = load * self._demand.load / replicas, self._kind.start

        def rank(index: int) -> tuple[float, float, bool]:
            loads, scales, _ = self._curves[index]
            overload, scale = max(share / loads[-1], 1), np.interp(share, loads, scales)
            return round(overload, 2), round(math.log(max(scale, 1e-9)), 2), self._settings[index] != start

        return self._settings[min(range(len(self._settings)), key=rank)]

    @cached_property
    def response_s(self) -> float:
        """How long a long response takes in a fleet that is just large enough."""
        times_s = [responses_s[scales <= 1].max(initial=0) for _, scales, responses_s in self._curves]
        best = self._settings.index(self.settings(self.replicas or self.min_replicas))
        return float(times_s[best] or self._curves[best][2][0])
