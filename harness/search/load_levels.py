"""A workload at another level of load, and long enough to cover its own time scales."""

import math
from typing import Literal

from cbench.harness.analysis.steady_state import MIN_CYCLES
from cbench.harness.errors import BadInput
from cbench.harness.formatting import number, pluralize
from cbench.harness.running.run_config import period_s, session_think_s
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.steady_start import session_sources
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.workload import TrafficClass, Workload

LoadKind = Literal["rate", "concurrency"]
_MIN_SPAN_IN_RESPONSES = 8  # a probe that lasts only a few responses is a burst, which a queue can absorb
_MIN_REQUESTS_PER_USER = 8
_SAMPLE_REQUESTS, _STEADY_SAMPLE_REQUESTS = 2000, 50_000
_LONG_SESSION_S = 60.0  # of pauses. The load of shorter sessions builds up sooner than a pilot run finds their pace
_MIN_STEADY_S = 120.0  # several turns of each session, so that the caches hold what the run itself put there


class LoadLevels:
    """A level is a rate of arrivals or a number of users. A size is the number of requests that are judged.

    A stationary workload is lengthened at will. A trace, a ramp, a curve or a class with a fixed count has a shape in
    time, so it is replayed whole, and more evidence takes replications with other seeds.
    """

    def __init__(self, workload: Workload, search: LoadKind = "rate") -> None:
        self.workload, self.search = workload, search
        classes, schedule = workload.all_classes(), build_schedule(workload)
        self.declared_size = schedule.num_requests or 0
        if search == "concurrency":
            self.declared_level = float(sum(stream.concurrency for stream in schedule.measured))
            workload.at_concurrency(1)
        elif schedule.offered_s is None:
            raise BadInput(
                f"capacity is a rate, and {workload.title} is closed or offline; "
                "give a first rate like --rate 2, or use --search concurrency"
            )
        else:
            self.declared_level = len(schedule.arrivals()) / schedule.offered_s
        sized = {"requests": _SAMPLE_REQUESTS, "duration": None, "min_requests": None, "warmup": None}
        lasting = {source.traffic.name for source in session_sources(workload.model_copy(update=sized))}
        self.is_trace = any(traffic.trace and traffic.name not in lasting for traffic in classes)
        self.is_stationary = not self.is_trace and (search == "concurrency" or all(map(_is_stationary, classes)))
        self.can_replicate = any(traffic.arrival or traffic.name in lasting for traffic in classes)
        if self.is_stationary and search == "rate":
            self.declared_level = workload.total_rate
            schedule = build_schedule(workload.model_copy(update=sized))  # the declared run may hold few whole sessions
        self._think_s = max(map(session_think_s, schedule.measured))
        is_wanted = workload.start == "steady" or (workload.start is None and self._think_s > _LONG_SESSION_S)
        self.starts_steady = bool(is_wanted and lasting and self.is_stationary)
        if self.starts_steady:
            schedule = build_schedule(workload.model_copy(update=sized | {"requests": _STEADY_SAMPLE_REQUESTS}))
        self.sample, streams = schedule, schedule.measured
        self.turns = sum(len(stream.prompt_tokens) for stream in streams) / sum(stream.sessions for stream in streams)
        self.mean_output_tokens = float(schedule.lengths()[1].mean())
        self.period_s = max((period_s(traffic) or 0 for traffic in classes), default=0)
        self.ramp_up_turns = 1.0 if self.starts_steady else self.turns  # the responses that a ramp-up takes
        self._least_s = min(self._think_s, _MIN_STEADY_S) * self.starts_steady
        self._think_s *= not self.starts_steady
        self.ramp_up_s = self._think_s  # probes raise it by the time that responses take
        self.steady_ramp_ups = 1.1  # the least that a probe goes on after its ramp-up, as a multiple of that
        self.ample_requests = math.inf  # so many show a growing queue, however few responses long they last

    def span_s(self, rate: float, size: int, share: float = 1.0) -> float:
        """How long a probe's arrivals last. `share` shortens the part that comes after the ramp-up."""
        if not self.is_stationary:
            span_s = self.declared_size / self.turns / rate
            return self.workload.duration or span_s if not self.is_trace else span_s
        response_s = max(self.ramp_up_s - self._think_s, 0) / self.ramp_up_turns
        responses_s = min(_MIN_SPAN_IN_RESPONSES * response_s, self.ample_requests / self.turns / rate)
        least_s = max(self.steady_ramp_ups * self.ramp_up_s, responses_s, self._least_s)
        steady_s = share * max(size / self.turns / rate, least_s)
        if not self.period_s:
            return steady_s + self.ramp_up_s
        cycles = math.ceil(max(steady_s / self.period_s, share * MIN_CYCLES)) + math.ceil(
            self.ramp_up_s / self.period_s
        )
        return cycles * self.period_s

    def underestimates(self, ramp_up_s: float) -> bool:
        """Whether a probe that allowed for this ramp-up would be much longer, or by a whole cycle."""
        if self.period_s:
            return math.ceil(ramp_up_s / self.period_s) > math.ceil(self.ramp_up_s / self.period_s)
        return ramp_up_s > 1.5 * self.ramp_up_s

    def judged_size(self, schedule: Schedule) -> int:
        """The requests of a probe that come after its ramp-up."""
        requests = schedule.num_requests or 0
        if self.starts_steady and schedule.offered_s:  # its few new sessions say little of its size
            requests = round(len(schedule.arrivals()) * self.turns)
        if not self.is_stationary or not schedule.offered_s:
            return requests
        return round(requests * max(1 - self.ramp_up_s / schedule.offered_s, 0.5))

    def at(self, level: float, size: int, seed: int, share: float = 1.0) -> Workload:
        length: dict[str, object]
        if self.search == "concurrency":
            workload = self.workload.at_concurrency(round(level))
            requests = round(max(share * size, (1 + share * (_MIN_REQUESTS_PER_USER - 1)) * level * self.ramp_up_turns))
            length = {"requests": requests, "duration": None, "min_requests": None}
        else:
            workload = self.workload.with_classes(lambda traffic: scaled_traffic(traffic, level / self.declared_level))
            if self.is_stationary:
                arrivals = max(round(level * self.span_s(level, size, share)), 1)
                duration = self.span_s(level, size, share) if self.period_s else arrivals / level
                length = {"requests": None, "duration": duration, "min_requests": None}
            elif self.is_trace:  # the same rows at any speed
                length = {"requests": self.declared_size, "duration": None, "min_requests": None}
            else:
                length = {}
        return workload.model_copy(update=length | {"seed": seed} | ({"start": "steady"} if self.starts_steady else {}))

    def describe(self, level: float) -> str:
        if self.search == "concurrency":
            return pluralize(round(level), "user")
        return f"{number(level)} {'sessions' if self.turns > 1 else 'requests'}/s"

    def one_at_a_time(self, traffic: TrafficClass, requests: int) -> Workload:
        """One class with no queueing, and so with the lowest latencies that it can have."""
        turns = traffic.turns and traffic.turns.without_pauses()
        alone = traffic.model_copy(update={"arrival": Arrival(concurrency=1), "turns": turns})
        length = {"requests": requests, "duration": None, "min_requests": None, "max_concurrency": None, "warmup": None}
        return self.workload.model_copy(update=length | {"classes": [alone], "start": None})


def _is_stationary(traffic: TrafficClass) -> bool:
    """Of a class that is not a trace with times of its own."""
    return not (traffic.requests or (traffic.arrival and traffic.arrival.process in ("ramp", "curve", "offline")))


def scaled_traffic(traffic: TrafficClass, factor: float) -> dict[str, object]:
    if traffic.arrival:
        return {"arrival": traffic.arrival.scaled(factor)}
    trace = traffic.trace
    assert trace
    faster = {"rate": trace.rate * factor} if isinstance(trace.rate, float) else {"speed": (trace.speed or 1) * factor}
    return {"trace": trace.model_copy(update=faster)}
