"""`plan` for Llama-3.3-70B, checked by running it on other seeds. All of it is simulated."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import CBENCH, print_machine, print_table, timed
from benchmarks.simulation import run_once
from cbench.harness.analysis.load_verdict import judge_load
from cbench.harness.results.config import Setting
from cbench.harness.running.workers import run_tasks
from cbench.harness.targets.choice import TargetChoice

WORKLOAD: dict[str, object] = {
    "duration": "120s",
    "arrival": {"rate": 40},
    "prompt_tokens": {"dist": "lognormal", "median": 900, "sigma": 0.46, "max": 8000},
    "output_tokens": {"dist": "lognormal", "median": 135, "sigma": 0.46, "max": 1000},
    "slo": {"p99_ttft": "2s", "p95_tpot": "50ms"},
}
PRICES = {"h100": 2.5, "h200": 3.5}
MODEL: dict[str, Setting] = {"model": "llama-3.3-70b", "quantization": "fp8", "runtime": "vllm"}
OTHER_SEEDS = range(1, 11)


def passes(gpu: str, settings: dict[str, Setting], seed: int) -> bool:
    choice = TargetChoice(simulate=gpu, settings=MODEL | settings)
    return judge_load([run_once(choice, WORKLOAD | {"seed": seed})], steady_only=False).passed


def count_passes(gpu: str, settings: dict[str, Setting]) -> int:
    tasks = [partial(passes, gpu, settings, seed) for seed in OTHER_SEEDS]
    return sum(outcome is True for _, outcome in run_tasks(tasks, None))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        workload, out = Path(folder, "chat.yaml"), Path(folder, "plan")
        workload.write_text(json.dumps(WORKLOAD | {"engine": MODEL}))
        prices = ",".join(f"{gpu}={price}" for gpu, price in PRICES.items())
        usage = timed([*CBENCH, "plan", "--workload", workload, "--price", prices, "--out", out])
        found = json.loads((out / "plan.json").read_text())
    best = found["best"]
    print(
        f"{usage.wall_s:.0f} s and {found['runs']} runs: {best['replicas']} replicas of {best['label']}",
        best["settings"],
    )
    rows = []
    for replicas in dict.fromkeys((best["replicas"], best["replicas"] - 1, best["replicas"] * 2 // 3)):
        settings = best["settings"] | {"tp": best["tp"], "replicas": replicas}
        rows.append([f"{replicas} replicas", len(OTHER_SEEDS), count_passes(best["gpu"], settings)])
    print_table(["simulated", "runs", "that meet the SLO"], rows)


if __name__ == "__main__":
    from benchmarks import plan  # the workers must be able to import its functions

    plan.main()
