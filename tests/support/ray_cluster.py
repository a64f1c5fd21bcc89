"""Runs a command beside a two-node Ray cluster. Start it in a network namespace, so that Ray can reach nothing else."""

import os
import subprocess
import sys

import psutil

assert list(psutil.net_if_stats()) == ["lo"] or not any(s.isup for n, s in psutil.net_if_stats().items() if n != "lo")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

from ray.cluster_utils import Cluster  # noqa: E402

SMALL = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=SMALL | {"include_dashboard": False})
try:
    cluster.add_node(**SMALL)
    code = subprocess.run(sys.argv[1:], env=os.environ | {"CBENCH_TEST_RAY": cluster.address}).returncode
finally:
    cluster.shutdown()
sys.exit(code)
