"""Running from a checkout, where `harness`, `engine`, `templates` and `workloads` stand beside this package.

A wheel has them inside it.
"""

import os
import sys
from pathlib import Path

_PARENT = Path(__file__).resolve().parents[1]
CHECKOUT = None if (Path(__file__).parent / "harness").is_dir() else _PARENT


def module_command(module: str) -> list[str]:
    """`-P` keeps the user's working directory, and so their own `engine.py` or `numpy.py`, off the child's path."""
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    """An environment in which a child process imports this copy of cbench."""
    if not CHECKOUT:
        return dict(os.environ)
    paths = filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
