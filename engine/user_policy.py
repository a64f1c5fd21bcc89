"""`--policy FILE.py:Class`: a user's scheduling policy, for the simulator and the real engine alike."""

import hashlib
import math
import reprlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.policies import POLICIES, RequestView, SchedulingPolicy


class Policy:
    """Subclass this, and run it with `--policy FILE.py:Class`. One instance is made for each engine."""

    preemptive: bool = False
    """Whether an arrival preempts running requests of a higher `priority` number when there is no room for it."""

    def priority(self, request: RequestView) -> float:
        """Lower goes first, and arrival order breaks ties. It is asked once, when the request arrives.

        A request has `prompt_tokens`, `max_tokens`, `arrival`, `tenant`, `priority` and `deadline`.
        """
        return 0


class _UserPolicy(SchedulingPolicy):
    def __init__(self, options: EngineOptions, policy: Policy, path: Path) -> None:
        super().__init__(options)
        self.preemptive = bool(policy.preemptive)
        self._policy, self._path = policy, path

    def priority(self, request: RequestView) -> float:
        with _naming_the_line(self._path, EngineError):
            priority: object = self._policy.priority(request)
        try:
            if isinstance(priority, Real) and not math.isnan(priority):
                return float(priority)
            problem = f"{reprlib.repr(priority)}; return a number"
        except OverflowError:
            problem = f"a number beyond {sys.float_info.max:.1e}; return a smaller one"
        raise EngineError(f"--policy {self.options.policy}: priority() returned {problem}")


def make_policy(options: EngineOptions) -> SchedulingPolicy:
    if not options.policy_file:
        return POLICIES[options.policy](options)
    path, name = Path(options.policy_file).expanduser(), options.policy.rpartition(":")[2]
    if not path.is_file():
        raise OptionError(f"--policy {options.policy}: there is no file {path}")
    with _naming_the_line(path, OptionError):
        names = runpy.run_path(str(path))
    classes = [key for key, value in names.items() if isinstance(value, type) and Policy in value.__mro__[1:]]
    if name not in classes:
        found = f"it has {', '.join(classes)}" if classes else f"write `class {name}(cbench.Policy):`"
        raise OptionError(f"--policy: {path} has no subclass of cbench.Policy named {name}; {found}")
    with _naming_the_line(path, OptionError):
        return _UserPolicy(options, names[name](), path)


def policy_digest(options: EngineOptions) -> dict[str, str]:
    """For an engine's description, so that a run says which version of the file it ran."""
    if not options.policy_file:
        return {}
    return {"policy_sha256": hashlib.sha256(Path(options.policy_file).expanduser().read_bytes()).hexdigest()}


@contextmanager
def _naming_the_line(path: Path, kind: type[EngineError]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        message = str(error)
        if isinstance(error, SyntaxError) and not lines:
            lines, message = [error.lineno], error.msg
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise kind(f"the policy failed at {place}: {type(error).__name__}: {message}") from error
