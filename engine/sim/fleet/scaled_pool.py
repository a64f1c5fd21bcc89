"""A pool whose replicas come and go."""

import math
from collections import deque
from itertools import count

from cbench.engine.core.description import ReplicaLife
from cbench.engine.core.request import Cancel
from cbench.engine.sim.fleet.autoscaler import Scaler, make_scaler
from cbench.engine.sim.fleet.events import Actor, EventKind, Place
from cbench.engine.sim.fleet.pool import NextDue, ReplicaPool
from cbench.engine.sim.fleet.replica import Site


class ScaledPool(ReplicaPool, Actor):
    """A new replica costs at once, and serves after the start-up time with an empty cache. A removed one drains.

    As in a ReplicaSet, those that are still starting are removed first, and then the newest. A replica takes the lowest
    number that is free.
    """

    def __init__(self, site: Site, scaler: Scaler) -> None:
        Actor.__init__(self, site.agenda)
        ReplicaPool.__init__(self, site)
        now, self._scaler, self._is_prefill = site.clock.now, scaler, site.pool == "prefill"
        self.lives = [ReplicaLife(number, now, now, self._is_prefill) for number in self._replicas]
        self._serving, self._starting, self._draining = list(self.lives), deque[ReplicaLife](), list[ReplicaLife]()
        self._look_s = scaler.next_look(now)
        self.expect(self._look_s, EventKind.POOL_CHANGES)

    def end(self, time: float) -> None:
        self._join(time)
        if time >= self._look_s:
            self._resize(time)
            self._join(time)  # those with no start-up time
            self._look_s = self._scaler.next_look(time)
        self._retire()
        self.expect(
            min(self._look_s, self._starting[0].ready_s if self._starting else math.inf), EventKind.POOL_CHANGES
        )

    def cancel(self, cancel: Cancel, now: float, place: Place) -> None:
        """A prefill replica may be gone before the blocks of its last prompt are released."""
        if place[0] in self._replicas:
            super().cancel(cancel, now, place)

    def stop(self, now: float, until: float = -math.inf) -> None:
        """An idle pool goes on being scaled until the end of the load's span."""
        while self.next_event and self.next_event[0] < until:
            self.end(self.next_event[0])
        self._retire()
        super().stop(now)

    def _resize(self, now: float) -> None:
        serving, starting = self._serving, self._starting
        unfinished = sum(snapshot.unfinished for snapshot in self._snapshots)
        wanted = self._scaler.wanted(now, unfinished, len(serving), len(starting))
        self._retire()
        while len(serving) + len(starting) < wanted:
            taken = {life.number for life in (*serving, *starting, *self._draining)}
            number = next(number for number in count() if number not in taken)
            starting.append(ReplicaLife(number, now, round(now + self._scaler.startup_s, 9), self._is_prefill))
            self.lives.append(starting[-1])
        while len(serving) + len(starting) > wanted:
            if starting:
                life = starting.pop()
                life.removed_s = life.gone_s = now
                continue
            life = serving.pop()
            life.removed_s = now
            self._draining.append(life)
            self._snapshots.pop()
            self._router.forget(life.number)

    def _join(self, now: float) -> None:
        while self._starting and self._starting[0].ready_s <= now:
            self._serving.append(life := self._starting.popleft())
            self._add_replica(life.number)

    def _retire(self) -> None:
        for life in [life for life in self._draining if not self._replicas[life.number].snapshot.unfinished]:
            replica = self._replicas.pop(life.number)
            life.gone_s = max(life.removed_s or 0, replica.last_finish_s)
            self._draining.remove(life)
            replica.stop(self._site.clock.now)
            self._site.agenda.remove(replica)


def make_pool(site: Site, next_due: NextDue = None) -> ReplicaPool:
    scaler = make_scaler(site.machine.options, site.clock.now)
    return ScaledPool(site, scaler) if scaler else ReplicaPool(site, next_due)
