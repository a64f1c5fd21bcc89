"""`plan` beside an enumeration of every cheaper fleet with every setting, on varied problems. It is all simulated."""

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.plan_problems import Problem, draw
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.evaluator import Evaluator, Search
from cbench.harness.studies.plan.confirm import all_seeds, confirm
from cbench.harness.studies.plan.fleets import Conditions, Fleet, FleetSimulator
from cbench.harness.studies.plan.planner import Planner
from cbench.harness.studies.plan.replica_type import Size
from cbench.harness.studies.plan.study import load_levels
from cbench.harness.workload.spec.files import workload_from

MAX_GPUS = 64


def passes(planner: Planner, fleet: Fleet) -> Search[bool]:
    """As a plan must. Most fleets fail on the first seed, in a run that stops once it has missed too often."""
    simulator = planner.simulator
    if not (yield from simulator.test(fleet, Conditions())).result.passed:
        return False
    runs = yield from confirm(simulator.test, fleet, simulator.levels, all_seeds(simulator.levels))
    return all(tested.result.passed for tested in runs)


def enumerate_cheaper(planner: Planner, cost: float) -> Search[Fleet | None]:
    """Under each setting it tries the largest cheaper fleet, and then smaller ones until one fails."""
    best = None
    for branch in planner.branches:
        kind, tried = branch.kind, []
        if not branch.is_begun:  # the plan has not run this type
            planner.simulator.allow_for(kind, planner.simulator.levels.ramp_up_s)
        for values in product(*kind.choices.values()):
            settings = dict(zip(kind.choices, values, strict=True))
            for prefill_replicas in range(1, MAX_GPUS) if kind.prefill else [0]:
                sizes = (Size(count, prefill_replicas) for count in range(MAX_GPUS, 0, -1))
                for size in [size for size in sizes if kind.cost(size) < cost and kind.gpus(size) <= MAX_GPUS]:
                    fleet = Fleet(kind, size, settings)
                    if not kind.fits(settings) or (key := (size, fleet.effective_settings)) in tried:
                        break
                    tried.append(key)
                    if not (yield from passes(planner, fleet)):
                        break
                    best, cost = fleet, fleet.cost
    return best


def compare(problem: Problem, requests: int, *, log: bool) -> tuple[float, list[object]]:
    """The plan's cost over the lowest, and a row of the table."""
    levels, evaluator = load_levels(workload_from(problem.workload, "the problem")), Evaluator()
    simulator = FleetSimulator(levels, RunOptions(), requests)
    planner = Planner(simulator, problem.prices, problem.settings, MAX_GPUS, print if log else lambda _: None)
    evaluator.run(planner.run())
    plan, plan_runs = planner.winner and planner.winner.fleet, evaluator.runs
    cheaper = evaluator.run(enumerate_cheaper(planner, plan.cost if plan else math.inf))
    ratio = (plan.cost if plan else math.inf) / cheaper.cost if cheaper else 1.0
    fleets = [f"{fleet}, {fleet.price}" if fleet else "none" for fleet in (plan, cheaper)]
    return ratio, [problem.summary, fleets[0], plan_runs, fleets[1], evaluator.runs - plan_runs, f"{ratio:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--problems", type=int, nargs=2, default=(1, 30), metavar=("FIRST", "LAST"))
    parser.add_argument("--requests", type=int, default=1000, help="the fewest in a whole run; cbench plan has 3,000")
    parser.add_argument("--log", action="store_true", help="print each of the plan's runs")
    arguments, ratios = parser.parse_args(), []
    print("| | problem | plan | its runs | a cheaper fleet | further runs | cost ratio |", flush=True)
    for number in range(arguments.problems[0], arguments.problems[1] + 1):
        with tempfile.TemporaryDirectory() as folder:
            ratio, row = compare(draw(arguments.seed, number, Path(folder)), arguments.requests, log=arguments.log)
        ratios.append(ratio)
        print(f"| {number} |", " | ".join(map(str, row)), "|", flush=True)
    print(f"As cheap in {ratios.count(1.0)} of {len(ratios)}; at worst {max(ratios) - 1:.1%} dearer.")


if __name__ == "__main__":
    main()
