"""The engine's step, and the loop around it: synchronous, with overlap scheduling, or in virtual time."""

from collections import deque
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from cbench.engine.core.baselines import SCHEDULERS
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import Output, Plan, Step
from cbench.engine.core.policies import SchedulingPolicy
from cbench.engine.core.request import Command
from cbench.engine.core.scheduler import Scheduler

Handle = TypeVar("Handle")


class Executor(Protocol[Handle]):
    """Runs plans strictly in the order of their launch, so a freed block can be reused at once."""

    limits: Limits

    def launch(self, plan: Plan) -> Handle: ...

    def collect(self, handle: Handle) -> list[int]:
        """Wait for the step. Returns one token for each sampled position, in the order of `plan.scheduled`."""


class OutputPort(Protocol):
    """An engine's clock, and where its outputs go."""

    def now(self) -> float: ...

    def send(self, outputs: list[Output], step: Step | None) -> None: ...


class Port(OutputPort, Protocol):
    """The loop's only contact with the world."""

    def receive(self, until: float) -> Iterable[Command] | None:
        """The commands that have arrived, waiting for one no later than `until`. None ends the loop."""


class EngineCore(Generic[Handle]):
    def __init__(self, scheduler: Scheduler, executor: Executor[Handle], port: OutputPort) -> None:
        self.scheduler, self.executor, self.port = scheduler, executor, port
        self.in_flight: deque[tuple[Plan, Handle]] = deque()

    def step(self, commands: Iterable[Command] = ()) -> float:
        """Apply the commands, launch a step and finish one. Returns when to call again if no command arrives.

        With overlap scheduling, the step that finishes is the one that the previous call launched.
        """
        scheduler, executor, port, in_flight = self.scheduler, self.executor, self.port, self.in_flight
        now = port.now()
        if commands:
            scheduler.apply(commands, now)
        plan = scheduler.schedule(now)
        if scheduler.outputs:  # rejections and cancellations need not wait for the step
            port.send(scheduler.take_outputs(), None)
        if plan is not None:
            in_flight.append((plan, executor.launch(plan)))
        if not in_flight:
            return scheduler.next_wakeup()
        if plan is None or len(in_flight) == executor.limits.depth:
            plan, handle = in_flight.popleft()
            sampled = executor.collect(handle)
            step = scheduler.update_from_output(plan, sampled, port.now())
            port.send(scheduler.take_outputs(), step)
        return now if in_flight or scheduler.requests else scheduler.next_wakeup()


def make_scheduler(
    options: EngineOptions, executor: Executor[Handle], policy: SchedulingPolicy | None = None
) -> Scheduler:
    return SCHEDULERS[options.batching](options, executor.limits, policy)


def run_loop(scheduler: Scheduler, executor: Executor[Handle], port: Port) -> None:
    core, wakeup = EngineCore(scheduler, executor, port), scheduler.next_wakeup()
    while (commands := port.receive(wakeup)) is not None:
        wakeup = core.step(commands)
