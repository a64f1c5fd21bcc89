"""The limits that Linux control groups set on this process, as in a container or a batch job."""

import math
from contextlib import suppress
from pathlib import Path

# For each controller, the files of its limit in cgroup v2 and in v1. A limit of two numbers is a quota and its period.
_FILES = {
    "cpu": (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    "memory": (["memory.max"], ["memory.limit_in_bytes"]),
}


def cgroup_limit(controller: str, root: Path = Path("/")) -> float:
    """Cores for `cpu` and bytes for `memory`, or infinity. The limits of a group's ancestors hold for it too."""
    limits, memberships = [math.inf], []
    with suppress(OSError):  # only Linux has them
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in memberships:
        if controllers and controller not in controllers.split(","):
            continue
        mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
        names = _FILES[controller][bool(controllers)]
        for folder in (group, *group.parents):
            # A container may see only its own group, at the top of the mount. No limit is "max" or -1.
            with suppress(OSError, ValueError):
                amount, *period = (int(word) for name in names for word in (mount / folder / name).read_text().split())
                limits.append(amount / math.prod(period) if amount > 0 else math.inf)
    return min(limits)
