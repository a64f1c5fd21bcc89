"""Whether following a run's first advice meets its SLO, on generated incidents that some setting is known to mend.

Each incident starts from settings that meet the SLO, which is set from their own latencies. One to three faults are
then planted. Everything is simulated.
"""

import argparse
import io
import json
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import count
from pathlib import Path

import msgspec

from benchmarks.common import print_table
from cbench.harness.cli.main import main as cbench_main
from cbench.harness.results.summary import Summary

Keys = dict[str, object]


def run(folder: Path, workload: Keys, words: Sequence[object]) -> Summary:
    """`cbench run`, in this process."""
    out = Path(tempfile.mkdtemp(dir=folder))
    (folder / "workload.yaml").write_text(json.dumps(workload))
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(SystemExit):
        cbench_main(list(map(str, ["run", "--workload", folder / "workload.yaml", *words, "--out", out])))
    return msgspec.json.decode((out / "summary.json").read_bytes(), type=Summary)


def lognormal(median: int) -> Keys:
    return {"dist": "lognormal", "median": median, "sigma": 0.5, "max": 4 * median}


def traffic(rng: random.Random) -> tuple[list[Keys], list[object]]:
    """Classes, of which the first gets the SLO, and settings that suit them."""
    rate = rng.uniform(4, 10)
    chat: Keys = {
        "name": "chat",
        "arrival": rng.choice([{"rate": rate}, {"process": "gamma", "rate": rate, "cv": 2}]),
        "prompt_tokens": lognormal(rng.choice([200, 500, 1000])),
        "output_tokens": lognormal(rng.choice([60, 150])),
    }
    good: list[object] = ["--token-budget", rng.choice([512, 1024, 2048])]
    kind = rng.choice(["alone", "prefix", "bursts", "bursts", "flood"])
    if kind == "alone":
        return [chat], good
    if kind == "prefix":
        return [chat | {"prefix": {"tokens": 2000, "groups": 3}}], good
    batch: Keys = {"name": "batch", "output_tokens": lognormal(60)}
    if kind == "bursts":
        batch |= {"arrival": {"process": "gamma", "rate": 0.8, "cv": 4}, "prompt_tokens": rng.choice([4000, 6000])}
        return [chat, batch | {"priority": 1}], [*good, "--policy", "priority"]
    batch |= {"arrival": {"process": "gamma", "rate": 5, "cv": 5}, "prompt_tokens": lognormal(1200)}
    return [chat, batch], [*good, "--policy", "fair"]


def faults(rng: random.Random) -> list[list[object]]:
    return [
        ["--max-seqs", rng.choice([2, 4, 8])],
        ["--token-budget", rng.choice([32, 64, 8192, 16_384])],
        ["--kv-tokens", rng.choice([8192, 12_288]), "--on-full", rng.choice(["recompute", "swap", "wait", "reject"])],
        ["--batching", rng.choice(["static", "dynamic", "padded"])],
        ["--prefill", "first"],
        ["--prefill-chunk", 32],
        ["--max-queue", 0],
        ["--no-prefix-cache"],
        ["--policy", "fcfs"],
    ]


def incidents(folder: Path, seed: int) -> Iterator[tuple[Keys, list[object], list[list[object]]]]:
    for number in count():
        rng = random.Random(f"{seed} {number}")
        classes, good = traffic(rng)
        words = ["--simulate", rng.choice(["h100", "h200"]), "--model", "llama-3.1-8b", *good]
        workload: Keys = {"seed": rng.randrange(1000), "requests": rng.choice([300, 500]), "classes": classes}
        latency_ms = run(folder, workload, words).classes["chat"].latency_ms
        slack = rng.uniform(1.1, 1.6)
        limited = ["ttft", rng.choice(["tpot", "max_itl"])]
        classes[0]["slo"] = {name: f"{slack * (latency_ms[name].p99 or 0):.1f}ms" for name in limited}
        yield workload, words, rng.sample(faults(rng), rng.choice([1, 2, 2, 3]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="Each seed is another set of incidents.")
    parser.add_argument("--incidents", type=int, default=20)
    arguments, rows, num_met = parser.parse_args(), list[list[object]](), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload, words, planted in incidents(folder, arguments.seed):
            flags, began = [word for fault in planted for word in fault], time.process_time()
            before = run(folder, workload, [*words, *flags])
            cpu_s = time.process_time() - began
            if before.slo.met:  # the faults did no harm
                continue
            advice = before.advice[0] if before.advice else None
            after = run(folder, workload, [*words, *flags, *advice.options]) if advice else before
            num_met += bool(after.slo.met)
            shares = [before.slo.attainment, advice and advice.attainment, after.slo.attainment]
            options = [" ".join(map(str, flags)), " ".join(advice.options) if advice else "none"]
            verdict = "PASS" if after.slo.met else "FAIL"
            rows.append([*options, *(f"{share or 0:.0%}" for share in shares), verdict, f"{cpu_s:.1f}"])
            if len(rows) == arguments.incidents:
                break
    print_table(["faults", "first advice", "before", "predicted", "after", "SLO", "CPU s of the run"], rows)
    print(f"Following the first advice met the SLO in {num_met} of {len(rows)} incidents.")


if __name__ == "__main__":
    main()
