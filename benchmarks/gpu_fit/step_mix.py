"""Which steps make up a point's mean TPOT and TTFT.

Both are weighted sums of step times, and the weights hardly depend on the constants. So the fit simulates each point,
keeps its mix of steps, and prices that mix for every trial of the constants.
"""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import device_times_s
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.machine import Machine
from cbench.harness.arrays import Floats
from cbench.harness.calibration.latency_fit import Load, load_of
from cbench.harness.results.columns import Columns, concatenate
from cbench.harness.results.run import batch_steps
from cbench.harness.targets.bursts import burst, run_burst
from cbench.harness.targets.simulated import Simulated

_COUNTS = ("prefill_tokens", "decode_tokens", "sequences", "samples", "context_tokens", "attention_pairs")


@dataclass(frozen=True)
class StepMix:
    steps: Floats  # a row for each kind of step, with _COUNTS
    weights: Floats  # each row's weight in the mean TPOT, and in the mean TTFT


def run_point(point: Point, machine: Machine) -> tuple[Load, Columns] | None:
    """Its requests and steps, from the target that `cbench run --simulate` uses. None if a request is refused."""
    schedule = burst(point.prompts, point.outputs, point.arrivals, point.concurrency)
    result = run_burst(Simulated(machine), schedule, math.inf)
    if any(record.outcome != "ok" for record in result.records):
        return None
    parts = [part for batch in result.batches for part in batch_steps(batch)]
    return load_of(result.records, point.concurrency), concatenate(parts)


def record_mix(point: Point, machine: Machine) -> StepMix | None:
    ran = run_point(point, machine)
    if ran is None:
        return None
    (load, steps), profile = ran, machine.profile
    starts, durations = steps["start_s"], steps["duration_s"]
    edges = np.maximum.accumulate(np.column_stack([starts, starts + durations]).ravel())
    delays = np.array([profile.delay_s(prompt) for prompt in load.prompts.tolist()])
    # A time becomes the number of steps that had run by then, with a fraction for the one in progress.
    sent, first, last = (
        np.interp(times, edges, np.arange(1, len(edges) + 1) // 2)
        for times in (load.sent_s, load.first_s - delays, load.last_s - delays)
    )
    per_token, count = 1 / np.maximum(load.later_tokens, 1), len(steps)
    tpot = _steps_before(last, per_token, count) - _steps_before(first, per_token, count)
    ttft = _steps_before(first, np.ones(len(first)), count) - _steps_before(sent, np.ones(len(sent)), count)
    weights = np.maximum(np.column_stack([tpot, ttft]), 0) / len(sent)
    return _merge_alike(np.column_stack([steps[name].astype(float) for name in _COUNTS]), weights)


def _steps_before(positions: Floats, weights: Floats, count: int) -> Floats:
    """For each step, the summed weights of the positions that it lies before. It may lie partly before one."""
    whole = positions.astype(int)
    partly = np.bincount(whole, weights * (positions - whole), count + 1)
    return (weights.sum() - np.cumsum(np.bincount(whole, weights, count + 1)) + partly)[:count]


def _merge_alike(steps: Floats, weights: Floats) -> StepMix:
    """Steps within a factor of 1.4 in prompt tokens and in decodes are priced as their mean."""
    sizes = np.round(2 * np.log2(1 + steps[:, :2]))
    _, kind = np.unique(100 * sizes[:, 0] + sizes[:, 1], return_inverse=True)
    share = (weights / weights.sum(axis=0)).sum(axis=1) + 1e-12
    means = np.column_stack([np.bincount(kind, share * column) / np.bincount(kind, share) for column in steps.T])
    return StepMix(means, np.column_stack([np.bincount(kind, column) for column in weights.T]))


def step_times_ms(profile: Profile, rows: Floats) -> Floats:
    """The host works while the device does, so a step takes the longer of their times."""
    steps = Step(**dict(zip(_COUNTS, rows.T, strict=True)))
    return 1e3 * np.maximum(device_times_s(profile, steps), profile.host_s(steps))
