import json
import random

import pytest

from cbench.engine.sim.fleet.step_log import StepLog
from tests.support.simulations import random_case, run_in_memory


@pytest.mark.parametrize("seeds", [[*range(80), 1172], pytest.param(range(80, 3000), marks=pytest.mark.slow)])
def test_advancing_in_bulk_gives_the_same_records_and_step_log_as_step_by_step(tmp_path, monkeypatch, seeds):
    in_bulk, extend = [], StepLog.extend
    monkeypatch.setattr(StepLog, "extend", lambda log, steps: (in_bulk.append(steps), extend(log, steps)))
    path, num_steps = tmp_path / "profile.json", 0
    for seed in seeds:
        workload, options, profile = random_case(random.Random(seed))
        path.write_text(json.dumps(profile))
        records, steps = run_in_memory(workload, options, path, bulk=False)
        assert run_in_memory(workload, options, path) == (records, steps), seed
        num_steps += len(steps.get("start_s", ()))
    assert sum(steps.count for steps in in_bulk) > num_steps / 2
    assert {steps.first.blocked_by for steps in in_bulk} == {"", "slot", "kv", "group"}
    assert any(any(steps.evictions) for steps in in_bulk)
