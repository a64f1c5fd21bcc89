"""The experiments of docs/findings.md, as sweeps on the CPU engine and on a simulated H100.

Each experiment is repeated with seeds 1 to --repeats. A table cell is the median, then the range over the repeats.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import yaml

from benchmarks.common import CBENCH, print_machine, print_table, timed
from cbench.harness.results.folder import new_folder
from cbench.harness.results.studies import SweepPoint, SweepResult, read_study

Repeats = Sequence[SweepPoint]  # one setting, with each seed
Metric = Callable[[SweepPoint], float | None]
BATCHING = ("continuous", "static", "dynamic", "padded")
METRICS: dict[str, Metric] = {
    "offered/s": lambda point: point.offered_per_s,
    "requests/s": lambda point: point.requests_per_s,
    "output tokens/s": lambda point: point.output_tokens_per_s,
    "goodput/s": lambda point: point.goodput_per_s,
    "attainment %": lambda point: 100 * (point.attainment or 0),
    "batch occupancy %": lambda point: 100 * (point.slot_utilization or 0),
    "preemptions": lambda point: point.preemptions,
    "TTFT p95 ms": lambda point: point.latency_ms["ttft"]["p95"],
    "ITL p50 ms": lambda point: point.latency_ms["itl"]["p50"],
    "ITL p99 ms": lambda point: point.latency_ms["itl"]["p99"],
    "max ITL ms": lambda point: point.latency_ms["itl"]["max"],
}


@dataclass(frozen=True)
class Setup:
    title: str
    flags: tuple[str, ...]
    overload_max_seqs: str
    max_seqs: str  # for the other experiments
    requests: int
    prompt_tokens: int  # medians
    output_tokens: int
    long_prompt_tokens: int
    chunked_budget: int
    slo: dict[str, str]


SETUPS = {
    "cpu": Setup(
        title="SmolLM2-135M on the CPU, measured",
        flags=("--device", "cpu"),
        overload_max_seqs="4,16",
        max_seqs="16",
        requests=48,
        prompt_tokens=32,
        output_tokens=16,
        long_prompt_tokens=512,
        chunked_budget=64,
        slo={"ttft": "1s", "tpot": "75ms"},
    ),
    "h100": Setup(
        title="llama-3.1-8b on an H100, simulated",
        flags=("--simulate", "h100", "--model", "llama-3.1-8b"),
        overload_max_seqs="4,16,32,64,128,256",
        max_seqs="64,128,256",
        requests=1500,
        prompt_tokens=256,
        output_tokens=128,
        long_prompt_tokens=8000,
        chunked_budget=512,
        slo={"ttft": "1s", "tpot": "15ms"},
    ),
}


@dataclass(frozen=True)
class Experiments:
    setup: Setup
    folder: Path
    repeats: int

    def sweep(self, name: str, workload: Mapping[str, object], *flags: object) -> list[Repeats]:
        """Sweeps that an earlier invocation completed are read, and an unfinished one is resumed."""
        sweeps = []
        for seed in range(1, self.repeats + 1):
            path, out = self.folder / f"{name}-{seed}.yaml", self.folder / f"{name}-{seed}"
            if not out.exists() or _read_sweep(out).status != "complete":
                defaults = {"requests": self.setup.requests, "slo": self.setup.slo, "seed": seed}
                path.write_text(yaml.safe_dump({**defaults, **workload}))
                command = [*CBENCH, "sweep", "--workload", path, *self.setup.flags, *flags, "--capacity-time", "0s"]
                timed([*command, "--out", out, *(["--resume"] if out.exists() else [])])
            sweeps.append(_read_sweep(out).points)
        return list(zip(*sweeps, strict=True))

    def batching(self) -> None:
        setup, grid = self.setup, ("--batching", ",".join(BATCHING), "--max-seqs")
        lengths = {"prompt_tokens": setup.prompt_tokens, "output_tokens": setup.output_tokens}
        uniform = self.sweep("uniform", {**lengths, "arrival": {"process": "offline"}}, *grid, setup.max_seqs)
        print_speedups("uniform lengths, all at once", uniform)

        # Mixed requests are about 1.5 times as long on average, so this is over twice what the engine can serve.
        rate = f"{1.5 * best_median(uniform, 'requests/s'):.3g}"
        mixed = {
            "prompt_tokens": lognormal(setup.prompt_tokens, 0.8),
            "output_tokens": lognormal(setup.output_tokens, 1),
        }
        overload = self.sweep("overload", {**mixed, "arrival": {"rate": rate, "cv": 3}}, *grid, setup.overload_max_seqs)
        print_speedups("mixed and bursty, overloaded", overload)
        print_metrics("every size", overload, "offered/s", "output tokens/s", "batch occupancy %", "attainment %")

        rate = f"{0.6 * best_median(overload, 'requests/s'):.3g}"
        loaded = self.sweep("load", {**mixed, "arrival": {"rate": rate, "cv": 3}}, *grid, setup.max_seqs)
        columns = ("offered/s", "goodput/s", "attainment %", "TTFT p95 ms")
        print_metrics("mixed and bursty, 60% load", best_of_each_batching(loaded, "goodput/s"), *columns)

    def chunked_prefill(self) -> None:
        setup = self.setup
        classes = [
            {
                "name": "chat",
                "arrival": {"concurrency": 4},
                "prompt_tokens": 16,
                "output_tokens": 4 * setup.output_tokens,
            },
            {
                "name": "documents",
                "arrival": {"concurrency": 1, "think": "1s"},
                "prompt_tokens": setup.long_prompt_tokens,
                "output_tokens": 1,
            },
        ]
        budgets = f"{setup.chunked_budget},{2 * setup.long_prompt_tokens}"
        points = self.sweep(
            "prefill", {"requests": None, "duration": "6s", "classes": classes}, "--token-budget", budgets
        )
        print_metrics("token budget", points, "ITL p50 ms", "ITL p99 ms", "max ITL ms", "TTFT p95 ms")

    def full_cache(self) -> None:
        setup = self.setup
        workload = {
            "requests": setup.requests // 2,
            "arrival": {"concurrency": 16},
            "prompt_tokens": 2 * setup.prompt_tokens,
            "output_tokens": lognormal(3 * setup.output_tokens, 0.3),
        }
        kv_tokens = 16 * (2 * setup.prompt_tokens + setup.output_tokens)
        points = self.sweep("cache", workload, "--on-full", "recompute,swap,wait", "--kv-tokens", kv_tokens)
        print_metrics("on a full cache", points, "output tokens/s", "preemptions")


def _read_sweep(folder: Path) -> SweepResult:
    result = read_study(folder, "sweep")
    assert isinstance(result, SweepResult)
    return result


def lognormal(median_tokens: int, sigma: float) -> dict[str, object]:
    return {"dist": "lognormal", "median": median_tokens, "sigma": sigma, "min": 2, "max": 8 * median_tokens}


def values(repeats: Repeats, metric: str) -> list[float]:
    measured = [METRICS[metric](point) for point in repeats]
    if None in measured:
        raise RuntimeError(f"{repeats[0].folder} has no {metric}: {[point.error for point in repeats]}")
    return [value for value in measured if value is not None]


def best_median(points: Sequence[Repeats], metric: str) -> float:
    return max(median(values(repeats, metric)) for repeats in points)


def best_of_each_batching(points: Sequence[Repeats], metric: str) -> list[Repeats]:
    groups = ([repeats for repeats in points if repeats[0].settings["batching"] == name] for name in BATCHING)
    return [max(group, key=lambda repeats: median(values(repeats, metric))) for group in groups]


def median_and_range(samples: Sequence[float]) -> str:
    middle, low, high = (f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (median(samples), min(samples), max(samples)))
    return middle if low == high else f"{middle} ({low}–{high})"


def label(repeats: Repeats) -> str:
    return ", ".join(map(str, repeats[0].settings.values()))


def print_metrics(title: str, points: Sequence[Repeats], *metrics: str) -> None:
    rows = [[label(repeats), *(median_and_range(values(repeats, metric)) for metric in metrics)] for repeats in points]
    print_table([title, *metrics], rows)


def print_speedups(title: str, points: Sequence[Repeats]) -> None:
    """Each ratio is between two runs with the same seed."""
    best = best_of_each_batching(points, "output tokens/s")
    continuous, rows = values(best[0], "output tokens/s"), []
    for repeats in best:
        speeds = values(repeats, "output tokens/s")
        speedups = [ours / baseline for ours, baseline in zip(continuous, speeds, strict=True)]
        rows.append([label(repeats), median_and_range(speeds), median_and_range(speedups)])
    print_table([title, "output tokens/s", "speedup of continuous"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETUPS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="give the folder of an interrupted invocation to resume it")
    args = parser.parse_args()
    folder = args.out or new_folder(None, "findings")
    print_machine()
    for name in [args.only] if args.only else SETUPS:
        (folder / name).mkdir(parents=True, exist_ok=True)
        print(f"## {SETUPS[name].title}\n")
        experiments = Experiments(SETUPS[name], folder / name, args.repeats)
        experiments.batching()
        experiments.chunked_prefill()
        experiments.full_cache()
    print(f"Every sweep's report is in {folder}")


if __name__ == "__main__":
    main()
