import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import CBENCH, TINY


@pytest.mark.parametrize(
    "command", ["run", "sweep", "capacity", "tune", "compare", "report", "export", "workload", "calibrate", "serve"]
)
def test_each_command_is_listed_and_has_help(cbench, command):
    assert command in cbench("--help").out and f"Usage: cbench {command}" in cbench(command, "-h").out


def test_help_loads_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cbench", "--help"], capture_output=True, text=True
    ).stderr
    assert "typer" in imports and not any(name in imports for name in ("numpy", "pydantic", "torch"))


def test_a_simulated_run_loads_neither_pandas_nor_scipy_nor_the_http_client(cbench):
    load = ("--workload", cbench.workload(slo={"ttft": "1ms"}), "--simulate", "h100", "--replicas", "2", "--no-advice")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *CBENCH[1:], "run", *load], capture_output=True, text=True
    )
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "SLO missed" in done.stdout and "numpy" in imported
    assert not imported & {"pandas", "scipy", "plotly", "asyncio", "torch"}


def test_vllms_spellings_are_aliases(cbench, mock):
    flags = ("--request-rate", 50, "--num-prompts", 7)
    summary = cbench.simulate(*flags, "--max-num-seqs", 3, "--max-num-batched-tokens", 64).summary
    options = summary["contract"]["engine_options"]
    assert (summary["requests"]["ok"], options["max_seqs"], options["token_budget"]) == (7, 3, 64)
    assert cbench.run("--base-url", mock().url, *flags).summary["contract"]["arrival_process"] == "poisson (rate 50)"


def test_a_flag_wins_over_the_workloads_engine_settings(cbench):
    options = cbench.simulate("--max-seqs", 3, engine={"max_seqs": 9, "max_wait": "2s"}).summary["contract"][
        "engine_options"
    ]
    assert (options["max_seqs"], options["max_wait"]) == (3, 2)


@pytest.mark.slow
def test_a_users_own_modules_do_not_break_a_run(cbench):
    for name in ("engine.py", "harness.py"):
        (cbench.home / name).write_text("raise SystemExit('the wrong module')")
    done = subprocess.run(
        [Path(sys.executable).with_name("cbench"), "run", "--workload", cbench.workload(), *TINY], capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_a_terminal_without_unicode_still_shows_the_figures():
    command = [sys.executable, "-m", "cbench", "workload", "show", "chat-production"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and b"Output tokens" in done.stdout, done.stderr
