"""Replicas of one machine, and the router that chooses among them."""

import math
from collections.abc import Callable

from cbench.engine.core.config import CACHE_ROUTERS
from cbench.engine.core.description import ReplicaLife
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.sim.fleet.events import Place
from cbench.engine.sim.fleet.ranks import RankedReplica
from cbench.engine.sim.fleet.replica import Replica, Site
from cbench.engine.sim.fleet.routers import ReplicaSnapshot, make_router

NextDue = Callable[[], float] | None


class ReplicaPool:
    def __init__(self, site: Site, next_due: NextDue = None) -> None:
        """`next_due` is the client's, if no other pool serves it."""
        machine, layout, self._site = site.machine, site.machine.layout, site
        self.lives: list[ReplicaLife] = []  # only if they come and go
        self._replicas: dict[int, Replica | RankedReplica] = {}  # by number
        self._snapshots: list[ReplicaSnapshot] = []  # of those that take requests
        for number in range(layout.replicas):
            self._add_replica(number, next_due if layout.replicas == 1 else None)
        # A decode pool computes no prompt, so it has little to gain from a prefix.
        name = machine.options.router
        name = "least-loaded" if site.pool == "decode" and name in CACHE_ROUTERS else name
        self._router = make_router(name, machine.limits, layout.dp)
        self._has_choice = layout.replicas > 1 or machine.options.is_scaled

    def submit(self, submit: Submit, now: float) -> None:
        snapshots = self._snapshots
        number = snapshots[self._router.choose(submit, snapshots)].number if self._has_choice else 0
        self._replicas[number].deliver(submit, now)

    def cancel(self, cancel: Cancel, now: float, place: Place) -> None:
        self._replicas[place[0]].deliver(cancel, now, place[1])

    def stop(self, now: float, until: float = -math.inf) -> None:
        for replica in self._replicas.values():
            replica.stop(now)

    def _add_replica(self, number: int, next_due: NextDue = None) -> None:
        site = self._site
        replica = RankedReplica(site, number) if site.machine.layout.dp > 1 else Replica(site, number, next_due)
        self._replicas[number] = replica
        self._snapshots.append(replica.snapshot)
