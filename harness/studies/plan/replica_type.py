"""A type of replica, and with which settings its server starts and takes every request."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from cbench.engine.core.errors import DoesNotFit
from cbench.engine.sim.machine import Machine, find_machine
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.models import Architecture
from cbench.harness.options.serve_command import as_simulated
from cbench.harness.results.config import Setting
from cbench.harness.search.space import RANGES, Settings
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.workload.spec.workload import Workload

_CONTEXT_ROOM = ((1.25, 1024), (1.0, 1))  # times the longest request, and the multiple that it is rounded up to


@dataclass(frozen=True)
class Fit:
    """What becomes of a type of replica under some settings."""

    settings: Settings  # as they are simulated and printed: with the limits of a step, and the context
    machine: Machine | None
    refusal: str | None = None  # why it would not start, or would turn some requests away

    @property
    def doubt(self) -> str | None:
        return self.machine.doubts[0].removesuffix(".") if self.machine and self.machine.doubts else None


@dataclass(frozen=True, eq=False)
class ReplicaType:
    """One copy of the model: a GPU or a cost profile, with the options that stay fixed."""

    gpu: str  # as --simulate takes it
    label: str
    tp: int
    price: float | None  # of a GPU-hour
    server: str  # whose command line starts it
    fixed: Settings
    workload: Workload
    model: Architecture | None = None  # on a named GPU; a cost profile has none
    device: str = "GPU"  # what it is counted in
    start: Settings = field(default_factory=dict)  # where the search for settings starts
    choices: dict[str, list[Setting]] = field(default_factory=dict)
    longest_request: int = 0  # the tokens that it must take
    longest_prompt: int = 0
    takes_doubts: bool = False  # it may have settings with which the server might not start
    tpot_factor: float = 1.0  # how much slower than simulated the real server is taken to be
    ttft_factor: float = 1.0
    _fits: dict[str, Fit] = field(default_factory=dict)  # shared by its copies, which differ only in the last three

    def machine(self, settings: Mapping[str, Setting], replicas: int = 1) -> Machine:
        given = {**self.fixed, **settings, "replicas": replicas}
        options = engine_options(given, self.workload.engine, f"the workload {self.workload.name}")
        return find_machine(self.gpu, options)

    def slowed(self, machine: Machine) -> Machine:
        return machine if self.tpot_factor == 1 else replace(machine, profile=machine.profile.slowed(self.tpot_factor))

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

    def gpus(self, replicas: int) -> int:
        return Layout(self.tp, replicas).gpus

    def cost(self, replicas: int) -> float:
        """Dollars an hour, or GPUs where there are no prices."""
        return round(self.gpus(replicas) * (self.price or 1), 9)

    def _fit(self, settings: Settings) -> Fit:
        """A profile's server is already running, so it keeps its context."""
        if not self.model or "max_context" in self.fixed | settings:
            return self._fit_as_given(settings)
        fits = []
        for context in self._contexts(self.model):
            fits.append(fit := self._fit_as_given(settings | {"max_context": context}))
            if not fit.machine or not (fit.refusal or fit.doubt or fit.machine.limits.max_request_tokens < context):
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
        limits, refusals = machine.limits, [line.removesuffix(".") for line in machine.refusals]
        if limits.max_request_tokens < self.longest_request:
            takes = f"it takes requests of at most {limits.max_request_tokens:,} tokens"
            refusals.append(f"{takes}, and the workload's reach {self.longest_request:,}")
        if machine.options.prefill == "whole" and limits.token_budget < self.longest_prompt:
            refusals.append(f"--prefill whole needs a token budget of {self.longest_prompt:,} for the longest prompt")
        return Fit(as_simulated(settings | dict.fromkeys(RANGES), machine), machine, next(iter(refusals), None))
