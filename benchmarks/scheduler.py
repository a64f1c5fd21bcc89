"""The time of the scheduler's step with 256 requests running, with an empty queue and with a long one."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import print_machine, print_table
from cbench.engine.core.config import EngineOptions, Limits
from cbench.engine.core.policies import POLICIES
from cbench.engine.core.request import Submit
from cbench.engine.core.scheduler import Scheduler

RUNNING, QUEUES, ROUNDS, STEPS = 256, (0, 10_000), 40, 64


def filled(policy: str, waiting: int) -> Scheduler:
    scheduler = Scheduler(EngineOptions.model_validate({"policy": policy}), Limits(2048, RUNNING, 8192, 1 << 16))
    for index in range(RUNNING + waiting):
        scheduler.submit(
            Submit(index, [index] * (100 + index % 16), 4000, tenant=f"tenant {index % 8}", deadline=1e9 + index)
        )
    step_times(scheduler)
    assert (len(scheduler.running), len(scheduler.waiting)) == (RUNNING, waiting)
    return scheduler


def step_times(scheduler: Scheduler) -> list[float]:
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        plan = scheduler.schedule(began)
        assert plan
        scheduler.update_from_output(plan, [1] * plan.step.samples, began)
        scheduler.take_outputs()
        times.append(time.perf_counter() - began)
    return times


def baseline_times_ms(checkout: Path) -> dict[str, float]:
    """From the table that this benchmark prints in another checkout."""
    command, environment = [sys.executable, "-m", "benchmarks.scheduler"], os.environ | {"PYTHONPATH": str(checkout)}
    table = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    return {policy: float(ms) for policy, ms in re.findall(r"(?m)^\| (\w+) +\| ([\d.]+) ", table)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout, as `git worktree add DIR COMMIT` makes")
    checkout = parser.parse_args().baseline
    baseline_ms = baseline_times_ms(checkout.resolve()) if checkout else {}
    # The policies take turns, so that a slow period of the machine does not fall on one of them.
    schedulers = {(policy, waiting): filled(policy, waiting) for policy in POLICIES for waiting in QUEUES}
    rounds = [{key: 1e3 * statistics.mean(step_times(s)) for key, s in schedulers.items()} for _ in range(ROUNDS)]
    rows = []
    for policy in POLICIES:
        times = [times_ms[policy, 0] for times_ms in rounds]
        ratio = statistics.median(times_ms[policy, QUEUES[1]] / times_ms[policy, 0] for times_ms in rounds)
        spread = f"{min(times):.2f} to {max(times):.2f}"
        against = f"{statistics.median(times) / baseline_ms[policy]:.2f}×" if checkout else ""
        rows.append([policy, f"{statistics.median(times):.2f}", spread, f"{ratio:.2f}×", against])
    print_machine()
    print_table(["policy", "ms a step", "range of the rounds", "with 10,000 waiting", "of the baseline's"], rows)


if __name__ == "__main__":
    main()
