"""cbench from Python. The names in `__all__` are public; all submodules are private."""

from cbench._checkout import CHECKOUT

if CHECKOUT:
    __path__.append(str(CHECKOUT))

from cbench.engine.user_policy import Policy
from cbench.harness.api import Result, StudyResult, calibrate, capacity, compare, history, load, run, sweep, tune
from cbench.harness.errors import BadInput, CbenchError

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
    "run",
    "sweep",
    "tune",
]
