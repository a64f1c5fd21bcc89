import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cuda
def test_the_gpu_checks_own_code_runs_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--cpu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert all(
        row in done.stdout
        for row in ("attention", "bucket edges", "overlap", "swap", "cbench run", "prefill", "generate_batch")
    )
