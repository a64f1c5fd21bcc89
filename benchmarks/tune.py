"""`tune` beside a fine grid of token budgets, batch sizes and policies. All of it is simulated.

The grid's best point is found on one shared schedule, as `sweep --by capacity` does. It and tune's choice are then both
measured again on longer runs with another seed.
"""

import argparse
from dataclasses import dataclass
from itertools import product

from benchmarks.common import print_table
from benchmarks.simulation import simulator
from cbench.harness.formatting import as_flags
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.evaluator import Evaluator
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.search.paired_runs import PairedRuns
from cbench.harness.search.space import Settings
from cbench.harness.studies.tune.search import TuneSearch
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.spec.files import workload_from

COSTS = {"step_ms": 8, "tokens_ms": [[1000, 40]], "sequence_ms": 0.15}
BUDGETS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
MAX_SEQS = (4, 8, 12, 16, 24, 32, 48, 64)
SAMPLED_POINTS = 4  # whose whole capacity search is run, to count the runs that the grid would take
OUTPUT = {"dist": "uniform", "min": 4, "max": 28}


@dataclass(frozen=True)
class Case:
    keys: dict[str, object]
    policies: tuple[str, ...] = ("fcfs",)


CASES = {
    "a limit on stalls": Case(
        {"prompt_tokens": {"dist": "uniform", "min": 50, "max": 750}, "slo": {"ttft": "400ms", "max_itl": "25ms"}}
    ),
    "TTFT against TPOT": Case(
        {"prompt_tokens": {"dist": "uniform", "min": 20, "max": 300}, "slo": {"ttft": "150ms", "tpot": "16ms"}}
    ),
    "chat beside a batch tenant": Case(
        {
            "classes": [
                {"name": "chat", "prompt_tokens": 80, "priority": 0, "slo": {"ttft": "80ms", "tpot": "25ms"}},
                {"name": "batch", "prompt_tokens": 1500, "priority": 1, "arrival": {"rate": 1}, "slo": {"e2e": "5s"}},
            ]
        },
        ("fcfs", "priority"),
    ),
    "a small KV cache": Case(
        {
            "prompt_tokens": {"dist": "lognormal", "median": 200, "sigma": 0.7, "max": 1500},
            "slo": {"p95_ttft": "500ms", "p95_tpot": "20ms"},
            "engine": {"kv_tokens": 3072},
        }
    ),
    "bursts against a limit on ITL": Case(
        {"arrival": {"rate": 10, "cv": 2}, "prompt_tokens": 500, "slo": {"p95_ttft": "1s", "p99_itl": "30ms"}}
    ),
}


def capacity(choice: TargetChoice, runs: PairedRuns, start: float, precision: float = 0.02) -> tuple[float, int]:
    """With the number of runs that it took."""
    evaluator = Evaluator()
    bracket = evaluator.run(runs.capacity(choice.simulator(runs.levels.workload), start, 1.03, precision))
    return bracket.low or 0.0, evaluator.runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Default: all cases.")
    names, rows = parser.parse_args().names or CASES, []
    for name in names:
        case = CASES[name]
        keys = {"requests": 1000, "arrival": {"rate": 10}, "output_tokens": OUTPUT} | case.keys
        levels = LoadLevels(workload_from(dict(keys), name))
        with simulator(COSTS) as choice:
            search = TuneSearch(choice, levels, RunOptions(), Progress())
            search.run(levels.declared_level)
            print(name, as_flags(search.best), search.rate_of(search.best), search.runs, flush=True)
            grid: list[Settings] = [
                {"policy": policy, "token_budget": budget, "max_seqs": max_seqs}
                for policy, budget, max_seqs in product(case.policies, BUDGETS, MAX_SEQS)
            ]
            # A point that fails at the best rate so far cannot be the best, so its own capacity is not needed.
            best, best_rate, runs = grid[0], levels.declared_level, PairedRuns(levels, RunOptions())
            for settings in grid:
                point, above = choice.with_settings(settings), best_rate * 1.005
                if Evaluator().run(runs.test(point.simulator(levels.workload), above)).passed:
                    best, best_rate = settings, max(best_rate, capacity(point, runs, above)[0])
            sample = grid[len(MAX_SEQS) // 2 :: len(grid) // SAMPLED_POINTS + 1]
            sampled_runs = [capacity(choice.with_settings(s), runs, best_rate)[1] for s in sample]
            longer = PairedRuns(LoadLevels(workload_from(keys | {"seed": 1}, name)), RunOptions(), 5 * runs.size)
            rates = [capacity(choice.with_settings(s), longer, best_rate, 0.005)[0] for s in (best, search.best)]
        found = [
            f"{as_flags(settings)}: {rate:.4g}/s" for settings, rate in zip((best, search.best), rates, strict=True)
        ]
        rows.append(
            [
                name,
                f"{len(grid)} × {sum(sampled_runs) / len(sample):.1f}",
                found[0],
                search.runs,
                found[1],
                f"{rates[1] / rates[0]:.1%}",
            ]
        )
        print(*rows[-1], flush=True)
    print("\nSimulated:\n")
    print_table(["case", "grid's points × runs", "grid's best", "tune's runs", "tune's best", "ratio"], rows)


if __name__ == "__main__":
    main()
