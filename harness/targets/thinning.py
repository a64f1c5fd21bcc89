"""What a long simulation keeps, so that a day of traffic fits in memory."""

import math
from array import array
from dataclasses import dataclass

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.machine import Machine
from cbench.harness.results.records import Record
from cbench.harness.targets.engine_options import engine_config
from cbench.harness.workload.schedule.schedule import Schedule

_MAX_EVENTS, _KEPT_EVENTS = 40_000_000, 4_000_000
_MAX_STEPS, _KEPT_STEPS = 10_000_000, 1_000_000
_MANY_REQUESTS = 500_000  # their own rows leave room for no more than what is kept
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and keep time with no cycle of a workload


@dataclass(frozen=True)
class Thinning:
    whole_share: float = 1.0  # of the requests, which keep the time of every token
    step_sample_s: float = 0.0
    traces_prefixes: bool = True

    def apply(self, record: Record) -> None:
        """The others keep their first and last events and their longest gap, so only ITL's percentiles are sampled."""
        if record.index * _GOLDEN % 1 < self.whole_share or len(times := np.frombuffer(record.event_times)) < 3:
            return
        first_tokens = array("i", record.event_tokens[:4])[0]
        record.thinned_max_itl_s = float((times[1:] - times[:-1]).max())
        record.event_times = record.event_times[:8] + record.event_times[-8:]
        record.event_tokens = array("i", [first_tokens, record.output_tokens - first_tokens]).tobytes()


def thinning_for(schedule: Schedule, machine: Machine) -> Thinning:
    if not schedule.offered_s:
        return Thinning()
    outputs = schedule.lengths()[1]
    tokens, has_room = int(outputs.sum()), len(outputs) <= _MANY_REQUESTS
    max_events, max_steps = (_MAX_EVENTS, _MAX_STEPS) if has_room else (_KEPT_EVENTS, _KEPT_STEPS)
    engines = [engine_config(pool.describe()).engine for pool in machine.pools] if tokens > max_steps else []
    engine_s = schedule.offered_s * sum(engine.schedulers for engine in engines if engine)
    lightest = Step(sequences=1, decode_tokens=1, samples=1)
    step_s = max(machine.profile.device_s(lightest), machine.profile.host_s(lightest), 1e-9)
    has_many_steps = min(tokens, engine_s / step_s) > max_steps
    return Thinning(
        _KEPT_EVENTS / tokens if tokens > max_events else 1.0,
        float(f"{engine_s / _KEPT_STEPS:.3g}") if has_many_steps else 0.0,
        has_room,
    )
