"""What can happen in a fleet, and the client that it serves."""

import heapq
from enum import IntEnum
from typing import Protocol

from msgspec import Struct

from cbench.engine.core.outputs import Output
from cbench.engine.core.request import Cancel, Submit
from cbench.engine.sim.fleet.executor import Times


class EventKind(IntEnum):
    """Events of the same time happen in this order. The client's commands that are due come before a step starts."""

    STEP_ENDS = 0
    TRANSFER_ENDS = 1
    POOL_CHANGES = 2
    STEP_STARTS = 3


Event = tuple[float, EventKind, int]  # its time, its kind, and the place among the actors of the one that it happens to

Place = tuple[int, int | None]  # a replica of a pool, and its rank if it has several


class Agenda:
    """A fleet's future events, and those to whom they happen."""

    def __init__(self) -> None:
        self.actors: list[Actor] = []
        # A heap that is never empty, and keeps events that were replaced.
        self.events: list[Event] = [(float("inf"), EventKind.STEP_STARTS, 0)]

    def remove(self, actor: "Actor") -> None:
        """One that expects nothing takes its place, so that its memory is freed."""
        self.actors[self.actors.index(actor)] = Actor(Agenda())


class Actor:
    """It expects one event at a time."""

    def __init__(self, agenda: Agenda) -> None:
        self.next_event: Event | None = None
        self._events, self._address = agenda.events, len(agenda.actors)
        agenda.actors.append(self)

    def expect(self, time: float, kind: EventKind) -> None:
        event = (time, kind, self._address)
        if event != self.next_event:
            self.next_event = event
            heapq.heappush(self._events, event)

    def begin(self, time: float) -> None:
        """A step starts."""

    def end(self, time: float) -> None:
        """A step or a transfer ends, or a pool changes."""


class Handover(Struct, gc=False):
    """A request's way from the prefill pool to the decode pool. What it did not get to is None."""

    prefill_replica: int = 0
    prefill_rank: int | None = None
    prefilled_s: float | None = None  # after its arrival
    decode_queue_s: float | None = None  # from then until its first token, but for the transfer
    transfer_s: float | None = None
    transferred_bytes: int | None = None


class Receiver(Protocol):
    """Where the outputs of a pool's replicas go."""

    def routed(self, request_id: int, place: Place) -> None: ...

    def receive(self, outputs: list[Output], now: float) -> None: ...

    def receive_unwatched(self, request_id: int, times: Times, counts: list[int]) -> None:
        """The request got tokens at each of the times: so many, or one if there are no counts."""


class Client(Receiver, Protocol):
    """Where a fleet's commands come from, and where its outputs go."""

    def next_due(self) -> float: ...

    def is_waiting(self) -> bool:
        """Whether the fleet has any of its requests."""

    def pop_cancels(self, now: float) -> list[Cancel]: ...

    def pop_arrivals(self, now: float) -> list[Submit]: ...

    def place_of(self, request_id: int) -> Place: ...

    def handed_over(self, request_id: int, handover: Handover) -> None:
        """It is told just before the request's last output."""
