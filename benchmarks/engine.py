"""Our engine beside transformers, llama.cpp and the hardware's limit, all in one run."""

import sys
from pathlib import Path

if not __package__:  # run as a script, which does not put the checkout on the path
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch

from benchmarks import contestants
from benchmarks.common import print_machine, print_table
from benchmarks.contestants import WARM_UP, Case, Timer, Timing
from benchmarks.roofline import measure_roofline
from cbench.engine.checkpoint import find_shape
from cbench.engine.core.config import DEFAULT_MODEL, EngineOptions
from cbench.engine.runtime.cpu.process import default_threads

Opener = Callable[[], AbstractContextManager[Timer]]
Results = dict[str, dict[str, Timing]]  # by case, then by engine
OURS, HTTP, GENERATE, GENERATE_BATCH, LIMIT = "cbench", "cbench through HTTP", "generate", "generate_batch", "limit"


def all_cases(mixed_requests: int, scale: float = 1.0) -> dict[str, Case]:
    prompts, outputs = np.random.default_rng(0).integers(100, 1025, (2, mixed_requests)).tolist()
    lengths = {"batch": ([128] * 16, [64] * 16), "mixed": (prompts, outputs), "single": ([16], [128])}
    return {
        name: Case(name, *([max(int(n * scale), 2) for n in own] for own in both)) for name, both in lengths.items()
    }


def openers(options: EngineOptions, device: torch.device) -> dict[str, Opener]:
    return {
        OURS: partial(contestants.in_process, options),
        HTTP: partial(contestants.through_http, options),
        GENERATE: partial(contestants.transformers_generate, options, device),
        GENERATE_BATCH: partial(contestants.transformers_generate_batch, options, device),
    }


def race(
    options: EngineOptions, device: torch.device, entrants: dict[str, Opener], cases: Sequence[Case], rounds: int
) -> Results:
    """The engines take turns, and each keeps its best round: noise only ever slows one down."""
    results: Results = {case.name: {} for case in cases}

    def keep(case: Case, name: str, timing: Timing | None) -> None:
        if timing:
            print(f"{case.name}, {name}: {timing.seconds:.2f} s", file=sys.stderr, flush=True)
            results[case.name][name] = min(timing, results[case.name].get(name, timing), key=lambda own: own.seconds)

    torch.set_num_threads(default_threads())
    for _ in range(rounds):
        for name, opener in entrants.items():
            with opener() as timer:
                timer(WARM_UP)
                for case in cases:
                    keep(case, name, timer(case))
            del timer
            contestants.release()
        roofline = measure_roofline(device)
        contestants.release()
        for case in cases:
            keep(case, LIMIT, Timing(roofline.case_s(find_shape(options.model), case.prompts, case.outputs)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--cases", default="batch,mixed,single")
    parser.add_argument("--skip", action="append", default=[], choices=[HTTP, GENERATE, GENERATE_BATCH])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, help="the path of llama-batched-bench, built for this CPU")
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="from benchmarks/to_gguf.py")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")

    is_gpu = torch.cuda.is_available()
    device, options = (
        torch.device("cuda" if is_gpu else "cpu"),
        EngineOptions(model=args.model, random_weights=args.random_weights),
    )
    known = all_cases(256 if is_gpu else 8)
    cases = [known[name] for name in args.cases.split(",")]
    entrants = {name: opener for name, opener in openers(options, device).items() if name not in args.skip}
    entrants |= {f"llama.cpp {path.stem}": partial(contestants.llama_cpp, args.llama_cpp, path) for path in args.gguf}
    results, rows = race(options, device, entrants, cases, args.rounds), []
    for case in cases:
        timings, tokens = results[case.name], sum(case.prompts) + sum(case.outputs)
        for name, timing in timings.items():
            ratio, share = timing.seconds / timings[OURS].seconds, timings[LIMIT].seconds / timing.seconds
            host = "" if timing.host_ms_per_step is None else f"{timing.host_ms_per_step:.2f}"
            rows.append([case.name, name, f"{tokens / timing.seconds:,.0f}", f"{ratio:.2f}×", f"{share:.0%}", host])
    print_machine(torch.cuda.get_device_name() if is_gpu else None)
    print_table(["case", "engine", "prompt + output tokens/s", "cbench is", "of the limit", "host ms/step"], rows)


if __name__ == "__main__":
    main()
