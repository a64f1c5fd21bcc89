"""Checks the answers for agents: the steady start, the cache's curve, offload in the real engine, advice and a plan.

python -m benchmarks.agents [steady] [curve] [engine] [advice] [plan]

All but `engine` are simulated.
"""

import argparse
import math
import shlex
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks.common import CBENCH, cbench, print_machine, print_table, timed

AGENTS = ("--workload", "coding-agent")
DEEPSEEK = shlex.split("--simulate b200 --model deepseek-r1 --runtime vllm --tp 8 --max-seqs 48")
FLEET = (*DEEPSEEK, "--replicas", 5, "--router", "session", "--offload-gb", 858)
SHORTER = ("--runtime", "vllm", "--set", "turns.compact_at=128000")
LLAMA = ("--simulate", "h200", "--model", "llama-3.1-8b", *SHORTER)
FREE = ("--simulate", "ten.json", "--token-budget", 65_536)  # every step takes 10 ms, so a miss costs no time
SEEDS = range(1, 11)
COMPARED = ("ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms", "tpot_p95_ms", "e2e_p95_ms", "requests_per_s", "attainment")
# Each with the options that give it three sizes of cache, in tokens.
CURVES: dict[str, tuple[Sequence[object], str, Sequence[int]]] = {
    "8B, 24 sessions": ((*LLAMA, "--concurrency", 24), "--kv-tokens", (250_000, 500_000, 850_000)),
    "8B, 0.02 sessions/s": (
        (*LLAMA, "--rate", 0.02, "--kv-tokens", 400_000),
        "--offload-tokens",
        (0, 600_000, 3_000_000),
    ),
    "8B, 0.03 sessions/s, larger caches": (
        (*LLAMA, "--rate", 0.03, "--tp", 2, "--kv-tokens", 1_200_000),
        "--offload-tokens",
        (0, 800_000, 3_000_000),
    ),
    "8B, 3 replicas, prefix router": (
        (*LLAMA, "--concurrency", 60, "--replicas", 3, "--router", "prefix"),
        "--kv-tokens",
        (250_000, 500_000, 850_000),
    ),
    "gpt-oss-120b (sliding windows), 32 sessions": (
        ("--simulate", "b200", "--model", "gpt-oss-120b", *SHORTER, "--concurrency", 32),
        "--kv-tokens",
        (150_000, 400_000, 1_000_000),
    ),
    "free prefills, 24 sessions": ((*FREE, "--concurrency", 24), "--kv-tokens", (400_000, 800_000, 1_600_000)),
    "free prefills, 0.1 sessions/s, 4 replicas": (
        (*FREE, "--replicas", 4, "--router", "prefix", "--kv-tokens", 500_000),
        "--offload-tokens",
        (0, 500_000, 2_000_000),
    ),
}
THRASHING = {
    "8B, a small cache": (*LLAMA, "--rate", 0.02, "--kv-tokens", 300_000),
    "8B, 3 replicas in turn": (*LLAMA, "--rate", 0.06, "--replicas", 3),
    "DeepSeek-R1, 6 replicas in turn": (*DEEPSEEK, "--replicas", 6),
}
SESSIONS = {  # for the real engine: twelve contexts of up to 900 tokens share a cache of 3,072
    "requests": 72,
    "arrival": {"process": "closed", "concurrency": 12},
    "turns": {"count": 6, "think": "4s", "think_cv": 0.5, "first_prompt_tokens": 500},
    "prompt_tokens": 64,
    "output_tokens": 8,
    "engine": {"kv_tokens": 3072},
}


class Runs:
    def __init__(self, folder: Path) -> None:
        self.folder, self._numbers = folder, count()

    def one(self, *flags: object, command: str = "run", result: str = "summary.json") -> dict[str, Any]:
        out = self.folder / str(next(self._numbers))
        return cbench(command, *flags, out=out, result=result) | {"folder": out}

    def many(self, lines: Sequence[Sequence[object]]) -> list[dict[str, Any]]:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda flags: self.one(*AGENTS, "--no-advice", *flags), lines))


def _overlap(one: Sequence[float | None], other: Sequence[float | None]) -> bool:
    lows, highs = [end[0] or 0 for end in (one, other)], [end[1] or math.inf for end in (one, other)]
    return max(lows) <= min(highs)


def steady(runs: Runs) -> None:
    """Ten minutes against three hours on the same seed. An empty start shows what the steady one mends."""
    ends = [("10m", "steady"), ("10m", "empty"), ("3h", "steady")]
    short, empty, long = (
        runs.many([(*FLEET, "--seed", seed, "--duration", span, "--set", f"start={start}") for seed in SEEDS])
        for span, start in ends
    )

    def agreeing(summaries: list[dict[str, Any]], names: Sequence[str]) -> int:
        pairs = zip(summaries, long, strict=True)
        return sum(all(_overlap(a["intervals"][name], b["intervals"][name]) for name in names) for a, b in pairs)

    def mean(summaries: list[dict[str, Any]], name: str) -> str:
        latency, _, statistic = name.removesuffix("_ms").partition("_")
        of = {"requests": lambda s: s["throughput"][name], "attainment": lambda s: s["slo"][name]}
        read = of.get(latency, lambda s: s["latency_ms"][latency][statistic])
        return f"{np.mean([read(summary) for summary in summaries]):.4g}"

    rows = [
        [n, *(mean(each, n) for each in (long, short, empty)), agreeing(short, [n]), agreeing(empty, [n])]
        for n in COMPARED
    ]
    rows.append(["all of them", "", "", "", agreeing(short, COMPARED), agreeing(empty, COMPARED)])
    header = ["mean of 10 seeds", "3 h", "10 min, steady", "10 min, empty", "steady agrees", "empty agrees"]
    print_table(header, rows)


def curve(runs: Runs) -> None:
    """Each run's curve predicts the hit rates of all three. An error in brackets lies where the chart is shaded."""
    (runs.folder / "ten.json").write_text('{"step_ms": 10}')
    rows = []
    for name, (flags, option, sizes) in CURVES.items():
        flags = [runs.folder / word if word == "ten.json" else word for word in flags]
        found = [runs.one(*AGENTS, *flags, option, size, "--duration", "40m", "--slo", "none") for size in sizes]
        options = [summary["config"]["target"]["engine_options"] for summary in found]
        tokens = [each["kv_tokens"] + (each["offload_tokens"] or 0) for each in options]
        rates = [summary["engine"]["prefix_hit_rate"] for summary in found]
        errors = [", ".join(map(partial(_error, summary["cache_curve"]), tokens, rates)) for summary in found]
        rows.append([name, ", ".join(f"{rate:.1%}" for rate in rates), *errors])
    print_table(
        ["", "hit rates", *(f"errors in points, from the {size}" for size in ("small", "middle", "large"))], rows
    )


def _error(curve: dict[str, Any], tokens: int, hit_rate: float) -> str:
    error = f"{100 * (np.interp(tokens, curve['tokens'], curve['hit_rates']) - hit_rate):+.1f}"
    return f"({error})" if any(low < tokens < high for low, high in curve["unsure"]) else error


def engine(runs: Runs) -> None:
    workload, profile = runs.folder / "sessions.yaml", runs.folder / "profile.json"
    workload.write_text(yaml.safe_dump(SESSIONS))
    timed([*CBENCH, "calibrate", "--out", profile])
    rows, replies = [], []
    for tokens in (0, 4096, 16_384):
        flags = ("--workload", workload, "--same-prompts", "--offload-tokens", tokens)
        real, simulated = runs.one(*flags), runs.one(*flags, "--simulate", profile)
        replies.append(pd.read_parquet(real["folder"] / "requests.parquet").set_index("index")["reply_digest"])
        rates = [
            f"{s['engine'][name]:.1%}" for name in ("prefix_hit_rate", "offload_hit_rate") for s in (real, simulated)
        ]
        same = int((replies[-1].sort_index() == replies[0].sort_index()).sum())
        rows.append([tokens, f"{same} of {len(replies[0])}", f"{real['latency_ms']['ttft']['p50']:.0f} ms", *rates])
    print_table(["--offload-tokens", "same replies", "TTFT p50", "hits", "simulated", "from host", "simulated"], rows)


def advice(runs: Runs) -> None:
    rows = []
    for name, flags in THRASHING.items():
        before = runs.one(*AGENTS, *flags)
        options = before["advice"][0]["options"]
        after = runs.many([(*flags, *options, "--seed", seed) for seed in range(4)])
        met = f"{after[0]['slo']['met']}; {sum(summary['slo']['met'] for summary in after[1:])} of 3 other seeds"
        ttfts = (f"{summary['latency_ms']['ttft']['p95'] / 1e3:.1f} s" for summary in (before, after[0]))
        rows.append([name, before["causes"][0]["cause"], " ".join(options), " to ".join(ttfts), met])
    print_table(["", "main cause", "advice", "TTFT p95", "SLO met"], rows)


def plan(runs: Runs) -> None:
    began = time.monotonic()
    flags = ("--model", "deepseek-r1", "--price", "b200=5.5")
    best = runs.one(*AGENTS, *flags, command="plan", result="plan.json")["best"]
    print(f"{time.monotonic() - began:.0f} s: {best['replicas']} replicas of {best['label']}", *best["options"], "\n")
    rows = []
    for replicas in (best["replicas"], best["replicas"] - 1):
        fleet = ("--simulate", best["gpu"], "--tp", best["tp"], "--replicas", replicas, *best["options"])
        found = runs.many([(*fleet, "--duration", "3h", "--seed", seed) for seed in SEEDS[:6]])
        rows.append([f"{replicas} replicas", len(found), sum(summary["slo"]["met"] for summary in found)])
    print_table(["", "runs of 3 h", "that meet the SLO"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (steady, curve, engine, advice, plan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    names = parser.parse_args().parts or parts
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder))
        for name in names:
            parts[name](runs)


if __name__ == "__main__":
    main()
