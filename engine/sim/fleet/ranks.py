"""A replica of data-parallel ranks. Each has a scheduler and a KV cache, and all of them take every step together."""

import math
from bisect import insort
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from operator import attrgetter

from cbench.engine.core.config import CACHE_ROUTERS
from cbench.engine.core.multi_step import DecodePlan, plan_decodes
from cbench.engine.core.outputs import Finished, Output, Plan
from cbench.engine.core.request import Cancel, Command, Submit
from cbench.engine.sim.cost.profile import Prices, interpolate
from cbench.engine.sim.cost.terms import is_outside_graph, tokens
from cbench.engine.sim.fleet.events import Actor, EventKind
from cbench.engine.sim.fleet.executor import SAME_TIME_S, SimulatedExecutor, round_to_ns
from cbench.engine.sim.fleet.replica import Site
from cbench.engine.sim.fleet.routers import ReplicaSnapshot, make_router

_MAX_SLEEP_STEPS = 128  # a rank prices them all as it falls asleep, and an arrival may cut the sleep short


class _Rank:
    def __init__(self, site: Site, replica: int, number: int) -> None:
        self.snapshot, self.scheduler = ReplicaSnapshot(number), site.make_scheduler()
        self.log_key = site.log.add_engine(site.pool, replica, number)
        self.sample = SimulatedExecutor(site.machine, site.clock).sample
        self.inbox: list[Command] = []
        self.in_flight: deque[tuple[int, Plan, list[int]]] = deque()  # each with the number of the replica's step
        self.decodes: DecodePlan | None = None  # the steps that it is sleeping through
        self.asleep_since = 0, 0.0  # the replica's count of rounds, and the time


class RankedReplica(Actor):
    """A step takes as long as the slowest rank's own part, and then the part that the ranks share.

    In one round, the ranks plan a step and the oldest step in flight ends, as in `EngineCore.step`. A rank with plain
    decode steps ahead sleeps: it adds only its price to a round, and catches up when it wakes. While all of them sleep,
    the replica does too.
    """

    def __init__(self, site: Site, number: int) -> None:
        super().__init__(site.agenda)
        self.number, self.snapshot = number, ReplicaSnapshot(number)
        machine, self._site, self._now = site.machine, site, site.clock.now
        self._profile, self._depth = machine.profile, machine.limits.depth
        self._prices = Prices(machine.profile, with_shared=False)
        self._shared_ms = cache(partial(interpolate, machine.profile.replica_tokens_ms))
        self._ranks = [_Rank(site, number, rank) for rank in range(machine.layout.dp)]
        self._snapshots = [rank.snapshot for rank in self._ranks]
        router = machine.options.router
        self._router = make_router(router if router in CACHE_ROUTERS else "least-loaded", machine.limits)
        self._rank_of: dict[int, _Rank] = {}  # by request id
        self._awake: list[_Rank] = []  # in order: the ranks that have work and do not sleep
        self._asleep: dict[_Rank, Iterator[float]] = {}  # the prices of their own parts of the steps to come
        self._host_s: dict[_Rank, float] = {}  # of each that sleeps
        self._wake_at: dict[_Rank, int] = {}  # the count of rounds at which it must wake
        self._asleep_tokens = 0  # in each step
        self._round_ends: list[float] = []
        self._num_launched, self._device_free_s, self._last_end_s = 0, self._now, -math.inf
        self._step_ends: deque[float] = deque()  # of the steps in flight
        self._withheld: list[Output] = []  # until the fleet's clock reaches the end of their step
        self.last_finish_s = -math.inf

    def deliver(self, command: Command, now: float, rank_number: int | None = None) -> None:
        """A Cancel comes with the rank that its request was routed to."""
        self._catch_up(now)
        if isinstance(command, Submit):
            number = self._router.choose(command, self._snapshots)
            rank = self._rank_of[command.id] = self._ranks[number]
            self.snapshot.unfinished += 1
            rank.snapshot.unfinished += 1
            self._site.receiver.routed(command.id, (self.number, number))
        else:
            rank = self._ranks[rank_number or 0]
        self._wake(rank)
        rank.inbox.append(command)
        if isinstance(command, Cancel) and (request := rank.scheduler.requests.get(command.id)):
            rank.scheduler.ungroup(request)  # its client may need the tokens so far at once, for the next turn
        if not self._withheld:
            self.expect(now if now > self._now + SAME_TIME_S else self._now, EventKind.STEP_STARTS)

    def begin(self, time: float) -> None:
        self.next_event = None
        self._catch_up(time)
        if self._now > time + SAME_TIME_S:
            self.expect(self._now, EventKind.STEP_STARTS)
            return
        if not self._asleep:
            self._now = time
        elif min(self._wake_at.values()) == (rounds := len(self._round_ends)):
            for rank in [rank for rank, due in self._wake_at.items() if due == rounds]:
                self._wake(rank)
        step_s = self._round()
        if self._withheld:
            self.expect(self._now, EventKind.STEP_ENDS)
        elif self._asleep and not self._awake:  # their steps never get shorter, and an earlier one may be in flight
            later_rounds = max(min(self._wake_at.values()) - len(self._round_ends) - 1, 0)
            self.expect(self._now + later_rounds * ((step_s or 0) - 2e-9), EventKind.STEP_STARTS)
        elif step_s is not None:
            self.expect(self._now, EventKind.STEP_STARTS)
        elif (wakeup := min((rank.scheduler.next_wakeup() for rank in self._awake), default=math.inf)) < math.inf:
            self.expect(max(wakeup, self._now), EventKind.STEP_STARTS)

    def end(self, time: float) -> None:
        outputs, self._withheld, self.next_event = self._withheld, [], None
        self._hand_over(outputs)
        self.expect(time, EventKind.STEP_STARTS)

    def stop(self, now: float) -> None:
        """Give the client the tokens of the requests that are still running."""
        self._catch_up(now)
        for rank in self._ranks:
            self._wake(rank)
            for request in rank.scheduler.running:
                rank.scheduler.ungroup(request)

    def _round(self) -> float | None:
        """Returns the time of the step that it launched: zero if it only ended one, and None if it did neither."""
        own_s, host_s, num_tokens, is_eager = 0.0, 0.0, 0, False
        for rank in list(self._awake):
            if not rank.inbox and self._falls_asleep(rank):
                continue
            if plan := self._schedule(rank):
                step = plan.step
                own_s, host_s = max(own_s, self._prices.work_s(step)), max(host_s, self._prices.host_s(step))
                num_tokens += tokens(step)
                is_eager = is_eager or is_outside_graph(step, self._profile.graph_tokens)
                rank.in_flight.append((self._num_launched, plan, rank.sample(plan)))
            elif not (rank.in_flight or rank.scheduler.requests):
                self._awake.remove(rank)
        step_s = 0.0
        if self._asleep:
            own_s, host_s = max(own_s, *map(next, self._asleep.values())), max(host_s, *self._host_s.values())
        if num_tokens := num_tokens + self._asleep_tokens:
            step_s = max(own_s + 1e-3 * self._shared_ms(num_tokens), is_eager * 1e-3 * self._profile.launch_ms)
            self._launch(host_s, step_s)
        if self._step_ends and (not num_tokens or len(self._step_ends) == self._depth):
            self._collect()
            return step_s
        return step_s or None

    def _schedule(self, rank: _Rank) -> Plan | None:
        scheduler, commands, rank.inbox = rank.scheduler, rank.inbox, []
        scheduler.apply(commands, self._now)
        plan = scheduler.schedule(self._now)
        if scheduler.outputs:  # rejections and cancellations need not wait for the step
            self._hand_over(scheduler.take_outputs())
        return plan

    def _launch(self, host_s: float, step_s: float) -> None:
        self._now = max(self._now, round_to_ns(self._now + host_s))
        self._device_free_s = max(self._device_free_s, self._now) + step_s
        self._step_ends.append(self._device_free_s)
        self._num_launched += 1

    def _collect(self) -> None:
        number, last_end_s = self._num_launched - len(self._step_ends), self._last_end_s
        now = self._now = self._last_end_s = max(self._now, round_to_ns(self._step_ends.popleft()))
        self._round_ends.append(now)
        for rank in self._awake:
            if not rank.in_flight or rank.in_flight[0][0] != number:
                continue
            (_, plan, sampled), scheduler = rank.in_flight.popleft(), rank.scheduler
            scheduler.last_step_end = last_end_s  # it may have had no part in that step
            self._site.log.append(scheduler.update_from_output(plan, sampled, now), rank.log_key)
            if Finished in map(type, scheduler.outputs):  # only an ending changes what the client and routers do next
                self._withheld += scheduler.take_outputs()
            elif scheduler.outputs:
                self._site.receiver.receive(scheduler.take_outputs(), now)

    def _hand_over(self, outputs: list[Output]) -> None:
        for output in outputs:
            if isinstance(output, Finished):
                self.snapshot.unfinished -= 1
                self.last_finish_s = self._now
                self._rank_of.pop(output.id).snapshot.unfinished -= 1
        self._site.receiver.receive(outputs, self._now)

    # Plain decode steps

    def _falls_asleep(self, rank: _Rank) -> bool:
        if len(rank.in_flight) != self._depth - 1:
            return False
        decodes = plan_decodes(rank.scheduler, rank.in_flight[0][1] if rank.in_flight else None)
        if decodes is None or decodes.until < math.inf:
            return False
        first, count, rounds = decodes.first, min(decodes.max_steps, _MAX_SLEEP_STEPS), len(self._round_ends)
        rank.decodes, rank.asleep_since = decodes, (rounds, self._now)
        rank.scheduler.last_step_end = self._last_end_s
        self._awake.remove(rank)
        self._asleep[rank] = iter(self._prices.decode_s(first, decodes.contexts(count)))
        self._host_s[rank], self._wake_at[rank] = self._prices.host_s(first), rounds + count
        self._asleep_tokens += tokens(first)
        return True

    def _wake(self, rank: _Rank) -> None:
        if rank not in self._awake:
            insort(self._awake, rank, key=attrgetter("log_key"))
        if rank.decodes is None:
            return
        decodes, rank.decodes, (rounds, since_s) = rank.decodes, None, rank.asleep_since
        del self._asleep[rank], self._host_s[rank], self._wake_at[rank]
        self._asleep_tokens -= tokens(decodes.first)
        earlier, times = rank.in_flight.pop()[1] if rank.in_flight else None, (since_s, self._round_ends[rounds:])
        if plan := self._site.record_decodes(rank.scheduler, rank.log_key, decodes, earlier, times):
            rank.in_flight.append((self._num_launched - 1, plan, [0] * decodes.first.samples))
        if not self._asleep:
            self._round_ends.clear()

    def _catch_up(self, until: float) -> None:
        """The rounds that begin before then, while every rank sleeps."""
        if self._awake or not self._asleep:
            return
        prices, host_s = list(self._asleep.values()), max(self._host_s.values())
        shared_s = 1e-3 * self._shared_ms(self._asleep_tokens)
        for _ in range(min(self._wake_at.values()) - len(self._round_ends)):
            if self._now >= until - SAME_TIME_S:
                return
            self._launch(host_s, max(map(next, prices)) + shared_s)
            self._collect()
