"""A server that takes one request at a time, by Lindley's recursion. It gives the simulator's latencies far sooner."""

import heapq

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.arrays import Floats, Ints
from cbench.harness.results.columns import Columns
from cbench.harness.results.run import Events, Run
from cbench.harness.running.measure import RunSpec
from cbench.harness.running.run_config import run_info
from cbench.harness.search.capacity_search import CapacitySearch
from cbench.harness.search.evaluator import Trial
from cbench.harness.targets.base import Target
from cbench.harness.workload.schedule.schedule import Schedule

SERVICE_S = 0.01
_UNKNOWN = ("begun_s", "due_s", "first_answer_s", "queue_s", "preemptions", "preempted_s", "cancel_to_release_s")
_UNKNOWN_OF_FLEETS = ("decode_queue_s", "transfer_s", "thinned_max_itl_s")


def ttfts(arrivals: Floats) -> Floats:
    backlog = np.arange(len(arrivals)) * SERVICE_S - arrivals
    return backlog - np.minimum.accumulate(backlog) + SERVICE_S


def session_arrivals(starts: Floats, turns: int, think_s: float, until_s: float) -> tuple[Floats, Ints]:
    """Every turn's arrival time and number, in order."""
    due, free_s, served = [(start, 0) for start in starts.tolist()], 0.0, []
    while due:
        arrival, turn = heapq.heappop(due)
        free_s = max(free_s, arrival) + SERVICE_S
        served.append((arrival, turn))
        if turn + 1 < turns and free_s + think_s < until_s:
            heapq.heappush(due, (free_s + think_s, turn + 1))
    times, numbers = np.array(served).T
    return times, numbers.astype(int)


def serve(target: Target, spec: RunSpec) -> RequestMetrics:
    """For open loops of one-token requests, with fixed turns and think times. It never stops early."""
    info = run_info(spec.workload, spec.schedule, target, spec.options)
    info.status = "complete"
    arrivals, turns, class_ids = _arrivals(spec.schedule)
    ends, count = arrivals + ttfts(arrivals), len(arrivals)
    columns = {"scheduled_s": arrivals, "sent_s": arrivals, "last_token_s": ends, "ended_s": ends, "turn": turns}
    same = {"output_tokens": 1, "buffered": False, "outcome": "ok", "code": ""} | dict.fromkeys(
        _UNKNOWN + _UNKNOWN_OF_FLEETS, np.nan
    )
    columns |= {name: np.full(count, value) for name, value in same.items()}
    columns["class"] = np.array([stream.name for stream in spec.schedule.measured], object)[class_ids]
    requests = Columns.of(columns)
    return request_metrics(Run(info, requests, Events(ends, np.ones(count, np.int32), np.arange(count + 1))))


def _arrivals(schedule: Schedule) -> tuple[Floats, Ints, Ints]:
    first = schedule.measured[0]
    if first.think_s is not None:
        turns = len(first.prompt_tokens) // first.sessions
        times, numbers = session_arrivals(schedule.arrivals(), turns, float(first.think_s[1]), first.until_s)
        return times, numbers, np.zeros(len(times), int)
    by_class = [stream.arrivals for stream in schedule.measured if stream.arrivals is not None]
    times, class_ids = np.concatenate(by_class), np.repeat(np.arange(len(by_class)), list(map(len, by_class)))
    order = np.argsort(times, kind="stable")
    return times[order], np.zeros(len(times), int), class_ids[order]


class SingleQueueSearch(CapacitySearch):
    """The product's search, whose open-loop probes this queue serves."""

    def _run(self, trial: Trial) -> tuple[RequestMetrics, None]:
        spec = trial.spec()
        if spec.schedule.offered_s is None:
            return super()._run(trial)[0], None
        self.runs += 1
        return serve(self._target, spec), None
