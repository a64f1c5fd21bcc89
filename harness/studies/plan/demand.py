"""The traffic that a plan must serve, in the few numbers that its arithmetic needs."""

from collections.abc import Iterator
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cbench.engine.sim.machine import Machine
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.space import with_implied_priorities
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.stats import new_tokens, schedule_stats
from cbench.harness.workload.spec.workload import TrafficClass

_MAX_BURSTINESS = 9.0  # long pauses raise the variance of the gaps far more than they raise the waits
_CONTEXT_QUANTILES = 16
_MIN_OFFLOADED_REUSE = 0.25  # of the prompt tokens; with less, even losing all of it costs little
_COSTLY_HISTORY = 4  # times a turn's own prompt: a cache that evicts such sessions between their turns is overloaded


class Limit(NamedTuple):
    latency: str
    fraction: float  # of the class's requests, which must meet it
    seconds: float
    prompt_tokens: float  # the class's lengths at that fraction, less what the prefix cache has
    output_tokens: float
    is_urgent: bool  # the priority policy would let its class go first

    @property
    def deviations(self) -> float:
        """How far above the mean a normal distribution has that fraction below it."""
        return NormalDist().inv_cdf(min(max(self.fraction, 0.5), 0.999))


class Prompts(NamedTuple):
    """What a server must compute of them, beside what its prefix cache has."""

    tokens: float
    attention_pairs: float
    variability: float  # of their arrivals and their sizes together, as in Kingman's formula


class Demand:
    """The traffic, as one class that has the limits of all."""

    def __init__(self, levels: LoadLevels, schedule: Schedule) -> None:
        classes, streams, gaps = levels.workload.all_classes(), schedule.measured, np.diff(schedule.arrivals())
        self.prompts, self.outputs = (lengths.astype(float) for lengths in schedule.lengths())
        self.long_output = float(np.percentile(self.outputs, 95))
        self.prefix_reuse = schedule_stats(schedule).prefix_reuse
        # An agent's turn mostly adds little, and now and then has to be computed whole.
        self._new = {
            s.name: new_tokens(s) if s.tree or s.segments else s.total_prompt_tokens() * (1 - self.prefix_reuse)
            for s in streams
        }
        reused = self.prefix_reuse * float(self.prompts.mean())
        self.shared_tokens = max(reused if stream.blocks else stream.prefix_tokens for stream in streams)
        self.history_tokens = max(reused - max(stream.prefix_tokens for stream in streams), 0)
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
        self._computed = cache(self._compute)
        self.has_long_histories = self.keeps_history(self.mean_context, self._computed(True))
        self.may_gain_from_offload = self.prefix_reuse > _MIN_OFFLOADED_REUSE
        self.is_steady = levels.is_stationary and not levels.period_s

    def computed(self, machine: Machine) -> Prompts:
        return self._computed(machine.options.prefix_cache)

    def _compute(self, has_cache: bool) -> Prompts:
        computed = np.concatenate([*self._new.values()]).astype(float) if has_cache else self.prompts
        mean, pairs = max(float(computed.mean()), 1.0), float(np.mean(computed * (self.prompts - computed / 2)))
        return Prompts(mean, pairs, (self.burstiness + float(computed.var()) / mean**2) / 2)

    def keeps_history(self, held_tokens: float, prompts: Prompts) -> bool:
        """Whether the cache must also hold the sessions that are between two turns."""
        return self.think_s > 0 and held_tokens > _COSTLY_HISTORY * prompts.tokens

    def is_all_served(self, machine: Machine) -> bool:
        """Only then is a server's work known: none of it is shed, and no text decides how many steps it takes."""
        options = machine.options
        sheds_work = options.max_queue is not None or options.on_full == "reject"
        fits = bool((self.prompts + self.outputs <= machine.limits.max_request_tokens).all())
        return self.is_fixed and fits and not sheds_work and options.speculate == options.assumed_drafts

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
                lengths = [self._new[stream.name], stream.output_tokens]
                for name, fraction, seconds in limits:
                    assert isinstance(seconds, float)
                    prompt, output = np.quantile(lengths, fraction, axis=1).tolist()
                    if name == "first_answer":  # it is the E2E of the reasoning
                        name, output = "e2e" if traffic.reasoning else "ttft", output * (traffic.reasoning or 1)
                    yield Limit(name, fraction, seconds, prompt, output, (traffic.priority or 0) < last)
