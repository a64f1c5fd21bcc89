"""`plan` for a day's curve: its time against the plan for the peak, and the whole day on each fleet. Simulated."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.common import CBENCH, print_machine, print_table, timed
from cbench.harness.workload.spec.distributions import Arrival

WORKLOAD: dict[str, object] = {
    "prompt_tokens": {"dist": "lognormal", "median": 2000, "sigma": 0.6, "max": 16_000},
    "output_tokens": {"dist": "lognormal", "median": 200, "sigma": 0.5, "max": 2000},
    "slo": {"p99_ttft": "2s", "p95_tpot": "50ms"},
}
DEPLOYMENT = ("--model", "llama-3.1-8b", "--gpu", "h100")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path, help="a file of rates")
    arrival = {"rates": str(parser.parse_args().rates.absolute())}
    curve = Arrival.model_validate(arrival).curve
    assert curve
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder, times_s = Path(name), {}
        for load, keys in (
            ("peak", {"arrival": {"rate": curve.peak}, "duration": "60s"}),
            ("day", {"arrival": arrival}),
        ):
            (workload := folder / f"{load}.yaml").write_text(json.dumps(WORKLOAD | keys))
            times_s[load] = timed([*CBENCH, "plan", "--workload", workload, *DEPLOYMENT, "--out", folder / load]).wall_s
        print(f"The day's plan takes {times_s['day']:.1f} s: {times_s['day'] / times_s['peak']:.2f}× the peak's.")
        best, rows = json.loads((folder / "day/plan.json").read_text())["best"], []
        print(f"Fixed at the peak, the day takes {best['day']['fixed']['gpu_hours']:.1f} GPU-hours.")
        for way in filter(best["day"].get, ("timetable", "autoscaler")):
            planned, out = best["day"][way], folder / way
            fleet = ["--simulate", best["gpu"], "--tp", str(best["tp"]), *best["options"], *planned["options"]]
            usage = timed([*CBENCH, "run", "--workload", workload, *fleet, "--seed", "1", "--out", out])
            summary = json.loads((out / "summary.json").read_text())
            met = f"{sum(bool(hour['met']) for hour in summary['hours'])} of {len(summary['hours'])}"
            hours = [f"{gpu_hours:.1f}" for gpu_hours in (planned["gpu_hours"], summary["fleet"]["gpu_hours"])]
            rows.append([way, *hours, met, f"{usage.wall_s:.0f}", f"{usage.peak_bytes / 1e9:.2f}"])
    print_table(["", "GPU-hours, planned", "simulated", "hours that meet the SLO", "s", "GB"], rows)


if __name__ == "__main__":
    main()
