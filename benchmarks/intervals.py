"""How often a run's intervals hold the long-run p50, p95, p99 and attainment all at once. All of it is simulated.

The long-run values come from a run that is hundreds of times longer, with independent arrivals and another seed.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from benchmarks.common import print_table
from benchmarks.simulation import run_once, simulator
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.metrics import PERCENTILES, percentile_name

LOADS = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Server:
    max_seqs: int
    sequence_ms: float  # on top of 10 ms a step
    mean_output: int
    limits: dict[str, str]

    def keys(self, load: float) -> dict[str, object]:
        saturated = self.max_seqs / (self.mean_output * (10 + self.max_seqs * self.sequence_ms) / 1e3)
        output = {"dist": "uniform", "min": 1, "max": 2 * self.mean_output - 1} if self.mean_output > 1 else 1
        return {"arrival": {"rate": load * saturated}, "prompt_tokens": 4, "output_tokens": output, "slo": self.limits}


SERVERS = {
    "one at a time": Server(1, 0.0, 1, {"ttft": "200ms"}),
    "batches of 8": Server(8, 0.5, 8, {"ttft": "200ms"}),
    "batches of 64": Server(64, 0.1, 8, {"ttft": "100ms", "tpot": "16ms"}),
}


def long_run_values(run: RequestMetrics, latency: str) -> dict[str, float]:
    values = np.percentile(run.latencies(latency, run.all_rows), list(PERCENTILES.values())) * 1e3
    named = {percentile_name(latency, label): float(value) for label, value in zip(PERCENTILES, values, strict=True)}
    return named | {"attainment": run.attainment(run.all_rows) or 0.0}


def holds(interval: tuple[float | None, float | None], value: float) -> bool:
    low, high = interval
    return (low or 0) - 1e-5 <= value <= (np.inf if high is None else high) + 1e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--long-run", type=int, default=150_000, help="Requests; twice as many from 90%% load.")
    args, rows = parser.parse_args(), []
    for name, server in SERVERS.items():
        with simulator({"step_ms": 10, "sequence_ms": server.sequence_ms}, max_seqs=server.max_seqs) as choice:
            for load in LOADS:
                length = {"requests": args.long_run * (2 if load >= 0.9 else 1), "seed": 10**6, "exact_rate": False}
                long_run = run_once(choice, server.keys(load) | length)
                truths = [long_run_values(long_run, latency) for latency in ("ttft", "e2e")]
                said, honest = 0, np.zeros(len(truths), int)
                for seed in range(args.seeds):
                    summary = summarize(run_once(choice, server.keys(load) | {"requests": args.requests, "seed": seed}))
                    warned = any(warning.code == "not_converged" for warning in summary.warnings)
                    said += warned
                    honest += [warned or all(holds(summary.intervals[k], v) for k, v in t.items()) for t in truths]
                rows.append([name, f"{load:.0%}", said, *honest])
                print(*rows[-1], flush=True)
    print(f"\nSimulated, of {args.seeds} runs of {args.requests:,} requests:\n")
    print_table(["server", "load", "not converged", "TTFT held or said so", "E2E held or said so"], rows)


if __name__ == "__main__":
    main()
