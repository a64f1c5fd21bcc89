"""cbench from Python. The names in `__all__` are public; all submodules are private."""

from typing import TYPE_CHECKING

from cbench._checkout import CHECKOUT

if CHECKOUT:
    __path__.append(str(CHECKOUT))

from cbench.harness.api import Result, StudyResult, calibrate, capacity, compare, history, load, plan, run, sweep, tune
from cbench.harness.errors import BadInput, CbenchError

if TYPE_CHECKING:
    from cbench.engine.user_policy import Policy

__all__ = [
    "BadInput",
    "CbenchError",
    "Policy",
    "Result",
    "StudyResult",
    "calibrate",
    "capacity",
    "compare",
    "history",
    "load",
    "plan",
    "run",
    "sweep",
    "tune",
]


def __getattr__(name: str) -> object:
    """`Policy` imports the engine's core and pydantic, which `cbench --help` should not wait for."""
    if name != "Policy":
        raise AttributeError(f"module 'cbench' has no attribute {name!r}")
    from cbench.engine.user_policy import Policy

    return Policy
