"""How often `compare` calls a difference between simulated runs that differ only in seed, and finds a real one."""

import argparse

from benchmarks.common import print_table
from cbench.engine.core.config import EngineOptions, Limits
from cbench.engine.sim.machine import Machine
from cbench.engine.sim.profile import Profile
from cbench.harness.analysis.comparison import compare_metrics
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.studies.measure import RunSpec, simulate
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import workload_from

SLOTS, STEP_MS, SEQUENCE_MS, MEAN_OUTPUT = 4, 8.0, 0.5, 20
SATURATED = SLOTS / (MEAN_OUTPUT * (STEP_MS + SLOTS * SEQUENCE_MS) / 1e3)


def run_once(seed: int, load: float, requests: int, slowdown: float = 1.0) -> RequestMetrics:
    lengths = {"prompt_tokens": 32, "output_tokens": {"dist": "lognormal", "mean": MEAN_OUTPUT, "sigma": 0.6}}
    keys = {"seed": seed, "requests": requests, "arrival": {"rate": load * SATURATED}, "slo": {"ttft": "200ms"}}
    workload = workload_from(keys | lengths, "the benchmark")
    profile = Profile(step_ms=STEP_MS * slowdown, sequence_ms=SEQUENCE_MS * slowdown)
    target, schedule = (
        Simulated(Machine(EngineOptions(), profile, Limits(512, SLOTS, 8192, 4096))),
        build_schedule(workload),
    )
    return simulate(target, RunSpec(workload, schedule))


def called(a: RequestMetrics, b: RequestMetrics) -> set[str]:
    return {str(change.verdict) for change in compare_metrics([a], [b]).values()} - {"unclear"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    pairs, rows = parser.parse_args().pairs, []
    for requests in (200, 1000):
        for load in (0.25, 0.75):
            false = same_seed = other_seed = 0
            for pair in range(pairs):
                a, b, slow = (
                    run_once(2 * pair, load, requests),
                    run_once(2 * pair + 1, load, requests),
                    run_once(2 * pair, load, requests, 1.1),
                )
                false += bool(called(a, b))
                same_seed += "worse" in called(a, slow)
                other_seed += "worse" in called(b, slow)
            rows.append([requests, f"{load:.0%}", false, same_seed, other_seed])
    print(f"Simulated, of {pairs} pairs:\n")
    print_table(["requests", "load", "any false verdict", "10% slowdown found, same seed", "found, other seed"], rows)


if __name__ == "__main__":
    main()
