import json
import random

import pytest

from cbench.engine.core.scheduler import Scheduler
from cbench.engine.sim.fleet.step_log import StepLog
from tests.support.checking import check_blocks, check_drained
from tests.support.simulations import random_agents, random_case, random_deployment, run_in_memory


@pytest.mark.parametrize("seeds", [[*range(80), 1172], pytest.param(range(80, 3000), marks=pytest.mark.slow)])
def test_advancing_in_bulk_gives_the_same_records_and_step_log_as_step_by_step(tmp_path, monkeypatch, seeds):
    in_bulk, extend = [], StepLog.extend
    monkeypatch.setattr(StepLog, "extend", lambda log, steps, *of: (in_bulk.append(steps), extend(log, steps, *of)))
    path, num_steps = tmp_path / "profile.json", 0
    for seed in seeds:
        workload, options, profile = random_case(random.Random(seed))
        path.write_text(json.dumps(profile))
        records, steps = run_in_memory(workload, options, path, bulk=False)
        assert run_in_memory(workload, options, path) == (records, steps), seed
        num_steps += len(steps.get("start_s", ()))
    assert sum(steps.count for steps in in_bulk) > num_steps / 2
    assert {steps.plan.first.blocked_by for steps in in_bulk} == {"", "slot", "kv", "group"}
    assert any(steps.plan.pages_after(steps.count) > steps.empty_pages for steps in in_bulk)


@pytest.mark.parametrize(
    ("draw", "seeds"),
    [
        (random_deployment, range(80)),
        (random_agents, range(30)),
        pytest.param(random_deployment, range(80, 1500), marks=pytest.mark.slow),
        pytest.param(random_agents, range(30, 400), marks=pytest.mark.slow),
    ],
)
def test_large_deployments_and_agents_give_the_same_in_bulk_as_step_by_step(tmp_path, monkeypatch, draw, seeds):
    in_bulk, extend = [], StepLog.extend
    monkeypatch.setattr(StepLog, "extend", lambda log, steps, *of: (in_bulk.append(steps), extend(log, steps, *of)))
    path, num_steps = tmp_path / "profile.json", 0

    def outcome(**how):
        records, steps = run_in_memory(workload, options, path, **how)
        rounded = [
            [round(value, 9) for value in column] if name.endswith("_s") else column for name, column in steps.items()
        ]
        return sorted(records, key=lambda r: (r.traffic_class, r.index, r.turn)), sorted(zip(*rounded, strict=True))

    for seed in seeds:
        workload, options, profile = draw(random.Random(seed))
        path.write_text(json.dumps(profile))
        records, steps = outcome(bulk=False)
        assert outcome() == (records, steps), seed
        num_steps += len(steps)
    assert sum(steps.count for steps in in_bulk) > num_steps / 3


def test_no_block_is_lost_while_requests_advance_as_a_group(tmp_path, monkeypatch):
    schedule, schedulers, group_sizes, path = Scheduler.schedule, set(), set(), tmp_path / "profile.json"

    def checked_schedule(scheduler, now):
        plan = schedule(scheduler, now)
        check_blocks(scheduler)
        schedulers.add(scheduler)
        group_sizes.add(len(scheduler.group.members))
        return plan

    monkeypatch.setattr(Scheduler, "schedule", checked_schedule)
    for seed in range(25):
        workload, options, profile = random_case(random.Random(seed))
        path.write_text(json.dumps(profile))
        run_in_memory(workload, options | {"kv_tokens": 512}, path)
        check_drained(schedulers.pop())
    assert max(group_sizes) > 4
