"""The simulator's speed: an hour of a trace against another version, and the cost of a request in a fleet."""

import argparse
import json
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from threading import Event

from benchmarks.common import CBENCH, Usage, print_machine, print_table, timed
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine
from cbench.harness.targets.simulated import simulate
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.workload import Workload

# Llama-3.1-8B on an H100, in the terms that every release reads.
PROFILE = {
    "step_ms": 0.64,
    "tokens_ms": [[1, 5.21], [221, 5.21], [442, 10.42]],
    "samples_ms": [[1, 0.39], [221, 0.39], [442, 0.78]],
    "context_token_ms": 4.9e-5,
    "attention_pair_ms": 1.3e-6,
    "host_ms": 0.3,
    "host_sequence_ms": 0.003,
    "request_ms": 1.0,
    "overlap": True,
    "source": {"kv_tokens": 467_000},
}
ROUNDS = 3
FLEET_REQUESTS, RATE_PER_REPLICA = 6400, 6


def print_trace_times(trace: Path, profile: Path, baseline: Path | None) -> None:
    """The whole command, with its report."""
    programs: dict[str, list[object]] = {"this checkout": [*CBENCH]}
    if baseline:
        programs["baseline"] = [baseline]
    usages, latencies = {name: list[Usage]() for name in programs}, {}
    for number, name in product(range(ROUNDS), programs):
        out = profile.parent / f"{name}-{number}"
        usages[name].append(timed([*programs[name], "run", "--workload", trace, "--simulate", profile, "--out", out]))
        stats = json.loads((out / "summary.json").read_text())["latency_ms"]
        latencies[name] = [stats[key][p] for key in ("ttft", "tpot", "itl", "e2e") for p in ("p50", "p95", "p99")]
    rows = [
        [name, ", ".join(f"{run.wall_s:.1f}" for run in runs), f"{max(run.peak_bytes for run in runs) / 1e9:.2f}"]
        for name, runs in usages.items()
    ]
    print_table(["the trace", "seconds", "peak GB"], rows)
    if baseline:
        ours_s, theirs_s = (median(run.wall_s for run in runs) for runs in usages.values())
        difference = max(abs(ours / theirs - 1) for ours, theirs in zip(*latencies.values(), strict=True))
        print(f"{theirs_s / ours_s:.2f}× as fast, by the medians; percentiles differ by at most {difference:.3%}.\n")


def request_us(profile: Path, replicas: int, router: str) -> float:
    lengths = {"prompt_tokens": 1000, "output_tokens": {"dist": "uniform", "min": 50, "max": 350}}
    keys = {"requests": FLEET_REQUESTS, "arrival": {"rate": RATE_PER_REPLICA * replicas}, **lengths}
    schedule = build_schedule(Workload.model_validate(keys))
    machine = find_machine(str(profile), EngineOptions.model_validate({"replicas": replicas, "router": router}))
    began = time.process_time()
    simulate(schedule, machine, lambda _: None, Event())
    return 1e6 * (time.process_time() - began) / FLEET_REQUESTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="AzureLLMInferenceTrace_conv.csv, from Azure/AzurePublicDataset")
    parser.add_argument("--baseline", type=Path, help="the cbench program of another version, in its own environment")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "profile.json"
        profile.write_text(json.dumps(PROFILE))
        if arguments.trace:
            print_trace_times(arguments.trace.resolve(), profile, arguments.baseline and arguments.baseline.resolve())
        fleets = [(1, "round-robin"), (64, "round-robin"), (64, "least-loaded"), (64, "prefix")]
        rounds = [[request_us(profile, *fleet) for fleet in fleets] for _ in range(ROUNDS)]
    costs = list(map(median, zip(*rounds, strict=True)))
    rows = [[*fleet, f"{us:.0f}", f"{us / costs[0]:.2f}×"] for fleet, us in zip(fleets, costs, strict=True)]
    print_table(["replicas", "router", "µs a request", "of one replica's"], rows)


if __name__ == "__main__":
    main()
