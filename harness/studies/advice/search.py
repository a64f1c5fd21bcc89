"""A local search for the fewest changes to a run's settings that meet its SLO. Each candidate is a simulated replay."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.machine import Machine
from cbench.harness.errors import BadInput
from cbench.harness.options.server_flags import runtime_has
from cbench.harness.results.config import Setting
from cbench.harness.results.run import Run
from cbench.harness.search.space import priority_settings, useful_policies
from cbench.harness.studies.advice.replay import MachineFactory, Replay, replay
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.workload import Workload

Changes = dict[str, Setting]  # engine options, and workload keys such as classes.1.priority
_ENOUGH_SLO_SCALE = 0.8  # advice that leaves a fifth of each limit to spare ends the search
_MIN_GAIN = 0.005
_MIN_TOKEN_BUDGET, _MAX_TOKEN_BUDGET, _MAX_SEQS = 16, 32_768, 4096
_SMALL_TOKEN_BUDGET = 512
_DECODE_LATENCIES = {"tpot", "itl", "max_itl"}


class AdviceSearch:
    def __init__(
        self, run: Run, workload: Workload, schedule: Schedule, machines: MachineFactory, max_kv_tokens: int
    ) -> None:
        self.run, self._workload, self.schedule = run, workload, schedule
        self.deadline = math.inf  # in the process's CPU time
        self.replays: dict[frozenset[tuple[str, Setting]], Replay | None] = {}
        self._machines, self._max_kv_tokens = machines, max_kv_tokens
        self._original = machines({})

    def test(self, changes: Changes, schedule: Schedule | None = None) -> Replay | None:
        """None if the options cannot work, or if time has run out."""
        key = frozenset(changes.items())
        if schedule is None and key in self.replays:
            return self.replays[key]
        machine = self._machine(changes)
        if machine is None or time.process_time() > self.deadline:
            return None
        result = replay(self.run, self._with_priorities(schedule or self.schedule, changes), machine, self.deadline)
        if schedule is None and result:
            self.replays[key] = result
        return result

    def improve(self, best: Changes, result: Replay) -> tuple[Changes, Replay]:
        """Take the first move that helps, until none does."""
        while not (result.met and result.slo_scale <= _ENOUGH_SLO_SCALE):
            for move in self._moves(best, result):
                candidate = self._without_no_ops(best | move)
                found = self.test(candidate)
                if found and is_better(found, result):
                    best, result = candidate, found
                    break
            else:
                break
        return best, result

    def simplify(self, best: Changes, result: Replay) -> tuple[Changes, Replay]:
        """Undo each change that the result does not need, and shrink limits to what the replay used."""
        target = result
        for names in dict.fromkeys((name,) if "." not in name else tuple(n for n in best if "." in n) for name in best):
            candidates = [{name: value for name, value in best.items() if name not in names}]
            peak = {"max_seqs": result.peak_running, "kv_tokens": result.peak_kv_tokens}.get(names[0])
            if peak and _power_of_two(1.25 * peak) < int(str(best[names[0]])):
                candidates.append(self._without_no_ops(best | {names[0]: _power_of_two(1.25 * peak)}))
            for candidate in candidates:
                found = self.test(candidate) if candidate else None
                if found and _is_as_good(found, target):
                    best, result = candidate, found
                    break
        return best, result

    def _moves(self, best: Changes, result: Replay) -> Iterator[Changes]:
        """In the order in which they usually help."""
        machine = self._machine(best)
        assert machine
        routers = self._routers(machine)
        yield from routers[:1]
        if not best.keys() - {"router"}:
            if result.peak_step_tokens == machine.limits.token_budget < _SMALL_TOKEN_BUDGET:
                yield self._lifted_limits(result) | {"token_budget": _SMALL_TOKEN_BUDGET}
            yield self._lifted_limits(result)
        if "slot" in result.blockers and machine.limits.max_seqs < min(_MAX_SEQS, machine.limits.token_budget):
            yield {"max_seqs": min(4 * machine.limits.max_seqs, _MAX_SEQS)}
        policies, budgets = list(self._policies(machine)), _token_budgets(machine, result)
        yield from policies
        yield from budgets[:3]
        yield from ({name: value} for name, value in self._lifted_limits(result).items() if name not in best)
        if result.preemptions or "kv" in result.blockers:
            for on_full in ("swap", "wait", "recompute"):
                yield {"on_full": on_full}
        if result.preemptions or result.exceeded & _DECODE_LATENCIES:
            for part in (0.5, 0.75):
                yield {"max_seqs": max(int(result.peak_running * part), 1)}
        yield from routers[1:]
        yield from budgets[3:]
        if "ttft" in result.exceeded and result.peak_step_tokens >= 256:
            # A cap on each prompt's chunk lets a short prompt start beside a long one.
            chunk = _power_of_two(result.peak_step_tokens) // 4
            yield {"prefill": "chunked", "prefill_chunk": chunk}
            yield {"prefill": "first"}
        if "slot" in result.blockers:
            yield {"max_seqs": min(math.ceil(1.25 * machine.limits.max_seqs), _MAX_SEQS)}
        if not result.met:
            yield from (policy | budget for policy in policies for budget in budgets[:3])

    def _lifted_limits(self, result: Replay) -> Changes:
        """Several limits can each hide the gain from lifting another, so they are first lifted together."""
        options, limits = self._original.options, self._original.limits
        changes: Changes = {"batching": "continuous", "prefill": "chunked"}
        if self.schedule.shares_prefixes:
            changes["prefix_cache"] = True
        if limits.max_seqs < 256 and (result.blockers - {""} or options.max_queue is not None):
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

    def _routers(self, machine: Machine) -> list[Changes]:
        names = ["prefix", "least-loaded"] if self.schedule.shares_prefixes else ["least-loaded"]
        return [{"router": name} for name in names] if machine.options.replicas > 1 else []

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
            return self._machines({name: value for name, value in changes.items() if "." not in name})
        except (OptionError, BadInput):  # such as a token budget whose activations do not fit
            return None

    def _with_priorities(self, schedule: Schedule, changes: Mapping[str, Setting]) -> Schedule:
        keys = {name: f"classes.{index}.priority" for index, name in enumerate(self.run.info.classes)}
        streams = [
            replace(stream, priority=int(str(changes[keys[stream.name]]))) if keys[stream.name] in changes else stream
            for stream in schedule.streams
        ]
        return replace(schedule, streams=streams)

    def _without_no_ops(self, changes: Changes) -> Changes:
        options, limits = self._original.options, self._original.limits
        current = options.model_dump() | {"token_budget": limits.token_budget}
        return {name: value for name, value in changes.items() if "." in name or current[name] != value}


def _token_budgets(machine: Machine, result: Replay) -> list[Changes]:
    """Coarse moves, then fine ones. Slow decodes call for a smaller budget, and slow first tokens for a larger."""
    budget = min(machine.limits.token_budget, _power_of_two(result.peak_step_tokens))
    slow_decodes = result.exceeded & _DECODE_LATENCIES
    factors: tuple[float, ...] = (0.5, 0.125, 2, 0.75, 0.25, 1.5, 8) if slow_decodes else (4, 2, 0.5, 0.25, 1.5, 16)
    if result.peak_step_tokens < machine.limits.token_budget and "budget" not in result.blockers:
        factors = tuple(factor for factor in factors if factor < 1)  # no step was full
    budgets = [int(budget * factor) for factor in factors]
    return [{"token_budget": tokens} for tokens in budgets if _MIN_TOKEN_BUDGET <= tokens <= _MAX_TOKEN_BUDGET]


def is_better(found: Replay, best: Replay) -> bool:
    if best.met:
        return found.met and found.slo_scale < 0.95 * best.slo_scale
    return found.met or found.shortfall < best.shortfall - _MIN_GAIN


def _is_as_good(found: Replay, target: Replay) -> bool:
    if target.met:
        return found.met and found.slo_scale <= max(_ENOUGH_SLO_SCALE, 1.05 * target.slo_scale)
    return found.met or found.shortfall <= target.shortfall + _MIN_GAIN


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()
