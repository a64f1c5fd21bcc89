"""The simulator's speed: whole commands against another commit, and what a request's cost depends on."""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from threading import Event

import pyarrow.parquet as pq
import yaml

from benchmarks.common import Usage, print_machine, print_table, timed
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine
from cbench.harness.targets.simulated import simulate
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.workload import Workload

ROOT = Path(__file__).parents[1]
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
AGENTS = {
    "duration": "20m",
    "arrival": {"rate": 0.2},
    "prefix": {"tokens": 18_000},
    "prompt_tokens": {"dist": "lognormal", "median": 1000, "sigma": 0.6, "max": 8000},
    "output_tokens": {"dist": "lognormal", "median": 210, "sigma": 0.6, "max": 2000},
    "turns": {"count": {"dist": "uniform", "min": 10, "max": 40}, "think": "10s", "think_cv": 1},
}
USERS = {
    "requests": 5120,
    "arrival": {"concurrency": 512},
    "prompt_tokens": 1000,
    "output_tokens": {"dist": "uniform", "min": 800, "max": 1000},
}
TWENTY = "run --simulate h100 --model llama-3.1-8b --requests 20"
README_PLAN = (
    "plan --input-len 1000 --output-len 150 --rate 40 --slo p99_ttft:2s,p95_tpot:50ms "
    "--model llama-3.3-70b --quantization fp8 --gpu h100,h200 --price h100=2.5,h200=3.5"
)
CASES = ("short", "probed", "agents", "users", "trace", "plan")


def commands(profile: Path, trace: Path | None) -> dict[str, Sequence[object]]:
    def run(name: str, workload: Mapping[str, object], *flags: object) -> list[object]:
        (path := profile.with_name(f"{name}.yaml")).write_text(yaml.safe_dump(workload))
        return ["run", "--workload", path, "--simulate", profile, *flags]

    return {
        "short": [*TWENTY.split(), "--input-len", 100, "--output-len", 20, "--rate", 5],
        "probed": TWENTY.split(),  # the default workload, whose rate and SLO take a probe
        "agents": run("agents", AGENTS, "--replicas", 4, "--router", "prefix"),
        "users": run("users", USERS, "--max-seqs", 512),
        **({"trace": ["run", "--workload", trace.resolve(), "--simulate", profile]} if trace else {}),
        "plan": README_PLAN.split(),
    }


def check_out(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def are_equal(ours: Path, theirs: Path) -> bool:
    expected = pq.read_table(theirs)
    return bool(pq.read_table(ours, columns=expected.column_names).cast(expected.schema) == expected)


def agreement(ours: Path, theirs: Path) -> str:
    if (ours / "plan.json").exists():
        plans = (json.loads((folder / "plan.json").read_text())["best"] for folder in (ours, theirs))
        return "; was ".join(f"{best['replicas']} × {best['tp']} {best['gpu']}" for best in plans)
    if all(are_equal(ours / name, theirs / name) for name in ("requests.parquet", "steps.parquet")):
        return "the same records and steps"
    summaries = (json.loads((folder / "summary.json").read_text()) for folder in (ours, theirs))
    return "prefix hit rate " + "; was ".join(f"{summary['engine']['prefix_hit_rate']:.2%}" for summary in summaries)


def print_commands(cases: Mapping[str, Sequence[object]], baseline: Path, folder: Path, rounds: int) -> None:
    """The two take turns, in this Python and with their bytecode compiled, so that only their code differs."""
    checkouts = {"ours": ROOT, "theirs": baseline}
    for checkout in checkouts.values():
        for package in ("cbench", "engine", "harness"):
            compileall.compile_dir(checkout / package, quiet=1)
    rows = []
    for case, words in cases.items():
        usages = {side: list[Usage]() for side in checkouts}
        for number in range(rounds):
            for side, checkout in checkouts.items():
                program = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-m", "cbench"]
                usages[side].append(timed([*program, *words, "--out", folder / f"{case}-{side}-{number}"]))
        ours_s, theirs_s = (median(usage.wall_s for usage in runs) for runs in usages.values())
        ours_mb, theirs_mb = (max(usage.peak_bytes for usage in runs) / 1e6 for runs in usages.values())
        speeds = [f"{ours_s:.2f}", f"{theirs_s:.2f}", f"{theirs_s / ours_s:.1f}×"]
        rows.append([case, *speeds, f"{ours_mb:.0f}", f"{theirs_mb:.0f}"])
    for case, row in zip(cases, rows, strict=True):  # only now, since a child's peak memory is at least its parent's
        row.append(agreement(folder / f"{case}-ours-0", folder / f"{case}-theirs-0"))
    print_table(["command", "seconds", "baseline", "faster by", "peak MB", "baseline", "result"], rows)


def request_us(profile: Path, users: int = 32, context: int = 1000, replicas: int = 1, **options: object) -> float:
    """Turns of 100 + about 200 tokens, on a context that the first turn finds in the cache."""
    keys = {
        "requests": 6000,
        "arrival": {"concurrency": users * replicas},
        "prefix": {"tokens": context},
        "prompt_tokens": 100,
        "output_tokens": {"dist": "uniform", "min": 50, "max": 350},
        "turns": {"count": 10, "think": "0s"},
    }
    schedule = build_schedule(Workload.model_validate(keys))
    settings = {"replicas": replicas, "max_seqs": 512, "kv_tokens": 1 << 22, **options}
    machine = find_machine(str(profile), EngineOptions.model_validate(settings))
    began = time.process_time()
    simulate(schedule, machine, lambda _: None, Event())
    return 1e6 * (time.process_time() - began) / 6000


def print_request_costs(profile: Path, rounds: int) -> None:
    cases = {
        "a batch of 32, a context of 1,000": lambda: request_us(profile),
        "a context of 100,000": lambda: request_us(profile, context=100_000),
        "a batch of 8": lambda: request_us(profile, users=8),
        "a batch of 512": lambda: request_us(profile, users=512),
        "64 replicas": lambda: request_us(profile, users=8, replicas=64, router="least-loaded"),
        "64 replicas, prefix router": lambda: request_us(profile, users=8, replicas=64, router="prefix"),
    }
    costs = list(map(median, zip(*([case() for case in cases.values()] for _ in range(rounds)), strict=True)))
    rows = [[name, f"{us:.0f}", f"{us / costs[0]:.2f}×"] for name, us in zip(cases, costs, strict=True)]
    print_table(["simulating", "µs a request", "of the first"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="COMMIT", help="time whole commands against this commit, such as 505b3d3")
    parser.add_argument("--trace", type=Path, help="AzureLLMInferenceTrace_conv.csv, from Azure/AzurePublicDataset")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (profile := folder / "profile.json").write_text(json.dumps(PROFILE))
        if arguments.baseline:
            known = commands(profile, arguments.trace)
            cases = {case: words for case, words in known.items() if case in arguments.only}
            print_commands(cases, check_out(arguments.baseline, folder / "baseline"), folder, arguments.rounds)
        else:
            print_request_costs(profile, arguments.rounds)


if __name__ == "__main__":
    main()
