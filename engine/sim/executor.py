"""An executor that computes nothing: it moves a virtual clock by what the step would cost."""

import random

from cbench.engine.core.config import Limits
from cbench.engine.core.outputs import Plan, ScheduledRequest
from cbench.engine.sim.profile import Profile

Launched = tuple[float, list[int]]


class VirtualClock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now

    def advance_to(self, time: float) -> None:
        # Rounding to nanoseconds makes fifty steps of 10 ms end at 0.5 s, and not a hair before or after.
        self.now = max(self.now, round(time, 9))


class SimulatedExecutor:
    def __init__(self, profile: Profile, limits: Limits, clock: VirtualClock, *, drafts: bool) -> None:
        self.limits = limits
        self._profile, self._clock, self._drafts = profile, clock, drafts
        self._device_free = clock.now
        self._random = random.Random(0)

    def launch(self, plan: Plan) -> Launched:
        clock, step = self._clock, plan.step
        clock.advance_to(clock.now + self._profile.host_s(step))
        self._device_free = max(self._device_free, clock.now) + self._profile.device_s(step)
        if not self._drafts:
            return self._device_free, [0] * step.samples
        return self._device_free, [token for entry in plan.scheduled for token in self._samples(entry)]

    def collect(self, handle: Launched) -> list[int]:
        self._clock.advance_to(handle[0])
        return handle[1]

    def _samples(self, entry: ScheduledRequest) -> list[int]:
        """Replies are made of two tokens, so there is soon a draft at every step. Each is right at the assumed rate."""
        acceptance, draw = self._profile.draft_acceptance, self._random.random
        guesses = entry.tokens[1:] if entry.samples > 1 else ()
        checked = [guess if draw() < acceptance else int(guess == 0) for guess in guesses]
        return [*checked, 0] if entry.samples else []
