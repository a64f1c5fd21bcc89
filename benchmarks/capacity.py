"""How often `capacity` finds the long-run value, for each kind of workload. All of it is simulated.

The server is one queue that takes 10 ms a request, so Lindley's recursion over millions of arrivals gives the true
capacity without cbench's scheduler, schedules or statistics. By default that recursion also serves the probes.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import brentq

from benchmarks.common import print_table
from benchmarks.simulation import simulator
from benchmarks.single_queue import SERVICE_S, SingleQueueSearch, session_arrivals, ttfts
from cbench.harness.arrays import Floats
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.capacity_search import CapacitySearch
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.studies.capacity import CapacityOptions, search_options
from cbench.harness.workload.spec.files import workload_from

ATTAINMENT = 0.9
LONG_RUN, TRACE_ROWS = 3_000_000, 10_000
START_RATE = 60.0


def renewal(rate: float, cv: float = 1.0, count: int = LONG_RUN, seed: int = 0) -> Floats:
    return np.random.default_rng(seed).gamma(cv**-2, cv**2 / rate, count).cumsum()


def on_off(rate: float, on_s: float) -> Floats:
    busy = renewal(2 * rate)
    return busy + busy // on_s * on_s


def waves(rate: float, count: int = LONG_RUN, seed: int = 0) -> Floats:
    """A trace: Poisson arrivals whose rate swings by about 30% every thousand requests."""
    events = renewal(1.0, count=count, seed=seed)
    return (events + 0.3 * 1000 / (2 * np.pi) * np.sin(2 * np.pi * events / 1000)) / rate


def mixed_ttfts(rate: float) -> Floats:
    """Of the Poisson class, which has two thirds of the rate and shares its queue with a bursty class."""
    chat, batch = renewal(rate * 2 / 3, count=LONG_RUN * 2 // 3), renewal(rate / 3, 3.0, LONG_RUN // 3, seed=1)
    arrivals = np.concatenate([chat, batch])
    order = np.argsort(arrivals)
    return ttfts(arrivals[order])[order < len(chat)]


def session_ttfts(rate: float, turns: int, think_s: float) -> Floats:
    starts = renewal(rate, count=LONG_RUN // 20)
    arrivals, _ = session_arrivals(starts, turns, think_s, starts[-1])
    return ttfts(arrivals)[len(arrivals) // 10 :]


@dataclass(frozen=True)
class Case:
    keys: dict[str, object]
    limit_s: float
    long_run: Callable[[float], Floats]  # the TTFTs at a rate
    saturation: float = 1 / SERVICE_S

    def true_capacity(self) -> float:
        def margin(rate: float) -> float:
            return float((self.long_run(rate) <= self.limit_s + 1e-9).mean() - ATTAINMENT)

        return brentq(margin, self.saturation / 2, self.saturation, rtol=2e-3)


def cases(scale_s: float) -> dict[str, Case]:
    """`scale_s` is the think time, and the length of a burst and of the pause after it."""
    pause, rate = f"{scale_s}s", {"rate": START_RATE}
    classes = [
        {"name": "chat", "arrival": {"rate": 40}},
        {"name": "batch", "arrival": {"rate": 20, "cv": 3}, "slo": None},
    ]
    sessions = {"arrival": rate, "turns": {"count": 5, "think": pause}}
    return {
        "Poisson": Case({"arrival": rate}, 0.2, lambda rate: ttfts(renewal(rate))),
        "gamma": Case({"arrival": rate | {"cv": 3}}, 0.5, lambda rate: ttfts(renewal(rate, 3.0))),
        "on/off": Case({"arrival": rate | {"on": pause, "off": pause}}, 0.2, lambda r: ttfts(on_off(r, scale_s)), 60),
        "sessions": Case(dict(sessions), 0.2, lambda rate: session_ttfts(rate, 5, scale_s), 20),
        "mixed": Case({"classes": classes}, 0.3, mixed_ttfts),
        "trace": Case({}, 0.2, lambda rate: ttfts(waves(rate))),
    }


def search(case: Case, seed: int, folder: Path, search_type: type[CapacitySearch]) -> tuple[float, float, float, int]:
    """The capacity, its interval, and the number of requests that were judged."""
    keys = case.keys | {"duration": "30s", "prompt_tokens": 4, "output_tokens": 1}
    if not case.keys:  # each seed records another trace of the same traffic
        rows = (f"{time:.6f},4,1" for time in waves(START_RATE, TRACE_ROWS, seed + 1))
        (folder / "trace.csv").write_text("\n".join(["timestamp_s,input_length,output_length", *rows]))
        keys = {"trace": str(folder / "trace.csv")}
    workload = workload_from(keys | {"seed": seed, "slo": {"ttft": f"{case.limit_s}s"}}, "the benchmark")
    with simulator({"step_ms": SERVICE_S * 1e3}, max_seqs=1) as choice, choice.open(workload, print) as target:
        levels = LoadLevels(workload)
        found = search_type(target, levels, search_options(levels, CapacityOptions(), simulated=True), RunOptions())
        found.run(START_RATE, 1.25)
    rate, requests = found.low.level if found.low else 0.0, sum(tested.size for tested in found.tested)
    return rate, found.interval.low or 0, found.interval.high or np.inf, requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=60, help="Seconds of think time, and of a burst or a pause.")
    parser.add_argument("--simulator", action="store_true", help="Run the probes in the simulator, which is slower.")
    parser.add_argument("names", nargs="*", help="Default: all kinds of workload.")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases(args.scale).items():
            if args.names and name not in args.names:
                continue
            truth, results = case.true_capacity(), []
            for seed in range(args.first_seed, args.first_seed + args.seeds):
                results.append(
                    search(case, seed, Path(folder), CapacitySearch if args.simulator else SingleQueueSearch)
                )
                print(f"{name}, seed {seed}: truth {truth:.3g}; found", *results[-1], flush=True)
            rate, low, high, requests = np.array(results).T
            errors, spans, holds = rate / truth - 1, high / np.maximum(low, 1e-9), (low <= truth) & (truth <= high)
            counts = [int(good.sum()) for good in (abs(errors) <= 0.1, holds, holds & (spans < 1.35))]
            spread = f"{errors.min():+.1%} to {errors.max():+.1%}", f"{np.median(spans):.2f}×, {spans.max():.2f}×"
            rows.append([name, f"{truth:.3g}", *counts, *spread, f"{requests.mean():,.0f}"])
    print(f"\nSimulated, of {args.seeds} seeds:\n")
    counted = ["within 10%", "interval holds", "and is under 1.35×"]
    print_table(["workload", "true capacity/s", *counted, "error", "span: median, widest", "requests"], rows)


if __name__ == "__main__":
    main()
