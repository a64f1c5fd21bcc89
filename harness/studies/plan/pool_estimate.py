"""What arithmetic expects of a prefill pool and a decode pool. Each is sized alone, and their rates are matched."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cbench.engine.sim.machine import Machine
from cbench.harness.arrays import Floats
from cbench.harness.search.space import Settings
from cbench.harness.studies.plan.demand import Demand, Limit
from cbench.harness.studies.plan.estimate import BATCH_ROOM, HOPE, Estimate
from cbench.harness.studies.plan.fleets import NEAR_CAPACITY
from cbench.harness.studies.plan.replica_model import StepTimes
from cbench.harness.studies.plan.replica_type import ReplicaType, Size

_BATCHES, _UTILIZATIONS = 100, np.linspace(0.02, 0.995, 100)  # at which each pool is worked out
_MIN_DECODE_BUDGET = 256  # a preempted request is recomputed in steps of this size
_MIN_PREFILL_BUDGET, _FEW_PROMPTS = 2048, 64
_AS_GOOD = 1.03  # in replicas, for the server's own budget to be kept
_USUAL_TTFT = 3  # times that of an idle pool, in a limit on the whole request


class PoolNeed(NamedTuple):
    """Of one type of replica in one pool."""

    kind: ReplicaType
    settings: Settings
    full: float  # the replicas that the load would keep full
    replicas: float  # that meet the SLO; infinite if none do
    latency_s: float  # the time that a long request spends there
    rate: float  # of requests, which in a closed loop the decode pool decides

    @property
    def wanted(self) -> float:
        return self.replicas if self.replicas < math.inf else self.full

    @property
    def fewest(self) -> float:
        """Near capacity it takes long runs to show a miss, so there arithmetic is believed."""
        return min(self.wanted, self.full / NEAR_CAPACITY)

    def rank(self, hope: float = 1.0) -> tuple[bool, float, float]:
        """Lower is better: by the cost of whole replicas, and then by how much of them is used."""
        cost = self.kind.cost(Size(1))
        return self.replicas == math.inf, cost * math.ceil(max(self.wanted / hope, self.fewest)), cost * self.wanted


def _machine(kind: ReplicaType, settings: Settings) -> Machine:
    machine = kind.fit(settings).machine
    assert machine
    return kind.slowed(machine)


def _values(kind: ReplicaType, name: str, least: float) -> list[Settings]:
    """Its choices from the first that reaches `least`. One that the user fixed has none."""
    values = [int(str(value)) for value in kind.choices.get(name, [])]
    return [{name: value} for value in [value for value in values if value >= least] or values[-1:]] or [{}]


def decode_need(kind: ReplicaType, demand: Demand, ttft_s: float) -> PoolNeed | None:
    """Its --max-seqs leaves room above the batch that the SLO and the cache allow. None if it cannot start."""

    def with_budget(batch: Settings) -> Settings | None:
        tokens = int(str((kind.fixed | batch)["max_seqs"])) * (1 + int(str(kind.fixed.get("speculate", 0))))
        budgets = _values(kind, "token_budget", max(tokens, _MIN_DECODE_BUDGET))
        return next(filter(kind.fits, (kind.start | batch | budget for budget in budgets)), None)

    batches = _values(kind, "max_seqs", 1)
    if (lean := with_budget(batches[0])) is None:
        return None
    machine = _machine(kind, lean)
    largest = int(str(batches[-1].get("max_seqs", machine.limits.max_seqs)))
    useful = _decoding(kind, lean, demand, ttft_s, largest)[1]
    wanted = batches.index(_values(kind, "max_seqs", BATCH_ROOM * useful)[0])
    settings = next(filter(None, map(with_budget, reversed(batches[: wanted + 1]))))
    return _decoding(kind, settings, demand, ttft_s, _machine(kind, settings).limits.max_seqs)[0]


def _decoding(
    kind: ReplicaType, settings: Settings, demand: Demand, ttft_s: float, max_seqs: int
) -> tuple[PoolNeed, float]:
    """With a rank's largest batch within the SLO. A limit must hold while more requests than usual are in the pool."""
    machine = _machine(kind, settings)
    times, slots = StepTimes(machine, demand), min(max_seqs, machine.limits.kv_tokens / demand.held_tokens(machine))
    batches = np.geomspace(1, max(slots, 1), _BATCHES)
    steps_s = np.array([times.step_s(batch, 0) for batch in batches.tolist()])
    decoding_s = np.maximum(times.decode_steps * steps_s, 1e-9)
    rates = demand.load / (demand.think_s + ttft_s + decoding_s if demand.is_closed_loop else np.ones(_BATCHES))
    full = rates * decoding_s / (times.ranks * batches)
    deviations = max((limit.deviations for limit in demand.limits), default=0) * (not demand.is_closed_loop)
    replicas = full * (1 + deviations * np.sqrt(demand.burstiness / np.maximum(rates * decoding_s, 1)))
    for limit in demand.limits:
        tpots_s = steps_s / times.tokens_per_step
        latencies_s = {
            "tpot": tpots_s,
            "itl": steps_s,
            "max_itl": steps_s,
            "e2e": ttft_s + limit.output_tokens * tpots_s,
        }
        replicas[latencies_s.get(limit.latency, 0 * steps_s) > limit.seconds] = math.inf
    best = int(replicas.argmin())
    response_s = demand.long_output / times.tokens_per_step * steps_s[best]
    return PoolNeed(kind, settings, full.min(), replicas[best], response_s, rates[best]), batches[best]


def prefill_need(kind: ReplicaType, demand: Demand, rate: float) -> PoolNeed | None:
    """Under the token budget that takes the fewest replicas, or else the nearest to the server's own."""
    needs, batches = [], [{}, _values(kind, "max_seqs", _FEW_PROMPTS)[0]]
    for budget in _values(kind, "token_budget", _MIN_PREFILL_BUDGET):
        if (settings := next(filter(kind.fits, (kind.start | budget | batch for batch in batches)), None)) is not None:
            needs.append(_prefilling(kind, settings, demand, rate))
    if not needs:
        return None
    best, usual = min(needs, key=PoolNeed.rank), float(str(kind.start.get("token_budget", 1)))
    close = [n for n in needs if n.rank()[:2] == best.rank()[:2] and n.wanted <= _AS_GOOD * best.wanted]
    chosen = min(close, key=lambda need: abs(math.log(float(str(need.settings.get("token_budget", 1))) / usual)))
    return chosen._replace(full=min(need.full for need in needs))


def _prefilling(kind: ReplicaType, settings: Settings, demand: Demand, rate: float) -> PoolNeed:
    """The prompts that arrive during a step share the next. Those beyond its room queue, as in Sakasegawa's formula."""
    machine = _machine(kind, settings)
    times, limits, profile = StepTimes(machine, demand), machine.limits, machine.profile
    prompt, ranks, held = times.prompts.tokens, times.ranks, demand.held_tokens(machine)
    chunks = max(prompt / limits.token_budget, 1)
    most = ranks * max(min(limits.token_budget / prompt, limits.max_seqs, limits.kv_tokens / (2 * held)), 1)

    def batch_s(prompts: float) -> float:
        own = max(prompts / ranks, 1) * prompt / chunks
        return chunks * times.step_s(0, own, own * ranks - prompts * prompt / chunks)

    batches = np.geomspace(1, most, 20)
    batches_s = np.array([batch_s(batch) for batch in batches.tolist()])
    link_s = 1e-12 * demand.prompts.mean() * profile.source.kv_token_bytes * profile.transfer_gb_ms
    capacity = min(float((batches / batches_s).max()), ranks / link_s if link_s else math.inf)
    # A session is tied to one rank, whose steps are those of the rank that has the longest chunk.
    full_s = times.step_s(0, limits.token_budget, (ranks - 1) * limits.token_budget / 2)
    tied_s = full_s * prompt / limits.token_budget
    capacity = min(capacity, ranks / tied_s) if demand.has_long_histories else capacity
    replicas = rate / (capacity * _UTILIZATIONS)
    steps_s = np.interp(capacity * _UTILIZATIONS, np.maximum.accumulate(batches / batches_s), batches_s)
    busy, pooled = np.minimum(capacity * _UTILIZATIONS * steps_s, 1), np.maximum(replicas, 1)
    outside_s = profile.delay_s(round(demand.prompts.mean())) + 1e-3 * profile.transfer_ms

    def ttfts_s(limit: Limit) -> Floats:
        size, tail = limit.prompt_tokens / prompt, max(1 - limit.fraction, 1e-4)
        own_s = steps_s + (size - 1) * batches_s[0] + size * link_s + outside_s
        if demand.has_long_histories:  # one queue for each rank, as in Kingman's formula
            backlog_s = times.prompts.variability * tied_s / (1 - _UTILIZATIONS)
            in_step = (ranks > 1) * np.maximum(1 - tail / (1 - (1 - _UTILIZATIONS) ** ranks), 0)
            return own_s + 2 * full_s * in_step + backlog_s * np.log(np.maximum(_UTILIZATIONS / tail, 1))
        none_idle = busy ** (np.sqrt(2 * pooled + 2) - 1)
        step_wait_s = (most >= 2) * steps_s / chunks * np.maximum(1 - tail / none_idle, 0)
        queued = _UTILIZATIONS ** (np.sqrt(2 * pooled * most + 2) - 1)
        backlog_s = times.prompts.variability / (pooled * capacity * (1 - _UTILIZATIONS))
        return own_s + step_wait_s + backlog_s * np.log(np.maximum(queued / tail, 1))

    is_met, idle_s = np.full(len(replicas), True), batches_s[0] + link_s + outside_s
    for limit in demand.limits:
        if limit.latency in ("ttft", "e2e"):  # the decode pool has the rest of a limit on the whole request
            allowed_s = limit.seconds if limit.latency == "ttft" else _USUAL_TTFT * ttfts_s(limit)[0]
            is_met &= kind.ttft_stretch * ttfts_s(limit) <= allowed_s
    need = float(replicas.min(initial=math.inf, where=is_met))
    if demand.keeps_history(held, times.prompts):
        need = max(need, rate * demand.think_s * held / (ranks * limits.cache_tokens))
    return PoolNeed(kind, settings, rate / capacity, need, _USUAL_TTFT * kind.ttft_stretch * idle_s, rate)


class PoolsEstimate(Estimate):
    def __init__(self, prefill: PoolNeed, decode: PoolNeed, demand: Demand) -> None:
        self._prefill, self._decode, self.demand = prefill, decode, demand
        self.kind = decode.kind.behind(prefill.kind, decode.settings, prefill.settings)
        is_bound = all(demand.is_all_served(_machine(need.kind, need.settings)) for need in (prefill, decode))
        self.fewest = Size(*(max(math.ceil(is_bound * need.fewest), 1) for need in (decode, prefill)))
        is_expected = max(decode.replicas, prefill.replicas) < math.inf
        self.expected = Size(math.ceil(decode.replicas), math.ceil(prefill.replicas)) if is_expected else None

    def sizes(self, replicas: Sequence[int], prefill_replicas: Sequence[int]) -> Iterator[Size]:
        """Each has more replicas than the last in the pool that was the bottleneck."""
        left = [
            [n for n in counts if n >= least][::-1]
            for counts, least in zip((replicas, prefill_replicas), self.fewest, strict=True)
        ]
        needs = self._decode.wanted, self._prefill.wanted
        while all(left):
            yield Size(left[0][-1], left[1][-1])
            min(zip(left, needs, strict=True), key=lambda pool: (len(pool[0]) == 1, pool[0][-1] / pool[1]))[0].pop()

    def could_pass(self, size: Size) -> bool:
        return self._decode.replicas <= HOPE * size.replicas and self._prefill.replicas <= HOPE * size.prefill_replicas

    def settings(self, size: Size) -> Settings:
        return self.kind.start

    def response_s(self, size: Size) -> float:
        return self._prefill.latency_s + self._decode.latency_s

    def slowed(self, tpot_factor: float, ttft_factor: float) -> Estimate:
        pair = (
            replace(need.kind, tpot_factor=tpot_factor, ttft_factor=ttft_factor)
            for need in (self._prefill, self._decode)
        )
        return pool_estimates([*pair], self.demand)[0]


def pool_estimates(types: Sequence[ReplicaType], demand: Demand) -> list[PoolsEstimate]:
    """For each GPU and format, the pairs of layouts that should cost least. The two are chosen apart."""
    estimates = []
    for family, members in groupby((kind for kind in types if kind.pool == "decode"), lambda kind: kind.family):
        prefill_types = [kind for kind in types if kind.pool == "prefill" and kind.family == family]
        idle = [need.latency_s for kind in prefill_types if (need := prefill_need(kind, demand, 1.0))]
        decodes = [need for kind in members if idle and (need := decode_need(kind, demand, float(np.median(idle))))]
        pairs = []
        for hope in (1.0, HOPE) if decodes else ():
            decode = min(decodes, key=lambda need: need.rank(hope))
            prefills = filter(None, (prefill_need(kind, demand, decode.rate) for kind in prefill_types))
            pairs.append((min(prefills, key=lambda need: need.rank(hope)), decode))
        distinct = {(prefill.kind, decode.kind): (prefill, decode) for prefill, decode in pairs}
        estimates += [PoolsEstimate(*pair, demand) for pair in distinct.values()]
    return estimates
