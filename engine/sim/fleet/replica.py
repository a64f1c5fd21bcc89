"""One engine of a fleet: the real scheduler and KV cache, over an executor that only moves a clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import countOf

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.engine_core import EngineCore
from cbench.engine.core.limits import Limits
from cbench.engine.core.multi_step import DecodePlan, plan_decodes, run_decodes
from cbench.engine.core.outputs import Finished, Output, Plan, Step
from cbench.engine.core.policies import SchedulingPolicy
from cbench.engine.core.request import Cancel, Command
from cbench.engine.core.scheduler import Scheduler
from cbench.engine.sim.fleet.events import Actor, Agenda, EventKind, Receiver
from cbench.engine.sim.fleet.executor import SAME_TIME_S, SimulatedExecutor, VirtualClock
from cbench.engine.sim.fleet.routers import ReplicaSnapshot
from cbench.engine.sim.fleet.step_log import StepLog
from cbench.engine.sim.machine import Machine
from cbench.engine.sim.model.deployment import Pool
from cbench.engine.user_policy import make_policy

_ENDS, _STARTS = EventKind.STEP_ENDS, EventKind.STEP_STARTS
_MIN_SLEEP_S = 1e-6


@dataclass(frozen=True)
class Site:
    """What the replicas of a pool have in common."""

    pool: Pool
    machine: Machine
    scheduler_type: Callable[[EngineOptions, Limits, SchedulingPolicy | None], Scheduler]
    receiver: Receiver
    clock: VirtualClock  # the fleet's
    agenda: Agenda
    log: StepLog

    def make_scheduler(self) -> Scheduler:
        options = self.machine.options
        scheduler = self.scheduler_type(options, self.machine.limits, make_policy(options))
        scheduler.group.on_tokens = self.receiver.receive_unwatched
        return scheduler

    def record_decodes(
        self,
        scheduler: Scheduler,
        engine: int,
        decodes: DecodePlan,
        in_flight: Plan | None,
        times: tuple[float, list[float]],
    ) -> Plan | None:
        """Do what the engine's step would have done, from a time on, for steps with these ends.

        Returns the plan that is then in flight.
        """
        now, end_times = times
        if in_flight:
            sampled = [0] * in_flight.step.samples
            self.log.append(scheduler.update_from_output(in_flight, sampled, end_times[0]), engine)
            if scheduler.outputs:
                self.receiver.receive(scheduler.take_outputs(), end_times[0])
        steps = run_decodes(scheduler, decodes, now, end_times)
        self.log.extend(steps, engine)
        return scheduler.group.last_plan if steps.overlap else None


class Replica(Actor):
    """Its clock runs ahead of the fleet's by the step that it is in.

    With plain decode steps ahead, it sleeps until the last of them could begin, and catches up on them when it wakes or
    when a command comes. So other replicas' requests cost it nothing. A replica that is alone has nobody to wait for,
    and takes the fleet's clock along.
    """

    def __init__(self, site: Site, number: int, next_due: Callable[[], float] | None = None) -> None:
        """Only a replica that is alone is told when the client's next command is due."""
        super().__init__(site.agenda)
        self.number, self.snapshot = number, ReplicaSnapshot(number)  # of no use to one that is alone
        self._site, self._client, self._log, self._next_due = site, site.receiver, site.log, next_due
        self._clock = site.clock if next_due else VirtualClock(site.clock.now)
        self._log_key = site.log.add_engine(site.pool, number, 0)
        self._executor, self._scheduler = SimulatedExecutor(site.machine, self._clock), site.make_scheduler()
        self._engine = EngineCore(self._scheduler, self._executor, self)
        self._inbox: list[Command] = []
        self._withheld: list[Output] = []  # until the fleet's clock reaches the end of their step
        self._decodes: DecodePlan | None = None  # the steps that it is sleeping through
        self._wakeup, self.last_finish_s = math.inf, -math.inf

    def deliver(self, command: Command, now: float, rank_number: int | None = None) -> None:
        """The engine takes it before its next step."""
        self._inbox.append(command)
        if self._decodes is not None:
            self._catch_up(now)
        if not isinstance(command, Cancel):
            self.snapshot.unfinished += 1
            self._client.routed(command.id, (self.number, None))
        elif request := self._scheduler.requests.get(command.id):
            self._scheduler.ungroup(request)  # its client may need the tokens so far at once, for the next turn
        if not self._withheld:
            self.expect(now if now > self._clock.now + SAME_TIME_S else self._clock.now, _STARTS)

    def begin(self, time: float) -> None:
        clock, self.next_event = self._clock, None
        if self._decodes is not None:
            self._catch_up(time)
            self.expect(clock.now, _STARTS)
            return
        clock.now, commands, self._inbox = time, self._inbox, []
        if not commands and (decodes := self._plan_decodes()):
            if self._next_due:
                due = self._next_due()
                self._run_decodes(decodes, due)
                if due <= clock.now + SAME_TIME_S:
                    self.expect(clock.now, _STARTS)
                    return
            elif (wakeup := self._end_of_sleep(decodes)) > time + _MIN_SLEEP_S:
                self._decodes = decodes
                self.expect(wakeup, _STARTS)
                return
        self._wakeup = wakeup = self._engine.step(commands)
        if self._withheld:
            self.expect(clock.now, _ENDS)
        elif wakeup < math.inf:
            self.expect(wakeup if wakeup > clock.now else clock.now, _STARTS)

    def end(self, time: float) -> None:
        outputs, self._withheld, self.next_event = self._withheld, [], None
        self._hand_over(outputs)
        if self._inbox or self._wakeup < math.inf:
            self.expect(time if self._inbox else max(self._wakeup, time), _STARTS)

    def stop(self, now: float) -> None:
        """Give the client the tokens of the requests that are still running."""
        self._catch_up(now)
        for request in self._scheduler.running:
            self._scheduler.ungroup(request)
        del self._engine  # it refers to this replica, and a search would pile up such cycles

    # The engine's port

    def now(self) -> float:
        return self._clock.now

    def send(self, outputs: list[Output], step: Step | None) -> None:
        if step is not None:
            self._log.append(step, self._log_key)
        if not outputs:
            return
        # Tokens carry their time. Only an ending changes what the client and the router do next.
        if self._next_due or Finished not in map(type, outputs):
            self._client.receive(outputs, self._clock.now)
        elif step is None:
            self._hand_over(outputs)
        else:
            self._withheld = outputs

    def _hand_over(self, outputs: list[Output]) -> None:
        self.snapshot.unfinished -= countOf(map(type, outputs), Finished)
        self.last_finish_s = self._clock.now
        self._client.receive(outputs, self._clock.now)

    # Plain decode steps

    def _plan_decodes(self) -> DecodePlan | None:
        in_flight = self._engine.in_flight
        if in_flight:
            return plan_decodes(self._scheduler, in_flight[0][0])
        return plan_decodes(self._scheduler, None) if self._executor.limits.depth == 1 else None

    def _end_of_sleep(self, decodes: DecodePlan) -> float:
        return min(self._executor.earliest_end(decodes.first, decodes.max_steps), decodes.until)

    def _catch_up(self, until: float) -> None:
        if self._decodes is not None:
            decodes, self._decodes = self._decodes, None
            self._run_decodes(decodes, until)

    def _run_decodes(self, decodes: DecodePlan, until: float) -> None:
        """Those of the steps that are scheduled before `until`."""
        now, in_flight = self._clock.now, self._engine.in_flight
        if not (end_times := self._executor.run_decodes(decodes, min(until, decodes.until))):
            return
        earlier = in_flight.pop()[0] if in_flight else None
        if plan := self._site.record_decodes(self._scheduler, self._log_key, decodes, earlier, (now, end_times)):
            in_flight.append((plan, (self._executor.device_free_s, [0] * decodes.first.samples)))
