"""The event loop: pools of replicas behind their routers, on one virtual clock."""

import heapq
import math
from collections.abc import Callable

from cbench.engine.core.baselines import SCHEDULERS
from cbench.engine.core.description import ReplicaLife
from cbench.engine.sim.fleet.disaggregation import DisaggregatedPools
from cbench.engine.sim.fleet.events import Agenda, Client, EventKind
from cbench.engine.sim.fleet.executor import SAME_TIME_S, VirtualClock
from cbench.engine.sim.fleet.replica import Site
from cbench.engine.sim.fleet.scaled_pool import make_pool
from cbench.engine.sim.fleet.step_log import StepLog
from cbench.engine.sim.machine import Machine


def run_fleet(
    machine: Machine,
    clock: VirtualClock,
    client: Client,
    log: StepLog,
    should_stop: Callable[[], bool],
    span_s: float = -math.inf,
) -> list[ReplicaLife]:
    """Returns the replicas of a pool that is scaled, which goes on for at least `span_s`."""
    agenda, starts = Agenda(), EventKind.STEP_STARTS
    site = Site("", machine, SCHEDULERS[machine.options.batching], client, clock, agenda, log)
    fleet = DisaggregatedPools(site, client) if machine.prefill else make_pool(site, client.next_due)
    events, actors = agenda.events, agenda.actors
    while not should_stop() and ((due := client.next_due()) < math.inf or client.is_waiting()):
        time, kind, address = events[0]
        if due < time or (kind is starts and due <= time + SAME_TIME_S):
            now = clock.now = max(clock.now, min(due, time))
            for cancel in client.pop_cancels(now + SAME_TIME_S):
                fleet.cancel(cancel, now, client.place_of(cancel.id))
            for submit in client.pop_arrivals(now + SAME_TIME_S):
                fleet.submit(submit, now)
        elif heapq.heappop(events) is (actor := actors[address]).next_event:
            if time > clock.now:
                clock.now = time
            if kind is starts:
                actor.begin(time)
            else:
                actor.end(time)
    fleet.stop(clock.now, -math.inf if should_stop() else span_s)
    actors.clear()  # they refer to the agenda, and a search would pile up such cycles
    return fleet.lives
