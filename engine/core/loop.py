"""The engine's one loop: synchronous, overlapped or in virtual time."""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from cbench.engine.core.baselines import SCHEDULERS
from cbench.engine.core.messages import Command, Output, Submit
from cbench.engine.core.options import EngineOptions
from cbench.engine.core.plan import Executor, Handle, Plan
from cbench.engine.core.scheduler import Scheduler
from cbench.engine.core.steps import Step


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
