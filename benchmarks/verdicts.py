"""How often `compare` calls a difference between simulated runs that differ only in seed, and finds a real one."""

import argparse

from benchmarks.common import print_table
from benchmarks.simulation import run_once, simulator
from cbench.harness.analysis.comparison import compare_metrics
from cbench.harness.analysis.request_metrics import RequestMetrics

MAX_SEQS, STEP_MS, SEQUENCE_MS, MEAN_OUTPUT = 4, 8.0, 0.5, 20
SATURATED = MAX_SEQS / (MEAN_OUTPUT * (STEP_MS + MAX_SEQS * SEQUENCE_MS) / 1e3)
CASES = ((200, 0.25, 1), (200, 0.75, 1), (1000, 0.25, 1), (1000, 0.75, 1), (600, 0.75, 3))  # requests, load, classes


def simulate(seed: int, requests: int, load: float, classes: int, slowdown: float = 1.0) -> RequestMetrics:
    keys = {
        "seed": seed,
        "requests": requests,
        "arrival": {"rate": load * SATURATED / classes},
        "prompt_tokens": 32,
        "output_tokens": {"dist": "lognormal", "mean": MEAN_OUTPUT, "sigma": 0.6},
        "slo": {"ttft": "200ms"},
        "classes": [{"name": f"class-{index}"} for index in range(classes)],
    }
    with simulator({"step_ms": STEP_MS * slowdown, "sequence_ms": SEQUENCE_MS * slowdown}, max_seqs=MAX_SEQS) as choice:
        return run_once(choice, keys)


def verdicts(a: RequestMetrics, b: RequestMetrics) -> set[str]:
    """Over the whole run and over each class."""
    classes = list(a.run.info.classes)
    groups = [None, *classes] if len(classes) > 1 else [None]
    changes = [change for name in groups for change in compare_metrics([a], [b], name).values()]
    return {change.verdict for change in changes if change.verdict != "unclear"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    pairs, rows = parser.parse_args().pairs, []
    for case in CASES:
        false = same_seed = other_seed = 0
        for pair in range(pairs):
            a, b, slow = simulate(2 * pair, *case), simulate(2 * pair + 1, *case), simulate(2 * pair, *case, 1.1)
            false += bool(verdicts(a, b))
            same_seed += "worse" in verdicts(a, slow)
            other_seed += "worse" in verdicts(b, slow)
        rows.append([case[0], f"{case[1]:.0%}", case[2], false, same_seed, other_seed])
        print(*rows[-1], flush=True)
    print(f"\nSimulated, of {pairs} pairs:\n")
    found = ["10% slowdown found, same seed", "found, other seed"]
    print_table(["requests", "load", "classes", "any false verdict", *found], rows)


if __name__ == "__main__":
    main()
