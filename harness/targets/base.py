"""What the studies ask of a target."""

from collections.abc import Callable
from threading import Event
from typing import NamedTuple, Protocol

from cbench.harness.results.config import TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import RecordBatch
from cbench.harness.workload.schedule.schedule import Schedule

Log = Callable[[str], None]


class TargetWords(NamedTuple):
    """How a command line chooses a target, for the commands that a report offers."""

    options: list[str]  # without --url, whose values the target itself redacts
    withheld: list[str]  # flags whose values may be secret


class Target(Protocol):
    words: TargetWords | None
    simulated: bool
    max_workers: int  # load workers that a run could have

    def prepare(self, schedule: Schedule) -> None:
        """Raises if the schedule cannot be run. Nothing has been written by then."""

    def run(self, schedule: Schedule, salt: str, on_batch: Callable[[RecordBatch], None], stop: Event) -> None:
        """If it fails or is stopped, it first delivers what it has."""

    def wait_until_idle(self) -> None:
        """Wait until nothing of the last schedule is left in the server."""

    def config(self) -> TargetConfig: ...

    def take_warnings(self) -> list[RunWarning]: ...

    def server_log(self) -> str:
        """What a server that we started has printed."""
