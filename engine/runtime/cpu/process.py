"""Settings of the process that decide the CPU's speed."""

import ctypes
import math
import platform
from contextlib import suppress

import psutil

from cbench.engine.runtime.cgroup import cgroup_limit

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def default_threads() -> int:
    """One for each physical core. With four or fewer, reserving one for the client costs too much."""
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    with suppress(AttributeError):  # macOS has no affinity
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    cores = math.ceil(min(cores, cgroup_limit("cpu")))
    return cores if cores <= 4 else cores - 1


def keep_freed_memory() -> None:
    """glibc returns large buffers to the system, and every layer would fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
