"""The event loop: a pool of replicas behind a router, on one virtual clock."""

import heapq
import math
from collections.abc import Callable

from cbench.engine.core.request import Submit
from cbench.engine.sim.fleet.events import Client, Event, EventKind
from cbench.engine.sim.fleet.executor import SAME_TIME_S, VirtualClock
from cbench.engine.sim.fleet.replica import Replica
from cbench.engine.sim.fleet.routers import ROUTERS
from cbench.engine.sim.fleet.step_log import StepLog
from cbench.engine.sim.machine import Machine

_HANDLERS = {EventKind.STEP_ENDS: Replica.end_step, EventKind.STEP_STARTS: Replica.start_step}


class Pool:
    """Replicas of one machine, and the router that chooses among them."""

    def __init__(self, machine: Machine, replicas: list[Replica]) -> None:
        self._replicas = replicas
        self._snapshots = [replica.snapshot for replica in replicas]
        limits = machine.limits
        stretch = max(limits.max_context / limits.held_tokens(limits.max_context), 1)  # windows hold less of a prompt
        self._router = ROUTERS[machine.options.router](int(limits.kv_blocks * stretch))

    def choose(self, submit: Submit) -> Replica:
        return self._replicas[self._router.choose(submit, self._snapshots) if len(self._replicas) > 1 else 0]


def run_fleet(
    machine: Machine, clock: VirtualClock, client: Client, log: StepLog, should_stop: Callable[[], bool]
) -> None:
    starts, size = EventKind.STEP_STARTS, machine.layout.replicas
    events: list[Event] = [(math.inf, starts, 0)]  # a heap that is never empty, and keeps events that were replaced
    replicas = [Replica(number, machine, clock, events, client, log, is_alone=size == 1) for number in range(size)]
    pool = Pool(machine, replicas)
    while not should_stop() and ((due := client.next_due()) < math.inf or client.is_waiting()):
        time, kind, number = events[0]
        if due < time or (kind is starts and due <= time + SAME_TIME_S):
            now = clock.now = max(clock.now, min(due, time))
            for cancel in client.pop_cancels(now + SAME_TIME_S):
                replicas[client.replica_of(cancel.id)].deliver(cancel, now)
            for submit in client.pop_arrivals(now + SAME_TIME_S):
                replica = pool.choose(submit)
                client.routed(submit.id, replica.number)
                replica.deliver(submit, now)
        elif heapq.heappop(events) is replicas[number].next_event:
            if time > clock.now:
                clock.now = time
            _HANDLERS[kind](replicas[number], time)
    for replica in replicas:
        replica.stop(clock.now)
