"""An executor that computes nothing, and only moves a virtual clock by what each step costs."""

import random
from array import array
from bisect import bisect_left
from itertools import accumulate
from typing import TypeAlias

from cbench.engine.core.multi_step import DecodePlan
from cbench.engine.core.outputs import Plan, ScheduledRequest, Step
from cbench.engine.sim.machine import Machine

Times: TypeAlias = "array[float]"
Launched = tuple[float, list[int]]  # when the step ends, and its sampled tokens
SAME_TIME_S = 1e-10  # a command this little ahead of the clock is due


# Adding this to a float leaves no room for a fraction, so adding and subtracting it rounds, several times faster than
# round(time, 9). That is left for ties, and for times of over _MAX_NS.
_NO_FRACTION, _MAX_NS = 1.5 * 2.0**52, 2.0**51


def round_to_ns(time: float) -> float:
    """Rounding to nanoseconds makes fifty steps of 10 ms end at exactly 0.5 s."""
    ns = time * 1e9
    whole = ns + _NO_FRACTION - _NO_FRACTION
    return whole / 1e9 if -0.5 < whole - ns < 0.5 and -_MAX_NS < ns < _MAX_NS else round(time, 9)


def round_all_to_ns(times: list[float]) -> list[float]:
    """The times must rise."""
    if not -_MAX_NS < 1e9 * times[0] <= 1e9 * times[-1] < _MAX_NS:
        return list(map(round_to_ns, times))
    shift = _NO_FRACTION
    return [
        whole / 1e9 if -0.5 < whole - ns < 0.5 else round(time, 9)
        for time in times
        for ns in [time * 1e9]
        for whole in [ns + shift - shift]
    ]


class VirtualClock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now


class SimulatedExecutor:
    def __init__(self, machine: Machine, clock: VirtualClock) -> None:
        profile, limits, options = machine.profile, machine.limits, machine.options
        self.limits, drafts = limits, options.speculate > options.assumed_drafts
        self.device_free_s = clock.now
        self._prices, self._clock, self._overlap = profile.prices(), clock, limits.depth > 1
        self._drafts, self._acceptance, self._random = drafts, profile.draft_acceptance, random.Random(0)

    def launch(self, plan: Plan) -> Launched:
        clock, step, prices = self._clock, plan.step, self._prices
        launched_s = round_to_ns(clock.now + prices.host_s(step))
        if launched_s > clock.now:
            clock.now = launched_s
        start_s = self.device_free_s if self.device_free_s > clock.now else clock.now
        is_plain = not (plan.scheduled or step.swapped_bytes)
        self.device_free_s = end_s = start_s + (prices.one_decode_s(step) if is_plain else prices.device_s(step))
        return end_s, self.sample(plan) if self._drafts else [0] * step.samples

    def sample(self, plan: Plan) -> list[int]:
        if self._drafts:
            return [token for scheduled in plan.scheduled for token in self._sample(scheduled)]
        return [0] * plan.step.samples

    def collect(self, handle: Launched) -> list[int]:
        end_s = round_to_ns(handle[0])
        if end_s > self._clock.now:
            self._clock.now = end_s
        return handle[1]

    def run_decodes(self, decodes: DecodePlan, until: float) -> list[float]:
        """Launch and collect decode steps while the clock is before `until`. Returns the clock after each."""
        first, max_steps = decodes.first, decodes.max_steps
        now, free_s, host_s = self._clock.now, self.device_free_s, self._prices.host_s(first)
        first_s, until = self._prices.one_decode_s(first), until - SAME_TIME_S
        if now >= until:
            return []
        if until - now < max_steps * first_s:  # a step's cost never falls as its context grows
            max_steps = min(int((until - now) / (first_s - 2e-9)) + 2, max_steps)
        steps_s = self._prices.decode_s(first, decodes.contexts(max_steps))
        if self._overlap and now + host_s + 1e-9 <= free_s and host_s + 2e-9 < first_s:  # the device is never idle
            free_times = list(accumulate(steps_s, initial=free_s))
            end_times = round_all_to_ns(free_times)
            count = min(bisect_left(end_times, until) + 1, max_steps)
            del end_times[count:]
            self._clock.now, self.device_free_s = end_times[-1], free_times[count]
            return end_times
        end_times = []
        for step_s in steps_s:
            earlier_s, now = free_s, max(now, round_to_ns(now + host_s))
            free_s = max(free_s, now) + step_s
            now = max(now, round_to_ns(earlier_s if self._overlap else free_s))
            end_times.append(now)
            if now >= until:
                break
        self._clock.now, self.device_free_s = now, free_s
        return end_times

    def earliest_end(self, first: Step, count: int) -> float:
        """No later than the clock after so many decode steps."""
        step_s = self._prices.one_decode_s(first) - 2e-9  # the clock rounds to nanoseconds
        if self._overlap:
            return self.device_free_s + (count - 1) * step_s - 1e-9
        return self._clock.now + count * (step_s + self._prices.host_s(first))

    def _sample(self, scheduled: ScheduledRequest) -> list[int]:
        """Outputs use only two token ids, so every step soon has a draft. It is accepted at the assumed rate."""
        acceptance, draw = self._acceptance, self._random.random
        draft = scheduled.tokens[1:] if scheduled.samples > 1 else ()
        verified = [token if draw() < acceptance else int(token == 0) for token in draft]
        return [*verified, 0] if scheduled.samples else []
