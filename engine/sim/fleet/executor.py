"""An engine that computes nothing: the real scheduler, and an executor that only moves a virtual clock."""

import random
from typing import Protocol

from cbench.engine.core.config import Limits
from cbench.engine.core.engine_core import EngineCore, OutputPort, make_scheduler
from cbench.engine.core.multi_step import DecodePlan, DecodeSteps, plan_decodes, run_decodes
from cbench.engine.core.outputs import Plan, ScheduledRequest, Step
from cbench.engine.core.request import Request
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.machine import Machine
from cbench.engine.user_policy import make_policy

Launched = tuple[float, list[int]]  # when the step ends, and its sampled tokens
SAME_TIME_S = 1e-10  # a command this little ahead of the clock is due


def round_to_ns(time: float) -> float:
    """Equal to round(time, 9), which is several times slower and needed only for a tie."""
    ns = time * 1e9
    whole = (ns + 0.5) // 1
    return whole / 1e9 if whole - ns < 0.5 and ns < 2.0**52 else round(time, 9)


class VirtualClock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now

    def advance_to(self, time: float) -> None:
        # Rounding to nanoseconds makes fifty steps of 10 ms end at exactly 0.5 s.
        time = round_to_ns(time)
        if time > self.now:
            self.now = time


class SimulatedExecutor:
    def __init__(self, profile: Profile, limits: Limits, clock: VirtualClock, *, drafts: bool) -> None:
        self.limits = limits
        self.device_free_s = clock.now
        self._profile, self._clock, self._drafts = profile, clock, drafts
        self._random = random.Random(0)

    def launch(self, plan: Plan) -> Launched:
        clock, step = self._clock, plan.step
        clock.advance_to(clock.now + self._profile.host_s(step))
        start = self.device_free_s if self.device_free_s > clock.now else clock.now
        self.device_free_s = start + self._profile.device_s(step)
        if not self._drafts:
            return self.device_free_s, [0] * step.samples
        return self.device_free_s, [token for scheduled in plan.scheduled for token in self._sample(scheduled)]

    def collect(self, handle: Launched) -> list[int]:
        self._clock.advance_to(handle[0])
        return handle[1]

    def run_decodes(self, first: Step, max_steps: int, until: float) -> list[float]:
        """Launch and collect decode steps while the clock is before `until`. Returns the clock after each."""
        now, free_s, host_s = self._clock.now, self.device_free_s, self._profile.host_s(first)
        overlap, end_times = self.limits.depth > 1, []
        for device_s in self._profile.decode_s(first, max_steps):
            if now + SAME_TIME_S >= until:
                break
            end_s = free_s
            if now + host_s + 1e-9 > free_s:  # the device may have to wait for the host
                now = max(now, round_to_ns(now + host_s))
                free_s = max(free_s, now)
            free_s += device_s
            end_s = round_to_ns(end_s if overlap else free_s)
            if end_s > now:
                now = end_s
            end_times.append(now)
        self._clock.now, self.device_free_s = now, free_s
        return end_times

    def _sample(self, scheduled: ScheduledRequest) -> list[int]:
        """Outputs use only two token ids, so every step soon has a draft. It is accepted at the assumed rate."""
        acceptance, draw = self._profile.draft_acceptance, self._random.random
        draft = scheduled.tokens[1:] if scheduled.samples > 1 else ()
        verified = [token if draw() < acceptance else int(token == 0) for token in draft]
        return [*verified, 0] if scheduled.samples else []


class SimulatedPort(OutputPort, Protocol):
    def tokens_before_cancel(self, requests: list[Request]) -> float:
        """How many more tokens each of them can get without making a client cancel."""

    def send_decodes(self, requests: list[Request], times: list[float], first: Step | None, rest: DecodeSteps) -> None:
        """Each request got one token at each of the times."""


class SimulatedEngine(EngineCore[Launched]):
    """An engine that can also advance over plain decode steps in bulk."""

    executor: SimulatedExecutor
    port: SimulatedPort

    def __init__(self, machine: Machine, clock: VirtualClock, port: SimulatedPort) -> None:
        executor = SimulatedExecutor(machine.profile, machine.limits, clock, drafts=bool(machine.options.speculate))
        super().__init__(make_scheduler(machine.options, executor, make_policy(machine.options)), executor, port)
        self.clock = clock

    def plan_decodes(self) -> DecodePlan | None:
        """The plain decode steps ahead. Call it only when no command is due."""
        if len(self.in_flight) < self.executor.limits.depth - 1:
            return None
        decodes = plan_decodes(self.scheduler, self.in_flight[0][0] if self.in_flight else None, self.clock.now)
        if decodes is not None:
            decodes.max_steps = int(min(decodes.max_steps, self.port.tokens_before_cancel(self.scheduler.running)))
        return decodes

    def fast_forward(self, decodes: DecodePlan, until: float) -> None:
        """Do what `step` would do for each of the steps that is scheduled before `until`."""
        now = self.clock.now
        end_times = self.executor.run_decodes(decodes.first, decodes.max_steps, min(until, decodes.until))
        if not end_times:
            return
        plan, finished = None, None
        if self.in_flight:
            plan, (_, sampled) = self.in_flight.pop()
            finished = plan.step
            self.in_flight.append((plan, (self.executor.device_free_s, sampled)))
        steps = run_decodes(self.scheduler, decodes.first, plan, now, end_times)
        self.port.send_decodes(self.scheduler.running, end_times, finished, steps)
