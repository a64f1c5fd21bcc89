"""A type of replica, and with which settings its server starts and takes every request."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple, TypeVar

from cbench.engine.core.config import CACHE_ROUTERS, LAYOUT_OPTIONS, OFFLOAD_OPTIONS
from cbench.engine.core.errors import DoesNotFit
from cbench.engine.sim.machine import Machine, find_machine, find_pool
from cbench.engine.sim.model.deployment import Pool
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.models import Architecture
from cbench.harness.options.serve_command import as_simulated
from cbench.harness.results.config import Setting
from cbench.harness.results.studies import fleet_name
from cbench.harness.search.space import RANGES, Settings
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.workload.spec.workload import Workload

Value = TypeVar("Value")

_CONTEXT_ROOM = ((1.25, 1024), (1.0, 1))  # times the longest request, and the multiple that it is rounded up to


class Size(NamedTuple):
    replicas: int  # with a prefill pool, those of the decode pool
    prefill_replicas: int = 0

    @property
    def total(self) -> int:
        return self.replicas + self.prefill_replicas

    def with_spares(self, count: int = 1) -> "Size":
        """In each pool."""
        return Size(self.replicas + count, self.prefill_replicas and self.prefill_replicas + count)

    def part(self, count: int) -> "Size":
        """With so many in the larger pool, and at least as large a share of the other."""
        return Size(*(-(-count * own // max(self)) for own in self))

    def is_within(self, other: "Size") -> bool:
        return self.replicas <= other.replicas and self.prefill_replicas <= other.prefill_replicas


@dataclass(frozen=True)
class Fit:
    """What becomes of a type of replica under some settings."""

    settings: Settings  # as they are simulated and printed: with the limits of a step, and the context
    machine: Machine | None
    refusal: str | None = None  # why it would not start, or would turn some requests away

    @property
    def doubt(self) -> str | None:
        pools = self.machine.pools if self.machine else ()
        return next((doubt.removesuffix(".") for pool in pools for doubt in pool.doubts), None)


@dataclass(frozen=True, eq=False)
class ReplicaType:
    """One copy of the model: a GPU or a cost profile, with the options that stay fixed.

    A type with a `pool` serves only to size that pool. Two of them make one with a `prefill`, which a fleet can have.
    """

    gpu: str  # as --simulate takes it
    label: str
    layout: Layout
    price: float | None  # of a GPU-hour
    server: str  # whose command line starts it
    fixed: Settings
    workload: Workload
    model: Architecture | None = None  # on a named GPU; a cost profile has none
    device: str = "GPU"  # what it is counted in
    family: str = ""  # types that can share a fleet: of one GPU, or of --prefill-gpu, with the same formats
    pool: Pool = ""
    prefill: "ReplicaType | None" = None  # the other fields are then the decode pool's
    min_saving: float = 0.0  # by which it must undercut another type to be preferred
    start: Settings = field(default_factory=dict)  # where the search for settings starts
    choices: dict[str, list[Setting]] = field(default_factory=dict)
    longest_request: int = 0  # the tokens that it must take
    longest_prompt: int = 0
    history_tokens: float = 0.0  # the mean prefix that a request shares only with its own session
    takes_doubts: bool = False  # it may have settings with which the server might not start
    tpot_factor: float = 1.0  # how much slower than simulated the real server is taken to be
    ttft_factor: float = 1.0
    _fits: dict[str, Fit] = field(default_factory=dict)  # shared by its copies, which differ only in the last three

    @property
    def name(self) -> str:
        return fleet_name(self.label, self.prefill.label if self.prefill else None)

    @property
    def is_wide(self) -> bool:
        """It has more than tensor parallelism."""
        return self.prefill is not None or max(self.layout.dp, self.layout.ep) > 1

    def needs_router(self, size: Size, router: Setting) -> bool:
        """One replica needs none, unless a router is to keep prefixes on its data-parallel ranks."""
        return max(size) > 1 or (router in CACHE_ROUTERS and (self.prefill or self).layout.dp > 1)

    @property
    def smallest(self) -> Size:
        return Size(1, int(self.prefill is not None))

    def machine(self, settings: Mapping[str, Setting], size: Size | None = None) -> Machine:
        given = {**self.fixed, **settings, **{name: n for name, n in (size or self.smallest)._asdict().items() if n}}
        options = engine_options(given, self.workload.engine, f"the workload {self.workload.name}")
        return find_pool(self.gpu, options, self.pool) if self.pool else find_machine(self.gpu, options)

    def slowed(self, machine: Machine) -> Machine:
        if self.tpot_factor == 1:
            return machine
        prefill = machine.prefill and self.slowed(machine.prefill)
        return replace(machine, profile=machine.profile.slowed(self.tpot_factor), prefill=prefill)

    def behind(self, prefill: "ReplicaType", settings: Settings, prefill_settings: Settings) -> "ReplicaType":
        """This type as the decode pool. Only the prefill pool's budget is searched, since arithmetic sets the rest."""

        def of_prefill(values: Mapping[str, Value]) -> dict[str, Value]:
            return {f"prefill_{name}": values[name] for name in RANGES if name in values}

        layout: Settings = {f"prefill_{name}": getattr(prefill.layout, name) for name in LAYOUT_OPTIONS}
        layout = {name: size for name, size in layout.items() if size != 1 or name == "prefill_tp"}
        layout |= {"prefill_gpu": prefill.gpu} if prefill.gpu != self.gpu else {}
        start = settings | of_prefill(prefill_settings)
        start |= {name: prefill_settings[name] for name in OFFLOAD_OPTIONS if name in prefill_settings}
        choices = {name: [value] for name, value in start.items()} | of_prefill(prefill.choices)
        choices |= {name: values for name, values in self.choices.items() if name not in RANGES}
        choices |= {name: [start[name]] for name in ("prefill_max_seqs",) if name in start}
        fixed = self.fixed | layout | of_prefill(prefill.fixed)
        return replace(self, pool="", prefill=prefill, fixed=fixed, start=start, choices=choices, _fits={})

    @property
    def ttft_stretch(self) -> float:
        """What slower steps leave of the factor on TTFT."""
        return max(self.ttft_factor / self.tpot_factor, 1.0)

    def serving(self, longest_request: int, longest_prompt: int) -> "ReplicaType":
        """It starts from the first values of the user's lists with which it can serve them."""
        kind = replace(self, longest_request=longest_request, longest_prompt=longest_prompt, _fits={})
        lists = {name: values for name, values in self.choices.items() if name not in (*RANGES, "router", "policy")}
        starts = (self.start | dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
        return next((other for start in starts if not (other := replace(kind, start=start)).refusal), kind)

    def fit(self, settings: Mapping[str, Setting]) -> Fit:
        if (key := repr(sorted(settings.items()))) not in self._fits:
            self._fits[key] = self._fit(dict(settings))
        return self._fits[key]

    def fits(self, settings: Mapping[str, Setting]) -> bool:
        """A large budget or batch takes memory from the KV cache."""
        fit = self.fit(settings)
        return not fit.refusal and (self.takes_doubts or not fit.doubt)

    def leanest(self) -> Iterator[Settings]:
        """The smallest batch under each token budget, from the largest budget down."""
        smallest = {"max_seqs": self.choices["max_seqs"][0]} if "max_seqs" in self.choices else {}
        budgets = [{"token_budget": tokens} for tokens in reversed(self.choices.get("token_budget", []))]
        return (self.start | smallest | budget for budget in budgets or [{}])

    @property
    def can_start(self) -> bool:
        return any(map(self.fits, self.leanest()))

    @property
    def refusal(self) -> str | None:
        """Why no settings will do, even doubtful ones: the reason of those that come nearest."""
        refused = []
        for fit in map(self.fit, self.leanest()):
            if not fit.refusal:
                return None
            refused.append(fit)
        return max(reversed(refused), key=lambda fit: fit.machine.limits.kv_tokens if fit.machine else 0).refusal

    def gpus(self, size: Size) -> int:
        prefill_gpus = self.prefill.gpus(Size(size.prefill_replicas)) if self.prefill else 0
        return size.replicas * self.layout.replica_gpus + prefill_gpus

    def cost(self, size: Size) -> float:
        """Dollars an hour, or GPUs where there are no prices."""
        prefill_cost = self.prefill.cost(Size(size.prefill_replicas)) if self.prefill else 0
        return round(size.replicas * self.layout.replica_gpus * (self.price or 1) + prefill_cost, 9)

    def ranked_cost(self, size: Size) -> float:
        return round(self.cost(size) / (1 - self.min_saving), 9)

    def _fit(self, settings: Settings) -> Fit:
        """A profile's server is already running, so it keeps its context."""
        if not self.model or "max_context" in self.fixed | settings:
            return self._fit_as_given(settings)
        fits = []
        for context in self._contexts(self.model):
            fits.append(fit := self._fit_as_given(settings | {"max_context": context}))
            if not fit.machine or not (fit.refusal or fit.doubt or _longest_request(fit.machine) < context):
                return fit
        return min(reversed(fits), key=lambda fit: bool(fit.refusal))

    def _contexts(self, model: Architecture) -> list[int]:
        """From the model's own down to the longest request. The first that the cache surely holds is taken."""
        needed = [math.ceil(room * max(self.longest_request, 2) / unit) * unit for room, unit in _CONTEXT_ROOM]
        own = min(max(model.default_context or model.max_context, needed[0]), model.max_context)
        return [own, *(context for context in dict.fromkeys(needed) if context < own)]

    def _fit_as_given(self, settings: Settings) -> Fit:
        try:
            machine = self.machine(settings)
        except DoesNotFit as error:  # without its remedy, since the plan tries the other sizes itself
            return Fit(settings, None, str(error).partition("; ")[0].rpartition(": ")[2])
        refusals = [line.removesuffix(".") for pool in machine.pools for line in pool.refusals]
        if _longest_request(machine) < self.longest_request:
            takes = f"it takes requests of at most {_longest_request(machine):,} tokens"
            refusals.append(f"{takes}, and the workload's reach {self.longest_request:,}")
        runs_prompts = machine.options.prefill == "whole" and self.pool != "decode"
        if runs_prompts and machine.pools[0].limits.token_budget < self.longest_prompt:
            refusals.append(f"--prefill whole needs a token budget of {self.longest_prompt:,} for the longest prompt")
        limits = dict.fromkeys(
            f"{prefix}{name}" for prefix in ("", "prefill_")[: len(machine.pools)] for name in RANGES
        )
        return Fit(as_simulated(settings | limits, machine), machine, next(iter(refusals), None))


def _longest_request(machine: Machine) -> int:
    return min(pool.limits.max_request_tokens for pool in machine.pools)
