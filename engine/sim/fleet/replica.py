"""One engine of a fleet: the real scheduler and KV cache, over an executor that only moves a clock."""

import heapq
import math
from operator import countOf

from cbench.engine.core.engine_core import EngineCore, make_scheduler
from cbench.engine.core.multi_step import DecodePlan, plan_decodes, run_decodes
from cbench.engine.core.outputs import Finished, Output, Step
from cbench.engine.core.request import Cancel, Command
from cbench.engine.sim.fleet.events import Client, Event, EventKind
from cbench.engine.sim.fleet.executor import SAME_TIME_S, SimulatedExecutor, VirtualClock
from cbench.engine.sim.fleet.routers import ReplicaSnapshot
from cbench.engine.sim.fleet.step_log import StepLog
from cbench.engine.sim.machine import Machine
from cbench.engine.user_policy import make_policy

_ENDS, _STARTS = EventKind.STEP_ENDS, EventKind.STEP_STARTS
_MIN_SLEEP_S = 1e-6


class Replica:
    """Its clock runs ahead of the fleet's by the step that it is in.

    With plain decode steps ahead, it sleeps until the last of them could begin, and catches up on them when it wakes or
    when a command comes. So other replicas' requests cost it nothing. A replica that is alone has nobody to wait for,
    and takes the fleet's clock along.
    """

    def __init__(
        self,
        number: int,
        machine: Machine,
        clock: VirtualClock,
        events: list[Event],
        client: Client,
        log: StepLog,
        *,
        is_alone: bool,
    ) -> None:
        self.number, self.snapshot = number, ReplicaSnapshot(number)  # of no use to one that is alone
        self.next_event: Event | None = None
        self._events, self._client, self._log, self._is_alone = events, client, log, is_alone
        self._clock = clock if is_alone else VirtualClock(clock.now)
        options = machine.options
        self._executor = SimulatedExecutor(machine.profile, machine.limits, self._clock, drafts=bool(options.speculate))
        self._scheduler = make_scheduler(options, self._executor, make_policy(options))
        self._scheduler.group.on_tokens = client.receive_unwatched
        self._engine = EngineCore(self._scheduler, self._executor, self)
        self._inbox: list[Command] = []
        self._withheld: list[Output] = []  # until the fleet's clock reaches the end of their step
        self._decodes: DecodePlan | None = None  # the steps that it is sleeping through
        self._wakeup = math.inf

    def deliver(self, command: Command, now: float) -> None:
        """The engine takes it before its next step."""
        self._inbox.append(command)
        if self._decodes is not None:
            self._catch_up(now)
        if not isinstance(command, Cancel):
            self.snapshot.unfinished += 1
        elif request := self._scheduler.requests.get(command.id):
            self._scheduler.ungroup(request)  # its client may need the tokens so far at once, for the next turn
        if not self._withheld:
            self._expect(now if now > self._clock.now + SAME_TIME_S else self._clock.now, _STARTS)

    def start_step(self, time: float) -> None:
        clock, self.next_event = self._clock, None
        if self._decodes is not None:
            self._catch_up(time)
            self._expect(clock.now, _STARTS)
            return
        clock.now, commands, self._inbox = time, self._inbox, []
        if not commands and (decodes := self._plan_decodes()):
            if self._is_alone:
                due = self._client.next_due()
                self._run_decodes(decodes, due)
                if due <= clock.now + SAME_TIME_S:
                    self._expect(clock.now, _STARTS)
                    return
            elif (wakeup := self._end_of_sleep(decodes)) > time + _MIN_SLEEP_S:
                self._decodes = decodes
                self._expect(wakeup, _STARTS)
                return
        self._wakeup = wakeup = self._engine.step(commands)
        if self._withheld:
            self._expect(clock.now, _ENDS)
        elif wakeup < math.inf:
            self._expect(wakeup if wakeup > clock.now else clock.now, _STARTS)

    def end_step(self, time: float) -> None:
        outputs, self._withheld, self.next_event = self._withheld, [], None
        self._hand_over(outputs)
        if self._inbox or self._wakeup < math.inf:
            self._expect(time if self._inbox else max(self._wakeup, time), _STARTS)

    def stop(self, now: float) -> None:
        """Give the client the tokens of the requests that are still running."""
        self._catch_up(now)
        for request in self._scheduler.running:
            self._scheduler.ungroup(request)
        del self._engine  # it refers to this replica, and a search would pile up such cycles

    def _expect(self, time: float, kind: EventKind) -> None:
        event = (time, kind, self.number)
        if event != self.next_event:
            self.next_event = event
            heapq.heappush(self._events, event)

    # The engine's port

    def now(self) -> float:
        return self._clock.now

    def send(self, outputs: list[Output], step: Step | None) -> None:
        if step is not None:
            self._log.append(step, self.number)
        if not outputs:
            return
        # Tokens carry their time. Only an ending changes what the client and the router do next.
        if self._is_alone or Finished not in map(type, outputs):
            self._client.receive(outputs, self._clock.now)
        elif step is None:
            self._hand_over(outputs)
        else:
            self._withheld = outputs

    def _hand_over(self, outputs: list[Output]) -> None:
        self.snapshot.unfinished -= countOf(map(type, outputs), Finished)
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
        """Do what the engine's step would do for each of the steps that is scheduled before `until`."""
        now, in_flight, scheduler = self._clock.now, self._engine.in_flight, self._scheduler
        end_times = self._executor.run_decodes(decodes.first, decodes.max_steps, min(until, decodes.until))
        if not end_times:
            return
        if in_flight:
            plan, (_, sampled) = in_flight.pop()
            self._log.append(scheduler.update_from_output(plan, sampled, end_times[0]), self.number)
            if scheduler.outputs:
                self._client.receive(scheduler.take_outputs(), end_times[0])
        steps = run_decodes(scheduler, decodes, now, end_times)
        self._log.extend(steps, self.number)
        if steps.overlap:
            in_flight.append((scheduler.group.last_plan, (self._executor.device_free_s, [0] * decodes.first.samples)))
