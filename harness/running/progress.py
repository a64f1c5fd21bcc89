"""How a study reports its progress. This class is silent; the command line's subclass draws."""

from collections.abc import Iterator
from contextlib import contextmanager

from cbench.harness.analysis.live import LiveMetrics


class Progress:
    def log(self, text: str) -> None:
        pass

    @contextmanager
    def watching(self, label: str, live: LiveMetrics) -> Iterator[None]:
        yield
