"""How a study tells of itself as it goes. This one is silent; the command line's draws."""

from collections.abc import Iterator
from contextlib import contextmanager

from cbench.harness.analysis.live import Live


class Progress:
    def log(self, text: str) -> None:
        pass

    @contextmanager
    def watching(self, label: str, live: Live) -> Iterator[None]:
        yield
