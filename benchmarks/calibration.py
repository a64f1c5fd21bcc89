"""How well a calibrated simulator predicts a workload that it was not fitted on, beside the real runs' own spread."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import CBENCH, cbench, print_machine, print_table, timed

UTILIZATION = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to cbench calibrate.")
    parser.add_argument("--url", required=True, help="a server that you have started")
    parser.add_argument("--profile", type=Path, help="where to keep the profile; one that exists is used as it is")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=40)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        profile = args.profile or folder / "profile.json"
        if not profile.exists():
            timed([*CBENCH, "calibrate", "--url", args.url, *options, "--out", profile])
        chat = ("run", "--workload", "chat", "--requests", args.requests, "--slo", "none", "--seed", 0)
        saturated = cbench(*chat, "--rate", 1e4, "--simulate", profile, out=folder / "saturated")
        rate = f"{UTILIZATION * saturated['throughput']['requests_per_s']:.3g}"
        predicted = cbench(*chat, "--rate", rate, "--simulate", profile, out=folder / "predicted")
        real = [cbench(*chat, "--rate", rate, "--url", args.url, out=folder / f"{n}") for n in range(args.repeats)]
    rows = []
    for metric in ("tpot", "ttft"):
        simulated = predicted["latency_ms"][metric]["p50"]
        runs = sorted(summary["latency_ms"][metric]["p50"] for summary in real)
        median = statistics.median(runs)
        spread = f"{runs[0] / median - 1:+.0%} to {runs[-1] / median - 1:+.0%}"
        error = f"{simulated / median - 1:+.1%}"
        rows.append([f"{metric.upper()} p50, ms", f"{simulated:.1f}", f"{median:.1f}", error, spread])
    print_machine()
    print_table([f"chat at {rate}/s", "simulated", "real, median", "error", "spread of the real runs"], rows)


if __name__ == "__main__":
    main()
