"""A real cluster of two nodes. The first test runs the others in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import CBENCH, Done, started, wait_until

ADDRESS = os.environ.get("CBENCH_TEST_RAY")
LOAD = {"requests": 80, "arrival": {"rate": 20}, "output_tokens": {"dist": "uniform", "min": 3, "max": 20}}
LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))"

if not ADDRESS:

    @pytest.mark.slow
    def test_on_a_cluster_in_a_network_namespace():
        pytest.importorskip("ray", reason="the ray extra is not installed")
        isolated = [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            '"$0" -c "$1" && shift && exec "$0" "$@"',
            sys.executable,
            LOOPBACK_UP,
        ]
        if not shutil.which("unshare") or subprocess.run([*isolated, "-c", ""], capture_output=True).returncode:
            pytest.skip("no network namespace can be made here")
        inner = ["-m", "tests.support.ray_cluster", sys.executable, "-m", "pytest", "-q", __file__]
        done = subprocess.run(
            [*isolated, *inner], cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0 and "4 passed" in done.stdout, done.stdout[-6000:] + done.stderr[-3000:]

else:

    def on_ray(cbench, command, *flags, **keys):
        return started(
            *CBENCH, command, "--workload", cbench.workload(**LOAD | keys), "--ray", ADDRESS, "--out", "ray", *flags
        )

    def ended(cbench, process):
        out, err = process.communicate(timeout=120)
        return Done(process.returncode, out, err, cbench.home / "ray")

    def test_a_run_has_the_requests_and_tokens_of_a_local_one(cbench, mock):
        server = mock()
        with on_ray(cbench, "run", "--url", server.url) as process:
            spread = ended(cbench, process)
        assert spread.code == 0, spread.err
        columns, client = (
            ["scheduled_s", "outcome", "prompt_tokens", "output_tokens"],
            spread.summary["contract"]["client"],
        )
        assert spread.requests[columns].equals(cbench.run("--url", server.url, **LOAD).requests[columns])
        assert client["workers"] == 2 and client["clock_offsets_ms"] == pytest.approx([0, 0], abs=20)

    def test_a_lost_worker_makes_the_result_partial(cbench, mock):
        server = mock()
        with on_ray(cbench, "run", "--url", server.url) as process:
            wait_until(lambda: len(server.load) > 10)
            cluster = psutil.Process().parent().children(recursive=True)
            next(
                p for p in cluster if p.is_running() and "cbench.harness.client.load.worker" in p.cmdline()
            ).parent().kill()
            done = ended(cbench, process)
        assert done.code == 1 and "was lost" in done.warnings["partial"] and 40 <= done.summary["requests"]["ok"] < 80

    def test_a_simulated_sweep_gives_the_points_of_a_local_one(cbench):
        flags = ("--simulate", cbench.profile(), "--max-seqs", "1,2,8")
        with on_ray(cbench, "sweep", *flags) as process:
            spread = ended(cbench, process)
        assert spread.code == 0, spread.err
        assert spread.json("sweep")["points"] == cbench.run(*flags, command="sweep", **LOAD).json("sweep")["points"]

    def test_a_plan_has_the_candidates_of_a_local_one(cbench):
        flags, keys = ("--gpu", cbench.profile(), "--max-seqs", 1), {"output_tokens": 1, "slo": {"ttft": "1s"}}
        with on_ray(cbench, "plan", *flags, **keys) as process:
            spread = ended(cbench, process)
        assert spread.code == 0, spread.err
        local = cbench.run(*flags, command="plan", **LOAD | keys).json("plan")
        assert local["best"] and spread.json("plan")["candidates"] == local["candidates"]
