"""Replicas behind a router, on one virtual clock. Each has its own scheduler and KV cache.

Events are handled in order of time. A replica with plain decode steps ahead sleeps until the last of them could begin,
and catches up on them when it wakes or when a command comes, so other replicas' requests cost it nothing.
"""

import heapq
import math
from collections.abc import Callable
from typing import Protocol

from cbench.engine.core.multi_step import DecodePlan, DecodeSteps
from cbench.engine.core.outputs import Finished, Output, Step
from cbench.engine.core.request import Cancel, Command, Request, Submit
from cbench.engine.sim.fleet.executor import SAME_TIME_S, SimulatedEngine, SimulatedPort, VirtualClock
from cbench.engine.sim.fleet.routers import ROUTERS
from cbench.engine.sim.machine import Machine

_END_OF_STEP, _START_OF_STEP = 0, 1  # at the same time, the commands that are due come between them
_MIN_SLEEP_S = 1e-6


class Client(SimulatedPort, Protocol):
    def next_due(self) -> float: ...

    def is_done(self) -> bool: ...

    def pop_cancels(self, now: float) -> list[Cancel]: ...

    def pop_arrivals(self, now: float) -> list[Submit]: ...

    def routed(self, request_id: int, replica: int) -> None: ...

    def steps_are_from(self, replica: int) -> None: ...


class Cluster:
    def __init__(self, machine: Machine, clock: VirtualClock, client: Client, *, bulk: bool = True) -> None:
        self.machine, self.clock, self.client, self.bulk = machine, clock, client, bulk
        self.events: list[tuple[float, int, int]] = []  # a heap of (time, kind, replica), some of them outdated
        self.loads = [0] * machine.options.replicas
        self.replica_of: dict[int, _Replica] = {}  # by request id
        self._replicas = [_Replica(index, self) for index in range(machine.options.replicas)]
        self._router = ROUTERS[machine.options.router](len(self._replicas), machine.limits.kv_tokens)

    def run(self, should_stop: Callable[[], bool]) -> None:
        clock, client, events = self.clock, self.client, self.events
        while not (should_stop() or client.is_done()):
            due = client.next_due()
            time, kind, index = events[0] if events else (math.inf, _START_OF_STEP, 0)
            if due < time or (kind == _START_OF_STEP and due <= time + SAME_TIME_S):
                clock.now = max(clock.now, min(due, time))
                self._route(clock.now)
                continue
            replica = self._replicas[index]
            if heapq.heappop(events) == replica.next_event:
                replica.next_event, clock.now = None, max(clock.now, time)
                if kind == _END_OF_STEP:
                    replica.end_step()
                else:
                    replica.start_step(time)
        for replica in self._replicas:
            replica.catch_up(clock.now)

    def _route(self, now: float) -> None:
        for cancel in self.client.pop_cancels(now + SAME_TIME_S):
            self.replica_of[cancel.id].deliver(cancel, now)
        for submit in self.client.pop_arrivals(now + SAME_TIME_S):
            index = self._router.choose(submit.prompt, self.loads)
            self.loads[index] += 1
            self.client.routed(submit.id, index)
            self.replica_of[submit.id] = self._replicas[index]
            self._replicas[index].deliver(submit, now)


class _Replica:
    """An engine and its port. Its clock runs ahead of the cluster's by the step that it is in."""

    def __init__(self, index: int, cluster: Cluster) -> None:
        self.next_event: tuple[float, int, int] | None = None
        self._index, self._cluster, self._client = index, cluster, cluster.client
        self._clock = VirtualClock(cluster.clock.now)
        self._engine = SimulatedEngine(cluster.machine, self._clock, self)
        self._inbox: list[Command] = []
        self._step: tuple[list[Output], Step] | None = None  # withheld until the cluster's clock reaches its end
        self._decodes: DecodePlan | None = None  # the steps that it is sleeping through
        self._wakeup = math.inf

    def deliver(self, command: Command, now: float) -> None:
        self._inbox.append(command)
        if self._step is None:
            self.catch_up(now)
            self._schedule(now if now > self._clock.now + SAME_TIME_S else self._clock.now, _START_OF_STEP)

    def catch_up(self, until: float) -> None:
        if self._decodes is not None:
            decodes, self._decodes = self._decodes, None
            self._engine.fast_forward(decodes, until)

    def start_step(self, time: float) -> None:
        if self._decodes is not None:
            self.catch_up(time)
            self._schedule(self._clock.now, _START_OF_STEP)
            return
        self._clock.now = time
        if self._cluster.bulk and not self._inbox and (decodes := self._engine.plan_decodes()) is not None:
            wakeup = self._earliest_end(decodes)
            if wakeup > time + _MIN_SLEEP_S:
                self._decodes = decodes
                self._schedule(wakeup, _START_OF_STEP)
                return
        commands, self._inbox = self._inbox, []
        self._wakeup = self._engine.step(commands)
        if self._step is not None:
            self._schedule(self._clock.now, _END_OF_STEP)
        else:
            self._schedule_next_step()

    def end_step(self) -> None:
        assert self._step
        (outputs, step), self._step = self._step, None
        self._send(outputs, step)
        self._schedule_next_step()

    def now(self) -> float:
        return self._clock.now

    def send(self, outputs: list[Output], step: Step | None) -> None:
        if step is None:
            self._send(outputs, None)
        else:
            self._step = outputs, step

    def tokens_before_cancel(self, requests: list[Request]) -> float:
        return self._client.tokens_before_cancel(requests)

    def send_decodes(self, requests: list[Request], times: list[float], first: Step | None, rest: DecodeSteps) -> None:
        self._client.steps_are_from(self._index)
        self._client.send_decodes(requests, times, first, rest)

    def _send(self, outputs: list[Output], step: Step | None) -> None:
        for output in outputs:
            if isinstance(output, Finished):
                self._cluster.loads[self._index] -= 1
                del self._cluster.replica_of[output.id]
        self._client.steps_are_from(self._index)
        self._client.send(outputs, step)

    def _earliest_end(self, decodes: DecodePlan) -> float:
        """No later than the clock after these steps, since a step's cost never falls as its context grows."""
        profile, executor, count = self._cluster.machine.profile, self._engine.executor, decodes.max_steps
        step_s = profile.device_s(decodes.first) - 2e-9  # the clock rounds to nanoseconds
        if executor.limits.depth > 1:
            end = executor.device_free_s + (count - 1) * step_s - 1e-9
        else:
            end = self._clock.now + count * (step_s + profile.host_s(decodes.first))
        return min(end, decodes.until)

    def _schedule_next_step(self) -> None:
        time = self._clock.now if self._inbox else max(self._wakeup, self._clock.now)
        if time < math.inf:
            self._schedule(time, _START_OF_STEP)

    def _schedule(self, time: float, kind: int) -> None:
        event = (time, kind, self._index)
        if event != self.next_event:
            self.next_event = event
            heapq.heappush(self._cluster.events, event)
