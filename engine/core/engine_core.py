"""The engine's one loop: synchronous, overlapped or in virtual time."""

from collections import deque
from collections.abc import Iterable
from typing import Protocol, TypeVar

from cbench.engine.core.baselines import SCHEDULERS
from cbench.engine.core.config import EngineOptions, Limits
from cbench.engine.core.outputs import Output, Plan, Step
from cbench.engine.core.request import Command, Submit
from cbench.engine.core.scheduler import Scheduler

Handle = TypeVar("Handle")


class Executor(Protocol[Handle]):
    """Runs plans strictly in the order of their launch, which lets a freed block be reused at once."""

    limits: Limits

    def launch(self, plan: Plan) -> Handle: ...

    def collect(self, handle: Handle) -> list[int]:
        """Wait for the step. Gives one token for each sampled position, in the order of the entries."""


class Port(Protocol):
    """The loop's only contact with the world."""

    def now(self) -> float: ...

    def receive(self, until: float) -> Iterable[Command] | None:
        """The commands that have come, waiting for one no later than `until`. None ends the loop."""

    def send(self, outputs: list[Output], step: Step | None) -> None: ...


def make_scheduler(options: EngineOptions, executor: Executor[Handle]) -> Scheduler:
    return SCHEDULERS[options.batching](options, executor.limits)


def run_loop(scheduler: Scheduler, executor: Executor[Handle], port: Port) -> None:
    in_flight: deque[tuple[Plan, Handle]] = deque()
    depth = executor.limits.depth
    wakeup = scheduler.next_wakeup()
    while (commands := port.receive(wakeup)) is not None:
        now = port.now()
        for command in commands:
            if isinstance(command, Submit):
                scheduler.submit(command)
            else:
                scheduler.cancel(command, now)
        plan = scheduler.plan(now)
        if refused := scheduler.take_outputs():  # these need not wait for the step
            port.send(refused, None)
        if plan:
            in_flight.append((plan, executor.launch(plan)))
        wakeup = now if in_flight else scheduler.next_wakeup()
        if in_flight and (not plan or len(in_flight) == depth):
            plan, handle = in_flight.popleft()
            step = scheduler.commit(plan, executor.collect(handle), port.now())
            port.send(scheduler.take_outputs(), step)
