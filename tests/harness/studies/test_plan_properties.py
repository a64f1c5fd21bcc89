"""What must hold of every plan, on seeded problems whose capacity is arithmetic.

A step takes a fixed time, and a request holds one of a replica's slots for a step of each output token.
"""

import json
import math
import random

import pytest

from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.evaluator import Evaluator, Trial, evaluate
from cbench.harness.studies.plan.fleets import FleetSimulator
from cbench.harness.studies.plan.planner import Planner
from cbench.harness.studies.plan.study import load_levels
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.spec.files import workload_from

pytestmark = pytest.mark.slow


class Problem:
    def __init__(self, seed, folder):
        rng = self.rng = random.Random(seed)
        self.seed, self.slots, output = seed, rng.choice([1, 4, 8, 16]), rng.choice([2, 4, 6])
        self.capacities, self.prices = {}, {}
        for name, step_ms in zip("ab", rng.sample([10, 15, 20, 30, 40], 2), strict=True):
            (path := folder / f"{name}.json").write_text(json.dumps({"step_ms": step_ms}))
            self.capacities[str(path)] = self.slots / (output * step_ms / 1e3)
            self.prices[str(path)] = round(rng.uniform(0.8, 1.25) * 40 / step_ms, 2)
        self.first, self.output = next(iter(self.prices)), output
        self.rate = rng.randint(1, 5) * self.capacities[self.first] * rng.uniform(0.8, 1.02)  # near a fleet's capacity
        self.lengths = rng.choice([output, {"dist": "uniform", "min": 1, "max": 2 * output - 1}])
        self.arrival = rng.choice([{}, {}, {"process": "constant"}, {"cv": 2}])
        self.limit = rng.choice(["p99_ttft", "p95_ttft", "ttft"])
        self.limit_s = rng.choice([2, 5, 20]) * self.slots / self.capacities[self.first]

    def workload(self, load=1.0, looser=1.0, **keys):
        traffic = {"arrival": self.arrival | {"rate": load * self.rate}, "output_tokens": self.lengths}
        slo = {self.limit: f"{looser * self.limit_s:.3f}s"}
        return workload_from(traffic | {"prompt_tokens": 4, "slo": slo, "requests": 100, "seed": self.seed} | keys, "")

    def plan(self, *, has_choice=False, **changes):
        prices = self.prices if has_choice else {self.first: self.prices[self.first]}
        simulator = FleetSimulator(load_levels(self.workload(**changes)), RunOptions())
        planner = Planner(simulator, prices, {"max_seqs": self.slots}, 256, lambda _: None)
        Evaluator().run(planner.run())
        return planner.winner.fleet, simulator.size


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_follows_its_load_limits_and_choices_and_holds_in_a_long_run(seed, tmp_path):
    problem = Problem(seed, tmp_path)
    fleet, size = problem.plan()
    assert fleet.size.replicas >= math.ceil(problem.rate / problem.capacities[problem.first])
    assert problem.plan(load=problem.rng.uniform(1.005, 1.1))[0].size >= fleet.size
    assert problem.plan(looser=problem.rng.uniform(1.05, 2))[0].cost <= fleet.cost
    assert problem.plan(has_choice=True)[0].cost <= fleet.cost
    long = problem.workload(requests=10 * size, seed=seed + 777)
    assert Evaluator().run(evaluate(Trial(Simulated(fleet.machine), long, logs_steps=True))).passed
