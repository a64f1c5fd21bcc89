import math

import pytest

from cbench.engine.runtime import memory
from cbench.engine.runtime.cgroup import cgroup_limit
from cbench.engine.runtime.cpu import process

V1 = "5:memory:/jobs/7\n4:cpu,cpuacct:/jobs/7\n1:name=systemd:/\n0::/"
CASES = {
    "v2 container": ("0::/", {"cpu.max": "150000 100000", "memory.max": 4096}, 1.5, 4096),
    "v2 without limits": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
    "v2 nested": (
        "0::/a/b:c",
        {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "max 100000", "a/memory.max": 9000, "a/b:c/memory.max": 800},
        2,
        800,
    ),
    "v1 nested": (
        V1,
        {"cpu/jobs/7/cpu.cfs_quota_us": -1, "cpu/jobs/7/cpu.cfs_period_us": 100000}
        | {"cpu/jobs/cpu.cfs_quota_us": 150000, "cpu/jobs/cpu.cfs_period_us": 50000}
        | {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/jobs/7/memory.limit_in_bytes": 512},
        3,
        512,
    ),
    "v1 container": (
        V1,
        {"memory/memory.limit_in_bytes": 2048, "memory/other/memory.limit_in_bytes": 1},
        math.inf,
        2048,
    ),
    "not Linux": (None, {}, math.inf, math.inf),
}


@pytest.mark.parametrize("name", CASES)
def test_the_tightest_limit_on_the_process_s_group_or_an_ancestor_is_found(tmp_path, name):
    membership, limits, cores, size = CASES[name]
    files = {f"sys/fs/cgroup/{path}": text for path, text in limits.items()}
    for path, text in (files | {"proc/self/cgroup": membership} if membership else {}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert (cgroup_limit("cpu", tmp_path), cgroup_limit("memory", tmp_path)) == (cores, size)


def test_threads_and_free_memory_keep_within_the_limits(monkeypatch):
    for module in (process, memory):
        monkeypatch.setattr(module, "cgroup_limit", {"cpu": 0.5, "memory": 1 << 20}.get)
    assert process.default_threads() == 1 and memory.free_host_bytes() < 1 << 20
