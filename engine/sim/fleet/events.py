"""What can happen in a fleet, and the client that it serves."""

from enum import IntEnum
from typing import Protocol

from cbench.engine.core.outputs import Output
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.sim.fleet.executor import Times


class EventKind(IntEnum):
    """Events of the same time happen in this order. The client's commands that are due come before a step starts."""

    STEP_ENDS = 0
    STEP_STARTS = 1


Event = tuple[float, EventKind, int]  # its time, its kind, and the number of the replica that it happens to


class Client(Protocol):
    """Where a fleet's commands come from, and where its outputs go."""

    def next_due(self) -> float: ...

    def is_waiting(self) -> bool:
        """Whether the fleet has any of its requests."""

    def pop_cancels(self, now: float) -> list[Cancel]: ...

    def pop_arrivals(self, now: float) -> list[Submit]: ...

    def routed(self, request_id: int, replica: int) -> None: ...

    def replica_of(self, request_id: int) -> int: ...

    def receive(self, outputs: list[Output], now: float) -> None: ...

    def receive_unwatched(self, request_id: int, times: Times) -> None:
        """The request got one token at each of the times."""
