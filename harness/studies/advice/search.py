"""A local search for the fewest changes to a run's settings that meet its SLO. Each candidate is a simulated replay."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from cbench.engine.core.config import CACHE_ROUTERS
from cbench.engine.core.errors import OptionError
from cbench.engine.sim.machine import Machine
from cbench.harness.errors import BadInput
from cbench.harness.options.serve_command import as_simulated
from cbench.harness.options.server_flags import runtime_has
from cbench.harness.results.config import Setting
from cbench.harness.results.run import Run
from cbench.harness.search.evaluator import Evaluation, Evaluator, Trial, evaluate
from cbench.harness.search.load_levels import scaled_traffic
from cbench.harness.search.space import (
    DECODE_LATENCIES,
    MODES,
    RANGES,
    priority_settings,
    useful_offload,
    useful_policies,
    useful_routers,
)
from cbench.harness.studies.advice.replay import MachineFactory, at_load
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.workload import TrafficClass, Workload

Changes = dict[str, Setting]  # engine options, and workload keys such as classes.1.priority
_ENOUGH_SLO_SCALE = 0.8  # advice that leaves a fifth of each limit to spare ends the search
_MIN_GAIN = 0.005
_LOST_HITS = 0.01  # of the prompt tokens, for the cache to be worth a replay
(_MIN_TOKEN_BUDGET, _MAX_TOKEN_BUDGET), _MAX_SEQS = RANGES["token_budget"], RANGES["max_seqs"][1]
_SMALL_TOKEN_BUDGET = 512
_MOVED_SHARE = 0.1  # of a fleet's GPUs go from one pool to the other in one move


class AdviceSearch:
    def __init__(
        self, run: Run, workload: Workload, schedule: Schedule, machines: MachineFactory, max_kv_tokens: int
    ) -> None:
        self.run, self._workload, self.schedule = run, workload, schedule
        self.replays: dict[frozenset[tuple[str, Setting]], Evaluation] = {}  # of the schedule, by their changes
        self.ran_out = False
        self._evaluator, self._max_runs = Evaluator(), 0
        self._machines, self._max_kv_tokens = machines, max_kv_tokens
        self._original = machines({})
        self._priority_keys = {name: f"classes.{index}.priority" for index, name in enumerate(run.info.classes)}

    def allow(self, replays: int) -> None:
        """So many more may be run."""
        self._max_runs, self.ran_out = self._evaluator.runs + replays, False

    def test(self, changes: Changes, load: float = 1.0) -> Evaluation | None:
        """None if the options cannot work, or if no more replays are allowed."""
        key, machine = frozenset(changes.items()), self._machine(changes)
        if machine is None or (load == 1 and key in self.replays):
            return self.replays.get(key)
        if self._evaluator.runs >= self._max_runs:
            self.ran_out = True
            return None
        workload, schedule = self._workload, self._with_priorities(at_load(self.schedule, load), changes)
        if self.run.info.starts_steady:  # its schedule is drawn anew, since other settings have another pace
            workload = self._with_class_changes(changes, load)
        found = self._evaluator.run(evaluate(Trial(Simulated(machine), workload, schedule=schedule, logs_steps=True)))
        if load == 1:
            self.replays[key] = found
        return found

    def improve(self, best: Changes, result: Evaluation) -> tuple[Changes, Evaluation]:
        """Take the first move that helps, until none does."""
        while not (result.passed and result.slo_scale <= _ENOUGH_SLO_SCALE):
            for move in self._moves(best, result):
                candidate = self._without_no_ops(best | move)
                found = self.test(candidate)
                if found and is_better(found, result):
                    best, result = candidate, found
                    break
            else:
                break
        return best, result

    def simplify(self, best: Changes, result: Evaluation) -> tuple[Changes, Evaluation]:
        """Undo each change that the result does not need, and shrink limits to what the replay used."""
        target = result
        for names in dict.fromkeys(tuple(n for n in best if _change_of(n) == _change_of(name)) for name in best):
            candidates = [{name: value for name, value in best.items() if name not in names}]
            peak = {"max_seqs": result.steps.peak_running, "kv_tokens": result.steps.peak_kv_tokens}.get(names[0])
            if peak and _power_of_two(1.25 * peak) < int(str(best[names[0]])):
                candidates.append(self._without_no_ops(best | {names[0]: _power_of_two(1.25 * peak)}))
            for candidate in candidates:
                found = self.test(candidate) if candidate else None
                if found and _is_as_good(found, target):
                    best, result = candidate, found
                    break
        return best, result

    def _moves(self, best: Changes, result: Evaluation) -> Iterator[Changes]:
        """In the order in which they usually help."""
        machine = self._machine(best)
        assert machine
        if (longest := self._longest_request()) > machine.limits.max_context:
            yield {"max_context": _power_of_two(longest)}
            yield {"max_context": longest}  # the model's own limit may lie between
        routers = self._routers(machine)
        if self._loses_prefixes(result) and (offload := useful_offload(machine)):
            yield offload | (routers[0] if routers and machine.options.router not in CACHE_ROUTERS else {})
            yield from routers[:2]
        yield from routers[:1]
        yield from _pool_moves(machine, result)
        if not best.keys() - {"router"}:
            if result.steps.peak_step_tokens == machine.limits.token_budget < _SMALL_TOKEN_BUDGET:
                yield self._lifted_limits(result) | {"token_budget": _SMALL_TOKEN_BUDGET}
            yield self._lifted_limits(result)
        if "slot" in result.steps.blockers and machine.limits.max_seqs < min(_MAX_SEQS, machine.limits.token_budget):
            yield {"max_seqs": min(4 * machine.limits.max_seqs, _MAX_SEQS)}
        policies, budgets = list(self._policies(machine)), _token_budgets(machine, result)
        yield from policies
        yield from budgets[:3]
        yield from ({name: value} for name, value in self._lifted_limits(result).items() if name not in best)
        if result.steps.preemptions or "kv" in result.steps.blockers:
            for mode in MODES["on_full"]:
                yield {"on_full": mode}
        if result.steps.preemptions or result.exceeded & DECODE_LATENCIES:
            for part in (0.5, 0.75):
                yield {"max_seqs": max(int(result.steps.peak_running * part), 1)}
        yield from routers[1:]
        yield from budgets[3:]
        if result.exceeded & {"ttft", "first_answer"} and result.steps.peak_step_tokens >= 256 and not machine.prefill:
            # A cap on each prompt's chunk lets a short prompt start beside a long one.
            chunk = _power_of_two(result.steps.peak_step_tokens) // 4
            yield {"prefill": "chunked", "prefill_chunk": chunk}
            yield {"prefill": "first"}
        if "slot" in result.steps.blockers:
            yield {"max_seqs": min(math.ceil(1.25 * machine.limits.max_seqs), _MAX_SEQS)}
        if not result.passed:
            yield from (policy | budget for policy in policies for budget in budgets[:3])

    def _lifted_limits(self, result: Evaluation) -> Changes:
        """Several limits can each hide the gain from lifting another, so they are first lifted together."""
        options, limits = self._original.options, self._original.limits
        changes: Changes = {"batching": "continuous", "prefill": "chunked"}
        if self.schedule.shares_prefixes:
            changes["prefix_cache"] = True
        if limits.max_seqs < 256 and (result.steps.blockers - {""} or options.max_queue is not None):
            changes["max_seqs"] = 256
        if limits.kv_tokens < self._max_kv_tokens:
            changes["kv_tokens"] = self._max_kv_tokens
        if options.on_full in ("wait", "reject"):
            changes["on_full"] = "recompute"
        # No flag removes these limits, so they are raised until they cannot bind.
        if options.max_queue is not None:
            changes["max_queue"] = max(_power_of_two(len(self.run.requests)), options.max_queue)
        if options.prefill_chunk is not None:
            changes["prefill_chunk"] = _MAX_TOKEN_BUDGET
        if options.max_wait is not None:
            changes["max_wait"] = "1h"
        if options.max_preemptions is not None:
            changes["max_preemptions"] = 1000
        return self._without_no_ops(changes)

    def _longest_request(self) -> int:
        tokens = self.run.requests["asked_prompt_tokens"] + self.run.requests["asked_output_tokens"]
        return int(np.nan_to_num(tokens).max(initial=0))

    def _loses_prefixes(self, result: Evaluation) -> bool:
        curve = self.run.info.cache_curve
        return curve is not None and curve.reusable - result.hit_rate > _LOST_HITS

    def _routers(self, machine: Machine) -> list[Changes]:
        names = useful_routers(shares_prefixes=self.schedule.shares_prefixes, has_sessions=self.schedule.has_sessions)
        has_choice = any(pool.layout.replicas * pool.layout.dp > 1 for pool in machine.pools)
        return [{"router": name} for name in names] if has_choice else []

    def _policies(self, machine: Machine) -> Iterator[Changes]:
        """Those that need no change to the workload come first."""
        priorities = priority_settings(self._workload)
        for policy in useful_policies(self._workload):
            if policy != machine.options.policy and not (policy == "priority" and priorities):
                yield {"policy": policy}
        if priorities:
            yield {"policy": "priority", **priorities}

    def _machine(self, changes: Changes) -> Machine | None:
        if not runtime_has(self._original.options.runtime, changes):
            return None
        try:
            machine = self._machines({name: value for name, value in changes.items() if "." not in name})
        except (OptionError, BadInput):  # such as a cache that does not fit
            return None
        return machine if machine.starts or not self._original.starts else None

    def as_tested(self, changes: Changes) -> Changes:
        """A smaller budget lowers --max-seqs with it. Our engine does that itself, and another server must be told."""
        machine = self._machine(changes)
        assert machine
        is_lowered = machine.limits.max_seqs < self._original.limits.max_seqs and machine.options.runtime != "cbench"
        return as_simulated(changes | ({"max_seqs": None} if is_lowered else {}), machine)

    def _with_priorities(self, schedule: Schedule, changes: Mapping[str, Setting]) -> Schedule:
        keys = self._priority_keys
        streams = [
            replace(stream, priority=int(str(changes[keys[stream.name]]))) if keys[stream.name] in changes else stream
            for stream in schedule.streams
        ]
        return replace(schedule, streams=streams)

    def _with_class_changes(self, changes: Mapping[str, Setting], load: float) -> Workload:
        keys = self._priority_keys

        def changed(traffic: TrafficClass) -> dict[str, object]:
            arrival, own = traffic.arrival, scaled_traffic(traffic, load)
            if arrival and arrival.concurrency:
                own["arrival"] = arrival.model_copy(update={"concurrency": max(int(arrival.concurrency * load), 1)})
            return own | {"priority": changes.get(keys[traffic.name], traffic.priority)}

        duration = self._workload.duration
        return self._workload.with_classes(changed).model_copy(update={"duration": duration and duration / load})

    def _without_no_ops(self, changes: Changes) -> Changes:
        options, limits = self._original.options, self._original.limits
        current = options.model_dump() | {"token_budget": limits.token_budget}
        return {name: value for name, value in changes.items() if "." in name or current[name] != value}


def _change_of(name: str) -> str:
    """Settings with the same answer are one change, which is kept or undone whole."""
    return "priorities" if "." in name else "replicas" if name == "prefill_replicas" else name


def _pool_moves(machine: Machine, result: Evaluation) -> Iterator[Changes]:
    """A prefill pool's own limits, and other ways to share the same GPUs between the pools."""
    if not (prefill := machine.prefill) or not result.prefill_steps:
        return
    if "slot" in result.prefill_steps.blockers:
        yield {"prefill_max_seqs": min(4 * prefill.limits.max_seqs, _MAX_SEQS)}
    if prefill.profile.source.hardware == machine.profile.source.hardware:
        sizes = prefill.layout.replica_gpus, machine.layout.replica_gpus
        moved = math.lcm(*sizes) * max(round(_MOVED_SHARE * machine.gpus / math.lcm(*sizes)), 1)
        for gpus in (-moved, moved) if result.verdict.bottleneck == "decode" else (moved, -moved):
            counts = prefill.layout.replicas + gpus // sizes[0], machine.layout.replicas - gpus // sizes[1]
            if min(counts) > 0:
                yield dict(zip(("prefill_replicas", "replicas"), counts, strict=True))
    if result.prefill_steps.peak_step_tokens == (budget := prefill.limits.token_budget):
        for tokens in (4 * budget, budget // 2):
            if _MIN_TOKEN_BUDGET <= tokens <= _MAX_TOKEN_BUDGET:
                yield {"prefill_token_budget": tokens}


def _token_budgets(machine: Machine, result: Evaluation) -> list[Changes]:
    """Coarse moves, then fine ones. Slow decodes call for a smaller budget, and slow first tokens for a larger."""
    if machine.prefill and "budget" not in result.steps.blockers:  # a decode pool runs no prompts
        return []
    budget = min(machine.limits.token_budget, _power_of_two(result.steps.peak_step_tokens))
    slow_decodes = result.exceeded & DECODE_LATENCIES
    factors: tuple[float, ...] = (0.5, 0.125, 2, 0.75, 0.25, 1.5, 8) if slow_decodes else (4, 2, 0.5, 0.25, 1.5, 16)
    if result.steps.peak_step_tokens < machine.limits.token_budget and "budget" not in result.steps.blockers:
        factors = tuple(factor for factor in factors if factor < 1)  # no step was full
    budgets = [int(budget * factor) for factor in factors]
    return [{"token_budget": tokens} for tokens in budgets if _MIN_TOKEN_BUDGET <= tokens <= _MAX_TOKEN_BUDGET]


def is_better(found: Evaluation, best: Evaluation) -> bool:
    if _standing(found) != _standing(best):
        return _standing(found) > _standing(best)
    return found.slo_scale < 0.95 * best.slo_scale if best.meets_slo else found.shortfall < best.shortfall - _MIN_GAIN


def _is_as_good(found: Evaluation, target: Evaluation) -> bool:
    if _standing(found) != _standing(target):
        return _standing(found) > _standing(target)
    if target.meets_slo:
        return found.slo_scale <= max(_ENOUGH_SLO_SCALE, 1.05 * target.slo_scale)
    return found.shortfall <= target.shortfall + _MIN_GAIN


def _standing(result: Evaluation) -> int:
    """Settings that meet the SLO while a queue grows come between those that pass and those that miss it."""
    return result.passed + result.meets_slo


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()
