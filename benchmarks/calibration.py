"""How well a calibrated simulator predicts real runs that it was not fitted on, beside their own spread."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import CBENCH, cbench, print_machine, print_table, timed

Summary = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the engine.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=120)
    args, engine = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder, profile = Path(name), Path(name, "profile.json")
        timed([*CBENCH, "calibrate", *engine, "--out", profile])
        size = ("--requests", args.requests, "--slo", "none")
        loads: dict[str, tuple[object, ...]] = {"saturated": ("--workload", "offline-batch", *size)}
        predicted = {"saturated": cbench("run", *loads["saturated"], "--simulate", profile, out=folder / "saturated")}
        loads["60%"] = ("--rate", f"{0.6 * predicted['saturated']['throughput']['requests_per_s']:.3g}", *size)
        predicted["60%"] = cbench("run", *loads["60%"], "--simulate", profile, out=folder / "60")
        real: dict[str, list[Summary]] = {load: [] for load in loads}
        for repeat in range(args.repeats):
            for load, flags in loads.items():
                real[load].append(cbench("run", *flags, *engine, out=folder / f"{load}-{repeat}"))
    figures = {
        "saturated output tokens/s": ("saturated", lambda summary: summary["throughput"]["output_tokens_per_s"]),
        "TTFT p50 at 60% load, ms": ("60%", lambda summary: summary["latency_ms"]["ttft"]["p50"]),
        "TPOT p50 at 60% load, ms": ("60%", lambda summary: summary["latency_ms"]["tpot"]["p50"]),
    }
    rows = []
    for label, (load, read) in figures.items():
        guess, runs = read(predicted[load]), sorted(map(read, real[load]))
        median = statistics.median(runs)
        spread = f"{runs[0] / median - 1:+.0%} to {runs[-1] / median - 1:+.0%}"
        rows.append([label, f"{guess:.1f}", f"{median:.1f}", f"{guess / median - 1:+.1%}", spread])
    print_machine()
    print_table(["", "simulated", "real, median", "error", "spread of the real runs"], rows)


if __name__ == "__main__":
    main()
