"""The time of the scheduler's step with 256 requests running, with an empty queue and with a long one."""

import statistics
import time

from benchmarks.common import print_machine, print_table
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.limits import Limits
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


def main() -> None:
    rows = []
    for policy in POLICIES:
        schedulers = [filled(policy, waiting) for waiting in QUEUES]
        # They take turns, so that a slow period of the machine falls on all alike.
        rounds = [[1e3 * statistics.mean(step_times(scheduler)) for scheduler in schedulers] for _ in range(ROUNDS)]
        times = [times_ms[0] for times_ms in rounds]
        queued = statistics.median(times_ms[1] / times_ms[0] for times_ms in rounds)
        spread = f"{min(times):.2f} to {max(times):.2f}"
        rows.append([policy, f"{statistics.median(times):.2f}", spread, f"{queued:.2f}×"])
    print_machine()
    print_table(["policy", "ms a step", "range of the rounds", "with 10,000 waiting"], rows)


if __name__ == "__main__":
    main()
