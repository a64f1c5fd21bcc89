"""cbench from Python. The names in `__all__` are public; the packages `engine` and `harness` are private."""

from harness.api import Result, load, run
from harness.errors import BadInput, CbenchError

__all__ = ["BadInput", "CbenchError", "Result", "load", "run"]
