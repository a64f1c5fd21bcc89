"""What arithmetic expects of a type of replica. It tells the search where to start, and what not to simulate."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cbench.engine.core.config import OFFLOAD_OPTIONS
from cbench.engine.sim.machine import Machine
from cbench.harness.arrays import Floats
from cbench.harness.search.space import Settings
from cbench.harness.studies.plan.demand import Demand
from cbench.harness.studies.plan.replica_model import ReplicaModel
from cbench.harness.studies.plan.replica_type import ReplicaType, Size

_SLACK = 0.95  # of the load, in the bound: for the sampling noise in the mean lengths
HOPE = 1.15  # times the load that arithmetic expects a fleet to serve, up to which it may still pass
BATCH_ROOM = 1.5  # times the mean requests that the cache holds: a batch of shorter ones is larger
_AS_GOOD = 1.05  # arithmetic cannot tell SLO scales apart that differ by less
_MIN_CACHE_GAIN = 1.03  # for a smaller --max-seqs to be worth leaving the server's own
# A search over any other option has no bound.
_MODELLED = {"token_budget", "max_seqs", "router", "policy", *OFFLOAD_OPTIONS}


class Estimate(ABC):
    kind: ReplicaType
    demand: Demand
    fewest: Size  # no setting should do with less
    expected: Size | None  # None if it expects no fleet to meet the SLO

    @abstractmethod
    def sizes(self, replicas: Sequence[int], prefill_replicas: Sequence[int]) -> Iterator[Size]:
        """The fleets to choose among, from the smallest up, with these numbers of replicas."""

    @abstractmethod
    def could_pass(self, size: Size) -> bool:
        """Whether such a fleet is worth a first run."""

    @abstractmethod
    def settings(self, size: Size) -> Settings: ...

    @abstractmethod
    def response_s(self, size: Size) -> float:
        """How long a long response takes in such a fleet, or in one that just meets the SLO if that is larger."""

    @abstractmethod
    def slowed(self, tpot_factor: float, ttft_factor: float) -> "Estimate": ...

    def with_best_batch(self, settings: Settings) -> Settings:
        return settings

    def fewest_replicas(self, settings: Settings) -> float:
        """Those that the load would keep full under these settings; 0 where arithmetic cannot say."""
        return 0.0


class AggregatedEstimate(Estimate):
    """For one type of replica, under each token budget that it may have, with and without priorities."""

    def __init__(self, kind: ReplicaType, demand: Demand) -> None:
        self.kind, self.demand = kind, demand
        self._options: list[tuple[Settings, Floats, Floats, Floats]] = []  # each with its curve
        bounds = []
        policies = [{}, {"policy": "priority"}] if "priority" in kind.choices.get("policy", []) else [{}]
        for lean in filter(kind.fits, reversed([*kind.leanest()])):
            settings = self.with_best_batch(lean)
            machine = kind.slowed(self._machine(settings))
            replica = ReplicaModel(machine, demand, kind.ttft_stretch)
            bounds.append(min(self._bound(machine), self._bound(self._with_largest_batch(lean))))
            for policy in policies:
                has_priorities = policy.get("policy", machine.options.policy) == "priority"
                self._options.append((settings | policy, *replica.curve(has_priorities=has_priorities)))
        # It assumes even arrivals and an unlimited prefix cache, so no setting should do with fewer.
        self.fewest = Size(max(math.ceil(min(bounds, default=1)), 1))
        most = max((loads[scales <= 1].max(initial=0) for _, loads, scales, _ in self._options), default=0)
        self._need = demand.load / most if most else math.inf
        self.expected = max(Size(math.ceil(self._need)), self.fewest) if most else None

    def sizes(self, replicas: Sequence[int], prefill_replicas: Sequence[int]) -> Iterator[Size]:
        return (Size(count) for count in replicas if count >= self.fewest.replicas)

    def could_pass(self, size: Size) -> bool:
        """Plain replicas are few and quick to simulate, so only the bound rules them out."""
        return not self.kind.is_wide or self._need <= HOPE * size.replicas

    def slowed(self, tpot_factor: float, ttft_factor: float) -> Estimate:
        return AggregatedEstimate(replace(self.kind, tpot_factor=tpot_factor, ttft_factor=ttft_factor), self.demand)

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
            return int(str(size["max_seqs"])) >= BATCH_ROOM * self._machine(size).limits.kv_tokens / held

        return sizes[bisect_left(sizes, True, hi=usual, key=has_room) if has_room(sizes[usual]) else usual]

    def _with_largest_batch(self, lean: Settings) -> Machine:
        """Better than any real one: it keeps the cache that the smallest batch leaves."""
        machine = self.kind.slowed(self._machine(lean))
        largest = int(str(self.kind.choices.get("max_seqs", [machine.limits.max_seqs])[-1]))
        return replace(machine, limits=replace(machine.limits, max_seqs=largest))

    def _bound(self, machine: Machine) -> float:
        if not (self.demand.is_all_served(machine) and self.kind.choices.keys() <= _MODELLED):
            return 0.0
        return _SLACK * self.demand.load / ReplicaModel(machine, self.demand).best_rate()

    def fewest_replicas(self, settings: Settings) -> float:
        return self._bound(self.kind.slowed(self._machine(settings)))

    def settings(self, size: Size) -> Settings:
        """Of those that it expects to do about best, the nearest to the server's own."""
        share, start = self.demand.load / size.replicas, self.kind.start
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

    def response_s(self, size: Size) -> float:
        chosen = self.settings(size)
        for settings, loads, scales, responses_s in self._options:
            if settings == chosen:
                share = min(self.demand.load / size.replicas, loads[scales <= 1].max(initial=0) or math.inf)
                return float(np.interp(share, loads, responses_s))
        return 0.0
