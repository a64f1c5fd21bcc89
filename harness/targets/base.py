"""What the studies ask of a target."""

from collections.abc import Callable
from threading import Event
from typing import Any, Protocol

from cbench.harness.results.folder import Notice
from cbench.harness.results.records import Batch
from cbench.harness.workload.schedule.schedule import Schedule

Say = Callable[[str], None]


class Target(Protocol):
    simulated: bool
    most_workers: int  # load workers that a run could have

    def prepare(self, schedule: Schedule) -> None:
        """Raises if the schedule cannot be played. Nothing has been written by then."""

    def play(self, schedule: Schedule, salt: str, deliver: Callable[[Batch], None], stop: Event) -> None:
        """If it fails or is stopped, it first delivers what it has."""

    def settle(self) -> None:
        """Wait until nothing of the last schedule is left in the server."""

    def contract(self) -> dict[str, Any]: ...

    def take_notices(self) -> list[Notice]: ...

    def log(self) -> str:
        """What a server that we started has printed."""
