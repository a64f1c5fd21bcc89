"""The experiments of docs/findings.md, as sweeps on the CPU engine and on a simulated H100."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.common import cbench, print_machine, print_table
from cbench.harness.formatting import milliseconds, number, percent
from cbench.harness.results.folder import new_folder

Point = dict[str, Any]
MODES = ("continuous", "static", "dynamic", "padded")


@dataclass(frozen=True)
class Rig:
    title: str
    flags: tuple[str, ...]
    sizes: str  # of the batch
    requests: int
    prompt: int  # typical lengths
    output: int
    long_prompt: int
    budget: int  # for chunked prefill
    slo: dict[str, str]


RIGS = {
    "cpu": Rig(
        "SmolLM2-135M on the CPU, measured",
        ("--device", "cpu"),
        "4,16,32",
        48,
        32,
        16,
        512,
        64,
        {"ttft": "2s", "tpot": "150ms"},
    ),
    "h100": Rig(
        "llama-3.1-8b on an H100, simulated from its data sheet",
        ("--simulate", "h100", "--model", "llama-3.1-8b"),
        *("4,16,32,64,128,256", 1500, 256, 128, 8000, 512, {"ttft": "1s", "tpot": "15ms"}),
    ),
}


def study(rig: Rig, folder: Path) -> None:
    def sweep(name: str, workload: dict[str, Any], *flags: object) -> list[Point]:
        path, out = folder / f"{name}.yaml", folder / name
        path.write_text(yaml.safe_dump({"requests": rig.requests, "slo": rig.slo} | workload))
        resume = ["--resume"] if out.exists() else []
        return list(
            cbench("sweep", "--workload", path, *rig.flags, *flags, *resume, out=out, result="sweep.json")["points"]
        )

    def spread(median: int, sigma: float) -> dict[str, Any]:
        return {"dist": "lognormal", "median": median, "sigma": sigma, "min": 2, "max": 8 * median}

    grid = ("--batching", ",".join(MODES), "--max-seqs", rig.sizes)
    mixed = {"prompt_tokens": spread(rig.prompt, 0.8), "output_tokens": spread(rig.output, 1.0)}
    print(f"## {rig.title}\n")
    uniform = sweep(
        "uniform", {"arrival": {"process": "offline"}, "prompt_tokens": rig.prompt, "output_tokens": rig.output}, *grid
    )
    flood = sweep("overload", mixed | {"arrival": {"rate": "200%", "cv": 3}}, *grid)
    for title, points in (("uniform, all at once", uniform), ("mixed and bursty, overloaded", flood)):
        best = [max((p for p in points if p["settings"]["batching"] == mode), key=speed) for mode in MODES]
        rows = [
            [
                *p["settings"].values(),
                number(speed(p)),
                f"{speed(best[0]) / speed(p):.2f}×",
                percent(p["slot_utilization"]),
            ]
            for p in best
        ]
        print_table([title, "best size", "tokens/s", "continuous is", "slot use"], rows)
    rows = [
        [*p["settings"].values(), number(speed(p)), percent(p["slot_utilization"]), number(p["goodput_per_s"])]
        for p in flood
    ]
    print_table(["mixed and bursty, overloaded", "size", "tokens/s", "slot use", "goodput/s"], rows)

    rate = f"{0.6 * max(point['requests_per_s'] for point in flood):.3g}"
    sizes = rig.sizes if "--simulate" in rig.flags else rig.sizes.partition(",")[2]
    steady = sweep("load", mixed | {"arrival": {"rate": rate, "cv": 3}}, *grid[:3], sizes)
    best = [
        max((p for p in steady if p["settings"]["batching"] == mode), key=lambda p: p["goodput_per_s"])
        for mode in MODES
    ]
    rows = [
        [*p["settings"].values(), number(p["goodput_per_s"]), percent(p["attainment"]), latency(p, "ttft", "p95")]
        for p in best
    ]
    print_table([f"mixed and bursty, {rate}/s", "best size", "goodput/s", "attainment", "TTFT p95"], rows)

    classes = [
        {"name": "streams", "arrival": {"concurrency": 4}, "prompt_tokens": 16, "output_tokens": 4 * rig.output},
        {
            "name": "documents",
            "arrival": {"concurrency": 1, "think": "1s"},
            "prompt_tokens": rig.long_prompt,
            "output_tokens": 1,
        },
    ]
    stalls = {"requests": None, "duration": "15s", "classes": classes}
    points = sweep("prefill", stalls, "--token-budget", f"{rig.budget},{2 * rig.long_prompt}")
    rows = [
        [
            *p["settings"].values(),
            *(latency(p, "itl", rank) for rank in ("p50", "p99", "max")),
            latency(p, "ttft", "p95"),
        ]
        for p in points
    ]
    print_table(
        [f"token budget, beside prompts of {rig.long_prompt}", "ITL p50", "ITL p99", "longest gap", "TTFT p95"], rows
    )

    growing = {
        "requests": rig.requests // 2,
        "arrival": {"concurrency": 16},
        "prompt_tokens": 2 * rig.prompt,
        "output_tokens": spread(3 * rig.output, 0.3),
    }
    points = sweep(
        "cache", growing, "--on-full", "recompute,swap,wait", "--kv-tokens", 16 * (2 * rig.prompt + rig.output)
    )
    rows = [
        [*p["settings"].values(), number(speed(p)), number(p["preemptions"]), latency(p, "e2e", "p95")] for p in points
    ]
    print_table(["on a full cache", "tokens/s", "preemptions", "E2E p95"], rows)


def speed(point: Point) -> float:
    return float(point["output_tokens_per_s"])


def latency(point: Point, name: str, percentile: str) -> str:
    return milliseconds(point["latency_ms"][name][percentile])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RIGS)
    parser.add_argument("--out", type=Path, help="the folder of an earlier try goes on from where that ended")
    args = parser.parse_args()
    folder = args.out or new_folder(None, "findings")
    print_machine()
    for name in [args.only] if args.only else RIGS:
        (folder / name).mkdir(parents=True, exist_ok=True)
        study(RIGS[name], folder / name)
    print(f"Every sweep's report is in {folder}")


if __name__ == "__main__":
    main()
