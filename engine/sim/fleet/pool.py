"""Replicas of one machine, and the router that chooses among them."""

from collections.abc import Callable

from cbench.engine.core.config import CACHE_ROUTERS
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.sim.fleet.events import Place
from cbench.engine.sim.fleet.ranks import RankedReplica
from cbench.engine.sim.fleet.replica import Replica, Site
from cbench.engine.sim.fleet.routers import make_router


class ReplicaPool:
    def __init__(self, site: Site, next_due: Callable[[], float] | None = None) -> None:
        """`next_due` is the client's, if no other pool serves it."""
        machine, layout = site.machine, site.machine.layout
        next_due = next_due if layout.replicas == 1 else None
        self._replicas = [
            RankedReplica(site, number) if layout.dp > 1 else Replica(site, number, next_due)
            for number in range(layout.replicas)
        ]
        self._snapshots = [replica.snapshot for replica in self._replicas]
        # A decode pool computes no prompt, so it has little to gain from a prefix.
        name = machine.options.router
        name = "least-loaded" if site.pool == "decode" and name in CACHE_ROUTERS else name
        self._router = make_router(name, machine.limits, layout.dp)

    def submit(self, submit: Submit, now: float) -> None:
        replicas = self._replicas
        replicas[self._router.choose(submit, self._snapshots) if len(replicas) > 1 else 0].deliver(submit, now)

    def cancel(self, cancel: Cancel, now: float, place: Place) -> None:
        self._replicas[place[0]].deliver(cancel, now, place[1])

    def stop(self, now: float) -> None:
        for replica in self._replicas:
            replica.stop(now)
