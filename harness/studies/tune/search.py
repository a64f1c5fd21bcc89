"""A pattern search over the engine's options, on one shared schedule.

A candidate costs one run, at a rate just above the leader's capacity. Only one that comes closer to the SLO there has
its own capacity found.
"""

import math
from dataclasses import dataclass, replace

from cbench.engine.core.config import OFFLOAD_OPTIONS
from cbench.engine.core.errors import OptionError
from cbench.engine.sim.machine import Machine, find_machine
from cbench.harness.errors import BadInput
from cbench.harness.formatting import as_flags, number, option_words
from cbench.harness.options.server_flags import runtime_has
from cbench.harness.results.config import Setting
from cbench.harness.results.studies import TuneCandidate
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.bisection import rounded
from cbench.harness.search.evaluator import Evaluator
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.paired_runs import PairedRuns
from cbench.harness.search.space import MODES, RANGES, Settings, useful_offload, useful_policies, useful_routers
from cbench.harness.targets.choice import TargetChoice

_STEPS = (4.0, 2.0, 2**0.5, 2**0.25)
_PRECISION = 0.015
_MIN_GAIN = 0.98  # in the SLO scale
_MAX_CANDIDATES = 100


@dataclass
class _Leader:
    settings: Settings
    capacity: float = 0.0
    test_rate: float = 0.0  # just above its capacity
    slo_scale: float = math.inf  # at that rate


class TuneSearch:
    def __init__(self, choice: TargetChoice, levels: LoadLevels, options: RunOptions, progress: Progress) -> None:
        self._choice, self._workload, self._progress = choice, levels.workload, progress
        self._runs, self._evaluator = PairedRuns(levels, options), Evaluator()
        engine = choice.simulator(levels.workload).config().engine_options or {}
        self._choices = _categorical_choices(levels, engine, fixed=choice.settings)
        self._engine_defaults = engine
        if levels.sample.shares_prefixes:
            self._choices = _cache_choices(levels, self.machine({}), fixed=choice.settings) | self._choices
        # A decode pool runs no prompts, so the budget that matters is then the prefill pool's.
        names = ["prefill_token_budget", "max_seqs"] if engine["prefill_replicas"] else RANGES
        self.default: Settings = {name: engine[name] for name in names if name not in choice.settings}
        if not self.default and not self._choices:
            raise BadInput("every option that tune searches is given; leave out those that it should choose")
        self._leader = _Leader(self.default)
        self._candidates: dict[str, TuneCandidate] = {}
        self._tried: set[str] = set()  # since the search last started over

    @property
    def runs(self) -> int:
        return self._evaluator.runs

    @property
    def best(self) -> Settings:
        return self._leader.settings

    @property
    def candidates(self) -> list[TuneCandidate]:
        return list(self._candidates.values())

    def machine(self, settings: Settings) -> Machine:
        assert self._choice.simulate
        return find_machine(self._choice.simulate, self._choice.with_settings(settings).engine(self._workload))

    def rate_of(self, settings: Settings) -> float:
        return self._candidate(settings).rate_per_s or self._leader.test_rate

    def run(self, rate: float) -> None:
        self._leader.test_rate = rounded(rate)
        self._challenge(self.default, stride=1.25)
        self._try_choices()
        # A small budget and a small batch both trade TTFT for TPOT, and the one that is tried first can hide the other.
        start, finishers = self._leader, list[_Leader]()
        for name in self.default:
            self._leader, self._tried = start, {_key(start.settings)}
            self._climb(_STEPS[0], [name])
            self._climb(_STEPS[1], [name])
            if finishers and self._leader.capacity == start.capacity and self._leader.slo_scale >= start.slo_scale:
                continue
            for step in _STEPS:
                self._climb(step, list(self.default))
            finishers.append(self._leader)
        self._leader = max(finishers, key=lambda leader: leader.capacity, default=start)
        while True:  # other numbers can change the best policy, and another policy the best numbers
            before = self._leader
            self._try_choices()
            if self._leader is before:
                return
            for step in _STEPS:
                self._climb(step, list(self.default))

    def _try_choices(self) -> None:
        for name, values in self._choices.items():
            for value in values:
                changed = {key: setting for key, setting in self.best.items() if key != name}
                if value != self._engine_defaults[name]:
                    changed[name] = value
                # A policy can act only between steps, so it may help only once they are short.
                with_budget = name == "policy" and name in changed and "token_budget" in changed
                for factor in (1, 1 / 4, 1 / 16) if with_budget else (1,):
                    if self._challenge(_moved(changed, {"token_budget": factor} if factor < 1 else {})):
                        break

    def _climb(self, step: float, names: list[str]) -> None:
        """Moves in the first direction that helps, and tries that direction first again."""
        directions = [{name: factor} for name in names for factor in (step, 1 / step)]
        if len(directions) > 2 and step == _STEPS[1]:  # along a ridge, neither option helps alone
            directions += [dict.fromkeys(names, step), dict.fromkeys(names, 1 / step)]
        while helped := next((move for move in directions if self._try_move(move)), None):
            directions.sort(key=lambda move: move is not helped)

    def _try_move(self, factors: dict[str, float]) -> bool:
        """A limit that does not bind changes nothing until it is far lower, so a tie is enough to move down."""
        return self._challenge(_moved(self.best, factors), wins_a_tie=max(factors.values()) < 1)

    def _starts(self, settings: Settings) -> bool:
        try:
            return self.machine(settings).starts
        except OptionError:  # such as a step whose activations leave no room for a cache
            return False

    def _candidate(self, settings: Settings) -> TuneCandidate:
        new = TuneCandidate(settings=settings, options=option_words(settings))
        return self._candidates.setdefault(_key(settings), new)

    def _challenge(self, settings: Settings, stride: float = 1 + 2 * _PRECISION, *, wins_a_tie: bool = False) -> bool:
        """Whether these settings take the lead."""
        if len(self._candidates) >= _MAX_CANDIDATES or _key(settings) in self._tried:
            return False
        self._tried.add(_key(settings))
        if self.machine(self.best).starts and not self._starts(settings):
            return False
        candidate, leader, is_first = self._candidate(settings), self._leader, self.runs == 0
        target, run = self._choice.with_settings(settings).simulator(self._workload), self._evaluator.run
        found = run(self._runs.test(target, leader.test_rate))
        candidate.tested_at_per_s = leader.test_rate
        candidate.slo_scale = found.slo_scale if math.isfinite(found.slo_scale) else None
        if found.passed or is_first:
            bracket = run(self._runs.capacity(target, leader.test_rate, stride, _PRECISION))
            if bracket.low:
                above = run(self._runs.test(target, bracket.high or bracket.low))
                self._leader = _Leader(settings, bracket.low, bracket.high or bracket.low, above.slo_scale)
            else:  # no rate passes: look for settings that meet the SLO at a light load
                self._leader = _Leader(settings, test_rate=rounded(leader.test_rate / 3))
        else:
            if wins_a_tie and math.isclose(found.slo_scale, leader.slo_scale, rel_tol=1e-3):
                leads = math.isfinite(found.slo_scale)
            else:  # it may be as good, with more room to improve
                is_closer = found.slo_scale < _MIN_GAIN * leader.slo_scale
                leads = is_closer and (not leader.capacity or run(self._runs.test(target, leader.capacity)).passed)
            if not leads:
                return False
            self._leader = replace(leader, settings=settings, slo_scale=found.slo_scale)
        candidate.rate_per_s = self._leader.capacity or None
        self._progress.log(f"{as_flags(settings)}: capacity {number(candidate.rate_per_s)}/s")
        return True


def _moved(start: Settings, factors: dict[str, float]) -> Settings:
    settings = dict(start)
    for name, factor in factors.items():
        value, (lowest, highest) = float(str(settings[name])) * factor, RANGES[name.removeprefix("prefill_")]
        unit = 2 ** max(math.floor(math.log2(value)) - 3, 0)  # round numbers, such as 1,408 and not 1,448
        settings[name] = min(max(round(value / unit) * unit, lowest), highest)
    if "max_seqs" in settings and "token_budget" in settings:
        settings["max_seqs"] = min(int(str(settings["max_seqs"])), int(str(settings["token_budget"])))
    return settings


def _key(settings: Settings) -> str:
    return repr(sorted(settings.items()))


def _categorical_choices(levels: LoadLevels, engine: Settings, fixed: Settings) -> dict[str, list[Setting]]:
    """Only the policies that the workload gives something to go on, and only what the simulated server has."""
    searched = {"batching": ["continuous"], "policy": useful_policies(levels.workload), **MODES}
    choices: dict[str, list[Setting]] = {
        name: [v for v in values if runtime_has(engine.get("runtime"), {name: v})] for name, values in searched.items()
    }
    return {name: values for name, values in choices.items() if name not in fixed and set(values) - {engine[name]}}


def _cache_choices(levels: LoadLevels, machine: Machine, fixed: Settings) -> dict[str, list[Setting]]:
    """They come first, since the other settings gain little while the prefix cache misses."""
    choices: dict[str, list[Setting]] = {}
    if "router" not in fixed and machine.pools[0].layout.replicas * machine.pools[0].layout.dp > 1:
        choices["router"] = [*useful_routers(shares_prefixes=True, has_sessions=levels.sample.has_sessions)]
    if not fixed.keys() & OFFLOAD_OPTIONS:
        choices |= {name: [size] for name, size in useful_offload(machine).items()}
    return choices
